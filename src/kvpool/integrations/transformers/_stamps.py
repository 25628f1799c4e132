"""What each token was computed under, beyond the ids, kept in its page and in its state.

There it follows every fork, hit, backup and transfer, as a table beside the pools would not.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from kvpool import KVLease, StateSpec
from kvpool.integrations.transformers._pass import CONSUMED, Pass
from kvpool.models import ModelSpec

_NAME = "stamp"


class Stamp(NamedTuple):
    """All but `rotation` cover the row up to this token, so a window that moves on loses none."""

    rotation: int = 0  # see `_rope`
    padding: int = 0  # how many tokens the attention mask hid
    shift: int = 0  # the next token's position, less the number of tokens that were not hidden
    opaque: int = 0  # 1 after an image, embeddings, or any other input of the caller's own


Cached = list[tuple[int, Stamp]]  # by a token's index in its row; the row's last token comes last


def with_room(spec: ModelSpec) -> ModelSpec:
    room, state = ((len(Stamp._fields),), torch.int32), spec.state
    if state is not None:
        count = (1,), torch.int32
        state = StateSpec(state.layers, {**state.tensors, _NAME: room, CONSUMED: count})
    pools = (replace(kv, extra={**(kv.extra or {}), _NAME: (*room, (0,))}) for kv in spec.kv)
    return ModelSpec(tuple(pools), state)


def read(step: Pass) -> list[Cached]:
    """For each row, the stamps of all that the pass reads of it."""
    found: list[Cached] = [[] for _ in step.rows]
    for span in step.spans:
        stamps = span.pool.extra(_NAME, 0).flatten(0, 1)[span.reads[:, : span.visible]]
        for cached, row, values in zip(found, step.rows, stamps.tolist(), strict=True):
            end = row[0].committed
            own = values[max(span.visible - end, 0) :]
            cached += enumerate(map(Stamp._make, own), end - len(own))
    if step.state is not None:
        stamps = step.state.tensor(_NAME)[0, step.slots]
        for cached, row, values in zip(found, step.rows, stamps.tolist(), strict=True):
            if row[0].committed:
                cached.append((row[0].committed - 1, Stamp._make(values)))
    return found


def last(cached: Cached) -> Stamp:
    return cached[-1][1] if cached else Stamp()


def newest(seq: KVLease) -> Stamp:
    """The stamp of its last committed token, outside a pass."""
    if not seq.committed:
        return Stamp()
    place = seq.locations(seq.committed - 1, seq.committed)
    return Stamp._make(seq.pool.extra(_NAME, 0).flatten(0, 1)[place][0].tolist())


def write(step: Pass, stamps: Sequence[Sequence[Stamp]]) -> None:
    """One for each new token of each row."""
    values = torch.tensor(stamps, dtype=torch.int32, device=step.spans[0].pool.device)
    for span in step.spans:
        span.pool.write_extra(_NAME, 0, span.writes, values.flatten(0, 1))
    if step.state is not None:
        step.state.tensor(_NAME)[:, step.slots] = values[:, -1]
