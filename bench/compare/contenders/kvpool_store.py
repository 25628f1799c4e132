"""kvpool's host store, full of holes and after long use."""

import random
from time import perf_counter_ns

import numpy as np
import torch

import kvpool
from bench.compare.contenders.kvpool_pools import Scope
from bench.compare.work import Case, Turns, Work, looped

__all__ = ["store_age", "store_holes"]

YOUNG = 2000  # requests, which fill the store


def store_holes(case: Case) -> Work:
    """A backup that is larger than any of the `case.pages` holes."""
    ledger = kvpool.Ledger(strict=False)
    kv = kvpool.KVPool(ledger, kvpool.KVSpec(1, 1, 1), pages=4, page_size=1, device="meta")
    host = kvpool.BackupStore(ledger, capacity_bytes=1 << 30)
    owners = [ledger.owner(number) for number in range(2 * case.pages)]
    for owner in owners:
        kv.alloc(owner, 1)
        host.save(owner)
    for owner in owners[::2]:
        owner.retire()
    larger = ledger.owner("larger")

    def loop(turns: Turns) -> None:
        for _ in turns:
            kv.alloc(larger, 4)
            host.save(larger).release()

    return Work(looped(loop).run, keep=Scope(owners))


def store_age(case: Case) -> Work:
    """A hybrid's request, after `case.requests` others. Its states are no multiple of a page."""
    ledger, chance = kvpool.Ledger(strict=False), random.Random(0)
    kv = kvpool.KVPool(ledger, kvpool.KVSpec(3, 1, 4), pages=4000, page_size=16)
    spec = kvpool.StateSpec(3, {"conv": ((37, 3), torch.bfloat16)})
    host = kvpool.BackupStore(ledger, capacity_bytes=12_288_000)
    cache = kvpool.PrefixCache(kv, kvpool.StatePool(ledger, spec, slots=64), host=host)
    chats = [np.arange(0)] * 250

    def request() -> int:
        ids = chance.choice(chats)[: 3000 if chance.random() < 0.6 else 0]
        if chance.random() < 0.5:
            ids = ids[: chance.randrange(len(ids) + 1)]
        ids = np.append(ids, chance.getrandbits(50) + np.arange(chance.randrange(17, 1000)))
        chats[chance.randrange(len(chats))] = ids
        end, began = (len(ids) - 1) // 16 * 16, perf_counter_ns()
        with ledger.owner("request") as owner:
            seq, state = leases = cache.match(owner, ids)
            new = end - seq.tokens
            ledger.extend(leases, new)
            ledger.commit(leases, new)
            cache.insert(seq, ids, limit=end, checkpoint=state)
        return perf_counter_ns() - began

    work = Work(lambda count: sum(request() for _ in range(count)))
    work.run(case.requests)
    return work
