"""A trace's lines, one at a time and of bounded length."""

from typing import IO, Self

MAX_LINE = 1 << 20


class Lines:
    """Yields lines that are neither blank nor comments. `number` is the line being read."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.number = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while raw := self._read():
            # Files joined with `cat` keep each part's byte-order mark; DOS tools end with Ctrl-Z.
            line = raw.strip("\r\n\ufeff\x1a")
            if len(line) > MAX_LINE:
                raise ValueError(f"expected at most {MAX_LINE:,} characters on a line, got more")
            if line.strip() and not line.lstrip().startswith(("#", "//", "```")):
                return line
        self.number -= 1
        raise StopIteration

    def _read(self) -> str:
        self.number += 1
        return self._file.readline(MAX_LINE + len("\ufeff\r\n"))
