"""What each hook tells the shadows. Frees are told first, so that a bad one never happens."""

from collections.abc import Callable
from typing import Any

from kvpool import Owner, _internal
from kvpool.integrations.sglang._watch.shadows import Shadows, Takers
from kvpool.integrations.sglang._watch.transfers import Transfers
from kvpool.shadow import ShadowPool

Call = Callable[..., Any]


class Handlers:
    def __init__(self, scheduler: Any, shadows: Shadows) -> None:
        from sglang.srt.mem_cache.unified_cache import cache_action
        from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

        self._scheduler, self._shadows = scheduler, shadows
        self._owner, self._owners = shadows.requests.owner, shadows.requests.owners
        self._ledger, self._read = shadows.watch.ledger, shadows.backlog.read
        self._actions, self._parts = cache_action, ComponentType
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._pipelined = scheduler.pp_group.world_size > 1
        self.transfers = Transfers(shadows)
        self._told = False
        self._receiving: dict[int, Any] = {}

    # Whom the allocators are working for

    def _as(self, actor: Owner | Takers | None, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        shadows = self._shadows
        outer, shadows.actor = shadows.actor, actor
        try:
            return call(*args, **kwargs)
        finally:
            shadows.actor = outer

    def for_request(self, position: int) -> Call:
        def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            req = args[position] if position < len(args) else kwargs["req"]
            return self._as(self._owner(req), call, *args, **kwargs)

        return around

    def for_tree(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self._as(self._shadows.requests.tree, call, *args, **kwargs)

    def tree_action(self, call: Call, action: Any) -> Any:
        """An insert's other frees are of the request's own copies of what the tree has."""
        kind = type(action)
        if kind is self._actions.FreeComponentDeviceSlot or (
            kind is self._actions.FreeDeviceKVFullOnly and action.tree_owned
        ):
            return self.for_tree(call, action)
        return call(action)

    def match(self, call: Call, params: Any) -> Any:
        if params.cow_mamba and params.req is not None:
            return self._as(self._owner(params.req), call, params)
        return call(params)

    def extend(self, call: Call, batch: Any) -> Any:
        return self._as(Takers(self._owners(batch.reqs), list(batch.extend_lens)), call, batch)

    def decode(self, call: Call, batch: Any, token_per_req: int) -> Any:
        actor = Takers(self._owners(batch.reqs), token_per_req, _internal.here(self._ledger))
        return self._as(actor, call, batch, token_per_req)

    def speculate(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        counts = (kwargs["nxt_kv_lens_cpu"] - kwargs["cur_kv_lens_cpu"]).tolist()
        return self._as(Takers(self._owners(kwargs["reqs"]), counts), call, *args, **kwargs)

    def admit_states(self, call: Call, table: Any, reqs: Any, rows: Any) -> Any:
        new = [req for req in reqs if not req.kv.holds_mamba]
        counts = [1] * len(new)
        if table.enable_mamba_extra_buffer:
            untracked = [req for req in reqs if req.kv.mamba_ping_pong_track_buffer is None]
            new += untracked
            counts += [table.mamba_initial_tracking_slots] * len(untracked)
        return self._as(Takers(self._owners(new), counts), call, table, reqs, rows)

    def end_transfers(self, call: Call, queue: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._receiving = {item.metadata_buffer_index: item.req for item in queue.queue.items()}
        try:
            return call(queue, *args, **kwargs)
        finally:
            self._receiving = {}

    def already_told(self, call: Call) -> Any:
        """The allocator calls its own `free`, for what was queued or never handed out."""
        self._told = True
        try:
            return call()
        finally:
            self._told = False

    # What they do

    def alloc(self, pool: ShadowPool) -> Call:
        shadows = self._shadows

        def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            indices = call(*args, **kwargs)
            if indices is not None:
                takers = shadows.actor
                if not isinstance(takers, Takers):
                    takers = Takers([shadows.caller()], indices.numel())
                self._read(indices, shadows.allocated, pool, takers)
                if kwargs.get("swa") is not None:
                    # The fused kernel takes window pages without a call to their allocator.
                    self._read(self._in_window(indices), shadows.allocated, shadows.window, takers)
            return indices

        return around

    def free(self, pool: ShadowPool, judge: Call) -> Call:
        def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            if not self._told:
                indices = args[0] if args else kwargs.get("free_index", kwargs.get("page_ids"))
                self._free(indices, judge, pool)
            return call(*args, **kwargs)

        return around

    # Window pages are freed by the full pages that map to them, often in a group of many requests'.

    def free_window(self, call: Call, free_index: Any) -> Any:
        self._free(self._in_window(free_index), self._shadows.freed_tokens, self._shadows.window)
        return call(free_index)

    def free_window_segment(self, call: Call, free_index: Any, *, start_pos: int) -> Any:
        firsts = self._in_window(free_index[:: self._shadows.page_size])
        self._free(firsts, self._shadows.freed_segment, self._shadows.window)
        return call(free_index, start_pos=start_pos)

    def _free(self, indices: Any, judge: Call, pool: ShadowPool | None) -> None:
        if indices.numel():
            self.transfers.end_finished()
            self._read(indices, judge, pool, self._shadows.caller())

    def _in_window(self, indices: Any) -> Any:
        return self._allocator.full_to_swa_index_mapping[indices]

    def clear(self, pool: ShadowPool) -> Call:
        def around(call: Call) -> Any:
            self.transfers.end_finished()
            self._shadows.backlog.then(self._shadows.cleared, pool)
            return call()

        return around

    def insert(self, call: Call, params: Any) -> Any:
        """The tree takes over what lies past the part that it had, with no allocator call. With a
        window it also takes pages in place of those that it had evicted."""
        shadows, size = self._shadows, self._shadows.page_size
        firsts = params.value[::size]
        if shadows.window is not None:
            params.track_adopted_ranges = True
            in_window = self._in_window(firsts)  # the insert changes the mapping
        result, owner = call(params), shadows.caller()
        adopted = result.adopted_ranges or {}

        def hand_over(pool: ShadowPool, indices: Any, start: int, stop: int) -> None:
            if start < stop:
                self._read(indices[start // size : stop // size], shadows.cached, pool, owner)

        for start, stop in adopted.get(self._parts.FULL, ()):
            hand_over(shadows.kv, firsts, start, min(stop, result.prefix_len))
        hand_over(shadows.kv, firsts, result.prefix_len, len(params.value))
        if shadows.window is not None:
            for start, stop in adopted.get(self._parts.SWA, ()):
                hand_over(shadows.window, in_window, start, stop)
        if params.mamba_value is not None and not result.mamba_exist:
            self._read(params.mamba_value, shadows.cached, shadows.mamba, owner)
        return result

    def alloc_rows(self, call: Call, reqs: Any) -> Any:
        new = [req for req in reqs if not req.kv.holds_kv]
        rows = call(reqs)
        if rows is not None:
            for req in new:
                self._shadows.acquire(self._shadows.rows, self._owner(req), req.kv.req_pool_idx)
        return rows

    def free_row(self, call: Call, req: Any) -> Any:
        if req.kv.holds_kv:  # else SGLang's own assertion fails
            self._shadows.release(self._shadows.rows, self._owner(req), [req.kv.req_pool_idx])
        return call(req)

    def alloc_buffer(self, call: Call) -> Any:
        index = call()
        if index is not None:
            self._shadows.acquire(self._shadows.metadata, self._shadows.caller(), index)
        return index

    def free_buffer(self, call: Call, free_index: int) -> Any:
        req = self._receiving.get(free_index)
        owner = self._shadows.caller() if req is None else self._owner(req)
        self._shadows.release(self._shadows.metadata, owner, [free_index])
        return call(free_index)

    def backup(self, call: Call, req: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Saves, restores and discards all show in one field. An overwritten backup stays held."""
        shadows, before = self._shadows, req.kv.retraction_backup
        result = call(req, *args, **kwargs)
        after = req.kv.retraction_backup
        if after is None and before is not None:
            for lease in shadows.leases(self._owner(req), shadows.backups)[-1:]:
                lease.release()
        elif after is not before:
            shadows.backups.alloc(self._owner(req))
        return result

    def receive_on_host(self, call: Call, queue: Any, decode_req: Any) -> Any:
        return self.backup(lambda _: call(queue, decode_req), decode_req.req)

    # The scheduler's loop

    def step(self, call: Call) -> Any:
        scheduler, shadows = self._scheduler, self._shadows
        self.transfers.end_finished()
        if shadows.backlog.entries:
            shadows.backlog.catch_up()
        if not scheduler.pause_state.may_launch():
            shadows.watch.check()  # a pause leaves the batches as they are
        elif self._pipelined:
            running, last = scheduler.running_mbs, scheduler.mbs
            shadows.requests.step(_members(running), _members(last), grace=2 * len(running) - 1)
        else:
            last = scheduler.last_batch
            shadows.requests.step(set(scheduler.running_batch.reqs), last.reqs if last else (), 1)
        return call()

    def result(self, call: Call, batch: Any, result: Any) -> Any:
        if self._shadows.backlog.entries:
            self._shadows.backlog.catch_up(batch.forward_iter or 0)
        return call(batch, result)

    def serve(self, call: Call) -> Any:
        try:
            return call()
        finally:
            self._shadows.close()

    def refuse_beams(self, call: Call, /, *args: Any, **kwargs: Any) -> str:
        return "kvpool does not follow beam search: unset KVPOOL_WATCH to use it."


def _members(batches: list[Any]) -> set[Any]:
    return {req for batch in batches if batch is not None for req in batch.reqs}
