"""References that are in no request's block table, and that vLLM frees without naming anyone."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kvpool import Pin
from kvpool._util.text import plural
from kvpool.integrations._engine.watch import Watch

OUTSIDE = "(no request)"

Part = tuple[str, list[int]]  # an owner's name, and its blocks
_Key = tuple[int, ...]


def ids_of(blocks: Iterable[Any]) -> list[int]:
    return [block.block_id for block in blocks if not block.is_null]


class Deferred:
    """Batches that wait for a step in flight. Each is freed whole, and so is known by its ids."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._batches: dict[_Key, list[list[Part]]] = {}

    def add(self, parts: list[Part]) -> None:
        if key := tuple(sorted(id for _, ids in parts for id in ids)):
            self._batches.setdefault(key, []).append(parts)

    def take(self, ids: list[int]) -> list[Part] | None:
        """A batch that is still in the scheduler's queue is not due, whoever frees it."""
        key = tuple(sorted(ids))
        batches = self._batches.get(key)
        if batches is None or len(batches) <= self._queued(key)[key]:
            return None
        if len(batches) == 1:
            del self._batches[key]
        return batches.pop(0)

    def waiting(self) -> list[str]:
        """The owners of the batches in the queue. Nobody is going to free any other."""
        if sum(map(len, self._batches.values())) > len(self._scheduler.deferred_frees):
            queued = self._queued()
            kept = {key: batches[: queued[key]] for key, batches in self._batches.items()}
            self._batches = {key: batches for key, batches in kept.items() if batches}
        return [name for same in self._batches.values() for parts in same for name, _ in parts]

    def _queued(self, like: _Key = ()) -> Counter[_Key]:
        queue = [blocks for _, blocks in self._scheduler.deferred_frees]
        if like:  # one block rules out nearly every other batch
            queue = [blocks for blocks in queue if all(id in like for id in ids_of(blocks[-1:]))]
        return Counter(tuple(sorted(ids_of(blocks))) for blocks in queue)


@dataclass
class _Hold:
    pin: Pin
    left: int


class Outside:
    """References that a connector takes from the pool itself, to offload or load a block."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._holds: dict[int, deque[_Hold]] = {}

    def took(self, ids: list[int]) -> None:
        label = f"a connector's references on {plural(len(ids), 'block')}, from block {ids[0]}"
        hold = _Hold(self._watch.hold([self._watch.owner(OUTSIDE)], label), len(ids))
        for id in ids:
            self._holds.setdefault(id, deque()).append(hold)

    def gave_up(self, ids: list[int]) -> None:
        for id in ids:
            # References are alike. Ending the oldest never makes a hold look older than it is.
            hold = self._holds[id].popleft()
            if not self._holds[id]:
                del self._holds[id]
            hold.left -= 1
            if not hold.left:
                self._watch.end_hold(hold.pin)
