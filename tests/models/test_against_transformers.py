"""Every known model type, against the tensors that a tiny random model really caches."""

import copy
import os
from collections import Counter

import pytest
import torch
from rigs.configs import CASES, SIZED_ONLY, SIZES, SMALL

from kvpool.models import from_config
from kvpool.models._families import FAMILIES
from kvpool.models._wrappers import SIZED_WRAPPERS, WRAPPERS

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
transformers = pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.ignores_strict
EVERY = CASES + SIZED_ONLY
# transformers has no code of these names. test_engine_sizes.py has the engines' sizes for most.
ELSEWHERE = {"bailing_moe", "deepseek_v41_text", "ernie4_5_moe_vl", "k2_horizon", "kimi_k2"}
ELSEWHERE |= {"bailing_moe_v3_vl_text", "deepseek_vl_v2_text", "ernie5_5_moe", "gigachat3_5"}
ELSEWHERE |= {"gigachat4", "hy_v4_flash_text", "interns2_mobius_text", "iquest_q1"}
ELSEWHERE |= {"kimi_k31_text", "mimo_v2", "phi4mm", "plamo3", "step5"}
ELSEWHERE |= {name for name in FAMILIES if name.endswith("CausalLM")}
# Its sizes are vLLM's, so it has a test of its own.
COMPARED = set(FAMILIES) - ELSEWHERE - {"deepseek_v4"}


def load(values):
    return transformers.AutoConfig.for_model(**copy.deepcopy(values))


def really_cached(config):
    """Counts the layers that cache each set of shapes."""
    with torch.no_grad():
        make = transformers.AutoModel.from_config
        if config.model_type == "step3p5":  # which AutoModel knows only inside its wrapper
            make = transformers.Step3p7TextModel._from_config
        elif config.model_type == "paddleocr_vl_text":
            make = transformers.PaddleOCRTextModel._from_config
        model = make(config, experts_implementation="eager").eval()
        output = model(input_ids=torch.tensor([[3, 4, 5, 6]]), use_cache=True)
    kv, state = Counter(), Counter()
    index = 0  # among the layers of full attention
    for layer in (output.get("past_key_values") or output["cache_params"]).layers:
        compressed = getattr(layer, "compressed_states", {})
        for keys in compressed.get("indexer"), getattr(layer, "idx_keys", None):
            if keys is not None:
                kv["indexer", index] = keys.numel() / 4
        if getattr(layer, "keys", None) is not None:
            (_, heads, _, key_dim), value_dim = layer.keys.shape, layer.values.shape[3]
            kv[heads, key_dim + value_dim, getattr(layer, "sliding_window", None)] += 1
            index += not getattr(layer, "sliding_window", None)
        if config.model_type.startswith("inkling"):
            continue  # Its convolutions are sized as vLLM pads them.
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
    for extra in model.kv[0]._extras[:1] if model.kv else ():
        kv |= {("indexer", layer): extra.shape[0] for layer in extra.layers}
    tensors = model.state.tensors if model.state else {}
    shapes = tuple((name, shape) for name, (shape, _) in tensors.items() if name != "rest")
    return kv, {shapes: model.state.layers} if shapes else {}


def test_every_known_type_is_compared():
    assert {name for name, _ in EVERY} == COMPARED
    assert not [name for name in ELSEWHERE if name in transformers.CONFIG_MAPPING]


@pytest.mark.parametrize(("name", "settings"), EVERY, ids=[name for name, _ in EVERY])
def test_sizes_equal_what_the_model_caches(name, settings):
    written = {"model_type": name, **SIZES, **SMALL, **settings}
    config = load(written)
    cached = really_cached(config)
    assert predicted(written) == cached
    assert predicted(config.to_dict()) == cached


@pytest.mark.parametrize("name", sorted(COMPARED))
def test_omitted_keys_take_the_defaults_of_transformers(name):
    bare = {"model_type": name, "hidden_size": 4096, "num_attention_heads": 32}
    windows = {"layer_types": ["sliding_attention", "full_attention"] * 16}
    convolved = {"layer_types": ["hybrid_sliding", "hybrid"] * 16}
    bare |= {"num_hidden_layers": 32} | {
        "nemotron_h": {"hybrid_override_pattern": "M*" * 16},
        "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 16},
        "qwen2": {"use_sliding_window": True},
        "qwen2_moe": {"use_sliding_window": True},
        "qwen3": {"use_sliding_window": True},
        "qwen3_moe": {"use_sliding_window": True},
        "lfm2": {"full_attn_idxs": [1]},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
        "lfm3": {"layer_types": ["conv", "sliding_attention"] * 16},
        "bailing_hybrid": {"num_hidden_layers": 36},
        "longcat_flash": {"num_layers": 16},
        **dict.fromkeys(("beam", "flint", "laguna", "mellum"), windows),
        **dict.fromkeys(("inkling_text", "inkling2_text", "inkling2_loop_text"), convolved),
        "bamba": {"attn_layer_indices": [1]},
        **{key: {"num_key_value_heads": 32} for key in ("dots3_note_text", "glm5_next_text")},
        "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    }.get(name, {})
    assert from_config(bare) == from_config(load(bare).to_dict())


@pytest.mark.parametrize(
    "name", [name for name in WRAPPERS | SIZED_WRAPPERS if name in transformers.CONFIG_MAPPING]
)
def test_a_multimodal_model_is_sized_as_its_language_model(name):
    config = load({"model_type": name})
    assert config.text_config.model_type == (WRAPPERS | SIZED_WRAPPERS)[name]
    assert from_config(config.to_dict()) == from_config(config.text_config.to_dict())
