import gc
import itertools

import pytest
import torch
from memory.contents import holds, same, write_all

from kvpool import BackupStore, KVPool, KVSpec, Ledger, OrphanError, StatePool, StateSpec
from kvpool._tensors import claims

SPEC = KVSpec(2, 3, 8, dtype=torch.float32)
MLA = KVSpec.mla(2, 8, dtype=torch.float32)

# The shape of an engine's block, how it is handed over, and its first keys as [pages, 4, ...].
FORMS = {
    "pairs": ((2, 2, 6, 4, 3, 8), lambda t: [tuple(x) for x in t], lambda t: t[0, 0]),
    "one tensor": ((2, 2, 6, 4, 3, 8), lambda t: t, lambda t: t[0, 0]),
    "stacked first": ((2, 2, 6, 4, 3, 8), list, lambda t: t[0, 0]),
    "stacked second": ((2, 6, 2, 4, 3, 8), list, lambda t: t[0, :, 0]),
    "HND": ((2, 6, 2, 3, 4, 8), list, lambda t: t[0, :, 0].transpose(1, 2)),
    "HND seen as NHD": (
        (2, 2, 6, 3, 4, 8),
        lambda t: t.transpose(3, 4),
        lambda t: t[0, 0].transpose(1, 2),
    ),
    "layers within a page": ((6, 2, 2, 4, 3, 8), lambda t: t.movedim(0, 2), lambda t: t[:, 0, 0]),
    "by location": (
        (2, 2, 24, 3, 8),
        lambda t: [list(x) for x in t],
        lambda t: t[0, 0].view(6, 4, 3, 8),
    ),
    "latent": ((2, 6, 4, 8), list, lambda t: t[0]),
    "latent with a head": ((2, 6, 4, 1, 8), list, lambda t: t[0].view(6, 4, 8)),
    "latent by location": ((2, 24, 8), list, lambda t: t[0].view(6, 4, 8)),
    "latent by location with a head": ((2, 24, 1, 8), list, lambda t: t[0].view(6, 4, 8)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_pool_works_in_an_engines_own_tensors(ledger, req, other, device, form):
    shape, hand_over, keys = FORMS[form]
    block = torch.zeros(shape, device=device)
    kv = KVPool.over(ledger, MLA if "latent" in form else SPEC, hand_over(block), page_size=4)
    assert (kv.available, kv.layout) == (5, "HND" if form == "HND" else "NHD")
    written = write_all(kv.alloc(req, 10))
    backup = BackupStore(ledger, capacity_bytes=1 << 16).save(req)
    write_all(kv.alloc(other, 20))
    other.retire("done")

    (seq,) = backup.restore()

    at = seq.locations()
    assert same(keys(block)[at // 4, at % 4], written[0][0])
    assert holds(seq, written)


def test_the_layout_is_given_when_the_shape_cannot_tell(ledger, req, device):
    block = torch.zeros(2, 2, 5, 3, 3, 8, device=device)
    kv = KVPool.over(ledger, SPEC, block, page_size=3, layout="HND")
    seq = kv.alloc(req, 3)
    written = write_all(seq)
    assert same(block[1, 1, seq.pages[0]].transpose(0, 1), written[1][1])


def test_the_pool_keeps_the_engines_memory_alive(ledger, req, device):
    kv = KVPool.over(ledger, SPEC, torch.zeros(2, 2, 6, 4, 3, 8, device=device), page_size=4)
    gc.collect()
    neighbour = torch.zeros(2, 2, 6, 4, 3, 8, device=device)
    seq = kv.alloc(req, 20)
    assert holds(seq, write_all(seq))
    assert not neighbour.any()


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda t: iter(t), TypeError, "must be a list"),
        (lambda t: t[:1], ValueError, "each of 2 layers, got 1"),
        (lambda t: [None, None], TypeError, "got NoneType"),
        (lambda t: t[:, 0], ValueError, r"got a tensor of \[6, 4, 3, 8\]"),
        (lambda t: t[..., :4], ValueError, r"shape \[6, 4, 3, 8\], got \[6, 4, 3, 4\]"),
        (lambda t: [t[0], t[1, :, :5]], ValueError, "layer 1 must have the shape"),
        (lambda t: t.half(), ValueError, "spec's dtype"),
        (lambda t: [t[0], t[1].to("meta")], ValueError, "like the first"),
        (lambda t: [tuple(x.to_sparse() for x in layer) for layer in t], ValueError, "dense"),
        (lambda t: t[:, :, :1], ValueError, "page 0, for padding, and one more"),
        (lambda t: torch.cat([t, t], -1)[..., :8], ValueError, "each page in one block"),
        (lambda t: t[:, :, :1].expand_as(t), ValueError, "each page in one block"),
        (lambda t: [t[0], t[0]], ValueError, "must not overlap"),
        (lambda t: [(t[0, 0, :5], t[0, 0, 1:]), t[1, :, :5]], ValueError, "must not overlap"),
    ],
)
def test_tensors_that_will_not_do_are_refused_by_reason(ledger, device, spoil, error, message):
    tensors = spoil(torch.zeros(2, 2, 6, 4, 3, 8, device=device))
    before = ledger.digest()
    with pytest.raises(error, match=message):
        KVPool.over(ledger, SPEC, tensors, page_size=4)
    assert ledger.digest() == before


def test_over_refuses_to_guess_between_two_readings_of_a_tensor(device):
    ledger, spec = Ledger(), KVSpec(1, 4, 8, dtype=torch.float32)
    with pytest.raises(ValueError, match="unclear which dimension"):
        KVPool.over(ledger, spec, [torch.zeros(2, 2, 4, 4, 8, device=device)], page_size=4)
    with pytest.raises(ValueError, match="unclear which dimension"):
        KVPool.over(ledger, spec, [torch.zeros(2, 2, 4, 8, device=device)], page_size=1)
    by_location = [tuple(torch.zeros(2, 12, 4, 8, device=device))]
    with pytest.raises(ValueError, match='are "NHD"'):
        KVPool.over(ledger, spec, by_location, page_size=4, layout="HND")
    assert KVPool.over(ledger, spec, by_location, page_size=4).layout == "NHD"


@pytest.mark.parametrize("shape", [(5, 3, 3, 16), (2, 5, 3, 3, 8), (5, 2, 3, 3, 8)], ids=str)
def test_a_shape_that_fits_both_layouts_needs_one_to_be_named(ledger, device, shape):
    block = torch.zeros(2, *shape, device=device)
    with pytest.raises(ValueError, match="fits both layouts: give layout="):
        KVPool.over(ledger, SPEC, block, page_size=3)
    assert KVPool.over(ledger, SPEC, block, page_size=3, layout="NHD").layout == "NHD"


def test_one_head_in_pages_of_one_token_is_the_same_in_both_layouts(ledger):
    kv = KVPool.over(ledger, KVSpec(1, 1, 8), torch.zeros(1, 5, 1, 1, 16).bfloat16(), page_size=1)
    assert kv.available == 4


def states_over(ledger, tensor, name="state"):
    spec = StateSpec(1, {"s": (tensor.shape[1:], tensor.dtype)})
    return StatePool.over(ledger, spec, {"s": [tensor]}, name=name)


def test_bytes_that_another_pool_manages_are_refused(ledger, device):
    block = torch.zeros(2, 6, 4, 3, 16, device=device)
    extra = KVSpec(1, 1, 8, extra={"scales": ((1,), torch.float32)})
    pools = [
        KVPool.over(ledger, SPEC, block, page_size=4, name="adopted"),
        KVPool(ledger, extra, pages=3, page_size=4, device=device, name="made"),
        states_over(ledger, torch.zeros(6, 4, 8, device=device), "states"),
    ]
    before = ledger.digest()
    taken = [("adopted", block[1]), ("made", pools[1].values(0)), ("made", pools[1].extra_pages(0))]
    for name, tensor in taken:
        with pytest.raises(ValueError, match=f"overlap.*{name}.*Blocks"):
            states_over(ledger, tensor)
    with pytest.raises(ValueError, match="overlap.*states.*Blocks"):
        KVPool.over(
            ledger, MLA, [pools[2].tensor("s")[0], torch.zeros(6, 4, 8, device=device)], page_size=4
        )
    assert ledger.digest() == before


def test_a_pools_claim_lasts_as_long_as_the_pool_or_its_users(ledger):
    tensor, req = torch.zeros(3, 8), ledger.owner("req")
    state = states_over(ledger, tensor).alloc(req)
    with pytest.raises(ValueError, match="overlap"):
        states_over(ledger, tensor, "next")
    cycle = [state.pool]
    cycle.append(cycle)
    req.retire("done")
    del req, state, cycle
    assert states_over(ledger, tensor, "next").available == 2


def test_pools_may_interleave_exactly_when_they_share_no_byte():
    raw = torch.zeros(32, dtype=torch.uint8)
    spans = list(itertools.product((0, 1, 2, 5), (2, 3, 6), (1, 2)))
    outcomes = set()
    for pair in itertools.combinations(spans, 2):
        a, b = (raw.as_strided((3, size), (stride, 1), start) for start, stride, size in pair)
        raw.zero_()
        a.fill_(1)
        first = claims._spans([a])
        outcomes.add(shared := bool(b.any()))
        assert claims._overlap(first + claims._spans([b])) == shared, pair
    assert outcomes == {False, True}
    ledger, (left, right) = Ledger(), raw.view(4, 2, 4).unbind(1)
    pools = states_over(ledger, left, "left"), states_over(ledger, right, "right")
    assert [pool.available for pool in pools] == [3, 3]


@pytest.mark.parametrize("namesake", [False, True])
def test_a_dropped_pools_claim_lasts_while_a_page_is_pinned(ledger, device, namesake):
    block, req = torch.zeros(2, 6, 4, 3, 16, device=device), ledger.owner("req")
    KVPool.over(ledger, SPEC, block, page_size=4).alloc(req, 4)
    pin = ledger.pin([req], "rdma")
    req.retire("aborted")
    del req
    gc.collect()
    others = [KVPool(ledger, SPEC, pages=2, page_size=4, device=device)] if namesake else []
    with pytest.raises(ValueError, match="overlap.*kv.* a pin or an orphan"):
        KVPool.over(ledger, SPEC, block, page_size=4, name="next")
    pin.release()
    assert KVPool.over(ledger, SPEC, block, page_size=4, name="next").available == 5
    assert len(others) == namesake


def test_a_dropped_pools_claim_lasts_until_its_orphan_is_reclaimed(ledger):
    tensor = torch.zeros(3, 8)
    states_over(ledger, tensor).alloc(ledger.owner("lost"))
    gc.collect()
    with pytest.raises(ValueError, match="overlap.*state.* a pin or an orphan"):
        states_over(ledger, tensor, "next")
    with pytest.raises(OrphanError) as caught:
        ledger.check()
    caught.value.reclaim()
    del caught
    assert states_over(ledger, tensor, "next").available == 2
