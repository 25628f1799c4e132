"""Where a block's bytes lie in a worker's cache, whichever group has it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def regions(config: Any, caches: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Views of `[blocks, bytes]` that cover every layer once. The groups' layers overlay each
    other in one allocation, and where they touch they become one view."""
    spans = defaultdict[int, list[tuple[int, int]]](list)  # by their stride
    for placed in config.kv_cache_tensors:
        for name in placed.layers:
            spans[placed.block_stride] += _of_first_block(caches[name], placed.block_stride)
    layers = [caches[placed.layers[0]] for placed in config.kv_cache_tensors]
    if len({id(layer.untyped_storage()) for layer in layers}) > 1:
        raise RuntimeError("kvpool needs a worker's KV cache to be one allocation")
    raw = torch.empty(0, dtype=torch.uint8, device=layers[0].device)
    raw.set_(layers[0].untyped_storage())
    return [
        raw.as_strided((config.num_blocks, stop - start), (stride, 1), start)
        for stride, each in spans.items()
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
