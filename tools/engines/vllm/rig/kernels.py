"""Plain torch for the compiled operators of attention, which vLLM's wheel has only for GPUs. They
find their KV through the block tables, and refuse to read the null block."""

import itertools

import torch
from vllm import _cpu_ops as ops
from vllm.model_executor.layers.attention.mla_attention import QueryLenSupport
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch


def _attend(query, keys, values, scale, visible=None, softcap=0, sinks=None):
    """`query` is [queries, heads, dim], and the others [context, KV heads, dim]."""
    scores = torch.einsum("qhgd,chd->hgqc", query.unflatten(1, (keys.shape[1], -1)), keys) * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights *= (scores.logsumexp(-1, True) - sinks.view(len(scores), -1, 1, 1)).sigmoid()
    return torch.einsum("hgqc,chd->qhgd", weights, values).flatten(1, 2)


def _blocks(table, positions, size):
    blocks = table[positions // size]
    assert blocks.all(), "attention read the null block"
    return blocks


def map_slots(starts, positions, tables, out, size):
    rows = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(rows)]
    out[: len(rows)] = tables[rows, positions // size].long() * size + positions % size


def store(key, value, key_cache, value_cache, slots, *_, **__):
    real, size = slots >= 0, key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[real] // size, :, slots[real] % size] = new[: len(slots)][real]


def paged_attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **given):
    if given["alibi_slopes"] is not None or given["dynamic_causal"] is not None:
        raise NotImplementedError("the rig's attention has no ALiBi, and one mask for a batch")
    size, window, causal = key_cache.shape[2], given["sliding_window"], given["causal"]
    spans = itertools.pairwise(query_start_loc.tolist())
    for table, length, (start, end) in zip(
        given["block_table"], seq_lens.tolist(), spans, strict=False
    ):
        if start == end:
            continue
        first, reach = length - (end - start), window if window > 0 else length
        context = torch.arange(max(first - reach + 1, 0), length)
        behind = torch.arange(first, length)[:, None] - context
        visible = (behind < reach) & (behind >= 0 if causal else behind > -reach)
        # An encoder's KV is in a scratch tensor, which has no null block.
        blocks = _blocks(table, context, size) if causal else table[context // size]
        keys, values = (cache[blocks, :, context % size] for cache in (key_cache, value_cache))
        output[start:end] = _attend(
            query[start:end],
            keys,
            values,
            given["scale"],
            visible,
            given["softcap"],
            given["s_aux"],
        )


def latent_attention(impl, query, cache, batch, layer):
    """Decoding, drafts included, as in FlashAttention. A CPU would take drafts for a prefill, whose
    length is known too late under async scheduling."""
    query, size, rows = torch.cat(query, -1), cache.shape[1], []
    for table, length, count in zip(
        batch.decode.block_table,
        batch.decode.seq_lens.tolist(),
        batch.query_start_loc.diff().tolist(),
        strict=False,
    ):
        context, own, query = torch.arange(length), query[:count], query[count:]
        latent = cache[_blocks(table, context, size), context % size, None]
        values, visible = latent[..., : impl.kv_lora_rank], context <= context[-count:, None]
        rows.append(_attend(own, latent, values, impl.scale, visible))
    return torch.cat(rows), None


def gather_latents(*, src_cache, dst, block_table, starts, cu_seq_lens):
    size, spans = src_cache.shape[1], itertools.pairwise(cu_seq_lens.tolist())
    for table, first, (start, end) in zip(block_table, starts, spans, strict=False):
        context = first + torch.arange(end - start)
        dst[start:end] = src_cache[_blocks(table, context, size), context % size]


def block_sizes(kv_cache_spec=None):
    return [MultipleOf(16)]  # as FlashAttention


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    for name in "gelu_quick", "gelu_new", "gelu_fast":  # looked up, but the torch ones are used
        setattr(torch.ops._C, name, None)
    torch.ops._C.cpu_topk_topp_exact = lambda x, k, p: x.copy_(apply_top_k_top_p_pytorch(x, k, p))
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = paged_attention
    ops.gather_mla_context_cache_cpu = gather_latents
    CPUMLAImpl.forward_mqa = latent_attention
    CPUMLABackend.get_builder_cls().query_len_support = QueryLenSupport.VARLEN
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(block_sizes)
