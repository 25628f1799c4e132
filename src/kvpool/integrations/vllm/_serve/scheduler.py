"""What a vLLM scheduler does differently when it serves from kvpool's books."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from kvpool import DoubleReleaseError, Ledger, _internal
from kvpool._util.text import quoted
from kvpool.integrations._engine import settings
from kvpool.integrations._engine.books import Books
from kvpool.integrations.vllm import _contract, _settings, _vllm
from kvpool.integrations.vllm._base import Base
from kvpool.integrations.vllm._serve import start_up, support
from kvpool.integrations.vllm._serve.manager import Manager

_owner_of = operator.attrgetter("kvpool_allocation.owner")


class Serving(Base):
    """`schedule` itself is vLLM's own."""

    ledger: Ledger
    kv_cache_manager: Manager

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        self.check_settings(vllm_config)
        # The books are the allocator, so KVPOOL_WATCH=0 has nothing to turn off.
        self._books = Books("vLLM", settings.mode(default="raise"))
        self.ledger = self._books.ledger
        self._host = start_up.HostSize(0, 0)
        # vLLM has no setting for its manager, and connectors bind to it before this returns.
        module = _vllm.scheduler_module
        theirs, module.KVCacheManager = module.KVCacheManager, self._make_manager
        try:
            super().__init__(vllm_config, *args, **kwargs)
        finally:
            module.KVCacheManager = theirs
        if not isinstance(self.kv_cache_manager, Manager):
            raise support.refusal("its scheduler has made a cache manager of its own")
        self._pins = self.kv_cache_manager.pins
        self._pins.covers_steps = self.defer_block_free
        if self.cache_config.block_size != self.block_size and self.prefill_chunk_alignment == 1:
            self._mamba_block_aligned_split = self._split_at_checkpoints
        if connector := self.connector:
            update = connector.update_connector_output
            connector.update_connector_output = functools.partial(self._hear_connector, update)
        self._report_to_front_end(self._books, self._host.block_bytes)
        _hear_of_new_weights()
        # An engine in the caller's own process may be dropped without a shutdown.
        self._close = weakref.finalize(self, self.kv_cache_manager.close)

    @classmethod
    def check_settings(cls, vllm_config: Any) -> None:
        super().check_settings(vllm_config)
        support.require_settings(vllm_config)
        start_up.require_memory(vllm_config, _settings.read(vllm_config).host_memory)

    def _make_manager(self, kv_cache_config: Any, **options: Any) -> Manager:
        support.require_cache(self.vllm_config, kv_cache_config, options)
        config, host_memory = self.vllm_config, _settings.read(self.vllm_config).host_memory
        support.require_connector(self.connector, beside_a_host_tier=bool(host_memory))
        if host_memory:
            self._host = start_up.prepare_workers(config, host_memory)
            start_up.announce(config, kv_cache_config.num_blocks, self._host)
        return Manager(self._books, config, kv_cache_config, self._host.blocks, **options)

    def add_request(self, request: Any) -> None:
        if self.connector is None and self.kv_cache_manager.events is None:
            request._block_hasher = None  # nobody would read the hashes of its answer
        if (lora := request.lora_request) and lora.load_inplace:
            self.adapter_changed(lora.lora_int_id)
        super().add_request(request)

    def adapter_changed(self, lora_id: int) -> None:
        self.kv_cache_manager.reloads[lora_id] += 1
        for request in self.requests.values():
            if request.lora_request and request.lora_request.lora_int_id == lora_id:
                self.kv_cache_manager.rekey(request, keep_caching=False)

    def weights_changed(self) -> None:
        """vLLM leaves it to the caller to reset the cache, but a host tier would keep old KV for
        far longer than the device does."""
        if self._host.blocks:
            self.kv_cache_manager.forget_everything("the weights changed")

    # A step, and its checks

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        manager, pins, in_flight = self.kv_cache_manager, self._pins, self.sched_step_seq
        if manager.freed_unfinished:
            self._check_early_frees()
        manager.may_back_up = True  # any other preemption is for a reset
        plan = super().schedule(*args, **kwargs)
        manager.may_back_up = False
        # A worker zeroes new blocks even if all who got them were preempted again.
        writes = bool(plan.total_num_scheduled_tokens or plan.new_block_ids_to_zero)
        if copies := manager.end_step(writes=writes):
            plan.kvpool_copies = copies
        if pins.slid:
            self.deferred_frees.append((in_flight, pins.slid))
            pins.slid = []
        if manager.freed_unfinished and not self._books.logging:
            self._check_early_frees()
        self._check_leaks()
        self._books.export_if_due()
        return plan

    def _check_early_frees(self) -> None:
        """Whoever was freed must start again from its first token."""
        manager, pins = self.kv_cache_manager, self._pins
        while manager.freed_unfinished:
            request = manager.freed_unfinished.pop()
            goes_on = request.num_computed_tokens and not request.is_finished()
            if goes_on and request.kvpool_allocation.request is None:
                manager.report_use(request.kvpool_allocation)
                self.fail(request)
        pins.release(pins.doubtful)
        pins.doubtful.clear()

    def _check_leaks(self) -> None:
        allocations = self.kv_cache_manager.allocations
        live, lost = [*map(_owner_of, self.running)], set()
        if len(live) != len(allocations) or self.kv_cache_manager.freed_unfinished:
            lost = self._lost()
            live = [allocation.owner for id, allocation in allocations.items() if id not in lost]
        backups = self.kv_cache_manager.backups
        waiting = backups.owners(self.requests) if backups.saved else []
        self.ledger.check(live + waiting)
        if len(waiting) < len(backups.saved):  # it was logged
            for id in backups.saved.keys() - {owner.id for owner in waiting}:
                backups.drop(str(id), "it was lost")
        for id in lost:  # it was logged
            request = allocations[id].request
            if self.requests.get(id) is not request:
                self._free_request_blocks(request)
            elif request.is_finished():
                self._free_blocks(request)
            else:
                self.fail(request)

    def _lost(self) -> set[str]:
        """Whoever holds blocks must be running, waiting, failing or known to a connector."""
        lost = self.kv_cache_manager.allocations.keys() - self._pins.transfers.keys()
        lost -= self.grammar_compile_error_reqs.keys()
        for queue in self.running, self.kv_holding_waiting, self.waiting, self.async_kv_waiting:
            if lost:
                lost.difference_update(request.request_id for request in queue)
        return lost

    def _has_leak(self) -> bool:
        return bool(self.kv_cache_manager.freed_unfinished or self._lost())

    def _split_at_checkpoints(self, request: Any, num_new_tokens: int, *found: int) -> int:
        """vLLM ends chunks on its smallest blocks, and a hit must end on a block of every group."""
        count = super()._mamba_block_aligned_split(request, num_new_tokens, *found)
        start = request.num_computed_tokens + sum(found)
        return self.kv_cache_manager.up_to_checkpoint(request, start, count)

    # Letting go

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        self.kv_cache_manager.is_preempting = True
        try:
            super()._preempt_request(request, *args, **kwargs)
        finally:
            self.kv_cache_manager.is_preempting = False

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = super()._free_request(request, *args, **kwargs)
        allocation = self.kv_cache_manager.allocations.get(request.request_id)
        if allocation and request.request_id in self._kv_transfer_req_ids:  # its free was delayed
            self._pins.begin_transfer(allocation, "send")
        return result

    def _free_blocks(self, request: Any) -> None:
        if self.requests.get(request.request_id) is request:
            super()._free_blocks(request)
        else:
            self._free_request_blocks(request)  # a second time, which the books name

    def _update_from_kv_xfer_finished(self, kv_connector_output: Any) -> None:
        # After vLLM's frees, since a connector may add to what it reports as it hears of it.
        super()._update_from_kv_xfer_finished(kv_connector_output)
        self._pins.end_transfers(kv_connector_output.finished_recving or ())
        self._pins.end_transfers(kv_connector_output.finished_sending or ())

    def _hear_connector(self, update: Callable[[Any], None], output: Any) -> None:
        """A connector first drops what it knows to be stale. vLLM would then assert."""
        update(output)
        sent = output.finished_sending
        for id in sent - self.requests.keys() if sent else ():
            sent.remove(id)
            headline = f"a connector has ended a send of {quoted(id)}, which was already freed"
            story = [("released again", _internal.here(self.ledger))]
            _internal.violate(self.ledger, DoubleReleaseError, headline, None, story)

    # Going back

    def _update_waiting_for_remote_kv(self, request: Any) -> None:
        allocation = self.kv_cache_manager.allocations.get(request.request_id)
        failed = request.request_id in self.failed_recving_kv_req_ids
        if failed and allocation and allocation.lacks_its_window():
            request.num_computed_tokens = 0
        super()._update_waiting_for_remote_kv(request)

    def _handle_stopped_request(self, request: Any) -> Any:
        # Its last token may have been in flight when it was preempted.
        self.kv_cache_manager.backups.drop(request.request_id, "its turn ended")
        finished = super()._handle_stopped_request(request)
        # A session's state cannot give back the drafts or the step that went past its turn's end.
        groups = self.kv_cache_manager.groups
        overran = self.num_spec_tokens or request.num_in_flight_tokens
        if not finished and overran and (groups.states or groups.rings):
            self._free_request_blocks(request)
            self.reset_preempted_req_ids.add(request.request_id)  # or the worker keeps its column
            request.num_computed_tokens = 0
        return finished

    def _update_request_as_session(self, session: Any, update: Any) -> Any:
        if taken := super()._update_request_as_session(session, update):
            # Its draft KV was computed for the token that has gone, and so fits no key.
            self.kv_cache_manager.rekey(session, keep_caching=not self.num_hash_lookahead_tokens)
        return taken

    def shutdown(self) -> None:
        super().shutdown()
        self._close()


