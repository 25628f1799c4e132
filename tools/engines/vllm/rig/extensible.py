"""vLLM's extensible KV cache, which a GPU has by default, with a CPU's memory for the driver's."""

import itertools

import torch
from vllm.v1.worker import extensible_kv_cache
from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class Reservation:
    """As with the driver's, each view is a storage of its own."""

    physical_bytes = 0

    def __init__(self, size, device, segment_capacities, export_handle_types):
        self.memory = bytearray(size)
        self.offsets = [0, *itertools.accumulate(segment_capacities)]

    def resize_segments_(self, sizes, zero_new):
        self.sizes = sizes

    def full_view(self):
        return torch.frombuffer(self.memory, dtype=torch.uint8)

    def segment_view(self, index):
        start, size = self.offsets[index], self.sizes[index]
        return torch.frombuffer(self.memory, dtype=torch.uint8, offset=start, count=size)


def turn_on(monkeypatch):
    """For workers in this process."""
    initialize = GPUModelRunner.initialize_kv_cache

    def initialize_and_extend(runner, config, **options):
        initialize(runner, config, **options | {"extensible": True})
        extensible_kv_cache.extend_kv_cache(runner, config, config.num_blocks)
        runner.extensible_kv_cache = None  # all else that it is used for needs the driver

    monkeypatch.setattr(extensible_kv_cache, "ExtensibleTensor", Reservation)
    monkeypatch.setattr(GPUModelRunner, "initialize_kv_cache", initialize_and_extend)
