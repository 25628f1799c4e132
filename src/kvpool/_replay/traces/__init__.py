"""Reads request traces, whose formats are told apart by their content."""

import heapq
import itertools
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from kvpool._replay.traces import csv_tables, formats, json_lines, sessions
from kvpool._replay.traces.arrival import Arrival
from kvpool._replay.traces.lines import Lines
from kvpool._replay.traces.rows import Reading
from kvpool._util.files import open_text, undecodable

__all__ = ["Arrival", "Source", "read"]


@dataclass(frozen=True)
class Source:
    """How a trace was read, so that a misreading shows."""

    format: str
    time_unit: str | None
    block_size: int | None
    sessions: int
    span_seconds: float
    requests_per_second: float | None
    warnings: list[str]

    @staticmethod
    def of(
        trace: list[Arrival],
        format: str,
        unit: str | None = None,
        sessions: int = 0,
        warnings: tuple[str, ...] = (),
    ) -> "Source":
        span = (trace[-1].microseconds - trace[0].microseconds) / 1e6
        size = next((each.block_tokens for each in trace if each.blocks), None)
        return Source(
            format, unit, size, sessions, span, len(trace) / span if span else None, [*warnings]
        )


def read(
    path: str | Path,
    limit: int | None = None,
    *,
    columns: str | None = None,
    time_unit: str | None = None,
    block_size: int | None = None,
    step_ms: float = 0,
) -> tuple[list[Arrival], Source]:
    """The earliest `limit` requests in order of time, the first at 0. Ties keep the file's order.

    A `ValueError` names the file, the line and the cause.
    """
    own = [] if columns is None else [formats.from_columns(columns)]
    rows, by_time = [], attrgetter("time")
    with open_text(path) as file:
        lines = Lines(file)
        try:
            if (first := next(lines, None)) is not None:
                text = itertools.chain([first], lines)
                if first.lstrip().startswith(("{", "[")):
                    format, records = json_lines.parse(text, own or formats.JSON_LINES)
                else:
                    format, records = csv_tables.parse(text, own or formats.TABLES)
                reading = Reading(format, time_unit, block_size)
                found = map(reading.row, records)
                rows = (
                    heapq.nsmallest(limit, found, by_time) if limit else sorted(found, key=by_time)
                )
        except UnicodeDecodeError as error:
            number = lines.number + error.object.count(b"\n", 0, error.start)  # it reads ahead
            raise ValueError(f"{path}, line {number}: {undecodable(error)}") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {lines.number}: {error}") from None
    if not rows:
        raise ValueError(f"{path}: expected at least one request, found none")
    try:
        unit, start = reading.unit(), rows[0].time
        shifted = (row._replace(time=row.time - start) for row in rows)
        scale = formats.MICROSECONDS.get(unit, 1)
        arrivals = sessions.arrivals(
            shifted, scale, reading.block_tokens(), step_ms * 1000, reading.warnings
        )
        trace = sorted(arrivals, key=attrgetter("microseconds"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    chats = len({row.session for row in rows} - {None})
    return trace, Source.of(trace, format.name, unit, chats, tuple(dict.fromkeys(reading.warnings)))
