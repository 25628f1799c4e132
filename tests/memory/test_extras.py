"""Extra planes travel with their page, and engines' packed tensors are pools like any other."""

import pytest
import torch

import kvpool

EXTRA = {"index_keys": ((6,), torch.float8_e4m3fn), "index_scales": ((1,), torch.float32, [0, 2])}
SPEC = kvpool.KVSpec(3, 2, 4, v_head_dim=2, dtype=torch.float32, extra=EXTRA)
PLANES = [("index_keys", layer) for layer in range(3)] + [("index_scales", 0), ("index_scales", 2)]


def make(kind, ledger, device):
    if kind == "own":
        return kvpool.KVPool(ledger, SPEC, pages=6, page_size=4, device=device)
    pages = [torch.zeros(7, 4, n, dtype=torch.uint8, device=device) for n in (10, 6, 10)]
    tensors = torch.zeros(3, 7, 2, 4, 6, device=device)
    if kind == "packed, tokens first":
        tensors = torch.zeros(7, 3, 4, 2, 6, device=device).permute(1, 0, 3, 2, 4)
    return kvpool.KVPool.over(ledger, SPEC, tensors, page_size=4, extra=pages)


def write(kv, seq):
    at = seq.locations(seq.committed)
    for layer in range(3):
        kv.write(layer, at, *torch.randn(len(at), 2, 6, device=kv.device).split([4, 2], -1))
    for name, layer in PLANES:
        shape, dtype, *_ = EXTRA[name]
        kv.write_extra(name, layer, at, torch.randn(len(at), *shape, device=kv.device).to(dtype))


