"""Reads text files as people save them, gzipped or not, and writes one whole or not at all."""

import gzip
import io
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

_GZIP_MAGIC = b"\x1f\x8b"
_LFS_POINTER = "version https://git-lfs"


@contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A streaming reader of any Unicode encoding, whose lines end in "\\n"."""
    with open(path, "rb") as file:
        try:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            with io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4])) as reader:
                yield reader
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path}: the gzip data is damaged or cut short: {error}") from None


def undecodable(error: UnicodeDecodeError) -> str:
    expected = error.encoding.removesuffix("-le").removesuffix("-be").upper()
    got = error.object[error.start : error.end].hex(" ")
    before = error.object[: error.start].decode(error.encoding).rpartition("\n")[2][-40:].lstrip()
    return f"expected {expected} text, got the bytes {got} after {before!r}: save the file as UTF-8"


def read_json(name: str, *, max_bytes: int) -> Any:
    """The file's one JSON value. `max_bytes` bounds its text, unzipped and counted as UTF-8.

    `NaN` and `Infinity` read as floats, since Python writes them: check the numbers you use.
    """
    try:
        with open_text(name) as reader:
            text = reader.read(max_bytes + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name}: {undecodable(error)}") from None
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


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key[:80]!r} is given twice, with different values")
    return result


def write_whole(path: str, text: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device is written to, never replaced; a folder raises here.
        Path(path).write_text(text, encoding="utf-8")
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".kvpool-{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            draft.unlink()
