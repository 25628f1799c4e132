"""kvpool as a scheduler with workers: its plans, and the copier that runs them."""

import pickle
from collections.abc import Callable
from time import perf_counter_ns

import numpy as np
import torch

import kvpool
from bench.compare.contenders.kvpool_pools import Scope, make_pool, scatter_free_pages
from bench.compare.work import BATCH, Case, Work

__all__ = [
    "copier_load",
    "copier_mirror",
    "copier_save",
    "empty_plan",
    "plan_cost",
    "product_beside_copier",
    "product_beside_pool",
]

STEPS = 512  # then the batch starts again
PRODUCT = 8192  # the side of its matrices: on any GPU, it ends before the copy beside it


def _summed(once: Callable[[], int]) -> Work:
    return Work(lambda count: sum(once() for _ in range(count)))


def empty_plan(case: Case, *, takes: bool = True) -> Work:
    """A decode step without `fill`, since such a scheduler has no tables."""
    ledger = kvpool.Ledger(strict=False)
    blocks = kvpool.Blocks(ledger, case.pages)
    kv = blocks.kv_pool("full", page_size=case.page_size)
    cache = kvpool.PrefixCache(kv, host=blocks.host_store(case.pages))
    owners = [ledger.owner(i) for i in range(BATCH)]

    def run(count: int) -> int:
        took = 0
        for first in range(0, count, STEPS):
            seqs = [kv.alloc(o, case.tokens + i % case.page_size) for i, o in enumerate(owners)]
            ledger.commit(seqs, [seq.tokens for seq in seqs])
            began = perf_counter_ns()
            for _ in range(min(count - first, STEPS)):
                ledger.extend(seqs, 1)
                if takes and blocks.take_plan():
                    raise AssertionError("a decode step has nothing to copy")
                pin = ledger.pin(owners, "decode")
                ledger.commit(seqs, 1)
                pin.release()
                ledger.check(owners)
            took += perf_counter_ns() - began
            for seq in seqs:
                seq.release()
        return took

    return Work(run, keep=(cache, Scope(owners)))


class _Cluster:
    """Scattered blocks, and one worker with a tensor for each layer's keys and for its values."""

    def __init__(self, case: Case) -> None:
        self.case, ledger = case, kvpool.Ledger(strict=False)
        self.blocks = kvpool.Blocks(ledger, case.pages)
        self.kv = self.blocks.kv_pool("full", page_size=case.page_size)
        self.host = self.blocks.host_store(case.tokens // case.page_size)
        self.cache = kvpool.PrefixCache(self.kv, host=self.host)
        self.owner, self.ids = ledger.owner("bench"), np.arange(case.tokens + 1)
        scatter_free_pages(self.kv, self.owner)
        layers, *head = case.shape
        shape = case.pages + 1, case.page_size, *head
        tensors = [
            torch.ones(shape, dtype=torch.bfloat16, device=case.device) for _ in range(2 * layers)
        ]
        self.copier = kvpool.BlockCopier(tensors, host_blocks=self.host.available, strict=False)

    def filled(self) -> kvpool.KVLease:
        self.cache.clear()
        seq = self.kv.alloc(self.owner, self.case.tokens)
        seq.commit()
        return seq

    def mirror(self) -> None:
        """Books a prompt's copy to the host tier."""
        seq = self.filled()
        self.run()
        self.cache.insert([seq], self.ids[:-1])
        seq.release()

    def run(self) -> int:
        plan = self.blocks.take_plan()
        began = perf_counter_ns()
        self.copier.run(plan)
        self.copier.synchronize()
        return perf_counter_ns() - began


def plan_cost(case: Case) -> Work:
    """A chunk cached before its pass, so `take_plan` also does the host tier's books for it."""
    cluster = _Cluster(case)
    blocks = cluster.blocks

    def once() -> int:
        seq = cluster.filled()
        cluster.cache.insert([seq], cluster.ids[:-1], before_pass=True)
        began = perf_counter_ns()
        blocks.take_plan()
        sent = pickle.dumps(blocks.take_plan())
        took = perf_counter_ns() - began
        assert len(sent) > 4 * len(seq.pages)
        seq.release()
        return took

    return _summed(once)


def copier_save(case: Case) -> Work:
    cluster = _Cluster(case)

    def once() -> int:
        cluster.filled()
        cluster.host.save(cluster.owner).release()
        return cluster.run()

    return _summed(once)


def copier_mirror(case: Case) -> Work:
    cluster = _Cluster(case)

    def once() -> int:
        cluster.mirror()
        return cluster.run()

    return _summed(once)


def copier_load(case: Case) -> Work:
    cluster = _Cluster(case)
    cluster.mirror()

    def once() -> int:
        cluster.kv.alloc(cluster.owner, case.pages * case.page_size).release()
        cluster.run()
        assert cluster.cache.probe(cluster.ids).on_host == case.tokens
        cluster.cache.match(cluster.owner, cluster.ids)[0].release()
        return cluster.run()

    return _summed(once)


def product(case: Case, start_copy: Callable[[], None] = lambda: None) -> Work:
    """Timed on the device, from when it could have started: a wait for the copy counts."""
    a, b, out = torch.randn(3, PRODUCT, PRODUCT, dtype=torch.bfloat16, device=case.device)
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def once() -> int:
        with torch.cuda.device(case.device):
            start_copy()
            began.record()
            torch.mm(a, b, out=out)
            ended.record()
            torch.cuda.synchronize()
        return round(began.elapsed_time(ended) * 1e6)

    return _summed(once)


def product_beside_copier(case: Case) -> Work:
    cluster = _Cluster(case)

    def start_copy() -> None:
        cluster.mirror()
        cluster.copier.run(cluster.blocks.take_plan())

    return product(case, start_copy)


def product_beside_pool(case: Case) -> Work:
    ledger, kv = make_pool(case, case.device)
    owner, ids = ledger.owner("bench"), np.arange(case.tokens)
    scatter_free_pages(kv, owner)
    host = kvpool.BackupStore(ledger, capacity_bytes=case.copied_bytes)
    cache = kvpool.PrefixCache(kv, host=host)

    def start_copy() -> None:
        cache.clear()
        seq = kv.alloc(owner, case.tokens)
        seq.commit()
        cache.insert([seq], ids)
        assert not host.usage().free
        seq.release()

    return product(case, start_copy)
