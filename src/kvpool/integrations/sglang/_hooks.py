"""Every point at which kvpool touches SGLang."""

import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from kvpool.integrations._watch import Hook, apply_hooks
from kvpool.integrations.sglang._books import Books
from kvpool.integrations.sglang._events import Events

_ALLOCATION = "sglang.srt.mem_cache.allocation:"
_COMMON = "sglang.srt.mem_cache.common:"
_STORAGE = "sglang.srt.mem_cache.static_kv_storage:StaticKVStorage."
_PREALLOC = "sglang.srt.disaggregation.decode:DecodePreallocQueue."
_TRANSFER = "sglang.srt.disaggregation.decode:DecodeTransferQueue."
_BEAMS = "sglang.srt.beam_search.coordinator:BeamCoordinator."


def table(scheduler: Any, books: Books) -> Iterator[Hook]:
    on, kv = Events(books), scheduler.token_to_kv_pool_allocator
    role = scheduler.disaggregation_mode.value
    alloc = on.alloc(kv, books.kv, books.page_size)

    yield Hook("scheduler.run_event_loop", "", on.serve)
    yield Hook("scheduler.increment_scheduler_iterations", "", on.step)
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
    yield Hook("rows.clear", "", on.clear(books.rows))

    yield Hook("kv.alloc", "need_size", alloc)
    yield Hook("kv.free", "free_index", on.free(books.kv, books.page_size))
    yield Hook("kv.free_group_end", "", on.already_told)
    yield Hook("kv.clear", "", on.clear(books.kv))
    if type(kv).__name__ == "PagedTokenToKVPoolAllocator":
        yield Hook("kv.alloc_extend", "prefix_lens", alloc)
        yield Hook("kv.alloc_decode", "seq_lens", alloc)
        yield Hook("kv.free_page_ids", "page_ids", on.free(books.kv, 1))

    if kv.state is not None:
        yield Hook("mamba.alloc", "need_size", on.alloc(kv.state.slots, books.mamba, 1))
        yield Hook("mamba.free", "free_index", on.free(books.mamba, 1))
        yield Hook("mamba.alloc_group_end", "", on.already_told)
        yield Hook("mamba.clear", "", on.clear(books.mamba))
        yield Hook("state.acquire", "table reqs rows", on.admit_states)
        yield Hook("state.release", "table req", on.for_request(1))
        yield Hook("tree.match_prefix", "params", on.match)
        for name in ("take_tracking_slot", "release_tracking_slot", "release_state_slot"):
            yield Hook(_STORAGE + name, "self req", on.for_request(1))

    if role != "null":
        yield Hook("metadata.alloc", "", on.alloc_buffer)
        yield Hook("metadata.free", "free_index", on.free_buffer)
    if role == "prefill":
        yield Hook("scheduler._apply_deferred_frees", "req", on.for_request(0))
    if role == "decode":
        yield Hook(_PREALLOC + "_pre_alloc", "self req", on.for_request(1))
        yield Hook(_PREALLOC + "_pre_alloc_host", "self decode_req", on.receive_on_host)
        yield Hook(_TRANSFER + "move_transferred_with_outcomes", "self", on.end_transfers)
        for name in ("backup_kv_cache", "restore_kv_cache", "start_restore_kv_cache"):
            yield Hook(_COMMON + name, "req", on.backup)
        yield Hook(_COMMON + "discard_kv_cache_backup", "req", on.backup)


def apply(scheduler: Any, books: Books) -> None:
    """Wraps the allocators' own instances: SGLang drops its fused decode for a subclass."""
    kv = scheduler.token_to_kv_pool_allocator
    roots = {
        "scheduler": scheduler,
        "tree": scheduler.tree_cache,
        "rows": scheduler.req_to_token_pool,
        "kv": kv,
        "state": kv.state,
        "mamba": kv.state_slots,
    }
    if scheduler.disaggregation_mode.value != "null":
        roots["metadata"] = scheduler.req_to_metadata_buffer_idx_allocator
    hooks = list(table(scheduler, books))
    apply_hooks("SGLang", hooks, roots)
    functions = [hook.target for hook in hooks if hook.target.startswith((_ALLOCATION, _COMMON))]
    _rebind([pkgutil.resolve_name(target) for target in functions])


def _rebind(hooked: list[Any]) -> None:
    """`from module import function` left the originals in other modules."""
    by_original = {id(function.__wrapped__): function for function in hooked}
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name, value in list(names.items()):
            if id(value) in by_original:
                names[name] = by_original[id(value)]