@functools.cache
def _hear_of_new_weights() -> None:
    """vLLM gives the model or an adapter's id other weights without telling the scheduler."""
    engine = _vllm.EngineCore
    add, remove = engine.add_lora, engine.remove_lora
    set_version, call = engine.set_weight_version, engine.collective_rpc

    def add_lora(core: Any, lora_request: Any) -> Any:
        if isinstance(core.scheduler, Serving) and lora_request.load_inplace:
            core.scheduler.adapter_changed(lora_request.lora_int_id)
        return add(core, lora_request)

    def remove_lora(core: Any, lora_id: int) -> Any:
        if isinstance(core.scheduler, Serving):
            core.scheduler.adapter_changed(lora_id)
        return remove(core, lora_id)

    def set_weight_version(core: Any, weight_version: str) -> Any:
        if isinstance(core.scheduler, Serving) and weight_version != core.get_weight_version():
            core.scheduler.weights_changed()
        return set_version(core, weight_version)

    def collective_rpc(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        # An engine makes such calls before it has a scheduler, too.
        if method in _contract.WEIGHT_UPDATES and isinstance(vars(core).get("scheduler"), Serving):
            core.scheduler.weights_changed()
        return call(core, method, *args, **kwargs)

    for hook in add_lora, remove_lora, set_weight_version, collective_rpc:
        setattr(engine, hook.__name__, functools.wraps(getattr(engine, hook.__name__))(hook))
