"""Argument types whose errors say what was expected and what came."""

import argparse
import contextlib
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from kvpool._util.text import parse_bytes

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_Number = TypeVar("_Number", int, float)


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
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|meta|cuda(:[0-9]{1,2})?", text):
        raise ArgumentTypeError(f"expected cpu, meta or cuda:N, got {text!r}")
    return "cuda:0" if text == "cuda" else text
