"""Every point at which kvpool touches SGLang."""

import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from kvpool.integrations._engine.hooks import Hook, apply_hooks
from kvpool.integrations.sglang._watch.handlers import Handlers
from kvpool.integrations.sglang._watch.shadows import Shadows
from kvpool.integrations.sglang._watch.stages import Stages
from kvpool.shadow import ShadowPool

_ALLOCATION = "sglang.srt.mem_cache.allocation:"
_COMMON = "sglang.srt.mem_cache.common:"
_STORAGE = "sglang.srt.mem_cache.static_kv_storage:StaticKVStorage."
_PREALLOC = "sglang.srt.disaggregation.decode:DecodePreallocQueue."
_TRANSFER = "sglang.srt.disaggregation.decode:DecodeTransferQueue."
_DISAGGREGATION = "sglang.srt.disaggregation.utils:"
_COMPONENTS = "sglang.srt.managers.scheduler_components."
_BEAMS = "sglang.srt.beam_search.coordinator:BeamCoordinator."


def table(scheduler: Any, shadows: Shadows) -> Iterator[Hook]:
    on, kv = Handlers(scheduler, shadows), scheduler.token_to_kv_pool_allocator
    role = scheduler.disaggregation_mode.value

    yield Hook("scheduler.run_event_loop", "", on.serve)
    yield Hook("scheduler.increment_scheduler_iterations", "", on.step)
    yield Hook("scheduler.process_batch_result", "batch result", on.result)
    yield Hook(_BEAMS + "validate_and_init", "self req", on.refuse_beams)

    yield Hook(_ALLOCATION + "alloc_for_extend", "batch", on.extend)
    yield Hook(_ALLOCATION + "alloc_for_decode", "batch token_per_req", on.decode)
    speculation = "tree_cache req_to_token_pool reqs req_pool_indices cur_kv_lens cur_kv_lens_cpu"
    yield Hook(_ALLOCATION + "alloc_for_spec_decode", speculation, on.speculate)
    yield Hook(_COMMON + "release_kv_cache", "req", on.for_request(0))
    yield Hook("tree.checkpoint_into_tree", "req", on.for_request(0))
    yield Hook("tree.insert", "params", on.insert)
    yield Hook("tree._apply_eviction_result", "result", on.for_tree)
    yield Hook("tree._apply_cache_action", "action", on.tree_action)

    yield Hook("rows.alloc", "reqs", on.alloc_rows)
    yield Hook("rows.free", "req", on.free_row)
    yield Hook("rows.clear", "", on.clear(shadows.rows))

    full = kv.full_attn_allocator if kv.has_window_pool else kv
    yield from _allocations(on, "full", full, shadows.kv)
    yield Hook("full.free", "free_index", on.free(shadows.kv, shadows.freed_tokens))
    yield Hook("full.free_group_end", "", on.already_told)
    if _is_paged(full):
        yield Hook("full.free_page_ids", "page_ids", on.free(shadows.kv, shadows.release))
    if shadows.window is not None:
        yield from _allocations(on, "window", kv.swa_attn_allocator, shadows.window)
        yield Hook("kv.free_swa", "free_index", on.free_window)
        yield Hook("kv.free_swa_segment", "free_index start_pos", on.free_window_segment)
        yield Hook(_STORAGE + "advance", "self req", on.for_request(1))

    if kv.state is not None:
        yield Hook("mamba.alloc", "need_size", on.alloc(shadows.mamba))
        yield Hook("mamba.free", "free_index", on.free(shadows.mamba, shadows.release))
        yield Hook("mamba.alloc_group_end", "", on.already_told)
        yield Hook("mamba.clear", "", on.clear(shadows.mamba))
        yield Hook("state.acquire", "table reqs rows", on.admit_states)
        yield Hook("state.release", "table req", on.for_request(1))
        yield Hook("tree.match_prefix", "params", on.match)
        for name in ("take_tracking_slot", "release_tracking_slot", "release_state_slot"):
            yield Hook(_STORAGE + name, "self req", on.for_request(1))

    if role != "null":
        yield Hook("metadata.alloc", "", on.alloc_buffer)
        yield Hook("metadata.free", "free_index", on.free_buffer)
        yield Hook(_DISAGGREGATION + "record_network_transfer", "storage req", on.transfers.begin)
    if role == "prefill":
        yield Hook("scheduler._apply_deferred_frees", "req", on.for_request(0))
        if _has_peers(scheduler):
            yield Hook("peers.awaits_dequeued_chunk", "bootstrap_room", on.transfers.awaits_chunk)
    if role == "decode":
        if _has_peers(scheduler):
            lost = on.transfers.peer_lost
            yield Hook("peers._handle_node_failure", "failed_bootstrap_addr", lost)
        yield Hook(_PREALLOC + "_pre_alloc", "self req", on.for_request(1))
        yield Hook(_PREALLOC + "_pre_alloc_host", "self decode_req", on.receive_on_host)
        yield Hook(_TRANSFER + "move_transferred_with_outcomes", "self", on.end_transfers)
        for name in ("backup_kv_cache", "restore_kv_cache", "start_restore_kv_cache"):
            yield Hook(_COMMON + name, "req", on.backup)
        yield Hook(_COMMON + "discard_kv_cache_backup", "req", on.backup)

    if scheduler.pp_group.world_size > 1:
        stages = Stages(scheduler, shadows.watch)
        receiver = _COMPONENTS + "request_receiver:SchedulerRequestReceiver._pull_raw_reqs"
        retirer = _COMPONENTS + "request_retirer:RequestRetirer.release"
        yield Hook(receiver, "self", stages.receive)
        yield Hook(retirer, "self req", stages.release)
        yield Hook("scheduler._pp_ingest_requests", "", stages.ingest)
        yield Hook("scheduler._pp_send_reqs_to_next_stage", "recv_reqs", stages.send)


