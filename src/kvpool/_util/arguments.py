"""Checks that the library's constructors share."""

import operator
from typing import SupportsIndex, TypeVar

T = TypeVar("T")


def whole_number(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    """Returns `value` as an int within the bounds, or says what was expected and what came."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")
    return value
