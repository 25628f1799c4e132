"""Mooncake's traces: an object a line, with timestamp (ms), the two lengths and hash_ids."""

import contextlib
import itertools
import json
import re
import reprlib
from collections.abc import Iterator

from kvpool._replay.traces.arrival import BLOCK_TOKENS, Arrival
from kvpool._replay.traces.fields import plain_name, token_count

MAX_NESTING = 16
_MAX_MILLISECONDS = 10**14
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]')
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}


class _Object(list[tuple[str, object]]):
    """A JSON object as its pairs: a dict would hide a repeated key."""

    def field(self, name: str, *, optional: bool = False) -> object:
        values = [value for key, value in self if plain_name(key) == plain_name(name)]
        if optional and not values:
            return None
        if len(values) != 1:
            raise ValueError(f"expected one field named {name}, got {len(values)}")
        return values[0]


def parse(lines: Iterator[str]) -> Iterator[Arrival]:
    for line in lines:
        row = _load(line)
        arrival = Arrival(
            _microseconds(row.field("timestamp")),
            token_count("input_length", row.field("input_length")),
            token_count("output_length", row.field("output_length")),
        )
        hash_ids = row.field("hash_ids", optional=True)
        yield arrival._replace(blocks=_blocks(hash_ids, arrival.prompt))


def _blocks(hash_ids: object, tokens: int) -> tuple[int, ...]:
    if hash_ids is None:
        return ()
    if type(hash_ids) is not list or not all(type(n) is int and 0 <= n < 2**63 for n in hash_ids):
        raise ValueError(
            "hash_ids must be a list of whole numbers from 0 to 2^63 - 1, "
            f"got {reprlib.repr(hash_ids)}"
        )
    # Smaller blocks, read as Mooncake's, would overstate the hits.
    if len(hash_ids) > (most := -(-tokens // BLOCK_TOKENS)):
        raise ValueError(
            f"expected at most {most:,} hash_ids, one for each {BLOCK_TOKENS} of the "
            f"{tokens:,} input tokens, got {len(hash_ids):,}"
        )
    return tuple(hash_ids)


def _load(line: str) -> _Object:
    if line.count("[") + line.count("{") > MAX_NESTING:
        moves = (_DEPTH.get(token, 0) for token in _STRING_OR_BRACKET.findall(line))
        if (depth := max(itertools.accumulate(moves))) > MAX_NESTING:
            raise ValueError(f"expected at most {MAX_NESTING} levels of nesting, got {depth:,}")
    expected = "expected one whole JSON object on each line"
    if line.lstrip().startswith("["):
        raise ValueError(f"{expected}, got an array: `jq -c '.[]'` converts one")
    try:
        row = json.loads(line, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        raise ValueError(f"{expected}: {error.msg}, column {error.colno}") from None
    if not isinstance(row, _Object):
        raise ValueError(f"{expected}, got {reprlib.repr(line)}")
    return row


def _microseconds(value: object) -> int:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if 0 <= float(value) <= _MAX_MILLISECONDS:
                return round(float(value) * 1000)
    raise ValueError(
        f"timestamp must be milliseconds from 0 to {_MAX_MILLISECONDS:.0e}, "
        f"got {reprlib.repr(value)}"
    )
