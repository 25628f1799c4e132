"""Ways in which serving engines have lost or corrupted memory."""

import pytest
import torch

import kvpool


@pytest.mark.parametrize(
    "work", [["remote write"], ["step 1", "step 2"], ["forward", "copy to host"]], ids=str
)
def test_nobody_gets_pages_that_work_in_flight_uses(node, work):
    owner, _, _ = node.admit("a", 64)
    pins = [node.ledger.pin([owner], label) for label in work]
    owner.retire("abort")
    with node.ledger.owner("b") as other:
        for pin in pins:
            with pytest.raises(kvpool.PoolExhaustedError, match="16 draining"):
                node.kv.alloc(other, 1)
            pin.release()
        node.kv.alloc(other, 64)


def test_an_overdue_hold_is_named_and_never_expires(node):
    with node.admit("a", 8)[0] as owner:
        pin = node.ledger.pin([owner], "remote read", timeout=0)
    with pytest.warns(kvpool.StalledPinWarning, match="remote read"):
        node.ledger.check(live=[])
    assert node.draining()[0] == 2
    pin.release()


def test_a_hold_lost_with_its_transport_can_be_revoked(node):
    with node.admit("a", 8)[0] as owner:
        node.ledger.pin([owner], "send")
    with pytest.raises(kvpool.OrphanError, match='"send"') as caught:
        node.ledger.check(live=[])
    caught.value.reclaim(pins=True)


def test_a_second_finish_or_unpin_cannot_free_the_next_holders_pages(node):
    owner, stale, _ = node.admit("a", 64)
    with node.ledger.pin([owner], "lookup") as pin:
        owner.retire("abort")
    other, seq, state = node.admit("b", 64)
    node.forward(seq, state, 64)
    assert not owner.retire("finished")
    for token in stale, pin:
        with pytest.raises(kvpool.DoubleReleaseError):
            token.release()
    node.verify(seq, state, 64)
    other.retire("finished")


def test_release_goes_by_the_books_and_not_the_callers_pages_or_lengths(node):
    owner, seq, _ = node.admit("a", 1)
    seq.extend(14)
    seq.pages[:] = [0]
    for tokens in 7, 6, 5:  # cuts that meet inside one page
        seq.truncate(tokens)
        assert node.kv.available == 14
    owner.retire("finished")
    with node.admit("b", 64)[0] as other:
        assert sorted(other.leases[0].pages) == list(range(1, 17))


def test_a_step_past_the_reserved_room_is_refused_before_launch(node):
    tables = kvpool.PageTables(node.kv, max_seqs=1, max_len=64, max_new_tokens=8)
    with node.admit("a", 8)[0] as owner, pytest.raises(ValueError):
        tables.fill(owner.leases[:1], 4, starts=[6])


def test_a_backup_keeps_the_state_and_a_failed_restore_or_save_changes_nothing(node):
    owner, seq, state = node.admit("a", 8)
    node.forward(seq, state, 8)
    backup = node.host.save(owner)
    other, seq, state = node.admit("b", 64)
    node.verify(seq, state, 0)  # nothing of the last holder's state
    node.forward(seq, state, 64)
    with pytest.raises(kvpool.PoolExhaustedError):
        backup.restore()
    with pytest.raises(kvpool.PoolExhaustedError, match='"host"'):
        node.host.save(other)
    assert node.mamba.available == 3
    node.verify(seq, state, 64)
    other.retire("finished")
    node.verify(*backup.restore(), 8)
    owner.retire("finished")


def test_unwritten_tokens_cannot_be_published(node):
    with node.admit("a", 8)[0] as owner, pytest.raises(kvpool.UncommittedError):
        owner.leases[0].committed_pages(0, 8)


def test_admission_across_pools_is_all_or_nothing(node):
    with node.ledger.owner("a") as owner:
        with pytest.raises(kvpool.PoolExhaustedError, match='"state"'):
            node.ledger.alloc(owner, (node.kv, 8), *[node.mamba] * 5)
        node.assert_empty()


def test_a_pool_past_32_bit_offsets_warns():
    spec = kvpool.KVSpec.mla(1, 512, dtype=torch.uint8)
    latent = torch.empty(1025, 4096, 512, dtype=torch.uint8)  # never touched, so only addresses
    with pytest.warns(RuntimeWarning, match=r"past 2\*\*31"):
        kvpool.KVPool.over(kvpool.Ledger(strict=False), spec, [latent], page_size=4096)
