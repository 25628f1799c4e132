"""Zeroing, and copies from one block to another."""

import pytest
from rigs.sharing import ids

import kvpool


def test_a_new_state_is_zeroed_by_the_plan_and_no_other_block_is(cluster):
    c = cluster()
    state = c.states.alloc(c.owner())
    before = [worker.all_bytes() for worker in c.workers.all]
    assert not c.workers.hold(state.slot, 0)
    assert c.step() == {"zeroed": 1}
    assert c.workers.hold(state.slot, 0)
    for worker, old in zip(c.workers.all, before, strict=True):
        for rows in old:
            rows[state.slot] = [0] * len(rows[0])
        assert worker.all_bytes() == old


def test_a_miss_gets_a_zeroed_state(cluster):
    c = cluster()
    c.evict_device()
    *_, state = c.cache.match(c.owner(), ids(9))
    assert c.step() == {"zeroed": 1}
    assert c.workers.hold(state.slot, 0)


def test_with_zero_false_a_state_keeps_the_old_bytes(cluster):
    c = cluster()
    c.evict_device()
    req, unread = c.owner(), c.blocks.state_pool("unread", zero=False)
    states = c.states.alloc(req, zero=False), unread.alloc(req), *c.ledger.alloc(req, unread)
    assert c.step() == {}
    assert all(c.workers.hold(state.slot, 0xBAD) for state in states)


@pytest.mark.parametrize(("tokens", "copied"), [(8, 0), (10, 3), (11, 4)])
def test_a_fork_copies_only_the_pages_that_it_ends_inside(cluster, tokens, copied):
    c = cluster("full fine window")
    parent, sample = c.prefill(ids(tokens)), c.owner()
    child = [seq.fork(sample) for seq in parent]
    assert c.step().get("copied", 0) == copied
    ours, theirs = ids(tokens) + ids(3, 100), ids(tokens) + ids(3, 200)
    c.compute(parent, ours)
    c.compute(child, theirs)
    assert c.have(parent, ours)
    assert c.have(child, theirs)


def test_a_fork_of_a_fork_outlives_both_parents_within_one_plan(cluster):
    c = cluster("full states", count=4)
    leases = c.prefill(ids(3))
    for _ in range(3):
        parent, owner = leases[0].owner, c.owner()
        leases = [lease.fork(owner) for lease in leases]
        parent.retire()
    c.evict_device()
    assert c.have(leases, ids(3))


def test_a_capture_has_the_state_between_two_passes_in_flight(cluster):
    c = cluster("full states")
    seq, state = leases = c.cache.match(req := c.owner(), ids(9))
    c.ledger.extend(leases, 8)
    with pytest.raises(ValueError, match="take the plan first"):
        state.capture(req)
    c.step()
    with c.ledger.pin([req], "prefill"):
        c.forward(leases, ids(8))
        capture = state.capture(req)
        c.ledger.extend(leases, 1)
        assert c.step() == {"copied": 1}
        c.forward(leases, ids(9), start=8)
        c.ledger.commit([*leases, capture], 8)
    c.cache.insert([seq], ids(8), checkpoint=capture)
    hit = c.cache.match(c.owner(), ids(9))
    c.step()
    assert c.have(hit, ids(8))
    assert c.has(state, ids(9))


def test_each_hit_runs_on_its_own_copy_of_the_checkpoint(cluster):
    c = cluster()
    c.serve(ids(8))
    c.step()
    for base in 100, 200:
        hit = c.cache.match(c.owner(), ids(9))
        assert c.step() == {"copied": 1}
        assert c.have(hit, ids(8))
        c.compute(hit, ids(8) + ids(3, base))


def test_a_lent_checkpoint_is_not_copied_and_cannot_be_extended(cluster):
    c = cluster(lend_checkpoints=True)
    first = c.prefill(ids(8))
    c.insert(first, ids(8))
    c.step()
    hit = c.cache.match(c.owner(), ids(9))
    assert c.step() == {}
    assert hit[-1].slot == first[-1].slot
    assert c.have(hit, ids(8))
    with c.refuses((ValueError, kvpool.OwnershipError), "checkpoint"):
        hit[-1].extend(1)


def test_forks_that_part_inside_a_page_of_the_cache_can_both_be_inserted(cluster):
    """They share a whole page of the finer pool, which is only half a page of the cache."""
    c = cluster("full fine")
    parent, sample = c.prefill(ids(4)), c.owner()
    child = [seq.fork(sample) for seq in parent]
    texts = ids(4) + ids(4, 100), ids(4) + ids(4, 200)
    for leases, text in zip((parent, child), texts, strict=True):
        c.insert(c.compute(leases, text), text)
    for text in texts:
        hit = c.cache.match(c.owner(), [*text, 0])
        c.step()
        assert c.have(hit, text[: hit[0].committed])
    assert c.cache.probe([*texts[0], 0]).tokens == 8
