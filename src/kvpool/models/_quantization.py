"""Whether a checkpoint asks for a quantized KV cache, by the rules of vLLM 0.36."""

import re

import torch

from kvpool.models._config import Config

FP8 = torch.float8_e4m3fn
_KEY = "quantization_config"
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")


def cache_dtype(outer: Config, text: Config, *, latent: bool) -> torch.dtype | None:
    """None where the cache keeps the model's dtype."""
    large4 = text.get("model_type") == "mistral_large4_text" and text.flag("fp8_kv_cache")
    by_default = FP8 if large4 or text.has("dsa_config") else None
    return quantized_dtype(outer, text, latent=latent) or by_default


def quantized_dtype(outer: Config, text: Config, *, latent: bool) -> torch.dtype | None:
    """What the checkpoint's quantization settings ask for."""
    # Only Kimi K3's loader lifts its language model's settings to where ModelOpt's are looked for.
    top = text if outer.get("model_type") in ("kimi_k3", "kimi_k31") and text.has(_KEY) else outer
    if top.has(_KEY) and _is_modelopt(settings := top.section(_KEY)):
        return _modelopt(settings)
    for config, key in (outer, _KEY), (text, _KEY), (outer, "compression_config"):
        if config.has(key):
            # vLLM's latent attention does not read compressed-tensors' scheme.
            return None if latent else _compressed_tensors(config.section(key))
    return None


def _method(settings: Config) -> str:
    name = settings.text("quant_method").lower() if settings.has("quant_method") else ""
    # The method decides whether a cache's scheme counts, so without one the size is unknown.
    if any(map(settings.get, _CACHE_KEYS)) and not re.fullmatch(r"[a-z0-9_-]+", name):
        raise settings.expected("quant_method", "a method's name (or pass kv_dtype)")
    return name


def _is_modelopt(settings: Config) -> bool:
    """Its older files name no method, only their producer."""
    inner = settings.optional("quantization")
    producer = settings.optional("producer").get("name")
    older = producer == "modelopt" or "modelopt_quant_config" in inner.values
    return _method(settings).startswith("modelopt") or (older and inner.has("quant_algo"))


def _modelopt(settings: Config) -> torch.dtype | None:
    """A form that vLLM does not know leaves its cache unquantized."""
    for key in _CACHE_KEYS:
        for source in settings.optional("quantization"), settings:
            if not (value := source.get(key)):
                continue
            if isinstance(value, str):
                bits = {"fp8": 8, "nvfp4": 4}.get(value.lower())
                static = True
            else:
                bits = _float_bits(source.section(key))
                static = source.section(key).get("dynamic") is False
            if bits == 4:
                raise _unsized(source, key, "an NVFP4 cache")
            return FP8 if bits == 8 and static else None
    return None


def _compressed_tensors(settings: Config) -> torch.dtype | None:
    key = "kv_cache_scheme"
    if _method(settings).replace("_", "-") != "compressed-tensors" or not settings.has(key):
        return None
    if _float_bits(settings.section(key)) != 8:
        raise _unsized(settings, key, "a quantized cache other than fp8")
    return FP8


def _float_bits(scheme: Config) -> int | None:
    return scheme.size("num_bits") if scheme.get("type") == "float" else None


def _unsized(settings: Config, key: str, what: str) -> ValueError:
    return settings.error(
        key,
        f"asks for {what}, which kvpool cannot size: pass kv_dtype (--kv-dtype) for a cache of "
        "another type, or give `kvpool plan` or `kvpool replay` its --bytes-per-token",
    )
