"""Importing this lets the whole of vLLM run on any CPU, with `--worker-cls` naming `Worker`."""

from types import SimpleNamespace

from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker

from tools.engines.vllm.rig import kernels, state_kernels


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        kernels.install()
        state_kernels.install()
        super().__init__(*args, **kwargs)
        if self.vllm_config.kv_transfer_config:
            _without_nixls_telemetry()

    def init_device(self):
        super().init_device()
        if self.scheduler_config.async_scheduling:
            _copy_counts_late(self.model_runner)


def _copy_counts_late(runner):
    """The runner expects the counts of accepted drafts to arrive from a GPU after it has reordered
    its rows. On a CPU they are there before, and would be reordered twice."""
    update = runner._update_states

    def update_states(plan):
        counts = runner.input_batch.num_accepted_tokens_cpu
        arriving = counts.copy()
        result = update(plan)
        if runner.input_batch.prev_req_id_to_index:  # or it goes by the new rows
            counts[:] = arriving
        return result

    runner._update_states = update_states


def _without_nixls_telemetry():
    """It is off, and vLLM fails a transfer whose timings it cannot read."""
    import nixl

    made_up = SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=0, descCount=0)
    nixl.nixl_agent.get_xfer_telemetry = lambda *_: made_up


def _as_on_a_gpu(config, check=CpuPlatform.check_and_update_config):
    """A CPU would lose async scheduling and, with latent attention, chunks and the prefix cache."""
    scheduling, cache = config.scheduler_config, config.cache_config
    kept = dict(vars(scheduling)), cache.enable_prefix_caching
    check(config)
    if config.parallel_config.worker_cls == f"{__name__}.Worker":
        vars(scheduling).update(kept[0])
        cache.enable_prefix_caching = kept[1]


CpuPlatform.check_and_update_config = staticmethod(_as_on_a_gpu)
registry._run_in_subprocess = lambda inspect: inspect()  # spares an import of vLLM for each model
