"""Tiny random models, whose every token changes with anything in their context."""

import functools
import json
import random
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, WIDTH = 256, 64
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}
_CONFIGS = {
    "attention": ("llama", {}),
    "latent": (
        "deepseek_v2",
        {"num_key_value_heads": 2, "first_k_dense_replace": 2, "num_experts_per_tok": 1}
        | {
            "q_lora_rank": None,
            "qk_nope_head_dim": 16,
            "v_head_dim": 16,
            "initializer_range": 0.15,
        },
    ),
    "window": (
        "gemma3_text",
        {"head_dim": 32, "query_pre_attn_scalar": 8, "sliding_window": 24}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "convolution": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"]}
        | {"conv_dim": WIDTH, "block_dim": WIDTH, "block_ff_dim": WIDTH}
        | {"tie_word_embeddings": True},
    ),
    "mamba2": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"}
        | {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_expand": 1, "mamba_chunk_size": 16}
        | {"num_local_experts": 0, "shared_intermediate_size": WIDTH, "attention_multiplier": 0.2},
    ),
}
transformers.logging.disable_progress_bar()
_folder = tempfile.TemporaryDirectory()


@functools.cache
def reference(name):
    """The model in transformers."""
    if name == SMOL:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    kind, shape = _CONFIGS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **_SHAPE | shape)
    ).requires_grad_(False)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):
            weight.fill_(-4)  # or a state would forget within a few tokens
        elif key.endswith("embed_tokens.weight") and name == "attention":
            weight.sign_()  # already normalized, since an EAGLE head does not do that
    return model.eval()


@functools.cache
def path(name):
    if name == SMOL:
        return name
    reference(name).save_pretrained(folder := f"{_folder.name}/{name}")
    return folder


@functools.cache
def eagle_head(layers=2):
    """The attention model again. It misses only the first token, so most of its drafts hold."""
    model, folder = reference("attention"), Path(_folder.name, f"eagle-{layers}")
    transformers.LlamaConfig(
        **_SHAPE | {"num_hidden_layers": layers}, architectures=["LlamaForCausalLM"]
    ).save_pretrained(folder)
    weights = model.model.layers[:layers].state_dict(prefix="layers.")
    del weights["layers.0.input_layernorm.weight"]
    save_file(weights | {"fc.weight": torch.eye(WIDTH, 2 * WIDTH)}, folder / "model.safetensors")
    return str(folder)


def adapter(seed):
    """A LoRA for the attention model, which changes its keys."""
    folder, draw = Path(_folder.name, f"adapter-{seed}"), torch.Generator().manual_seed(seed)
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["k_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.model.layers.0.self_attn.k_proj.lora_{side}.weight": torch.randn(
            shape, generator=draw
        )
        for side, shape in {"A": (8, WIDTH), "B": (WIDTH // 2, 8)}.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def text(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


@torch.no_grad()
def answer(name, prompt, count):
    tokens = []
    for _ in range(count):
        logits = reference(name)(torch.tensor([prompt + tokens]), use_cache=False).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


@torch.no_grad()
def is_greedy(name, prompt, tokens):
    """Whether transformers would have answered with these tokens, but for a tie in rounding."""
    logits = reference(name)(torch.tensor([prompt + tokens]), use_cache=False).logits
    logits = logits[0, len(prompt) - 1 : -1]
    return bool((logits[range(len(tokens)), tokens] > logits.amax(-1) - 1e-3).all())
