"""The plain values that the ledger and its pools report."""

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvpool._util.text import plural, printable, quoted


class Usage(NamedTuple):
    """A pool's units. Each counts under the first of the last four fields that fits."""

    capacity: int
    held: int
    draining: int
    cached: int
    free: int


class Probe(NamedTuple):
    """What a prefix cache's `match` would do."""

    tokens: int  # that it would serve
    on_host: int  # how many of those it would first have to load
    needs: tuple[int, ...]  # by how much each pool's `available` would fall, in the cache's order
    known: int  # the longest prefix that full attention has, with a checkpoint or window or not


class CacheEvent(NamedTuple):
    """A change in the pages that one tier of a prefix cache has."""

    kind: Literal["stored", "removed", "cleared"]
    tier: Literal["device", "host"]
    hashes: tuple[int, ...]  # one for each page
    # Of a stored event alone:
    parent: int | None  # the hash of the page before these, if there is one
    token_ids: tuple[int, ...]  # signed
    salt: str | int | bytes | None


class Buffer(NamedTuple):
    """One layer's tensor, for an RDMA engine to register. All sizes are in bytes.

    Page or slot `n` is the `unit_bytes` at `address + n * stride`.
    """

    name: str
    layer: int
    address: int
    size: int
    stride: int
    unit_bytes: int


class CallSite(NamedTuple):
    """A line of the caller's code. In an error, `role` says what happened there."""

    file: str
    line: int
    function: str
    role: str = ""
    callers: tuple["CallSite", ...] = ()  # in strict mode, innermost first

    def __str__(self) -> str:
        if not self.file:
            return "an unknown place"
        return f"{printable(os.path.basename(self.file))}:{self.line} in {printable(self.function)}"

    def _with_callers(self) -> str:
        shown = [f"called from {caller}" for caller in self.callers[:_MOST_CALLERS]]
        if hidden := len(self.callers) - len(shown):
            shown.append(f"and {hidden} more, in the error's sites")
        return "\n".join([str(self), *shown])


_MOST_CALLERS = 8


def call_site(frames: Sequence[tuple[str, int, str]], role: str) -> CallSite:
    innermost, *callers = frames or [("", 0, "")]
    return CallSite(*innermost, role, tuple(CallSite(*frame) for frame in callers))


class Holding(NamedTuple):
    """An owner's lease, or what a pin covers in one pool. `unit` is page, slot or byte."""

    pool: str
    amount: int
    unit: str
    site: CallSite

    def __str__(self) -> str:
        return f"{plural(self.amount, self.unit)} of {quoted(self.pool)}"


class Holder(NamedTuple):
    """An owner that holds something, or a pin, whose `id` is its label. `age` is in seconds."""

    kind: Literal["owner", "pin"]
    id: str | int
    owners: tuple[str | int, ...]  # those that a pin is on
    age: float
    site: CallSite
    orphaned: bool
    holdings: tuple[Holding, ...]

    def __str__(self) -> str:
        who = f"{'orphaned ' if self.orphaned else ''}{self.kind} {quoted(self.id)}"
        if self.owners:
            others = len(self.owners) - 1
            who += f" on {quoted(self.owners[0])}{f' and {others} more' if others else ''}"
        alike: dict[tuple[str, str], list[int]] = {}
        for holding in self.holdings:
            alike.setdefault((holding.pool, holding.unit), []).append(holding.amount)
        what = ", ".join(
            f"{plural(sum(amounts), unit)} of {quoted(pool)}"
            + (f" in {len(amounts)} leases" if len(amounts) > 1 else "")
            for (pool, unit), amounts in alike.items()
        )
        return f"{who} has held {what or 'nothing'} for {self.age:.1f} s, since {self.site}"


class Event(NamedTuple):
    """One entry of strict mode's ring. A pin's has a label and no pool; `amount` is its leases."""

    what: str
    owner: str | int | None
    pool: str | None
    amount: int
    label: str
    age: float
    site: CallSite


for _public in Buffer, CacheEvent, CallSite, Holder, Holding, Probe, Usage:
    _public.__module__ = "kvpool"
