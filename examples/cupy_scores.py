"""A decode step's attention scores, read through a block table by a CuPy raw kernel.

python examples/cupy_scores.py cuda:0
"""

import sys

import numpy as np
import torch

import kvpool

HEADS, DIM, PAGE_SIZE, THREADS = 2, 8, 4, 32
ELEMENTS = {
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float8_e5m2: "__nv_fp8_e5m2",
}
KERNEL = """
// A block for each row and head. `keys` is [pages + 1, kPageSize, kHeads, kDim].
extern "C" __global__ void scores(const Element* keys, const int* table, const int* lengths,
                                  const float* queries, float* out, int width, int max_length) {
  int row = blockIdx.x, head = blockIdx.y;
  const float* query = queries + (row * kHeads + head) * kDim;
  for (int token = threadIdx.x; token < lengths[row]; token += blockDim.x) {
    long long page = table[row * width + token / kPageSize];  // a pool may pass 2^31 elements
    const Element* key = keys + ((page * kPageSize + token % kPageSize) * kHeads + head) * kDim;
    float total = 0;
    for (int i = 0; i < kDim; ++i) total += float(key[i]) * query[i];
    out[(row * max_length + token) * kHeads + head] = total;
  }
}
"""


def source(dtype: torch.dtype) -> str:
    return f"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
using Element = {ELEMENTS[dtype]};
constexpr int kHeads = {HEADS}, kDim = {DIM}, kPageSize = {PAGE_SIZE};
{KERNEL}"""


def main(device: str = "cuda:0", dtype: torch.dtype = torch.bfloat16) -> None:
    # Here, so that `source` can be compiled where there is no CuPy.
    import cupy

    from kvpool.integrations.cupy import stream, view

    ledger = kvpool.Ledger()
    spec = kvpool.KVSpec(layers=1, heads=HEADS, head_dim=DIM, dtype=dtype)
    kv = kvpool.KVPool(ledger, spec, pages=16, page_size=PAGE_SIZE, device=device)
    tables = kvpool.PageTables(kv, max_seqs=2, max_len=32, max_new_tokens=64)
    kernel = cupy.RawKernel(source(dtype), "scores")
    keys = view(kv.keys(0))  # once: a pool never moves

    with ledger.owner("example") as req:
        seqs, lengths = [kv.alloc(req, 3), kv.alloc(req, 6)], [13, 16]
        ledger.extend(seqs, 10)  # so that their pages interleave
        step = tables.fill(seqs, lengths)
        k = torch.randn(sum(lengths), HEADS, DIM, device=device).to(dtype)
        kv.write(0, step.locations, k, k)

        queries = torch.randn(len(seqs), HEADS, DIM, device=device)
        out = torch.zeros(len(seqs), step.max_length, HEADS, device=device)
        arrays = keys, *map(view, (step.block_table, step.lengths, queries, out))
        sizes = np.int32(step.block_table.stride(0)), np.int32(step.max_length)
        with stream(device):
            kernel((len(seqs), HEADS), (THREADS,), (*arrays, *sizes))

        for row, written in enumerate(k.float().split(lengths)):
            torch.testing.assert_close(out[row, : len(written)], (written * queries[row]).sum(2))
    print(f"the kernel's scores of {sum(lengths)} {dtype} keys match torch")


if __name__ == "__main__":
    main(*sys.argv[1:2])
