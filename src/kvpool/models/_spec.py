"""From a config to the specs of a model's pools."""

import contextlib
import errno
import os
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kvpool import KVSpec, StateSpec
from kvpool._util.arguments import whole_number
from kvpool._util.files import read_json
from kvpool.models import _mistral as mistral
from kvpool.models._config import Config
from kvpool.models._families import FAMILIES, FEATURES
from kvpool.models._family import Family
from kvpool.models._layouts import BOTH, FULL, RECURRENT, SLIDING
from kvpool.models._quantization import cache_dtype
from kvpool.models._rests import Sized
from kvpool.models._wrappers import FIXED, FLAT, SIZED_WRAPPERS, WRAPPERS

_MAX_BYTES = 16 << 20
_WRAPPERS = WRAPPERS | SIZED_WRAPPERS


@dataclass(frozen=True)
class ModelSpec:
    """One rank's caches, without draft layers and vision encoders.

    `kv` has a `KVSpec` for each kind of attention layer, full attention first, and each counts
    only its own layers. An indexer's keys are extras: "index_keys", and "index_scales" where fp8
    keys have scales. Llama 4's chunks get a window of their size, so a kernel must still mask by
    chunk.

    Some specs are only for planning, because they count memory and do not give a kernel's shapes.
    DeepSeek V4's and ERNIE 5.5's count bytes. An indexer's row that stands for several tokens is
    split between them, and Mistral Large 4's extras give only the number of its indexers.

    `state` is None, or has "conv", of shape `(channels, kernel - 1)`, and "ssm":

    - Mamba-2: `(heads, head_dim, state_size)`. Mamba-1: `(channels, state_size)`.
    - Gated delta net: `(value_heads, key_dim, value_dim)`.
    - Delta attention: `(heads, head_dim, head_dim)`. Lightning attention has no "conv".
    - Short convolutions have no "ssm".

    Those follow transformers, less its oldest convolution column, which the next token never
    reads. vLLM and SGLang transpose some, so for an engine's tensors write the spec yourself. A
    third tensor, "rest", counts the bytes that a request keeps in other layers, such as the tokens
    of an indexer's unfinished row, or Inkling's convolutions.
    """

    kv: tuple[KVSpec, ...]
    state: StateSpec | None


def from_config(
    path_or_dict: str | os.PathLike[str] | Mapping[str, Any],
    *,
    tp: int = 1,
    kv_dtype: torch.dtype | None = None,
) -> ModelSpec:
    """Sizes one of `tp` ranks from a config.json, the folder that holds it, or its contents.

    An omitted key takes transformers' default for the type. The layer count, the attention heads
    and, where a size depends on it, `hidden_size` must be given, except in Gemma 3. Mistral's
    params.json may take the place of a config.json.

    The KV has `kv_dtype`, or else fp8 where vLLM would choose it from the checkpoint's
    quantization settings, or else the model's dtype: `dtype` or `torch_dtype`, and bfloat16 without
    them. A state's "conv" has the model's dtype, and its "ssm" has `mamba_ssm_cache_dtype` or
    `mamba_ssm_dtype`, and float32 without them.

    vLLM chooses fp8 for ModelOpt's `kv_cache_scheme` or `kv_cache_quant_algo`, also in
    hf_quant_config.json, for compressed-tensors' `kv_cache_scheme` except with MLA, and for Kimi
    K3.1. An NVFP4 cache is refused without `kv_dtype`. Choices that depend on the GPU are taken as
    on Hopper. On Blackwell, some sparse models get an fp8 cache unasked, and on Blackwell and
    Ampere DeepSeek V4.1's entries are half as large.

    Ranks split heads and channels, and a count that does not divide is a ValueError. KV heads and
    Mamba-2 groups are copied when `tp` is a multiple of their number. Latents, compressed entries
    and an indexer's keys are whole on every rank.

    A file may be UTF-8, UTF-16 or UTF-32, and gzipped. The limits are 16 MiB of text, 1,024 layers,
    and 16,777,216 for any other size. A missing file is a FileNotFoundError. A fault in the
    content, or a model that cannot be sized exactly, is a ValueError that names the key.
    """
    tp = whole_number("tp", tp)
    if kv_dtype is not None and not isinstance(kv_dtype, torch.dtype):
        raise TypeError(f"kv_dtype must be a torch.dtype or None, got {kv_dtype!r}")
    with opened(path_or_dict, kv_dtype) as config:
        return size(config, tp, kv_dtype)


@contextlib.contextmanager
def opened(source: object, kv_dtype: torch.dtype | None) -> Iterator[Config]:
    """A ValueError in the block gets the config's name."""
    if isinstance(source, Mapping):
        name, config = "config", Config(source)
    elif isinstance(source, str | os.PathLike):
        name, config = _read(source, quantization=kv_dtype is None)
    else:
        raise TypeError(
            "path_or_dict must be a path or a dict, such as model.config.to_dict(), "
            f"got {type(source).__name__}"
        )
    try:
        yield mistral.translated(config) if mistral.is_params(config) else config
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _read(path: str | os.PathLike[str], *, quantization: bool) -> tuple[str, Config]:
    file = Path(os.path.expanduser(path))
    if file.is_dir():
        files = file / "config.json", file / "params.json"
        file = next(filter(Path.exists, files), files[0])
    if not file.exists():
        cause = "Expected a config.json, or a model's folder with one, but found no such file"
        raise FileNotFoundError(errno.ENOENT, cause, str(file))
    config = Config(_object(file))
    # vLLM serves this type from its params.json, which alone may ask for an fp8 cache.
    params = file.with_name("params.json")
    if config.get("model_type") == "mistral_large4" and params.exists():
        return str(params), Config(_object(params))
    # Older ModelOpt releases keep their settings in a file of their own.
    if quantization and file.name.endswith("config.json") and not config.has("quantization_config"):
        beside = file.with_name(file.name.removesuffix("config.json") + "hf_quant_config.json")
        if beside.exists():
            config = config.with_overrides({"quantization_config": _object(beside)})
    return str(file), config


