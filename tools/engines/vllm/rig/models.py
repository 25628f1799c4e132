"""Tiny random models, whose every token changes with anything in their context."""

import copy
import functools
import json
import random
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, WIDTH = 256, 64
SHAPE = {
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
    "chunks": (
        "llama4_text",
        {"head_dim": 32, "attention_chunk_size": 32, "no_rope_layers": [1, 0]}
        | {"interleave_moe_layer_step": 3, "intermediate_size_mlp": WIDTH},
    ),
    "experts": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"max_position_embeddings": 131072},
    ),
    "states only": (
        "mamba2",
        {"num_heads": 2, "head_dim": 32, "state_size": 4, "expand": 1, "n_groups": 1}
        | {"chunk_size": 16},
    ),
}
for _name, _change in {
    # vLLM cannot start a hybrid with a pipeline stage that has no states.
    "mamba2 twice": {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2},
    "mamba2 wide": {"hidden_size": 2 * WIDTH, "num_attention_heads": 4, "num_key_value_heads": 4},
}.items():
    _CONFIGS[_name] = _CONFIGS["mamba2"][0], _CONFIGS["mamba2"][1] | _change
_ADAPTED = "model.layers.0.self_attn.k_proj"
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
        transformers.AutoConfig.for_model(kind, **SHAPE | shape)
    ).requires_grad_(False)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):
            weight.fill_(-4)  # or a state would forget within a few tokens
        elif key.endswith("embed_tokens.weight") and name == "attention":
            weight.sign_()  # already normalized, since an EAGLE head does not do that
    return model.eval()


@functools.cache
def path(name):
    """Any name but those of the tiny models is a folder already, or a name on the hub."""
    if name not in _CONFIGS:
        return name
    reference(name).save_pretrained(folder := f"{_folder.name}/{name}")
    return folder


@functools.cache
def eagle_head(layers=2):
    """The attention model again. It misses only the first token, so most of its drafts hold."""
    model, folder = reference("attention"), Path(_folder.name, f"eagle-{layers}")
    transformers.LlamaConfig(
        **SHAPE | {"num_hidden_layers": layers}, architectures=["LlamaForCausalLM"]
    ).save_pretrained(folder)
    _save_head(model.model.layers[:layers], folder)
    return str(folder)


@functools.cache
def windowed_eagle_head(heads, size):
    """For "mamba2 wide". Its KV heads, against that model's four of 32, decide the block sizes."""
    folder = Path(_folder.name, f"eagle-window-{heads}-{size}")
    shape = SHAPE | {"num_hidden_layers": 1, "hidden_size": 2 * WIDTH, "head_dim": size}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    config = transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"])
    torch.manual_seed(1)
    _save_head(transformers.LlamaModel(config).layers, folder)
    window = {"layer_types": ["sliding_attention"], "sliding_window": 48, "target_layer_count": 2}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | window))
    return str(folder)


def _save_head(layers, folder):
    folder.mkdir(exist_ok=True)
    weights = layers.state_dict(prefix="layers.")
    width = len(weights.pop("layers.0.input_layernorm.weight"))
    save_file(weights | {"fc.weight": torch.eye(width, 2 * width)}, folder / "model.safetensors")


def _adapter(seed):
    draw = torch.Generator().manual_seed(seed)
    return torch.randn(8, WIDTH, generator=draw), torch.randn(WIDTH // 2, 8, generator=draw)


def adapter(seed):
    """A LoRA for the attention model, which changes its keys."""
    folder = Path(_folder.name, f"adapter-{seed}")
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["k_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.{_ADAPTED}.lora_{side}.weight": weight
        for side, weight in zip("AB", _adapter(seed), strict=True)
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def adapted(seed):
    """The attention model in transformers, with that LoRA merged into it."""
    model, (a, b) = copy.deepcopy(reference("attention")), _adapter(seed)
    model.get_submodule(_ADAPTED).weight += b @ a
    return model


def tokenizer(*special):
    """Token 7 is the word "w7". The special ones come last."""
    words = [*(f"w{token}" for token in range(VOCABULARY - len(special))), *special]
    ids = {word: token for token, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "w0"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, additional_special_tokens=list(special)
    )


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
