"""Names and token counts, however a file spells them."""

import functools
import re
import reprlib

MAX_TOKENS = 1 << 24

_WHOLE = re.compile(r"\+?(\d{1,20})(?:[.,]0+)?")
_SCIENTIFIC = re.compile(r"\d[.,](\d{1,20})[eE]\+?(\d\d?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019_\s])\d{3}(?:\1\d{3}){0,5}")
_ONE_OR_A_THOUSAND = re.compile(r"[1-9]\d{0,2}([.,])000")


@functools.lru_cache(maxsize=64)
def plain_name(name: str) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one name."""
    return "".join(filter(str.isalnum, name.casefold()))


def token_count(name: str, value: object, *, thousands: str = "") -> int:
    """A count from a JSON value or a cell. `thousands` is a mark known not to be a decimal one."""
    count = _from_text(name, value.strip(), thousands) if isinstance(value, str) else value
    if isinstance(count, float) and count.is_integer():
        count = int(count)
    if type(count) is not int or not 0 <= count <= MAX_TOKENS:
        raise ValueError(
            f"{name} must be a whole number from 0 to {MAX_TOKENS:,}, got {reprlib.repr(value)}"
        )
    return count


def _from_text(name: str, text: str, thousands: str) -> float | None:
    if (unclear := _ONE_OR_A_THOUSAND.fullmatch(text)) and unclear[1] != thousands:
        raise ValueError(
            f"{name} is {text!r}, which may mean {text[:-4]} or {text[:-4]}000: write digits only"
        )
    if grouped := _GROUPED.fullmatch(text):
        return int(text.replace(grouped[1], ""))
    # A spreadsheet's 3.74E+02 has every digit; its 1.24E+04 has lost two.
    if (scientific := _SCIENTIFIC.fullmatch(text)) and len(scientific[1]) >= int(scientific[2]):
        return float(text.replace(",", "."))
    return int(whole[1]) if (whole := _WHOLE.fullmatch(text)) else None
