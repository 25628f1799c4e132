"""Azure's LLM inference traces: a table of TIMESTAMP, ContextTokens and GeneratedTokens."""

import csv
import itertools
from collections.abc import Iterator

from kvpool._replay.traces.arrival import Arrival
from kvpool._replay.traces.dates import microseconds
from kvpool._replay.traces.fields import plain_name, token_count

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20


def parse(lines: Iterator[str]) -> Iterator[Arrival]:
    delimiter, header = _find_header(lines)
    time, context, generated = (header.index(plain_name(name)) for name in _COLUMNS)
    needed = max(time, context, generated) + 1
    # Where the comma parts cells, it is not the decimal mark.
    thousands = "," if delimiter == "," else ""
    for cells in _rows(lines, delimiter):
        if not "".join(cells).strip():
            continue
        if len(cells) < needed or "".join(cells[len(header) :]).strip():
            raise ValueError(f"expected {len(header)} cells as in the header, got {len(cells)}")
        if plain_name(cells[context]) == header[context]:
            continue  # The header again, where files were joined.
        yield Arrival(
            microseconds(_COLUMNS[0], cells[time]),
            token_count(_COLUMNS[1], cells[context], thousands=thousands),
            token_count(_COLUMNS[2], cells[generated], thousands=thousands),
        )


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    try:
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    except csv.Error as error:
        raise ValueError(f"not valid CSV: {error}") from None


def _find_header(lines: Iterator[str]) -> tuple[str, list[str]]:
    wanted = {plain_name(name): name for name in _COLUMNS}
    for line in itertools.islice(lines, _MAX_TITLE_LINES + 1):
        for delimiter in _DELIMITERS:
            header = _names(line, delimiter)
            if len(wanted.keys() & set(header)) < 2:
                continue
            for plain, name in wanted.items():
                if (count := header.count(plain)) != 1:
                    raise ValueError(f"expected one column named {name}, got {count}")
            while not header[-1]:
                header.pop()
            return delimiter, header
    raise ValueError(
        f"found neither Azure's CSV header ({', '.join(_COLUMNS)}) up to here, "
        "nor a Mooncake JSON object on the first line"
    )


def _names(line: str, delimiter: str) -> list[str]:
    try:
        return [plain_name(cell) for cell in next(_rows(iter([line]), delimiter))]
    except ValueError:
        return []  # A title, or a header with another delimiter.
