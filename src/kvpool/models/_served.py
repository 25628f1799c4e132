"""Sizes for planning: where vLLM 0.36 on Hopper keeps more or less than the model's own shapes."""

import os
from dataclasses import replace

import torch

from kvpool import KVSpec, StateSpec
from kvpool.models import _recurrent as recurrent
from kvpool.models._config import Config
from kvpool.models._spec import ModelSpec, language_model, model_dtype, opened, size

# States whose "ssm" vLLM keeps in the model's dtype.
_NARROW = (
    recurrent.bamba,
    recurrent.delta_net,
    recurrent.falcon_h1,
    recurrent.jamba,
    recurrent.lightning,
    recurrent.mamba2,
)
# A sparse model's fp8 latent keeps its 64 rotary values in bfloat16, and has 16 bytes of scales.
_PACKED_WIDTH, _PACKING = 576, {"packing": ((64 + 16,), torch.uint8)}


def as_served(path: str | os.PathLike[str], *, tp: int, kv_dtype: torch.dtype | None) -> ModelSpec:
    with opened(path, kv_dtype) as outer:
        model = size(outer, tp, kv_dtype)
        config, family = language_model(outer)
        kv, state = model.kv, model.state
        if family.indexer and any(spec.extra for spec in kv):
            kv = tuple(_latent(spec, max(each.head_dim for each in kv)) for spec in kv)
        if state and family.recurrent in _NARROW and family.in_vllm:
            state = _narrowed(state, outer, config)
        return ModelSpec(kv, state)


def _latent(spec: KVSpec, widest: int) -> KVSpec:
    """vLLM pads a sparse model's latents to one width."""
    if not spec.is_mla:
        return spec
    if widest == _PACKED_WIDTH and spec.dtype.itemsize == 1:
        spec = replace(spec, extra={**(spec.extra or {}), **_PACKING})
    return replace(spec, head_dim=widest)


def _narrowed(state: StateSpec, outer: Config, config: Config) -> StateSpec:
    dtype = model_dtype(outer, config)
    if outer.text("model_type").startswith(("qwen3_5", "qwen4")):  # No other loader reads it.
        dtype = config.dtype("mamba_ssm_dtype", default=dtype)
    return replace(state, tensors={**state.tensors, "ssm": (state.tensors["ssm"][0], dtype)})
