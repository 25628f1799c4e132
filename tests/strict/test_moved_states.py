"""Passes that move a state that they should not."""

import pytest
from strict.support import Rig, damage, headline

import kvpool
from kvpool import _internal
from kvpool.memcheck import check_step


def committed(rig):
    seq, state = rig.prefill(rig.a, 4), rig.states.alloc(rig.a)
    state.extend(4)
    rig.flip_state(state.slot)
    state.commit()
    return seq, state


WAYS = {
    "itself": lambda rig, state: state,
    "fork": lambda rig, state: state.fork(rig.a),
    "capture": lambda rig, state: state.capture(rig.a),
    "restore": lambda rig, state: rig.host.save(state.move_to(rig.b).owner).restore()[0],
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("discarded_step", [False, True])
def test_a_state_that_moved_after_its_commit_is_named_when_cached(device, way, discarded_step):
    with Rig(device) as rig:
        cache = kvpool.PrefixCache(rig.kv, rig.states)
        seq, state = committed(rig)
        if discarded_step:
            rig.flip_state(state.slot)
        checkpoint = way(rig, state)
        rig.ledger.audit()  # nothing is wrong until somebody else could get it
        cache.insert([seq], range(4), checkpoint=checkpoint)
        if discarded_step:
            error = damage(rig.check)
            assert headline(error).endswith(
                "was cached, but its bytes had changed since its last commit"
            )
            assert [site.role for site in error.sites] == [
                "acquired",
                "committed",
                "cached",
                "found",
            ]


def test_a_state_that_moved_after_its_commit_is_named_when_sent(device):
    with Rig(device) as rig:
        _, state = committed(rig)
        _internal.require_sendable(state)
        rig.check()
        rig.flip_state(state.slot)
        _internal.require_sendable(state)
        assert "was sent, but its bytes had changed" in headline(damage(rig.check))


def test_a_parked_state_that_padding_moved_is_named_when_it_runs_again(device):
    with Rig(device) as rig:
        _, state = committed(rig)
        for _ in range(2):
            state.extend(1)
            rig.flip_state(state.slot)
            state.commit(1)
        rig.check()
        rig.flip_state(state.slot)
        state.extend(1)
        error = damage(rig.check)
        assert (error.owner, "was extended, but" in headline(error)) == ("a", True)


def test_a_hit_remembers_its_checkpoints_bytes(device):
    with Rig(device) as rig:
        cache = kvpool.PrefixCache(rig.kv, rig.states)
        seq, state = committed(rig)
        cache.insert([seq], range(4), checkpoint=state)
        _, copy = cache.match(rig.b, range(5))
        rig.flip_state(copy.slot)
        _internal.require_sendable(copy)
        assert damage(rig.check).owner == "b"


def test_a_capture_that_changes_before_its_commit_is_named(device):
    with Rig(device) as rig:
        cache = kvpool.PrefixCache(rig.kv, rig.states)
        seq, state = rig.prefill(rig.a, 4), rig.states.alloc(rig.a)
        state.extend(4)
        capture = state.capture(rig.a)
        rig.flip_state(capture.slot)
        capture.commit(4)
        cache.insert([seq], range(4), checkpoint=capture)
        assert "was cached" in headline(damage(rig.check))


def test_check_step_names_the_parked_slot_in_a_padding_row(device):
    with Rig(device) as rig:
        running, parked = rig.states.alloc(rig.a), rig.states.alloc(rig.b)
        check_step([], states=[running], state_indices=rig.states.indices([running], pad_to=3))
        check_step([], states=[running, parked], state_indices=[running.slot, parked.slot, -1])

        def wrong(states, indices):
            return headline(damage(lambda: check_step([], states=states, state_indices=indices)))

        assert wrong([running], [1, 2]) == (
            "bad index for row 1 (padding): state_indices[1] should be padding, "
            'but is slot 2 of "state", held by "b"'
        )
        assert "should be slot 1, but is slot 0" in wrong([running], [0])
        assert "[0] and state_indices[1] are both slot 1" in wrong([running, running], [1, 1])
        with pytest.raises(ValueError, match="must have 2 entries, got 1"):
            check_step([], states=[running, parked], state_indices=[1])
        with pytest.raises(TypeError, match="go together"):
            check_step([], states=[running])
