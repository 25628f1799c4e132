"""Published sizes of models whose caches only the engines define.

The bytes are those of vLLM 0.36 on Hopper, or of SGLang 1.0.1 for a model that vLLM lacks.
"""

import argparse
import json

import pytest
import torch

from kvpool._cli import main
from kvpool._cli.replay_job import model_of
from kvpool.models import from_config
from kvpool.models._served import as_served

FULL, WINDOW = "full_attention", "sliding_attention"


def text(layers, heads, hidden=4096, **more):
    return {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden} | more


def flat(name, *sizes, **more):
    return {"model_type": name, **text(*sizes, **more)}


def wrapped(name, *sizes, **more):
    return {"model_type": name, "text_config": text(*sizes, **more)}


def changed(config, **more):
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | more}
    return config | more


def local(layers):
    return [n for n in range(layers) if n % 6 != 5]


QWEN = wrapped("qwen4_exp", 48, 24, 2560, linear_num_value_heads=48, mamba_ssm_dtype="float32")
QWEN = changed(QWEN, indexer_n_heads=4, indexer_head_dim=128, indexer_compress_ratio=4)
QWEN = changed(QWEN, ple_layer_ids=[2], rope_parameters={"mrope_section": [11, 11, 10]})
GLM = wrapped("glm5_next", 45, 64, head_dim=0, index_kpool=4)
LATENT = [*range(4, 93, 4), 93]
DELTA = {"kda_layers": sorted({*range(1, 94)} - {*LATENT}), "full_attn_layers": LATENT}
KIMI = wrapped("kimi_k31", 93, 96, model_type="kimi_linear")
KIMI = changed(KIMI, linear_attn_config=DELTA | {"num_heads": 96})
KIMI = changed(KIMI, dsa_config={"dsa_layers": LATENT, "index_head_dim": 128})
GIGA = flat("gigachat4", 32, 32, full_attention_layers=[*range(3, 32, 4)])
GIGA |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
INDEXER = {"index_head_dim": 128, "index_topk": 2048}
ERNIE = flat("ernie5_5_moe", 43, 64, hybrid_mla_kv_lora_rank=512, hybrid_mla_qk_rope_head_dim=64)
ERNIE |= {"compress_ratios": [-2 if n and n % 7 == 0 else 128 for n in range(44)]}
LARGE3 = {"dim": 7168, "n_layers": 61, "n_heads": 128, "n_kv_heads": 128, "qk_nope_head_dim": 128}
SHARING = ",".join("full" if n < 17 or n % 4 in (0, 3) else "shared" for n in range(72))
SOURCES = ",".join(str(35 if n > 35 and n % 4 == 3 else n) for n in range(72))
LARGE4 = LARGE3 | {"n_layers": 72, "kv_sharing": {"source_layers_str": SOURCES}}
LARGE4 |= {"dsa": {"head_dim": 128, "sharing": SHARING, "fp8_kv_cache": True}}
LONGCAT = {"num_layers": 38, "num_attention_heads": 64, "qk_rope_head_dim": 64}
LONGCAT2 = LONGCAT | INDEXER | {"architectures": ["LongcatCausalLM"], "cli_factor": 2}
STEP = wrapped("step5_vl", 92, 64, num_attention_groups=4, head_dim=192, sliding_window=512)
STEP = changed(STEP, layer_types=([WINDOW] * 3 + [FULL]) * 24, sparse_config={"enabled": True})
HY = wrapped("hy_v4_flash", 42, 32, layer_types=["sparse"] * 12 + [WINDOW] * 30)
LING2 = flat("bailing_hybrid", 32, 32, layer_group_size=8)
LING2 |= {"architectures": ["BailingMoeV2_5ForCausalLM"]}
INKLING = wrapped("inkling_mm_model", 66, 64, 6144, local_layer_ids=local(66))
MINI = wrapped("inkling2_loop", 24, 24, 2304, local_layer_ids=local(24))
MINI = changed(MINI, loop_config={"core_start": 6, "core_end": 18, "num_passes": 3})
OCR = text(12, 10, 1280, qk_nope_head_dim=0, qk_rope_head_dim=0, kv_lora_rank=None)

