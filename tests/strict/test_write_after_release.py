import torch
from rigs.books import story
from strict.support import Rig, damage, headline

import kvpool


def test_a_write_after_release_names_the_last_holder_and_its_lines(rig):
    seq = rig.kv.alloc(rig.a, 6)
    page = seq.pages[1]
    rig.a.retire("client went away")
    rig.flip(page)
    error = damage(rig.ledger.audit)
    assert headline(error) == (
        f'write after release: page {page} of "kv" was written to while it was free; '
        'its last holder was "a"'
    )
    assert error.owner == "a"
    assert story(error)[:2] == [
        ("acquired", "seq = rig.kv.alloc(rig.a, 6)"),
        ("released", 'rig.a.retire("client went away")'),
    ]
    assert 'by retire("client went away")' in str(error)


def test_reuse_finds_the_write_and_the_next_holder_still_gets_clean_pages(rig):
    seq = rig.prefill(rig.a, 4)
    stale = seq.locations()
    seq.release()
    rig.write(stale)
    everything = rig.kv.alloc(rig.b, 32)
    assert all((rows.view(torch.uint8) == 0x0D).all() for rows in rig.kv.read(1, everything))
    assert damage(rig.check).owner == "a"


def test_a_draining_page_may_be_written_until_its_pin_is_released(rig):
    seq = rig.kv.alloc(rig.a, 4)
    locations = seq.locations()
    with rig.ledger.pin([rig.a], "forward"):
        rig.a.retire("aborted")
        rig.write(locations)
        rig.ledger.audit()
    rig.ledger.audit()
    rig.write(locations)
    assert story(damage(rig.ledger.audit))[1] == ("released", 'rig.a.retire("aborted")')


def test_a_write_to_a_truncated_page_names_the_truncation(rig):
    seq = rig.kv.alloc(rig.a, 8)
    page = seq.pages[1]
    seq.truncate(3)
    rig.flip(page)
    assert story(damage(rig.ledger.audit))[1] == ("released", "seq.truncate(3)")


def test_a_write_behind_a_sliding_window_names_the_growth(device):
    with Rig(device, kvpool.KVSpec(1, 1, 8, window=4)) as rig:
        seq = rig.prefill(rig.a, 12)
        page = seq.pages[0]
        seq.extend(1)
        rig.flip(page)
        assert story(damage(rig.ledger.audit))[1] == ("released", "seq.extend(1)")


def test_a_write_to_an_evicted_page_names_who_cached_it(rig):
    cache, seq = kvpool.PrefixCache(rig.kv), rig.prefill(rig.a, 4)
    page = seq.pages[0]
    cache.insert(seq, [1, 2, 3, 4])
    seq.release()
    cache.clear()
    rig.flip(page)
    assert 'evicted from the prefix cache, and written by "a"' in str(damage(rig.ledger.audit))


def test_a_write_to_a_saved_request_names_the_save(rig):
    page = rig.prefill(rig.a, 4).pages[0]
    rig.host.save(rig.a)
    rig.flip(page)
    assert "by save()" in str(damage(rig.ledger.audit))


def test_a_write_to_a_released_state_is_found(rig):
    state = rig.states.alloc(rig.a)
    slot = state.slot
    rig.flip_state(slot)
    state.release()
    rig.ledger.audit()
    rig.flip_state(slot)
    assert f'write after release: slot {slot} of "state"' in str(damage(rig.ledger.audit))


def test_a_write_to_a_page_that_nobody_ever_held_is_found(rig):
    rig.flip(8, 3)
    error = damage(rig.ledger.audit)
    assert headline(error).endswith("nobody has held it yet")
    assert error.owner is None


def test_a_read_after_release_gives_nan(rig):
    seq = rig.prefill(rig.a, 4)
    page = seq.pages[0]
    seq.release()
    assert rig.kv.keys(0)[page].isnan().all()


def test_padding_may_be_written_freely(rig):
    rig.write(torch.arange(4, device=rig.kv.device))
    rig.flip_state(0)
    rig.ledger.audit()
    assert rig.ledger.violations == 0


def test_a_released_page_is_reused_last_but_no_allocation_fails_for_it(rig):
    seq = rig.kv.alloc(rig.a, 4)
    page = seq.pages[0]
    seq.release()
    assert [rig.kv.alloc(rig.b, 4).pages[0] for _ in range(8)][-1] == page
