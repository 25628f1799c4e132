"""Importing this lets the whole of vLLM run on any CPU, with `--worker-cls` naming `Worker`."""

import importlib.util
import sys
from types import ModuleType, SimpleNamespace

import torch
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform, PlatformEnum
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.worker.cpu_worker import CPUWorker

from tools.engines.vllm.rig import experts, kernels, quick_triton, state_kernels


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        kernels.install()
        state_kernels.install()
        experts.install()
        quick_triton.install()
        super().__init__(*args, **kwargs)
        if self.vllm_config.kv_transfer_config:
            _without_nixls_telemetry()
            torch.cuda.Event = _Event


class _Event:
    """Mooncake's store waits on one. A CPU's passes have ended when they return."""

    def record(self):
        pass

    synchronize = record


def _without_nixls_telemetry():
    """It is off, and vLLM fails a transfer whose timings it cannot read."""
    import nixl

    made_up = SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=0, descCount=0)
    nixl.nixl_agent.get_xfer_telemetry = lambda *_: made_up


def _without_pixtral():
    """LLaVA imports it, and it imports torchvision, whose wheel loads only beside a GPU's torch."""
    absent = ModuleType("vllm.model_executor.models.pixtral")
    for name in "HFEncoderInfo", "HFVisionModel", "VisionConfig":
        setattr(absent, f"Pixtral{name}", type("Absent", (), {}))
    sys.modules[absent.__name__] = absent


def _is_ours(config):
    return config.parallel_config.worker_cls == f"{__name__}.Worker"


def _settings_as_on_a_gpu(config, check=CpuPlatform.check_and_update_config):
    """A CPU would lose async scheduling and, with latent attention, chunks and the prefix cache."""
    scheduling, cache = config.scheduler_config, config.cache_config
    kept = dict(vars(scheduling)), cache.enable_prefix_caching
    check(config)
    if _is_ours(config):
        vars(scheduling).update(kept[0])
        cache.enable_prefix_caching = kept[1]


def _blocks_as_on_a_gpu(platform, config, on_a_cpu=CpuPlatform.update_block_size_for_backend):
    """vLLM's choice for every other platform. A CPU's own kernels want blocks of 128."""
    if _is_ours(config):
        Platform.update_block_size_for_backend.__func__(platform, config)
    else:
        on_a_cpu(config)


CpuPlatform.check_and_update_config = staticmethod(_settings_as_on_a_gpu)
CpuPlatform.update_block_size_for_backend = classmethod(_blocks_as_on_a_gpu)
DeviceRuntimeFactory.register(PlatformEnum.CPU, f"{__package__}.offloading", "Runtime")
registry._run_in_subprocess = lambda inspect: inspect()  # spares an import of vLLM for each model
if not importlib.util.find_spec("torchvision"):
    _without_pixtral()