def _allocations(on: Handlers, root: str, allocator: Any, pool: ShadowPool) -> Iterator[Hook]:
    alloc = on.alloc(pool)
    yield Hook(f"{root}.alloc", "need_size", alloc)
    yield Hook(f"{root}.clear", "", on.clear(pool))
    if _is_paged(allocator):
        yield Hook(f"{root}.alloc_extend", "prefix_lens", alloc)
        yield Hook(f"{root}.alloc_decode", "seq_lens", alloc)


def _is_paged(allocator: Any) -> bool:
    return type(allocator).__name__ == "PagedTokenToKVPoolAllocator"


def _peers(scheduler: Any) -> Any:
    if scheduler.disaggregation_mode.value == "prefill":
        return scheduler.disagg_prefill_bootstrap_queue.kv_manager
    return scheduler.disagg_decode_prealloc_queue.kv_manager


def _has_peers(scheduler: Any) -> bool:
    """The `fake` back end moves nothing."""
    from sglang.srt.disaggregation.common.conn import CommonKVManager

    return isinstance(_peers(scheduler), CommonKVManager)


def apply(scheduler: Any, shadows: Shadows) -> None:
    """Wraps the allocators' own instances: SGLang drops its fused decode for a subclass."""
    kv = scheduler.token_to_kv_pool_allocator
    roots = {
        "scheduler": scheduler,
        "tree": scheduler.tree_cache,
        "rows": scheduler.req_to_token_pool,
        "kv": kv,
        "full": kv.full_attn_allocator if kv.has_window_pool else kv,
        "window": kv.swa_attn_allocator if kv.has_window_pool else None,
        "state": kv.state,
        "mamba": kv.state_slots,
    }
    if scheduler.disaggregation_mode.value != "null":
        roots["metadata"] = scheduler.req_to_metadata_buffer_idx_allocator
        roots["peers"] = _peers(scheduler)
    hooks = list(table(scheduler, shadows))
    apply_hooks("SGLang", hooks, roots)
    modules = (_ALLOCATION, _COMMON, _DISAGGREGATION)
    functions = [hook.target for hook in hooks if hook.target.startswith(modules)]
    _rebind([pkgutil.resolve_name(target) for target in functions])


def _rebind(hooked: list[Any]) -> None:
    """`from module import function` left the originals in SGLang's other modules."""
    by_original = {id(function.__wrapped__): function for function in hooked}
    for path, module in list(sys.modules.items()):
        if not path.startswith("sglang."):
            continue
        names = getattr(module, "__dict__", {})
        for name, value in list(names.items()):
            if id(value) in by_original:
                names[name] = by_original[id(value)]
