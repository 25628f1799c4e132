"""Tells the shadow pool of each reference that vLLM takes or gives up, and whose it is."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from kvpool import CorruptionError, Owner, _internal
from kvpool._util.text import plural, quoted
from kvpool.integrations._engine.watch import Watch
from kvpool.integrations.vllm._watch.detached import OUTSIDE, Deferred, Outside, Part, ids_of
from kvpool.integrations.vllm._watch.unscheduled import Unscheduled
from kvpool.shadow import ShadowPool

Call = Callable[..., Any]


class References:
    def __init__(self, watch: Watch, scheduler: Any) -> None:
        self._watch = watch
        self._pool = scheduler.kv_cache_manager.block_pool
        self._groups = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._unreal = len(self._pool.blocks) == 1  # with no KV it has only the null block
        units = len(self._pool.blocks) - 1 + self._unreal
        self.shadow = ShadowPool(watch.ledger, units=units, first=1, name="kv", unit="block")
        self.deferred = Deferred(scheduler)
        self.unscheduled = Unscheduled(watch, scheduler)
        self._outside = Outside(watch)
        self._request: str | None = None  # whose call this is: the pool is never told
        self._got_new = False
        self._copies: list[Part] = []
        self._copies_seen = [0] * len(self._groups)
        self._drift = 0  # in free blocks, as last reported

    def adopt(self) -> None:
        """What a connector took while the scheduler was being built."""
        held = [block for block in self._pool.blocks for _ in range(block.ref_cnt)]
        self._took(self.shadow.share, ids_of(held))

    def get_new(self, original: Call, num_blocks: int) -> Any:
        blocks = original(num_blocks)
        self._got_new = True
        self.unscheduled.reused(blocks)
        self._took(self._acquire, ids_of(blocks))
        return blocks

    def touch(self, original: Call, blocks: Iterable[Any]) -> None:
        blocks = list(blocks)
        self.unscheduled.hit(blocks, self._request)
        original(blocks)
        self._took(self.shadow.share, ids_of(blocks))

    def free(
        self, original: Call, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any
    ) -> None:
        original(self._release(list(ordered_blocks)), *args, **kwargs)

    def unpin(self, original: Call, blocks: Iterable[Any], on_reuse: Call) -> None:
        original(self._release(list(blocks)), on_reuse)

    def skip(self, original: Call, request_id: str, *args: Any, **kwargs: Any) -> Any:
        return self.on_behalf(request_id, original, request_id, *args, **kwargs)

    def on_behalf(self, request_id: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._request = self._request, request_id
        try:
            return call(*args, **kwargs)
        finally:
            self._request = outer

    def allocate(self, original: Call, request: Any, *args: Any, **kwargs: Any) -> Any:
        # This runs for every request at every step, and seldom gets a block.
        outer, self._request, self._got_new = self._request, request.request_id, False
        try:
            result = original(request, *args, **kwargs)
        finally:
            self._request = outer
        if self._got_new:
            self._note_copies(request.request_id)
        return result

    def take_checkpoints(self, original: Call) -> Any:
        """vLLM frees the blocks of a step's checkpoints and copies together, right after this."""
        result = original()
        for orders in result[0].values():
            for request_id, (_, block) in orders.items():
                name = f"{request_id} (checkpoint)"
                self.shadow.transfer(
                    self._watch.owner(request_id), [block], self._watch.owner(name)
                )
                self._copies.append((name, [block]))
        if self._copies:
            self.deferred.add(self._copies)
            self._copies, self._copies_seen = [], [0] * len(self._groups)
        return result

    def defer(self, request_id: str, blocks: list[Any]) -> None:
        if ids := ids_of(blocks):
            name = f"{request_id} (deferred free)"
            owner, to = self._watch.owner(request_id), self._watch.owner(name)
            if not self.shadow.transfer(owner, ids, to):
                blocks[:] = self._only_held(owner, blocks)
                self.shadow.transfer(owner, ids := ids_of(blocks), to)
            self.deferred.add([(name, ids)])

    def compare(self) -> None:
        """Finds a reference count that changed where there is no hook, by the free blocks."""
        drift = self._pool.get_num_free_blocks() - self.shadow.available + self._unreal
        if drift == self._drift:
            return
        self._drift = drift
        if not drift:
            return
        more = f"{plural(abs(drift), 'free block')} {'more' if drift > 0 else 'fewer'}"
        headline, owner = f"vLLM counts {more} than the calls to its pool explain", None
        for block in self._pool.blocks[1:]:
            if len(holders := self.shadow.holders(block.block_id)) != block.ref_cnt:
                owner = holders[0] if holders else None
                headline += f": block {block.block_id} has a ref_cnt of {block.ref_cnt}, and "
                headline += f"is held by {', '.join(quoted(o.id) for o in holders[:3]) or 'nobody'}"
                break
        ledger = self._watch.ledger
        with self._watch.surviving():
            _internal.violate(
                ledger, CorruptionError, headline, owner, [("found", _internal.here(ledger))]
            )

    def _took(self, record: Callable[[Owner, list[int]], object], ids: list[int]) -> None:
        if not ids:
            return
        record(self._watch.owner(OUTSIDE if self._request is None else self._request), ids)
        if self._request is None:
            self._outside.took(ids)

    def _acquire(self, owner: Owner, ids: list[int]) -> None:
        with self._watch.surviving():
            self.shadow.acquire(owner, ids)
            return
        self.shadow.share(owner, ids)  # logged, and the request has them all the same

    def _release(self, blocks: list[Any]) -> list[Any]:
        """Returns what vLLM may free: in log mode, a wrong free is left out."""
        if not (ids := ids_of(blocks)):
            return blocks
        if self._request is None and (parts := self.deferred.take(ids)):
            for name, part in parts:
                self.shadow.release(self._watch.owner(name), part)
            return blocks
        owner = self._watch.owner(OUTSIDE if self._request is None else self._request)
        if not self.shadow.release(owner, ids):
            blocks = self._only_held(owner, blocks)
            self.shadow.release(owner, ids := ids_of(blocks))
        if self._request is None:
            self._outside.gave_up(ids)
        return blocks

    def _only_held(self, owner: Owner, blocks: list[Any]) -> list[Any]:
        left, held = Counter(self.shadow.held_by(owner)), []
        for block in blocks:
            if left[block.block_id] > 0:
                left[block.block_id] -= 1
                held.append(block)
        return held

    def _note_copies(self, request_id: str) -> None:
        """Copy-on-write keeps both ends of a copy without calling the pool: the request's
        reference on the end that leaves its table, and a new one on the end that stays."""
        for number, group in enumerate(self._groups):
            for pair in group._pending_cow_copies[self._copies_seen[number] :]:
                self._copies_seen[number] += 1
                name = f"{request_id} (copy-on-write)"
                owner, copy = self._watch.owner(request_id), self._watch.owner(name)
                for block in pair:
                    if any(block is kept for kept in reversed(group.req_to_blocks[request_id])):
                        self.shadow.share(copy, [block.block_id])
                    else:
                        self.shadow.transfer(owner, [block.block_id], copy)
                self._copies.append((name, ids_of(pair)))
