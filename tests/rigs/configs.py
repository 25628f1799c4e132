"""Tiny settings for every model type that kvpool can size."""

# Sizes differ from each other, so that taking the wrong key shows.
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 7}
SMALL = {
    "vocab_size": 32,
    "vocab_size_per_layer_input": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "shared_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "num_experts": 2,
    "num_local_experts": 2,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "num_experts_per_token": 1,
    "n_group": 1,
    "topk_group": 1,
    "chunk_size": 4,
    "mamba_chunk_size": 4,
}
HEADS = {"num_key_value_heads": 2, "head_dim": 24}
WINDOW = {**HEADS, "sliding_window": 5}
QWEN = {**WINDOW, "use_sliding_window": True, "max_window_layers": 3}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 20, "qk_rope_head_dim": 8, "q_lora_rank": 16}
MAMBA = {**HEADS, "mamba_n_heads": 8, "mamba_d_state": 6, "mamba_n_groups": 2, "mamba_d_conv": 3}
DELTA = {
    **HEADS,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "full_attention_interval": 3,
}
GEMMA4 = {**WINDOW, "global_head_dim": 32, "num_global_key_value_heads": 1}
KIMI = {"kda_layers": [1, 2, 3, 5, 6], "full_attn_layers": [4, 7], "num_heads": 3, "head_dim": 8}
CONV_LAYERS = ["conv", "full_attention"] * 3 + ["conv"]
MIXED = ["full_attention", "sliding_attention", "sliding_attention"] * 2 + ["full_attention"]
LONGCAT = {"num_layers": 3, "num_hidden_layers": 6, "head_dim": 8, "zero_expert_num": 1}
LONGCAT |= {"num_experts_per_tok": 2}  # with one, transformers 5.17 fails by itself

