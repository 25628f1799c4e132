"""All that the native module asks of Python. `import kvpool` registers this module with it."""

import os
from typing import Any

from kvpool import _native
from kvpool._books import errors
from kvpool._books.errors import PoolExhaustedError, describe_reason, log_orphan, warn_stalled
from kvpool._books.journal import Journal
from kvpool._books.records import CacheEvent, Event, Holder, Holding, Probe, Usage, call_site
from kvpool._books.settings import strictness

# In the order of core::Fault.
ERRORS = (
    errors.DoubleReleaseError,
    errors.UseAfterReleaseError,
    errors.OrphanError,
    errors.ZombieError,
    errors.UncommittedError,
    errors.InFlightError,
    errors.RankDivergenceError,
    errors.CorruptionError,
)

# These import late what `import kvpool` should not load.


def record(ledger: _native.Ledger, error: errors.OwnershipError, history: list[Event]) -> None:
    journal = _native.journal(ledger)
    journal.add(error, history)
    if journal.counts.total() == 1 and (folder := os.environ.get("KVPOOL_SNAPSHOT_DIR")):
        from kvpool._report.snapshot import write_on_violation

        write_on_violation(ledger, error, folder)


def snapshot(ledger: _native.Ledger) -> dict[str, Any]:
    from kvpool._report.snapshot import take

    return take(ledger)


def stream_handle(stream: object) -> int:
    from kvpool._tensors.devices import stream_handle

    return stream_handle(stream)


def int64_tensor(data: bytearray) -> object:
    from kvpool._tensors.devices import int64_tensor

    return int64_tensor(data)
