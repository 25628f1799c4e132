"""A tiny random LLaVA. Every picture takes the same token ids, so only its hash tells it apart."""

import functools
import tempfile

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tools.engines.vllm.rig import models

SIDE, PATCH = 48, 8  # a picture is 36 tokens
_folder = tempfile.TemporaryDirectory()


@functools.cache
def _reference():
    eye = transformers.CLIPVisionConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=SIDE,
        patch_size=PATCH,
    )
    config = transformers.LlavaConfig(
        vision_config=eye,
        text_config=transformers.LlamaConfig(**models.SHAPE),
        image_token_index=models.VOCABULARY - 1,
    )
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config).eval()


@functools.cache
def _processor():
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE),
        models.tokenizer("<image>"),
        PATCH,
        "default",
        num_additional_image_tokens=1,
    )


@functools.cache
def path():
    _reference().save_pretrained(_folder.name)
    file = f"{_folder.name}/model.safetensors"  # vLLM wants the names of the published LLaVAs
    weights = load_file(file).items()
    save_file({k.replace("_tower.", "_tower.vision_model."): w.clone() for k, w in weights}, file)
    _processor().save_pretrained(_folder.name)
    return _folder.name


def prompt(before, seed, after):
    """So many words, the picture of that seed, and so many more."""
    words = [f"w{3 + at}" for at in range(before + after)]
    pixels = np.random.default_rng(seed).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    return {
        "prompt": " ".join([*words[:before], "<image>", *words[before:]]),
        "multi_modal_data": {"image": Image.fromarray(pixels)},
    }


def answer(prompt, count):
    """transformers' tokens."""
    given = _processor()(prompt["multi_modal_data"]["image"], prompt["prompt"], return_tensors="pt")
    text = _reference().generate(**given, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return text[0, -count:].tolist()
