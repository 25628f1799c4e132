"""One forward pass over some requests' leases."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import LinearAttentionLayer

from kvpool import KVLease, KVPool, StateLease, StatePool
from kvpool.integrations.transformers._layers import (
    AttentionLayer,
    HybridLayer,
    RecurrentLayer,
    Span,
)
from kvpool.models._places import Place

Row = tuple[Any, ...]  # a request's leases, one for each of the model's pools

# How many tokens a state's bytes hold, which the books cannot tell: they do not see a pass run.
# It is a tensor of the state, so that it follows every move, capture, hit, backup and transfer.
CONSUMED = "consumed"


def checked_rows(pools: Sequence[KVPool | StatePool], given: Iterable[Sequence[Any]]) -> list[Row]:
    rows = []
    for row in given:
        if not isinstance(row, Sequence) or not all(
            isinstance(lease, KVLease | StateLease) for lease in row
        ):
            raise TypeError(f"each row must be a sequence of KV and state leases, got {row!r}")
        if [lease.pool for lease in row] != list(pools):
            names = [pool.name for pool in pools]
            raise ValueError(f"each row must have a lease of this model's {names}, got {row!r}")
        if len(set(counts := [lease.committed for lease in row])) > 1:
            raise ValueError(f"a row's leases must have committed equally much, got {counts}")
        rows.append(tuple(row))
    if len({id(lease) for row in rows for lease in row}) < len(rows) * len(pools):
        raise ValueError("each row must have leases of its own, got one lease in two rows")
    return rows


def _check_consumed(state: StateLease, consumed: int) -> None:
    if (ahead := consumed - state.committed) > 0:
        raise ValueError(
            f"{state!r} has consumed {ahead} tokens that were not committed, and a "
            "state cannot roll back: commit that pass, or release the row"
        )
    if ahead:
        raise ValueError(
            f"{state!r} has {state.committed} tokens committed, but has consumed only {consumed}: "
            "it was captured before its pass, or committed without one. Capture after forward, "
            "and forget or clear a prefix cache that holds this state"
        )


class Pass:
    """The layers for `new` tokens after each row's committed ones.

    Models update a batch's states in place as one tensor, which scattered slots are not. So they
    get a copy, and `save` writes it back: a pass that fails leaves them as they were.
    """

    def __init__(
        self,
        kv: Sequence[KVPool],
        state: StatePool | None,
        places: Sequence[Place],
        rows: Sequence[Row],
        new: int,
    ) -> None:
        self.rows, self.new = rows, new
        self.spans = [Span(pool, [row[i] for row in rows], new) for i, pool in enumerate(kv)]
        self.layers: list[Any] = []
        self._recurrent: list[LinearAttentionLayer] = []
        for place in places:
            if place.kv is None:
                self.layers.append(RecurrentLayer(self.spans[0].past))
            else:
                kind = AttentionLayer if place.state is None else HybridLayer
                self.layers.append(kind(self.spans[place.kv[0]], place.kv[1]))
            if place.state is not None:
                self._recurrent.append(self.layers[-1])
        self.state = state
        if state is not None:
            self.slots = state.indices(row[-1] for row in rows).long()
            self._consumed = state.tensor(CONSUMED)[0, self.slots]
            for row, (consumed,) in zip(rows, self._consumed.tolist(), strict=True):
                _check_consumed(row[-1], consumed)
            if self.spans[0].past:
                self._load(state)

    def _load(self, state: StatePool) -> None:
        for index, layer in enumerate(self._recurrent):
            # transformers keeps one more column, the oldest, on which no output depends.
            layer.update_conv_state(pad(state.tensor("conv")[index, self.slots], (1, 0)))
            if "ssm" in state.spec.tensors:
                layer.update_recurrent_state(state.tensor("ssm")[index, self.slots])

    def save(self) -> None:
        """After this, everything that the pass computed is in the pools and may be committed."""
        for index, layer in enumerate(self.layers):
            if isinstance(layer, AttentionLayer) and not layer.written:
                raise RuntimeError(
                    f"layer {index} wrote nothing to the cache: is the model in training mode?"
                )
        if self.state is None:
            return
        results: dict[str, list[Any]] = {
            "conv": [layer.conv_states[0] for layer in self._recurrent],
            "ssm": [layer.recurrent_states[0] for layer in self._recurrent],
        }
        names = results.keys() & self.state.spec.tensors
        stacked = {name: torch.stack(results[name]).detach() for name in names}
        stacked["conv"] = stacked["conv"][..., 1:]
        # First, so that a state whose write is interrupted is refused.
        self.state.tensor(CONSUMED)[:, self.slots] = self._consumed + self.new
        for name, result in stacked.items():
            tensor = self.state.tensor(name)
            tensor[:, self.slots] = result.to(tensor.dtype)
