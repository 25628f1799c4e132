"""What a file does not say of itself, and how its rows show it. Where they do not, a flag must."""

import math

from kvpool._replay.traces.formats import MICROSECONDS, Format

_UNIX_SECONDS = 1.4e9, 2.2e9  # From 2014 to 2039.
_LATEST = 10**17  # Microseconds.
# The mean gap between arrivals from which Unix seconds may as well be another clock's milliseconds.
_SLOW = 500
# The gap from which rows with block ids are taken for a slice of Mooncake's own files.
_MOONCAKE = 100
# The gap from which they may as well be microseconds. A few rows may be written by hand.
_SPARSE, _SPARSE_IN_FEW, _FEW = 5_000, 100_000, 50
_BRISK = 2  # The gap below which they cannot be milliseconds.
_MOST_MOMENTS = 1 << 16


class TimeUnit:
    def __init__(self, format: Format, given: str | None) -> None:
        self._format, self.known = format, given or format.unit
        self.rows, self.earliest, self._latest = 0, math.inf, 0.0
        self._moments: set[float] = set()  # Mooncake's requests share their times.
        self._has_fractions = False
        self.delay_field: str | None = None

    def see(self, time: float) -> None:
        self.rows += 1
        self.earliest, self._latest = min(self.earliest, time), max(self._latest, time)
        self._has_fractions |= time % 1 != 0
        if len(self._moments) < _MOST_MOMENTS:
            self._moments.add(time)

    def settle(self, has_ids: bool) -> str:
        unit = self.known or self._shown(has_ids)
        if unit is None or self._latest * MICROSECONDS[unit] > _LATEST:
            raise ValueError(
                f"{self._format.time} goes from {self.earliest:.15g} to {self._latest:.15g}, which "
                "does not show its unit: give --time-unit s, ms, us or ns"
            )
        return unit

    def _shown(self, has_ids: bool) -> str | None:
        likely = self._format.likely
        # Only Dynamo and AIPerf write delays, but another log may have a field of AIPerf's name.
        is_theirs = self.delay_field == "delay_ms" or (self.delay_field and not self._has_fractions)
        if likely == "ms" and is_theirs:
            return likely
        moments = len(self._moments) if len(self._moments) < _MOST_MOMENTS else self.rows
        gap = (self._latest - self.earliest) / max(moments - 1, 1)
        for unit, scale in MICROSECONDS.items():
            first, last = (time * scale / 1e6 for time in (self.earliest, self._latest))
            if _UNIX_SECONDS[0] <= first <= last <= _UNIX_SECONDS[1]:
                # Slow ones may as well be the milliseconds of a clock that has run for weeks.
                return None if unit == "s" and gap >= _SLOW else unit
        if likely == "s":
            return likely if self._has_fractions and gap < _BRISK else None
        fits = has_ids and _MOONCAKE <= gap <= (_SPARSE_IN_FEW if moments < _FEW else _SPARSE)
        is_instant = not gap and not self.delay_field
        return likely if (fits and not self._has_fractions) or is_instant else None


class BlockSize:
    """A row has an id for each whole block of its prompt, and may have one for the rest."""

    def __init__(self, format: Format, given: int | None) -> None:
        self._field, self._given = format.blocks, given
        self._usual = format.block_tokens if isinstance(format.block_tokens, int) else 0
        self._least, self._most = 1, math.inf  # The sizes that fit every row.
        self.has_ids = False

    def see(self, ids: int, tokens: int, stated: int | None) -> None:
        self.has_ids = True
        if stated and self._given not in (None, stated):
            raise ValueError(f"the file has blocks of {stated:,} tokens: drop --block-size")
        if size := stated or self._given:
            if ids > (most := -(-tokens // size)):
                advice = "" if stated else ": give their size with --block-size"
                raise ValueError(
                    f"expected at most {most:,} {self._field}, one for each {size} of the "
                    f"{tokens:,} input tokens, got {ids:,}{advice}"
                )
            return
        self._least = max(self._least, tokens // (ids + 1) + 1)
        self._most = min(self._most, (tokens - 1) // (ids - 1) if ids > 1 else math.inf)
        if self._least > self._most:
            raise ValueError(
                f"no size of block fits both the {ids:,} {self._field} of these {tokens:,} input "
                "tokens and the rows before: give the tokens for each id with --block-size"
            )

    def settle(self) -> int:
        if self._given or not self._usual or self._least <= self._usual <= self._most:
            return self._given or self._usual
        if self._least == self._most:
            return self._least
        most = "more" if self._most == math.inf else f"up to {self._most:,}"
        raise ValueError(
            f"each of {self._field} may stand for {self._least:,} tokens or {most}: "
            "give their number with --block-size"
        )


class Turns:
    """Whether a session's rows list their whole prompt, as Dynamo's do, or only what is new."""

    def __init__(self, given: str | None) -> None:
        self._given, self.is_open = given, False
        self._firsts: dict[
            str, int | None
        ] = {}  # Each session's latest first block, if it was whole.
        self._repeated = self._changed = 0

    def see(self, session: str, blocks: tuple[int, ...], is_stated: bool) -> None:
        if session in self._firsts and not is_stated:
            self.is_open = True
            if blocks and (before := self._firsts[session]) is not None:
                self._repeated += blocks[0] == before
                self._changed += blocks[0] != before
        self._firsts[session] = blocks[0] if len(blocks) > 1 else None

    def are_whole(self) -> bool:
        if self._given or not self.is_open:
            return self._given == "whole"
        # Now and then an agent rewrites its context from the start.
        if self._repeated > 4 * self._changed or (self._changed and not self._repeated):
            return bool(self._repeated)
        raise ValueError(
            "no block ids show whether a session's rows list their whole prompt or only its new "
            "tokens: give --turns whole or --turns new"
        )
