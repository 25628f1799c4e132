"""Pools over tensors that vLLM's own code laid out."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1 import kv_cache_interface as vllm_kv
from vllm.v1.kv_cache_layout import KVCacheLayout

import kvpool

BLOCKS, LAYERS, PAGE = 6, 2, 16
LAYOUTS = [KVCacheLayout.LBNHC, KVCacheLayout.LBHNC]


def views(spec, layout=LAYOUTS[0]):
    layer_stride, block_stride, *_ = vllm_kv.compute_layout_strides(spec, BLOCKS, LAYERS, layout)
    placed = vllm_kv.KVCacheTensor(
        size=BLOCKS * LAYERS * spec.page_size_bytes,
        layers=list("ab"),
        layer_stride=layer_stride,
        block_stride=block_stride,
        offset=0,
    )
    raw = torch.zeros(placed.size, dtype=torch.int8)
    return vllm_kv.create_kv_cache_views(raw, spec, BLOCKS, layout, placed)


def through_the_host(ledger, lease, theirs, number):
    """Their tensors have the same bytes in the restored unit as they had in the saved one."""
    before = [each[number(lease)].clone().view(torch.uint8) for each in theirs]
    [back] = kvpool.BackupStore(ledger, capacity_bytes=1 << 20).save(lease.owner).restore()
    ledger.audit()
    after = [each[number(back)].clone().view(torch.uint8) for each in theirs]
    return all(each.any() for each in before) and all(map(torch.equal, before, after))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("stored", "meant"), [(torch.bfloat16,) * 2, (torch.uint8, torch.float8_e4m3fn)]
)
def test_packed_keys_and_values_land_where_its_kernels_read_them(layout, stored, meant):
    spec = vllm_kv.AttentionSpec(block_size=PAGE, num_kv_heads=2, head_size=8, dtype=stored)
    theirs, ledger = views(spec, layout), kvpool.Ledger(strict=True)
    kv = kvpool.KVPool.over(
        ledger, kvpool.KVSpec(LAYERS, 2, 8, dtype=meant), theirs, page_size=PAGE
    )
    with ledger.owner("req") as req:
        seq, rows = kv.alloc(req, 5), torch.randn(5, 2, 16).to(meant)
        for layer in range(LAYERS):
            kv.write(layer, seq.locations(), *rows.split(8, -1))
            assert torch.equal(
                theirs[layer][seq.pages[0], :, :5].transpose(0, 1), rows.view(stored)
            )
        seq.commit()
        assert through_the_host(ledger, seq, theirs, lambda seq: seq.pages[0])


def test_a_latent_and_its_indexers_pages_are_one_pool():
    latents = views(
        vllm_kv.MLAAttentionSpec(
            block_size=PAGE, num_kv_heads=1, head_size=576, dtype=torch.bfloat16
        )
    )
    indexer = views(
        vllm_kv.MLAAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=132, dtype=torch.uint8)
    )
    extra = {"index_keys": ((128,), torch.float8_e4m3fn), "index_scales": ((1,), torch.float32)}
    ledger, spec = kvpool.Ledger(strict=True), kvpool.KVSpec.mla(LAYERS, 576, extra=extra)
    kv = kvpool.KVPool.over(ledger, spec, latents, page_size=PAGE, extra=indexer)
    with ledger.owner("req") as req:
        seq = kv.alloc(req, 5)
        keys, scales = torch.randn(5, 128).to(torch.float8_e4m3fn), torch.rand(5, 1)
        for layer in range(LAYERS):
            kv.write(layer, seq.locations(), torch.ones(5, 576, dtype=torch.bfloat16))
            kv.write_extra("index_keys", layer, seq.locations(), keys)
            kv.write_extra("index_scales", layer, seq.locations(), scales)
        # Its writer is a CUDA kernel, so this is the split that its Triton twin makes of a page.
        page = indexer[1][seq.pages[0]].flatten()
        assert torch.equal(page[: 5 * 128], keys.view(torch.uint8).flatten())
        assert torch.equal(page[PAGE * 128 :].view(torch.float32)[:5], scales.flatten())
        seq.commit()
        assert through_the_host(ledger, seq, [*latents, *indexer], lambda seq: seq.pages[0])


def test_mamba_states_are_adopted_from_their_padded_pages():
    shapes, dtypes = ((3, 8), (2, 4, 4)), (torch.bfloat16, torch.float32)
    spec = vllm_kv.MambaSpec(block_size=PAGE, shapes=shapes, dtypes=dtypes, page_size_padded=256)
    layers = [
        SimpleNamespace(get_state_shape=lambda: shapes, get_state_dtype=lambda: dtypes)
        for _ in range(LAYERS)
    ]
    for layer, view in zip(layers, views(spec), strict=True):
        MambaBase.bind_kv_cache(layer, view)
    conv, ssm = zip(*(layer.kv_cache for layer in layers), strict=True)
    ours = kvpool.StateSpec(
        LAYERS, dict(zip(("conv", "ssm"), zip(shapes, dtypes, strict=True), strict=True))
    )
    ledger = kvpool.Ledger(strict=True)
    states = kvpool.StatePool.over(ledger, ours, {"conv": conv, "ssm": ssm})
    with ledger.owner("req") as req:
        state = states.alloc(req)
        for tensor in conv + ssm:
            tensor[state.slot].normal_()
        assert torch.equal(states.tensor("ssm")[1, state.slot], ssm[1][state.slot])
        assert through_the_host(ledger, state, conv + ssm, lambda state: state.slot)
