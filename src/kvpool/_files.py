"""Reads text files as people save them: gzipped or not, in any Unicode encoding."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LFS_POINTER = "version https://git-lfs"


@contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A streaming reader whose lines end in "\\n". Bad bytes are a ValueError that names the file.

    A file that cannot be opened raises the usual OSError.
    """
    name = os.fspath(path)
    with ExitStack() as stack:
        source: io.BufferedReader | gzip.GzipFile = stack.enter_context(open(name, "rb"))
        try:
            if source.peek(2).startswith(_GZIP_MAGIC):
                source = stack.enter_context(gzip.GzipFile(fileobj=source))
            encoding = _encoding(source.peek(4)[:4])
            try:
                yield stack.enter_context(io.TextIOWrapper(source, encoding))
            except UnicodeDecodeError as error:
                raise ValueError(_undecodable(name, source, encoding, error)) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{name}: the gzip data is damaged or cut short: {error}") from None


def read_json(path: str | os.PathLike[str], *, max_bytes: int) -> Any:
    """The file's one JSON value. `max_bytes` bounds its text, unzipped and counted as UTF-8.

    `NaN` and `Infinity` read as floats, since Python writes them: check the numbers you use.
    """
    name = os.fspath(path)
    with open_text(name) as reader:
        text = reader.read(max_bytes + 1)
    if len(text) > max_bytes or len(text.encode()) > max_bytes:
        raise ValueError(f"{name}: expected at most {max_bytes:,} bytes of JSON, got more")
    if not text.strip():
        raise ValueError(f"{name}: expected JSON, got an empty file")
    if text.startswith(_LFS_POINTER):
        raise ValueError(f"{name}: expected JSON, got a Git LFS pointer: run `git lfs pull`")
    try:
        return json.loads(text, object_pairs_hook=_unambiguous)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].partition("\n")[0]
        got = repr(found) if error.pos < len(text) else "the end of the file"
        where = f"{name}, line {error.lineno}, column {error.colno}"
        raise ValueError(f"{where}: not valid JSON: {error.msg}, got {got}") from None
    except RecursionError:
        raise ValueError(f"{name}: the JSON is nested too deeply to read") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, the zero bytes round the first ASCII characters give wide encodings away.
    zeros = "".join("0" if byte == 0 else "x" for byte in head)
    wide = {"x0x0": "utf-16-le", "0x0x": "utf-16-be", "x000": "utf-32-le", "000x": "utf-32-be"}
    return wide.get(zeros, "utf-8-sig")


def _undecodable(
    name: str, source: io.BufferedIOBase, encoding: str, error: UnicodeDecodeError
) -> str:
    got = error.object[error.start : error.end].hex(" ")
    line = _first_bad_line(source, encoding)
    where = name if line is None else f"{name}, line {line}"
    expected = encoding.removesuffix("-sig").upper()
    return f"{where}: expected {expected} text, got the bytes {got}: save the file as UTF-8"


def _first_bad_line(source: io.BufferedIOBase, encoding: str) -> int | None:
    """Decoding runs ahead of the reader's line, so the place is found by a second pass."""
    try:
        source.seek(0)
    except OSError:  # A pipe.
        return None
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    line = 1
    while chunk := source.read(1 << 16):
        good, bad, _ = decoder.decode(chunk).partition("\ufffd")
        line += good.count("\n")
        if bad:
            break
    return line


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key[:80]!r} is given twice, with different values")
    return result
