"""Copies between a caller's rows and a KV pool's planes: called directly, or as torch operators."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from kvpool._tensors import devices
from kvpool._tensors.compiling import eager

Pool = Any  # a KVPool, which is built on this module
Place = tuple[int, int]

# An operator's arguments cannot name a pool, so it is found by where each of its planes starts.
_pools: weakref.WeakValueDictionary[Place, Pool] = weakref.WeakValueDictionary()
_planes: weakref.WeakKeyDictionary[Pool, dict[Place, int]] = weakref.WeakKeyDictionary()


def _place(tensor: torch.Tensor) -> Place:
    """Not its address, so that a tensor which has moved still leads to its pool's refusal."""
    return id(tensor.untyped_storage()), int(tensor.storage_offset()) * tensor.itemsize


def register(pool: Pool, planes: list[torch.Tensor]) -> None:
    _planes[pool] = {_place(plane): number for number, plane in enumerate(planes)}
    _pools.update(dict.fromkeys(_planes[pool], pool))


def copy(
    pool: Pool, scatter: bool, first_plane: int, locations: torch.Tensor, rows: list[torch.Tensor]
) -> None:
    size = rows[0].element_size()
    described = [(t.data_ptr(), t.stride(0) * size, t.stride(1) * size) for t in rows]
    pool._copy_layer(scatter, first_plane, locations.data_ptr(), locations.shape[0], described)


@eager
def write(pool: Pool, first_plane: int, locations: torch.Tensor, given: list[torch.Tensor]) -> None:
    spec, device = pool._spec, pool._device
    locations = devices.indices("locations", locations, device)
    tokens = locations.shape[0]
    parts = zip("kv", given, spec._dims, strict=False)
    rows = [
        _rows(name, t, device, spec.dtype, (tokens, spec.heads, dim), spec.is_mla)
        for name, t, dim in parts
    ]
    copy(pool, True, first_plane, locations, rows)


@eager
def write_extra(
    pool: Pool, key: tuple[str, int], locations: torch.Tensor, values: torch.Tensor
) -> None:
    plane = pool._extra.tensors[key]
    locations = devices.indices("locations", locations, pool._device)
    values = _values(plane, len(locations), values)
    rows = values.contiguous().view(len(values), 1, math.prod(plane.shape[2:]))
    number = len(pool._layers) * len(pool._spec._dims) + pool._extra.numbers[key]
    copy(pool, True, number, locations, [rows])


def _values(plane: torch.Tensor, tokens: int, values: torch.Tensor) -> torch.Tensor:
    values, shape = devices.dense("values", values, plane.device), (tokens, *plane.shape[2:])
    if values.shape != shape or values.dtype != plane.dtype:
        raise ValueError(
            f"values must be {list(shape)} of {plane.dtype}, "
            f"got {list(values.shape)} of {values.dtype}"
        )
    return values


def _rows(
    name: str,
    rows: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int, int],
    is_mla: bool,
) -> torch.Tensor:
    rows = devices.dense(name, rows, device)
    if rows.dtype != dtype:
        raise ValueError(f"{name} must have the pool's dtype, {dtype}, got {rows.dtype}")
    if is_mla and rows.shape == shape[::2]:
        rows = rows.unsqueeze(1)
    if rows.shape != shape:
        expected = list(shape[::2] if is_mla else shape)
        raise ValueError(f"{name} must have the shape {expected}, got {list(rows.shape)}")
    return rows if rows.stride(2) == 1 else rows.contiguous()


def _same(given: Sequence[torch.Tensor], own: Sequence[torch.Tensor]) -> bool:
    return len(given) == len(own) and all(
        (_place(a), a.dtype, a.shape) == (_place(b), b.dtype, b.shape)
        and all(x == y or n == 1 for x, y, n in zip(a.stride(), b.stride(), a.shape, strict=True))
        for a, b in zip(given, own, strict=True)
    )


@eager
def _operator(
    is_extra: bool,
    planes: list[torch.Tensor],
    locations: torch.Tensor,
    rows: list[torch.Tensor],
    page_axis: int,
    dtype: torch.dtype | None = None,
) -> None:
    planes = [plane if dtype in (None, plane.dtype) else plane.view(dtype) for plane in planes]
    place = _place(planes[0])
    if (pool := _pools.get(place)) is not None:
        number, each = _planes[pool][place], len(pool._spec._dims)
        if (extra := number - each * len(pool._layers)) >= 0:
            key = list(pool._extra.tensors)[extra]
            if is_extra and _same(planes, [pool._extra.tensors[key]]):
                return write_extra(pool, key, locations, rows[0])
        elif not is_extra and _same(planes, pool._layers[number // each]):
            return write(pool, number, locations, rows)
    _write_to_copies([plane.movedim(page_axis, 1) for plane in planes], locations, rows, is_extra)


def _write_to_copies(
    planes: list[torch.Tensor], locations: torch.Tensor, rows: list[torch.Tensor], is_extra: bool
) -> None:
    """For a back end that cannot work in place. It refuses what the pool's own write does."""
    device, (pages, page_size) = planes[0].device, planes[0].shape[:2]
    locations = devices.indices("locations", locations, device)
    tokens, is_mla = len(locations), planes[0].dim() == 3
    if is_extra:
        rows = [_values(planes[0], tokens, rows[0])]
    else:
        planes = [plane.unsqueeze(2) if is_mla else plane for plane in planes]
        rows = [
            _rows(name, each, device, plane.dtype, (tokens, plane.size(2), plane.size(3)), is_mla)
            for name, plane, each in zip("kv", planes, rows, strict=False)
        ]
    outside = (locations < 0) | (locations >= pages * page_size)
    if device.type != "cpu":  # Looking at a GPU's locations would wait for it.
        locations = locations.masked_fill(outside, 0)
    elif outside.any():
        raise ValueError(
            f"locations must be from 0 to {pages * page_size - 1}, got {int(locations[outside][0])}"
        )
    for plane, values in zip(planes, rows, strict=True):
        plane[locations // page_size, locations % page_size] = values


_ARGUMENTS = (
    "(Tensor(a!)[] planes, Tensor locations, Tensor[] rows, int page_axis, ScalarType? dtype=None)"
)
_library: Any = torch.library.Library("kvpool", "DEF")  # type: ignore[no-untyped-call]
for _name, _is_extra in ("write", False), ("write_extra", True):
    _library.define(f"{_name}{_ARGUMENTS} -> ()")
    _library.impl(_name, functools.partial(_operator, _is_extra), "CompositeExplicitAutograd")
    _library.impl(_name, lambda *_: None, "Meta")
