"""What sparse attention keeps beside a token's keys and values. Every rank has all of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvpool.models._config import Config
from kvpool.models._layouts import FULL
from kvpool.models._quantization import FP8

Extra = dict[str, tuple[Any, ...]]
# From the config, the layers' kinds and the model's dtype, to the full-attention spec's `extra`.
Indexer = Callable[[Config, list[str], torch.dtype], Extra]

_SCALED = 128  # an indexer's values for each scale


def _quantized(width: int, layers: Sequence[int]) -> Extra:
    """As the engines keep it. `layers` counts only those of full attention."""
    return {
        "index_keys": ((width,), FP8, list(layers)),
        "index_scales": ((-(-width // _SCALED),), torch.float32, list(layers)),
    }


def _share(row: int, ratio: int, dtype: torch.dtype) -> tuple[Any, ...]:
    """A token's share, rounded up, of a row that stands for `ratio` tokens."""
    return (-(-row // ratio),), dtype


def _pooled(width: int, ratio: int) -> Extra:
    scales = -(-width // _SCALED) * torch.float32.itemsize
    return {
        "index_keys": _share(width, ratio, FP8),
        "index_scales": _share(scales, ratio, torch.uint8),
    }


def _own_indexers(config: Config) -> list[int]:
    """The other layers reuse the tokens that an earlier one chose."""
    key = config.spelling("indexer_types", "index_topk_pattern")
    if config.has(key):
        kinds = config.per_layer(key, {"full": "own", "F": "own", "shared": "", "S": ""})
        layers = [layer for layer, kind in enumerate(kinds) if kind]
    else:
        step = config.size("index_topk_freq", 1)
        offset = config.size("index_skip_topk_offset", 2, least=0)
        layers = [n for n in range(config.layer_count()) if max(n - offset + 1, 0) % step == 0]
    if not layers:
        raise config.expected("indexer_types", 'a list with a "full" layer')
    return layers


def _require_own(config: Config, kinds: list[str]) -> None:
    """For types whose loaders disagree on layers that share an indexer."""
    own = set(_own_indexers(config))
    if any(kind == FULL and layer not in own for layer, kind in enumerate(kinds)):
        key = config.spelling("indexer_types", "index_topk_pattern", "index_topk_freq")
        raise config.refusal(key, "makes layers share an indexer")


def deepseek(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    return _quantized(config.size("index_head_dim", 128), _own_indexers(config))


def hy_v4(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    own = ["full" if n == 0 or n % 4 == 1 else "shared" for n in range(len(kinds))]
    if not config.has("indexer_types"):
        config = config.with_overrides({"indexer_types": own})
    return deepseek(config, kinds, dtype)


def in_every_layer(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    if not config.has("index_topk"):
        return {}
    _require_own(config, kinds)
    return _quantized(config.size("index_head_dim"), range(kinds.count(FULL)))


def mistral(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    """A layer that reads another's latents may have an indexer, so only their number is right."""
    count = len(_own_indexers(config))
    if count > kinds.count(FULL):
        raise config.refusal("kv_source_layers", "leaves fewer layers with KV than with an indexer")
    return _quantized(config.size("index_head_dim", 128), range(count))


def longcat(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    if not config.has("index_topk"):
        return {}
    config = config.with_overrides({"num_hidden_layers": len(kinds)})
    step = config.size("cli_factor", 1)
    if step == 1 or config.has("indexer_types"):
        return deepseek(config, kinds, dtype)
    return _quantized(config.size("index_head_dim", 128), range(0, len(kinds), step))


def kimi(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    if not config.has("dsa_config"):
        return {}
    dsa = config.section("dsa_config")
    key = dsa.spelling("layers", "dsa_layers")
    numbers = [number for number, kind in enumerate(kinds, 1) if kind == FULL]
    if sorted(dsa.integers(key, range(1, len(kinds) + 1))) != numbers:
        raise dsa.refusal(key, "must name the layers of latent attention, once each")
    return _quantized(dsa.size("index_head_dim", 64, most=_SCALED), range(len(numbers)))


def glm5(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    _require_own(config, kinds)
    return _pooled(config.size("index_head_dim"), config.size("index_kpool", least=2))


def hy_v4_flash(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    _require_own(config, kinds)
    if config.get("use_compressed_indexer") is False:
        raise config.refusal("use_compressed_indexer", "is false")
    return _pooled(config.size("index_head_dim"), config.size("compressed_indexer_compress_ratio"))


def qwen4(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    if not config.has("indexer_n_heads"):
        return {}
    config.size("indexer_kv_heads", 1, most=1)
    width, ratio = config.size("indexer_head_dim"), config.size("indexer_compress_ratio")
    return {"index_keys": _share(width, ratio, dtype)}


def step5(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    sparse = config.optional("sparse_config")
    if not sparse.values or sparse.get("enabled") is False:
        return {}
    sparse.size("sparse_indexer_num_k_heads", 1, most=1)
    width, ratio = sparse.size("proxy_dim", 256), sparse.size("region_block_size", 8)
    return {"index_keys": _share(width, ratio, FP8)}


def minimax(config: Config, kinds: list[str], dtype: torch.dtype) -> Extra:
    sparse = config.optional("sparse_attention_config")
    if config.has("layer_types"):
        marks: list[Any] = config.per_layer(
            "layer_types",
            {"minimax_m3_sparse": "sparse", "indexed_attention": "sparse", "full_attention": ""},
        )
    elif sparse.has("sparse_attention_freq"):
        marks = sparse.one_a_layer("sparse_attention_freq", config.layer_count())
    else:
        marks = []
    width = sparse.size("sparse_index_dim", config.size("index_head_dim", 128))
    layers = [layer for layer, mark in enumerate(marks) if mark]
    return {"index_keys": ((width,), dtype, layers)} if layers else {}
