"""kvpool's prefix cache."""

import itertools
import random
from dataclasses import replace
from time import perf_counter_ns, thread_time_ns
from typing import Literal

import kvpool_floor
import numpy as np

import kvpool
from bench.compare.contenders.kvpool_pools import Scope, make_pool, scatter_free_pages
from bench.compare.work import PREFIX, Case, Turns, Work, looped, prompt
from kvpool import _internal

__all__ = [
    "hit_from_array",
    "hit_from_list",
    "host_bookkeeping",
    "host_hit",
    "insert_page",
    "miss_insert_evict",
    "mixed_requests",
    "slowest_prefix",
    "slowest_salt",
]

_PAGES = 2048  # inserted one by one, before the sequence starts again
Eviction = Literal["adaptive", "lru"]


def _hit(case: Case, ids: "list[int] | np.ndarray", eviction: Eviction = "adaptive") -> Work:
    ledger, kv = make_pool(case)
    cache, owner = kvpool.PrefixCache(kv, eviction=eviction), ledger.owner("bench")
    seq = kv.alloc(owner, PREFIX)
    seq.commit()
    cache.insert([seq], ids[:PREFIX])
    seq.release()
    assert cache.peek(ids) == PREFIX - PREFIX % case.page_size

    def loop(turns: Turns) -> None:
        for _ in turns:
            cache.match(owner, ids)[0].release()

    return looped(loop)


def hit_from_list(case: Case) -> Work:
    return _hit(case, prompt(1, PREFIX + 1))


def hit_from_array(case: Case, eviction: Eviction = "adaptive") -> Work:
    return _hit(case, np.array(prompt(1, PREFIX + 1)), eviction)


def miss_insert_evict(case: Case, eviction: Eviction = "adaptive") -> Work:
    ledger, kv = make_pool(case)
    cache, owner = kvpool.PrefixCache(kv, eviction=eviction), ledger.owner("bench")
    # More prompts than the pool holds. None comes twice, or the policy would learn to keep some.
    arrays = [np.array(prompt(i)) for i in range(case.pages * case.page_size // PREFIX + 2)]
    prompts = zip(itertools.count(), itertools.cycle([(ids, memoryview(ids)) for ids in arrays]))

    def loop(turns: Turns) -> None:
        for _, (number, (ids, view)) in zip(turns, prompts, strict=False):
            view[0] = number
            seqs = cache.match(owner, ids)
            seqs[0].extend(PREFIX)
            seqs[0].commit()
            cache.insert(seqs, ids)
            seqs[0].release()

    work = looped(loop)
    work.run(20)
    assert not _internal.state(ledger, False)["prefix_hit_tokens"]
    return work


def _leave(
    cache: kvpool.PrefixCache, owner: kvpool.Owner, ids: np.ndarray, salt: int | None = None
) -> None:
    [seq] = cache.match(owner, ids, salt=salt)
    seq.extend(len(ids) - seq.tokens)
    seq.commit()
    cache.insert(seq, ids)
    seq.release()


def mixed_requests(case: Case, eviction: Eviction = "adaptive") -> Work:
    """A third are chats that go on, so that the policy has much to learn, and goes on learning."""
    ledger, kv = make_pool(case)
    cache, owner = kvpool.PrefixCache(kv, eviction=eviction), ledger.owner("bench")
    draw, turns = random.Random(0), [(chat, 1) for chat in range(200)]
    requests = []
    for number in range(len(turns), 20_000):
        if number % 3:
            requests.append((number, draw.randint(1, 8) * PREFIX // 8))
            continue
        chat, turn = turns[at := draw.randrange(len(turns))]
        turns[at] = (chat, turn + 1) if turn < 8 else (number, 1)
        requests.append((chat, turn * PREFIX // 8))
    ids, coming = np.array(prompt(1)), itertools.cycle(requests)
    first_id = memoryview(ids)

    def loop(turns: Turns) -> None:
        for _, (first, tokens) in zip(turns, coming, strict=False):
            first_id[0] = first
            _leave(cache, owner, ids[:tokens])

    work = looped(loop)
    work.run(5000)
    return work


def insert_page(case: Case) -> Work:
    size = case.page_size
    ledger, kv = make_pool(replace(case, pages=case.tokens // size + _PAGES + 1))
    cache, owner = kvpool.PrefixCache(kv), ledger.owner("bench")
    ids, seqs = np.arange(case.tokens + _PAGES * size), [kv.alloc(owner, 0)]

    def step() -> int:
        if not 0 < seqs[0].tokens < len(ids):
            seqs.pop().release()
            cache.clear()
            seqs.append(kv.alloc(owner, case.tokens))
            seqs[0].commit()
            cache.insert(seqs, ids[: case.tokens])
        seqs[0].extend(size)
        seqs[0].commit()
        start = seqs[0].tokens - size
        given = ids[start : start + size]
        began = perf_counter_ns()
        cache.insert(seqs, given, start=start)
        return perf_counter_ns() - began

    return Work(lambda count: sum(step() for _ in range(count)), keep=Scope([owner]))


def request_times(case: Case, *, salted: bool) -> np.ndarray:
    """Each request's least time in three runs: our own pauses recur, and interrupts do not."""
    runs = np.empty((3, 100_000))
    for times in runs:
        ledger, kv = make_pool(case)
        cache, ids = kvpool.PrefixCache(kv), np.arange(4 * case.page_size)
        for n in range(len(times)):
            ids[0] = 0 if salted else n
            began = thread_time_ns()
            with ledger.owner(n) as owner:
                _leave(cache, owner, ids, n if salted else None)
            times[n] = thread_time_ns() - began
    return runs.min(0)


def slowest_prefix(case: Case) -> Work:
    return Work(lambda _: int(request_times(case, salted=False).max()))


def slowest_salt(case: Case) -> Work:
    return Work(lambda _: int(request_times(case, salted=True).max()))


def host_hit(case: Case) -> Work:
    ledger, kv = make_pool(case, case.device)
    owner, ids = ledger.owner("bench"), np.array(prompt(1, case.tokens + 1))
    scatter_free_pages(kv, owner)
    host = kvpool.BackupStore(ledger, capacity_bytes=case.copied_bytes)
    cache = kvpool.PrefixCache(kv, host=host)
    _leave(cache, owner, ids)

    def once() -> int:
        kv.alloc(owner, case.pages * case.page_size).release()
        ledger.fence().synchronize()
        began = perf_counter_ns()
        [seq] = cache.match(owner, ids)
        ledger.fence().synchronize()
        took = perf_counter_ns() - began
        assert seq.tokens > case.tokens - case.page_size
        seq.release()
        return took

    return Work(lambda count: sum(once() for _ in range(count)))


def host_bookkeeping(case: Case) -> Work:
    def run(_: int) -> int:
        ledger, kv = make_pool(replace(case, pages=PREFIX // case.page_size))
        tokens = case.pages * case.page_size
        host = kvpool.BackupStore(ledger, capacity_bytes=tokens * kv.spec.bytes_per_token)
        cache, owner, ids = kvpool.PrefixCache(kv, host=host), ledger.owner(0), np.arange(PREFIX)
        before = kvpool_floor.heap_bytes()
        for first in range(tokens // PREFIX):
            ids[0] = first
            _leave(cache, owner, ids)
        assert not host.usage().free
        return int(kvpool_floor.heap_bytes() - before - 8 * tokens)

    return Work(run)
