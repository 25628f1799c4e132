"""Backups of blocks, what they share with the device and the host tier, and sleep."""

import pytest
from rigs.sharing import ids, split

import kvpool


def come_back(c, backup):
    c.evict_device()
    leases = backup.restore()
    c.step()
    return leases


def test_a_backup_restores_pages_a_window_and_a_state(cluster):
    c = cluster()
    leases = c.compute(c.prefill(ids(18)), ids(19))
    backup = c.host.save(leases[0].owner)
    assert c.step() == {"saved": 3 + 5 + 4 + 1}
    assert (c.blocks.available, c.host.usage().held) == (32, 13)
    assert c.have(come_back(c, backup), ids(19))


def test_a_backup_fills_the_holes_of_the_store(cluster):
    c = cluster("fine", on_host=6)
    small = [c.host.save(c.prefill(ids(4, 10 * i))[0].owner) for i in range(6)]
    for backup in small[::2]:
        backup.release()
    large = c.host.save(c.prefill(ids(12, 100))[0].owner)
    assert c.have(come_back(c, large), ids(12, 100))
    assert c.have(come_back(c, small[3]), ids(4, 30))


@pytest.mark.parametrize(("keep_shared", "kept", "saved"), [(False, 0, 8), (True, 6, 2)])
def test_keep_shared_leaves_what_a_fork_holds_on_the_device(cluster, keep_shared, kept, saved):
    c = cluster("full fine")
    leases, sample = c.prefill(ids(19)), c.owner()
    for seq in leases:
        seq.fork(sample, 16)
    backup = c.host.save(leases[0].owner, keep_shared=keep_shared)
    assert (backup.kept, c.step()) == (kept, {"saved": saved})
    sample.retire()
    assert c.have(come_back(c, backup), ids(19))


def cached_and_saved(c, noise=0):
    leases = c.prefill(ids(19), noise, salt="tenant")
    c.insert(leases, ids(19))
    c.step()
    return c.host.save(leases[0].owner)


def test_a_backup_copies_only_what_the_host_tier_lacks(cluster):
    c = cluster("full fine")
    backup = cached_and_saved(c)
    assert c.step() == {"saved": 2}
    assert split(c.host) == (8, 0, 0, 56)
    assert c.have(come_back(c, backup), ids(19))
    assert split(c.host) == (0, 0, 6, 58)


def test_two_backups_refer_to_the_same_blocks_until_both_are_spent(cluster):
    c = cluster("full fine")
    first, second = cached_and_saved(c), cached_and_saved(c)
    assert c.host.usage().held == 6 + 2 + 2
    first.release()
    c.cache.clear()
    assert split(c.host) == (8, 0, 0, 56)
    assert c.have(come_back(c, second), ids(19))


@pytest.mark.parametrize("how", ["evict", "forget", "clear", "drop"])
def test_a_backup_outlives_the_cached_prefix_that_it_refers_to(cluster, how):
    c = cluster("full fine", on_host=14)
    backup = cached_and_saved(c)
    if how == "drop":
        del c.cache
        c.cache = kvpool.PrefixCache(c.full, c.fine, host=c.host)
    elif how != "evict":
        c.cache.clear() if how == "clear" else c.cache.forget("tenant")
    for base in 100, 200, 300:
        c.serve(ids(16, base))
    assert split(c.host) == (8, 0, 6, 0)
    assert c.have(come_back(c, backup), ids(19))


@pytest.mark.parametrize("replace_idle", [False, True])
@pytest.mark.parametrize("evicted", [False, True])
def test_a_backup_restores_its_own_bytes_and_not_another_computations(
    cluster, replace_idle, evicted
):
    c = cluster("full fine window", count=48, replace_idle=replace_idle)
    ours = c.prefill(ids(19), noise=1)
    c.serve(ids(16), noise=2)
    c.evict_device() if evicted else c.step()
    c.insert(ours, ids(19))
    backup = c.host.save(ours[0].owner)
    assert c.have(come_back(c, backup), ids(19), noise=1)


def test_a_backup_that_does_not_fit_beside_what_it_would_refer_to_changes_nothing(cluster):
    c = cluster("full fine", on_host=7)
    leases = c.prefill(ids(19))
    c.insert(leases, ids(19))
    c.step()
    with c.refuses(kvpool.PoolExhaustedError, '8 blocks of "host" wanted'):
        c.host.save(leases[0].owner)
    assert c.step() == {}


@pytest.mark.parametrize("keep_host_cache", [False, True])
def test_backups_and_a_kept_host_tier_survive_a_sleep(cluster, keep_host_cache):
    c = cluster()
    backup = c.host.save(c.prefill(ids(11, 100))[0].owner)
    c.serve(ids(8))
    c.ledger.sleep(keep_host_cache=keep_host_cache)
    c.step()
    c.workers.lend_their_memory()
    c.ledger.wake()
    assert c.serve(ids(16)) == 8 * keep_host_cache
    assert c.have(come_back(c, backup), ids(11, 100))


def test_wake_refuses_while_copies_to_the_host_were_never_taken(cluster):
    c = cluster()
    backup = c.host.save(c.prefill(ids(11))[0].owner)
    c.ledger.sleep()
    with c.refuses(RuntimeError, "never taken"):
        c.ledger.wake()
    with c.refuses(RuntimeError, "asleep"):
        backup.restore()
    c.step()
    c.ledger.wake()
    assert c.have(come_back(c, backup), ids(11))
