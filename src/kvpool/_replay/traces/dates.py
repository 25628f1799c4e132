"""A date and time, as a program or a spreadsheet writes it."""

import re
import reprlib
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_LONGEST = 80
_TIME = re.compile(
    r"(?P<date>.+?)(?:[\s,]+|t)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r"\s*(?P<half>[ap]m)?\s*(?:z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?"
)


class _AmbiguousError(ValueError):
    pass


def microseconds(name: str, text: str) -> int:
    """Microseconds since 1970. A time without a zone is taken as UTC."""
    try:
        moment = _parse(text.strip())
    except ValueError as error:
        cause = f" ({error})" if isinstance(error, _AmbiguousError) else ""
        raise ValueError(
            f"{name} must be a date and time such as 2023-11-16 18:15:46.68, "
            f"got {reprlib.repr(text)}{cause}"
        ) from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _parse(text: str) -> datetime:
    # A bare date, or a bare number that reads as one, has lost the time that a replay needs.
    if ":" not in text or len(text) > _LONGEST:
        raise ValueError
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return datetime.fromisoformat(_as_iso(text.casefold()))


def _as_iso(text: str) -> str:
    if not (parts := _TIME.fullmatch(text)):
        raise ValueError
    year, month, day = _date(parts["date"])
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    return f"{year}-{month:02}-{day:02}T{hour:02}{parts['rest']}{parts['offset'] or ''}"


def _date(text: str) -> tuple[int, int, int]:
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    named = [number for number, month in enumerate(_MONTHS, 1) if month in text]
    match named, numbers:
        case [month], [_, _] if max(numbers) > 999:
            return max(numbers), month, min(numbers)
        case [], [year, month, day] if year > 999:
            return year, month, day
        case [], [first, second, year] if year > 999:
            if "." in text or first > 12 or first == second:
                return year, second, first
            if second > 12:
                return year, first, second
            raise _AmbiguousError("the day and the month could be either way round")
        case ([], [_, _, _]) | ([_], [_, _]):
            raise _AmbiguousError("the year needs four digits")
    raise ValueError
