"""What kvpool's works share."""

import random
from collections.abc import Sequence

import kvpool
from bench.compare.work import Case


def make_pool(case: Case, device: str = "meta") -> tuple[kvpool.Ledger, kvpool.KVPool]:
    """The books are the same on every device; only tables and copies need memory."""
    ledger = kvpool.Ledger(strict=False)
    spec = kvpool.KVSpec(*case.shape) if case.shape[0] else kvpool.KVSpec(1, 1, 1)
    return ledger, kvpool.KVPool(
        ledger, spec, pages=case.pages, page_size=case.page_size, device=device
    )


class Scope:
    """Retires the benchmark's owners when its work is dropped."""

    def __init__(self, owners: Sequence[kvpool.Owner]) -> None:
        self.owners = owners

    def __del__(self) -> None:
        for owner in self.owners:
            owner.retire()


def scatter_free_pages(kv: kvpool.KVPool | kvpool.BlockKVPool, owner: kvpool.Owner) -> None:
    pages = [kv.alloc(owner, 1) for _ in range(kv.available)]
    random.Random(0).shuffle(pages)
    for page in pages:
        page.release()
