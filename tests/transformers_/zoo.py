"""The models under test, and what the stock cache makes of them."""

import functools
import random

import pytest
import torch
from rigs import examples

transformers = pytest.importorskip("transformers", minversion="5.17")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HYBRIDS = ["falcon_h1", "granitemoehybrid", "qwen3_next", "nemotron_h"]
# Large weights make every token depend on its whole context.
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
TINY = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "head_dim": 16, "tie_word_embeddings": False},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False},
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "use_mamba_kernels": False,
    },
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 128},
    "granitemoehybrid": {
        **MAMBA,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "shared_intermediate_size": 64,
    },
    "qwen3_next": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "nemotron_h": {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*M-",
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 16,
    },
}


@functools.cache
def _smol():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    except OSError as error:
        return error


@functools.cache
def model(name):
    if name == "smollm2":
        if isinstance(_smol(), OSError):
            pytest.skip(f"{SMOL} could not be downloaded: {str(_smol())[:80]}")
        made = _smol()
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(name, **SIZES | TINY[name])
            made = transformers.AutoModelForCausalLM.from_config(config)
    made.generation_config.eos_token_id = None
    made.generation_config.pad_token_id = 0
    return made.eval()


def tokens(seed, count):
    return random.Random(seed).choices(range(3, 512), k=count)


@functools.cache
def _stock(model, device, prompt, new):
    ids = torch.tensor([prompt], device=device)
    return model.generate(ids, max_new_tokens=new, do_sample=False)[0, len(prompt) :].tolist()


def stock(model, prompt, new):
    """What the request generates alone, with transformers' own cache."""
    return _stock(model, model.device, tuple(prompt), new)


def alone(model, text):
    """The logits of a whole text in one pass, with no cache."""
    return model(torch.tensor([text], device=model.device), use_cache=False).logits[0]


def advance(paged, rows, ids, **inputs):
    """One committed pass. If it raises, the rows have committed no more."""
    new = len(ids[0])
    seqs = [seq for row in rows for seq in row[: len(paged.kv)]]
    for lease in (lease for row in rows for lease in row):
        lease.extend(max(lease.committed + new - lease.tokens, 0))
    try:
        logits = paged.forward(rows, ids, **inputs)
        for lease in (lease for row in rows for lease in row):
            lease.commit(new)
    finally:
        for seq in seqs:
            seq.rollback()
    return logits


example = examples.load("engine")
