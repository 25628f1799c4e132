"""Plain torch for the operators of recurrent layers, with drafts as on a GPU. Checkpoints, and
the copies of states from block to block, are left to vLLM's own Triton kernels."""

import itertools
from types import SimpleNamespace

import torch
from torch.nn.functional import silu, softplus
from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv
from vllm.model_executor.layers.mamba.ops import ssd_combined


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
    """Mamba-2, token by token. Gives the state after each."""
    b, c = (each.repeat_interleave(x.shape[1] // each.shape[1], 1)[:, :, None] for each in (b, c))
    states = []
    for kept, added in zip((dt * decay).exp(), (dt * x)[..., None] * b, strict=True):
        states.append(state := state * kept[..., None] + added)
    states = torch.stack(states)
    out[:] = (states * c).sum(-1) + skip * x
    return states


def scan(x, dt, decay, b, c, chunk_size, out, *, initial_states, cu_seqlens, **given):
    dt, decay, skip = (
        softplus(dt + given["dt_bias"])[..., None],
        decay[:, None],
        given["D"][:, None],
    )
    rows, states = {start: row for row, start in enumerate(cu_seqlens.tolist())}, []
    for start, end in itertools.pairwise(given["cu_chunk_seqlens"].tolist()):
        if start in rows:
            state = 0 if initial_states is None else initial_states[rows[start]]
        at = slice(start, end)
        state = _recur(state, x[at], dt[at], decay, b[at], c[at], skip, out[at])[-1].clone()
        states.append(state)
    states = torch.stack(states)
    return states if given["return_intermediate_states"] else states[given["last_chunk_indices"]]


def decode(states, x, dt, decay, b, c, skip, dt_bias, *, state_batch_indices, out, **given):
    dt = softplus(dt + dt_bias)
    for at, blocks, accepted in _rows(
        state_batch_indices, given["cu_seqlens"], given["num_accepted_tokens"]
    ):
        state = states[blocks[accepted]]
        after = _recur(state, x[at], dt[at], decay[..., 0], b[at], c[at], skip, out[at])
        states[blocks[: len(after)]] = after


def install():
    # Its path for a GPU takes drafts and checkpoints, and that for a CPU does not.
    short_conv.current_platform = SimpleNamespace(is_cpu=lambda: False)
    short_conv.causal_conv1d_update = mamba_mixer2.causal_conv1d_update = convolve
    ssd_combined._mamba_chunk_scan_combined_fwd = scan
    mamba_mixer2.selective_state_update = decode
