"""What a file does not say of itself: the unit of its times, and the size of its blocks."""

import math
from typing import NamedTuple

from kvpool._replay.traces import dates
from kvpool._replay.traces.fields import Record
from kvpool._replay.traces.formats import DATE, MICROSECONDS, Format

_UNIX_SECONDS = 1e9, 4e9  # From 2001 to 2096. As milliseconds, they are all in early 1970.
_BUSIEST = 200  # Requests a second. Past this, "milliseconds" are more likely seconds.
_LATEST = 10**17  # Microseconds.


class Row(NamedTuple):
    time: float  # In the file's unit, or in microseconds if it has dates.
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...]
    session: str | None
    delay: float | None  # In place of a time of its own: after the turn before has ended.
    is_whole: bool  # A turn that lists its history too.


class Reading:
    """Turns records into rows, and weighs all of them before it settles either question."""

    def __init__(self, format: Format, unit: str | None, block_tokens: int | None) -> None:
        self.format, self.warnings = format, list[str]()
        self._unit, self._block_tokens = unit, block_tokens
        self._has_dates = format.unit == DATE and unit is None
        self._times: dict[str, float] = {}  # Of each session's last turn.
        self._rows, self._earliest, self._latest, self._has_fractions = 0, math.inf, 0.0, False
        # The sizes under which every row has an id for each of its blocks.
        self._sizes = [block_tokens] if block_tokens else [1 << n for n in range(17)]
        self._overfull: str | None = None

    def row(self, record: Record) -> Row:
        format = self.format
        session = None if (id := record.get(format.session)) is None else str(id)
        delay = None
        if (
            session is not None
            and record.get(format.time) is None
            and (session in self._times or record.get("delay") is not None)
        ):
            delay = 0 if record.get("delay") is None else record.time("delay")
            time = self._times.get(session, self._earliest if self._rows else 0) + delay
        else:
            time = self._time(record)
        if session is not None:
            self._times[session] = time
        row = Row(
            time,
            record.tokens(format.input),
            record.tokens(format.output),
            record.ids(format.blocks),
            session,
            delay,
            session is not None
            and str(record.get("context_mode")).lower().startswith("message_array"),
        )
        if row.blocks:
            self._weigh(len(row.blocks), max(row.input_tokens, 1))
        return row

    def unit(self) -> str:
        if self._has_dates:
            return DATE
        unit = self._unit or self.format.unit
        if unit is None or self._latest * MICROSECONDS[unit] > _LATEST:
            raise ValueError(
                f"{self.format.time} goes up to {self._latest:g}: give its unit with --time-unit"
            )
        if self._unit or unit != "ms":
            return unit
        span = self._latest - self._earliest
        if _UNIX_SECONDS[0] <= self._earliest <= self._latest <= _UNIX_SECONDS[1]:
            self.warnings.append(
                f"{self.format.time} was read as seconds since 1970, as GuideLLM has it: if it is "
                "in milliseconds, give --time-unit ms"
            )
            return "s"
        if span > 0 and (self._has_fractions or (self._rows - 1) * 1000 > _BUSIEST * span):
            self.warnings.append(
                f"{self.format.time} was read as milliseconds, which makes the trace "
                f"{span / 1000:,.3f} s long: if it is in seconds, as GuideLLM has it, give "
                "--time-unit s"
            )
        return unit

    def block_tokens(self) -> int:
        usual = self._block_tokens or self.format.block_tokens
        if usual in self._sizes or self._block_tokens:
            return usual
        if not self._sizes:
            self.warnings.append(
                f"{self.format.blocks} were read as one for each {usual} tokens, and so cover "
                "only the start of some prompts: give --block-size if they stand for more"
            )
            return usual
        size = min(self._sizes, key=lambda size: abs(size - usual))
        self.warnings.append(
            f"{self.format.blocks} were read as one for each {size:,} tokens, which fits every "
            f"row as {usual} does not: give --block-size if that is wrong"
        )
        return size

    def _time(self, record: Record) -> float:
        name, value = self.format.time, record.need(self.format.time)
        if not self._rows and self.format.unit is None:
            self._has_dates = ":" in str(value)
        time = dates.microseconds(name, str(value)) if self._has_dates else record.time(name)
        self._rows += 1
        self._earliest, self._latest = min(self._earliest, time), max(self._latest, time)
        self._has_fractions |= time % 1 != 0
        return time

    def _weigh(self, ids: int, tokens: int) -> None:
        self._sizes = [size for size in self._sizes if tokens // size <= ids <= -(-tokens // size)]
        usual = self._block_tokens or self.format.block_tokens
        # Smaller blocks, read as larger ones, would overstate the hits.
        if ids > (most := -(-tokens // usual)):
            self._overfull = self._overfull or (
                f"expected at most {most:,} {self.format.blocks}, one for each {usual} of the "
                f"{tokens:,} input tokens, got {ids:,}: give their size with --block-size"
            )
        if self._overfull and not self._sizes:
            raise ValueError(self._overfull)
