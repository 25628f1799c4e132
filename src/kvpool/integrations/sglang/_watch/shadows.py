"""The shadows of one scheduler's pools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kvpool import CorruptionError, InFlightError, Lease, Owner, Pin, SlotPool, _internal
from kvpool.integrations._engine.hooks import cannot_watch
from kvpool.integrations._engine.watch import Watch
from kvpool.integrations.sglang._watch.backlog import Backlog
from kvpool.integrations.sglang._watch.requests import Requests
from kvpool.shadow import ShadowPool

# SGLang sets no limit on backups; this only has to exceed the number of retracted requests.
_MAX_BACKUPS = 1 << 16


class Takers(NamedTuple):
    """One allocation serves these owners in turn, with so many tokens or slots for each."""

    owners: Sequence[Owner]
    counts: int | Sequence[int]
    site: int = 0  # finding the line from inside the allocator means a walk through many frames


class Shadows:
    """A method that takes `values` or `units` judges them, and so is called through the backlog."""

    def __init__(self, scheduler: Any, watch: Watch) -> None:
        self.watch = watch
        self.backlog = Backlog(watch.ledger, lambda: scheduler.forward_ct)
        self.requests = Requests(watch, self.backlog)
        # SGLang's allocators are not told whom a call is for, so the hooks around them say.
        self.actor: Owner | Takers | None = None
        self.pools: list[ShadowPool | SlotPool] = []
        self._pinned: dict[Pin, tuple[ShadowPool, Any]] = {}

        allocator = scheduler.token_to_kv_pool_allocator
        size = self.page_size = allocator.page_size
        self.kv = self._shadow("kv", "page", allocator.size_full // size, page_size=size)
        self.window = None
        if allocator.has_window_pool:
            self.window = self._shadow("window", "page", allocator.size_swa // size, page_size=size)
        self.rows = self._shadow("rows", "row", scheduler.req_to_token_pool._alloc_size - 1)
        if allocator.state is not None:
            self.mamba = self._shadow("mamba", "slot", allocator.state.slots.size)
        if scheduler.disaggregation_mode.value != "null":
            buffers = scheduler.req_to_metadata_buffer_idx_allocator.size
            self.metadata = self._shadow("metadata", "buffer", buffers, first=0)
        if scheduler.disaggregation_mode.value == "decode":
            self.backups = SlotPool(watch.ledger, slots=_MAX_BACKUPS, name="backups")
            self.pools.append(self.backups)

    def _shadow(
        self, name: str, unit: str, units: int, first: int = 1, page_size: int = 1
    ) -> ShadowPool:
        pool = ShadowPool(
            self.watch.ledger, units=units, name=name, first=first, unit=unit, page_size=page_size
        )
        self.pools.append(pool)
        return pool

    def caller(self) -> Owner:
        return self.actor if isinstance(self.actor, Owner) else self.requests.on_stack()

    def allocated(self, pool: ShadowPool, takers: Takers, values: Any) -> None:
        """`values` are token locations. A page is new where its first token is among them."""
        try:
            _internal.deal(pool, *takers, values)
        except ValueError as error:
            reason = f"an allocation from {pool.name} does not fit its batch ({error})"
            raise cannot_watch("SGLang", reason) from error
        except CorruptionError:
            with self.watch.surviving():
                raise
            ends = np.cumsum(np.broadcast_to(takers.counts, len(takers.owners)))
            parts = np.split(np.asarray(values), ends[:-1])
            for owner, own in zip(takers.owners, parts, strict=True):
                pool.share(owner, own[own % pool.page_size == 0] // pool.page_size)

    def acquire(self, pool: ShadowPool, owner: Owner, unit: int) -> None:
        try:
            pool.acquire(owner, [unit])
        except CorruptionError:
            with self.watch.surviving():
                raise
            pool.share(owner, [unit])  # both use it now, and both will free it

    def freed_tokens(self, pool: ShadowPool, owner: Owner, values: Any) -> None:
        pages = _pages(pool, values)
        self.release(pool, owner, np.unique(pages) if pool.page_size > 1 else pages)

    def freed_segment(self, pool: ShadowPool, owner: Owner, values: Any) -> None:
        """By one token of each page."""
        self.release(pool, owner, _pages(pool, values))

    def release(self, pool: ShadowPool, owner: Owner, units: Any) -> None:
        try:
            self._release(pool, owner, units)
        except InFlightError:
            with self.watch.surviving():
                raise
            pins = self._pinned.items()
            self.unpin([pin for pin, (of, at) in pins if of is pool and np.isin(at, units).any()])
            self._release(pool, owner, units)

    def _release(self, pool: ShadowPool, owner: Owner, units: Any) -> None:
        if owner is self.requests.nobody:
            # All that can be known is whether anyone holds it.
            for unit in units:
                pool.release(next(iter(pool.holders(unit)), owner), [unit])
        elif not pool.release(owner, units):
            pool.release(owner, _held(pool, owner, units))  # the engine goes on to free these

    def cached(self, pool: ShadowPool, owner: Owner, values: Any) -> None:
        """By one token of each page."""
        units, tree = _pages(pool, values), self.requests.tree
        if not pool.transfer(owner, units, tree):
            pool.release(owner, _held(pool, owner, units))
            pool.share(tree, units)

    def pin(self, pool: ShadowPool, owner: Owner, label: str, into: list[Pin], units: Any) -> None:
        """With no timeout: a receive rightly lasts as long as the prefill server's queue."""
        with self.watch.surviving():
            into.append(pool.pin(owner, units, label, timeout=None))
            self._pinned[into[-1]] = pool, units.copy()

    def unpin(self, pins: Sequence[Pin]) -> None:
        for pin in pins:
            if self._pinned.pop(pin, None):
                pin.release()

    def leases(self, owner: Owner, pool: ShadowPool | SlotPool) -> list[Lease]:
        return [lease for lease in owner.leases if lease.pool is pool]

    def cleared(self, pool: ShadowPool) -> None:
        for owner in [*self.watch.owners.values(), *self.watch.leaked]:
            for lease in self.leases(owner, pool):
                lease.release()

    def close(self) -> None:
        self.backlog.entries.clear()
        self.unpin(list(self._pinned))
        self.watch.close()


def _pages(pool: ShadowPool, values: Any) -> Any:
    """Location 0 is padding, and what a token without a window page maps to."""
    locations = np.asarray(values)
    return locations[locations > 0] // pool.page_size


def _held(pool: ShadowPool, owner: Owner, units: Any) -> list[int]:
    return [unit for unit in dict.fromkeys(map(int, units)) if owner in pool.holders(unit)]
