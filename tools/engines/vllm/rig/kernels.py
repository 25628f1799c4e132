"""Plain torch for the compiled operators of attention and sampling, which vLLM's wheel has only
for GPUs. They find their KV through the block tables, and refuse to read the null block."""

import torch
from vllm import _custom_ops as ops
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, MultipleOf


def _slots(tables, rows, positions, size):
    return tables[rows, positions // size].long() * size + positions % size


def _context(tables, rows, positions, size, window=0):
    """For each query, the blocks and offsets that it reads, and which of them count. The rest
    repeat its own token, since a block's unwritten part may hold anything."""
    own, every = positions[:, None], torch.arange(int(positions.max()) + 1)
    counts = (every <= own) & ((every > own - window) | (window <= 0))
    slots = _slots(tables, rows[:, None], torch.where(counts, every, own), size)
    assert (slots >= size).all(), "attention read the null block"
    return slots // size, slots % size, counts


def _attend(query, keys, values, counts, scale):
    """`query` is [queries, heads, dim], and the others [queries, context, KV heads, dim]."""
    scores = torch.einsum("qhgd,qchd->qhgc", query.unflatten(1, (keys.shape[2], -1)), keys) * scale
    weights = scores.masked_fill(~counts[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("qhgc,qchd->qhgd", weights, values).flatten(1, 2)


def map_slots(starts, positions, tables, out, size):
    rows = torch.repeat_interleave(starts.diff().long())
    out[: len(rows)] = _slots(tables, rows, positions[: len(rows)], size)


def store(key, value, key_cache, value_cache, slots, *_, **__):
    real, size = slots >= 0, key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[real] // size, :, slots[real] % size] = new[: len(slots)][real]


def paged_attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **given):
    rows = torch.repeat_interleave(query_start_loc.diff().long())
    positions = torch.arange(len(rows)) + (seq_lens - query_start_loc[1:])[rows]
    blocks, offsets, counts = _context(
        given["block_table"], rows, positions, key_cache.shape[2], given["sliding_window"]
    )
    keys, values = key_cache[blocks, :, offsets], value_cache[blocks, :, offsets]
    output[:] = _attend(query, keys, values, counts, given["scale"])


def latent_attention(out, query, cache, scale, tables, lengths):
    blocks, offsets, counts = _context(
        tables, torch.arange(len(query)), lengths - 1, cache.shape[1]
    )
    latent = cache[blocks, offsets, None]
    out[:] = _attend(query, latent, latent[..., : out.shape[-1]], counts, scale)


def accept_drafts(out, ends, drafts, greedy, bonus, *_):
    for row, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        accepted = int((drafts[start:end] == greedy[start:end]).cumprod(0).sum())
        tokens = torch.cat([greedy[start:end], bonus[row].view(1)])
        out[row, : accepted + 1] = tokens[: accepted + 1]


def eagle_next_tokens(sampled, discarded, backups, out, counts, *_):
    rows = len(sampled)
    counts[:rows] = (sampled >= 0).sum(1) * ~discarded[:rows]
    last = sampled[torch.arange(rows), counts[:rows] - 1]
    out[:rows] = torch.where(counts[:rows] > 0, last, backups[:rows])


def eagle_inputs(draft_ends, counts, starts, to_sample, rejected, rows):
    drafts = draft_ends[:rows].diff(prepend=draft_ends.new_zeros(1))
    rejected[:rows] = (drafts + 1 - counts[:rows]) * (drafts > 0)
    to_sample[:rows] = starts[1 : rows + 1] - 1 - rejected[:rows]


def eagle_step(positions, tables, lengths, out_positions, out_slots, size, max_len, padding):
    rows, fits = len(positions), positions + 1 < max_len
    out_positions[:rows] = (positions + 1) * fits
    slots = _slots(tables, torch.arange(rows), out_positions[:rows], size)
    out_slots[:] = padding
    out_slots[:rows] = torch.where(fits, slots, padding)
    lengths[:rows] = torch.where(fits, lengths[:rows] + 1, 1).clamp(max=max_len)


def install():
    native = torch.ops._C
    native.init_cpu_memory_env = lambda nodes: None
    native.greedy_argmax = lambda logits: logits.argmax(-1)
    native.compute_slot_mapping_kernel_impl = map_slots
    native.rejection_greedy_sample_kernel_impl = accept_drafts
    native.eagle_prepare_next_token_padded_kernel_impl = eagle_next_tokens
    native.eagle_prepare_inputs_padded_kernel_impl = eagle_inputs
    native.eagle_step_slot_mapping_metadata_kernel_impl = eagle_step
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = paged_attention
    ops.mla_decode_kvcache_cpu = latent_attention
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(
        lambda *_, **__: [MultipleOf(16)]
    )
