"""Plain torch for the operators of recurrent layers, with checkpoints and drafts as on a GPU."""

import itertools

import torch
from torch.nn.functional import silu, softplus
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.v1.worker.mamba_utils import MambaSpecDecodeGPUContext


def _rows(blocks, starts, accepted):
    """Each request's tokens, its blocks, and how many drafts its last pass had accepted."""
    blocks = blocks.view(len(blocks), -1).tolist()
    starts = range(len(blocks) + 1) if starts is None else starts.tolist()
    for row, (start, end) in enumerate(itertools.pairwise(starts)):
        assert blocks[row][0], "a state is in the null block"
        yield slice(start, end), blocks[row], 0 if accepted is None else int(accepted[row]) - 1


def convolve(x, states, weight, bias, activation, conv_state_indices, *_, **given):
    out, width = torch.empty_like(x), weight.shape[1]
    for tokens, blocks, skip in _rows(
        conv_state_indices, given.get("query_start_loc"), given.get("num_accepted_tokens")
    ):
        inputs = torch.cat([states[blocks[0], :, skip : skip + width - 1], x[tokens].T], 1)
        states[blocks[0], :, : inputs.shape[1] - 1] = inputs[:, 1:]
        out[tokens] = (inputs.unfold(1, width, 1) * weight[:, None]).sum(-1).T
    out += 0 if bias is None else bias
    return silu(out) if activation else out


def _recur(state, x, dt, decay, b, c, skip, out):
    """Mamba-2 with one group, token by token. Gives the state after each."""
    states = []
    for kept, added in zip((dt * decay).exp(), (dt * x)[..., None] * b[:, None], strict=True):
        states.append(state := state * kept[..., None] + added)
    states = torch.stack(states)
    out[:] = (states * c[:, None]).sum(-1) + skip * x
    return states


def scan(x, dt, decay, b, c, chunk_size, out, *, initial_states, cu_seqlens, **given):
    dt, decay, skip = (
        softplus(dt + given["dt_bias"])[..., None],
        decay[:, None],
        given["D"][:, None],
    )
    states = []
    for row, ends in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        at, state = slice(*ends), 0 if initial_states is None else initial_states[row]
        states.append(_recur(state, x[at], dt[at], decay, b[at], c[at], skip, out[at]))
    ends = given["cu_chunk_seqlens"] if given["return_intermediate_states"] else cu_seqlens
    return torch.cat(states)[ends[1:] - 1]


def decode(states, x, dt, decay, b, c, skip, dt_bias, *, state_batch_indices, out, **given):
    dt = softplus(dt + dt_bias)
    for at, blocks, accepted in _rows(
        state_batch_indices, given["cu_seqlens"], given["num_accepted_tokens"]
    ):
        state = states[blocks[accepted]]
        after = _recur(state, x[at], dt[at], decay[..., 0], b[at], c[at], skip, out[at])
        states[blocks[: len(after)]] = after


def store_checkpoints(checkpoints, chunks, x, conv, chunk_states, ssm, starts, *, state_len):
    for row, offset in enumerate(checkpoints.checkpoint_offsets.tolist()):
        if offset and (block := checkpoints.state_indices[row]):
            end = starts[row] + offset
            conv[block, :, :state_len] = x[:, end - state_len : end]
            ssm[block] = chunk_states[chunks[row]]


class AfterDrafts:
    """The methods of vLLM's context that move an accepted draft's state to another column."""

    def initialize_from_forward_context(self, config, layers, _, tables):
        self.layers = [
            (table, layers[name].kv_cache)
            for group, table in zip(self.mamba_group_ids, tables, strict=True)
            for name in config.kv_cache_groups[group].layer_names
        ]

    def move(self, row, source, target, accepted):
        for table, (conv, *others) in self.layers:
            inputs = conv[table[row, source], accepted:].clone()
            conv[table[row, target], : len(inputs)] = inputs
            for ssm in others:
                ssm[table[row, target]] = ssm[table[row, source + accepted]]

    def run_fused_precopy(self, num_reqs, state_idx_gpu, src_col_gpu, token_bias_gpu, **_):
        for row in range(num_reqs):
            if src_col_gpu[row] >= 0:
                self.move(row, src_col_gpu[row], state_idx_gpu[row], token_bias_gpu[row])

    def run_fused_postprocess(
        self, num_reqs, num_accepted_tokens_gpu, mamba_state_idx_gpu, **given
    ):
        ends = given["num_computed_tokens_gpu"] + given["num_scheduled_tokens_gpu"]
        for row, certain in enumerate((ends - given["num_draft_tokens_gpu"])[:num_reqs].tolist()):
            sampled, source = int(num_accepted_tokens_gpu[row]), mamba_state_idx_gpu[row]
            pages = (certain + sampled - 1) // self.block_size
            if pages * self.block_size >= certain:
                self.move(row, source, pages - 1, pages * self.block_size - certain)
                sampled = 1 if source == pages - 1 else sampled
            self.num_accepted_tokens_out[row] = sampled


def install():
    causal_conv1d.causal_conv1d_update_cpu_vec = mamba_mixer2.causal_conv1d_update = convolve
    ssd_combined._mamba_chunk_scan_combined_fwd = scan
    mamba_mixer2.selective_state_update = decode
    mamba_mixer2.store_prefill_checkpoint = store_checkpoints
    for name, method in vars(AfterDrafts).items():
        if not name.startswith("_"):
            setattr(MambaSpecDecodeGPUContext, name, method)
