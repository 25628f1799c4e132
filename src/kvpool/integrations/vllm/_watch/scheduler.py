"""Where the watcher hooks into vLLM's scheduler, and the configurations that it refuses."""

from typing import Any

from kvpool import Ledger
from kvpool.integrations._engine import settings
from kvpool.integrations._engine.hooks import Hook, apply_hooks, cannot_watch
from kvpool.integrations._engine.watch import Watch
from kvpool.integrations.vllm import _contract, _settings
from kvpool.integrations.vllm._base import Base
from kvpool.integrations.vllm._watch.references import References
from kvpool.integrations.vllm._watch.requests import Endings


class Watching(Base):
    ledger: Ledger | None = None
    _endings: Endings | None = None

    @classmethod
    def check_settings(cls, vllm_config: Any) -> None:
        super().check_settings(vllm_config)
        if _settings.read(vllm_config) != _settings.Settings():
            raise ValueError(
                "kvpool: its settings are for kvpool.integrations.vllm.PoolScheduler, and "
                f"{cls.__name__} only watches vLLM's own allocator"
            )

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        self.check_settings(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)
        mode = settings.mode(default="raise")  # naming the class is the switch
        if mode == "off":
            return
        manager = self.kv_cache_manager
        if self.kv_cache_config.hisparse_host_num_blocks is not None or any(
            group.block_pool is not manager.block_pool
            for group in manager.coordinator.single_type_managers
        ):
            raise cannot_watch("vLLM", "it has more than one block pool, as with HiSparse")
        # Whole stacks, as nearly every free comes through the same two lines of vLLM.
        watch = Watch("vLLM", mode, stacks=True)
        references = References(watch, self)
        self.ledger, self._endings = watch.ledger, Endings(watch, self, references)
        roots = {
            "Scheduler": self,
            "ECConnectorBase": self.ec_connector,
            "KVCacheManager": manager,
            "KVCacheCoordinator": manager.coordinator,
            "BlockPool": manager.block_pool,
        }
        hooks = [
            Hook(target, _contract.parameters_of(target), around)
            for target, around in _hooks(references, self._endings).items()
            if roots[target.partition(".")[0]] is not None
        ]
        apply_hooks("vLLM", hooks, roots)
        references.adopt()
        self._report_to_front_end(watch)

    def _has_leak(self) -> bool:
        return self._endings is not None and self._endings.has_leak()


def _hooks(references: References, endings: Endings) -> dict[str, Any]:
    return {
        # Where a reference count changes.
        "BlockPool.get_new_blocks": references.get_new,
        "BlockPool.touch": references.touch,
        "BlockPool.free_blocks": references.free,
        "BlockPool.unpin_blocks": references.unpin,
        # For whom.
        "KVCacheManager.allocate_slots": references.allocate,
        "KVCacheManager.remove_skipped_blocks": references.skip,
        "KVCacheCoordinator.free": endings.free,
        # What leaves its request now, to be freed after a step in flight.
        "KVCacheCoordinator.pop_blocks_for_free": endings.pop,
        "KVCacheManager.take_mamba_prefill_checkpoints": references.take_checkpoints,
        "Scheduler._preempt_request": references.unscheduled.preempt,
        # A request's end, which a connector may delay.
        "Scheduler._free_request": endings.finish,
        "Scheduler._connector_finished": endings.ask_connector,
        "ECConnectorBase.request_finished": endings.ask_connector,
        "Scheduler._free_blocks": endings.forget,
        "Scheduler.schedule": endings.schedule,
        "Scheduler.update_from_output": endings.update,
        "Scheduler.shutdown": endings.shutdown,
    }
