"""Finds and reads a config.json, and points at a line in it."""

import errno
import json
import os
import re
from pathlib import Path

from kvpool._files import open_text, read_json
from kvpool.models._config import Config

_MAX_BYTES = 16 << 20
_KEY_OR_BRACE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[{}]')


def find(path: str | os.PathLike[str]) -> Path:
    file = Path(os.path.expanduser(path))
    if file.is_dir():
        file /= "config.json"
    if not file.exists():
        cause = "Expected a config.json, or a model's folder with one, but found no such file"
        raise FileNotFoundError(errno.ENOENT, cause, str(file))
    return file


def read(file: Path) -> Config:
    values = read_json(file, max_bytes=_MAX_BYTES)
    if not isinstance(values, dict):
        raise ValueError(f"{file}: expected a JSON object, got {type(values).__name__}")
    return Config(values)


def locate(file: Path, path: tuple[str, ...]) -> str:
    """The file's name, with the line of the key at `path` if it has that key."""
    if not file.is_file():  # A pipe cannot be read twice.
        return str(file)
    with open_text(file) as reader:
        text = reader.read(_MAX_BYTES)
    keys: list[str] = []
    for token in _KEY_OR_BRACE.finditer(text):
        if token[0] == "{":
            keys.append("")
        elif token[0] == "}":
            del keys[-1:]
        elif token[2]:
            keys[-1:] = [json.loads(token[1])]
            if tuple(keys) == path:
                line = text.count("\n", 0, token.start()) + 1
                return f"{file}, line {line}"
    return str(file)
