"""Numbers and users' own text, put into words for a terminal."""


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:,.1f} {unit}"
    return f"{count} B"


def quoted(name: str | int) -> str:
    """An id or a label, which is a user's text, made safe for a terminal."""
    return str(name) if isinstance(name, int) else f'"{printable(name)}"'


def printable(text: str) -> str:
    return safe(text[:200]) + ("..." if len(text) > 200 else "")


def safe(text: str) -> str:
    """Spells out what would steer a terminal, reorder a line or fail to encode."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
