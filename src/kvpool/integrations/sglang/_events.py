"""What each hook tells the books. Frees are told first, so that a bad one never happens."""

from collections.abc import Callable
from typing import Any

from kvpool import Owner
from kvpool.integrations.sglang._books import Batch, Books
from kvpool.shadow import ShadowPool

Call = Callable[..., Any]


class Events:
    def __init__(self, books: Books) -> None:
        from sglang.srt.mem_cache.unified_cache.cache_action import FreeComponentDeviceSlot

        self._books = books
        self._owner = books.requests.owner
        self._eviction = FreeComponentDeviceSlot
        self._told = False
        self._receiving: dict[int, Any] = {}

    # Whom the allocators are working for

    def _as(self, actor: Owner | Batch | None, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        books = self._books
        outer, books.actor = books.actor, actor
        try:
            return call(*args, **kwargs)
        finally:
            books.actor = outer

    def for_request(self, position: int) -> Call:
        def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            req = args[position] if position < len(args) else kwargs["req"]
            return self._as(self._owner(req), call, *args, **kwargs)

        return around

    def for_tree(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self._as(self._books.requests.tree, call, *args, **kwargs)

    def tree_action(self, call: Call, action: Any) -> Any:
        """An insert's other frees are of the request's own copies of what the tree has."""
        return self.for_tree(call, action) if type(action) is self._eviction else call(action)

    def match(self, call: Call, params: Any) -> Any:
        if params.cow_mamba and params.req is not None:
            return self._as(self._owner(params.req), call, params)
        return call(params)

    def extend(self, call: Call, batch: Any) -> Any:
        return self._as(Batch(batch.reqs, batch.extend_lens), call, batch)

    def decode(self, call: Call, batch: Any, token_per_req: int) -> Any:
        actor = Batch(batch.reqs, [token_per_req] * len(batch.reqs))
        return self._as(actor, call, batch, token_per_req)

    def speculate(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        counts = (kwargs["nxt_kv_lens_cpu"] - kwargs["cur_kv_lens_cpu"]).tolist()
        return self._as(Batch(kwargs["reqs"], counts), call, *args, **kwargs)

    def admit_states(self, call: Call, table: Any, reqs: Any, rows: Any) -> Any:
        new = [req for req in reqs if not req.kv.holds_mamba]
        counts = [1] * len(new)
        if table.enable_mamba_extra_buffer:
            untracked = [req for req in reqs if req.kv.mamba_ping_pong_track_buffer is None]
            new += untracked
            counts += [table.mamba_initial_tracking_slots] * len(untracked)
        return self._as(Batch(new, counts), call, table, reqs, rows)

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

    def alloc(self, allocator: Any, pool: ShadowPool, per_unit: int) -> Call:
        def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            before = allocator.available_size()
            indices = call(*args, **kwargs)
            # Reading the indices waits for the device, so a step within its pages skips that.
            if indices is not None and (per_unit == 1 or allocator.available_size() != before):
                self._books.allocated(pool, indices, per_unit)
            return indices

        return around

    def free(self, pool: ShadowPool, per_unit: int) -> Call:
        def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            indices: Any = args[0] if args else kwargs.get("free_index", kwargs.get("page_ids"))
            if not self._told and indices.numel():
                units = indices.reshape(-1).tolist()
                if per_unit > 1:
                    units = list(dict.fromkeys(index // per_unit for index in units))
                self._books.release(pool, self._books.caller(), units)
            return call(*args, **kwargs)

        return around

    def clear(self, pool: ShadowPool) -> Call:
        def around(call: Call) -> Any:
            self._books.cleared(pool)
            return call()

        return around

    def insert(self, call: Call, params: Any) -> Any:
        """The tree takes over what lies past the part that it had, with no allocator call."""
        books, result = self._books, call(params)
        firsts = params.value[result.prefix_len :: books.page_size].tolist()
        books.cached(books.kv, [index // books.page_size for index in firsts])
        if params.mamba_value is not None and not result.mamba_exist:
            books.cached(books.mamba, params.mamba_value.reshape(-1).tolist())
        return result

    def alloc_rows(self, call: Call, reqs: Any) -> Any:
        new = [req for req in reqs if not req.kv.holds_kv]
        rows = call(reqs)
        if rows is not None:
            for req in new:
                self._books.acquire(self._books.rows, self._owner(req), [req.kv.req_pool_idx])
        return rows

    def free_row(self, call: Call, req: Any) -> Any:
        if req.kv.holds_kv:  # else SGLang's own assertion fails
            self._books.release(self._books.rows, self._owner(req), [req.kv.req_pool_idx])
        return call(req)

    def alloc_buffer(self, call: Call) -> Any:
        index = call()
        if index is not None:
            self._books.acquire(self._books.metadata, self._books.caller(), [index])
        return index

    def free_buffer(self, call: Call, free_index: int) -> Any:
        req = self._receiving.get(free_index)
        owner = self._books.caller() if req is None else self._owner(req)
        self._books.release(self._books.metadata, owner, [free_index])
        return call(free_index)

    def backup(self, call: Call, req: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Saves, restores and discards all show in one field. An overwritten backup stays held."""
        books, before = self._books, req.kv.retraction_backup
        result = call(req, *args, **kwargs)
        after = req.kv.retraction_backup
        if after is None and before is not None:
            for lease in books.leases(self._owner(req), books.backups)[-1:]:
                lease.release()
        elif after is not before:
            books.backups.alloc(self._owner(req))
        return result

    def receive_on_host(self, call: Call, queue: Any, decode_req: Any) -> Any:
        return self.backup(lambda _: call(queue, decode_req), decode_req.req)

    # The scheduler's loop

    def step(self, call: Call) -> Any:
        self._books.requests.step()
        return call()

    def serve(self, call: Call) -> Any:
        try:
            return call()
        finally:
            self._books.watch.close()

    def refuse_beams(self, call: Call, /, *args: Any, **kwargs: Any) -> str:
        return "kvpool does not follow beam search: unset KVPOOL_WATCH to use it."
