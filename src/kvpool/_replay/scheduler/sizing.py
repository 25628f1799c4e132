"""Splits a memory budget between a model's pools, to suit the traffic."""

import bisect
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kvpool import KVSpec, StateSpec
from kvpool._replay.traces import Arrival
from kvpool._util.text import format_bytes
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
    prefix_cache: bool = True
    drafts: int = 0
    max_running: int = MAX_RUNNING
    host_cache: bool = False
    eviction: Literal["adaptive", "lru"] = "adaptive"


def size_pools(
    model: ModelSpec,
    trace: Sequence[Arrival],
    *,
    memory: int,
    host_memory: int,
    page_size: int,
    chunk_size: int,
    prefix_cache: bool = True,
    drafts: int = 0,
    max_running: int = MAX_RUNNING,
    host_cache: bool = False,
    eviction: Literal["adaptive", "lru"] = "adaptive",
) -> Sizes:
    """Gives every pool room for the same number of typical requests, within `memory` bytes.

    In a window pool a request takes only its window, and there is room for one prefill on top.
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
    token_bytes = sum(spec.bytes_per_token for spec in model.kv if spec.window is None)
    typical = _typical_tokens([each for each in trace if each.length * token_bytes <= memory])
    # A cached prefix needs a state and a window too, so sharing has a use for more than can run.
    shares = prefix_cache and model.kv and any(each.blocks for each in trace)
    most_requests = _MAX_PAGES if shares else max_running

    def split(full_pages: int) -> tuple[list[int], int]:
        """Each KV pool's pages, and the slots, that go with a full-attention pool of this size."""
        requests = min(full_pages / (typical / page_size + 1), most_requests)
        pages = []
        for spec in model.kv:
            each = min(typical, spec.window or typical) / page_size + 2
            prefill = window_pages(spec, max(chunk_size, 1 + drafts), page_size)
            pages.append(min(full_pages, int(requests * each) + prefill))
        return pages, max(1, int(requests))

    def cost(full_pages: int) -> int:
        pages, slots = split(full_pages)
        kv = sum((n + 1) * spec.bytes_per_token for n, spec in zip(pages, model.kv, strict=True))
        return kv * page_size + (slots + 1) * slot_bytes

    pages, slots = split(bisect.bisect_right(range(1, sys.maxsize), memory, key=cost))
    if max(pages, default=0) > _MAX_PAGES:
        raise ValueError(
            f"a pool has {_MAX_PAGES:,} pages at most, got {max(pages):,}: "
            "lower --memory or raise --page-size"
        )
    return Sizes(
        kv=list(zip(_names(model.kv), model.kv, pages, strict=True)),
        states=[] if model.state is None else [("state", model.state, slots)],
        host_bytes=host_memory,
        page_size=page_size,
        chunk_size=chunk_size,
        prefix_cache=prefix_cache,
        drafts=drafts,
        max_running=max_running,
        host_cache=host_cache,
        eviction=eviction,
    )


def window_pages(spec: KVSpec, step: int, page_size: int) -> int:
    """The most pages that one request needs, however long it is, at `step` tokens a step.

    That is its window, the step that it grows by, and the one before, which a pin may still cover.
    Neither end need fall on a page's edge.
    """
    return sys.maxsize if spec.window is None else (spec.window + 2 * step) // page_size + 2


def stage_of(model: ModelSpec, stage: int, stages: int) -> ModelSpec:
    """A pipeline stage's layers, one of each kind at least. The first stage has the most, and the
    last, which also samples, half a share."""

    def share(layers: int) -> int:
        each = -(-2 * layers // (2 * stages - 1))
        return max(1, min(each, layers - stage * each))

    state = model.state and replace(model.state, layers=share(model.state.layers))
    return ModelSpec(tuple(_first_layers(spec, share(spec.layers)) for spec in model.kv), state)


def _first_layers(spec: KVSpec, count: int) -> KVSpec:
    kept = [each._replace(layers=[n for n in each.layers if n < count]) for each in spec._extras]
    return replace(spec, layers=count, extra={each.name: each[1:] for each in kept if each.layers})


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
