"""What a ledger remembers of its violations, and what it says at exit."""

import atexit
import os
import sys
import time
import weakref
from collections import Counter, deque
from typing import TYPE_CHECKING, NamedTuple

from kvpool._books.records import CallSite, Event
from kvpool._util.text import plural

if TYPE_CHECKING:
    from kvpool._books.errors import OwnershipError
    from kvpool._native import Ledger

_KEPT = 16  # of the first violations, and of the latest
_MOST_LISTED = 5


class Violation(NamedTuple):
    kind: str
    message: str
    owner: str | int | None
    sites: tuple[CallSite, ...]
    time: float
    history: list[Event]  # the owner's latest events, in strict mode; ages are as of `time`


class Journal:
    """Plain data only: an error's traceback would keep the caller's frames, and tokens, alive."""

    def __init__(self, ledger: "Ledger", strict: bool) -> None:
        if strict:
            _strict_ledgers.add(ledger)
        self.counts: Counter[str] = Counter()
        self._first: list[Violation] = []
        self._latest: deque[Violation] = deque(maxlen=_KEPT)

    @property
    def violations(self) -> list[Violation]:
        return [*self._first, *self._latest]

    def add(self, error: "OwnershipError", history: list[Event]) -> None:
        kind, message = type(error).__name__, str(error)
        self.counts[kind] += 1
        if any(known.message == message for known in self.violations):
            return  # an orphan comes again with every check
        entry = Violation(kind, message, error.owner, error.sites, time.time(), history)
        (self._first if len(self._first) < _KEPT else self._latest).append(entry)


_strict_ledgers: "weakref.WeakSet[Ledger]" = weakref.WeakSet()
unlist = _strict_ledgers.discard


@atexit.register
def _list_holders() -> None:
    for ledger in list(_strict_ledgers):
        if not (holders := ledger.holders()):
            continue
        lines = [f"kvpool: at exit, {plural(len(holders), 'holder')} had not let go, oldest first:"]
        lines += [f"  {holder}" for holder in holders[:_MOST_LISTED]]
        if len(holders) > _MOST_LISTED:
            lines.append(f"  and {len(holders) - _MOST_LISTED} more: ledger.holders() has them all")
        print(*lines, sep="\n", file=sys.stderr)


# A forked child holds nothing: what its copy of the books shows is its parent's.
os.register_at_fork(after_in_child=_strict_ledgers.clear)
