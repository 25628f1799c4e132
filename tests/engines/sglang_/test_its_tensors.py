"""Pools over tensors that SGLang's own pools allocated, and pages that its own kernel wrote."""

from types import SimpleNamespace

import torch

import kvpool
from tools.engines.sglang.rig import runs

PAGE = 64
EXTRA = {"index_keys": ((128,), torch.float8_e4m3fn), "index_scales": ((1,), torch.float32)}


def check_indexer():
    from sglang.kernels.ops.kvcache.dsa_index_k_cache import SetKAndS

    kv = kvpool.KVPool(
        kvpool.Ledger(strict=False), kvpool.KVSpec.mla(1, 576, extra=EXTRA), pages=3, page_size=PAGE
    )
    at = torch.tensor([64, 65, 127, 130, 255])
    keys, scales = torch.randn(5, 128).to(torch.float8_e4m3fn), torch.rand(5, 1)
    kv.write_extra("index_keys", 0, at, keys)
    kv.write_extra("index_scales", 0, at, scales)
    theirs = torch.zeros(4, PAGE * 132, dtype=torch.uint8)
    pool = SimpleNamespace(index_page_size=PAGE)
    SetKAndS.execute(pool=pool, buf=theirs, loc=at, index_k=keys, index_k_scale=scales)
    assert theirs.any()
    assert torch.equal(theirs, kv.extra_pages(0))


def check_pools():
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import ServerArgs

    publish(ServerArgs(model_path="dummy", device="cpu"), role="test")
    ledger = kvpool.Ledger(strict=True)
    for dtype in torch.bfloat16, torch.float8_e4m3fn:
        theirs = memory_pool.MHATokenToKVPool(
            4 * PAGE, PAGE, dtype, 2, 8, 2, "cpu", False, enable_alt_stream=False
        )
        layers = list(zip(theirs.k_buffer, theirs.v_buffer, strict=True))
        kv = kvpool.KVPool.over(ledger, kvpool.KVSpec(2, 2, 8, dtype=dtype), layers, page_size=PAGE)
        with ledger.owner("req") as req:
            at, (k, v) = kv.alloc(req, 70).locations(), torch.randn(2, 70, 2, 8).to(dtype)
            kv.write(1, at, k, v)
            assert torch.equal(theirs.get_value_buffer(1).float()[at], v.float())

    theirs = memory_pool.MLATokenToKVPool(4 * PAGE, PAGE, torch.bfloat16, 24, 8, 2, "cpu", False)
    kv = kvpool.KVPool.over(ledger, kvpool.KVSpec.mla(2, 32), theirs.kv_buffer, page_size=PAGE)
    with ledger.owner("req") as req:
        at, latent = kv.alloc(req, 70).locations(), torch.randn(70, 32).bfloat16()
        kv.write(1, at, latent)
        assert torch.equal(theirs.get_key_buffer(1)[at, 0], latent)

    from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape

    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=16,
        n_groups=1,
        num_heads=2,
        head_dim=8,
        state_size=4,
        conv_kernel=4,
    )
    parameters = Mamba2CacheParams(shape=shape, layers=[0, 1])
    cache = memory_pool.MambaPool(
        size=3, spec_state_size=0, cache_params=parameters, mamba_layer_ids=[0, 1], device="cpu"
    ).mamba_cache
    tensors = {"conv": cache.conv[0], "ssm": cache.temporal}
    spec = kvpool.StateSpec(2, {name: (t.shape[2:], t.dtype) for name, t in tensors.items()})
    states = kvpool.StatePool.over(ledger, spec, tensors)
    with ledger.owner("req") as req:
        state = states.alloc(req)
        for tensor in tensors.values():
            tensor[:, state.slot] = torch.rand(tensor[:, 0].shape)
        copy = state.fork(req)
        assert all(torch.equal(t[:, copy.slot], t[:, state.slot]) for t in tensors.values())
    ledger.audit()


# In a process of their own, since they set SGLang's globals and have Triton interpret its kernels.
def test_its_indexer_writes_the_same_bytes():
    runs.call(check_indexer)


def test_its_tensors_are_adopted():
    runs.call(check_pools)
