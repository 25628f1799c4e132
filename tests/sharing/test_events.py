"""What a router is told."""

import itertools
import sys

import numpy as np
import pytest
from rigs.sharing import PAGE, Router, ids

import kvpool


def chain(hash, numbers):
    """The hash as the manual gives it."""
    for number in numbers:
        hash = ((hash ^ number) + 0x9E3779B97F4A7C15) % 2**64
        hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        hash = (hash ^ hash >> 27) * 0x94D049BB133111EB % 2**64
        hash ^= hash >> 31
    return hash


@pytest.mark.parametrize(
    ("salt", "text"), [(None, b""), ("é", "sé".encode()), (7, b"i7"), (b"\xff", b"b\xff")]
)
def test_pages_are_announced_with_hashes_chained_from_their_salt(rig, salt, text):
    cache = kvpool.PrefixCache(rig.kv(3), events=True)
    rig.serve(cache, ids(4), salt)
    rig.serve(cache, ids(9), salt)
    rig.pools[0].alloc(rig.owner(), 12)
    cache.clear()
    first, second = (chain(chain(len(text), text), ids(tokens)) for tokens in (4, 8))
    assert cache.take_events() == [
        ("stored", "device", (first,), None, (1, 2, 3, 4), salt),
        ("stored", "device", (second,), first, (5, 6, 7, 8), salt),
        ("removed", "device", (second, first), None, (), None),
        ("cleared", "device", (), None, (), None),
    ]
    assert cache.take_events() == []


def test_an_overflow_reads_as_cleared_and_then_all_that_is_left():
    ledger, tokens = kvpool.Ledger(strict=False), 1 << 16
    kv = kvpool.KVPool(
        ledger, kvpool.KVSpec(1, 1, 1), pages=tokens // PAGE, page_size=PAGE, device="meta"
    )
    cache = kvpool.PrefixCache(kv, events=True)
    for n in range(60):
        with ledger.owner(n) as req:
            seq = kv.alloc(req, tokens)
            seq.commit()
            cache.insert(seq, np.full(tokens, n))
    cleared, stored = cache.take_events()
    assert (cleared.kind, stored.kind, stored.token_ids) == ("cleared", "stored", (59,) * tokens)


def test_each_tier_is_followed_apart(rig):
    cache = kvpool.PrefixCache(rig.kv(4), host=rig.host(), events=True)
    router = Router(cache)
    rig.serve(cache, ids(16))
    rig.serve(cache, ids(8, 100))
    router.listen()
    assert [router.known(tier, ids(17)) for tier in ("device", "host")] == [8, 16]


def test_a_cache_without_events_says_so(rig):
    with pytest.raises(ValueError, match="events=True"):
        kvpool.PrefixCache(rig.kv()).take_events()


def test_events_whose_taking_is_interrupted_are_there_for_the_next_call():
    ledger, count = kvpool.Ledger(strict=False), 100
    kv = kvpool.KVPool(ledger, kvpool.KVSpec(1, 1, 1), pages=count, page_size=1, device="meta")
    cache = kvpool.PrefixCache(kv, events=True)
    for token in range(count):
        with ledger.owner(token) as req:
            (seq := kv.alloc(req, 1)).commit()
            cache.insert([seq], [token])

    def interrupt(frame, event, _):
        if event == "call" and next(calls) == count // 2:
            raise KeyboardInterrupt

    calls = itertools.count()
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            cache.take_events()
    finally:
        sys.setprofile(None)
    stored = [list(event.token_ids) for event in cache.take_events() if event.kind == "stored"]
    assert stored == [[token] for token in range(count)]
