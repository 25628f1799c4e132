"""The model types that can be sized. Any other is refused."""

from typing import Any

from kvpool.models import _attention as attention
from kvpool.models import _compressed as compressed
from kvpool.models import _indexers as indexers
from kvpool.models import _layouts as layouts
from kvpool.models import _recurrent as recurrent
from kvpool.models import _rests as rests
from kvpool.models._family import Family


def _latent(
    layout: layouts.Layout = layouts.full, state: recurrent.Recurrent | None = None, **more: Any
) -> Family:
    handles = ("kv_lora_rank", *more.pop("handles", ()))
    settings = {"attention": attention.latent, "kv_lora_rank": 512, "qk_rope_head_dim": 64, **more}
    return Family(layout, recurrent=state, handles=handles, **settings)


def _sparse(
    layout: layouts.Layout = layouts.indexed,
    indexer: indexers.Indexer = indexers.deepseek,
    state: recurrent.Recurrent | None = None,
    **more: Any,
) -> Family:
    handles = ("index_head_dim", "index_topk", *more.pop("handles", ()))
    return _latent(layout, state, indexer=indexer, handles=handles, **more)


def _compressed(pools: compressed.Pools, **more: Any) -> Family:
    return Family(
        pools=pools,
        handles=("index_head_dim", "index_topk", *more.pop("handles", ())),
        head_dim=512,
        index_head_dim=128,
        sliding_window=128,
        **more,
    )


def _inkling(layout: layouts.Layout, *, first: bool = False, **more: Any) -> Family:
    return Family(
        layout,
        attention.inkling,
        rest=rests.inkling(splits_hidden=first),
        window=("sliding_window", "sliding_window_size"),
        num_key_value_heads=8,
        head_dim=128,
        sliding_window_size=512 if first else 1024,
        **more,
    )


def _gemma4(window: int) -> Family:
    return Family(
        layouts.gemma4,
        attention.gemma4,
        handles=("num_kv_shared_layers", "per_layer_config"),
        num_key_value_heads=4,
        head_dim=256,
        sliding_window=window,
    )


def _mimo() -> Family:
    return Family(
        layouts.mimo,
        attention.mimo,
        handles=("attention_chunk_size",),
        window=("sliding_window_size", "sliding_window"),
        num_key_value_heads=4,
        head_dim=192,
        v_head_dim=128,
        sliding_window=129,
    )


def _grouped(
    layout: layouts.Layout = layouts.full,
    state: recurrent.Recurrent | None = None,
    *,
    kv_heads: int | None = None,
    **more: Any,
) -> Family:
    if kv_heads is not None:
        more["num_key_value_heads"] = kv_heads
    return Family(layout, attention.grouped, state, **more)


def _qwen(layout: layouts.Layout, kv_heads: int, bound: int = 28, **more: int) -> Family:
    return _grouped(
        layout, None, kv_heads=kv_heads, sliding_window=4096, max_window_layers=bound, **more
    )


def _delta_net(kv_heads: int, layout: layouts.Layout = layouts.delta_net, **more: Any) -> Family:
    return _grouped(
        layout,
        recurrent.delta_net,
        kv_heads=kv_heads,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        **more,
    )


def _qwen4(index_heads: int | None = None) -> Family:
    sizes = {"indexer_head_dim": 256, "indexer_compress_ratio": 4, "indexer_n_heads": index_heads}
    return _delta_net(
        2,
        layouts.qwen4,
        indexer=indexers.qwen4,
        rest=rests.qwen4,
        hc_count=4,
        **(sizes if index_heads else {}),
    )


