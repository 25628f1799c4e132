"""Pools and tables as arrays for Numba's CPU and CUDA kernels."""

import importlib
from typing import Any

import torch

from kvpool._tensors import devices
from kvpool._util.arguments import instance
from kvpool.integrations import _bits

__all__ = ["float_table", "stream", "view"]


def view(tensor: torch.Tensor) -> Any:
    """An array over the tensor's memory, which it keeps alive. Nothing is copied or awaited.

    It is a NumPy array on the CPU and a device array on a GPU. So that one kernel serves both,
    float16 and bfloat16 come as `uint16` bits and fp8 as `uint8`: see `float_table`.
    """
    tensor = _bits.plain(tensor, half=False)
    if not tensor.is_cuda:
        return tensor.numpy()
    interface = {
        "version": 3,
        "shape": tuple(tensor.shape),
        "strides": _bits.byte_strides(tensor),
        "typestr": _bits.typestr(tensor),
        "data": (tensor.data_ptr() if tensor.numel() else 0, False),
        # A view outlives any one stream, and naming one would make consumers wait for it.
        "stream": None,
    }
    return _cuda().from_cuda_array_interface(interface, owner=tensor, sync=False)


def stream(device: str | torch.device) -> Any:
    """Torch's current stream, where kvpool's work goes, for `kernel[blocks, threads, stream]`.

    For the CPU it is 0, which Numba's CUDA simulator takes.
    """
    device = devices.resolve(device)
    if device.type != "cuda":
        return 0
    if device.index != (current := torch.cuda.current_device()):
        raise ValueError(
            f'device must be the current one, "cuda:{current}", since Numba launches there, got '
            f'"{device}": use torch.cuda.device("{device}")'
        )
    return _cuda().external_stream(torch.cuda.current_stream(device).cuda_stream)


def float_table(dtype: torch.dtype, device: str | torch.device = "cpu") -> Any:
    """The float32 value of each bit pattern of a narrow float: `table[keys[i]]` reads a view."""
    if not _bits.is_narrow(instance("dtype", dtype, torch.dtype)) or "_x2" in str(dtype):
        raise ValueError(f"dtype must be a float of 8 or 16 bits, got {dtype}")
    patterns = torch.arange(1 << 8 * dtype.itemsize, device="cpu")
    bits = patterns.to(torch.uint8 if dtype.itemsize == 1 else torch.uint16)
    return view(bits.view(dtype).float().to(devices.resolve(device)))


def _cuda() -> Any:
    try:
        return importlib.import_module("numba.cuda")
    except ModuleNotFoundError as error:
        error.add_note('Install Numba with its CUDA target: pip install "kvpool[numba-cuda]"')
        raise
