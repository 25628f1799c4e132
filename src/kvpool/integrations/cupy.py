"""Pools and tables as CuPy arrays, for kernel authors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kvpool._tensors import devices
from kvpool.integrations import _bits

try:
    import cupy  # type: ignore[import-not-found, unused-ignore]
except ModuleNotFoundError as error:
    error.add_note('Install CuPy 14 for your CUDA: pip install "kvpool[cupy-cuda13x]", or 12x')
    raise

__all__ = ["stream", "view"]


def view(tensor: torch.Tensor) -> Any:
    """A `cupy.ndarray` over the tensor's memory, which it keeps alive. It never copies or waits.

    bfloat16 comes as `uint16` bits and fp8 as `uint8`, which a raw kernel declares as
    `__nv_bfloat16*` or `__nv_fp8_e4m3*`. Use the array inside `stream`.
    """
    tensor = _bits.plain(tensor, half=True)
    if not tensor.is_cuda:
        raise ValueError(f'tensor must be on a GPU for CuPy, got one on "{tensor.device}"')
    storage = tensor.untyped_storage()
    memory = cupy.cuda.UnownedMemory(
        storage.data_ptr(), storage.nbytes(), tensor, tensor.device.index
    )
    start = cupy.cuda.MemoryPointer(memory, tensor.storage_offset() * tensor.itemsize)
    return cupy.ndarray(
        tuple(tensor.shape), _bits.typestr(tensor), start, _bits.byte_strides(tensor)
    )


@contextlib.contextmanager
def stream(device: str | torch.device) -> Iterator[Any]:
    """Makes the device, and torch's current stream on it, CuPy's too: kvpool's work goes there."""
    device = devices.resolve(device)
    if device.type != "cuda":
        raise ValueError(f'device must be a GPU for CuPy, got "{device}"')
    with (
        cupy.cuda.Device(device.index),
        cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)) as current,
    ):
        yield current