# A name, the config, tp, a token's bytes for each window, and a request's bytes.
MODELS = [
    ("Qwen3.8-Flash-Next", QWEN, 1, {None: 25_344}, 115_655_808),
    ("Qwen3.8-Flash-Next", QWEN, 4, {None: 13_056}, 36 * 801_792 + 13_440 + 184_320),
    ("Qwen3-Next", flat("qwen3_next", 48, 16), 1, {None: 24_576}, 36 * 1_097_728),
    ("Intern-S2-Mobius", wrapped("interns2_mobius", 40, 16), 1, {None: 20_480}, 32_931_840),
    ("GLM-5.3-Flash", GLM, 1, {None: 11_627}, 147_642_368),
    ("Kimi-K3.1", KIMI, 8, {None: 18_912}, 56_171_520),
    ("GigaChat3.5", GIGA | {"model_type": "gigachat3_5"}, 1, {None: 9_216}, 51_511_296),
    ("GigaChat4", GIGA | INDEXER, 1, {None: 10_272}, 51_511_296),
    ("ERNIE-5.5-Flash", ERNIE, 1, {None: 6 * 788 + 37 * 7, 128: 21_645}, 19_398_656),
    ("Mistral-Large-3", LARGE3, 1, {None: 70_272}, 0),
    ("Mistral-Large-4", LARGE4, 8, {None: 47_136}, 0),
    (
        "Pixtral",
        {"dim": 12288, "n_layers": 88, "n_heads": 96, "n_kv_heads": 8},
        1,
        {None: 360_448},
        0,
    ),
    (
        "LongCat-Lite",
        LONGCAT | {"architectures": ["LongcatFlashNgramForCausalLM"], "num_layers": 14},
        1,
        {None: 32_256},
        0,
    ),
    ("LongCat-2", LONGCAT2, 1, {None: 92_568}, 0),
    (
        "dots3",
        flat("dots3_note", 46, 128, sliding_window_size=513),
        1,
        {None: 30_004, 513: 71_808},
        0,
    ),
    ("Step-5", STEP, 1, {None: 71_392, 512: 211_968}, 4_521_984),
    ("Step-5", STEP, 8, {None: 18_400, 512: 52_992}, 1_130_496),
    ("Hy4-Flash", HY, 1, {None: 14_220, 512: 34_560}, 25_152),
    ("Ling-2.6-flash", LING2, 1, {None: 4_608}, 29_360_128),
    (
        "Ling-3.2-air",
        wrapped("bailing_moe_v3_vl", 42, 32, layer_group_size=6),
        1,
        {None: 8_064},
        75_980_800,
    ),
    ("Inkling", INKLING, 1, {None: 45_056, 512: 450_560}, 8_650_752),
    ("Inkling", INKLING, 8, {None: 5_632, 512: 56_320}, 66 * 16_384),
    ("Inkling-2-Mini", MINI, 1, {None: 32_768, 1024: 163_840}, 3_145_728),
    ("Inkling-2-Mini", MINI, 8, {None: 4_096, 1024: 20_480}, 3_145_728),
    ("IQuest-Q1", flat("iquest_q1", 88, 64), 8, {None: 12_800, 4096: 32_256}, 0),
    ("PLaMo-3", flat("plamo3", 16, 16, num_key_value_heads=1), 1, {None: 1_024, 2048: 7_168}, 0),
    (
        "Phi-4-multimodal",
        flat("phi4mm", 32, 24, 3072, num_key_value_heads=8, sliding_window=1 << 18),
        1,
        {1 << 18: 131_072},
        0,
    ),
    (
        "DeepSeek-OCR",
        {"model_type": "deepseek_vl_v2", "language_config": OCR},
        1,
        {None: 61_440},
        0,
    ),
]


def saved(folder, config, name="config.json"):
    (folder / name).write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "config", "tp", "kv", "state"), MODELS, ids=[m[0] for m in MODELS]
)
def test_a_model_is_planned_with_the_engines_bytes(tmp_path, name, config, tp, kv, state):
    model = as_served(saved(tmp_path, config), tp=tp, kv_dtype=None)
    found = dict.fromkeys((spec.window for spec in model.kv), 0)
    for spec in model.kv:
        found[spec.window] += spec.bytes_per_token
    assert found == kv
    if state:  # Each layer's share of the rest is rounded up.
        assert 0 <= model.state.bytes_per_slot - state < model.state.layers
    else:
        assert model.state is None


@pytest.mark.parametrize("config", [QWEN, KIMI, ERNIE, STEP, LING2, MINI, LARGE4])
def test_such_a_model_replays_and_hits(tmp_path, capsys, config):
    row = {"input_length": 1025, "output_length": 2, "hash_ids": [1, 2, 3]}
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps({"timestamp": at, **row}) + "\n" for at in (0, 9000)))
    options = ["--memory", "20GiB", "--time-unit", "ms", "--block-size", "512", "--json"]
    assert main(["replay", str(trace), "--model", str(saved(tmp_path, config)), *options]) == 0
    assert json.loads(capsys.readouterr().out)["prefix_hit_tokens"] == 1024


SCHEME = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
MODELOPT = {"quantization_config": {"quant_method": "modelopt", **SCHEME}}
SPARSE = flat("deepseek_v32", 1, 8)
DENSE = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8}