def _object(file: Path) -> dict[str, object]:
    values = read_json(str(file), max_bytes=_MAX_BYTES)
    if not isinstance(values, dict):
        raise ValueError(f"{file}: expected a JSON object, got {type(values).__name__}")
    return values


def size(outer: Config, tp: int, kv_dtype: torch.dtype | None) -> ModelSpec:
    config, family = language_model(outer)
    dtype = model_dtype(outer, config)
    if family.pools:
        config.split("num_attention_heads", tp)
        kv, state = family.pools(config, kv_dtype), None
    else:
        kinds = family.layout(config)
        kv_dtype = kv_dtype or cache_dtype(outer, config, latent=family.is_latent) or dtype
        extra = family.indexer(config, kinds, dtype) if family.indexer and FULL in kinds else None
        kv = tuple(
            replace(spec, dtype=kv_dtype, extra=None if spec.window else extra)
            for spec in _kv(config, family, kinds, tp)
        )
        state = _state(config, family, kinds, tp, dtype)
    if not kv and state is None:
        raise ValueError("expected an attention or recurrent layer, got none")
    if family.rest and (rest := family.rest(config, Sized(kv, tp, dtype))):
        layers, tensors = (state.layers, state.tensors) if state else (1, {})
        state = StateSpec(layers, {**tensors, "rest": ((-(-rest // layers),), torch.uint8)})
    return ModelSpec(kv, state)


def model_dtype(outer: Config, config: Config) -> torch.dtype:
    """Loaders give the whole model the outer dtype, whatever its parts say."""
    inner = config.dtype("dtype", "torch_dtype", default=torch.bfloat16)
    return outer.dtype("dtype", "torch_dtype", default=inner)


def type_of(config: Config) -> str:
    """The engines know a few models by their architecture alone."""
    names = config.get("architectures")
    for name in names if isinstance(names, list) else ():
        if isinstance(name, str) and name in FAMILIES:
            return name
    return config.text("model_type")


def language_model(config: Config) -> tuple[Config, Family]:
    name = type_of(config)
    if name in FLAT and not config.has("text_config"):
        name = str(_WRAPPERS[name])
    elif name in _WRAPPERS:
        config = config.section(config.spelling("llm_config", "language_config", "text_config"))
        named = config.with_overrides if name in FIXED else config.with_defaults
        config = named({"model_type": _WRAPPERS[name]})
        name = config.text("model_type")
    if name not in FAMILIES:
        problem = "is not one that kvpool can size exactly (help(kvpool.models) lists those)"
        raise config.refusal("model_type", f"{reprlib.repr(name)} {problem}")
    family = FAMILIES[name]
    for key, feature in FEATURES.items():
        # Attention both ways within an image changes the mask, not the cache.
        if key not in family.handles and config.get(key) and config.get(key) != "vision":
            raise config.refusal(key, f"is set, and kvpool cannot size {name} with {feature}")
    if config.get("is_causal") is False:
        raise config.error("is_causal", f"is false: kvpool cannot size {name} as an encoder")
    windowed = "sliding_window" in family.defaults
    if family.recurrent and not windowed and config.has("sliding_window"):
        raise config.expected("sliding_window", f"null, since {name} has no window")
    return config.with_defaults(family.defaults).with_overrides({"model_type": name}), family


def _layer_spec(config: Config, family: Family, layer: int, kind: str, tp: int) -> KVSpec:
    window = config.size(config.spelling(*family.window)) if kind == SLIDING else None
    return replace(family.attention(config, layer, kind, tp), window=window)


def _kv(config: Config, family: Family, kinds: list[str], tp: int) -> list[KVSpec]:
    counts: Counter[KVSpec] = Counter()
    for layer, kind in enumerate(kinds):
        if kind in (FULL, SLIDING, BOTH):
            counts[_layer_spec(config, family, layer, kind, tp)] += 1
    specs = (replace(spec, layers=layers) for spec, layers in counts.items())
    return sorted(specs, key=lambda spec: spec.window is not None)


def _state(
    config: Config, family: Family, kinds: list[str], tp: int, dtype: torch.dtype
) -> StateSpec | None:
    layers = kinds.count(RECURRENT) + kinds.count(BOTH)
    if not layers or family.recurrent is None:
        return None
    ssm = config.dtype("mamba_ssm_cache_dtype", "mamba_ssm_dtype", default=torch.float32)
    dtypes = {"conv": dtype, "ssm": ssm}
    shapes = family.recurrent(config, tp)
    return StateSpec(layers, {name: (shape, dtypes[name]) for name, shape in shapes.items()})
