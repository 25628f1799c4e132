"""What a transfer that fails leaves behind, and the states that must never be sent."""

import pytest
import torch.distributed as dist
from rigs.ranks import Side, on_ranks, until, wait

import kvpool


def state_arrives_alone(side, link):
    """The sender's state is complete and its KV is not, so the transfer stays half done."""
    owner, seq, state = side.admit("a", 8)
    side.forward(seq, state, 4)
    transfer = link.open(owner, 8)
    transfer.start([state, seq])
    bytes_of = side.mamba.tensor("ssm")[:, state.slot]
    if side.sends:
        state.extend(4)
        bytes_of.fill_(-1)
        state.commit(4)
        link.poll()
    else:
        until(link, lambda _: (bytes_of == -1).all())
    dist.barrier()
    return owner, seq, state, transfer


@pytest.mark.parametrize("learns_by", ["poll", "cancel", "release"])
@on_ranks()
def test_a_state_that_a_failed_transfer_wrote_can_only_be_released(side, learns_by):
    cache = kvpool.PrefixCache(side.kv, side.mamba)
    with side.link() as link:
        owner, seq, state, transfer = state_arrives_alone(side, link)
        if side.sends == (learns_by != "cancel"):
            transfer.cancel("deadline")
        elif learns_by == "release":
            while transfer.status == "running":
                assert state.committed == 4  # nothing goes bad behind the caller's back
            transfer.release()
        else:
            wait(link, transfer)
        if side.sends:
            assert state.committed == 8
        else:
            for use in (
                lambda: state.slot,
                lambda: state.fork(owner),
                lambda: state.capture(owner),
                lambda: state.commit(4),
                lambda: cache.insert([seq], range(4), checkpoint=state),
            ):
                with pytest.raises(kvpool.CorruptionError, match="transfer.*deadline"):
                    use()
        if side.sends or learns_by != "release":
            transfer.release()
        state.release()
        assert (seq.tokens, seq.committed) == (8, 4)
        owner.retire("failed")


@on_ranks()
def test_a_state_that_is_being_received_can_be_neither_captured_nor_moved(side):
    with side.link() as link, side.ledger.owner("heir") as heir:
        owner, seq, state, transfer = state_arrives_alone(side, link)
        if side.sends:
            seq.commit()
        else:
            for call in (state.capture, state.move_to):
                with pytest.raises(kvpool.InFlightError, match='while pin "transfer of'):
                    call(heir)
        wait(link, transfer)
        transfer.release()
        assert state.capture(heir).committed == state.move_to(heir).committed == 8
        owner.retire("done")


@on_ranks()
def test_leases_that_a_failed_transfer_never_wrote_go_on_as_they_were(side):
    with side.link() as link:
        owner, seq, state = side.admit("a", 8)
        side.forward(seq, state, 4)
        transfer = link.open(owner, 8)
        transfer.start([state, seq])
        until(link, lambda _: transfer.receiver_ready)
        dist.barrier()
        transfer.cancel("deadline")
        transfer.release()
        side.verify(seq, state, 4)
        side.forward(seq, state, 8)
        side.verify(seq, state, 8)
        owner.retire("done")


@on_ranks()
def test_a_receivers_state_that_has_all_the_tokens_is_not_written_again(side):
    with side.link() as link:
        owner, seq, state = side.admit("a", 8)
        side.forward(seq, state, 8, salt=side.rank)
        transfer = link.open(owner, 8)
        transfer.start([seq, state])
        assert wait(link, transfer) == "succeeded"
        transfer.release()
        side.verify(seq, state, 8, salt=side.rank)
        owner.retire("done")


@on_ranks()
def test_a_state_that_is_still_being_prefilled_waits(side):
    with side.link() as link:
        owner, seq, state, transfer = side.begin(link, "a", 8)
        for stop in (4, 8) * side.sends:
            state.extend(4)
            assert link.poll() == []
            side.forward(seq, state, stop)
        assert wait(link, transfer) == "succeeded"
        transfer.release()
        side.verify(seq, state, 8)
        owner.retire("done")


@on_ranks()
def test_a_state_that_a_discarded_step_left_ahead_is_named_and_never_sent(side):
    with side.link() as link:
        owner, seq, state, transfer = side.begin(link, "a", 8)
        if side.sends:
            side.forward(seq, state, 8)
            state.extend(1)
            with pytest.raises(kvpool.UncommittedError, match="cannot be sent"):
                link.poll()
        assert wait(link, transfer) == "failed"
        assert "cannot roll back" in str(transfer.reason)
        transfer.release()
        assert side.sends or not side.mamba.tensor("ssm")[:, state.slot].any()
        owner.retire("failed")


@on_ranks()
def test_strict_mode_names_a_state_that_changed_after_its_commit(side):
    side = Side(side.device, strict=True)
    with side.link() as link:
        _, seq, state, transfer = side.begin(link, "a", 8)
        if side.sends:
            side.forward(seq, state, 8)
            side.mamba.tensor("ssm")[:, state.slot] += 1
            side.ledger.audit()
        wait(link, transfer)
        if side.sends:
            with pytest.raises(kvpool.CorruptionError, match="was sent, but its bytes had changed"):
                side.ledger.audit()
        transfer.release()
        transfer.owner.retire("done")
    side.assert_empty()


@on_ranks()
def test_a_state_that_goes_on_after_the_last_poll_is_never_sent(side):
    with side.link() as link:
        owner, seq, state = side.admit("a", 8)
        transfer = link.open(owner, 8)
        if side.sends:
            transfer.start([seq, state])
            side.forward(seq, state, 8)
            link.poll()
            state.extend(1)
        dist.barrier()
        if not side.sends:
            transfer.start([seq, state])
            wait(link, transfer)
        dist.barrier()
        assert transfer.reason.endswith("the state has consumed 9 tokens, not 8")
        transfer.release()
        assert side.sends or not side.mamba.tensor("ssm")[:, state.slot].any()
        owner.retire("failed")


@on_ranks()
def test_a_state_that_is_past_the_transfer_cannot_receive_it(side):
    with side.link() as link, side.admit("a", 8)[0] as owner:
        seq, state, _ = owner.leases
        state.extend(9)
        transfer = link.open(owner, 8)
        if not side.sends:
            with pytest.raises(ValueError, match="no more than the 8 tokens"):
                transfer.start([seq, state])
        transfer.cancel()
        transfer.release()
