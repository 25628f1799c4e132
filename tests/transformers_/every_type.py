"""A small random model of each type that kvpool can size, from the configs that test the sizes."""

import copy

import pytest
import torch
from rigs.configs import CASES, SIZED_ONLY, SIZES, SMALL
from transformers_.zoo import transformers

from kvpool.models._wrappers import WRAPPERS

# Large weights make every token depend on its whole context.
_TEXT = {**SIZES, **SMALL, "vocab_size": 512, "vocab_size_per_layer_input": 512}
_TEXT |= {"initializer_range": 0.2, "tie_word_embeddings": False, "eos_token_id": None}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
_VISION |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2}
_VISION |= {"image_size": 8}
_IMAGES = {"image_token_id": 1, "video_token_id": 2, "tie_word_embeddings": False}
_IMAGES |= {"image_token_index": 1, "mm_tokens_per_image": 4}
_SETTINGS = dict(reversed(CASES + SIZED_ONLY))

# These text types have no head of their own, and generate only inside their wrappers.
EVERY = [(name, more) for name, more in CASES if not name.startswith("qwen3_vl")]
# transformers has no Kimi K3.
EVERY += [(name, {}) for name in WRAPPERS if name != "kimi_k3" and WRAPPERS[name] in dict(CASES)]


def build(name, device, **settings):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    text = WRAPPERS.get(name, name)
    values, auto = copy.deepcopy(_TEXT | _SETTINGS[text] | settings), "AutoModelForCausalLM"
    if name in WRAPPERS:
        values = {"text_config": {"model_type": text, **values}, **_IMAGES}
        values["vision_config"] = None if name == "gemma4" else dict(_VISION)
        auto = "AutoModelForImageTextToText"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **values)
        model = getattr(transformers, auto).from_config(config, experts_implementation="eager")
    model.generation_config.eos_token_id = None
    model.generation_config.pad_token_id = 0
    return model.eval().requires_grad_(False).to(device)
