"""Sizes in bytes, read and written for people."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MAX_BYTES = 1 << 50


def parse_bytes(text: str) -> int:
    """`40GiB` counts in powers of 1,024 and `40GB` in powers of 1,000."""
    if not (size := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"expected a size such as 40GiB, 512MiB or 1.5GB, got {text!r}")
    power = "kmgt".index(size[2].lower()) + 1 if size[2] else 0
    count = int(Fraction(size[1]) * (1024 if size[3] else 1000) ** power)
    if count > _MAX_BYTES:
        raise ValueError(f"expected at most {format_bytes(_MAX_BYTES)}, got {text!r}")
    return count


def format_bytes(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:,.1f} {unit}"
    return f"{count} B"
