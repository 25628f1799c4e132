"""Which devices a pool can be on, and what the native back ends need from torch."""

import functools
import importlib
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

import numpy as np
import torch

from kvpool._books.records import Buffer

CPU = -1  # the native side's number for the CPU


def resolve(device: str | torch.device) -> torch.device:
    """The device with its index, once it is known that kvpool can use it."""
    expected = f'device must be "cpu", "cuda:N" or "meta", got {device!r}'
    if not isinstance(device, str | torch.device):
        raise TypeError(expected)
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(expected) from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.type != "cuda":
        raise ValueError(expected)
    if problem := cuda_problem():
        raise RuntimeError(f'cannot use "{device}": {problem}')
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f'device must be "cuda:0" to "cuda:{count - 1}" here, got "{device}"')
    return torch.device("cuda", index)


def cuda_module() -> ModuleType | None:
    try:
        return importlib.import_module("kvpool._cuda")
    except ModuleNotFoundError:
        return None


def cuda_problem() -> str | None:
    """What is missing for CUDA and what to do about it, or None if nothing is."""
    module = cuda_module()
    if module is None:
        return (
            "kvpool was built without its CUDA module, because nvcc was not found. Put nvcc "
            "(CUDA 12 or newer) on PATH and install kvpool again, with --no-cache-dir"
        )
    try:
        module.device_count()
    except RuntimeError as error:
        return (
            f"no GPU was found ({error}). Check nvidia-smi, that the driver serves CUDA "
            f"{module.RUNTIME_VERSION // 1000}, and CUDA_VISIBLE_DEVICES; or use "
            '"cpu", or "meta" for the books alone'
        )
    if not torch.cuda.is_available():
        return f"there is a GPU, but torch {torch.__version__} cannot use it: install a CUDA build"
    return None


def memory(
    device: torch.device, planes: Sequence[tuple[int, ...]], tensors: Iterable[torch.Tensor]
) -> object:
    """A pool's tensors as the native side takes them, or None for the books alone."""
    if device.type == "meta":
        return None
    number = CPU if device.type == "cpu" else device.index
    return number, *_backend(number), planes, storages(tensors)


@functools.cache
def _backend(device: int) -> tuple[object, Callable[..., int]]:
    """A device's driver, and the function that gives its current stream (the CPU's threads)."""
    if device == CPU:
        return None, torch.get_num_threads
    module = cuda_module()
    assert module is not None
    return module.open(device), _current_stream()


def _current_stream() -> Callable[[int], int]:
    # Triton launches through this too. The public call is Python code: it is far slower, and lets
    # other threads and signal handlers in while the books are in the middle of a change.
    raw: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    if raw is not None:
        return raw
    warnings.warn(
        f"torch {torch.__version__} gives its current stream only through Python code, so call a "
        "ledger with pools on a GPU from one thread, and not from signal handlers or finalizers",
        RuntimeWarning,
        stacklevel=2,
    )
    return lambda device: torch.cuda.current_stream(device).cuda_stream


def stream_handle(stream: object) -> int:
    if stream is None:
        stream = torch.cuda.current_stream()
    if not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream must be a torch.cuda.Stream, got {type(stream).__name__}")
    return stream.cuda_stream


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Made as bytes, since torch cannot fill every dtype, and usable outside inference mode."""
    size = math.prod(shape) * dtype.itemsize
    if size > 1 << 48:
        raise ValueError(f"a tensor may have 2**48 bytes at most, got {size} for {list(shape)}")
    try:
        with torch.inference_mode(False):
            return torch.zeros(size, dtype=torch.uint8, device=device).view(dtype).view(*shape)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
            raise
        raise MemoryError(f'cannot allocate {size / 2**30:.2f} GiB on "{device}"') from error


def storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """What the native side must keep alive to go on using these tensors' addresses, each once."""
    found = {}
    for tensor in tensors:
        if tensor.is_meta:
            continue
        storage = tensor.untyped_storage()
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
        has = storage.nbytes() if storage.device == tensor.device and storage.data_ptr() else 0
        if has < needed:
            raise ValueError(
                f"a tensor of {list(tensor.shape)} must have {needed} bytes of memory behind it, "
                f"got a {type(tensor).__name__} with {has}"
            )
        found[id(storage)] = storage
    return list(found.values())


def buffers(tensors: Iterable[tuple[str, int, torch.Tensor]]) -> list[Buffer]:
    """From names, layers and tensors of `[units, ...]`. A "meta" pool has none."""
    described = []
    for name, layer, tensor in tensors:
        stride, unit = tensor.stride(0) * tensor.itemsize, tensor[0].nbytes
        size = (len(tensor) - 1) * stride + unit
        if not tensor.is_meta:
            described.append(Buffer(name, layer, tensor.data_ptr(), size, stride, unit))
    return described


def dense(name: str, tensor: object, device: torch.device) -> torch.Tensor:
    """A tensor whose address and strides tell a kernel the whole truth about it."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the pool's device, {device}, got {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{name} must be a dense tensor, got a sparse or nested one")
    if not tensor.data_ptr() and tensor.numel() and device.type != "meta":
        raise ValueError(
            f"{name} must have memory of its own, got a {type(tensor).__name__} without"
        )
    return tensor.resolve_conj().resolve_neg()


def indices(name: str, tensor: object, device: torch.device) -> torch.Tensor:
    """One dimension of contiguous int64."""
    values = dense(name, tensor, device)
    if values.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"{name} must be int64 or int32, got {values.dtype}")
    if values.dim() != 1:
        raise ValueError(f"{name} must have one dimension, got the shape {list(values.shape)}")
    return (values if values.dtype == torch.int64 else values.long()).contiguous()


def int64_tensor(data: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.int64))
