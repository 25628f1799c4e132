"""A state is changed in place, so the books must know when it is ahead of its commits."""

import pytest
import torch
from rigs.sharing import PAGE, hashes, holds, ids, run, split

import kvpool
from kvpool import _internal


@pytest.fixture
def hybrid(rig):
    """A request that has committed one page, and its cache."""
    cache = kvpool.PrefixCache(rig.kv(), rig.states())
    seq, state = cache.match(rig.owner(), ids(9))
    run([seq, state], ids(PAGE))
    return cache, seq, state


def launch(state, token_ids):
    state.extend(len(token_ids) - state.tokens)
    state.pool.tensor("ssm")[0, state.slot] = hashes(token_ids)[-1]


def test_a_state_that_took_a_discarded_step_cannot_be_forked_cached_saved_or_sent(rig, hybrid):
    cache, seq, state = hybrid
    host, req = rig.host(), seq.owner
    launch(state, ids(PAGE + 1))
    assert (state.tokens, state.committed) == (PAGE + 1, PAGE)
    for use, call in {
        "forked": lambda: state.fork(req),
        "cached": lambda: cache.insert([seq], ids(PAGE), checkpoint=state),
        "saved": lambda: host.save(req),
        "sent": lambda: _internal.require_sendable(state),
    }.items():
        with rig.refuses(kvpool.UncommittedError, f"cannot be {use}: it has consumed 5 tokens"):
            call()
    state.commit(1)
    assert holds(state.fork(req), ids(PAGE + 1))


@pytest.mark.parametrize("captured", [False, True])
def test_a_commit_past_its_tokens_is_refused(rig, hybrid, captured):
    _, seq, state = hybrid
    rig.ledger.extend([seq, state], 2)
    if captured:
        state = state.capture(state.owner)
    seq.extend(1)
    for call in lambda: state.commit(3), lambda: rig.ledger.commit([seq, state], 3):
        with rig.refuses(ValueError, "cannot commit 3 more tokens"):
            call()
    state.commit()
    assert (state.tokens, state.committed, seq.committed) == (PAGE + 2, PAGE + 2, PAGE)


def test_a_refused_batch_leaves_its_states_level(rig, hybrid):
    _, seq, state = hybrid
    with rig.refuses(kvpool.PoolExhaustedError):
        rig.ledger.extend([state, seq], 1000)
    assert state.tokens == PAGE
    rig.ledger.extend([state, seq], [3, 2])
    assert (state.tokens, seq.tokens) == (PAGE + 3, PAGE + 2)


def test_a_capture_is_cached_while_the_next_pass_is_in_flight(rig, hybrid):
    cache, seq, state = hybrid
    req = seq.owner
    run([seq], ids(8))
    launch(state, ids(8))
    first = rig.ledger.pin([req], "first pass")
    capture = state.capture(req)
    assert (capture.tokens, capture.committed) == (8, PAGE)
    with rig.ledger.pin([req], "second pass"):
        launch(state, ids(9))
        with rig.refuses(kvpool.UncommittedError):
            cache.insert([seq], ids(PAGE), checkpoint=capture)
        rig.ledger.commit([state, capture], PAGE)
        first.release()
        cache.insert([seq], ids(8), checkpoint=capture)
    assert rig.serve(cache, ids(9)) == 8


def test_a_capture_does_not_drain_unless_it_is_pinned_by_name_or_run(rig, hybrid):
    _, _, state = hybrid
    req, states = state.owner, state.pool
    plain, named, resumed = (state.capture(req) for _ in range(3))
    resumed.extend(1)
    with rig.ledger.pin([req, named], "work"):
        plain.release()
        assert split(states) == (3, 0, 0, 1)
        req.retire()
        assert split(states) == (0, 3, 0, 1)


def test_a_capture_stays_one_through_a_move_and_a_restore(rig, hybrid):
    _, _, state = hybrid
    host, heir = rig.host(), rig.owner()
    state.capture(state.owner).move_to(heir)
    (capture,) = host.save(heir).restore()
    with rig.ledger.pin([heir], "forward"):
        assert holds(capture.fork(heir), ids(PAGE))


def test_a_capture_needs_a_slot_and_an_open_owner(rig):
    state, ended = rig.states(slots=1).alloc(rig.owner()), rig.owner()
    ended.retire()
    with rig.refuses(kvpool.PoolExhaustedError):
        state.capture(state.owner)
    with rig.refuses(kvpool.UseAfterReleaseError):
        state.capture(ended)


def test_indices_are_padded_with_slot_0(rig):
    states = rig.states()
    a, b = states.alloc(rig.owner()), states.alloc(rig.owner())
    padded = states.indices([b, a], pad_to=4)
    assert (padded.tolist(), padded.dtype) == ([b.slot, a.slot, 0, 0], torch.int32)
    assert states.indices([], pad_to=1).tolist() == [0]
    with pytest.raises(ValueError, match="pad_to must be at least 2, got 1"):
        states.indices([a, b], pad_to=1)


def test_a_spoiled_lease_refuses_every_use_but_release(rig, hybrid):
    cache, seq, state = hybrid
    host, req = rig.host(), seq.owner
    for lease in (seq, state):
        _internal.spoil(lease, "its transfer failed")
    for call in (
        *(lambda: seq.pages, lambda: state.slot, lambda: state.committed, seq.rollback),
        *(lambda: state.commit(1), lambda: state.extend(1), lambda: state.capture(req)),
        *(lambda: seq.move_to(req), lambda: cache.insert([seq], ids(PAGE)), lambda: host.save(req)),
    ):
        with rig.refuses(kvpool.CorruptionError, "only released: its transfer failed"):
            call()
    assert not state.released
    with rig.ledger.pin([req], "work"):
        state.release()
        assert split(state.pool) == (0, 1, 0, 3)
