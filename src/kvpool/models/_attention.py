"""What one attention layer keeps for a token, on one rank."""

from collections.abc import Callable
from dataclasses import replace

from kvpool import KVSpec
from kvpool.models._config import Config
from kvpool.models._layouts import FULL

# From the config, the layer's index and kind, and tp, to a spec of that one layer.
Attention = Callable[[Config, int, str, int], KVSpec]


def grouped(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    queries = config.split("num_attention_heads", tp) * tp
    if queries % config.size("num_key_value_heads", queries):
        raise config.expected("num_key_value_heads", f"a divisor of the {queries} attention heads")
    heads = config.split_or_copy("num_key_value_heads", tp, queries)
    if config.has("head_dim"):
        return KVSpec(1, heads, config.size("head_dim"))
    return KVSpec(1, heads, config.size("hidden_size", least=queries) // queries)


def ungrouped(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    heads = config.split(config.spelling("n_head", "num_attention_heads"), tp)
    width = config.size(config.spelling("n_embd", "hidden_size"), least=heads * tp)
    return KVSpec(1, heads, width // (heads * tp))


def latent(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    # Every rank keeps the whole latent, but the query heads must still divide.
    config.split("num_attention_heads", tp)
    return KVSpec.mla(1, config.size("kv_lora_rank") + config.size("qk_rope_head_dim", least=0))


def dots3(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    """Window layers have a latent of their own. transformers saves its sizes by layer."""
    if kind != FULL:
        rotary = config.size("swa_head_dim", 256) - config.size("swa_qk_nope_head_dim", 192)
        own = {"kv_lora_rank": 1024, "qk_rope_head_dim": rotary, "num_attention_heads": 64}
        config = config.with_overrides({k: config.size(f"swa_{k}", v) for k, v in own.items()})
    others = ("num_key_value_heads", "q_lora_rank", "head_dim", "qk_nope_head_dim", "v_head_dim")
    allowed = ("kv_lora_rank", "qk_rope_head_dim", "num_attention_heads", *others)
    return latent(config.with_overrides(_overrides(config, layer, allowed)), layer, kind, tp)


def deepseek_ocr(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    """DeepSeek V2's config, in which these two zeros ask for plain attention."""
    for key in "qk_nope_head_dim", "qk_rope_head_dim":
        if config.get(key) != 0:
            raise config.refusal(key, "is not 0, as it is in DeepSeek-OCR")
    return grouped(config.with_overrides({"head_dim": None}), layer, kind, tp)


def inkling(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    """Window layers have heads of their own, and no rank copies a head."""
    prefix = "" if kind == FULL else "swa_"
    config.split(config.spelling(f"{prefix}num_attention_heads", "num_attention_heads"), tp)
    heads = config.split(config.spelling(f"{prefix}num_key_value_heads", "num_key_value_heads"), tp)
    return KVSpec(1, heads, config.size(config.spelling(f"{prefix}head_dim", "head_dim")))


def nemotron_h(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    head_dim = config.size(config.spelling("head_dim", "attention_head_dim"), 128)
    return grouped(config.with_defaults({"head_dim": head_dim}), layer, kind, tp)


def hunyuan_vl(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    head_dim = config.get(config.spelling("attention_head_dim", "head_dim"))
    return grouped(config.with_overrides({"head_dim": head_dim}), layer, kind, tp)


def mimo(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    """Window layers have heads of their own: unless the config says, twice as many."""
    own = {key: config.size(key) for key in ("num_key_value_heads", "head_dim", "v_head_dim")}
    if kind != FULL:
        own["num_key_value_heads"] *= 2
        own = {key: config.size(f"swa_{key}", value) for key, value in own.items()}
    return replace(
        grouped(config.with_overrides(own), layer, kind, tp), v_head_dim=own["v_head_dim"]
    )


def step3(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    """Window layers may have more query heads, and nothing else of their own."""
    heads = config.size(config.spelling("num_attention_groups", "num_key_value_heads"))
    if config.has("attention_other_setting"):
        other = config.section("attention_other_setting")
        for key, value in ("num_attention_groups", heads), ("head_dim", config.size("head_dim")):
            if other.size(key, value) != value:
                raise other.refusal(key, "cannot be sized when it differs between layers")
    _overrides(config, layer, allowed=("num_attention_heads",))
    return grouped(config.with_overrides({"num_key_value_heads": heads}), layer, kind, tp)


def gemma4(config: Config, layer: int, kind: str, tp: int) -> KVSpec:
    """Global layers have heads of their own. `attention_k_eq_v` shares weights, not the cache."""
    own: dict[str, object] = {}
    if "per_layer_config" in config.values:
        own = _overrides(config, layer, allowed=("head_dim", "num_key_value_heads"))
    elif kind == FULL:
        own["head_dim"] = config.size("global_head_dim", 512)
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            config.split_or_copy("num_global_key_value_heads", tp)
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    return grouped(config.with_overrides(own), layer, kind, tp)


def _overrides(config: Config, layer: int, allowed: tuple[str, ...]) -> dict[str, object]:
    if not config.has("per_layer_config"):
        return {}
    layers = config.section("per_layer_config")
    if len(layers.values) > config.layer_count():
        raise config.expected("per_layer_config", "an object with at most one entry a layer")
    for number in layers.values:
        if not number.isdecimal():
            raise layers.error(number, "must be a layer's number")
        if int(number) == layer:
            own = layers.section(number)
            for key in own.values:
                if key not in allowed:
                    raise own.refusal(key, "cannot be sized when it differs between layers")
            return {key: own.size(key) for key in own.values}
    return {}
