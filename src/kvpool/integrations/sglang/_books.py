"""The shadow of one scheduler's pools."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kvpool import CorruptionError, Lease, Owner, SlotPool
from kvpool.integrations._watch import Watch, cannot_watch
from kvpool.integrations.sglang._requests import Requests
from kvpool.shadow import ShadowPool

# SGLang sets no limit on backups; this only has to exceed the number of retracted requests.
_MAX_BACKUPS = 1 << 16


class Batch(NamedTuple):
    """One allocation serves these requests in turn, with so many tokens or slots for each."""

    reqs: Sequence[Any]
    counts: Sequence[int]


class Books:
    def __init__(self, scheduler: Any, watch: Watch) -> None:
        self.watch = watch
        self.requests = Requests(watch)
        # SGLang's allocators are not told whom a call is for, so the hooks around them say.
        self.actor: Owner | Batch | None = None
        self.pools: list[ShadowPool | SlotPool] = []

        allocator = scheduler.token_to_kv_pool_allocator
        self.page_size: int = allocator.page_size
        self.kv = self._shadow("kv", "page", allocator.size // self.page_size)
        self.rows = self._shadow("rows", "row", scheduler.req_to_token_pool._alloc_size - 1)
        if allocator.state is not None:
            self.mamba = self._shadow("mamba", "slot", allocator.state.slots.size)
        if scheduler.disaggregation_mode.value != "null":
            buffers = scheduler.req_to_metadata_buffer_idx_allocator.size
            self.metadata = self._shadow("metadata", "buffer", buffers, first=0)
        if scheduler.disaggregation_mode.value == "decode":
            self.backups = SlotPool(watch.ledger, slots=_MAX_BACKUPS, name="backups")
            self.pools.append(self.backups)

    def _shadow(self, name: str, unit: str, units: int, first: int = 1) -> ShadowPool:
        pool = ShadowPool(self.watch.ledger, units=units, name=name, first=first, unit=unit)
        self.pools.append(pool)
        return pool

    def caller(self) -> Owner:
        return self.actor if isinstance(self.actor, Owner) else self.requests.on_stack()

    def allocated(self, pool: ShadowPool, indices: Any, per_unit: int) -> None:
        """`indices` is the allocator's tensor. A page is new where its first token is in it."""
        values = indices.cpu().numpy()
        firsts = np.flatnonzero(values % per_unit == 0)
        units = (values[firsts] // per_unit).tolist()
        if not isinstance(self.actor, Batch):
            self.acquire(pool, self.caller(), units)
            return
        reqs, counts = self.actor
        if sum(counts) != len(values):
            reason = f"a batch that needs {sum(counts)} indices of {pool.name} got {len(values)}"
            raise cannot_watch("SGLang", reason)
        takers = np.searchsorted(np.cumsum(counts), firsts, side="right").tolist()
        start = 0
        for taker, run in itertools.groupby(takers):
            stop = start + len(list(run))
            self.acquire(pool, self.requests.owner(reqs[taker]), units[start:stop])
            start = stop

    def acquire(self, pool: ShadowPool, owner: Owner, units: list[int]) -> None:
        try:
            pool.acquire(owner, units)
        except CorruptionError:
            with self.watch.surviving():
                raise
            pool.share(owner, units)  # both use it now, and both will free it

    def release(self, pool: ShadowPool, owner: Owner, units: list[int]) -> None:
        if owner is self.requests.nobody:
            # All that can be known is whether anyone holds it.
            for unit in units:
                pool.release(next(iter(pool.holders(unit)), owner), [unit])
        elif not pool.release(owner, units):
            pool.release(owner, _held(pool, owner, units))  # the engine goes on to free these

    def cached(self, pool: ShadowPool, units: list[int]) -> None:
        owner, tree = self.caller(), self.requests.tree
        if not pool.transfer(owner, units, tree):
            pool.release(owner, _held(pool, owner, units))
            pool.share(tree, units)

    def leases(self, owner: Owner, pool: ShadowPool | SlotPool) -> list[Lease]:
        return [lease for lease in owner.leases if lease.pool is pool]

    def cleared(self, pool: ShadowPool) -> None:
        for owner in [*self.watch.owners.values(), *self.watch.leaked]:
            for lease in self.leases(owner, pool):
                lease.release()


def _held(pool: ShadowPool, owner: Owner, units: list[int]) -> list[int]:
    return [unit for unit in dict.fromkeys(units) if owner in pool.holders(unit)]
