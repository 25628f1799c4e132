"""The host tier of pools whose pages differ, and when its copies are planned."""

import pytest
from rigs.sharing import ids


@pytest.mark.parametrize(
    ("names", "options", "loaded"),
    [
        ("full", {}, 2),
        ("full fine", {}, 2 + 4),
        ("fine window", {}, 4 + 3),
        ("window", {}, 3),
        ("states", {"page_size": 8}, 1),
        ("full fine window states", {}, 2 + 4 + 3 + 1),
        ("full fine window states", {"lend_checkpoints": True}, 2 + 4 + 3 + 1),
    ],
)
def test_what_the_device_evicted_comes_back_to_every_worker(cluster, names, options, loaded):
    c = cluster(names, **options)
    c.serve(ids(16))
    c.evict_device()
    assert c.cache.probe(ids(17)).on_host == 16
    hit = c.cache.match(c.owner(), ids(17))
    assert c.step() == {"loaded": loaded}
    assert c.have(hit, ids(16))


def test_only_the_part_that_the_device_lacks_is_loaded(cluster):
    c = cluster("full fine")
    c.serve(ids(24))
    c.cache.match(c.owner(), ids(9))
    c.evict_device()
    hit = c.cache.match(c.owner(), ids(25))
    assert c.step() == {"loaded": 2 + 4}
    assert c.have(hit, ids(24))


def test_a_prefix_can_leave_be_evicted_and_return_within_one_plan(cluster):
    c = cluster("full fine", count=6)
    c.serve(ids(16))
    with c.owner() as crowd:
        c.ledger.alloc(crowd, *[c.states] * 6)
    hit = c.cache.match(c.owner(), ids(17))
    assert c.step() == {"saved": 6, "zeroed": 6, "loaded": 6}
    assert c.have(hit, ids(16))


def test_a_full_host_forgets_the_oldest_prefix_and_reuses_its_blocks(cluster):
    c = cluster("full fine", on_host=12)
    prompts = [ids(17, base) for base in (0, 100, 200)]
    for prompt in prompts:
        c.serve(prompt)
    c.evict_device()
    assert [c.serve(prompt) for prompt in reversed(prompts)] == [16, 16, 0]


def test_a_hit_from_the_host_stops_where_the_pools_no_longer_fit_together(cluster):
    c = cluster("full fine", count=9)
    c.serve(ids(24))
    c.evict_device()
    c.full.alloc(c.owner(), 8)
    hit = c.cache.match(c.owner(), ids(25))
    c.step()
    assert c.have(hit, ids(16))


def schedule(c, token_ids, **options):
    """As vLLM does: the chunk is committed and cached before its pass."""
    leases = c.cache.match(c.owner(), token_ids)
    c.ledger.extend(leases, len(token_ids))
    c.ledger.commit(leases, len(token_ids))
    c.insert(leases, token_ids, **options)
    return leases


def stored_on_host(c):
    return [e.token_ids for e in c.cache.take_events() if (e.kind, e.tier) == ("stored", "host")]


@pytest.mark.parametrize("before_pass", [True, False])
def test_a_chunk_cached_before_its_pass_goes_to_the_host_after_it(cluster, before_pass):
    c = cluster(lend_checkpoints=True, events=True)
    leases = schedule(c, ids(8), before_pass=before_pass)
    neighbour = c.cache.match(c.owner(), ids(9))
    assert (c.host.usage().cached, stored_on_host(c)) == (0, [])
    assert c.step() == {"zeroed": 1}
    c.forward(leases, ids(8))
    assert c.have(neighbour, ids(8))
    assert stored_on_host(c) == [tuple(ids(8))]
    assert c.step() == {"saved": 1 + 2 + 4 + 1}

    for owner in c.owners:
        owner.retire()
    c.evict_device()
    hit = c.cache.match(c.owner(), ids(9))
    c.step()
    assert c.have(hit, ids(8))


def test_before_pass_also_covers_room_that_an_earlier_step_allocated(cluster):
    c = cluster("full")
    seq = c.full.alloc(c.owner(), 8)
    c.step()
    seq.commit()
    c.cache.insert([seq], ids(8), before_pass=True)
    assert c.step() == {}
    assert c.step() == {"saved": 1}


def test_a_chunk_cached_after_its_pass_goes_in_the_very_next_plan(cluster):
    c = cluster("full fine")
    c.insert(c.prefill(ids(8)), ids(8))
    assert c.step() == {"saved": 3}


@pytest.mark.parametrize("how", ["clear", "forget", "drop"])
def test_a_copy_that_still_waits_ends_with_its_prefix(cluster, how):
    c = cluster("full fine")
    schedule(c, ids(8), before_pass=True)
    if how == "drop":
        del c.cache
    else:
        c.cache.clear() if how == "clear" else c.cache.forget(None)
    assert c.step() == c.step() == {}
    assert c.host.usage().free == 64


@pytest.mark.parametrize(
    ("tokens", "overtaken"),
    [(11, False), (5, False), (11, True)],
    ids=["a new page", "less than a page", "a page that another request cached first"],
)
def test_a_chunk_that_awaits_its_pass_can_be_neither_saved_nor_forked_inside_a_page(
    cluster, tokens, overtaken
):
    c = cluster("full")
    seq = c.full.alloc(c.owner(), 0)
    if overtaken:
        c.serve(ids(8))
        c.step()
    seq.extend(tokens)
    seq.commit()
    c.cache.insert([seq], ids(tokens), before_pass=True)
    with c.refuses(ValueError, "take the plan first"):
        c.host.save(seq.owner)
    with c.refuses(ValueError, "take the plan first"):
        seq.fork(seq.owner)
    assert c.step() == {}
    c.forward([seq], ids(tokens))
    child = seq.fork(c.owner())
    c.step()
    assert c.have([child], ids(tokens))


@pytest.mark.parametrize("pinned", [False, True])
def test_a_chunk_that_is_taken_back_before_its_pass_leaves_the_cache(cluster, pinned):
    c = cluster("full fine window")
    c.serve(ids(8))
    seqs = c.cache.match(req := c.owner(), ids(16))
    c.ledger.extend(seqs, 8)
    c.ledger.commit(seqs, 8)
    c.cache.insert(seqs, ids(16), before_pass=True)
    with c.ledger.pin([req] * pinned, "its pass still runs"):
        req.retire("preempted")
        c.step()
    assert c.cache.probe(ids(17)).tokens == (16 if pinned else 8)
    c.evict_device()
    assert c.cache.probe(ids(17)).on_host == (16 if pinned else 8)


def test_before_pass_with_states_needs_lent_checkpoints(cluster):
    c = cluster()
    leases = c.prefill(ids(8))
    with c.refuses(ValueError, "needs lend_checkpoints"):
        c.insert(leases, ids(8), before_pass=True)
