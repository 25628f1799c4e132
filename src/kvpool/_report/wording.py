"""A snapshot's facts as plain text, for the terminal and the page alike."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

from kvpool import CallSite
from kvpool._report.schema import Count, Event, Holder, Id, Pool, Site, Snapshot
from kvpool._util.text import format_bytes, quoted

_MOST_NAMED = 3


@dataclass
class AlikeHolders:
    """The owners that acquired at one line, or the pins made there."""

    kind: str
    site: str
    holders: dict[int, Holder] = field(default_factory=dict)  # by position, so oldest first
    amounts: Counter[tuple[str, str]] = field(default_factory=Counter)

    @property
    def who(self) -> str:
        orphans = sum(holder["orphaned"] for holder in self.holders.values())
        return amount(len(self.holders), self.kind) + (f" ({orphans} orphaned)" if orphans else "")

    @property
    def oldest(self) -> str:
        holders = list(self.holders.values())
        return f"{duration(holders[0]['age'])}: {names([holder['id'] for holder in holders])}"


def by_site(snapshot: Snapshot) -> list[AlikeHolders]:
    """Owners before pins; within each, the largest share of a pool first."""
    groups: dict[tuple[object, ...], AlikeHolders] = {}
    for position, holder in enumerate(snapshot["holders"]):
        for pool, count, unit, site in holder["holdings"] or [("", Count(0), "", holder["site"])]:
            site = holder["site"] if holder["kind"] == "pin" else site
            key = (holder["kind"], *snapshot["sites"][site][:3])
            if key not in groups:
                groups[key] = AlikeHolders(holder["kind"], place(snapshot, site))
            groups[key].holders[position] = holder
            if unit:
                groups[key].amounts[pool, unit] += count
    capacity = {pool["name"]: sum(pool["use"]) for pool in snapshot["pools"]}

    def share(group: AlikeHolders) -> float:
        shares = (count / (capacity.get(pool) or 1) for (pool, _), count in group.amounts.items())
        return max(shares, default=0)

    return sorted(groups.values(), key=lambda group: (group.kind, -share(group)))


def heading(snapshot: Snapshot) -> str:
    taken = datetime.fromtimestamp(max(0, snapshot["time"]), UTC)
    mode = "strict" if snapshot["strict"] else "default"
    return f"{taken:%Y-%m-%d %H:%M:%S} UTC, after {amount(snapshot['steps'], 'step')}, {mode} mode"


def tally(snapshot: Snapshot) -> str:
    counts = sorted(snapshot["violation_counts"].items())
    return ", ".join(f"{count:,} {kind}" for kind, count in counts)


def place(snapshot: Snapshot, site: Site) -> str:
    return str(CallSite(*snapshot["sites"][site][:3]))


def stack(snapshot: Snapshot, site: Site | None) -> str:
    frames = []
    while site is not None:
        file, line, function, site = snapshot["sites"][site]
        frames.append(f"{file}:{line} in {function}" if file else "an unknown place")
    return "\n".join(frames)


def facts(pool: Pool) -> str:
    unit, capacity = pool["unit"], sum(pool["use"])
    parts = [amount(capacity, unit)]
    if pool["kind"] == "kv":
        parts[0] += f" of {amount(pool['page_size'], 'token')}"
    if unit != "byte" and pool["unit_bytes"]:
        parts.append(amount(capacity * pool["unit_bytes"], "byte"))
    if pool["evictions"]:
        parts.append(f"{amount(pool['evictions'], unit)} evicted")
    if pool["saves"]:
        parts.append(amount(pool["saves"], "save"))
    if pool.get("bytes_in"):
        parts.append(
            f"{amount(pool['bytes_in'], unit)} in, {amount(pool.get('bytes_out', 0), unit)} out"
        )
    return ", ".join(parts)


def detail(snapshot: Snapshot, event: Event) -> str:
    _, _, pool, count, label, _, _ = event
    unit = next((each["unit"] for each in snapshot["pools"] if each["name"] == pool), "unit")
    what = "" if pool is None else f"{amount(count, unit)} of {quoted(pool)} "
    return what + (quoted(label) if label else "")


def names(ids: list[Id]) -> str:
    others = len(ids) - _MOST_NAMED
    return ", ".join(map(quoted, ids[:_MOST_NAMED])) + (f" and {others:,} more" * (others > 0))


def holdings(amounts: Counter[tuple[str, str]]) -> str:
    parts = (f"{amount(count, unit)} of {quoted(pool)}" for (pool, unit), count in amounts.items())
    return ", ".join(parts) or "nothing"


def held_by(holder: Holder) -> str:
    amounts: Counter[tuple[str, str]] = Counter()
    for pool, count, unit, _ in holder["holdings"]:
        amounts[pool, unit] += count
    return holdings(amounts)


def amount(count: int, unit: str) -> str:
    if unit == "byte" and count >= 1024:
        return format_bytes(count)
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def figure(count: int, unit: str) -> str:
    """For a column whose unit is given elsewhere."""
    return amount(count, unit) if unit == "byte" and count else f"{count:,}"


def duration(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1000:.1f} ms"
