import pytest
import torch
from memory.contents import holds, noise, raw, rows, same, write_all

from kvpool import KVPool, KVSpec, UseAfterReleaseError

SPEC = KVSpec(2, 3, 8)
DTYPES = (
    "bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 int8 uint8 int32 bool complex64"
)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("dtype", DTYPES.split())
def test_a_write_changes_its_locations_and_nothing_else(ledger, req, device, layout, dtype):
    spec = KVSpec(2, 3, 16, v_head_dim=5, dtype=getattr(torch, dtype))
    kv = KVPool(ledger, spec, pages=6, page_size=4, device=device, layout=layout)
    seq = kv.alloc(req, 1)
    kv.alloc(req, 1)
    seq.extend(9)
    tensors = [kv.keys(1), kv.values(1), kv.keys(0), kv.values(0)]
    expected = [raw(tensor) for tensor in tensors]
    k, v = rows(kv, 10)
    at = seq.locations().cpu()
    for pool, given in zip(expected, (k, v), strict=False):
        (pool if layout == "NHD" else pool.transpose(1, 2))[at // 4, at % 4] = raw(given)

    kv.write(1, seq.locations(), k, v)

    assert kv.values(0).shape == ((7, 4, 3, 5) if layout == "NHD" else (7, 3, 4, 5))
    assert all(map(torch.equal, map(raw, tensors), expected))
    assert all(map(same, kv.read(1, seq), (k, v)))


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_mla_keeps_one_latent_a_token(ledger, req, device, page_size):
    kv = KVPool(ledger, KVSpec.mla(2, 36), pages=20, page_size=page_size, device=device)
    seq = kv.alloc(req, 17)
    written = write_all(seq)
    assert kv.latent(1).shape == (21, page_size, 36)
    assert same(kv.latent(1).flatten(0, 1)[seq.locations()], written[1][0])
    assert holds(seq, written)
    assert kv.read(0, seq)[1] is None
    with pytest.raises(ValueError, match="has latent"):
        kv.keys(0)
    with pytest.raises(TypeError, match="latent alone"):
        kv.write(0, seq.locations(), written[0][0], written[0][0])


VIEWS = {
    "fused qkv": lambda big: big.view(10, -1)[:5, 24:48].view(5, 3, 8),
    "heads first": lambda big: big[:3, :5, :8].transpose(0, 1),
    "every other token": lambda big: big[::2, :3, :8],
    "strided last dimension": lambda big: big[:5, :3, ::2],
    "odd address": lambda big: big[:5, :3, 1:9],
    "broadcast": lambda big: big[:1, :1, :8].expand(5, 3, 8),
    "needs a gradient": lambda big: big[:5, :3, :8].clone().requires_grad_(),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_keys_and_values_need_not_be_contiguous(ledger, req, device, layout, view):
    kv = KVPool(ledger, SPEC, pages=4, page_size=4, device=device, layout=layout)
    seq = kv.alloc(req, 5)
    k, v = (VIEWS[view](torch.randn(10, 6, 16).to(device, SPEC.dtype)) for _ in "kv")
    kv.write(0, seq.locations().int().repeat_interleave(2)[::2], k, v)
    assert all(map(torch.equal, kv.read(0, seq), (k, v)))


def test_a_write_of_many_megabytes_reads_back(ledger, req, device):
    kv = KVPool(ledger, KVSpec(1, 8, 129), pages=140, page_size=16, device=device)
    seq = kv.alloc(req, 2201)
    assert holds(seq, write_all(seq))


def test_an_empty_sequence_writes_and_reads_nothing(ledger, req, device):
    kv = KVPool(ledger, SPEC, pages=1, page_size=4, device=device)
    seq = kv.alloc(req, 0)
    empty = torch.empty(0, 3, 8, dtype=SPEC.dtype, device=device)
    kv.write(0, seq.locations(), empty, empty)
    assert kv.read(0, seq)[0].shape == (0, 3, 8)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("layer", lambda _: 2, ValueError, "layer must be at most 1, got 2"),
        ("layer", lambda _: -1, ValueError, "layer must be at least 0"),
        ("layer", lambda _: True, TypeError, "layer must be an int"),
        ("locations", torch.Tensor.tolist, TypeError, "must be a tensor, got list"),
        ("locations", torch.Tensor.float, ValueError, "int64 or int32"),
        ("locations", lambda t: t[None], ValueError, "one dimension"),
        ("locations", lambda t: t.to("meta"), ValueError, "pool's device"),
        ("k", torch.Tensor.float, ValueError, "k must have the pool's dtype"),
        ("v", lambda t: t[:4], ValueError, r"v must have the shape \[5, 3, 8\], got \[4, 3, 8\]"),
        ("v", lambda t: t.to("meta"), ValueError, "pool's device"),
        ("v", lambda _: None, TypeError, "both k and v"),
    ],
)
def test_a_bad_write_is_named_and_writes_nothing(ledger, req, device, name, spoil, error, message):
    kv = KVPool(ledger, SPEC, pages=4, page_size=4, device=device)
    seq = kv.alloc(req, 5)
    written = write_all(seq)
    k, v = rows(kv, 5)
    arguments = {"layer": 0, "locations": seq.locations(), "k": k, "v": v}
    with pytest.raises(error, match=message):
        kv.write(**arguments | {name: spoil(arguments[name])})
    assert holds(seq, written)


@pytest.mark.parametrize("bad", [-1, 20])
def test_the_cpu_refuses_a_location_outside_the_pool_at_once(ledger, req, bad):
    kv = KVPool(ledger, SPEC, pages=4, page_size=4)
    seq = kv.alloc(req, 2)
    written = write_all(seq)
    with pytest.raises(ValueError, match=f"from 0 to 19, got {bad}"):
        kv.write(0, torch.tensor([seq.locations()[0], bad]), *rows(kv, 2))
    assert holds(seq, written)


def test_only_a_live_sequence_of_this_pool_can_be_read(ledger, req, device):
    kv, second = (KVPool(ledger, SPEC, pages=2, page_size=4, device=device, name=n) for n in "ab")
    seq = kv.alloc(req, 2)
    with pytest.raises(ValueError, match="must be a lease of"):
        second.read(0, seq)
    seq.release()
    with pytest.raises(UseAfterReleaseError):
        kv.read(0, seq)


def test_a_pool_made_in_inference_mode_works_outside_it(ledger, req, device):
    with torch.inference_mode():
        kv = KVPool(ledger, SPEC, pages=2, page_size=4, device=device)
    seq = kv.alloc(req, 4)
    page = noise((4, 3, 8), SPEC.dtype, device)
    kv.keys(0)[seq.pages[0]] = page
    assert same(kv.read(0, seq)[0], page)


def test_a_meta_pool_keeps_books_for_terabytes_without_memory(ledger, req):
    kv = KVPool(ledger, KVSpec(80, 8, 128), pages=1 << 20, page_size=16, device="meta")
    seq = kv.alloc(req, 33)
    k, v = kv.read(79, seq)
    kv.write(79, seq.locations(), k, v)
    assert (k.shape, k.is_meta, kv.keys(0).is_meta) == ((33, 8, 128), True, True)
    assert kv.usage().held == 3
