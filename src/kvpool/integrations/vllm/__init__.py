"""Classes for vLLM's `--scheduler-cls`.

`PoolScheduler` serves from kvpool's books. `Scheduler` keeps vLLM's own allocator, and watches it.
Each follows the engine's scheduling mode, and the `Async` classes are what they then become.
"""

from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._serve.scheduler import Serving
from kvpool.integrations.vllm._watch.scheduler import Watching

__all__ = ["AsyncPoolScheduler", "AsyncScheduler", "PoolScheduler", "Scheduler"]


class PoolScheduler(Serving):
    """vLLM's scheduler, with kvpool as its allocator and prefix cache. `ledger` has the books."""


class AsyncPoolScheduler(PoolScheduler, _vllm.AsyncScheduler):  # type: ignore[misc]
    """What `PoolScheduler` becomes under async scheduling."""


class Scheduler(Watching):
    """vLLM's scheduler and allocator, watched. `ledger` is None with `KVPOOL_WATCH=0`."""


class AsyncScheduler(Scheduler, _vllm.AsyncScheduler):  # type: ignore[misc]
    """What `Scheduler` becomes under async scheduling."""
