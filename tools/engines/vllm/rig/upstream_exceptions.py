"""vLLM's scheduler tests that do not pass, by reason."""

# On stock vLLM too.
NOT_OFFLINE = {
    "needs a config from the hub": ["test_streaming_lookahead_hashes_follow_recomputed_kv"],
    "needs the V2 model runner": [
        "test_async_scheduling_pp_allows_rescheduling_with_output_placeholders"
    ],
    "needs vLLM's conftest": ["test_encoder_cache_rejects_mismatched_embed_count"],
}

EXCEPTIONS = {
    "refused: auxiliary outputs": [
        "test_evicted_blocks_release_their_auxiliary_outputs_past_capacity",
        "test_hybrid_divergent_hit_fallback_is_capped_at_retained_auxiliary_outputs",
        "test_prefix_hit_is_capped_at_retained_auxiliary_outputs",
        "test_routed_experts_hashes_follow_scheduled_tokens",
        "test_routed_experts_prompt_start_at_prompt_end",
        "test_scheduler_reset_prefix_cache",
    ],
    "refused: cross-attention or chunked local attention": [
        "test_chunked_local_free_waits_for_in_flight_step",
        "test_cross_attn_blocks_not_over_allocated",
        "test_cross_attn_blocks_not_under_allocated",
        "test_cross_attn_zero_blocks_without_encoder_inputs",
        "test_variable_length_cross_attn_block_allocation",
    ],
    "refused: only HiSparse defers a load": [
        "test_abort_deferred_async_load_frees_after_inflight_step"
    ],
    "works on the hashes, blocks or coordinator of vLLM's own manager": [
        "test_async_recompute_blocks_not_cached_when_invalid",
        "test_cow_retentions_deferred_until_copy_step_processed",
        "test_hybrid_fa_deeper_hit_respects_connector_lookup_policy",
        "test_hybrid_per_group_hit_divergence_with_connector",
        "test_invalid_blocks_evicted_prevents_cache_pollution",
        "test_no_spurious_prefix_caching",
        "test_remote_prefill_lifecycle.py::test_basic_lifecycle",
        "test_scheduler_publishes_lookahead_blocks_at_allocation",
        "test_sync_fail_invalid_blocks_evicted",
    ],
    "expects a load to be cached before it has succeeded": [
        "test_kv_connector_basic[False]",
        "test_sync_load_failure_with_shared_blocks",
    ],
}