CASES = [
    *((name, HEADS) for name in ("cohere", "gemma", "glm", "glm4", "glm4_moe", "granite")),
    *((name, HEADS) for name in ("granitemoe", "llama", "minimax_m2", "olmo", "olmo2", "phi")),
    *((name, HEADS) for name in ("qwen3_vl_text", "qwen3_vl_moe_text", "seed_oss")),
    *((name, WINDOW) for name in ("cohere2", "gemma2", "gemma3_text", "gpt_oss", "ministral")),
    *((name, WINDOW) for name in ("ministral3", "mistral", "mixtral", "olmo3", "phi3", "phimoe")),
    *((name, QWEN) for name in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")),
    *((name, MLA) for name in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")),
    *((name, DELTA) for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")),
    *(
        (name, HEADS)
        for name in ("apertus", "arcee", "ernie4_5", "hunyuan_v1_dense", "hunyuan_v1_moe")
    ),
    ("ernie4_5_moe", {"num_key_value_heads": 2, "moe_num_experts": 2}),
    ("exaone4", WINDOW),
    ("olmoe", {"num_key_value_heads": 2}),
    ("starcoder2", WINDOW),
    ("gpt2", {}),
    ("gpt_neox", {}),
    ("gemma4_text", GEMMA4),
    ("gemma4_text", {**GEMMA4, "attention_k_eq_v": True}),
    ("gemma4_text", {**GEMMA4, "num_hidden_layers": 9, "num_kv_shared_layers": 2}),
    ("bamba", {**MAMBA, "attn_layer_indices": [1, 4]}),
    ("falcon_h1", {**MAMBA, "mamba_d_ssm": 96}),
    ("granitemoehybrid", {**MAMBA, "layer_types": ["mamba", "attention"] * 3 + ["mamba"]}),
    ("jamba", {**HEADS, "attn_layer_period": 3, "attn_layer_offset": 1}),
    ("kimi_linear", {**MLA, "linear_attn_config": KIMI}),
    ("lfm2", {**HEADS, "full_attn_idxs": [2, 5]}),
    ("lfm2_moe", {**HEADS, "layer_types": CONV_LAYERS}),
    ("mamba2", {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 6}),
    ("nemotron_h", {**HEADS, "hybrid_override_pattern": "M*M-EM*", "mamba_num_heads": 16}),
    *((name, HEADS) for name in ("hy_v3", "minicpm5_moe", "nemotron", "solar_open")),
    *((name, {**WINDOW, "layer_types": MIXED}) for name in ("beam", "flint", "laguna", "mellum")),
    ("afmoe", {**WINDOW, "global_attn_every_n_layers": 3}),
    ("bailing_hybrid", {**MLA, "head_dim": 12, "num_hidden_layers": 6, "layer_group_size": 3}),
    ("cohere2_moe", {**WINDOW, "first_k_dense_replace": 2}),
    ("exaone_moe", WINDOW),
    ("gemma4_unified_text", {**GEMMA4, "attention_k_eq_v": True}),
    ("lfm3", {**WINDOW, "layer_types": ["conv", *MIXED[:5], "conv"]}),
    ("longcat_flash", {**MLA, **LONGCAT}),
]

INDEXER = {**MLA, "index_head_dim": 12, "index_n_heads": 2, "index_topk": 2}
SPARSE = {"sparse_attention_freq": [0, 1, 1, 0, 1, 1, 1], "sparse_index_dim": 24}
SPARSE |= {"sparse_num_index_heads": HEADS["num_key_value_heads"]}
M_ROPE = {
    **QWEN,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]},
}
THREE_AXES = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {**M_ROPE["rope_parameters"], "partial_rotary_factor": 1.0},
}
STEP = {
    "num_attention_groups": 2,
    "head_dim": 24,
    "sliding_window": 5,
    "num_nextn_predict_layers": 1,
}
QWEN4 = {**DELTA, "head_dim": 16, "hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1}
QWEN4 |= {"indexer_head_dim": 24, "indexer_budget": 8, "indexer_compress_ratio": 2}
GLM5 = {**INDEXER, "qk_rope_head_dim": 0, "index_kpool": 2, "linear_num_heads": 3}
DOTS = {**INDEXER, "sliding_window_size": 5, "qk_nope_head_dim": 8, "head_dim": 16}
DOTS |= {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_kv_lora_rank": 28}
DOTS |= {"swa_q_lora_rank": 16, "swa_head_dim": 16, "swa_qk_nope_head_dim": 12}
# Unlike vLLM, transformers keeps a narrower latent in layers without rotation.
LARGE4 = {**INDEXER, "no_rope_layers": [1] * 7, "kv_source_layers": [0, 1, 2, 3, 4, 5, 3]}
LARGE4 |= {"indexer_types": ["full"] * 4 + ["shared"] * 3}
HY_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
INKLING = {**HEADS, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 16}
INKLING |= {"sliding_window_size": 5, "d_rel": 4, "rel_extent": 8, "unpadded_vocab_size": 32}
INKLING |= {"local_layer_ids": [0, 1, 2, 3, 4, 6]}
LOOP = {"core_start": 3, "core_end": 6, "num_passes": 3, "gate_rank": 4, "is_varloop": False}
# These can be sized, and the transformers integration refuses them.
SIZED_ONLY = [
    ("deepseek_v32", INDEXER),
    ("glm_moe_dsa", {**INDEXER, "index_topk_freq": 3}),
    ("glm_moe_dsa", {**INDEXER, "index_topk_pattern": "FSFFSSF"}),
    ("llama4_text", {**HEADS, "attention_chunk_size": 5, "intermediate_size_mlp": 16}),
    ("mimo_v2_flash", {**WINDOW, "num_key_value_heads": 1, "v_head_dim": 8}),
    ("minimax_m3_vl_text", {**HEADS, "rotary_dim": 8, "sparse_attention_config": SPARSE}),
    ("hy_v4", INDEXER),
    ("hy_v4_vl_text", {**INDEXER, "rope_parameters": HY_AXES}),
    *((name, QWEN4) for name in ("qwen4_exp_text", "qwen4_moe_text", "qwen4_text")),
    ("glm5_next_text", {**GLM5, "linear_head_dim": 8}),
    ("dots3_note_text", DOTS),
    ("mistral_large4_text", LARGE4),
    *((name, INKLING) for name in ("inkling_text", "inkling2_text")),
    ("inkling2_loop_text", {**INKLING, "n_layers_per_attn_res_block": 3, "loop_config": LOOP}),
    ("mistral4", MLA),
    ("muse_glimmer_text", WINDOW),
    ("muse_spark_text", {**WINDOW, "moe_hidden_size": 16}),
    *((name, THREE_AXES) for name in ("glm4v_text", "glm4v_moe_text", "glm_ocr_text")),
    *((name, THREE_AXES) for name in ("hunyuan_vl_text", "paddleocr_vl_text")),
    ("qwen2_vl_text", M_ROPE),
    ("qwen2_5_vl_text", M_ROPE),
    ("step3p5", {**STEP, "layer_types": ["full_attention", "sliding_attention"] * 4}),
]