@pytest.mark.parametrize(
    ("config", "flag", "token"),
    [
        (SPARSE, "fp8", 656 + 132),
        (SPARSE, "fp8_e4m3", 576 + 132),
        (SPARSE | MODELOPT, "auto", 576 + 132),
        (KIMI, "fp8_e4m3", 18_912),
        (LARGE4, "bfloat16", 78_384),
        (
            DENSE | {"quantization": {"quant_method": "compressed-tensors", **SCHEME}},
            "auto",
            65_536,
        ),
        (DENSE | {"quantization": {"qformat_weight": "fp8_e4m3"}}, "auto", 131_072),
        (flat("olmo2", 32, 32, torch_dtype="float32"), "auto", 524_288),
        (flat("olmo2", 32, 32, torch_dtype="float32"), "float32", 1_048_576),
    ],
)
def test_the_commands_take_the_cache_that_vllm_would(tmp_path, config, flag, token):
    options = argparse.Namespace(model=saved(tmp_path, config), kv_dtype=flag, bytes_per_token=None)
    assert model_of(options).kv[0].bytes_per_token == token


@pytest.mark.parametrize(
    ("config", "ssm"),
    [
        (wrapped("qwen3_5", 4, 16, dtype="float32"), torch.bfloat16),
        (wrapped("qwen3_5", 4, 16, mamba_ssm_dtype="float32"), torch.float32),
        (wrapped("minicpmv4_7", 4, 16, mamba_ssm_dtype="float32"), torch.bfloat16),
        (flat("falcon_h1", 4, 16), torch.bfloat16),
        (flat("nemotron_h", 2, 16, hybrid_override_pattern="M*"), torch.float32),
        *((each, torch.float32) for each in (wrapped("qwen4", 4, 16), flat("bamba", 4, 16))),
    ],
)
def test_a_state_has_the_dtype_that_the_engine_gives_it(tmp_path, config, ssm):
    tensors = as_served(saved(tmp_path, config), tp=1, kv_dtype=None).state.tensors
    assert (tensors["conv"][1], tensors["ssm"][1]) == (torch.bfloat16, ssm)


def test_from_python_a_state_stays_float32_and_a_latent_is_not_padded():
    assert from_config(LING2).state.tensors == {"ssm": ((32, 128, 128), torch.float32)}
    assert from_config(KIMI).kv[0].bytes_per_token == 24 * (576 + 132)
    assert from_config(KIMI, kv_dtype=torch.bfloat16).kv[0].bytes_per_token == 30_816


def test_a_folder_may_have_only_params_and_large_4_is_served_from_them(tmp_path):
    assert from_config(saved(tmp_path, LARGE4, "params.json")) == from_config(LARGE4)
    assert from_config(saved(tmp_path, wrapped("mistral_large4", 72, 64))) == from_config(LARGE4)
    other = flat("mistral", 2, 8)
    assert from_config(saved(tmp_path, other)) == from_config(other)


@pytest.mark.parametrize(
    ("config", "tp", "cause"),
    [
        (changed(QWEN, indexer_kv_heads=2), 1, "indexer_kv_heads must be"),
        (changed(GLM, index_topk_freq=4), 1, "index_topk_freq makes layers share an indexer"),
        (changed(KIMI, dsa_config={"dsa_layers": [4]}), 1, "must name the layers of latent"),
        (changed(STEP, layer_types=None), 1, "layer_types must be a list"),
        (changed(STEP, sliding_window=None), 1, "sliding_window must be"),
        (changed(INKLING, layer_types=["hybrid"] * 66), 1, "and layer_types disagree"),
        (changed(INKLING, local_layer_ids=None), 1, "local_layer_ids must be a list"),
        (INKLING, 16, "num_key_value_heads must be a multiple of tp=16"),
        (changed(MINI, loop_share_cache=True), 1, "loop_share_cache is set"),
        (flat("iquest_q1", 80, 64), 1, "num_hidden_layers must be 88"),
        (LARGE4 | {"kv_sharing": {"source_layers_str": "0;1"}}, 1, "with commas between"),
        (LARGE4 | {"kv_sharing": {"source_layers_str": "0,1"}}, 1, "one entry a layer"),
        (LARGE3 | {"multimodal": {"whisper_model_args": {}}}, 1, "an audio encoder"),
        ({"model_type": "deepseek_vl_v2", "language_config": text(2, 8)}, 1, "is not 0"),
    ],
)
def test_a_variant_that_the_engines_read_differently_or_not_at_all_is_refused(config, tp, cause):
    with pytest.raises(ValueError, match=cause):
        from_config(config, tp=tp)


def junked(value):
    """Copies of a config, each with junk at one key."""
    for key, item in value.items():
        for junk in None, -1, 0, 1.5, "", "x", [], [[]], {"x": {}}, True, 10**30:
            yield {**value, key: junk}
        if isinstance(item, dict):
            yield from ({**value, key: each} for each in junked(item))


@pytest.mark.parametrize("config", {name: config for name, config, *_ in MODELS}.values())
def test_junk_at_any_key_is_ignored_or_a_value_error(config):
    refused = 0
    for each in junked(config):
        try:
            from_config(each)
        except ValueError:
            refused += 1
    assert refused
