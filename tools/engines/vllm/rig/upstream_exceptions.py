"""vLLM's scheduler tests that do not pass, by reason."""

# On stock vLLM too.
NOT_OFFLINE = {
    "needs a config from the hub": ["test_streaming_lookahead_hashes_follow_recomputed_kv"],
    "needs vLLM's conftest": ["test_encoder_cache_rejects_mismatched_embed_count"],
}

EXCEPTIONS = {
    "refused: auxiliary outputs": [
        "test_evicted_blocks_release_their_auxiliary_outputs_past_capacity",
        "test_hybrid_divergent_hit_fallback_is_capped_at_retained_auxiliary_outputs",
        "test_kv_loaded_without_auxiliary_outputs_is_hit_before_emit_start",
        "test_prefix_hit_is_capped_at_retained_auxiliary_outputs",
        "test_routed_experts_hashes_follow_scheduled_tokens",
        "test_routed_experts_prompt_start_at_prompt_end",
        "test_scheduler_reset_prefix_cache",
    ],
    "refused: cross-attention": [
        "test_cross_attn_blocks_not_over_allocated",
        "test_cross_attn_blocks_not_under_allocated",
        "test_cross_attn_zero_blocks_without_encoder_inputs",
        "test_kv_allocation_failure_does_not_inflate_encoder_decoder_free_slots",
        "test_variable_length_cross_attn_block_allocation",
        "test_waiting_skip_does_not_inflate_encoder_decoder_free_slots",
    ],
    "refused: --prefix-match-unit on a hybrid; three cases without it read vLLM's own block pool": [
        "test_mamba_prefill_split_declarative_matrix",
        "test_priority_preemption_rolls_back_mamba_prefill_checkpoint",
    ],
    "refused: diffusion models": ["test_diffusion_scheduler_is_selected_by_default"],
    "refused: only HiSparse defers a load": [
        "test_abort_deferred_async_load_frees_after_inflight_step"
    ],
    "works on the hashes, blocks or coordinator of vLLM's own manager": [
        "test_async_recompute_blocks_not_cached_when_invalid",
        "test_cow_retentions_deferred_until_copy_step_processed",
        "test_hit_replays_window_without_reallocating",
        "test_hybrid_fa_deeper_hit_respects_connector_lookup_policy",
        "test_hybrid_per_group_hit_divergence_with_connector",
        "test_invalid_blocks_evicted_prevents_cache_pollution",
        "test_remote_prefill_lifecycle.py::test_basic_lifecycle",
        "test_sync_fail_invalid_blocks_evicted",
        "test_sync_load_failure",
        "test_sync_recompute_evicts_and_preempts_running_requests",
    ],
    "gives a lookahead to vLLM's hasher alone, and none to the scheduler": [
        "test_scheduler_publishes_lookahead_blocks_at_allocation"
    ],
    "fills the cache from a request that never runs": [
        "test_ec_connector_waits_for_embeddings_in_prefix_replay[128-False-True]"
    ],
    "expects a load to be cached before it has succeeded": [
        "test_kv_connector_basic[False]",
        "test_kv_connector_honors_skip_reading_prefix_cache[True]",
        "test_sync_load_failure_drops_in_flight_steps",
        "test_sync_load_failure_with_shared_blocks",
    ],
}
