"""Compares the indices that a kernel is about to get with the books."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvpool import KVLease, StateLease, _internal
from kvpool._internal import ShadowLease
from kvpool._util.arguments import instance
from kvpool.memcheck._indices import (
    PADDING,
    Ints,
    Rows,
    ints,
    is_padding,
    require_shape,
    row_of_each,
)
from kvpool.memcheck._shadow import ShadowBatch


def check_step(
    seqs: Iterable[KVLease | ShadowLease],
    *,
    locations: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    new: int | Sequence[int] | None = None,
    lengths: ArrayLike | None = None,
    states: Iterable[StateLease | ShadowLease] | None = None,
    state_indices: ArrayLike | None = None,
    shared: Iterable[ShadowLease] = (),
) -> None:
    """Raises `CorruptionError` unless a kernel given these would stay within `seqs` and `states`.

    Each of `locations` must be an uncommitted token of one of them, and occur once; with `new`
    (one count, or one per sequence), of its own row's. Row `i` of `block_table` must list the pages
    of `seqs[i]` in order; with `lengths`, just as far as a kernel reads. Entry `i` of
    `state_indices` must be the slot of `states[i]`, and the rest padding, which is 0 or -1.

    A shadow lease has no order, so each index only has to be held by its own row's lease. A table
    may also list the pages of the `shared` leases, such as a radix tree's.

    It works in any mode. Tensors on a GPU are copied to the host, which waits for them.
    """
    rows, others = _leases("seqs", seqs, KVLease), _leases("shared", shared, ShadowLease)
    if (states is None) != (state_indices is None):
        raise TypeError("states and state_indices go together, got only one of them")
    has_pages = locations is not None or block_table is not None
    if not rows and (has_pages or states is None):
        raise ValueError("seqs must have at least one sequence, got none")
    if not has_pages and states is None:
        raise TypeError("check_step needs locations, a block_table or both, got neither")
    if new is not None and locations is None:
        raise TypeError("new describes locations, which were not given")
    if lengths is not None and block_table is None:
        raise TypeError("lengths describes a block_table, which was not given")
    if states is not None:
        _check_states(
            _leases("states", states, StateLease), ints("state_indices", state_indices, 1)
        )
    if not has_pages:
        return
    batch = _batch(rows, others)
    if block_table is not None:
        reach = None if lengths is None else ints("lengths", lengths, 1)
        batch.check_table(ints("block_table", block_table, 2), reach)
    if locations is not None:
        batch.check_locations(ints("locations", locations, 1), new)


def _leases(name: str, given: Iterable[object], kind: type) -> list[Any]:
    """Of one pool, which hands out that kind or is a shadow pool."""
    leases = [
        lease if isinstance(lease, ShadowLease) else instance(f"each of {name}", lease, kind)
        for lease in given
    ]
    if others := [lease.pool for lease in leases if lease.pool is not leases[0].pool]:
        raise ValueError(f"{name} must be of one pool, got {leases[0].pool!r} and {others[0]!r}")
    for lease in leases:
        _internal.require_live(lease)
    return leases


def _batch(rows: list[Any], shared: list[ShadowLease]) -> "_Batch | ShadowBatch":
    pool = rows[0].pool
    if shared and shared[0].pool is not pool:
        raise ValueError(f"shared must be of the pool of seqs, {pool!r}, got {shared[0].pool!r}")
    if isinstance(rows[0], KVLease):
        return _Batch(rows)
    return ShadowBatch(pool, [row.owner for row in rows], [lease.owner for lease in shared])


def _check_states(states: Sequence[StateLease | ShadowLease], indices: Ints) -> None:
    if not states:
        raise ValueError("states must have at least one state, got none")
    if len(indices) < len(states):
        raise ValueError(f"state_indices must have {len(states)} entries, got {len(indices)}")
    pool = states[0].pool
    rows = Rows(pool, [state.owner for state in states])
    first: dict[int, int] = {}
    for row, slot in enumerate(indices.tolist()):
        if row >= len(states):
            if not is_padding(pool, slot):
                rows.fail(row, f"state_indices[{row}] should be padding, but is", slot)
            continue
        if isinstance(state := states[row], ShadowLease):
            if _internal.first_stray(state.pool, [state.owner], [slot]) is not None:
                rows.fail(row, f"state_indices[{row}] is", slot)
        elif slot != state.slot:
            rows.fail(row, f"state_indices[{row}] should be slot {state.slot}, but is", slot)
        if first.setdefault(slot, row) != row:
            rows.fail(row, f"state_indices[{first[slot]}] and state_indices[{row}] are both", slot)


class _Batch(Rows):
    def __init__(self, seqs: list[KVLease]) -> None:
        super().__init__(seqs[0].pool, [seq.owner for seq in seqs])
        self.seqs, self.pool = seqs, seqs[0].pool
        self.size = self.pool.page_size
        self.pages = [np.array(seq.pages, np.int64) for seq in seqs]

    def check_table(self, table: Ints, lengths: Ints | None) -> None:
        require_shape(table, lengths, len(self.seqs), self.size)
        for row, entries in enumerate(table):
            needed = range(0) if lengths is None else self._read(row, lengths[row])
            if lengths is not None:
                entries = entries[: needed.stop]
            expected = np.zeros_like(entries)
            if row < len(self.seqs):
                expected[: len(self.pages[row])] = self.pages[row][: len(entries)]
            excused = is_padding(self.pool, entries)
            excused[needed.start : needed.stop] &= expected[needed.start : needed.stop] == 0
            for column in np.flatnonzero((entries != expected) & ~excused)[:1]:
                instead = f"page {expected[column]}" if expected[column] else "padding"
                what = f"block_table[{row}, {column}] should be {instead}, but is"
                self.fail(row, what, int(entries[column]))

    def _read(self, row: int, length: int) -> range:
        """The columns that a kernel reads, less those that an engine may blank behind a window."""
        stop = -(-length // self.size)
        if row >= len(self.seqs):
            return range(stop, stop)
        seq = self.seqs[row]
        if length > seq.tokens:
            self.fail(row, f"lengths[{row}] is {length}, but it has {seq.tokens} tokens")
        return range(_internal.first_needed(self.pool, length), stop)

    def check_locations(self, locations: Ints, new: int | Sequence[int] | None) -> None:
        writers = {at: row for row in range(len(self.seqs)) for at in self._room(row)}
        rows = row_of_each(new, len(self.seqs), len(locations))
        first: dict[int, int] = {}
        for index, (at, row) in enumerate(zip(locations.tolist(), rows, strict=True)):
            if PADDING <= at < self.size:
                continue
            if at not in writers or row not in (None, writers[at]):
                self._misplaced(f"locations[{index}] is {at},", at, row)
            if first.setdefault(at, index) != index:
                what = f"locations[{first[at]}] and locations[{index}] are both {at}, in"
                self.fail(writers[at], what, at // self.size)

    def _room(self, row: int) -> list[int]:
        page, offset = divmod(np.arange(self.seqs[row].committed, self.seqs[row].tokens), self.size)
        room: list[int] = (self.pages[row][page] * self.size + offset).tolist()
        return room

    def _misplaced(self, what: str, at: int, row: int | None) -> None:
        page, offset = divmod(at, self.size)
        for own, pages in enumerate(self.pages):
            if row in (None, own) and page in pages:
                token = pages.tolist().index(page) * self.size + offset
                why = "committed" if token < self.seqs[own].committed else "past the end"
                self.fail(own, f"{what} its token {token}, which is {why}, in", page)
        self.fail(row, f"{what} in", page)
