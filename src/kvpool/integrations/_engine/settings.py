"""What the environment says about watching an engine."""

import contextlib
import os
from typing import Literal

from kvpool._books.settings import OFF, ON

Mode = Literal["off", "raise", "log"]


def mode(default: Mode = "off") -> Mode:
    value = os.environ.get("KVPOOL_WATCH", "").strip().lower()
    if not value:
        return default
    if value not in (*ON, *OFF, "log"):
        raise ValueError(f"KVPOOL_WATCH must be 1, log or 0, got {value!r}")
    return "log" if value == "log" else "raise" if value in ON else "off"


def hold_timeout() -> float:
    value = os.environ.get("KVPOOL_WATCH_TIMEOUT", "").strip() or "60"
    with contextlib.suppress(ValueError):
        if float(value) >= 0:
            return float(value)
    raise ValueError(f"KVPOOL_WATCH_TIMEOUT must be 0 seconds or more, got {value!r}")