def read(seq):
    kv, at = seq.pool, seq.locations()
    extras = [kv.extra(*plane).view(torch.uint8)[at // 4, at % 4] for plane in PLANES]
    parts = [
        part.flatten(1).view(torch.uint8) for layer in range(3) for part in kv.read(layer, seq)
    ]
    return torch.cat(parts + extras, 1)


kinds = pytest.mark.parametrize("kind", ["own", "packed", "packed, tokens first"])


@kinds
@pytest.mark.parametrize("strict", [False, True])
def test_every_path_carries_every_plane(device, kind, strict):
    ledger = kvpool.Ledger(strict=strict, strict_writes=strict)
    kv, host = make(kind, ledger, device), kvpool.BackupStore(ledger, capacity_bytes=1 << 13)
    cache = kvpool.PrefixCache(kv, host=host)
    with ledger.owner("req") as req:
        seq = kv.alloc(req, 10)
        write(kv, seq)
        before, at = read(seq), seq.locations()
        kv.move(at[[8, 9]], at[[9, 8]])
        expected = read(seq)
        assert expected.shape[1] == SPEC.bytes_per_token
        assert torch.equal(expected[[9, 8]], before[8:])
        seq.commit()
        cache.insert(seq, range(10))
        assert torch.equal(read(seq.fork(req)), expected)
        assert all(torch.equal(read(back), expected) for back in host.save(req).restore())
    with ledger.owner("req") as req:
        other = kv.alloc(req, 24)
        write(kv, other)
        other.release()
        assert torch.equal(read(cache.match(req, range(10))[0]), expected[:8])
    ledger.audit()


@kinds
@pytest.mark.parametrize(("token", "fault"), [(1, "committed tokens"), (3, "past the end")])
def test_strict_mode_watches_a_partial_page_of_each_plane(device, kind, token, fault):
    ledger = kvpool.Ledger(strict=True)
    kv = make(kind, ledger, device)
    with ledger.owner("req") as req:
        seq = kv.alloc(req, 2)
        write(kv, seq)
        seq.commit()
        values = kv.values(1) if kv.layout == "NHD" else kv.values(1).transpose(1, 2)
        for tensor in kv.extra("index_scales", 2), values:
            tensor[seq.pages[0], token] += 1
            with pytest.raises(kvpool.CorruptionError, match=fault):
                ledger.audit()


def test_a_page_has_all_tokens_of_one_name_and_then_the_next(device):
    kv = make("own", kvpool.Ledger(strict=False), device)
    at = torch.tensor([6], device=device)
    kv.write_extra(
        "index_keys",
        0,
        at,
        torch.full((1, 6), 7, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn),
    )
    kv.write_extra("index_scales", 0, at, torch.tensor([[1.0]], device=device))
    page = kv.extra_pages(0)[1].tolist()
    assert page == [0] * 12 + [7] * 6 + [0] * 6 + [0] * 8 + [0, 0, 128, 63] + [0] * 4
    assert [(b.name, b.layer, b.unit_bytes) for b in kv.buffers()[6:8]] == [
        ("index_keys", 0, 24),
        ("index_scales", 0, 16),
    ]


def test_extras_can_be_adopted_by_name():
    ledger = kvpool.Ledger(strict=False)
    own = make("own", kvpool.Ledger(strict=False), "cpu")
    layers = [(own.keys(i), own.values(i)) for i in range(3)]
    extra = {name: [own.extra(*p) for p in PLANES if p[0] == name] for name in EXTRA}
    joined = kvpool.KVPool.over(kvpool.Ledger(strict=False), SPEC, layers, page_size=4, extra=extra)
    assert joined.extra_pages(2).data_ptr() == own.extra_pages(2).data_ptr()
    assert joined.extra_pages(2).shape == (7, 40)
    apart = kvpool.KVPool.over(
        ledger, SPEC, layers, page_size=4, extra=extra | {"index_scales": torch.zeros(2, 28, 1)}
    )
    with pytest.raises(ValueError, match="end to end"):
        apart.extra_pages(0)
    with pytest.raises(ValueError, match="must have the spec's"):
        kvpool.KVPool.over(ledger, SPEC, layers, page_size=4)
    with pytest.raises(ValueError, match="overlap in memory"):
        kvpool.KVPool.over(
            ledger,
            SPEC,
            layers,
            page_size=4,
            extra=extra | {"index_keys": extra["index_keys"][:1] * 3},
        )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda kv: kv.extra("index_scales", 1), r"layer 1 has the extras \['index_keys'\]"),
        (
            lambda kv: kv.write_extra("index_scales", 0, torch.tensor([4]), torch.ones(1, 2)),
            r"must be \[1, 1\]",
        ),
        (
            lambda _: kvpool.KVSpec(2, 1, 1, extra={"s": ((1,), torch.float32, [2])}),
            "each layer of 's'",
        ),
        (
            lambda _: kvpool.KVSpec(2, 1, 1, extra={"s": ((1,), torch.float32, [])}),
            "one layer or more",
        ),
        (lambda _: kvpool.KVPool(kvpool.Ledger(), SPEC, pages=1, page_size=1), "not be aligned"),
    ],
)
def test_a_wrong_extra_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(make("own", kvpool.Ledger(), "cpu"))


def test_states_are_adopted_at_any_stride(device):
    spec = kvpool.StateSpec(2, {"conv": ((3, 2), torch.float16), "ssm": ((4,), torch.float32)})
    pages = [torch.zeros(4, 32, dtype=torch.uint8, device=device) for _ in range(2)]
    conv = [page[:, :12].view(torch.float16).view(4, 3, 2) for page in pages]
    ssm = [page[:, 12:28].view(torch.float32) for page in pages]
    ledger = kvpool.Ledger()
    pool = kvpool.StatePool.over(ledger, spec, {"conv": conv, "ssm": ssm})
    with ledger.owner("req") as req:
        state = pool.alloc(req)
        for value, tensor in enumerate(conv + ssm, 1):
            tensor[state.slot] = value
        state.fork(req)
        for back in kvpool.BackupStore(ledger, capacity_bytes=999).save(req).restore():
            assert [t[back.slot].unique().tolist() for t in conv + ssm] == [[1], [2], [3], [4]]
    ledger.audit()
    assert not any(page[:, 28:].any() for page in pages)
    with pytest.raises(ValueError, match="not one tensor"):
        pool.tensor("ssm")
    with pytest.raises(ValueError, match="overlap in memory"):
        kvpool.StatePool.over(ledger, spec, {"conv": conv, "ssm": ssm[:1] * 2})
