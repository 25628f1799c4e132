"""What the environment can switch on."""

import os

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def strict(argument: object) -> bool:
    if isinstance(argument, bool):
        return argument
    if argument is not None:
        raise TypeError(f"strict must be True, False or None, got {argument!r}")
    value = os.environ.get("KVPOOL_STRICT", "").strip().lower()
    if value not in _ON + _OFF:
        raise ValueError(f"KVPOOL_STRICT must be 1 or 0, got {value!r}")
    return value in _ON
