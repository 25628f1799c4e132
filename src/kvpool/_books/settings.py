"""What the environment can switch on."""

import os

from kvpool._util.arguments import whole_number

ON, OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_DEFAULT_BUDGET = 8 << 20


def _switch(name: str, argument: object) -> bool:
    if isinstance(argument, bool):
        return argument
    if argument is not None:
        raise TypeError(f"{name} must be True, False or None, got {argument!r}")
    variable = f"KVPOOL_{name.upper()}"
    value = os.environ.get(variable, "").strip().lower()
    if value not in ON + OFF:
        raise ValueError(f"{variable} must be 1 or 0, got {value!r}")
    return value in ON


def strictness(strict: object, budget: object, writes: object) -> tuple[int, bool] | None:
    """The bytes that each `check` verifies and whether writes are, or None outside strict mode."""
    if budget is not None:
        budget = whole_number("strict_budget", budget, least=0, most=1 << 48)
    if strict is False and writes is True:
        raise ValueError("strict_writes is part of strict mode, got strict=False")
    # Asking for writes switches strict mode on too, unless the program has said no to that.
    wants_writes = _switch("strict_writes", writes) and strict is not False
    if not _switch("strict", strict) and not wants_writes:
        return None
    if isinstance(budget, int):
        return budget, wants_writes
    value = os.environ.get("KVPOOL_STRICT_BUDGET", "").strip() or str(_DEFAULT_BUDGET)
    if not (value.isascii() and value.isdigit()):
        raise ValueError(f"KVPOOL_STRICT_BUDGET must be a number of bytes, got {value!r}")
    return whole_number("KVPOOL_STRICT_BUDGET", int(value), least=0, most=1 << 48), wants_writes
