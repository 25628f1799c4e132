"""A backup of pools with memory refers to the pages that the host tier already has."""

import pytest
from rigs.pools import overwrite
from rigs.sharing import holds, ids, run, split

import kvpool

PAGE_BYTES = 64


def cached_and_saved(rig, kv, cache, host):
    seq = rig.prefill(kv, ids(14))
    cache.insert([seq], ids(14), salt="tenant")
    return host.save(seq.owner)


def come_back(rig, kv, backup):
    with rig.owner() as crowd:
        run([kv.alloc(crowd, 0)], ids(4 * kv.available, 900))
    (seq,) = backup.restore()
    return seq


def test_it_copies_only_the_rest(rig):
    kv, host = rig.kv(), rig.host(8 * PAGE_BYTES)
    cache = kvpool.PrefixCache(kv, host=host)
    backup = cached_and_saved(rig, kv, cache, host)
    assert rig.ledger.snapshot()["pools"][1]["bytes_in"] == (3 + 1) * PAGE_BYTES
    assert split(host) == (4 * PAGE_BYTES, 0, 0, 4 * PAGE_BYTES)
    assert holds(come_back(rig, kv, backup), ids(14))
    assert split(host) == (0, 0, 3 * PAGE_BYTES, 5 * PAGE_BYTES)


@pytest.mark.parametrize("how", ["evict", "forget", "clear", "drop", "sleep"])
def test_it_outlives_the_cached_prefix(rig, how):
    kv, host = rig.kv(), rig.host(6 * PAGE_BYTES)
    cache = kvpool.PrefixCache(kv, host=host)
    backup = cached_and_saved(rig, kv, cache, host)
    if how == "drop":
        del cache
        cache = kvpool.PrefixCache(kv, host=host)
    elif how == "sleep":
        rig.ledger.sleep()
        overwrite([kv])
        rig.ledger.wake()
    elif how != "evict":
        cache.clear() if how == "clear" else cache.forget("tenant")
    for base in 100, 200, 300:
        rig.serve(cache, ids(8, base))
    assert split(host) == (4 * PAGE_BYTES, 0, 2 * PAGE_BYTES, 0)
    assert holds(come_back(rig, kv, backup), ids(14))


@pytest.mark.parametrize("evicted", [False, True])
def test_it_restores_its_own_bytes_and_not_another_computations(rig, evicted):
    kv, host = rig.kv(), rig.host()
    cache = kvpool.PrefixCache(kv, host=host)
    ours = rig.prefill(kv, ids(14, 500))  # other bytes, which it caches under the same tokens
    rig.serve(cache, ids(12))
    if evicted:
        kv.alloc(rig.owner(), 4 * kv.available).release()
    cache.insert([ours], ids(14))
    assert holds(come_back(rig, kv, host.save(ours.owner)), ids(14, 500))
