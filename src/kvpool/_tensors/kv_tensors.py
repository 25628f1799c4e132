"""A KV pool's tensors: made here or taken from an engine, and described to the kernels."""

import warnings
from collections.abc import Sequence
from typing import Literal

import torch

from kvpool._tensors import devices
from kvpool._tensors.specs import KVSpec
from kvpool._util.arguments import instance

Layout = Literal["NHD", "HND"]
Layer = tuple[torch.Tensor, ...]  # (keys, values), or (latent,)
Plane = tuple[int, ...]


def check_layout(layout: object) -> None:
    if layout not in ("NHD", "HND"):
        raise ValueError(f'layout must be "NHD" or "HND", got {layout!r}')


def page_shape(spec: KVSpec, page_size: int, dim: int, layout: Layout) -> tuple[int, ...]:
    if spec.is_mla:
        return page_size, dim
    return (page_size, spec.heads, dim) if layout == "NHD" else (spec.heads, page_size, dim)


def allocate(
    spec: KVSpec, pages: int, page_size: int, layout: Layout, device: torch.device
) -> list[Layer]:
    shapes = [(pages + 1, *page_shape(spec, page_size, dim, layout)) for dim in spec._dims]
    # One block for all layers, so that a pool too large for the machine fails at once.
    blocks = [devices.zeros((spec.layers, *shape), spec.dtype, device) for shape in shapes]
    with torch.inference_mode(False):
        return [tuple(block[layer] for block in blocks) for layer in range(spec.layers)]


def adopt(
    spec: KVSpec, tensors: Sequence[object], page_size: int, layout: Layout | None
) -> tuple[list[Layer], Layout]:
    """An engine's tensors as one `Layer` each, and their layout, or the reason they will not do."""
    if not isinstance(tensors, Sequence | torch.Tensor):
        raise TypeError(f"tensors must be a list, one entry a layer, got {type(tensors).__name__}")
    if len(tensors) != spec.layers:
        raise ValueError(
            f"tensors must have an entry for each of {spec.layers} layers, got {len(tensors)}"
        )
    layers = [_split(spec, entry, page_size, layout) for entry in tensors]
    first = layers[0][0]
    if layout is None:
        is_hnd = first.shape[1:-1] == (spec.heads, page_size) and spec.heads != page_size
        layout = "HND" if is_hnd else "NHD"
    for index, layer in enumerate(layers):
        name, pages = f"a tensor of layer {index}", len(first)
        shapes = [(pages, *page_shape(spec, page_size, dim, layout)) for dim in spec._dims]
        layers[index] = tuple(
            _typed(name, tensor, shape, spec.dtype, first.device)
            for tensor, shape in zip(layer, shapes, strict=True)
        )
        for block in blocks(layers[index]):
            _check_pages(name, block, heads_may_lead=True)
    if len(first) < 2:
        raise ValueError(f"tensors must have page 0, for padding, and one more, got {len(first)}")
    return layers, layout


def blocks(layer: Layer) -> Layer:
    """Its tensors, or one of both if keys and values are packed in the last dimension."""
    keys, values = layer[0], layer[-1]
    if (
        keys.untyped_storage() is not values.untyped_storage()
        or values.storage_offset() != keys.storage_offset() + keys.shape[-1]
        or keys.stride() != values.stride()
        or keys[:1].numel() == keys.shape[-1]
    ):
        return layer
    shape = (*keys.shape[:-1], keys.shape[-1] + values.shape[-1])
    return (keys.as_strided(shape, keys.stride()),)


