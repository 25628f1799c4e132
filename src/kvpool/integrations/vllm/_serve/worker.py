"""What runs in each of vLLM's workers: a copier, and the hook that gives it each step's plan."""

import functools
import os
from typing import Any, NamedTuple

import torch

import kvpool
from kvpool import _internal
from kvpool._util import host_memory
from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._serve.regions import regions

_GATHERED_BYTES = 32 << 20  # at a time, since vLLM has left little of the device free


class Copies(NamedTuple):
    """It travels as a field of vLLM's own plan for the step."""

    plan: kvpool.CopyPlan
    before_a_transfer: bool  # whether a connector is about to write blocks from outside the stream


class Share:
    """The bytes of each block that this worker keeps on the host.

    With latent attention every tensor-parallel rank has the same bytes. Then each keeps one slice
    of them, and the ranks put a loaded block together on the device.
    """

    def __init__(self, worker: Any) -> None:
        runner, ranks = worker.model_runner, worker.parallel_config.tensor_parallel_size
        if not hasattr(runner, "kv_caches_by_layer"):
            raise NotImplementedError(
                f"kvpool's host_memory cannot find the cache of a {type(runner).__name__}"
            )
        config = runner.kv_cache_config
        self.whole = regions(config, runner.kv_caches_by_layer) if config.kv_cache_tensors else []
        self.is_slice = (
            ranks > 1
            and _vllm.kv_cache_groups_tp_replicas(config.kv_cache_groups, ranks) == ranks
            and not any(region.shape[1] % ranks for region in self.whole)
        )
        rank = worker.rank % ranks
        self.own = [r.chunk(ranks, 1)[rank] for r in self.whole] if self.is_slice else self.whole

    def gather(self, loaded: bytes) -> None:
        blocks = torch.frombuffer(bytearray(loaded), dtype=torch.int32)
        blocks = blocks.to(self.whole[0].device, torch.int64, non_blocking=True)
        for whole, own in zip(self.whole, self.own, strict=True):
            for some in torch.split(blocks, max(_GATHERED_BYTES // whole.shape[1], 1)):
                whole[some] = _vllm.get_tp_group().all_gather(own[some], dim=1)


def measure(worker: Any) -> tuple[str, int]:
    """Its machine, and the bytes of its share of a block."""
    return os.uname().nodename, sum(region.shape[1] for region in Share(worker).own)


def install(worker: Any, host_blocks: int, by_machine: dict[str, int]) -> None:
    """`by_machine` has the host memory that all workers on each machine take together."""
    host_memory.require(by_machine[os.uname().nodename], "kvpool's host_memory")
    runner, share = worker.model_runner, Share(worker)
    if not share.own:  # a pipeline stage with no cache
        return
    copier, finish = kvpool.BlockCopier(share.own, host_blocks=host_blocks), runner.finish_requests

    # A step calls this before it zeroes blocks or copies states, and after it has finished what an
    # earlier step left for it to write.
    @functools.wraps(finish)
    def finish_requests(step: Any) -> None:
        if copies := getattr(step, "kvpool_copies", None):
            copier.run(copies.plan)
            if loaded := share.is_slice and _internal.loaded_by(copies.plan):
                share.gather(loaded)
            if copies.before_a_transfer:
                copier.wait_for_reuse()
                if loaded:
                    worker.synchronize_device()
        finish(step)

    runner.finish_requests = finish_requests
