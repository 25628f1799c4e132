"""What a model's layers tell vLLM of their caches. vLLM's own planning makes groups of them."""

import math
from typing import NamedTuple

import torch
from vllm.model_executor.layers.mamba.abstract import get_mamba_num_speculative_blocks
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK, HEADS = 16, 1


class Layer(NamedTuple):
    manager: type
    block: int
    params: dict
    latent: bool = False
    width: int | None = None  # bytes a token; by default, what makes all layers' pages equal


def full(block=BLOCK, **shape):
    return Layer(managers.FullAttentionManager, block, {}, **shape)


def window(tokens, block=BLOCK, *, latent=False, width=None, **params):
    params |= {"sliding_window": tokens}
    return Layer(managers.SlidingWindowManager, block, params, latent, width)


def drafters_window(tokens, block=BLOCK):
    return Layer(managers.DFlashSlidingWindowManager, block, {"sliding_window": tokens})


def chunked(tokens, block=BLOCK):
    return Layer(managers.ChunkedLocalAttentionManager, block, {"attention_chunk_size": tokens})


def ring(block=8):
    return Layer(managers.CircularBufferManager, block, {})


def state(block=BLOCK, *, inside=None, **params):
    """`inside` is the alignment at which its kernel can write a checkpoint from inside a pass."""
    params |= {"num_prefill_checkpoint_blocks": int(bool(inside))}
    return Layer(managers.MambaManager, block, params | {"prefill_checkpoint_alignment": inside})


def _deepseek_v4(replays):
    return [
        full(256, latent=True),
        window(128, 64, latent=True, bounded_replay=replays),
        window(8, 4, latent=True, rebuilt_by_replay=replays),
        window(128, 8, latent=True, rebuilt_by_replay=replays),
    ]


MODELS = {
    "attention": [full()],
    "latent": [full(latent=True)],
    "window": [full(), window(64)],
    "window-only": [window(40)],
    "wide-and-window": [window(40), full(2 * BLOCK), window(40)],
    "hybrid": [full(), state()],
    "hybrid-cow": [full(), state(4 * BLOCK)],  # stock hits inside its states' blocks, and copies
    "hybrid-inside": [full(), state(inside=1)],
    "states-and-window": [state(), full(), window(64), state()],
    "states-only": [state()],
    "no KV": [],
    # As vLLM's source has them.
    "5 windows": [full(), *[window(1024)] * 5],  # Gemma 3
    "3 states": [full(544), *[state(544)] * 3],  # Qwen 3.5
    "DeepSeek V4": _deepseek_v4(replays=False),
    "DeepSeek V4 with replay": _deepseek_v4(replays=True),
    "DeepSeek V4.1": [
        full(128, latent=True),
        window(128, 32, latent=True, bounded_replay=True),
        ring(),
    ],
    "GLM5Next, Qwen4Exp": [full(64), state(64, inside=16), ring()],
    "Step5": [full(32), window(64, 32), ring(16)],
    "Llama 4": [full(), *[chunked(64)] * 3],
    "Inkling": [full(), window(4, 4, same_step_hits=False)],
}


def report(layers, config):
    """What a worker would tell the engine core."""
    cache = config.cache_config
    paged = [layer for layer in layers if layer.manager is not managers.MambaManager]
    page = max((layer.block * (layer.width or 0) for layer in paged), default=0)
    page = page or 4 * math.lcm(*(layer.block for layer in layers))
    found = {}
    for number, layer in enumerate(layers):
        params = layer.params
        if layer.manager is managers.MambaManager:
            spec = specs.MambaSpec(
                shapes=((1,),),
                dtypes=(torch.uint8,),
                block_size=cache.mamba_block_size,
                page_size_padded=page,
            )
            params = params | {
                "enable_prefix_caching": cache.enable_prefix_caching,
                "num_speculative_blocks": get_mamba_num_speculative_blocks(config),
            }
        else:
            kind = specs.MLAAttentionSpec if layer.latent else specs.AttentionSpec
            width = (layer.width or page // layer.block) // (1 if layer.latent else 2)
            heads = 1 if layer.latent else HEADS
            shape = {"num_kv_heads": heads, "head_size": width // heads, "dtype": torch.uint8}
            spec = kind(block_size=layer.block, **shape)
        if layer.manager is managers.DFlashSlidingWindowManager:
            params = params | {
                "num_speculative_tokens": config.num_speculative_tokens,
                "max_in_flight_steps": config.max_concurrent_batches,
                "num_lookahead_tokens": config.num_lookahead_tokens,
            }
        found[f"model.layers.{number}.cache"] = layer.manager.layer_config(spec, **params)
    return found
