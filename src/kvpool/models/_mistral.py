"""Mistral's params.json, which its largest models have in place of a config.json."""

from kvpool.models._config import Config

_NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
}


def is_params(config: Config) -> bool:
    return config.has("n_layers") and config.has("dim") and not config.has("model_type")


def translated(params: Config) -> Config:
    """Under transformers' names."""
    if (parts := params.optional("multimodal")).has("whisper_model_args"):
        raise parts.refusal("whisper_model_args", "is set, and an audio encoder may have a cache")
    values: dict[str, object] = {new: params.size(old) for old, new in _NAMES.items()}
    # Unlike "mistral", "mixtral" has no window unless one is set.
    values["model_type"] = "deepseek_v3" if params.get("qk_nope_head_dim") else "mixtral"
    if params.optional("quantization").has("quant_method"):
        values["quantization_config"] = params.get("quantization")
    if params.has("dsa"):
        dsa, sharing = params.section("dsa"), params.optional("kv_sharing")
        values["model_type"] = "mistral_large4_text"
        values["index_head_dim"] = dsa.size(dsa.spelling("index_head_dim", "head_dim"))
        values["fp8_kv_cache"] = dsa.flag("fp8_kv_cache")
        if dsa.has(key := dsa.spelling("index_sharing", "sharing")):
            pattern, layers = dsa.text(key).split(","), params.layer_count("n_layers")
            values["indexer_types"] = [pattern[n % len(pattern)].strip() for n in range(layers)]
        if sharing.has("source_layers_str"):
            sources = [each.strip() for each in sharing.text("source_layers_str").split(",")]
            if not all(each.isdecimal() for each in sources):
                raise sharing.expected("source_layers_str", "layers' numbers, with commas between")
            values["kv_source_layers"] = list(map(int, sources))
    return params.with_overrides(values)
