"""A model's pools, and the questions that a scheduler asks of them."""

from kvpool import BackupStore, KVPool, Ledger, StatePool
from kvpool._replay.scheduler.prefixes import Prefixes
from kvpool._replay.scheduler.request import Request
from kvpool._replay.scheduler.sizing import Sizes, window_pages


class Pools:
    def __init__(self, sizes: Sizes, device: str, *, strict: bool | None = None) -> None:
        self.sizes = sizes
        self.device = device
        self.chunk_size = sizes.chunk_size
        self.ledger = ledger = Ledger(strict=strict)
        self.kv = [
            KVPool(ledger, spec, pages=pages, page_size=sizes.page_size, device=device, name=name)
            for name, spec, pages in sizes.kv
        ]
        self.states = [
            StatePool(ledger, spec, slots=slots, device=device, name=name)
            for name, spec, slots in sizes.states
        ]
        self.host = BackupStore(ledger, capacity_bytes=sizes.host_bytes)
        self.all: list[KVPool | StatePool | BackupStore] = [*self.kv, *self.states, self.host]
        self.prefixes = None
        if sizes.prefix_cache and self.kv:
            tier = self.host if sizes.host_cache else None
            self.prefixes = Prefixes(self.kv, self.states, tier, sizes.eviction)
        step = max(sizes.chunk_size, 1 + sizes.drafts)
        self._most_pages = [window_pages(pool.spec, step, sizes.page_size) for pool in self.kv]

    def wants(self, tokens: int) -> list[tuple[KVPool, int] | StatePool]:
        """What to ask `Ledger.alloc` for. Windows start empty: they take pages as they move."""
        return [*((pool, 0 if pool.spec.window else tokens) for pool in self.kv), *self.states]

    def can_ever_hold(self, tokens: int) -> bool:
        return all(
            self._pages(tokens, most) <= pool.usage().capacity
            for pool, most in zip(self.kv, self._most_pages, strict=True)
        )

    def has_room(self, prompts: list[int], running: int) -> bool:
        """Whether these many prompt tokens fit now, with a page to spare for each running request.

        Admitting on the first chunk alone would start prompts that must be retracted half done.
        A hit earns no discount: cached pages count as available until they are matched.
        """
        for pool, most in zip(self.kv, self._most_pages, strict=True):
            if sum(self._pages(tokens, most) for tokens in prompts) + running > pool.available:
                return False
        return running < self.sizes.max_running and all(pool.available for pool in self.states)

    def backup_bytes(self, request: Request) -> int:
        """No less than saving it would take."""
        pages = ((seq.pool.spec, len(seq.pages) - seq.pages.count(0)) for seq in request.seqs)
        kv = sum(spec.bytes_per_token * count * self.sizes.page_size for spec, count in pages)
        return kv + sum(pool.spec.bytes_per_slot for pool in self.states)

    def transfer_bytes(self, tokens: int) -> int:
        """A prompt's KV, in a window pool from the page where its last window starts, and state."""
        total, page = sum(pool.spec.bytes_per_slot for pool in self.states), self.sizes.page_size
        for pool in self.kv:
            first = max(0, tokens - (pool.spec.window or tokens)) // page * page
            total += (tokens - first) * pool.spec.bytes_per_token
        return total

    def _pages(self, tokens: int, most: int) -> int:
        return min(-(-tokens // self.sizes.page_size), most)
