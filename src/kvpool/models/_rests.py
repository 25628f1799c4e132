"""The bytes that a request keeps, on one rank, in layers that are not recurrent.

Most are the tokens of an indexer's unfinished row. They are counted as the engines lay them out.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from kvpool import KVSpec
from kvpool.models._config import Config


class Sized(NamedTuple):
    """A model as far as it is sized."""

    kv: tuple[KVSpec, ...]
    tp: int
    dtype: torch.dtype

    @property
    def indexed_layers(self) -> int:
        return sum(spec.layers for spec in self.kv if spec.extra)


Rest = Callable[[Config, Sized], int]

_FLOAT = torch.float32.itemsize
_BLOCK = 64  # tokens in a page of Step 5


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def glm5(config: Config, model: Sized) -> int:
    row = 2 * config.size("index_head_dim") * torch.bfloat16.itemsize  # a key and its gate
    return model.indexed_layers * config.size("index_kpool") * row


def hy_v4_flash(config: Config, model: Sized) -> int:
    row = (config.size("index_head_dim") + 3) * _FLOAT
    return model.indexed_layers * config.size("compressed_indexer_compress_ratio") * row


def qwen4(config: Config, model: Sized) -> int:
    """Layers with embeddings of their own also have a second convolution, which no rank splits."""
    values = 0
    if config.get("ple_layer_ids"):
        layers = set(config.integers("ple_layer_ids", range(1, config.layer_count() + 1)))
        channels = config.size("hidden_size") * config.size(config.spelling("hc_mult", "hc_count"))
        columns = (config.size("ple_conv_kernel_size", 4) - 1) * config.size("ngram_size", 3)
        values += len(layers) * channels * columns
    if model.indexed_layers:
        row = config.size("indexer_head_dim")
        if config.optional(config.spelling("rope_parameters", "rope_scaling")).has("mrope_section"):
            row += -row % 4 + 12  # three positions of 64 bits
        values += model.indexed_layers * _power_of_two(config.size("indexer_compress_ratio")) * row
    return values * model.dtype.itemsize


def step5(config: Config, model: Sized) -> int:
    """Its few rows take a whole page of the layer's KV."""
    return sum(
        _BLOCK * replace(spec, extra=None).bytes_per_token for spec in model.kv if spec.extra
    )


def ernie5(config: Config, model: Sized) -> int:
    layers = sum(spec.layers for spec in model.kv if spec.window)
    return layers * 128 * 2 * config.size("head_dim") * _FLOAT


def inkling(*, splits_hidden: bool) -> Rest:
    """Each layer convolves its keys, its values and two hidden streams. vLLM pads them by head."""

    def rest(config: Config, model: Sized) -> int:
        if config.get("use_sconv") is False:
            raise config.refusal("use_sconv", "is false, which the engines read differently")
        columns = config.size(config.spelling("sconv_kernel_size", "conv_kernel_size"), 4)
        values = 0
        for spec in model.kv:
            hidden = config.size("hidden_size") // (spec.heads * (model.tp if splits_hidden else 1))
            values += spec.layers * spec.heads * _power_of_two(2 * (spec.head_dim + hidden))
        return columns * values * torch.bfloat16.itemsize

    return rest
