"""What the device evicts can still be hit, with the right bytes."""

import pytest
from rigs.sharing import PAGE, holds, ids, run, split

import kvpool

PAGE_BYTES = 64
MIXES = ["full", "window", "full window", "full state", "full window state"]


def cache_of(rig, mix, host, pages=8):
    make = {
        "full": rig.kv,
        "window": lambda n: rig.kv(n, window=6),
        "state": lambda _: rig.states(),
    }
    pools = [make[kind](pages) for kind in mix.split()]
    return kvpool.PrefixCache(*pools, host=host), pools


@pytest.mark.parametrize("mix", MIXES)
def test_a_prefix_that_the_device_evicted_comes_back_whole(rig, mix):
    cache, pools = cache_of(rig, mix, rig.host(1 << 14))
    rig.serve(cache, ids(16))
    for base in range(100, 600, 100):
        rig.serve(cache, ids(28, base))
    probe, before = cache.probe(ids(21)), [pool.available for pool in pools]
    assert (probe.tokens, probe.on_host, probe.known) == (16, 16, 16)
    leases = cache.match(rig.owner(), ids(21))
    assert all(holds(lease, ids(16)) for lease in leases)
    assert probe.needs == tuple(n - pool.available for n, pool in zip(before, pools, strict=True))
    assert rig.ledger.snapshot()["host_hit_tokens"] == 16


def test_only_what_the_device_lacks_is_loaded_and_the_next_request_shares_it(rig):
    cache, [kv] = cache_of(rig, "full", rig.host())
    rig.serve(cache, ids(24))
    kv.alloc(rig.owner(), 4 * PAGE).release()
    assert cache.probe(ids(25))[:3] == (24, 8, (6,))
    [first], [second] = (cache.match(rig.owner(), ids(25)) for _ in range(2))
    assert first.pages == second.pages
    assert holds(second, ids(24))
    assert rig.ledger.snapshot()["pools"][0]["bytes_out"] == 2 * PAGE_BYTES


def test_a_hit_is_as_long_as_there_is_room_for(rig):
    cache, [kv] = cache_of(rig, "full", rig.host())
    rig.serve(cache, ids(24))
    kv.alloc(rig.owner(), 8 * PAGE).release()
    kv.alloc(rig.owner(), 5 * PAGE)
    assert cache.probe(ids(25)) == (12, 12, (3,), 24)
    assert holds(cache.match(rig.owner(), ids(25))[0], ids(12))


def test_pages_are_not_served_past_their_checkpoint(rig):
    cache, [kv, _] = cache_of(rig, "full state", rig.host())
    rig.serve(cache, ids(8))
    rig.serve(cache, ids(18))  # it ends inside a page, and so leaves no checkpoint
    kv.alloc(rig.owner(), 8 * PAGE).release()
    probe = cache.probe(ids(19))
    assert (probe.tokens, probe.known) == (8, 16)


def test_a_backup_evicts_cached_bytes_from_the_end_of_the_oldest_prefix(rig):
    host = rig.host(6 * PAGE_BYTES)
    cache, [kv] = cache_of(rig, "full", host)
    rig.serve(cache, ids(12))
    rig.serve(cache, ids(12, 100))
    assert split(host) == (0, 0, 6 * PAGE_BYTES, 0)
    backup = host.save(rig.prefill(kv, ids(8, 200)).owner)
    kv.alloc(rig.owner(), 8 * PAGE).release()
    assert [cache.peek(ids(13, base)) for base in (0, 100)] == [4, 12]
    assert holds(backup.restore()[0], ids(8, 200))


def test_a_prefix_longer_than_the_host_keeps_its_start(rig):
    cache, [kv] = cache_of(rig, "full", rig.host(3 * PAGE_BYTES + 1))
    rig.serve(cache, ids(24))
    kv.alloc(rig.owner(), 8 * PAGE).release()
    assert rig.serve(cache, ids(25)) == 12


def test_clear_and_forget_reach_the_host_and_salts_stay_apart(rig):
    host = rig.host()
    cache, [kv] = cache_of(rig, "full", host)
    for salt in "a", "b":
        rig.serve(cache, ids(8), salt)
    kv.alloc(rig.owner(), 8 * PAGE).release()
    cache.forget("a")
    assert [cache.peek(ids(9), salt=salt) for salt in ("a", "b", None)] == [0, 8, 0]
    cache.clear()
    assert split(host) == (0, 0, 0, 4096)


def test_a_long_sequence_that_grows_by_pages_is_copied_once(rig):
    host = rig.host(1 << 14)
    cache, [kv] = cache_of(rig, "full", host, pages=100)
    with rig.owner() as req:
        [seq] = cache.match(req, ids(400))
        for tokens in range(PAGE, 401, PAGE):
            run([seq], ids(tokens))
            cache.insert(seq, ids(tokens))
    kv.alloc(rig.owner(), 400).release()
    assert rig.ledger.snapshot()["pools"][0]["bytes_in"] == 100 * PAGE_BYTES
    assert holds(cache.match(rig.owner(), ids(401))[0], ids(400))


def test_a_prefix_that_spans_several_nodes_of_the_tree_comes_back_whole(rig):
    kv, host = rig.kv(40, page_size=2048), rig.host(1 << 21)
    cache, tokens = kvpool.PrefixCache(kv, host=host), ids(40 * 2048)
    with rig.owner() as req:
        [seq] = cache.match(req, tokens)
        run([seq], tokens)
        for pages in 15, 17, 18, 36, 40:
            cache.insert(seq, tokens, limit=pages * 2048)
            rig.ledger.audit()
    kv.alloc(rig.owner(), 30 * 2048).release()
    assert holds(cache.match(rig.owner(), [*tokens, 0])[0], tokens)


def test_a_store_is_the_tier_of_one_cache_of_its_own_ledger(rig):
    host = rig.host()
    cache, _ = cache_of(rig, "full", host)
    kv = rig.kv()
    with rig.refuses(ValueError, "host tier of one cache"):
        kvpool.PrefixCache(kv, host=host)
    with rig.refuses(ValueError, "another ledger"):
        kvpool.PrefixCache(kv, host=kvpool.BackupStore(kvpool.Ledger(), capacity_bytes=1))
    with rig.refuses(TypeError, "a BackupStore or None"):
        kvpool.PrefixCache(kv, host=kv)
    rig.serve(cache, ids(8))
    del cache
    assert split(host) == (0, 0, 0, 4096)
    kvpool.PrefixCache(kv, host=host)


def test_a_prefix_that_is_held_outlasts_newer_ones_on_the_host(rig):
    kv = rig.kv()
    cache = kvpool.PrefixCache(kv, host=rig.host(16 * 64))
    held = rig.prefill(kv, ids(8))
    cache.insert([held], ids(8))
    for number in range(1, 30):
        rig.serve(cache, ids(8, 100 * number))
    held.release()
    kv.alloc(rig.owner(), 32).release()
    assert cache.probe(ids(9)).on_host == 8
    assert rig.serve(cache, ids(9)) == 8


def test_pages_that_only_a_window_would_have_kept_leave_nothing_on_the_host(rig):
    kv = rig.kv(16, window=4)
    cache = kvpool.PrefixCache(kv, host=rig.host(256))
    for number in range(12):
        prompt = ids(16, 100 * number)
        seq = rig.prefill(kv, prompt)
        for tokens, windows in (4, "all"), (16, "none"), (8, "none"):
            cache.insert([seq], prompt[:tokens], windows=windows)
        seq.release()
        rig.ledger.audit()
    kv.alloc(rig.owner(), 64).release()
    assert cache.probe([*prompt, 0]).known == 4
