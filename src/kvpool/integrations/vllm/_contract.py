"""All that kvpool needs from vLLM, beside the names that `_vllm` imports.

`make vllm-contract VERSION=...` holds any release against this, and lists what has moved.
"""

VERSION = "0.36"

# For each of vLLM's classes: the fields that are read or set, and the methods that are called,
# overridden or hooked, each with the parameters that it must start with.
MEMBERS = {
    "v1.core.sched.scheduler.Scheduler": """
        __init__(vllm_config) add_request(request) schedule() shutdown() has_requests() make_stats()
        _preempt_request(request) _free_request(request,delay_free_blocks) _free_blocks(request)
        _free_request_blocks(request) _connector_finished(request) _handle_stopped_request(request)
        _update_from_kv_xfer_finished(kv_connector_output) _update_waiting_for_remote_kv(request)
        _update_request_as_session(session,update) update_from_output()
        _mamba_block_aligned_split(request,num_new_tokens,num_new_local_computed_tokens)
        vllm_config cache_config kv_cache_config kv_cache_manager connector ec_connector block_size
        requests running waiting kv_holding_waiting async_kv_waiting reset_preempted_req_ids
        deferred_frees defer_block_free sched_step_seq failed_recving_kv_req_ids
        grammar_compile_error_reqs num_spec_tokens num_hash_lookahead_tokens prefix_replay_tokens
        prefill_chunk_alignment _kv_transfer_req_ids
    """,
    "v1.request.Request": """
        is_finished() get_max_cache_hit_length(bound) request_id status num_tokens num_prompt_tokens
        num_computed_tokens num_in_flight_tokens num_preemptions shared_prefix_boundary
        prefix_cache_hit_limit all_token_ids _all_token_ids prompt_embeds prompt_is_token_ids
        mm_features lora_request cache_salt block_hashes _block_hasher session_id
        kv_cache_report_mode drop_stale_output num_stale_output_tokens has_failed_kv_load
    """,
    "lora.request.LoRARequest": "lora_name lora_path lora_int_id load_inplace adapter_id name",
    "v1.engine.core.EngineCore": """
        add_lora(lora_request) remove_lora(lora_id) set_weight_version(weight_version)
        get_weight_version() collective_rpc(method) scheduler
    """,
    "v1.worker.gpu_worker.Worker": "model_runner",
    "v1.worker.gpu.model_runner.GPUModelRunner": """
        finish_requests(scheduler_output) kv_cache_config kv_caches_by_layer
    """,
    "v1.kv_cache_interface.KVCacheTensor": "layers block_stride",
    "v1.kv_cache_interface.KVCacheConfig": """
        num_blocks kv_cache_groups prefix_cache_retention_interval needs_kv_cache_zeroing
        hisparse_host_num_blocks kv_cache_tensors
    """,
    "v1.kv_cache_interface.KVCacheGroup": """
        manager_cls manager_config block_size dcp_sharded kv_cache_specs prefix_cacheable
        prefix_replay_tokens sliding_window_reach
    """,
    "v1.metrics.stats.SchedulerStats": "num_kv_fetch_reqs_by_stage",
    "v1.metrics.loggers.StatLoggerManager": "record(scheduler_stats)",
    "engine.arg_utils.EngineArgs": "create_engine_config() scheduler_cls",
    "distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1": """
        bind_kv_cache_manager(kv_cache_manager) bind_gpu_block_pool(gpu_block_pool)
        update_connector_output() _kv_transfer_config _kv_cache_config
    """,
    "distributed.kv_transfer.kv_connector.v1.mooncake_store.scheduler.MooncakeStoreScheduler": """
        enable_partial_hash_hits
    """,
    "distributed.kv_transfer.kv_connector.v1.multi_connector.MultiConnector": "_connectors",
    # For the watcher alone.
    "v1.core.kv_cache_manager.KVCacheManager": """
        allocate_slots(request) remove_skipped_blocks(request_id) take_mamba_prefill_checkpoints()
        get_blocks(request_id) block_pool coordinator
    """,
    "v1.core.kv_cache_coordinator.KVCacheCoordinator": """
        free(request) pop_blocks_for_free(request) single_type_managers
    """,
    "v1.core.single_type_kv_cache_manager.SingleTypeKVCacheManager": """
        block_pool req_to_blocks _pending_cow_copies
    """,
    "v1.core.block_pool.BlockPool": """
        get_new_blocks(num_blocks) touch(blocks) free_blocks(ordered_blocks)
        unpin_blocks(blocks,on_reuse) get_num_free_blocks() blocks
    """,
    "v1.core.kv_cache_utils.KVCacheBlock": """
        block_id ref_cnt is_null block_hash block_hash_num_tokens
    """,
    "distributed.ec_transfer.ec_connector.base.ECConnectorBase": "request_finished(request)",
}

# The arguments with which vLLM makes its cache manager.
MANAGER_OPTIONS = """
    max_model_len max_in_flight_tokens enable_caching num_hash_lookahead_tokens collect_stats
    enable_kv_cache_events dcp_world_size scheduler_block_size hash_block_size metrics_collector
    watermark enable_mamba_shared_prefix_checkpoint
"""

