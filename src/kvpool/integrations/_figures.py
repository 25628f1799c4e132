"""A ledger's figures, as metrics with labels."""

from collections.abc import Iterator

from kvpool import Ledger, OwnershipError, _internal
from kvpool._report.schema import STATES
from kvpool._util.text import safe

GAUGES = {
    "units": "A pool's pages, slots, blocks or bytes, by state.",
    "oldest_pin_seconds": "The age of the oldest pin, or 0.",
}
COUNTERS = {
    "violations": "Ownership errors raised or handed to on_violation.",
    "prefix_query_tokens": "Tokens that prefix caches were asked to match.",
    "prefix_hit_tokens": "Tokens that prefix caches matched.",
    "host_hit_tokens": "Matched tokens that only a host tier had.",
    "host_bytes": "Bytes copied in and out of a backup store.",
    "host_blocks": "Blocks copied in and out of the host store of a Blocks.",
    "evictions": "Pages, slots, blocks or host bytes evicted from a prefix cache.",
    "retractions": "Owners saved to a backup store.",
    "steps": "Calls of ledger.check().",
}
# Each starts at 0, or `increase()` would miss the first violation.
_KINDS = [kind.__name__ for kind in OwnershipError.__subclasses__() if kind.__module__ == "kvpool"]


def figures(ledger: Ledger) -> Iterator[tuple[str, dict[str, str], float]]:
    state, taken = _internal.state(ledger, False), set()
    for pool in state["pools"]:
        name, repeat = safe(pool["name"]), 1
        while name in taken:  # Prometheus refuses two series with the same labels
            repeat += 1
            name = f"{safe(pool['name'])}#{repeat}"
        taken.add(name)
        labels = {"pool": name, "unit": safe(pool["unit"])}
        for state_name, count in zip(STATES, pool["usage"][1:], strict=True):
            yield "units", {**labels, "state": state_name}, count
        if pool["kind"] == "backup":
            yield "retractions", {"pool": name}, pool["saves"]
            for direction in ("in", "out"):
                yield (
                    f"host_{pool['unit']}s",
                    {"pool": name, "direction": direction},
                    pool[f"bytes_{direction}"],
                )
        if pool["kind"] in ("kv", "state", "blocks", "backup"):
            yield "evictions", labels, pool["evictions"]
    for kind, count in {**dict.fromkeys(_KINDS, 0), **_internal.journal(ledger).counts}.items():
        yield "violations", {"kind": kind}, count
    yield "oldest_pin_seconds", {}, state["oldest_pin"]
    yield "prefix_query_tokens", {}, state["prefix_tokens"]
    yield "prefix_hit_tokens", {}, state["prefix_hit_tokens"]
    yield "host_hit_tokens", {}, state["host_hit_tokens"]
    yield "steps", {}, state["steps"]
