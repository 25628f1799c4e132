"""Takes a snapshot of a ledger's books, and writes one when the first violation comes."""

import contextlib
import itertools
import json
import logging
import os
import time
import uuid
from typing import Any

from kvpool import CallSite, Holder, Ledger, OwnershipError, Usage, __version__, _internal
from kvpool._books.records import Event
from kvpool._internal import Violation
from kvpool._report import schema
from kvpool._util.files import write_whole


class _Sites:
    """Stores each frame once, after its caller, so that stacks share their outer part."""

    def __init__(self) -> None:
        self.frames: dict[tuple[str, int, str, int | None], int] = {}

    def add(self, site: CallSite) -> int | None:
        index = None
        for frame in (*reversed(site.callers), site):
            key = (frame.file, frame.line, frame.function, index)
            index = self.frames.setdefault(key, len(self.frames))
        return index


def take(ledger: Ledger) -> dict[str, Any]:
    """Only lists, never tuples, so that the result equals what is read back from its JSON."""
    state = _internal.state(ledger, True)
    sites, now, journal = _Sites(), time.time(), _internal.journal(ledger)
    timeline = state["timeline"]
    return {
        "format": schema.NAME,
        "version": schema.VERSION,
        "kvpool": __version__,
        "time": _seconds(now),
        "strict": ledger.strict,
        "steps": state["steps"],
        "prefix_tokens": state["prefix_tokens"],
        "prefix_hit_tokens": state["prefix_hit_tokens"],
        "host_hit_tokens": state["host_hit_tokens"],
        "samples": [[step, _seconds(age)] for step, age, _ in timeline],
        "pools": [
            _pool(pool, [usages[index] for _, _, usages in timeline if index < len(usages)])
            for index, pool in enumerate(state["pools"])
        ],
        "holders": [_holder(holder, sites) for holder in state["holders"]],
        "violation_counts": dict(journal.counts),
        "violations": [_violation(violation, now, sites) for violation in journal.violations],
        "events": [_event(event, sites) for event in state["events"]],
        "sites": [list(frame) for frame in sites.frames],
    }


def write_on_violation(ledger: Ledger, error: OwnershipError, folder: str) -> None:
    """Never raises: the violation is what the caller must see."""
    log, kind = logging.getLogger("kvpool"), type(error).__name__
    # Containers that share a folder often share a process id too.
    name = f"kvpool-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{uuid.uuid4().hex[:8]}.json"
    with contextlib.suppress(Exception):  # a logging handler may raise too
        try:
            path = os.path.abspath(os.path.join(os.path.expanduser(folder), name))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_whole(path, json.dumps(take(ledger), separators=(",", ":")) + "\n")
        except Exception as failure:
            log.warning("kvpool: no snapshot of this %s in %s: %s", kind, folder, str(failure))
        else:
            log.warning("kvpool: a snapshot of this %s, for `kvpool report`, is in %s", kind, path)


def _seconds(value: float) -> float:
    return round(value, 6)


def _pool(pool: dict[str, Any], history: list[Usage]) -> dict[str, Any]:
    same = ("name", "kind", "unit", "page_size", "unit_bytes", "evictions", "saves")
    return {
        **{key: pool[key] for key in same},
        **{key: pool[key] for key in ("bytes_in", "bytes_out") if pool["kind"] == "backup"},
        "use": list(pool["usage"][1:]),
        "history": [list(usage[1:]) for usage in history],
        "units_per_cell": pool["units_per_cell"],
        "map": [[len(list(run)), list(cell[1:])] for cell, run in itertools.groupby(pool["map"])],
    }


def _holder(holder: Holder, sites: _Sites) -> dict[str, Any]:
    return {
        "kind": holder.kind,
        "id": holder.id,
        "owners": list(holder.owners),
        "age": _seconds(holder.age),
        "site": sites.add(holder.site),
        "orphaned": holder.orphaned,
        "holdings": [[*holding[:3], sites.add(holding.site)] for holding in holder.holdings],
    }


def _violation(violation: Violation, now: float, sites: _Sites) -> dict[str, Any]:
    return {
        "kind": violation.kind,
        "message": violation.message,
        "owner": violation.owner,
        "age": _seconds(max(0.0, now - violation.time)),
        "sites": [[site.role, sites.add(site)] for site in violation.sites],
        "history": [_event(event, sites) for event in violation.history],
    }


def _event(event: Event, sites: _Sites) -> list[Any]:
    return [*event[:5], _seconds(event.age), sites.add(event.site)]
