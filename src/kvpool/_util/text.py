"""Numbers and users' own text, put into words for a terminal."""

import re

_SIZE = re.compile(r"(\d{1,20})(?:\.(\d{1,20}))?\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MAX_BYTES = 1 << 50


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:,.1f} {unit}"
    return f"{count} B"


def parse_bytes(text: str) -> int:
    """`40GiB` counts in powers of 1,024 and `40GB` in powers of 1,000."""
    if not (size := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"expected a size such as 40GiB, 512MiB or 1.5GB, got {text!r}")
    whole, decimals, prefix, binary = size.groups("")
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    count: int = int(whole + decimals) * unit // 10 ** len(decimals)
    if count > _MAX_BYTES:
        raise ValueError(f"expected at most {format_bytes(_MAX_BYTES)}, got {text!r}")
    return count


def quoted(name: str | int) -> str:
    """An id or a label, which is a user's text, made safe for a terminal."""
    return str(name) if isinstance(name, int) else f'"{printable(name)}"'


def printable(text: str) -> str:
    return safe(text[:200]) + ("..." if len(text) > 200 else "")


def safe(text: str) -> str:
    """Spells out what would steer a terminal, reorder a line or fail to encode."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
