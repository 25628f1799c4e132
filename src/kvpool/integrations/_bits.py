"""Tensors as libraries without torch's narrow floats can take them."""

import torch

from kvpool._tensors import devices
from kvpool._util.arguments import instance

_UNSIGNED = {1: torch.uint8, 2: torch.uint16}


def plain(tensor: torch.Tensor, *, half: bool) -> torch.Tensor:
    """The same memory, with floats under 32 bits as unsigned integers; `half` spares float16."""
    if instance("tensor", tensor, torch.Tensor).is_meta:
        raise ValueError('tensor must have memory, got one on "meta"')
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("tensor must hold its own values, got a lazily conjugated or negated view")
    tensor = devices.dense("tensor", tensor, tensor.device).detach()
    if is_narrow(tensor.dtype) and not (half and tensor.dtype == torch.float16):
        return tensor.view(_UNSIGNED[tensor.itemsize])
    return tensor


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize in _UNSIGNED


def typestr(tensor: torch.Tensor) -> str:
    return torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype.str


def byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(stride * tensor.itemsize for stride in tensor.stride())
