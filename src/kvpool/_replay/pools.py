"""A model's pools, and the two questions that admission asks of them."""

from kvpool import BackupStore, KVPool, Ledger, StatePool
from kvpool._replay.sizing import MAX_RUNNING, Sizes


class Pools:
    def __init__(self, sizes: Sizes, device: str) -> None:
        self.sizes = sizes
        self.device = device
        self.chunk_size = sizes.chunk_size
        self.ledger = ledger = Ledger()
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

    def wants(self, tokens: int) -> list[tuple[KVPool, int] | StatePool]:
        """What to ask `Ledger.alloc` for, to start a request with that many tokens."""
        return [*((pool, tokens) for pool in self.kv), *self.states]

    def can_ever_hold(self, tokens: int) -> bool:
        return all(self._pages(tokens) <= pool.usage().capacity for pool in self.kv)

    def has_room(self, tokens: int, running: int) -> bool:
        """Whether a whole prompt fits now, with a page to spare for each running request.

        Admitting on the first chunk alone would start prompts that must be retracted half done.
        """
        for pool in self.kv:
            if self._pages(tokens) + running > pool.available:
                return False
        return running < MAX_RUNNING

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.sizes.page_size)
