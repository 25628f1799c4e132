"""What one token of KV, and one request's recurrent state, consist of."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from kvpool._arguments import whole_number

_MAX_LAYERS = 1 << 16
_MAX_DIM = (1 << 31) - 1


def _dtype(name: str, value: object) -> torch.dtype:
    if not isinstance(value, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, such as torch.bfloat16, got {value!r}")
    return value


@dataclass(frozen=True)
class KVSpec:
    """One kind of attention layer. With `window`, a token attends to that many tokens at most."""

    layers: int
    heads: int
    head_dim: int
    _: KW_ONLY
    dtype: torch.dtype = torch.bfloat16
    v_head_dim: int | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        _dtype("dtype", self.dtype)
        if self.v_head_dim is None and not self.is_mla:
            object.__setattr__(self, "v_head_dim", self.head_dim)
        for name in ("layers", "heads", "head_dim", "v_head_dim", "window"):
            value = getattr(self, name)
            if value is not None or name not in ("v_head_dim", "window"):
                most = _MAX_LAYERS if name == "layers" else _MAX_DIM
                object.__setattr__(self, name, whole_number(name, value, most=most))

    @staticmethod
    def mla(layers: int, latent_dim: int, *, dtype: torch.dtype = torch.bfloat16) -> "KVSpec":
        """Multi-head latent attention: one vector a token and layer, its rotary part included."""
        return _LatentSpec(layers, 1, whole_number("latent_dim", latent_dim), dtype=dtype)

    @property
    def is_mla(self) -> bool:
        """Whether a token is one latent vector of `head_dim`, not a key and a value."""
        return False

    @property
    def bytes_per_token(self) -> int:
        """Bytes that one token takes, over all layers."""
        return self.layers * self.heads * sum(self._dims) * self.dtype.itemsize

    @property
    def _dims(self) -> tuple[int, ...]:
        """The last dimension of each tensor that a layer keeps."""
        return (self.head_dim,) if self.v_head_dim is None else (self.head_dim, self.v_head_dim)


class _LatentSpec(KVSpec):
    @property
    def is_mla(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"KVSpec.mla(layers={self.layers}, latent_dim={self.head_dim}, dtype={self.dtype})"


@dataclass(frozen=True)
class StateSpec:
    """A request's recurrent state: `tensors` maps each name to one layer's `(shape, dtype)`."""

    layers: int
    tensors: Mapping[str, tuple[Sequence[int], torch.dtype]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", whole_number("layers", self.layers, most=_MAX_LAYERS))
        if not isinstance(self.tensors, Mapping):
            raise TypeError(f"tensors must map names to (shape, dtype), got {self.tensors!r}")
        if not self.tensors:
            raise ValueError("tensors must name at least one tensor, got none")
        tensors = {name: _state_tensor(name, entry) for name, entry in self.tensors.items()}
        object.__setattr__(self, "tensors", tensors)

    def __hash__(self) -> int:
        return hash((self.layers, frozenset(self.tensors.items())))

    @property
    def bytes_per_slot(self) -> int:
        """Bytes that one request's state takes, over all layers."""
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors.values())
        return self.layers * sum(sizes)


def _state_tensor(name: object, entry: object) -> tuple[tuple[int, ...], torch.dtype]:
    match name, entry:
        case str(), [[*shape], dtype]:
            sizes = (whole_number(f"each size of {name!r}", n, most=_MAX_DIM) for n in shape)
            return tuple(sizes), _dtype(f"the dtype of {name!r}", dtype)
    raise TypeError(f"tensors must map names to (shape, dtype), got {name!r}: {entry!r}")