FAMILIES = {
    "afmoe": _grouped(
        layouts.full_every(4, "global_attn_every_n_layers"), head_dim=128, sliding_window=1024
    ),
    "apertus": _grouped(),
    "arcee": _grouped(),
    "bailing_moe": _grouped(),
    "beam": _grouped(layouts.listed, kv_heads=8, head_dim=128, sliding_window=512),
    "cohere": _grouped(),
    "cohere2": _grouped(layouts.full_every(4, "sliding_window_pattern"), sliding_window=4096),
    "cohere2_moe": _grouped(layouts.cohere2_moe, head_dim=128, sliding_window=4096),
    "deepseek_vl_v2_text": Family(layouts.full, attention.deepseek_ocr),
    "ernie4_5": _grouped(kv_heads=2, head_dim=128),
    "ernie4_5_moe": _grouped(kv_heads=4),
    "ernie4_5_moe_vl": _grouped(kv_heads=4),
    "exaone4": _grouped(layouts.exaone4, kv_heads=32, sliding_window=4096),
    "exaone_moe": _grouped(layouts.exaone4, kv_heads=32, sliding_window=4096),
    "flint": _grouped(layouts.listed, kv_heads=4, head_dim=128, sliding_window=513),
    "gemma": _grouped(kv_heads=16, head_dim=256),
    "gemma2": _grouped(layouts.full_every(2), kv_heads=4, head_dim=256, sliding_window=4096),
    # Google's own Gemma 3 files leave out even the main sizes where they equal the defaults.
    "gemma3_text": _grouped(
        layouts.full_every(6, "sliding_window_pattern"),
        kv_heads=4,
        head_dim=256,
        sliding_window=4096,
        num_attention_heads=8,
        num_hidden_layers=26,
    ),
    "gemma4_text": _gemma4(512),
    "gemma4_unified_text": _gemma4(1024),
    "glm": _grouped(kv_heads=2, head_dim=128),
    "glm4": _grouped(kv_heads=2, head_dim=128),
    "glm4_moe": _grouped(kv_heads=8),
    "glm4v_moe_text": _grouped(kv_heads=8),
    "glm4v_text": _grouped(kv_heads=2),
    "glm_ocr_text": _grouped(kv_heads=8),
    "gpt2": Family(layouts.gpt2, attention.ungrouped),
    "gpt_neox": Family(layouts.full, attention.ungrouped),
    "gpt_oss": _grouped(layouts.full_every(2), kv_heads=8, head_dim=64, sliding_window=128),
    "granite": _grouped(),
    "granitemoe": _grouped(),
    "hunyuan_v1_dense": _grouped(),
    "hunyuan_v1_moe": _grouped(),
    "hunyuan_vl_text": Family(layouts.full, attention.hunyuan_vl),
    "hy_v3": _grouped(kv_heads=8, head_dim=128),
    "inkling_text": _inkling(
        layouts.inkling, first=True, swa_num_key_value_heads=16, swa_head_dim=128
    ),
    "inkling2_text": _inkling(layouts.inkling),
    "inkling2_loop_text": _inkling(layouts.inkling_loop),
    "iquest_q1": _grouped(layouts.iquest, kv_heads=8, head_dim=128, sliding_window=4096),
    "k2_horizon": _grouped(),
    "laguna": _grouped(layouts.full_unless_listed, kv_heads=8, head_dim=128, sliding_window=512),
    "llama": _grouped(),
    "llama4_text": Family(
        layouts.llama4,
        handles=("attention_chunk_size",),
        window=("attention_chunk_size",),
        num_key_value_heads=8,
        head_dim=128,
        attention_chunk_size=8192,
    ),
    "mellum": _grouped(layouts.full_unless_listed, kv_heads=4, head_dim=128, sliding_window=1024),
    "mimo_v2": _mimo(),
    "mimo_v2_flash": _mimo(),
    "minicpm5_moe": _grouped(kv_heads=2, head_dim=128),
    "minimax_m3_vl_text": Family(
        layouts.indexed,
        handles=("index_head_dim",),
        indexer=indexers.minimax,
        num_key_value_heads=4,
        head_dim=128,
    ),
    "minimax_m2": _grouped(kv_heads=8, head_dim=128),
    "ministral": _grouped(layouts.mistral, kv_heads=8, sliding_window=4096),
    "ministral3": _grouped(layouts.windowed_if_set, kv_heads=8, head_dim=128),
    "mistral": _grouped(layouts.mistral, kv_heads=8, sliding_window=4096),
    "mixtral": _grouped(layouts.windowed_if_set, kv_heads=8),
    "muse_glimmer_text": _grouped(layouts.muse, kv_heads=2, head_dim=128, sliding_window=2048),
    "muse_spark_text": _grouped(layouts.muse, kv_heads=16, head_dim=64, sliding_window=2048),
    "nemotron": _grouped(),
    "olmo": _grouped(),
    "olmo2": _grouped(),
    "olmo3": _grouped(layouts.full_every(4), sliding_window=4096),
    "olmoe": _grouped(),
    "paddleocr_vl_text": _grouped(kv_heads=2, head_dim=128),
    "phi": _grouped(),
    "phi3": _grouped(layouts.windowed_if_set),
    "phi4mm": _grouped(layouts.windowed_if_set),
    "phimoe": _grouped(layouts.windowed_if_set, kv_heads=8),
    "plamo3": _grouped(
        layouts.full_every(8, "sliding_window_pattern"),
        kv_heads=4,
        head_dim=128,
        window=("window_size",),
        window_size=2048,
    ),
    "qwen2": _qwen(layouts.qwen, 32),
    "qwen2_5_vl_text": _qwen(layouts.qwen, 8, bound=80),
    "qwen2_vl_text": _qwen(layouts.qwen, 8, bound=80),
    "qwen2_moe": _qwen(layouts.qwen2_moe, 16),
    "qwen3": _qwen(layouts.qwen, 32, head_dim=128),
    "qwen3_moe": _qwen(layouts.windowed_if_on, 4),
    "qwen3_vl_moe_text": _grouped(kv_heads=16),
    "qwen3_vl_text": _grouped(kv_heads=32, head_dim=128),
    "seed_oss": _grouped(kv_heads=8, head_dim=128),
    "smollm3": _grouped(layouts.smollm3, kv_heads=4),
    "solar_open": _grouped(kv_heads=8, head_dim=128),
    "starcoder2": _grouped(layouts.windowed_if_set, kv_heads=2),
    "step3p5": Family(
        layouts.step3,
        attention.step3,
        handles=("per_layer_config",),
        num_key_value_heads=8,
        head_dim=128,
    ),
    "step5": Family(
        layouts.step5,
        attention.step3,
        handles=("sparse_config",),
        indexer=indexers.step5,
        rest=rests.step5,
        num_key_value_heads=8,
    ),
    # Latent attention.
    "deepseek_v2": _latent(),
    "deepseek_v3": _latent(),
    "deepseek_v32": _sparse(),
    "dots3_note_text": _sparse(
        layouts.dots3,
        indexers.in_every_layer,
        attention=attention.dots3,
        handles=("per_layer_config",),
        window=("sliding_window_size", "sliding_window"),
        sliding_window=512,
        index_head_dim=128,
        index_topk=2048,
    ),
    "glm_moe_dsa": _sparse(),
    "glm4_moe_lite": _latent(),
    "hy_v4": _sparse(layouts.hy_v4, indexers.hy_v4),
    "hy_v4_flash_text": _sparse(
        layouts.hy_v4_flash,
        indexers.hy_v4_flash,
        rest=rests.hy_v4_flash,
        sliding_window=512,
        index_head_dim=128,
        compressed_indexer_compress_ratio=4,
    ),
    "hy_v4_vl_text": _sparse(layouts.hy_v4, indexers.hy_v4),
    "kimi_k2": _latent(),
    "longcat_flash": _latent(layouts.longcat),
    "mistral4": _latent(kv_lora_rank=256),
    "mistral_large4_text": _sparse(layouts.mistral_large4, indexers.mistral),
    # Compressed attention.
    "deepseek_v4": _compressed(compressed.deepseek_v4),
    "deepseek_v41_text": _compressed(compressed.deepseek_v41),
    "ernie5_5_moe": _compressed(compressed.ernie5, handles=("kv_lora_rank",), rest=rests.ernie5),
    # With recurrent state.
    "bailing_hybrid": _latent(layouts.bailing(6), recurrent.bailing),
    "bailing_moe_v3_vl_text": _latent(layouts.bailing(5), recurrent.bailing),
    "bamba": _grouped(layouts.bamba, recurrent.bamba, kv_heads=8, mamba_n_heads=128),
    "falcon_h1": _grouped(
        layouts.falcon_h1, recurrent.falcon_h1, kv_heads=8, mamba_n_heads=128, mamba_d_ssm=1024
    ),
    "gigachat3_5": _latent(layouts.gigachat, recurrent.delta_net),
    "gigachat4": _sparse(layouts.gigachat, indexers.in_every_layer, recurrent.delta_net),
    "glm5_next_text": _sparse(
        layouts.glm5,
        indexers.glm5,
        recurrent.kimi_delta,
        rest=rests.glm5,
        qk_rope_head_dim=0,
        index_head_dim=128,
        index_kpool=16,
        linear_num_heads=64,
    ),
    "granitemoehybrid": _grouped(layouts.granite_hybrid, recurrent.bamba, mamba_n_heads=128),
    "interns2_mobius_text": _delta_net(kv_heads=2),
    "jamba": _grouped(layouts.jamba, recurrent.jamba, kv_heads=8),
    "kimi_k31_text": _sparse(
        layouts.kimi_linear,
        indexers.kimi,
        recurrent.kimi_delta,
        handles=("dsa_config",),
        linear_num_heads=32,
    ),
    "kimi_linear": _latent(layouts.kimi_linear, recurrent.kimi_delta, linear_num_heads=32),
    "lfm2": _grouped(layouts.lfm2, recurrent.short_conv, kv_heads=8),
    "lfm2_moe": _grouped(layouts.lfm2, recurrent.short_conv, kv_heads=8),
    "lfm3": _grouped(
        layouts.lfm3,
        recurrent.short_conv,
        kv_heads=4,
        head_dim=128,
        sliding_window=256,
        conv_L_cache=7,
    ),
    "mamba2": _grouped(layouts.mamba2, recurrent.mamba2, num_heads=128),
    "nemotron_h": Family(
        layouts.nemotron_h,
        attention.nemotron_h,
        recurrent.nemotron_h,
        num_key_value_heads=8,
        mamba_num_heads=128,
    ),
    "qwen3_5_moe_text": _delta_net(kv_heads=2),
    "qwen3_5_text": _delta_net(kv_heads=4),
    "qwen3_next": _delta_net(kv_heads=2),
    "qwen4_exp_text": _qwen4(),
    "qwen4_moe_text": _qwen4(index_heads=4),
    "qwen4_text": _qwen4(index_heads=16),
    # By architecture: their files name no type, or that of another model.
    "BailingMoeV2_5ForCausalLM": _latent(layouts.lightning, recurrent.lightning),
    "LongcatCausalLM": _sparse(layouts.longcat, indexers.longcat, qk_rope_head_dim=128),
    "LongcatFlashForCausalLM": _latent(layouts.longcat),
    "LongcatFlashNgramForCausalLM": _latent(layouts.longcat),
}

# Keys that change what is cached. One that is set is refused, unless the family `handles` it.
FEATURES = {
    "add_cross_attention": "cross attention",
    "attention_chunk_size": "chunked attention",
    "cross_attention_layers": "cross attention",
    "dsa_config": "a sparse-attention indexer",
    "enable_dsa": "a sparse-attention indexer",
    "index_head_dim": "a sparse-attention indexer",
    "index_topk": "a sparse-attention indexer",
    "is_encoder_decoder": "an encoder",
    "kv_lora_rank": "latent attention",
    "num_kv_shared_layers": "layers that share KV",
    "per_layer_config": "layers with settings of their own",
    "rswa_window": "a window over its output alone",
    "sparse_config": "a sparse-attention indexer",
    "use_bidirectional_attention": "bidirectional attention",
}
