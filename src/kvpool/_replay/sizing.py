"""Splits a memory budget between a model's pools, to suit the traffic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvpool import KVSpec, StateSpec
from kvpool._replay.traces import Arrival
from kvpool._replay.units import format_bytes
from kvpool.models import ModelSpec

MAX_RUNNING = 256
_MAX_PAGES = 1 << 28


@dataclass(frozen=True)
class Sizes:
    kv: list[tuple[str, KVSpec, int]]  # Name, spec and pages.
    states: list[tuple[str, StateSpec, int]]  # Name, spec and slots.
    host_bytes: int
    page_size: int
    chunk_size: int


def size_pools(
    model: ModelSpec,
    trace: Sequence[Arrival],
    *,
    memory: int,
    host_memory: int,
    page_size: int,
    chunk_size: int,
) -> Sizes:
    """Gives every pool room for the same number of typical requests, within `memory` bytes.

    A sliding-window pool is sized like a full one: all KV pools get the same number of pages.
    """
    page_bytes = page_size * sum(spec.bytes_per_token for spec in model.kv)
    slot_bytes = 0 if model.state is None else model.state.bytes_per_slot
    # Every pool has a padding unit, and needs one more to be of any use.
    least = 2 * (page_bytes + slot_bytes)
    if memory < least:
        raise ValueError(
            f"this model needs at least {least:,} bytes ({format_bytes(least)}) with "
            f"pages of {page_size:,} tokens, got {format_bytes(memory)}: raise --memory"
        )
    spare = memory - least
    slots = 1
    if model.state is not None:
        possible = [each for each in trace if each.length * page_bytes <= memory * page_size]
        typical = slot_bytes + page_bytes * (_typical_tokens(possible) / page_size + 1)
        slots = max(1, min(int(spare / typical), MAX_RUNNING))
        spare -= (slots - 1) * slot_bytes
    pages = 1 + spare // max(page_bytes, 1)
    if model.kv and pages > _MAX_PAGES:
        raise ValueError(
            f"a pool has {_MAX_PAGES:,} pages at most, got {pages:,}: "
            "lower --memory or raise --page-size"
        )
    return Sizes(
        kv=[(name, spec, pages) for name, spec in zip(_names(model.kv), model.kv, strict=True)],
        states=[] if model.state is None else [("state", model.state, slots)],
        host_bytes=host_memory,
        page_size=page_size,
        chunk_size=chunk_size,
    )


def stage_of(model: ModelSpec, stage: int, stages: int) -> ModelSpec:
    """A pipeline stage's layers, one of each kind at least. The first stage has the most, and the
    last, which also samples, half a share."""

    def share(layers: int) -> int:
        each = -(-2 * layers // (2 * stages - 1))
        return max(1, min(each, layers - stage * each))

    state = model.state and replace(model.state, layers=share(model.state.layers))
    return ModelSpec(tuple(replace(spec, layers=share(spec.layers)) for spec in model.kv), state)


def with_layers(sizes: Sizes, model: ModelSpec) -> Sizes:
    """The same pages and slots for another stage: equal books need equal pools."""
    kv = [(name, spec, pages) for (name, _, pages), spec in zip(sizes.kv, model.kv, strict=True)]
    states = [(name, model.state or spec, slots) for name, spec, slots in sizes.states]
    return replace(sizes, kv=kv, states=states)


def _typical_tokens(trace: Sequence[Arrival]) -> float:
    """A running request's mean length: each counts for as many steps as it stays."""
    total = sum((each.output_tokens + 1) * (each.prompt + each.length) / 2 for each in trace)
    return total / max(sum(each.output_tokens + 1 for each in trace), 1)


def _names(kv: Sequence[KVSpec]) -> list[str]:
    names = ["kv" if spec.window is None else "window" for spec in kv]
    return [name + (f"_{i}" if name in names[:i] else "") for i, name in enumerate(names)]
