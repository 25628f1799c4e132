import copy
import dataclasses
import re

import pytest
import torch

import kvpool
from kvpool import KVSpec, StateSpec
from kvpool.models import ModelSpec, from_config
from kvpool.models._families import FAMILIES
from kvpool.models._wrappers import SIZED_WRAPPERS, WRAPPERS

BF16, FP32 = torch.bfloat16, torch.float32
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 768,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
}
MAMBA = {
    **LLAMA,
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M*EM",
    "attention_head_dim": 16,
    "mamba_num_heads": 16,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 10,
}
KIMI = {**LLAMA, "model_type": "kimi_linear"}
LING = {**LLAMA, "model_type": "bailing_hybrid"}
GEMMA4 = {**LLAMA, "model_type": "gemma4_text"}


def test_a_dense_model_has_one_spec_and_no_state():
    model = from_config(LLAMA)
    assert model == ModelSpec((KVSpec(6, 4, 32),), None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.kv = ()


def test_a_hybrid_model_counts_each_kind_of_layer():
    state = StateSpec(3, {"conv": ((168, 3), BF16), "ssm": ((16, 8, 10), FP32)})
    assert from_config(MAMBA) == ModelSpec((KVSpec(1, 4, 16),), state)


def test_full_attention_comes_first_though_its_layers_come_last():
    sparse = {"model_type": "gemma3", "text_config": {"sliding_window": 64}}
    before = copy.deepcopy(sparse)
    assert from_config(sparse).kv == (KVSpec(4, 4, 256), KVSpec(22, 4, 256, window=64))
    assert sparse == before


@pytest.mark.parametrize("name", ["bailing_moe", "ernie4_5_moe_vl", "k2_horizon"])
def test_types_that_only_the_engines_have_are_sized_as_llama(name):
    assert from_config({**LLAMA, "model_type": name}) == from_config(LLAMA)


def test_a_language_model_may_be_under_llm_config_or_at_the_top():
    assert from_config({"model_type": "internvl_chat", "llm_config": LLAMA}) == from_config(LLAMA)
    flat = {**LLAMA, "model_type": "hunyuan_vl", "attention_head_dim": 48}
    assert from_config(flat).kv == (KVSpec(6, 4, 48),)


def test_a_null_window_differs_from_an_omitted_one():
    mistral = {**LLAMA, "model_type": "mistral"}
    assert from_config(mistral).kv[0].window == 4096
    assert from_config({**mistral, "sliding_window": None}).kv[0].window is None


def test_a_null_group_size_takes_lings_default():
    assert from_config({**LING, "layer_group_size": None}) == from_config(LING)


def test_a_window_that_is_switched_off_is_ignored():
    qwen = {**LLAMA, "model_type": "qwen2", "sliding_window": 64, "max_window_layers": 2}
    assert from_config(qwen).kv == (KVSpec(6, 4, 32),)


@pytest.mark.parametrize(("tp", "heads"), [(1, 4), (2, 2), (4, 1), (8, 1), (24, 1)])
def test_ranks_split_kv_heads_and_then_copy_them(tp, heads):
    assert from_config(LLAMA, tp=tp).kv == (KVSpec(6, heads, 32),)


def test_every_rank_keeps_the_whole_latent():
    config = {**LLAMA, "model_type": "kimi_k2", "kv_lora_rank": 100, "qk_rope_head_dim": 20}
    assert from_config(config, tp=8).kv == (KVSpec.mla(6, 120),)


@pytest.mark.parametrize(("tp", "channels", "heads"), [(2, 84, 8), (8, 36, 2)])
def test_ranks_split_mamba_heads_and_copy_groups(tp, channels, heads):
    tensors = from_config(MAMBA, tp=tp).state.tensors
    assert tensors == {"conv": ((channels, 3), BF16), "ssm": ((heads, 8, 10), FP32)}


@pytest.mark.parametrize("name", ["qwen3_next", "jamba", "lfm2"])
def test_ranks_share_other_states_evenly(name):
    config = {**LLAMA, "model_type": name, "full_attn_idxs": [1]}
    whole, share = (from_config(config, tp=tp).state.bytes_per_slot for tp in (1, 4))
    assert share * 4 == whole


@pytest.mark.parametrize(
    ("config", "tp", "cause"),
    [
        (LLAMA, 16, "num_attention_heads must be a multiple of tp=16, got 24"),
        (LLAMA, 6, "num_key_value_heads must be a multiple or a divisor of tp=6, got 4"),
        (MAMBA, 12, "mamba_num_heads must be a multiple of tp=12, got 16"),
        (LLAMA, 0, "tp must be at least 1"),
    ],
)
def test_a_model_that_does_not_divide_is_refused(config, tp, cause):
    with pytest.raises(ValueError, match=cause):
        from_config(config, tp=tp)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("value", ["float16", "torch.float16", torch.float16])
def test_kv_and_conv_follow_the_models_dtype(key, value):
    model = from_config({**MAMBA, key: value})
    assert model.kv[0].dtype == model.state.tensors["conv"][1] == torch.float16
    assert model.state.tensors["ssm"][1] == FP32


def test_kv_dtype_changes_only_the_kv():
    model = from_config(MAMBA, kv_dtype=torch.float8_e4m3fn)
    assert model.kv[0].dtype == torch.float8_e4m3fn
    assert model.state == from_config(MAMBA).state


@pytest.mark.parametrize("key", ["mamba_ssm_cache_dtype", "mamba_ssm_dtype"])
def test_the_config_may_narrow_the_recurrent_state(key):
    assert from_config({**MAMBA, key: "bfloat16"}).state.tensors["ssm"][1] == BF16


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({**LLAMA, "model_type": "rwkv"}, "'rwkv' is not one that .*KVSpec.*--bytes-per-token"),
        ({**KIMI, "dsa_config": {"index_topk": 64}}, "indexer: .*--bytes-per-token"),
        ({**LING, "layer_group_size": 4}, "does not divide num_hidden_layers"),
        ({"model_type": "internvl_chat", "llm_config": {}}, "llm_config.model_type must be"),
        ({"model_type": "mllama", "text_config": LLAMA}, "'mllama' is not one"),
        ({"model_type": "mistral3", "text_config": {"model_type": "new"}}, "'new' is not one"),
        ({**LLAMA, "model_type": "deepseek_v3", "index_topk": 64}, "sparse-attention indexer"),
        ({**LLAMA, "num_kv_shared_layers": 2}, "llama with layers that share KV"),
        ({**LLAMA, "add_cross_attention": True}, "cross attention"),
        ({**LLAMA, "attention_chunk_size": 64}, "chunked attention"),
        ({**LLAMA, "kv_lora_rank": 64}, "latent attention"),
        ({**LLAMA, "is_causal": False}, "as an encoder"),
        ({**LLAMA, "sliding_window": 64}, "no window"),
        ({**MAMBA, "sliding_window": 64}, "no window"),
        ({**GEMMA4, "use_bidirectional_attention": "all"}, "bidirectional"),
        ({**GEMMA4, "per_layer_config": {"0": {"skip": 1}}}, "per_layer_config.0.skip cannot"),
        ({**GEMMA4, "layer_types": ["chunked_attention"] * 6}, "has 'chunked_attention'"),
        ({**GEMMA4, "layer_types": ["full_attention"]}, "lists 1 layers, but num_hidden_layers"),
        ({**MAMBA, "hybrid_override_pattern": "M-M*EX"}, "has 'X'"),
        ({**MAMBA, "hybrid_override_pattern": "------"}, "attention or recurrent layer, got none"),
        ({**KIMI, "linear_attn_config": {"kda_layers": [0]}}, "numbers from 1 to 6"),
        ({**KIMI, "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2]}}, "once each"),
        ({**LLAMA, "num_key_value_heads": 5}, "a divisor of the 24 attention heads, got 5"),
        ({**LLAMA, "dtype": "int4"}, "dtype must be one of bfloat16"),
    ],
)
def test_what_cannot_be_sized_exactly_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        from_config(config)


@pytest.mark.parametrize("name", FAMILIES)
def test_junk_at_any_key_is_ignored_or_a_value_error(name):
    config = {**MAMBA, "model_type": name, "use_sliding_window": True}
    keys = [*config, "layer_types", "sliding_window", "per_layer_config", "linear_attn_config"]
    refused = 0
    for key in keys:
        for junk in (None, -1, 0, 1.5, "", "x", [], [[]], {"x": {}}, True, 10**30):
            try:
                from_config({**config, key: junk})
            except ValueError:
                refused += 1
    assert refused


def test_arguments_of_the_wrong_type_say_what_was_expected():
    with pytest.raises(TypeError, match=r"to_dict\(\), got list"):
        from_config([LLAMA])
    with pytest.raises(TypeError, match="kv_dtype must be a torch.dtype or None, got 'fp8'"):
        from_config(LLAMA, kv_dtype="fp8")
    with pytest.raises(TypeError, match="tp must be an int"):
        from_config(LLAMA, tp=2.0)


def test_help_lists_every_known_type():
    listed = re.findall(r"\w+", kvpool.models.__doc__)
    known = (*FAMILIES, *WRAPPERS, *SIZED_WRAPPERS)
    assert [name for name in known if name not in listed] == []