# The kinds of cache group that are served, and their parameters, which are all accounted for.
GROUP_PARAMETERS = {
    "FullAttentionManager": "",
    "SlidingWindowManager": """
        sliding_window extra_retained_tokens bounded_replay rebuilt_by_replay same_step_hits
    """,
    "DFlashSlidingWindowManager": "num_speculative_tokens max_in_flight_steps num_lookahead_tokens",
    "ChunkedLocalAttentionManager": "attention_chunk_size",
    "CircularBufferManager": "",
    "MambaManager": """
        enable_prefix_caching num_speculative_blocks num_prefill_checkpoint_blocks
        prefill_checkpoint_alignment prefill_chunk_alignment
    """,
}

# Of vLLM's own connectors, beside MultiConnector.
CONNECTORS = (
    *("NixlPullConnector", "OffloadingConnector", "MooncakeStoreConnector"),
    *("ExampleConnector", "DecodeBenchConnector"),
)
# These are served only as they are, and with these options: each at any value, or at the one given.
CONNECTOR_OPTIONS = {
    "OffloadingConnector": """
        cpu_bytes_to_use offload_prompt_only blocks_per_chunk block_size sync_load_budget_bytes
        store_trigger store_threshold max_tracker_size eviction_policy spec_name=CPUOffloadingSpec
    """,
    "MooncakeStoreConnector": """
        save_decode_cache enable_lookup lookup_async lookup_timeout_s lookup_rpc_port cache_prefix
        load_async=True
    """,
}
# Their own connectors have not run. LMCache's also reads the hashes of vLLM's blocks.
REFUSED_PACKAGES = "lmcache", "mooncake"

# The workers' methods after which KV from before is of other weights.
WEIGHT_UPDATES = "finish_weight_update", "reload_weights"

# Every cache and scheduler setting is either here or refused below. A new one is refused unless it
# has its default. In each first paragraph are those that bear on blocks, which the tests vary.
SERVED_SETTINGS = {
    "cache_config": """
        block_size mamba_block_size enable_prefix_caching prefix_cache_retention_interval
        prefix_match_unit swa_bounded_replay num_gpu_blocks_override

        user_specified_block_size kv_cache_layout gpu_memory_utilization cache_dtype
        is_attention_free sliding_window prefix_caching_hash_algo kv_cache_dtype_skip_layers
        sliding_window_cache_dtype mamba_page_size_padded skip_page_size_padded mamba_cache_dtype
        mamba_ssm_cache_dtype replayssm_buffer_len num_gpu_blocks num_cpu_blocks
        effective_attention_block_size kv_cache_size_tokens kv_cache_max_concurrency hash_block_size
        cache_hit_alignment_tokens kv_sharing_fast_prefill kv_cache_memory_bytes
        enable_extensible_kv_cache kv_offloading_backend kv_offloading_size
        _block_size_resolved _extensible_kv_cache_resolved
    """,
    "scheduler_config": """
        max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
        max_num_inflight_kv_loads max_async_kv_loads_per_step long_prefill_token_threshold
        long_prefill_token_threshold_adaptive pp_microbatch_min_tokens enable_chunked_prefill policy
        disable_hybrid_kv_cache_manager scheduler_reserve_full_isl watermark
        cache_aware_admission_window cache_aware_admission_threshold async_scheduling
        async_scheduling_depth prefill_schedule_interval

        runner_type max_num_queued_reqs max_num_queued_tokens is_multimodal_model
        max_num_encoder_input_tokens encoder_cache_size disable_chunked_mm_input scheduler_cls
        prefill_hold_ttft_weight prefill_hold_max_wait stream_interval
    """,
}

# Each with the one value that is served, and why no other is.
REFUSED_SETTINGS = {
    "cache_config.enable_mamba_shared_prefix_checkpoint": (
        False,
        "--enable-mamba-shared-prefix-checkpoint needs hits inside a block",
    ),
    "cache_config.use_replayssm": (False, "--use-replayssm has not been run on kvpool's books"),
    "cache_config.use_kda_recoverssm": (False, "RecoverSSM has not been run on kvpool's books"),
    "scheduler_config.enable_prefill_hold": (
        False,
        "--enable-prefill-hold has not been run on kvpool's books",
    ),
    "parallel_config.decode_context_parallel_size": (1, "it has decode context parallelism"),
    "parallel_config.enable_fault_tolerance": (False, "fault tolerance reads vLLM's own blocks"),
    "parallel_config.prefill_context_parallel_size": (1, "it has prefill context parallelism"),
    "model_config.is_encoder_decoder": (False, "it has cross-attention"),
    "aux_output_config.enabled": (False, "auxiliary outputs are kept by vLLM's own blocks"),
    "observability_config.kv_cache_metrics": (
        False,
        "--kv-cache-metrics samples vLLM's own blocks",
    ),
    "kv_transfer_config.enable_kv_checksum": (
        False,
        "KV checksums have not been run on kvpool's books",
    ),
}


def members_of(cls: str) -> dict[str, list[str] | None]:
    """Each method's parameters, and None for a field."""
    (listed,) = [members for path, members in MEMBERS.items() if path.endswith(f".{cls}")]
    parts = [member.rstrip(")").partition("(") for member in listed.split()]
    return {name: names.replace(",", " ").split() if call else None for name, call, names in parts}


def parameters_of(method: str) -> str:
    cls, _, name = method.partition(".")
    return " ".join(members_of(cls)[name] or ())
