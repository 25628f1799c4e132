"""What the environment can switch on."""

import os

from kvpool._arguments import whole_number

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_DEFAULT_BUDGET = 8 << 20


def strict(argument: object) -> bool:
    if isinstance(argument, bool):
        return argument
    if argument is not None:
        raise TypeError(f"strict must be True, False or None, got {argument!r}")
    value = os.environ.get("KVPOOL_STRICT", "").strip().lower()
    if value not in _ON + _OFF:
        raise ValueError(f"KVPOOL_STRICT must be 1 or 0, got {value!r}")
    return value in _ON


def strict_budget(strict_argument: object, budget: object) -> int | None:
    """The bytes that each `check` verifies, or None outside strict mode."""
    if budget is not None:
        budget = whole_number("strict_budget", budget, least=0, most=1 << 48)
    if not strict(strict_argument):
        return None
    if isinstance(budget, int):
        return budget
    value = os.environ.get("KVPOOL_STRICT_BUDGET", "").strip() or str(_DEFAULT_BUDGET)
    if not (value.isascii() and value.isdigit()):
        raise ValueError(f"KVPOOL_STRICT_BUDGET must be a number of bytes, got {value!r}")
    return whole_number("KVPOOL_STRICT_BUDGET", int(value), least=0, most=1 << 48)
