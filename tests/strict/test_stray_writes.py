import pytest
import torch
from rigs.books import story
from strict.support import SPEC, Rig, damage, headline

import kvpool

SPECS = {
    "bf16": SPEC,
    "odd-fp8": kvpool.KVSpec(2, 3, 5, v_head_dim=3, dtype=torch.float8_e4m3fn),
    "odd-fp16": kvpool.KVSpec(1, 2, 4, v_head_dim=7, dtype=torch.float16),
    "fp64": kvpool.KVSpec(1, 1, 1, dtype=torch.float64),
}
POOLS = [
    *(pytest.param(s, at, id=f"{n}-{at}") for n, s in SPECS.items() for at in ("NHD", "HND")),
    pytest.param(kvpool.KVSpec.mla(2, 9), "NHD", id="mla"),
]


@pytest.mark.parametrize(("spec", "layout"), POOLS)
def test_one_bit_is_told_apart_in_every_token_of_a_sequence(device, spec, layout):
    with Rig(device, spec, layout=layout, pages=3) as rig:
        seq = rig.kv.alloc(rig.a, 7)
        rig.write(seq.locations())
        for count in (1, 2, 2):
            seq.commit(count)
        (free,) = {1, 2, 3} - set(seq.pages)
        verdicts = 5 * ["committed tokens"] + 2 * [None] + ["past the end"] + 4 * ["after release"]
        for token, verdict in enumerate(verdicts):
            rig.flip([*seq.pages, free][token // 4], token % 4)
            if verdict:
                assert verdict in headline(damage(rig.ledger.audit))
            rig.ledger.audit()


def test_a_stray_write_names_its_victim_and_where_it_committed(rig):
    seq = rig.prefill(rig.a, 6)
    rig.flip(seq.pages[1], 1)
    error = damage(rig.ledger.audit)
    assert headline(error) == (
        f'stray write: committed tokens of "a" changed, in page {seq.pages[1]} of "kv"'
    )
    assert story(error)[1] == ("committed", "seq.commit()")


def test_two_committed_tokens_that_change_places_are_found(rig):
    locations = rig.prefill(rig.a, 2).locations()
    rig.kv.move(locations, locations.flip(0))
    assert damage(rig.ledger.audit).owner == "a"


def test_two_flipped_signs_do_not_cancel(rig):
    words = rig.kv.keys(0)[rig.prefill(rig.a, 4).pages[0]].view(torch.int16).view(-1, 4)
    for other in range(1, len(words)):
        for word in (0, other):
            words[word, 3] ^= -0x8000
        damage(rig.ledger.audit)


def test_a_later_commit_does_not_hide_earlier_damage_in_its_page(rig):
    seq = rig.prefill(rig.a, 2)
    rig.flip(seq.pages[0], 1)
    seq.extend(1)
    rig.write(seq.locations(2))
    seq.commit()
    assert "committed tokens" in str(damage(rig.ledger.audit))


@pytest.mark.parametrize(("token", "verdict"), [(1, "committed tokens"), (2, "past the end")])
def test_a_victim_that_ends_before_its_turn_is_still_named(rig, token, verdict):
    rig.flip(rig.prefill(rig.a, 2).pages[0], token)
    rig.a.retire()
    error = damage(rig.check)
    assert verdict in headline(error)
    assert error.owner == "a"


def test_the_victim_in_a_shared_page_is_whoever_reads_it_now(rig):
    child = rig.prefill(rig.a, 6).fork(rig.b)
    rig.a.retire()
    rig.flip(child.pages[0])
    error = damage(rig.ledger.audit)
    assert error.owner == "b"
    assert 'by "a"' in str(error)


def test_a_forks_copied_page_is_watched_and_leaves_the_parents_later_tokens_behind(rig):
    child = rig.prefill(rig.a, 8).fork(rig.b, 5)
    rig.ledger.audit()
    rig.flip(child.pages[1], 0)
    assert 'committed tokens of "b"' in str(damage(rig.ledger.audit))
    rig.flip(child.pages[1], 1)
    assert 'past the end of the sequence of "b"' in str(damage(rig.ledger.audit))


def test_restored_tokens_are_watched(rig):
    rig.prefill(rig.a, 6)
    (seq,) = rig.host.save(rig.a).restore()
    rig.ledger.audit()
    rig.flip(seq.pages[1], 1)
    assert 'committed tokens of "a"' in str(damage(rig.ledger.audit))


def test_a_page_that_only_the_cache_holds_is_checked_as_it_is_evicted(rig):
    cache, seq = kvpool.PrefixCache(rig.kv), rig.prefill(rig.a, 4)
    page = seq.pages[0]
    cache.insert(seq, [1, 2, 3, 4])
    seq.release()
    rig.flip(page)
    rig.kv.alloc(rig.b, 32)
    assert 'committed tokens of "a"' in str(damage(rig.check))


@pytest.fixture
def checkpoint(rig):
    cache, state = kvpool.PrefixCache(rig.kv, rig.states), rig.states.alloc(rig.a)
    slot = state.slot
    state.extend(4)
    state.commit()
    cache.insert(rig.prefill(rig.a, 4), [1, 2, 3, 4], checkpoint=state)
    return cache, slot


def test_a_forward_that_runs_on_after_its_state_was_cached_is_found(rig, checkpoint):
    _, slot = checkpoint
    rig.flip_state(slot)
    assert headline(damage(rig.ledger.audit)) == (
        f'stray write: the checkpoint that "a" cached in slot {slot} of "state" changed'
    )


def test_a_checkpoint_handed_to_a_request_may_change_again(rig, checkpoint):
    cache, slot = checkpoint
    rig.states.alloc(rig.a)  # the only other slot
    _, state = cache.match(rig.b, [1, 2, 3, 4, 5])
    assert state.slot == slot
    rig.flip_state(slot)
    rig.ledger.audit()


def test_rejected_drafts_may_stay_behind_and_be_overwritten(rig):
    seq = rig.prefill(rig.a, 1)
    for _ in range(5):
        seq.extend(4)
        rig.write(seq.locations(seq.committed))
        seq.commit(1)
        seq.rollback()
        rig.ledger.audit()
    assert rig.ledger.violations == 0


def test_a_receiver_of_whole_pages_makes_room_for_them_and_truncates(rig):
    seq = rig.kv.alloc(rig.a, 8)
    rig.write(seq.locations())
    seq.truncate(6)
    seq.commit()
    rig.ledger.audit()
    assert rig.ledger.violations == 0


def test_a_damaged_checkpoint_is_found_as_a_request_takes_over_its_slot(rig, checkpoint):
    cache, slot = checkpoint
    rig.states.alloc(rig.a)  # the only other slot
    rig.flip_state(slot)
    cache.match(rig.b, [1, 2, 3, 4, 5])
    assert 'the checkpoint that "a" cached' in headline(damage(rig.check))
