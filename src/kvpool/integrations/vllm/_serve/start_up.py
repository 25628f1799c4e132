"""Turns `host_memory` into blocks, and gives every worker its share of them."""

import inspect
from collections import Counter
from typing import Any, NamedTuple

from kvpool._util import host_memory
from kvpool._util.text import format_bytes
from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._serve import worker


class HostSize(NamedTuple):
    blocks: int
    block_bytes: int  # over all workers


def require_memory(vllm_config: Any, wanted: int) -> None:
    """Before the weights load, if all workers are known to be on this machine."""
    parallel = vllm_config.parallel_config
    if parallel.nnodes == 1 and not parallel.use_ray:
        host_memory.require(wanted * parallel.data_parallel_size_local, "kvpool's host_memory")


def prepare_workers(vllm_config: Any, wanted: int) -> HostSize:
    engine = _engine_being_made()
    shares: list[tuple[str, int]] = engine.collective_rpc(worker.measure)
    block_bytes = sum(size for _, size in shares)
    if not block_bytes:
        raise ValueError("kvpool: this model has no KV cache to keep, so leave host_memory out")
    if wanted < block_bytes:
        raise ValueError(
            f"kvpool: host_memory is {format_bytes(wanted)}, and one block takes "
            f'{format_bytes(block_bytes)}: give it with its unit, as in "200GiB"'
        )
    blocks, by_machine = wanted // block_bytes, Counter[str]()
    for machine, size in shares:
        by_machine[machine] += blocks * size * vllm_config.parallel_config.data_parallel_size_local
    engine.collective_rpc(worker.install, args=(blocks, dict(by_machine)))
    return HostSize(blocks, block_bytes)


def announce(vllm_config: Any, device_blocks: int, host: HostSize) -> None:
    """vLLM counts the tokens of the longest requests that its blocks would hold."""
    tokens = vllm_config.cache_config.kv_cache_size_tokens
    _vllm.init_logger("vllm.kvpool").info(
        "kvpool: the device holds %s tokens, and the host %s in %s",
        f"{tokens:,}",
        f"{tokens * host.blocks // device_blocks:,}",
        format_bytes(host.blocks * host.block_bytes),
    )


def _engine_being_made() -> Any:
    """vLLM gives a scheduler no way to its workers, but makes it from a method of their engine."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), _vllm.EngineCore):
        frame = frame.f_back
    if frame is None:
        raise RuntimeError(
            "kvpool's host_memory needs workers: let vLLM's engine make the scheduler"
        )
    return frame.f_locals["self"]
