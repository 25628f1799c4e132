import copy
import json

import pytest
import torch
import torch.distributed as dist
from rigs.ranks import Side, on_ranks, until, wait

import kvpool
from kvpool.distributed import Sender

WIDE = kvpool.KVSpec(layers=2, heads=2, head_dim=64, dtype=torch.float32)


@pytest.mark.parametrize("tokens", [0, 1, 5001])
@on_ranks()
def test_chunks_state_and_metadata_arrive_in_another_layout(side, tokens):
    side = Side(side.device, spec=WIDE, pages=1400, layout=("NHD", "HND")[side.rank])
    with side.link() as link, side.admit("other", 4 + 8 * side.rank)[0]:
        owner, seq, state, transfer = side.begin(link, "a", tokens)
        if side.sends:
            transfer.metadata = {"token": 7, "logprobs": [0.5] * 300}
            for stop in filter(None, (tokens // 10, tokens)):
                side.forward(seq, state, stop)
                assert link.poll() == [] or stop == tokens
        until(link, lambda _: transfer.status != "running")
        assert (transfer.status, transfer.metadata["token"]) == ("succeeded", 7)
        assert side.sends or seq.committed == 0
        transfer.release()
        side.verify(seq, state, tokens)
        owner.retire("done")
        dist.barrier()
    side.assert_empty()


@on_ranks()
def test_uncommitted_tokens_never_leave(side):
    with side.link() as link:
        owner, seq, state, transfer = side.begin(link, "a", 8)
        if side.sends:
            side.forward(seq, state, 4)
            side.write(seq, state, 8)
            link.poll()
        else:
            until(link, lambda _: not side.is_unwritten(side.kv.read(1, seq)[0][3]))
        dist.barrier()
        if side.sends:
            owner.retire("bad logits")
        assert wait(link, transfer) == "failed"
        assert side.sends or side.is_unwritten(side.kv.read(1, seq)[0][4:])
        transfer.release()
        assert side.sends or (seq.committed, transfer.reason) == (0, "rank 0: bad logits")
        owner.retire("failed")


@on_ranks()
def test_what_the_receiver_has_committed_is_not_written_again(side):
    with side.link() as link:
        owner, seq, state = side.admit("a", 8)
        side.forward(seq, state, 8 if side.sends else 4, salt=side.rank)
        before = side.kv.read(0, seq)[0][:4]
        transfer = link.open(owner, 8)
        transfer.start([seq, state])
        assert wait(link, transfer) == "succeeded"
        transfer.release()
        assert (seq.committed, state.committed) == (8, 8)
        assert torch.equal(side.kv.read(0, seq)[0][:4], before)
        owner.retire("done")


@pytest.mark.parametrize("field", ["page_size", "head_dim", "tokens", "extra"])
@on_ranks()
def test_a_mismatch_is_refused_by_name_before_any_bytes_move(side, field):
    sizes = {"page_size": 4, "head_dim": 4, "tokens": 4, "extra": 4} | {field: 4 + 4 * side.rank}
    extra = {"scales": ((sizes["extra"],), torch.float32)}
    spec = kvpool.KVSpec(1, 1, sizes["head_dim"], dtype=torch.float32, extra=extra)
    side = Side(side.device, spec=spec, page_size=sizes["page_size"])
    with side.link() as link:
        owner, seq, state, transfer = side.begin(link, "a", sizes["tokens"])
        if side.sends:
            side.forward(seq, state, 4)
        assert wait(link, transfer) == "failed"
        assert field in transfer.reason
        assert side.sends or side.is_unwritten(side.kv.read(0, seq)[0])
        transfer.release()
        owner.retire("refused")
    side.assert_empty()


@on_ranks()
def test_an_id_used_again_at_once_gets_its_own_bytes_while_cancels_cross(side):
    with side.link() as link:
        for turn in range(200):
            owner, seq, state, transfer = side.begin(link, "a", 9)
            if side.sends:
                side.forward(seq, state, 9, salt=turn)
            cancellers = [(0,), (1,), (0, 1), ()][turn % 4]
            if side.rank in cancellers:
                if turn % 3:
                    link.poll()
                transfer.cancel("abort")
            else:
                assert wait(link, transfer) == "succeeded" or cancellers
            transfer.release()
            if transfer.status == "succeeded":
                side.verify(seq, state, 9, salt=turn)
            owner.retire("done")


@pytest.mark.parametrize("rejecter", [0, 1])
@on_ranks()
def test_a_rejection_waits_for_a_side_that_has_not_opened(side, rejecter):
    with side.link() as link, side.ledger.owner("a") as owner:
        if side.rank != rejecter:
            dist.barrier()
        transfer = link.open(owner, 8)
        if side.rank == rejecter:
            assert transfer.cancel("too long")
            assert not transfer.cancel("again")
            dist.barrier()
        assert wait(link, transfer) == "failed"
        assert transfer.reason.endswith("too long")
        assert link.poll() == []
        transfer.release()


@on_ranks()
def test_a_rejection_outlives_the_link(side):
    with side.link() as link, side.ledger.owner("a") as owner:
        if not side.sends:
            until(link, lambda _: link.error)
        transfer = link.open(owner, 8)
        assert transfer.cancel("too long") is side.sends
        assert transfer.reason.endswith("too long")
        transfer.release()


@on_ranks()
def test_a_transfer_is_released_once_and_not_while_it_runs(side):
    with side.link() as link:
        owner, _, _, transfer = side.begin(link, "a", 8)
        with pytest.raises(kvpool.InFlightError, match="while it is running"):
            transfer.release()
        dist.barrier()
        owner.retire("abort")
        wait(link, transfer)
        assert copy.copy(transfer) is copy.deepcopy(transfer) is transfer
        transfer.release()
        with pytest.raises(kvpool.DoubleReleaseError, match="transfer of a"):
            transfer.release()


@on_ranks()
def test_a_dropped_transfer_is_an_orphan_even_if_the_peer_never_opened_it(side):
    def orphaned(_):
        return any(holder.orphaned for holder in side.ledger.holders())

    with side.link() as link:
        side.begin(link, side.rank, 8)[0].retire("abort")
        assert len(link.poll()) == 1
        until(link, orphaned)
        with pytest.raises(kvpool.OrphanError, match="transfer of") as caught:
            side.ledger.check(live=[])
        caught.value.reclaim(pins=True)
        dist.barrier()


@on_ranks()
def test_bad_arguments_are_refused_and_the_transfer_still_works(side):
    with pytest.raises(ValueError, match="another rank"):
        Sender(side.ledger, side.rank)
    with side.link() as link, side.admit("other", 8)[0] as other:
        with pytest.raises(ValueError, match="already has such a link"):
            side.link()
        owner, seq, state = side.admit("a", 8)
        transfer = link.open(owner, 8)
        with pytest.raises(ValueError, match="already running"):
            link.open(owner, 8)
        for leases, words in ([seq, seq], "must all differ"), (other.leases[:1], "held by"):
            with pytest.raises(ValueError, match=words):
                transfer.start(leases)
        transfer.start([seq, state])
        if side.sends:
            side.forward(seq, state, 8)
        wait(link, transfer)
        transfer.release()
        side.verify(seq, state, 8)
        owner.retire("done")


@on_ranks()
def test_pages_that_replaced_the_receiving_ones_are_not_committed(side):
    with side.link() as link:
        owner, seq, state, transfer = side.begin(link, "a", 8)
        if side.sends:
            side.forward(seq, state, 8)
        else:
            seq.truncate(4)
            seq.extend(4)
        wait(link, transfer)
        if not side.sends:
            with pytest.raises(ValueError, match="truncated"):
                transfer.release()
            assert seq.committed == 0
        owner.retire("done")
        transfer.release()


@pytest.mark.parametrize(
    "identities",
    [({"heads": [1]}, {"heads": [0]}), (None, "v2"), (1, True), ("a" * 2000, "a" * 2000 + "b")],
    ids=["heads", "one side", "types", "long"],
)
@on_ranks()
def test_another_identity_is_refused_with_both_before_any_bytes_move(side, identities):
    with side.link(identity=identities[side.rank]) as link:
        owner, seq, state, transfer = side.begin(link, "a", 8)
        if side.sends:
            side.forward(seq, state, 8)
        assert wait(link, transfer) == "failed"
        sent, wanted = map(json.dumps, identities)
        assert transfer.reason.endswith(f"identity is {sent}, but the receiver's {wanted}")
        transfer.release()
        if not side.sends:
            side.verify(seq, state, 0)
            assert side.is_unwritten(side.kv.read(0, seq)[0])
        owner.retire("refused")


@on_ranks()
def test_an_identity_is_compared_as_json(side):
    with pytest.raises(TypeError, match="identity must be a JSON value"):
        side.link(identity=range(2))
    identity = [{"heads": (0, 1), 7: "é"}, {"7": "é", "heads": [0, 1]}][side.rank]
    with side.link(identity=identity) as link:
        owner, _, _, transfer = side.begin(link, "a", 0)
        assert wait(link, transfer) == "succeeded"
        transfer.release()
        owner.retire("done")
