"""JSON in tensors. A receiver must know a size in advance, so each message starts with a frame of
one size, which holds its length and, nearly always, all of it."""

import json
from typing import Any

import torch
import torch.distributed as dist

FRAME_BYTES = 512
_LENGTH_BYTES = 8


def encode(message: object) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return (len(body).to_bytes(_LENGTH_BYTES, "little") + body).ljust(FRAME_BYTES)


def overflow(frame: bytes) -> int:
    """How many of the message's bytes follow its frame."""
    return max(0, _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES], "little") - FRAME_BYTES)


def decode(data: bytes) -> Any:
    return json.loads(data[_LENGTH_BYTES:])


def to_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    """The group's back end for each type of device, such as {"cpu": "gloo", "cuda": "nccl"}."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}
