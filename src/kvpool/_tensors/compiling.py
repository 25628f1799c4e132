"""What torch.compile may see of kvpool: none of its calls but the writes, and those on tensors
that share no memory."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch

from kvpool import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Key = TypeVar("_Key")


def _disabler() -> Callable[..., Any]:
    try:
        wrapper = torch.compiler.disable(lambda: None)  # type: ignore[no-untyped-call]
    except Exception:  # A compiler that cannot be loaded traces nothing.
        return lambda function: function
    # A report names the caller's line, not the wrapper's.
    _native.mark_library(wrapper.__code__.co_filename, True)
    return torch.compiler.disable


_disable = _disabler()


def eager(function: _Function) -> _Function:
    """Breaks the graph: traced code would keep a tensor's address and let go of the tensor."""
    wrapped: _Function = _disable(function)
    return wrapped


@eager
def _bind(method: Callable[..., Any], instance: object, _owner: object = None) -> object:
    return method if instance is None else MethodType(method, instance)


# The compiler binds only descriptors written in Python, and would call a native method without its
# object. So it is shown this one, which Python itself never calls.
_native.show_getter(_bind)


class Part(NamedTuple):
    """Where a tensor lies in the `whole` of its storage, counted in the whole's elements.

    A graph that writes to one of several interleaved inputs fails, or copies them all. So it is
    given the whole, and makes its own views.
    """

    whole: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def to_write(self) -> torch.Tensor:
        """In the whole's dtype, since a graph cannot write through a view in another."""
        return self.whole.as_strided(self.shape, self.strides, self.offset)

    def to_read(self) -> torch.Tensor:
        view = self.to_write()
        return view if view.dtype == self.dtype else view.view(self.dtype)


def parts(tensors: Mapping[_Key, torch.Tensor]) -> dict[_Key, Part]:
    """Each tensor as a part of one whole for each storage."""
    groups: dict[torch.UntypedStorage, dict[_Key, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        groups.setdefault(tensor.untyped_storage(), {})[key] = tensor
    found = {}
    for storage, group in groups.items():
        whole = _whole(storage, list(group.values()))
        for key, tensor in group.items():
            scale = tensor.itemsize // whole.itemsize
            shape = (*tensor.shape[:-1], tensor.shape[-1] * scale)
            strides = (*(stride * scale for stride in tensor.stride()[:-1]), 1)
            offset = int(tensor.storage_offset()) * scale
            found[key] = Part(whole, shape, strides, offset, tensor.dtype)
    return found


def _whole(storage: torch.UntypedStorage, tensors: list[torch.Tensor]) -> torch.Tensor:
    dtypes = {tensor.dtype for tensor in tensors}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.uint8
    # With the tensor that they are views of, a graph can take the engine's own views as well.
    for tensor in tensors:
        base = getattr(tensor, "_base", None)
        whole = tensor if base is None else base
        covers = whole.is_contiguous() and whole.nbytes == storage.nbytes()
        if covers and whole.dtype == dtype and not whole.requires_grad:
            return whole
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
