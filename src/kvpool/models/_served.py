"""Sizes for planning: where vLLM 0.36 on Hopper keeps more or less than the model's own shapes."""

import os
from dataclasses import replace

import torch

from kvpool import KVSpec, StateSpec
from kvpool.models import _recurrent as recurrent
from kvpool.models._config import Config
from kvpool.models._quantization import quantized_dtype
from kvpool.models._spec import ModelSpec, language_model, model_dtype, opened, size

# States whose "ssm" vLLM keeps in the model's dtype, and the types with one that it does not serve.
_NARROW = (
    recurrent.bamba,
    recurrent.delta_net,
    recurrent.falcon_h1,
    recurrent.lightning,
    recurrent.mamba2,
)
_NOT_IN_VLLM = ("bamba", "gigachat3_5", "gigachat4", "qwen4_text")
# A sparse model's fp8 latent keeps its 64 rotary values in bfloat16, and has 16 bytes of scales.
_PACKED_WIDTH, _PACKING = 576, {"packing": ((64 + 16,), torch.uint8)}
# For these, vLLM takes a kernel with plain rows if the format is named, as ModelOpt names it.
_MAY_BE_PLAIN = ("deepseek_v32", "glm_moe_dsa", "mistral_large4_text")


def as_served(
    path: str | os.PathLike[str], *, tp: int, kv_dtype: torch.dtype | None, any_fp8: bool = False
) -> ModelSpec:
    """`any_fp8` is for `--kv-cache-dtype fp8`, which leaves the format to vLLM."""
    with opened(path, kv_dtype) as outer:
        config, family = language_model(outer)
        name = config.get("model_type")
        # vLLM runs a model in float32 only if asked to, and has a float32 cache only then.
        if kv_dtype is torch.float32:
            outer = outer.with_overrides({"dtype": "float32"})
        elif model_dtype(outer, config) is torch.float32:
            outer = outer.with_overrides({"dtype": "bfloat16"})
        model = size(outer, tp, kv_dtype)
        kv, state = model.kv, model.state
        if any(spec.is_mla and spec.extra for spec in kv):
            named = not any_fp8 and (kv_dtype or quantized_dtype(outer, config, latent=True))
            packed = not (named and name in _MAY_BE_PLAIN)
            widest = max(spec.head_dim for spec in kv)
            kv = tuple(_latent(spec, widest, packed) for spec in kv)
        if state and family.recurrent in _NARROW and name not in _NOT_IN_VLLM:
            state = _narrowed(state, outer, config)
        return ModelSpec(kv, state)


def _latent(spec: KVSpec, widest: int, packed: bool) -> KVSpec:
    """vLLM pads a sparse model's latents to one width."""
    if packed and widest == _PACKED_WIDTH and spec.dtype.itemsize == 1:
        spec = replace(spec, extra={**(spec.extra or {}), **_PACKING})
    return replace(spec, head_dim=widest)


def _narrowed(state: StateSpec, outer: Config, config: Config) -> StateSpec:
    dtype = model_dtype(outer, config)
    if str(outer.get("model_type")).startswith(("qwen3_5", "qwen4")):  # No other loader reads it.
        dtype = config.dtype("mamba_ssm_dtype", default=dtype)
    return replace(state, tensors={**state.tensors, "ssm": (state.tensors["ssm"][0], dtype)})
