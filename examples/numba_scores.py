"""A decode step's attention scores, read through a block table by Numba.

python examples/numba_scores.py                          # compiled for the CPU
python examples/numba_scores.py cuda:0                   # a CUDA kernel
NUMBA_ENABLE_CUDASIM=1 python examples/numba_scores.py   # that kernel, simulated
"""

import os
import sys
from typing import Any

import numba
import torch
from numba import cuda

import kvpool
from kvpool.integrations.numba import float_table, stream, view

HEADS, DIM, THREADS = 2, 8, 32


def score(keys: Any, floats: Any, table: Any, queries: Any, out: Any, row: int, token: int) -> None:
    """One token's key times its row's query, for each head. `keys` holds bits."""
    page_size = keys.shape[1]
    page, offset = table[row, token // page_size], token % page_size
    for head in range(keys.shape[2]):
        total = 0.0
        for i in range(keys.shape[3]):
            total += floats[keys[page, offset, head, i]] * queries[row, head, i]
        out[row, token, head] = total


score_on_cpu, score_on_gpu = numba.njit(score), cuda.jit(device=True)(score)


@numba.njit
def cpu_kernel(keys: Any, floats: Any, table: Any, lengths: Any, queries: Any, out: Any) -> None:
    for row in range(len(lengths)):
        for token in range(lengths[row]):
            score_on_cpu(keys, floats, table, queries, out, row, token)


@cuda.jit
def cuda_kernel(keys: Any, floats: Any, table: Any, lengths: Any, queries: Any, out: Any) -> None:
    row = cuda.blockIdx.x
    for token in range(cuda.threadIdx.x, lengths[row], cuda.blockDim.x):
        score_on_gpu(keys, floats, table, queries, out, row, token)


def main(device: str = "cpu", dtype: torch.dtype = torch.bfloat16) -> None:
    ledger = kvpool.Ledger()
    spec = kvpool.KVSpec(layers=1, heads=HEADS, head_dim=DIM, dtype=dtype)
    kv = kvpool.KVPool(ledger, spec, pages=16, page_size=4, device=device)
    tables = kvpool.PageTables(kv, max_seqs=2, max_len=32, max_new_tokens=64)
    keys, floats = view(kv.keys(0)), float_table(dtype, device)  # once: a pool never moves

    with ledger.owner("example") as req:
        seqs, lengths = [kv.alloc(req, 3), kv.alloc(req, 6)], [13, 16]
        ledger.extend(seqs, 10)  # so that their pages interleave
        step = tables.fill(seqs, lengths)
        k = torch.randn(sum(lengths), HEADS, DIM, device=device).to(dtype)
        kv.write(0, step.locations, k, k)

        queries = torch.randn(len(seqs), HEADS, DIM, device=device)
        out = torch.zeros(len(seqs), step.max_length, HEADS, device=device)
        arrays = keys, floats, *map(view, (step.block_table, step.lengths, queries, out))
        if kv.device.type == "cuda" or os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
            target = "CUDA"
            cuda_kernel[len(seqs), THREADS, stream(device)](*arrays)
        else:
            target = "CPU"
            cpu_kernel(*arrays)

        for row, written in enumerate(k.float().split(lengths)):
            torch.testing.assert_close(out[row, : len(written)], (written * queries[row]).sum(2))
    print(f"the {target} kernel's scores of {sum(lengths)} {dtype} keys match torch")


if __name__ == "__main__":
    main(*sys.argv[1:2])
