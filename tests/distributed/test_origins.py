"""A transfer compares what the books know of its leases, and carries it across."""

import pytest
import torch
import torch.distributed as dist
from rigs.ranks import on_ranks, until, wait

import kvpool

SPEC = kvpool.KVSpec(1, 1, 1, dtype=torch.float32)
IDS = list(range(9))
UNKEYED = "from alloc"


def pool(side, ledger, name="kv"):
    return kvpool.KVPool(ledger, SPEC, pages=8, page_size=4, device=side.device, name=name)


def compute(seq, value=1.0):
    rows = torch.full((seq.tokens, 1, 1), value, device=seq.pool.device)
    seq.pool.write(0, seq.locations(), rows, rows)
    seq.commit()


def link_of(side, ledger):
    return (kvpool.distributed.Sender, kvpool.distributed.Receiver)[side.rank](
        ledger, 1 - side.rank
    )


def admit(cache, kv, owner, salt):
    seq = kv.alloc(owner, 0) if salt == UNKEYED else cache.match(owner, IDS, salt=salt)[0]
    seq.extend(8)
    return seq


@pytest.mark.parametrize(
    ("ours", "theirs", "sent", "status"),
    [
        ("ab", "ab", 2, "succeeded"),
        ("ab", "ba", 2, "failed"),
        ("ab", "ba", 1, "failed"),
        ("ab", "xy", 2, "failed"),
        ("a", "x", 1, "succeeded"),
    ],
)
@on_ranks()
def test_pools_of_one_shape_are_told_apart_by_name(side, ours, theirs, sent, status):
    ledger = kvpool.Ledger()
    pools = [pool(side, ledger, name) for name in (ours, theirs)[side.rank]]
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        seqs = [kv.alloc(req, 8) for kv in pools[:sent]]
        if side.sends:
            for value, seq in enumerate(seqs, 1):
                compute(seq, value * 1.0)
        transfer = link.open(req, 8)
        transfer.start(seqs)
        assert wait(link, transfer) == status
        transfer.release()
        if status == "failed":
            assert f"pools {[*ours[:sent]]}, but the receiver's of" in transfer.reason
        else:
            assert [seq.pool.read(0, seq)[0][7].item() for seq in seqs] == [1, 2][:sent]


@pytest.mark.parametrize("salts", [("a", None), (None, "a"), ("a", "b"), (1, "1"), (b"a", b"b")])
@on_ranks()
def test_unlike_salts_are_refused_before_any_bytes_move(side, salts):
    ledger = kvpool.Ledger(strict=False)
    cache = kvpool.PrefixCache(kv := pool(side, ledger))
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        seq = admit(cache, kv, req, salts[side.rank])
        if side.sends:
            compute(seq)
        transfer = link.open(req, 8)
        transfer.start([seq])
        assert wait(link, transfer) == "failed"
        assert transfer.reason.endswith("salt is {!r}, but the receiver's {!r}".format(*salts))
        transfer.release()
        assert side.sends or not kv.keys(0).any()


@on_ranks()
def test_a_salt_that_the_sender_learns_late_is_compared_too(side):
    ledger = kvpool.Ledger()
    cache = kvpool.PrefixCache(kv := pool(side, ledger))
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        seq = admit(cache, kv, req, (UNKEYED, "b")[side.rank])
        transfer = link.open(req, 8)
        transfer.start([seq])
        if side.sends:
            until(link, lambda _: transfer.receiver_ready)
            compute(seq)
            cache.insert([seq], IDS[:8], salt="a")
        assert wait(link, transfer) == "failed"
        assert "salt is 'a'" in transfer.reason
        transfer.release()


@pytest.mark.parametrize("salt", ["a", 7, b"\xff"])
@on_ranks()
def test_a_receiver_from_alloc_takes_on_the_senders_salt(side, salt):
    ledger = kvpool.Ledger()
    cache = kvpool.PrefixCache(kv := pool(side, ledger))
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        seq = admit(cache, kv, req, (salt, UNKEYED)[side.rank])
        if side.sends:
            compute(seq)
        transfer = link.open(req, 8)
        transfer.start([seq])
        assert wait(link, transfer) == "succeeded"
        transfer.release()
        with pytest.raises(ValueError, match="salt"):
            cache.insert([seq], IDS[:8], salt="another")
        cache.insert([seq], IDS[:8], salt=salt)
        assert cache.match(req, IDS, salt=salt)[0].committed == 8


@pytest.mark.parametrize("receivers", [UNKEYED, "a"])
@on_ranks()
def test_what_the_sender_has_forgotten_is_not_cached_by_the_receiver(side, receivers):
    ledger = kvpool.Ledger()
    cache = kvpool.PrefixCache(kv := pool(side, ledger))
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        seq = admit(cache, kv, req, ("a", receivers)[side.rank])
        transfer = link.open(req, 8)
        transfer.start([seq])
        if side.sends:
            compute(seq)
            cache.forget("a")
        assert wait(link, transfer) == "succeeded"
        transfer.release()
        cache.insert([seq], IDS[:8], salt="a")
        assert cache.match(req, IDS, salt="a")[0].committed == 0


