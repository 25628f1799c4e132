"""Reads the indices that `check_step` is given, and reports a bad one."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvpool import CorruptionError, Owner, Pool, _internal
from kvpool._internal import ShadowPool, UnitPool
from kvpool._util.text import quoted

Ints: TypeAlias = NDArray[np.int64]
_Story: TypeAlias = Sequence[tuple[str, int] | tuple[str, int, str]]
PADDING = -1  # many engines' mark for "no token", beside kvpool's page 0


def ints(name: str, values: Any, dimensions: int) -> Ints:
    if getattr(values, "is_meta", False):
        raise ValueError(f'{name} must have values, got a tensor on "meta"')
    array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {array.dtype}")
    if array.ndim != dimensions:
        expected = "one dimension" if dimensions == 1 else "two dimensions"
        raise ValueError(f"{name} must have {expected}, got the shape {list(array.shape)}")
    return array.astype(np.int64)


def is_padding(pool: Pool, units: Any) -> Any:
    """For one unit or an array of them. Another engine may hand out unit 0."""
    zero_is_real = isinstance(pool, ShadowPool) and pool.first == 0
    return (units == PADDING) | ((units == 0) & (not zero_is_real))


def require_shape(table: Ints, lengths: Ints | None, rows: int, page_size: int) -> None:
    if len(table) < rows:
        raise ValueError(f"block_table must have {rows} rows, got {len(table)}")
    if lengths is None:
        return
    if len(lengths) != len(table):
        raise ValueError(f"lengths must have {len(table)} entries, got {len(lengths)}")
    most = table.shape[1] * page_size
    for row in np.flatnonzero((lengths < 0) | (lengths > most))[:1]:
        raise ValueError(f"lengths[{row}] must be from 0 to {most}, got {lengths[row]}")


def row_of_each(new: int | Sequence[int] | None, rows: int, total: int) -> list[int | None]:
    """Each location's row. What follows the last sequence's is one row of padding."""
    if new is None:
        return [None] * total
    counts = ints("new", [new] * rows if np.ndim(new) == 0 else new, 1)
    if len(counts) != rows or counts.min() < 0 or counts.sum() > total:
        raise ValueError(f"new must be {rows} counts that add up to {total} at most, got {new}")
    return [row for row, n in enumerate([*counts, total - counts.sum()]) for _ in range(n)]


class Rows:
    """The rows of a batch, by their owners."""

    def __init__(self, pool: UnitPool | ShadowPool, owners: Sequence[Owner]) -> None:
        self._pool, self.owners = pool, owners

    def fail(self, row: int | None, what: str, unit: int | None = None) -> None:
        pool, owner = self._pool, None
        story: _Story = []
        if row is None:
            who = "these sequences"
        elif row < len(self.owners):
            owner = self.owners[row]
            who = f"row {row} ({quoted(owner.id)})"
        else:
            who = f"row {row} (padding)"
        if unit is not None:
            whose, story = _whose(pool, unit)
            what += f" {_internal.unit_of(pool)} {unit} of {quoted(pool.name)}, {whose}"
        ledger = _internal.ledger_of(pool)
        story = [*story, ("checked", _internal.here(ledger))]
        _internal.violate(ledger, CorruptionError, f"bad index for {who}: {what}", owner, story)


def _whose(pool: UnitPool | ShadowPool, unit: int) -> tuple[str, _Story]:
    if is_padding(pool, unit):
        return "which is padding", []
    first = pool.first if isinstance(pool, ShadowPool) else 1
    if not 0 <= unit - first < pool.usage().capacity:
        return "which does not exist", []
    if isinstance(pool, ShadowPool):
        ids = [owner.id for owner in dict.fromkeys(pool.holders(unit))]
        return f"held by {_named(ids)}" if ids else "which is free", _internal.story_of(pool, unit)
    if not (keepers := _internal.keepers(pool, unit)):
        return "which is free or only cached", []
    _, draining, site = keepers[0]
    verb = "draining after its release by" if draining else "held by"
    return f"{verb} {_named([id for id, _, _ in keepers])}", [("acquired", site)]


def _named(ids: Sequence[str | int]) -> str:
    return quoted(ids[0]) + (f" and {len(ids) - 1} more" if len(ids) > 1 else "")
