"""Sizes a model's KV and recurrent state from its Hugging Face config, and downloads nothing.

`from_config` knows these values of `model_type`:

Full attention: apertus, arcee, bailing_moe, cohere, deepseek_vl_v2_text, ernie4_5, ernie4_5_moe,
    ernie4_5_moe_vl, gemma, glm, glm4, glm4_moe, glm4v_moe_text, glm4v_text, glm_ocr_text, gpt2,
    gpt_neox, granite, granitemoe, hunyuan_v1_dense, hunyuan_v1_moe, hunyuan_vl_text, hy_v3,
    k2_horizon, llama, minicpm5_moe, minimax_m2, nemotron, olmo, olmo2, olmoe, paddleocr_vl_text,
    phi, qwen3_vl_moe_text, qwen3_vl_text, seed_oss, solar_open.
Full or sliding window: afmoe, beam, cohere2, cohere2_moe, exaone4, exaone_moe, flint, gemma2,
    gemma3_text, gemma4_text, gemma4_unified_text, gpt_oss, iquest_q1, laguna, llama4_text, mellum,
    mimo_v2, mimo_v2_flash, ministral, ministral3, mistral, mixtral, muse_glimmer_text,
    muse_spark_text, olmo3, phi3, phi4mm, phimoe, plamo3, qwen2, qwen2_5_vl_text, qwen2_moe,
    qwen2_vl_text, qwen3, qwen3_moe, smollm3, starcoder2, step3p5.
Latent attention (MLA): deepseek_v2, deepseek_v3, glm4_moe_lite, kimi_k2, longcat_flash, mistral4.
Sparse attention: deepseek_v32, dots3_note_text, glm_moe_dsa, hy_v4, hy_v4_flash_text,
    hy_v4_vl_text, minimax_m3_vl_text, mistral_large4_text, step5.
Compressed attention: deepseek_v4, deepseek_v41_text, ernie5_5_moe.
Multimodal, sized by text_config: bailing_moe_v3_vl, cohere2_vision, deepseek_v41, deepseek_vl_v2,
    dots3_note, gemma3, gemma4, gemma4_unified, glm46v, glm4v, glm4v_moe, glm5_next, glm_ocr, glmga,
    hunyuan_vl, hy_v4_flash, hy_v4_vl, inkling2, inkling2_loop, inkling_mm_model, intern_s2_preview,
    interns1, interns2_mobius, internvl, internvl_chat, kimi_k25, kimi_k3, kimi_k31, lfm2_vl,
    lfm3_vl, llama4, llava, minicpmv4_6, minicpmv4_7, minimax_m3_vl, mistral3, mistral_large4,
    muse_glimmer, muse_spark, nemotron_h_omni, NemotronH_Nano_Omni_Reasoning_V3,
    NemotronH_Nano_VL_V2, paddleocr_vl, qwen2_5_vl, qwen2_vl, qwen3_5, qwen3_5_moe, qwen3_vl,
    qwen3_vl_moe, qwen4, qwen4_exp, qwen4_moe, step3p7, step5_vl, step_robotics.
Mamba-2: bamba, falcon_h1, granitemoehybrid, mamba2, nemotron_h.
Mamba-1: jamba.
Gated delta net: gigachat3_5, gigachat4, interns2_mobius_text, qwen3_5_moe_text, qwen3_5_text,
    qwen3_next, qwen4_exp_text, qwen4_moe_text, qwen4_text.
Delta attention, with MLA: bailing_hybrid (Ling 3), bailing_moe_v3_vl_text, glm5_next_text,
    kimi_k31_text, kimi_linear.
Short convolution: inkling2_loop_text, inkling2_text, inkling_text, lfm2, lfm2_moe, lfm3.
Known by `architectures`: BailingMoeV2_5ForCausalLM (Ling 2), LongcatCausalLM,
    LongcatFlashForCausalLM, LongcatFlashNgramForCausalLM.
"""

from kvpool.models._spec import ModelSpec, from_config

__all__ = ["ModelSpec", "from_config"]
