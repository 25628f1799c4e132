"""Compares the indices that a kernel is about to get with the books."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvpool._arguments import instance
from kvpool._native import KVLease
from kvpool._records import quoted

_Ints: TypeAlias = NDArray[np.int64]
_PADDING = -1  # many engines' mark for "no token", beside kvpool's page 0


def check_step(
    seqs: Iterable[KVLease],
    *,
    locations: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    new: int | Sequence[int] | None = None,
    lengths: ArrayLike | None = None,
) -> None:
    """Raises `CorruptionError` unless a kernel given these would stay within `seqs`.

    Each of `locations` must be an uncommitted token of one of them, and occur once; with `new`
    (one count, or one per sequence), of its own row's. Row `i` of `block_table` must list the pages
    of `seqs[i]` in order; with `lengths`, just as far as a kernel reads. Page 0 and -1 are padding.

    It works in any mode. Tensors on a GPU are copied to the host, which waits for them.
    """
    rows = [instance("each of seqs", seq, KVLease) for seq in seqs]
    if not rows:
        raise ValueError("seqs must have at least one sequence, got none")
    if others := [seq.pool for seq in rows if seq.pool is not rows[0].pool]:
        raise ValueError(f"seqs must be of one pool, got {rows[0].pool!r} and {others[0]!r}")
    if locations is None and block_table is None:
        raise TypeError("check_step needs locations, a block_table or both, got neither")
    if new is not None and locations is None:
        raise TypeError("new describes locations, which were not given")
    if lengths is not None and block_table is None:
        raise TypeError("lengths describes a block_table, which was not given")
    batch = _Batch(rows)
    if block_table is not None:
        reach = None if lengths is None else _ints("lengths", lengths, 1)
        batch.check_table(_ints("block_table", block_table, 2), reach)
    if locations is not None:
        batch.check_locations(_ints("locations", locations, 1), new)


class _Batch:
    def __init__(self, seqs: list[KVLease]) -> None:
        self.seqs, self.pool = seqs, seqs[0].pool
        self.size = self.pool.page_size
        self.pages = [np.array(seq.pages, np.int64) for seq in seqs]

    def check_table(self, table: _Ints, lengths: _Ints | None) -> None:
        if len(table) < len(self.seqs):
            raise ValueError(f"block_table must have {len(self.seqs)} rows, got {len(table)}")
        if lengths is not None and len(lengths) != len(table):
            raise ValueError(f"lengths must have {len(table)} entries, got {len(lengths)}")
        for row, entries in enumerate(table):
            needed = range(0) if lengths is None else self._read(row, lengths[row], len(entries))
            if lengths is not None:
                entries = entries[: needed.stop]
            expected = np.zeros_like(entries)
            if row < len(self.seqs):
                expected[: len(self.pages[row])] = self.pages[row][: len(entries)]
            excused = (entries == 0) | (entries == _PADDING)
            excused[needed.start : needed.stop] &= expected[needed.start : needed.stop] == 0
            for column in np.flatnonzero((entries != expected) & ~excused)[:1]:
                instead = f"page {expected[column]}" if expected[column] else "padding"
                what = f"block_table[{row}, {column}] should be {instead}, but is"
                self._fail(row, what, int(entries[column]))

    def _read(self, row: int, length: int, width: int) -> range:
        """The columns that a kernel reads, less those that an engine may blank behind a window."""
        if not 0 <= length <= width * self.size:
            raise ValueError(f"lengths[{row}] must be from 0 to {width * self.size}, got {length}")
        stop = -(-length // self.size)
        if row >= len(self.seqs):
            return range(stop, stop)
        seq, window = self.seqs[row], self.pool.spec.window
        if length > seq.tokens:
            self._fail(row, f"lengths[{row}] is {length}, but it has {seq.tokens} tokens")
        return range(max(length - window, 0) // self.size if window else 0, stop)

    def check_locations(self, locations: _Ints, new: int | Sequence[int] | None) -> None:
        writers = {at: row for row in range(len(self.seqs)) for at in self._room(row)}
        rows = self._rows(new, len(locations))
        first: dict[int, int] = {}
        for index, (at, row) in enumerate(zip(locations.tolist(), rows, strict=True)):
            if _PADDING <= at < self.size:
                continue
            if at not in writers or row not in (None, writers[at]):
                self._misplaced(f"locations[{index}] is {at},", at, row)
            if first.setdefault(at, index) != index:
                what = f"locations[{first[at]}] and locations[{index}] are both {at}, in"
                self._fail(writers[at], what, at // self.size)

    def _room(self, row: int) -> list[int]:
        page, offset = divmod(np.arange(self.seqs[row].committed, self.seqs[row].tokens), self.size)
        room: list[int] = (self.pages[row][page] * self.size + offset).tolist()
        return room

    def _rows(self, new: int | Sequence[int] | None, total: int) -> list[int | None]:
        """Each location's row. What follows the last sequence's is one row of padding."""
        if new is None:
            return [None] * total
        counts = _ints("new", [new] * len(self.seqs) if np.ndim(new) == 0 else new, 1)
        if len(counts) != len(self.seqs) or counts.min() < 0 or counts.sum() > total:
            raise ValueError(
                f"new must be {len(self.seqs)} counts that add up to {total} at most, got {new}"
            )
        return [row for row, n in enumerate([*counts, total - counts.sum()]) for _ in range(n)]

    def _misplaced(self, what: str, at: int, row: int | None) -> None:
        page, offset = divmod(at, self.size)
        for own, pages in enumerate(self.pages):
            if row in (None, own) and page in pages:
                token = pages.tolist().index(page) * self.size + offset
                why = "committed" if token < self.seqs[own].committed else "past the end"
                self._fail(own, f"{what} its token {token}, which is {why}, in", page)
        self._fail(row, f"{what} in", page)

    def _fail(self, row: int | None, what: str, page: int | None = None) -> None:
        ledger, owner = self.pool._ledger, None
        story: list[tuple[str, int]] = []
        if row is None:
            who = "these sequences"
        elif row < len(self.seqs):
            owner = self.seqs[row].owner
            who = f"row {row} ({quoted(owner.id)})"
        else:
            who = f"row {row} (padding)"
        if page is not None:
            whose, story = self._whose(page)
            what += f" page {page} of {quoted(self.pool.name)}, {whose}"
        story.append(("checked", ledger._site()))
        ledger._violate("CorruptionError", f"bad index for {who}: {what}", owner, story)

    def _whose(self, page: int) -> tuple[str, list[tuple[str, int]]]:
        if page in (0, _PADDING):
            return "which is padding", []
        if not 0 < page <= self.pool.usage().capacity:
            return "which does not exist", []
        if not (keepers := self.pool._ledger._keepers(self.pool, page)):
            return "which is free or only cached", []
        owner, draining, site = keepers[0]
        more = f" and {len(keepers) - 1} more" if len(keepers) > 1 else ""
        verb = "draining after its release by" if draining else "held by"
        return f"{verb} {quoted(owner)}{more}", [("acquired", site)]


def _ints(name: str, values: Any, dimensions: int) -> _Ints:
    if getattr(values, "is_meta", False):
        raise ValueError(f'{name} must have values, got a tensor on "meta"')
    array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {array.dtype}")
    if array.ndim != dimensions:
        expected = "one dimension" if dimensions == 1 else "two dimensions"
        raise ValueError(f"{name} must have {expected}, got the shape {list(array.shape)}")
    return array.astype(np.int64)
