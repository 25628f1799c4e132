"""What the serving and the watching scheduler have in common."""

import inspect
import logging
from typing import Any

from kvpool.integrations._engine.books import Books
from kvpool.integrations.vllm import _contract, _metrics, _vllm

_log = logging.getLogger("kvpool")


class Base(_vllm.Scheduler):  # type: ignore[misc]
    _reporter: _metrics.Reporter | None = None

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM decides on async scheduling after the class has been named."""
        wanted = bool(vllm_config.scheduler_config.async_scheduling)
        if wanted == issubclass(cls, _vllm.AsyncScheduler):
            return super().__new__(cls)
        if wanted:
            return super().__new__(_asynchronous(cls))
        if cls.__module__ == __package__:
            return cls.__bases__[0](vllm_config, *args, **kwargs)
        raise RuntimeError(
            f"async scheduling is off, and {cls.__name__} is an AsyncScheduler: derive it from "
            "kvpool's PoolScheduler or Scheduler, which follow the engine"
        )

    @classmethod
    def check_settings(cls, vllm_config: Any) -> None:
        """Refuses what the settings alone rule out. The plugin asks before the weights load."""
        if vllm_config.diffusion_config is not None:
            raise RuntimeError(
                "kvpool cannot schedule a diffusion model: it needs vLLM's diffusion scheduler"
            )
        if vllm_config.attention_config.hisparse_config is not None:
            raise RuntimeError("kvpool cannot follow HiSparse, which has a second block pool")
        # An override of a method that vLLM no longer has would never be called.
        for name, expected in _contract.members_of("Scheduler").items():
            if expected is None:
                continue
            method = getattr(_vllm.Scheduler, name, None)
            names = list(inspect.signature(method).parameters)[1:] if method else None
            if names is None or names[: len(expected)] != expected:
                wanted = f"Scheduler.{name}({', '.join(expected)})"
                raise RuntimeError(f"kvpool needs vLLM's {wanted}, which has changed")

    def _report_to_front_end(self, books: Books, block_bytes: int = 0) -> None:
        self._reporter = _metrics.Reporter(books.ledger, self.vllm_config, block_bytes)
        plugins = _vllm.envs.VLLM_PLUGINS
        if plugins is not None and "kvpool" not in plugins:
            _log.warning("kvpool's metrics are missing from /metrics: add kvpool to VLLM_PLUGINS")
        if _vllm.envs.VLLM_USE_RUST_FRONTEND:
            _log.warning("the Rust front end lacks kvpool's metrics: set KVPOOL_WATCH_DIR")

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and self._reporter:
            self._reporter.add_to(stats, idle=not self.running)
        return stats

    def fail(self, request: Any) -> None:
        """It runs no more, and vLLM ends it with an error when the next result comes in."""
        if request in self.running:
            self.running.remove(request)
        for queue in self.kv_holding_waiting, self.waiting, self.async_kv_waiting:
            queue.remove_requests([request])
        request.num_computed_tokens = 0  # so that nothing of it is cached or sent
        request.drop_stale_output = True
        request.num_stale_output_tokens = request.num_in_flight_tokens
        message = "The scheduler mishandled this request's memory. The server's log says where."
        self.grammar_compile_error_reqs[request.request_id] = _vllm.RequestError(
            "internal_error", message, retryable=True
        )

    def has_requests(self) -> bool:
        """A leak must get its step even if nothing else is left to do."""
        return bool(super().has_requests() or self.grammar_compile_error_reqs or self._has_leak())

    def _has_leak(self) -> bool:
        raise NotImplementedError


def _asynchronous(cls: type[Base]) -> Any:
    bases = cls, _vllm.AsyncScheduler
    twins = [twin for twin in cls.__subclasses__() if twin.__bases__ == bases]
    return twins[0] if twins else type(f"Async{cls.__name__}", bases, {})
