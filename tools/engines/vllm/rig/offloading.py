"""Stand-ins for the hardware under vLLM's OffloadingConnector. They copy as late as a GPU may."""

import copy
import ctypes
import dataclasses
import random
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups
from vllm.v1.outputs import KVConnectorOutput

from tools.engines.vllm.rig.checker import CheckedServer


def transfer_config(cpu_bytes, **extra):
    return KVTransferConfig(
        "OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": cpu_bytes} | extra,
        kv_load_failure_policy="recompute",
    )


# For the whole engine: real bytes


class Stream:
    """It copies when something waits for it, or when it is asked for the third time."""

    def __init__(self):
        self._copies, self._previous, self._asked = [], None, 0

    def wait_for_compute(self):
        """A CPU's passes have ended when they return."""

    def wait_for(self, previous):
        self._previous = previous

    def submit(self, batch, count):
        columns = batch.dst_ptrs, batch.src_ptrs, batch.sizes
        self._copies = list(zip(*(column[:count].tolist() for column in columns), strict=True))
        self._asked = 0

    def done(self):
        self._asked += 1
        if self._asked >= 3:
            self.synchronize()
        return not self._copies

    def synchronize(self):
        if previous := self._previous:
            self._previous = None
            previous.synchronize()
        while self._copies:
            ctypes.memmove(*self._copies.pop())

    make_compute_wait = synchronize

    def elapsed_seconds(self):
        return None


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, **_):
        def new_batch(count):
            return CopyBatch(*np.empty((3, count), np.uint64))

        return SimpleNamespace(new_stream=Stream, new_batch=new_batch, close=lambda: None)


# For the checking worker: stamps


@dataclasses.dataclass
class _Job:
    id: int
    pairs: list  # a block, and its place on the host
    due: int
    at_first: list | None = None  # what a store's blocks held when it could have begun
    fails: bool = False


class Mover(base.OffloadingWorker):
    """A copy takes `lag` steps. A block that changes meanwhile is stored as rubbish, and one that
    is being loaded holds rubbish."""

    def __init__(self, memory, blocks_per_chunk, lag, failures):
        self._blocks, self._per_chunk = memory.blocks, blocks_per_chunk
        self._lag, self._failures, self._draw = lag, failures, random.Random(0)
        self._stores, self._loads, self._ended = deque(), deque(), []
        self._host, self._step, self.counts = {}, 0, Counter()

    def submit_store(self, job_id, device_ptrs, dst_spec):
        job = self._job(job_id, device_ptrs, dst_spec, "stored")
        job.at_first = [copy.copy(self._blocks.get(block)) for block, _ in job.pairs]
        self._stores.append(job)
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        job = self._job(job_id, device_ptrs, src_spec, "loaded")
        job.fails = not expedited and self._draw.random() < self._failures
        for block, _ in job.pairs:
            self._blocks.pop(block, None)
        self._loads.append(job)
        return True

    def wait(self, job_ids):
        for queue in self._stores, self._loads:
            while any(job.id in job_ids for job in queue):
                self._end(queue.popleft())

    make_compute_wait = wait

    def get_finished(self):
        self.wait({job.id for job in self._stores + self._loads if job.due <= self._step})
        ended, self._ended, self._step = self._ended, [], self._step + 1
        return ended

    def _job(self, id, device, host, counted_as):
        chunks, places = iter(host.block_ids.tolist()), []
        for group in iter_pointer_groups(device, self._per_chunk):
            own = [next(chunks) for _ in range(group.n_chunks)]
            whole = [(chunk, n) for chunk in own for n in range(self._per_chunk)]
            places += whole[group.skip :][: group.group_size]
        self.counts[counted_as] += len(places)
        pairs = list(zip(device.ptrs.tolist(), places, strict=True))
        return _Job(id, pairs, self._step + self._lag)

    def _end(self, job):
        for n, (block, place) in enumerate(job.pairs):
            if job.at_first is not None:
                is_whole = self._blocks.get(block) == job.at_first[n]
                self._host[place] = job.at_first[n] if is_whole else None
            elif not job.fails:
                self._blocks[block] = copy.copy(self._host[place])
        self._ended.append(base.TransferResult(job.id, not job.fails))


class OffloadingServer(CheckedServer):
    """With both halves of the connector, on a `Mover`."""

    def __init__(self, *args, lag=2, failures=0, **options):
        super().__init__(*args, **options)
        config, planned = self.core.vllm_config, self.scheduler.kv_cache_config
        self._ranks = config.parallel_config.world_size
        self._half = type(self.connector)(config, KVConnectorRole.WORKER, planned)
        worker = self._half.connector_worker
        self.mover = worker.worker = Mover(self.memory, worker.spec.blocks_per_chunk, lag, failures)
        # A block's address in this tensor is its id.
        ids = torch.empty(planned.num_blocks, 1, dtype=torch.int8, device="meta")
        worker._kv_caches = base.CanonicalKVCaches(
            [base.CanonicalKVCacheTensor(ids, 1)],
            [[base.CanonicalKVCacheRef(0, 1)]] * len(planned.prefix_cacheable_group_ids),
        )
        self.connector.progress, self.connector.load_in_step = self._flush, self._transfer

    def _flush(self, plan):
        self._half.handle_preemptions(plan.kv_connector_metadata)
        return KVConnectorOutput()

    def _transfer(self, plan, passes, output):
        half = self._half
        half.bind_connector_metadata(plan.kv_connector_metadata)
        half.start_load_kv(None)
        half.wait_for_save()  # which only notes them for the next step
        results = half.get_transfer_results(plan.finished_req_ids)
        output.finished_recving = results.finished_recving
        output.failed_recving = results.failed_recving
        if meta := half.build_connector_worker_meta():
            meta.completed_jobs = dict.fromkeys(meta.completed_jobs, self._ranks)
            output.kv_connector_worker_meta = meta
