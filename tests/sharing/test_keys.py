"""A lease's pages are cached only under the ids and the salt that they were computed under."""

import gc

import pytest
from rigs.sharing import PAGE, ids, run

import kvpool

ROUTES = {
    "itself": lambda rig, seq: seq,
    "fork": lambda rig, seq: seq.fork(rig.owner()),
    "move": lambda rig, seq: seq.move_to(rig.owner()),
    "restore": lambda rig, seq: rig.host(1 << 14).save(seq.owner).restore()[0],
}
routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


@routes
@pytest.mark.parametrize("tokens", [3, 8, 256, 274])
def test_any_id_that_differs_from_an_earlier_insert_is_refused(rig, route, tokens):
    kv = rig.kv(160)
    cache, seq = kvpool.PrefixCache(kv), rig.prefill(kv, ids(tokens + 8))
    cache.insert([seq], ids(tokens))
    seq = route(rig, seq)
    for at in 0, tokens // 2, tokens - 1:
        wrong = ids(tokens + 8)
        wrong[at] = 7777
        with rig.refuses(ValueError, f"other token ids: token {at} differs"):
            cache.insert([seq], wrong)
    cache.insert([seq], ids(tokens + 8))
    assert rig.serve(cache, ids(tokens + 9)) == (tokens + 8) // PAGE * PAGE


def test_ids_are_compared_even_once_their_pages_have_left_the_cache(rig):
    kv = rig.kv()
    cache, first, second = kvpool.PrefixCache(kv), rig.prefill(kv, ids(8)), rig.prefill(kv, ids(12))
    for seq in first, second:
        cache.insert([seq], ids(8))  # it keeps the first one's pages
    first.release()
    kv.alloc(rig.owner(), PAGE * kv.available).release()
    assert cache.probe(ids(13)).tokens == 0
    with rig.refuses(ValueError, "token 0 differs"):
        cache.insert([second], ids(12, 100))
    cache.insert([second], ids(12)[8:], start=8)
    assert rig.serve(cache, ids(13)) == 12


def test_start_goes_on_from_a_match_or_an_insert_and_no_further(rig):
    cache = kvpool.PrefixCache(rig.kv())
    rig.serve(cache, ids(8))
    (seq,) = cache.match(rig.owner(), ids(20))
    run([seq], ids(20))
    with rig.refuses(ValueError, "start must be at most 8"):
        cache.insert([seq], ids(20)[9:], start=9)
    for start, stop in (8, 10), (10, 11), (9, 20):
        cache.insert([seq], ids(20)[start:stop], start=start)
    assert rig.serve(cache, ids(21)) == 20


@routes
def test_the_first_insert_settles_the_salt_of_a_lease_from_alloc(rig, route):
    kv = rig.kv()
    cache, earlier, seq = kvpool.PrefixCache(kv), rig.prefill(kv, ids(4)), rig.prefill(kv, ids(8))
    for lease in earlier, seq:
        cache.insert([lease], ids(4), salt="adapter")
    seq = route(rig, seq)
    with rig.refuses(ValueError, "another salt"):
        cache.insert([seq], ids(8), salt="other")
    cache.insert([seq], ids(8))
    assert [cache.probe(ids(9), salt=salt).tokens for salt in (None, "adapter")] == [0, 8]


def test_a_fork_made_before_the_first_insert_shares_the_salt(rig):
    kv = rig.kv()
    cache, seq = kvpool.PrefixCache(kv), rig.prefill(kv, ids(8))
    fork = seq.fork(rig.owner())
    cache.insert([seq], ids(4), salt="adapter")
    with rig.refuses(ValueError, "another salt"):
        cache.insert([fork], ids(8), salt="other")


@routes
@pytest.mark.parametrize("outdate", [lambda c: c.clear(), lambda c: c.forget("adapter")])
def test_what_was_outdated_stays_so_under_a_new_cache(rig, route, outdate):
    kv = rig.kv()
    cache, seq = kvpool.PrefixCache(kv), rig.prefill(kv, ids(8))
    outdate(cache)
    del cache
    gc.collect()
    cache = kvpool.PrefixCache(kv)
    cache.insert([route(rig, seq)], ids(8), salt="adapter")
    assert cache.probe(ids(9), salt="adapter").tokens == 0
    rig.serve(cache, ids(8), "adapter")
    assert rig.serve(cache, ids(9), "adapter") == 8


@pytest.mark.parametrize("first", [0, 1, 2])
def test_forks_from_before_any_insert_cannot_be_cached_under_unlike_ids(rig, first):
    kv = rig.kv(16)
    cache, seq = kvpool.PrefixCache(kv), rig.prefill(kv, ids(8))
    rig.serve(cache, ids(12))  # so that the cache takes none of their pages
    child = seq.fork(rig.owner())
    run([child], ids(12))
    relatives = [seq, child, child.fork(rig.owner(), 6)]
    inserted = relatives.pop(first)
    cache.insert([inserted], ids(inserted.committed))
    for other in relatives:
        with rig.refuses(ValueError, "token 5 differs"):
            cache.insert([other], [*ids(5), 99])
        cache.insert([other], ids(other.committed))


def test_forks_may_part_after_the_tokens_that_they_share(rig):
    kv = rig.kv(16)
    cache, seq = kvpool.PrefixCache(kv), rig.prefill(kv, ids(6))
    texts = [ids(6) + ids(6, 100 * number) for number in range(3)]
    for lease, text in zip([seq, *(seq.fork(seq.owner) for _ in range(2))], texts, strict=True):
        run([lease], text)
        cache.insert([lease], text)
    assert [rig.serve(cache, [*text, 0]) for text in texts] == [12] * 3


def test_copies_of_one_state_are_checkpoints_of_one_prefix(rig):
    kv, states = rig.kv(), rig.states()
    cache, state = kvpool.PrefixCache(kv, states), states.alloc(rig.owner())
    run([state], ids(8))
    cache.insert([rig.prefill(kv, ids(8))], ids(8), checkpoint=state.fork(state.owner))
    other = rig.prefill(kv, ids(8, 100))
    with rig.refuses(ValueError, "token 0 differs"):
        cache.insert([other], ids(8, 100), checkpoint=state)


@pytest.mark.parametrize("foreign", [1, 2], ids=["window", "checkpoint"])
def test_start_does_not_hide_a_lease_of_another_request(rig, foreign):
    cache = kvpool.PrefixCache(rig.kv(16), rig.kv(16, window=4), rig.states(8))
    rows = []
    for text in ids(12), ids(12, 100):
        rig.serve(cache, text[:8])
        rows.append(list(cache.match(rig.owner(), text)))
        run(rows[-1], text)
    mine, theirs = rows
    mine[foreign] = theirs[foreign]
    with rig.refuses(ValueError, "token 0 differs"):
        cache.insert(mine[:2], ids(12)[8:], start=8, checkpoint=mine[2])
