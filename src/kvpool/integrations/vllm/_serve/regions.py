"""Where a block's bytes lie in a worker's cache, whichever group has it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def regions(config: Any, caches: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Views of `[blocks, bytes]` that cover every layer once. The groups' layers overlay each
    other, and where they touch they become one view. All may lie in one storage, or, in the
    extensible cache that a GPU has by default, each in one of its own."""
    spans = defaultdict[tuple[int, int], list[tuple[int, int]]](list)  # by storage and stride
    raw: dict[int, torch.Tensor] = {}
    for placed in config.kv_cache_tensors:
        for name in placed.layers:
            cache, storage = caches[name], caches[name].untyped_storage()
            raw[storage.data_ptr()] = cache.new_empty(0, dtype=torch.uint8).set_(storage)
            spans[storage.data_ptr(), placed.block_stride] += _of_first_block(
                cache, placed.block_stride
            )
    return [
        raw[address].as_strided((config.num_blocks, stop - start), (stride, 1), start)
        for (address, stride), each in spans.items()
        for start, stop in _merged(each)
    ]


def _of_first_block(cache: torch.Tensor, block_stride: int) -> Iterator[tuple[int, int]]:
    """A kernel may see a block as several, and some layouts put the heads outside the blocks."""
    strides = [stride * cache.itemsize for stride in cache.stride()]
    dims = list(zip([block_stride // strides[0], *cache.shape[1:]], strides, strict=True))
    width = cache.itemsize + sum((n - 1) * step for n, step in dims if step < block_stride)
    outside = [range(0, n * step, step) for n, step in dims if step >= block_stride]
    for offsets in itertools.product(*outside):
        start = int(cache.storage_offset()) * cache.itemsize + sum(offsets)
        yield start, start + width


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged
