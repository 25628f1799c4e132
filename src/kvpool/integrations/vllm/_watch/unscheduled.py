"""vLLM caches a chunk as it schedules it, and a preemption by priority can take the chunk back."""

from collections.abc import Iterable
from typing import Any

from kvpool import UncommittedError, _internal
from kvpool._util.text import quoted
from kvpool.integrations._engine.watch import Watch


class Unscheduled:
    """The blocks that were left cached and never computed. That harms nobody until one is hit."""

    def __init__(self, watch: Watch, scheduler: Any) -> None:
        self._watch, self._scheduler = watch, scheduler
        self._blocks: dict[int, tuple[object, str, int]] = {}  # by id: hash, request and site

    def preempt(self, original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._scheduler.prefix_replay_tokens:  # which computes a hit's last tokens again
            for blocks in self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks:
                for block in reversed(blocks):
                    tokens = block.block_hash_num_tokens
                    if tokens is not None and tokens <= request.num_computed_tokens:
                        break
                    if tokens is not None:
                        site = _internal.here(self._watch.ledger)
                        self._blocks[block.block_id] = block.block_hash, request.request_id, site
        return original(request, *args, **kwargs)

    def reused(self, blocks: Iterable[Any]) -> None:
        for block in blocks if self._blocks else ():
            self._blocks.pop(block.block_id, None)

    def hit(self, blocks: Iterable[Any], request_id: str | None) -> None:
        for block in blocks if self._blocks and request_id else ():
            cached_as, writer, site = self._blocks.pop(block.block_id, (None, "", 0))
            if cached_as is None or cached_as != block.block_hash or request_id is None:
                continue
            ledger = self._watch.ledger
            headline = (
                f"block {block.block_id} is a prefix hit of {quoted(request_id)}, but was never "
                f"computed: a preemption took back the chunk of {quoted(writer)} that it was for"
            )
            story = [("preempted", site), ("hit", _internal.here(ledger))]
            with self._watch.surviving():
                _internal.violate(
                    ledger, UncommittedError, headline, self._watch.owner(request_id), story
                )
