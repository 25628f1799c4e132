"""Multimodal types, whose images become ordinary tokens of a language model."""

# Each with its `text_config`'s default type.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_linear",
    "llama4": "llama4_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "step3p7": "step3p5",
}
# More of them, which the transformers integration does not run. None: the file must name the type.
SIZED_WRAPPERS = {
    "NemotronH_Nano_Omni_Reasoning_V3": "nemotron_h",
    "NemotronH_Nano_VL_V2": "nemotron_h",
    "bailing_moe_v3_vl": "bailing_moe_v3_vl_text",
    "cohere2_vision": "cohere2",
    "deepseek_v41": "deepseek_v41_text",
    "deepseek_vl_v2": "deepseek_vl_v2_text",
    "dots3_note": "dots3_note_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm46v": "glm4v_text",
    "glm4v": "glm4v_text",
    "glm4v_moe": "glm4v_moe_text",
    "glm5_next": "glm5_next_text",
    "glm_ocr": "glm_ocr_text",
    "glmga": "glm4v_text",
    "hunyuan_vl": "hunyuan_vl_text",
    "hy_v4_flash": "hy_v4_flash_text",
    "hy_v4_vl": "hy_v4_vl_text",
    "inkling2": "inkling2_text",
    "inkling2_loop": "inkling2_loop_text",
    "inkling_mm_model": "inkling_text",
    "intern_s2_preview": None,
    "interns1": None,
    "interns2_mobius": "interns2_mobius_text",
    "internvl": "qwen2",
    "internvl_chat": None,
    "kimi_k31": "kimi_k31_text",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "llava": "llama",
    "minicpmv4_6": "qwen3_5_text",
    "minicpmv4_7": "qwen3_5_text",
    "mistral_large4": "mistral_large4_text",
    "muse_glimmer": "muse_glimmer_text",
    "muse_spark": "muse_spark_text",
    "nemotron_h_omni": "nemotron_h",
    "paddleocr_vl": "paddleocr_vl_text",
    "qwen4": "qwen4_text",
    "qwen4_exp": "qwen4_exp_text",
    "qwen4_moe": "qwen4_moe_text",
    "step5_vl": "step5",
    "step_robotics": "qwen3",
}
# Those whose files may have the language model's keys at the top.
FLAT = {"deepseek_v41", "dots3_note", "glm5_next", "hunyuan_vl", "hy_v4_flash", "hy_v4_vl"}
FLAT |= {"paddleocr_vl", "qwen2_5_vl", "qwen2_vl", "qwen4", "qwen4_exp", "qwen4_moe"}
# Those whose loaders ignore the type that `text_config` names.
FIXED = {"bailing_moe_v3_vl", "deepseek_vl_v2", "hy_v4_flash", "kimi_k31"}
FIXED |= {"inkling2", "inkling2_loop", "inkling_mm_model"}
