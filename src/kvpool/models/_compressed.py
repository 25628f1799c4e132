"""Compressed attention: DeepSeek V4 as vLLM 0.36 lays it out, and ERNIE 5.5 as SGLang 1.0.1 does.

An entry stands for several tokens and is packed from several types, so the specs count bytes.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from kvpool import KVSpec
from kvpool.models._config import Config

# From the config and the caller's `kv_dtype`, to all of a model's specs.
Pools = Callable[[Config, torch.dtype | None], tuple[KVSpec, ...]]
# A window, or None, and the bytes that one layer keeps for each token within it.
_Part = tuple[int | None, int]

_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
_STATE_BYTES = 2 * torch.float32.itemsize  # a value and its score


class _Format(NamedTuple):
    entry: int  # bytes of a key, which is also the value
    index_key: int  # bytes of an indexer's key, with its scales
    alignment: int  # of a page

    def share(self, *rows: int, page: int, ratio: int = 1) -> int:
        """A token's share, rounded up, of padded pages that have a row for every `ratio` tokens."""
        units = sum(-(-row * (page // ratio) // self.alignment) for row in rows)
        return -(-units * self.alignment // page)


def deepseek_v4(config: Config, kv_dtype: torch.dtype | None) -> tuple[KVSpec, ...]:
    form, ratios = _format(config, kv_dtype), _v4_ratios(config)
    key, index_key = (config.size(name) * _STATE_BYTES for name in ("head_dim", "index_head_dim"))
    window = config.size("sliding_window")
    parts: list[_Part] = [(window, form.share(form.entry, page=64))] * len(ratios)
    for ratio in ratios:
        # A compressor keeps the tokens of its unfinished entry, which makes a window of its own.
        if ratio == 4:
            parts.append((None, form.share(form.entry, form.index_key, page=256, ratio=4)))
            # These entries overlap: each reads eight tokens, and each token feeds two.
            parts.append((8, form.share(2 * key, 2 * index_key, page=4)))
        elif ratio == 128:
            parts.append((None, form.share(form.entry, page=256, ratio=128)))
            parts.append((128, form.share(key, page=8)))
    return _specs(parts)


def deepseek_v41(config: Config, kv_dtype: torch.dtype | None) -> tuple[KVSpec, ...]:
    """Only the source layers keep entries, which the layers after them read."""
    form, ratios = _format(config, kv_dtype), _listed_ratios(config, (0, 1, 2))
    window = config.size("sliding_window")
    parts: list[_Part] = [(window, form.share(form.entry, page=32))] * len(ratios)
    indexed = config.integers("index_source_layer_ids", range(len(ratios)))
    for layer in sorted(set(config.integers("kv_source_layer_ids", range(len(ratios))))):
        if not (ratio := ratios[layer]):
            raise config.error("kv_source_layer_ids", f"names layer {layer}, whose ratio is 0")
        rows = (form.entry, form.index_key) if layer in indexed else (form.entry,)
        parts.append((None, form.share(*rows, page=64, ratio=ratio)))
        if ratio > 1:
            parts.append((8, config.size("head_dim") * _STATE_BYTES))
    return _specs(parts)


def ernie5(config: Config, kv_dtype: torch.dtype | None) -> tuple[KVSpec, ...]:
    """V4's most compressed layers, always packed, among layers of sparse latent attention."""
    form, ratios = _format(config, None), _listed_ratios(config, (-2, 128))
    rank, rotary = (
        config.size(f"hybrid_mla_{key}") for key in ("kv_lora_rank", "qk_rope_head_dim")
    )
    latent = rank + rank // 128 * torch.float32.itemsize + rotary * torch.bfloat16.itemsize
    if kv_dtype is not None and kv_dtype.itemsize > 1:
        latent = (rank + rotary) * kv_dtype.itemsize
    compressed: list[_Part] = [
        (config.size("sliding_window"), form.share(form.entry, page=256)),
        (None, form.share(form.entry, page=256, ratio=128)),
    ]
    return _specs(
        compressed * ratios.count(128) + [(None, latent + form.index_key)] * ratios.count(-2)
    )


def _format(config: Config, kv_dtype: torch.dtype | None) -> _Format:
    width, index = config.size("head_dim"), config.size("index_head_dim")
    index += index // 128 * torch.float32.itemsize
    if kv_dtype is not None and kv_dtype.itemsize > 1:
        return _Format(width * kv_dtype.itemsize, index, 512)
    for key, value in ("head_dim", 512), ("qk_rope_head_dim", 64):
        if config.size(key, value) != value:
            raise config.expected(key, f"{value} for the packed fp8 cache (or pass kv_dtype)")
    # 448 values in fp8, 64 rotary ones in bfloat16, and 8 bytes of scales.
    return _Format(448 + 2 * 64 + 8, index, 576)


def _v4_ratios(config: Config) -> list[int]:
    rates = config.optional("compress_rates")
    for source, key, ratio in (
        (config, "compress_rate_csa", 4),
        (config, "compress_rate_hca", 128),
        *((rates, kind, ratio) for kind, ratio in _RATIOS.items() if ratio),
    ):
        if source.size(key, ratio) != ratio:
            raise source.expected(key, str(ratio))
    if config.has("layer_types"):
        kinds = config.per_layer("layer_types", {kind: kind for kind in _RATIOS})
        return [_RATIOS[kind] for kind in kinds]
    return _listed_ratios(config, tuple(_RATIOS.values()))


def _listed_ratios(config: Config, allowed: tuple[int, ...]) -> list[int]:
    """The list may go on with the draft layers."""
    layers = config.layer_count()
    ratios = config.integers("compress_ratios", range(min(allowed), max(allowed) + 1))[:layers]
    if len(ratios) < layers or not set(ratios) <= set(allowed):
        raise config.expected("compress_ratios", f"a list with one of {allowed} for each layer")
    return ratios


def _specs(parts: Iterable[_Part]) -> tuple[KVSpec, ...]:
    specs = (
        KVSpec.mla(layers, size, dtype=torch.uint8, window=window)
        for (window, size), layers in Counter(parts).items()
    )
    return tuple(sorted(specs, key=lambda spec: (spec.window is not None, -(spec.window or 0))))
