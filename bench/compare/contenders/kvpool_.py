"""kvpool as a scheduler calls it: from Python, in the default mode, with call sites recorded."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter_ns
from typing import Literal

import kvpool_floor
import torch

import kvpool
from bench.compare.contenders.kvpool_cache import *  # noqa: F403 (a contender is one module)
from bench.compare.contenders.kvpool_plans import *  # noqa: F403
from bench.compare.contenders.kvpool_pools import Scope, make_pool, scatter_free_pages
from bench.compare.contenders.kvpool_store import *  # noqa: F403
from bench.compare.schedule import CHUNK, steps
from bench.compare.work import BATCH, PREFIX, Case, Turns, Work, churn, looped

STEPS = 512  # then the batch starts again, so that its context stays about the same


def _scoped(work: Work, *owners: kvpool.Owner) -> Work:
    work.keep = Scope(owners)
    return work


def alloc_release(case: Case) -> Work:
    ledger, kv = make_pool(case)
    owner, others, tokens = ledger.owner("bench"), ledger.owner("others"), case.tokens
    churn(case, lambda tokens: kv.alloc(others, tokens), kvpool.KVLease.release)

    def loop(turns: Turns) -> None:
        for _ in turns:
            kv.alloc(owner, tokens).release()

    return _scoped(looped(loop), others)


def request(case: Case) -> Work:
    ledger, kv = make_pool(case)
    tokens = case.tokens

    def loop(turns: Turns) -> None:
        for _ in turns:
            owner = ledger.owner("request")
            kv.alloc(owner, tokens).page_array()
            owner.retire()

    return looped(loop)


def read_ids(case: Case) -> Work:
    ledger, kv = make_pool(case)
    owner, tokens = ledger.owner("bench"), case.tokens

    def loop(turns: Turns) -> None:
        for _ in turns:
            seq = kv.alloc(owner, tokens)
            seq.page_array()
            seq.release()

    return looped(loop)


def changing_batch(case: Case, *, changes: bool = True) -> Work:
    """The pages of the one that leaves and of the one that joins are dealt with off the clock."""
    ledger, kv = make_pool(case, case.device)
    longest = case.tokens + case.page_size + STEPS
    tables = kvpool.PageTables(
        kv, max_seqs=BATCH + 1, max_len=longest, max_new_tokens=BATCH, format="rows"
    )
    ids = itertools.count()
    owners: list[kvpool.Owner] = []
    seqs: list[kvpool.KVLease] = []

    def join() -> None:
        owners.append(ledger.owner(id := next(ids)))
        seqs.append(kv.alloc(owners[-1], case.tokens + id % case.page_size))
        tables.fill(seqs[-1:], 1)
        seqs[-1].commit()

    def step() -> int:
        for _ in range(1 if changes else BATCH * (seqs[0].tokens > case.tokens + BATCH)):
            join()
            owners.pop(0).retire()
            del seqs[0]
        began = perf_counter_ns()
        ledger.extend(seqs, 1)
        tables.fill(seqs, 1)
        with ledger.pin(owners, "decode"):
            ledger.commit(seqs, 1)
        ledger.check(owners)
        return perf_counter_ns() - began

    for _ in range(BATCH):
        join()
    return Work(lambda count: sum(step() for _ in range(count)), keep=Scope(owners))


def decode_step(case: Case, format: Literal["block_table", "csr"] = "block_table") -> Work:
    ledger, kv = make_pool(case, case.device)
    longest = case.tokens + case.page_size + STEPS
    tables = kvpool.PageTables(
        kv, max_seqs=BATCH, max_len=longest, max_new_tokens=BATCH, format=format
    )
    owners = [ledger.owner(i) for i in range(BATCH)]
    seqs: list[kvpool.KVLease] = []
    left = 0

    def start() -> None:
        for seq in seqs:
            seq.release()
        # Staggered, so that as many cross into a new page on every step.
        seqs[:] = [
            kv.alloc(owner, case.tokens + i % case.page_size) for i, owner in enumerate(owners)
        ]
        tables.fill(seqs, 1)
        ledger.commit(seqs, [seq.tokens for seq in seqs])

    def run(count: int) -> int:
        nonlocal left
        took = 0
        while count:
            if not left:
                start()
                left = STEPS
            now = min(count, left)
            began = perf_counter_ns()
            for _ in range(now):
                ledger.extend(seqs, 1)
                tables.fill(seqs, 1)
                pin = ledger.pin(owners, "decode")
                ledger.commit(seqs, 1)
                pin.release()
                ledger.check(owners)
            took += perf_counter_ns() - began
            ledger.fence().synchronize()
            count, left = count - now, left - now
        return took

    return _scoped(Work(run), *owners)


def state_slot(case: Case) -> Work:
    ledger = kvpool.Ledger(strict=False)
    spec = kvpool.StateSpec(1, {"ssm": ((1,), torch.float32)})
    pool = kvpool.StatePool(ledger, spec, slots=case.pages, device=case.device)
    owner = ledger.owner("bench")

    def loop(turns: Turns) -> None:
        for _ in turns:
            pool.alloc(owner, zero=False).release()

    return looped(loop)


def backup_restore(case: Case) -> Work:
    ledger, kv = make_pool(case, case.device)
    owner = ledger.owner("bench")
    scatter_free_pages(kv, owner)
    kv.alloc(owner, case.tokens)
    host = kvpool.BackupStore(ledger, capacity_bytes=case.copied_bytes)

    def loop(turns: Turns) -> None:
        for _ in turns:
            host.save(owner).restore()
        ledger.fence().synchronize()

    return _scoped(looped(loop), owner)


def bookkeeping(case: Case) -> Work:
    def run(_: int) -> int:
        before = kvpool_floor.heap_bytes()
        ledger, kv = make_pool(case)
        owners = [ledger.owner(i) for i in range(case.pages * case.page_size // PREFIX)]
        seqs = [kv.alloc(owner, PREFIX // 2) for owner in owners]
        for _ in range(PREFIX // 2 // case.page_size):  # grown, so that their lists have slack
            ledger.extend(seqs, case.page_size)
        assert kv.available == 0
        used = kvpool_floor.heap_bytes() - before + sum(map(sys.getsizeof, owners + seqs))
        Scope(owners)
        return used

    return Work(run)


def trace_memory(case: Case) -> Work:
    def run(_: int) -> int:
        before = peak = kvpool_floor.heap_bytes()

        def sample() -> None:
            nonlocal peak
            peak = max(peak, kvpool_floor.heap_bytes())

        whole_trace(replace(case, device="meta"), sample).run(1)
        return int(peak - before)

    return Work(run)


def whole_trace(case: Case, sample: Callable[[], None] | None = None) -> Work:
    ledger, kv = make_pool(case, case.device)
    longest = max(map(sum, case.trace)) + 1
    tables = kvpool.PageTables(kv, max_seqs=BATCH, max_len=longest, max_new_tokens=BATCH * CHUNK)

    def run(_: int) -> int:
        owners: list[kvpool.Owner] = []
        seqs: list[kvpool.KVLease] = []
        took = 0
        for admitted, new, finished in steps(case):
            began = perf_counter_ns()
            for id in admitted:
                owners.append(ledger.owner(id))
                seqs.append(kv.alloc(owners[-1], 0))
            ledger.extend(seqs, new)
            tables.fill(seqs, new)
            with ledger.pin(owners, "forward"):
                ledger.commit(seqs, new)
            for place in finished:
                owners.pop(place).retire("finished")
                del seqs[place]
            ledger.check(owners)
            took += perf_counter_ns() - began
            if sample and finished:
                sample()
        assert kv.available == case.pages
        return took

    return Work(run)