@on_ranks()
def test_tokens_that_the_receiver_commits_meanwhile_are_not_overwritten(side):
    ledger = kvpool.Ledger()
    kv = pool(side, ledger)
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        seq, transfer = kv.alloc(req, 8), link.open(req, 8)
        transfer.start([seq])
        if not side.sends:
            compute(seq, 2.0)
        dist.barrier()
        if side.sends:
            compute(seq)
        assert wait(link, transfer) == "failed"
        transfer.release()
        assert (kv.read(0, seq)[0] == 1 + side.rank).all()


@on_ranks()
def test_a_state_that_was_run_while_it_was_received_is_not_committed(side):
    with side.link() as link:
        owner, seq, state, transfer = side.begin(link, "a", 8)
        if side.sends:
            side.forward(seq, state, 8)
        assert wait(link, transfer) == "succeeded"
        if not side.sends:
            state.extend(1)
            state.commit(1)
            with pytest.raises(ValueError, match="was run"):
                transfer.release()
            assert seq.committed == 0
        owner.retire("done")
        transfer.release()


OTHER = [0, 1, 2, 30, 4, 5, 6, 7, 8]


def computed(kv, owner, tokens):
    compute(seq := kv.alloc(owner, tokens))
    return seq


@pytest.mark.parametrize("ids", [IDS, OTHER], ids=["alike", "unlike"])
@pytest.mark.parametrize("known", [(8, 4), (4, 8), (4, 4)], ids=str)
@on_ranks()
def test_token_ids_are_compared_as_far_as_both_sides_know(side, known, ids):
    ledger = kvpool.Ledger(strict=False)
    cache = kvpool.PrefixCache(kv := pool(side, ledger))
    own, count = (IDS, ids)[side.rank], known[side.rank]
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        cache.insert([computed(kv, req, count)], own[:count])
        (seq,) = cache.match(req, own)
        seq.extend(12 - count)
        if side.sends:
            rows = torch.full((12 - count, 1, 1), 2.0, device=kv.device)
            kv.write(0, seq.locations(count), rows, rows)
            seq.commit()
        transfer = link.open(req, 12)
        transfer.start([seq])
        assert wait(link, transfer) == ("succeeded" if ids == IDS else "failed")
        transfer.release()
        if ids != IDS:
            assert transfer.reason.endswith("ids differ from the receiver's among the first 4")
            assert side.sends or (seq.committed == count and not (kv.keys(0) == 2).any())


@on_ranks()
def test_token_ids_that_the_sender_learns_late_are_compared_too(side):
    ledger = kvpool.Ledger()
    cache = kvpool.PrefixCache(kv := pool(side, ledger))
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        if not side.sends:
            cache.insert([computed(kv, req, 4)], OTHER[:4])
        (seq,) = cache.match(req, (IDS, OTHER)[side.rank])
        seq.extend(8 - seq.tokens)
        transfer = link.open(req, 8)
        transfer.start([seq])
        if side.sends:
            until(link, lambda _: transfer.receiver_ready)
            compute(seq)
            cache.insert([seq], IDS[:8])
        assert wait(link, transfer) == "failed"
        assert "token ids differ" in transfer.reason
        transfer.release()


@pytest.mark.parametrize("ids", [IDS, OTHER], ids=["alike", "unlike"])
@on_ranks()
def test_token_ids_that_the_receiver_learns_late_are_compared_at_release(side, ids):
    ledger = kvpool.Ledger()
    cache = kvpool.PrefixCache(kv := pool(side, ledger))
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        seq = computed(kv, req, (8, 4)[side.rank])
        if side.sends:
            cache.insert([seq], IDS[:8])
        else:
            seq.extend(4)
        transfer = link.open(req, 8)
        transfer.start([seq])
        assert wait(link, transfer) == "succeeded"
        if not side.sends:
            cache.insert([seq], ids[:4])
            if ids != IDS:
                with pytest.raises(ValueError, match="other token ids than the sender's"):
                    transfer.release()
                seq.release()
        transfer.release()


@pytest.mark.parametrize("hit", [0, 2, 4])
@on_ranks()
def test_a_receiver_learns_the_senders_token_ids(side, hit):
    ledger = kvpool.Ledger()
    cache = kvpool.PrefixCache(kv := pool(side, ledger))
    wrong = [*IDS[:6], 60, 7]
    with link_of(side, ledger) as link, ledger.owner("req") as req:
        known = (8, hit)[side.rank]
        cache.insert([seq := computed(kv, req, known)], IDS[:known])
        seq.extend(8 - known)
        transfer = link.open(req, 8)
        transfer.start([seq])
        assert wait(link, transfer) == "succeeded"
        transfer.release()
        with pytest.raises(ValueError, match="token 6 differs"):
            cache.insert([seq], wrong)
        cache.insert([seq], IDS[4:8], start=4)
        assert (cache.probe(IDS).tokens, cache.probe([*wrong, 8]).tokens) == (8, 4)
