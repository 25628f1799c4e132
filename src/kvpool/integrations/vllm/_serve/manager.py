"""The calls by which vLLM's scheduler takes, caches and frees blocks, made on kvpool's books."""

from collections.abc import Container
from typing import Any

from kvpool import Pin
from kvpool.integrations._engine.books import Books
from kvpool.integrations.vllm import _settings, _vllm
from kvpool.integrations.vllm._serve import keys, states
from kvpool.integrations.vllm._serve.allocation import Allocation
from kvpool.integrations.vllm._serve.backups import Backups
from kvpool.integrations.vllm._serve.block_pool import BlockPool
from kvpool.integrations.vllm._serve.block_tables import Hit, Tables
from kvpool.integrations.vllm._serve.events import RouterEvents
from kvpool.integrations.vllm._serve.groups import Groups
from kvpool.integrations.vllm._serve.needs import Needs
from kvpool.integrations.vllm._serve.pins import Pins
from kvpool.integrations.vllm._serve.readings import Readings
from kvpool.integrations.vllm._serve.worker import Copies

_WAITING = _vllm.RequestStatus.WAITING, _vllm.RequestStatus.PREEMPTED
_RUNNING = _vllm.RequestStatus.RUNNING


class Manager(Readings):
    """A request carries its key, and its latest `Allocation` even after that has ended, so that a
    late use or a second free is named with its story."""

    def __init__(
        self, books: Books, vllm_config: Any, kv_cache_config: Any, host_blocks: int, **options: Any
    ) -> None:
        eviction = _settings.read(vllm_config).eviction
        groups = Groups(books.ledger, kv_cache_config, options, host_blocks, eviction)
        if vllm_config.kv_transfer_config:
            groups.checkpoints = []
        super().__init__(groups, kv_cache_config, collect_stats=options["collect_stats"])
        self._books, self.pins = books, Pins(books)
        self.watermark_blocks = int(options["watermark"] * kv_cache_config.num_blocks)
        self.block_pool = BlockPool(books, groups.blocks, self.pins)
        self.backups = Backups(groups, vllm_config, kv_cache_config)
        self._scheduled: dict[str, int] = {}  # this step's chunks that are not yet cached
        # What this step has cached and has yet to compute, by the length of a hit that reads it.
        self._new_states: list[tuple[int, keys.Key]] = []
        self._new_windows: list[tuple[int, keys.Key]] = []
        self._inside: dict[str, int] = {}  # where the passes start that write a checkpoint
        # In a hybrid, a block that held a state would read as NaN past a sequence's end.
        self._zeroes: bool = kv_cache_config.needs_kv_cache_zeroing
        self._to_zero: list[int] = []
        self._failed_loads: list[tuple[Allocation, list[int]]] = []  # to zero, from these columns
        self._written_inside: list[dict[int, states.Column]] = []  # to let go after this step
        self._starts_a_load = False  # whether this step does, by a connector
        self.is_preempting = self.may_back_up = False
        self.freed_unfinished: list[Any] = []  # requests that must start again, if they go on
        self.events = None
        if groups.cache is not None and options["enable_kv_cache_events"]:
            self.events = RouterEvents(groups, groups.cache, kv_cache_config)

    # Looking up

    def get_computed_blocks(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Any, int, int]:
        """Also gives where the request parts from earlier ones, if that is past its hit."""
        self.publish()
        limit = request.get_max_cache_hit_length(max_cache_hit_length)
        if self.backups.saved and (tokens := self.backups.resumes_at(request, limit)):
            return Hit(self.backups.saved[request.request_id].needs, must_wait=False), tokens, 0
        found = self.probe(request, limit)
        if found is None:
            return self.empty_kv_cache_blocks, 0, 0
        parts = found.known if found.known > found.tokens and len(self.groups.all) > 1 else 0
        if not found.tokens:
            return self.empty_kv_cache_blocks, 0, parts
        must_wait = any(
            tokens <= found.tokens and keys.agree(key, request.kvpool_key, tokens)
            for tokens, key in self._new_windows
        )
        return Hit(sum(found.needs), must_wait), found.tokens, parts

    def get_computed_blocks_for_connector(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Any, int, int, bool]:
        return *self.get_computed_blocks(request, max_cache_hit_length), False

    def defers_hit(self, new_computed_blocks: Hit) -> bool:
        return new_computed_blocks.must_wait

    # Allocating

    def allocate_slots(
        self, request: Any, num_new_tokens: int, num_lookahead_tokens: int = 0, **admission: Any
    ) -> Any:
        if admission or request.status is not _RUNNING:
            return self._admit(request, num_new_tokens, num_lookahead_tokens, **admission)
        allocation: Allocation = request.kvpool_allocation
        start = request.num_computed_tokens
        if start + num_new_tokens + num_lookahead_tokens <= allocation.room:
            return self.empty_kv_cache_blocks
        if allocation.request is None:
            self.report_use(allocation)
            return None
        allocation.settle(processed := start - request.num_in_flight_tokens)
        if allocation.room < 0:
            allocation.trim(processed)
        return self._grow(allocation, start, start + num_new_tokens, num_lookahead_tokens)

    def _grow(self, allocation: Allocation, start: int, end: int, lookahead: int) -> Tables | None:
        request, states = allocation.request, allocation.states
        before, state_start = allocation.widths, states.width if states else 0
        processed = start - request.num_in_flight_tokens
        if self.pins.covers_steps:
            self.pins.cover_windows(allocation, processed)
        if not allocation.grow(start, end, lookahead):
            return None
        if allocation.published + self.groups.page <= allocation.prefill_end:
            self._scheduled[request.request_id] = end
        if states and states.inside:
            self._inside[request.request_id] = start
        allocation.measure_room(processed, end)
        if self._zeroes:
            self._to_zero += allocation.pages_from(before)
        return Tables(allocation, before, state_start)

    def _admit(
        self,
        request: Any,
        num_new_tokens: int,
        lookahead: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: Any = None,
        num_external_computed_tokens: int = 0,
        delay_cache_blocks: bool = False,
        num_encoder_tokens: int = 0,
        full_sequence_must_fit: bool = False,
        reserved_blocks: int = 0,
        has_scheduled_reqs: bool = True,
        skip_zeroing_group_ids: Container[int] = (),
    ) -> Tables | None:
        """All is counted before anything is matched: a hit that was then refused would have changed
        the order of eviction."""
        groups, hit, loaded = self.groups, num_new_computed_tokens, num_external_computed_tokens
        start = min(request.num_computed_tokens + hit + loaded, groups.max_len)
        end = start + num_new_tokens
        allocation = self.allocations.get(request.request_id)
        if allocation:
            allocation.settle(processed := start - request.num_in_flight_tokens)
            allocation.trim(processed)
        elif request.num_computed_tokens and "kvpool_allocation" in vars(request):
            self.report_use(request.kvpool_allocation)
            return None
        spare = groups.blocks.available - (new_computed_blocks.needs if hit else 0)
        if has_scheduled_reqs and request.status in _WAITING:
            spare -= self.watermark_blocks
        saved = self.backups.saved.get(request.request_id)
        needs = Needs(groups, request, saved.allocation if saved else allocation, hit, start)
        if (
            (full_sequence_must_fit and needs.for_prompt() > spare)
            or needs.for_pass(end, lookahead, after_load=loaded > 0) > spare - reserved_blocks
            or (hit and not saved and self._state_is_being_computed(request, hit))
        ):
            if not has_scheduled_reqs and self.backups.saved:
                self.backups.make_room_for(request.request_id)
            return None
        if saved:
            allocation = request.kvpool_allocation = self.backups.restore(request.request_id)
            self.allocations[request.request_id] = allocation
        is_new, allocation = allocation is None, allocation or self._open(request, hit)
        before = list(allocation.widths)
        if loaded:
            allocation.expect_load(start)
            self._starts_a_load = True
        elif hit:
            allocation.skip_to(start)
        if self._zeroes:
            self._to_zero += allocation.pages_from(before, but=skip_zeroing_group_ids)
        tables = self._grow(allocation, start, end, lookahead)
        assert tables or not is_new, "it has taken more blocks than were counted"
        if delay_cache_blocks and tables:
            self.pins.begin_transfer(allocation, "load")
        return tables

    def _open(self, request: Any, hit: int) -> Allocation:
        groups, owner = self.groups, self._books.ledger.owner(request.request_id)
        key = None if groups.cache is None else self.key_of(request)
        allocation = request.kvpool_allocation = Allocation(groups, owner, request, key, hit)
        self.allocations[request.request_id] = allocation
        matched: tuple[Any, ...] = ()
        if groups.cache is not None and key is not None:
            matched = groups.cache.match(owner, key.for_lookup(), salt=key.salt, limit=hit)
            if groups.on_insert:  # what came from the host is cached again
                groups.on_insert(request)
        allocation.adopt(matched, groups.ledger.alloc(owner, *groups.uncached))
        if self.events and hit and request.kv_cache_report_mode == "full":
            self.events.report_hit(request, hit)
        return allocation

    def _state_is_being_computed(self, request: Any, hit: int) -> bool:
        """A pass can read pages that it is writing, but copies a state before it runs."""
        key = request.kvpool_key
        return any(at == hit and keys.agree(other, key, hit) for at, other in self._new_states)

    def report_use(self, allocation: Allocation) -> None:
        """Of one that has been freed. Its spent lease names that."""
        with self._books.surviving():
            if allocation.witness:
                allocation.witness.extend(1)

    def record_blocks_for_zeroing(self, request_id: str, start_token: int) -> None:
        starts = [group.pages(start_token) for group in self.groups.paged]
        self._failed_loads.append((self.allocations[request_id], starts))

    def take_new_block_ids(self) -> list[int]:
        ids, self._to_zero = self._to_zero, []
        while self._failed_loads:
            allocation, starts = self._failed_loads.pop()
            if allocation.request:  # or its blocks may be another's by now, loaded from the host
                ids += allocation.pages_from(starts)
        return ids

    def take_mamba_prefill_checkpoints(self) -> tuple[dict[int, Any], list[Pin]]:
        """For each group and request, how far into its pass to write one, and to which block."""
        self.publish()
        orders: dict[int, dict[str, tuple[int, int]]] = {}
        pins = []
        while self._inside:
            request_id, start = self._inside.popitem()
            allocation = self.allocations[request_id]
            assert allocation.states
            ((tokens, column),) = allocation.states.inside.items()
            for group, state in zip(self.groups.states, column, strict=True):
                orders.setdefault(group.place, {})[request_id] = tokens - start, state.slot
            if self.pins.covers_steps:
                pins.append(self.pins.cover_step(allocation, column))
            self._written_inside.append(allocation.states.inside)
        return orders, pins

    def take_boundary_state_offloads(self) -> dict[str, list[tuple[int, int, int]]]:
        """The new checkpoints that are still held, for a connector to store."""
        self.publish()
        offers: dict[str, list[tuple[int, int, int]]] = {}
        if checkpoints := self.groups.checkpoints:
            for request_id, tokens, column in checkpoints:
                for group, state in zip(self.groups.states, column, strict=True):
                    if not state.released:
                        offers.setdefault(request_id, []).append((group.place, state.slot, tokens))
            checkpoints.clear()
        return offers

    def end_step(self, *, writes: bool) -> Copies | None:
        """A step that touches no block leaves its copies to the next: the device may be asleep."""
        starts_a_load, self._starts_a_load = self._starts_a_load, False
        if not writes and not starts_a_load:
            return None
        plan = self.groups.blocks.take_plan()
        while self._written_inside:
            states.release(self._written_inside.pop())
        return Copies(plan, starts_a_load) if plan or (starts_a_load and self.groups.host) else None

    # Caching

    def new_step_starts(self) -> None:
        self._new_states.clear()
        self._new_windows.clear()

    def publish(self) -> None:
        """Caches this step's chunks. Only once its preemptions are over is each one certain."""
        if not self._scheduled:
            return
        self.groups.before_pass = True
        for request_id, end in self._scheduled.items():
            allocation = self.allocations[request_id]
            if key := allocation.key:
                before = allocation.published
                self._new_states += [(tokens, key) for tokens in allocation.publish(end)]
                if self.groups.reads_early and allocation.published > before:
                    self._new_windows.append((before + self.groups.page, key))
        self.groups.before_pass = False
        self._scheduled.clear()

    def cache_blocks(self, request: Any, num_computed_tokens: int) -> None:
        """vLLM says this of every result, but only a load's is news."""
        if request.status is _vllm.RequestStatus.WAITING_FOR_REMOTE_KVS and (
            allocation := self.allocations.get(request.request_id)
        ):
            allocation.loaded = 0
            # Its last token is computed again, and a state that has consumed it is no checkpoint.
            allocation.publish(min(num_computed_tokens, request.num_tokens - 1))

    def take_events(self) -> list[Any]:
        return self.events.take() if self.events else []

    def reset_prefix_cache(self) -> bool:
        if not self.allocations:
            self.backups.drop_all("the prefix cache was reset")  # which may keep blocks too
        if self.usage:
            return False
        self.forget_everything("the prefix cache was reset")
        if self.prefix_cache_stats is not None:
            self.prefix_cache_stats.reset = True
        return True

    def forget_everything(self, reason: str) -> None:
        """On both tiers. Running requests go on, and cache nothing more."""
        self.backups.drop_all(reason)
        if cache := self.events or self.groups.cache:
            cache.clear()

    def evict_blocks(self, block_ids: set[int]) -> None:
        """A connector says that these are not what they should be. A load is cached only once it
        has succeeded, so they seldom are; the cache cannot forget less than a whole salt."""
        for allocation in self.allocations.values():
            if self.groups.cache is None or not (key := allocation.key):
                continue
            for ids, cached in zip(allocation.ids(), allocation.cached_columns(), strict=True):
                if not block_ids.isdisjoint(filter(None, ids)):
                    allocation.key = None
                if not block_ids.isdisjoint(filter(None, ids[:cached])):
                    self.groups.cache.forget(key.salt)
                    self.backups.drop_all("a connector found cached blocks invalid")

    def rekey(self, request: Any, *, keep_caching: bool) -> None:
        """What its KV depends on has changed."""
        vars(request).pop("kvpool_key", None)
        self.backups.drop(request.request_id, "its key changed")
        if (allocation := self.allocations.get(request.request_id)) and allocation.key:
            allocation.key = self.key_of(request) if keep_caching else None
            allocation.prefill_end, allocation.room = request.num_tokens, -1

    # Letting go

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        """Before a send. Whoever loads a whole prompt computes its last token again, and needs
        that token's window."""
        if allocation := self.allocations.get(request_id):
            allocation.publish_all()
            allocation.trim(processed_computed_tokens - 1)

    def free(self, request: Any) -> None:
        """vLLM also frees a request that holds nothing, as when it aborts one that is waiting."""
        self._free(request, behind_a_step=False)

    def pop_blocks_for_free(self, request: Any) -> list[Pin]:
        """The scheduler gives the pin to `block_pool.free_blocks` after its step in flight."""
        return self._free(request, behind_a_step=True)

    def _free(self, request: Any, *, behind_a_step: bool) -> list[Pin]:
        allocation: Allocation | None = vars(request).get("kvpool_allocation")
        if allocation is None or allocation.request is None:
            self.backups.drop(request.request_id, request.status.name)
            if allocation and allocation.final and allocation.witness:
                allocation.witness.release()  # the books name it
            return []
        allocation.publish_all()  # first, since a pinned state cannot be cached
        pins = [self.pins.cover_step(allocation)] if behind_a_step else []
        if not request.is_finished() and not self.is_preempting:
            self.freed_unfinished.append(request)
            if request.status is _RUNNING and self._books.logging:
                self.pins.doubtful.append(self.pins.cover_step(allocation))
        del self.allocations[request.request_id]
        self._scheduled.pop(request.request_id, None)
        self._inside.pop(request.request_id, None)
        allocation.witness = next(iter(allocation.seqs or allocation.owner.leases), None)
        is_saved = self.is_preempting and self.may_back_up and self.backups.save(allocation)
        reason = allocation.end(preempted=self.is_preempting)
        if not is_saved:
            allocation.owner.retire(reason)
        return pins

    def close(self) -> None:
        """At shutdown, when requests in flight are no leak."""
        self.backups.drop_all("the engine shut down")
        self._books.end(allocation.owner for allocation in self.allocations.values())
        self.allocations.clear()
        self.pins.transfers.clear()
