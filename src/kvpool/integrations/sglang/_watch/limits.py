"""What moves memory in ways that the hooks cannot follow."""

from collections.abc import Iterator
from typing import Any

from kvpool.integrations._engine.hooks import cannot_watch

# A subclass can allocate in ways of its own, so these are matched exactly.
_PLAIN = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
_CLASSES = {
    "token_to_kv_pool_allocator": (*_PLAIN, "SWATokenToKVPoolAllocator"),
    "req_to_token_pool": (
        "ReqToTokenPool",
        "HybridReqToTokenPool",
        "DecodeReqToTokenPool",
        "HybridMambaDecodeReqToTokenPool",
    ),
    "tree_cache": ("UnifiedRadixCache",),
}
_FLAGS = (
    "enable_unified_memory",
    "enable_hierarchical_cache",
    "enable_unified_cache_external_linker",
    "enable_hisparse",
    "enable_streaming_session",
    "enable_pd_role_switch",
    "disaggregation_decode_enable_offload_kvcache",
    "dllm_algorithm",
)


def require_supported(scheduler: Any) -> None:
    try:
        found = list(_options(scheduler)) or list(_pools(scheduler))
    except (AttributeError, ImportError) as error:
        raise cannot_watch("SGLang", f"its configuration cannot be read ({error})") from error
    if found:
        raise cannot_watch("SGLang", f"it does not follow {', '.join(found)}")


def _options(scheduler: Any) -> Iterator[str]:
    for flag in _FLAGS:
        if getattr(scheduler.server_args, flag):
            yield "--" + flag.replace("_", "-")
    for field, known in _CLASSES.items():
        if (name := type(getattr(scheduler, field)).__name__) not in known:
            yield f"a {field} of class {name}"


def _pools(scheduler: Any) -> Iterator[str]:
    from sglang.srt.layers.cp.base import is_cp_sharded_padded

    allocator, tree = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
    if is_cp_sharded_padded() or allocator.page_size != tree.page_size:
        yield "KV that is sharded by context parallelism"
    if tree.cache_controller is not None and not tree.disable:
        yield "a radix tree with a host tier"
    if scheduler.uocr_runtime is not None:
        yield "Unlimited-OCR's document reuse"
    parts = [allocator]
    if allocator.has_window_pool:
        parts = [allocator.full_attn_allocator, allocator.swa_attn_allocator]
        if allocator.swa_req_ring:
            yield "a sliding window that is a ring for each request"
        if (name := type(parts[0]).__name__) not in _PLAIN:
            yield f"window pages from a {name}"
    if scheduler.req_to_token_pool._aux_cache is not None:
        yield "a model that keeps KV pages of its own"
    elif any(part.available_size() < part.size - part.size % part.page_size for part in parts):
        yield "KV pages that were allocated during start-up"
    if allocator.state is not None:
        if allocator.state.ckpt_pool is not None:
            yield "quantized Mamba checkpoints"
        if (name := type(allocator.state.slots).__name__) != "MambaSlotAllocator":
            yield f"Mamba slots from a {name}"