def one_each(name: str, given: object, layers: int) -> list[torch.Tensor]:
    if not isinstance(given, Sequence | torch.Tensor):
        raise TypeError(f"{name} must be a list of tensors, got {type(given).__name__}")
    if len(given) != layers:
        raise ValueError(f"{name} must have a tensor for each of {layers} layers, got {len(given)}")
    return [_plain(instance(f"each of {name}", tensor, torch.Tensor)) for tensor in given]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A view of its own, which the engine cannot reshape, and which autograd does not follow."""
    if tensor.requires_grad or tensor.layout != torch.strided:
        return tensor.detach()
    return tensor[...]


def checked(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """The tensor as `dtype`, if each of its units is one contiguous block."""
    tensor = _typed(name, tensor, shape, dtype, device)
    _check_pages(name, tensor, heads_may_lead=False)
    return tensor


def _split(spec: KVSpec, entry: object, page_size: int, layout: Layout | None) -> Layer:
    if isinstance(entry, torch.Tensor):
        if spec.is_mla:
            entry = (entry,)
        elif entry.dim() in (3, 4) and entry.shape[-1] == sum(spec._dims):
            entry = entry.split(list(spec._dims), -1)  # type: ignore[no-untyped-call]
        elif entry.dim() >= 4 and entry.shape[:2] == (2, 2):
            raise ValueError(
                "with two pages it is unclear which dimension stacks them: give (keys, values)"
            )
        elif entry.dim() >= 4 and 2 in entry.shape[:2]:
            entry = entry.unbind(entry.shape.index(2))
    if (
        not isinstance(entry, Sequence)
        or len(entry) != len(spec._dims)
        or not all(isinstance(tensor, torch.Tensor) and tensor.dim() > 1 for tensor in entry)
    ):
        expected = "a latent tensor" if spec.is_mla else "(keys, values), or both in one tensor"
        if isinstance(entry, torch.Tensor):
            raise ValueError(f"each layer must be {expected}, got a tensor of {list(entry.shape)}")
        raise TypeError(f"each layer must be {expected}, got {type(entry).__name__}")
    if layout == "HND" and not spec.is_mla and entry[0].dim() == 3:
        raise ValueError('tensors of [locations, heads, dim] are "NHD", got layout="HND"')
    fits_both = entry[0].shape[1:-1] == (page_size, spec.heads) == (spec.heads, page_size)
    if layout is None and fits_both and page_size > 1:
        raise ValueError(
            f"with {spec.heads} heads and pages of {page_size} tokens, the shape "
            f'{list(entry[0].shape)} fits both layouts: give layout="NHD" if tokens come before '
            'heads, or layout="HND"'
        )
    return tuple(_paged(spec, _plain(tensor), page_size) for tensor in entry)


def _paged(spec: KVSpec, tensor: torch.Tensor, page_size: int) -> torch.Tensor:
    """Also takes tensors indexed by location, and a latent with a dimension for its one head."""
    if (
        spec.is_mla
        and tensor.shape[-2] == 1
        and tensor.dim() in ((3, 4) if page_size > 1 else (4,))
    ):
        tensor = tensor.squeeze(-2)
    if spec.is_mla and tensor.dim() == 4:
        tensor = tensor.squeeze(1)
    if tensor.dim() == (2 if spec.is_mla else 3) and len(tensor) % page_size == 0:
        return torch.unflatten(tensor, 0, (-1, page_size))
    return tensor


def _typed(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, got {list(tensor.shape)}")
    # Engines keep fp8 as bytes, since torch can do little else with it.
    if tensor.dtype != dtype and (tensor.dtype, dtype.itemsize, dtype.is_floating_point) != (
        torch.uint8,
        1,
        True,
    ):
        raise ValueError(f"{name} must have the spec's dtype, {dtype}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, like the first, got {tensor.device}")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} must be dense, got {tensor.layout}")
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _check_pages(name: str, tensor: torch.Tensor, *, heads_may_lead: bool) -> None:
    page = tensor[0] if len(tensor) else tensor
    is_block = page.is_contiguous() or (
        heads_may_lead and page.dim() == 3 and page.transpose(0, 1).is_contiguous()
    )
    if not is_block or (len(tensor) > 1 and tensor.stride(0) < page.numel()):
        raise ValueError(
            f"{name} must keep each page in one block, with its last dimension contiguous, "
            f"got the strides {list(tensor.stride())} for the shape {list(tensor.shape)}"
        )


def planes(layers: list[Layer], layout: Layout) -> list[Plane]:
    described: list[Plane] = []
    for index, tensor in ((i, tensor) for i, layer in enumerate(layers) for tensor in layer):
        if tensor.dim() == 3:
            tensor = tensor.unsqueeze(2)
        elif layout == "HND":
            tensor = tensor.transpose(1, 2)
        page, token, head, _ = (stride * tensor.itemsize for stride in tensor.stride())
        heads, dim = tensor.shape[2:]
        size = dim * tensor.itemsize
        narrow = is_narrow(tensor.dtype, heads * size)
        described.append((tensor.data_ptr(), page, token, head, heads, size, index, narrow))
    return described


def is_narrow(dtype: torch.dtype, token_bytes: int) -> bool:
    """Whether a token that was written may well equal strict mode's filling of new pages."""
    return token_bytes < 16 and dtype.itemsize <= 2 and dtype != torch.bfloat16


def warn_if_past_int32(layers: list[Layer]) -> None:
    elements = max(len(tensor) * tensor.stride(0) for tensor in layers[0])
    if elements > 1 << 31 and layers[0][0].device.type != "meta":
        warnings.warn(
            f"a layer of this pool spans {elements} elements, past 2**31. kvpool's offsets are "
            "64-bit, but some attention kernels' are not, and they would misread the high pages",
            RuntimeWarning,
            stacklevel=5,
        )
