"""What a page keeps beside keys and values, such as an indexer's keys and their scales."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from kvpool._tensors import devices, kv_tensors
from kvpool._tensors.specs import Extra, KVSpec


@dataclass
class Extras:
    tensors: dict[tuple[str, int], torch.Tensor] = field(default_factory=dict)  # by name and layer
    pages: dict[int, torch.Tensor] = field(default_factory=dict)  # where a layer's lie end to end

    @functools.cached_property
    def numbers(self) -> dict[tuple[str, int], int]:
        """Each tensor's place among `planes`."""
        return {key: number for number, key in enumerate(self.tensors)}

    def planes(self) -> list[kv_tensors.Plane]:
        described: list[kv_tensors.Plane] = []
        for (_, layer), tensor in self.tensors.items():
            size, page = tensor[0, 0].nbytes, tensor.stride(0) * tensor.itemsize
            narrow = kv_tensors.is_narrow(tensor.dtype, size)
            described.append((tensor.data_ptr(), page, size, size, 1, size, layer, narrow))
        return described


def allocate(spec: KVSpec, pages: int, page_size: int, device: torch.device) -> Extras:
    blocks = [
        devices.zeros(
            (pages, page_size * sum(each.token_bytes for each in own)), torch.uint8, device
        )
        for own in _by_layer(spec).values()
    ]
    with torch.inference_mode(False):
        return _from_pages(spec, blocks, pages, page_size, device)


def adopt(spec: KVSpec, given: object, pages: int, page_size: int, device: torch.device) -> Extras:
    """From each name's tensors, or from each layer's pages as bytes."""
    if isinstance(given, Sequence | torch.Tensor):
        return _from_pages(spec, given, pages, page_size, device)
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"extra must map names to tensors, got {type(given).__name__}")
    if set(given) != set(spec.extra or ()):
        raise ValueError(f"extra must have the spec's {list(spec.extra or ())}, got {list(given)}")
    by_name = {
        each.name: dict(
            zip(
                each.layers,
                kv_tensors.one_each(repr(each.name), given[each.name], len(each.layers)),
                strict=True,
            )
        )
        for each in spec._extras
    }
    found = Extras()
    for layer, own in _by_layer(spec).items():
        for each in own:
            tensor, shape = by_name[each.name][layer], (pages, page_size, *each.shape)
            if tensor.shape == (pages * page_size, *each.shape):
                tensor = torch.unflatten(tensor, 0, (pages, page_size))
            found.tensors[each.name, layer] = kv_tensors.checked(
                f"{each.name!r} of layer {layer}", tensor, shape, each.dtype, device
            )
        if (joined := _joined([found.tensors[each.name, layer] for each in own])) is not None:
            found.pages[layer] = joined
    return found


def _by_layer(spec: KVSpec) -> dict[int, list[Extra]]:
    layers: dict[int, list[Extra]] = {}
    for each in spec._extras:
        for layer in each.layers:
            layers.setdefault(layer, []).append(each)
    return dict(sorted(layers.items()))


def _from_pages(
    spec: KVSpec, given: object, pages: int, page_size: int, device: torch.device
) -> Extras:
    layers, found = _by_layer(spec), Extras()
    blocks = kv_tensors.one_each("extra", given, len(layers))
    for (layer, own), block in zip(layers.items(), blocks, strict=True):
        size = page_size * sum(each.token_bytes for each in own)
        if block.dim() > 2 and block[:1].is_contiguous():
            block = block.flatten(1)
        name = f"the extra pages of layer {layer}"
        block = found.pages[layer] = kv_tensors.checked(
            name, block, (pages, size), torch.uint8, device
        )
        parts = block.split_with_sizes([page_size * each.token_bytes for each in own], 1)
        for each, part in zip(own, parts, strict=True):
            if any(n % each.dtype.itemsize for n in (int(part.storage_offset()), part.stride(0))):
                raise ValueError(
                    f"{each.name!r} would not be aligned for {each.dtype} in pages of {size} "
                    f"bytes: use a page size that is a multiple of {each.dtype.itemsize}"
                )
            found.tensors[each.name, layer] = part.view(each.dtype).view(
                pages, page_size, *each.shape
            )
    return found


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor | None:
    parts = [tensor.flatten(1).view(torch.uint8) for tensor in tensors]
    first, size = parts[0], 0
    for part in parts:
        same = part.untyped_storage() is first.untyped_storage()
        if not same or (part.stride(0), part.storage_offset()) != (
            first.stride(0),
            first.storage_offset() + size,
        ):
            return None
        size += part.shape[1]
    return first.as_strided((len(first), size), (first.stride(0), 1))
