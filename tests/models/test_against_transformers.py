"""Every known model type, against the tensors that a tiny random model really caches."""

import copy
import os
from collections import Counter

import pytest
import torch

from kvpool.models import from_config
from kvpool.models._families import FAMILIES, WRAPPERS

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
transformers = pytest.importorskip("transformers", minversion="5.20")

# Sizes differ from each other, so that taking the wrong key shows.
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 7}
SMALL = {
    "vocab_size": 32,
    "vocab_size_per_layer_input": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "shared_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "num_experts": 2,
    "num_local_experts": 2,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "num_experts_per_token": 1,
    "n_group": 1,
    "topk_group": 1,
    "chunk_size": 4,
    "mamba_chunk_size": 4,
}
HEADS = {"num_key_value_heads": 2, "head_dim": 24}
WINDOW = {**HEADS, "sliding_window": 5}
QWEN = {**WINDOW, "use_sliding_window": True, "max_window_layers": 3}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 20, "qk_rope_head_dim": 8, "q_lora_rank": 16}
MAMBA = {**HEADS, "mamba_n_heads": 8, "mamba_d_state": 6, "mamba_n_groups": 2, "mamba_d_conv": 3}
DELTA = {
    **HEADS,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "full_attention_interval": 3,
}
GEMMA4 = {**WINDOW, "global_head_dim": 32, "num_global_key_value_heads": 1}
KIMI = {"kda_layers": [1, 2, 3, 5, 6], "full_attn_layers": [4, 7], "num_heads": 3, "head_dim": 8}
CONV_LAYERS = ["conv", "full_attention"] * 3 + ["conv"]

CASES = [
    *((name, HEADS) for name in ("cohere", "gemma", "glm", "glm4", "glm4_moe", "granite")),
    *((name, HEADS) for name in ("granitemoe", "llama", "minimax_m2", "olmo", "olmo2", "phi")),
    *((name, HEADS) for name in ("qwen3_vl_text", "qwen3_vl_moe_text", "seed_oss")),
    *((name, WINDOW) for name in ("cohere2", "gemma2", "gemma3_text", "gpt_oss", "ministral")),
    *((name, WINDOW) for name in ("ministral3", "mistral", "mixtral", "olmo3", "phi3", "phimoe")),
    *((name, QWEN) for name in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")),
    *((name, MLA) for name in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")),
    *((name, DELTA) for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")),
    ("olmoe", {"num_key_value_heads": 2}),
    ("starcoder2", WINDOW),
    ("gpt2", {}),
    ("gpt_neox", {}),
    ("gemma4_text", GEMMA4),
    ("gemma4_text", {**GEMMA4, "attention_k_eq_v": True}),
    ("gemma4_text", {**GEMMA4, "num_hidden_layers": 9, "num_kv_shared_layers": 2}),
    ("bamba", {**MAMBA, "attn_layer_indices": [1, 4]}),
    ("falcon_h1", {**MAMBA, "mamba_d_ssm": 96}),
    ("granitemoehybrid", {**MAMBA, "layer_types": ["mamba", "attention"] * 3 + ["mamba"]}),
    ("jamba", {**HEADS, "attn_layer_period": 3, "attn_layer_offset": 1}),
    ("kimi_linear", {**MLA, "linear_attn_config": KIMI}),
    ("lfm2", {**HEADS, "full_attn_idxs": [2, 5]}),
    ("lfm2_moe", {**HEADS, "layer_types": CONV_LAYERS}),
    ("mamba2", {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 6}),
    ("nemotron_h", {**HEADS, "hybrid_override_pattern": "M*M-EM*", "mamba_num_heads": 16}),
]


def load(values):
    return transformers.AutoConfig.for_model(**copy.deepcopy(values))


def really_cached(config):
    """Counts the layers that cache each set of shapes."""
    with torch.no_grad():
        model = transformers.AutoModel.from_config(config, experts_implementation="eager").eval()
        output = model(input_ids=torch.tensor([[3, 4, 5]]), use_cache=True)
    kv, state = Counter(), Counter()
    for layer in (output.get("past_key_values") or output["cache_params"]).layers:
        if getattr(layer, "keys", None) is not None:
            (_, heads, _, key_dim), value_dim = layer.keys.shape, layer.values.shape[3]
            kv[heads, key_dim + value_dim, getattr(layer, "sliding_window", None)] += 1
        if (conv := getattr(layer, "conv_states", {}).get(0)) is not None:
            # transformers also keeps the oldest column, which the next token never reads.
            shapes = [("conv", (conv.shape[1], conv.shape[2] - 1))]
            if (ssm := layer.recurrent_states[0]) is not None:
                shapes.append(("ssm", tuple(ssm.shape[1:])))
            state[tuple(shapes)] += 1
    return kv, state


def predicted(values):
    model = from_config(values)
    kv = {(s.heads, s.head_dim + (s.v_head_dim or 0), s.window): s.layers for s in model.kv}
    if model.state is None:
        return kv, {}
    shapes = tuple((name, shape) for name, (shape, _) in model.state.tensors.items())
    return kv, {shapes: model.state.layers}


def test_every_known_type_is_compared():
    # transformers has no kimi_k2 of its own, and loads it as deepseek_v3.
    assert {name for name, _ in CASES} == set(FAMILIES) - {"kimi_k2"}


@pytest.mark.parametrize(("name", "settings"), CASES, ids=[name for name, _ in CASES])
def test_sizes_equal_what_the_model_caches(name, settings):
    written = {"model_type": name, **SIZES, **SMALL, **settings}
    config = load(written)
    cached = really_cached(config)
    assert predicted(written) == cached
    assert predicted(config.to_dict()) == cached


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"kimi_k2"}))
def test_omitted_keys_take_the_defaults_of_transformers(name):
    bare = {"model_type": name, "hidden_size": 4096, "num_attention_heads": 32}
    bare |= {"num_hidden_layers": 32} | {
        "nemotron_h": {"hybrid_override_pattern": "M*" * 16},
        "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 16},
        "qwen2": {"use_sliding_window": True},
        "qwen2_moe": {"use_sliding_window": True},
        "qwen3": {"use_sliding_window": True},
        "qwen3_moe": {"use_sliding_window": True},
        "lfm2": {"full_attn_idxs": [1]},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
        "bamba": {"attn_layer_indices": [1]},
        "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    }.get(name, {})
    assert from_config(bare) == from_config(load(bare).to_dict())


@pytest.mark.parametrize("name", sorted(set(WRAPPERS) - {"kimi_k3"}))
def test_a_multimodal_model_is_sized_as_its_language_model(name):
    config = load({"model_type": name})
    assert config.text_config.model_type == WRAPPERS[name]
    assert from_config(config.to_dict()) == from_config(config.text_config.to_dict())
