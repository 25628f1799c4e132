"""Argument types whose errors say what was expected and what came."""

import argparse
import contextlib
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from fractions import Fraction
from typing import TypeAlias, TypeVar

from kvpool._util.text import format_bytes

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_Number = TypeVar("_Number", int, float)
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MAX_BYTES = 1 << 50


def between(least: _Number, most: _Number) -> Callable[[str], _Number]:
    """A number of the same type as its bounds."""
    kind = type(least)

    def parse(text: str) -> _Number:
        with contextlib.suppress(ValueError):
            if least <= (number := kind(text)) <= most:
                return number
        noun = "a whole number" if kind is int else "a number"
        raise ArgumentTypeError(f"expected {noun} from {least:,.20g} to {most:,.20g}, got {text!r}")

    return parse


def size(text: str) -> int:
    """`40GiB` counts in powers of 1,024 and `40GB` in powers of 1,000."""
    if not (size := _SIZE.fullmatch(text.strip())):
        raise ArgumentTypeError(f"expected a size such as 40GiB, 512MiB or 1.5GB, got {text!r}")
    power = "kmgt".index(size[2].lower()) + 1 if size[2] else 0
    count = int(Fraction(size[1]) * (1024 if size[3] else 1000) ** power)
    if count > _MAX_BYTES:
        raise ArgumentTypeError(f"expected at most {format_bytes(_MAX_BYTES)}, got {text!r}")
    return count


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|meta|cuda(:[0-9]{1,2})?", text):
        raise ArgumentTypeError(f"expected cpu, meta or cuda:N, got {text!r}")
    return "cuda:0" if text == "cuda" else text
