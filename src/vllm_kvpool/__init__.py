"""The vLLM plugin. It lies outside `kvpool` so that, unless a scheduler of kvpool's is named, it
imports nothing of it.

vLLM imports a scheduler only after the weights have loaded, and never in its front end. This stops
a wrong version or setting before that, and has the front end publish kvpool's metrics.
"""

import functools
import pkgutil
from typing import Any

__all__ = ["register"]

_ADAPTER = "kvpool.integrations.vllm"


@functools.cache
def register() -> None:
    # Any version of vLLM must be able to run this.
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def checking(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = _scheduler_of_ours(arguments.scheduler_cls)
        config = create(arguments, *args, **kwargs)
        if scheduler:
            from kvpool.integrations.vllm import _metrics

            scheduler.check_settings(config)
            _metrics.listen()
        elif isinstance(config.additional_config, dict) and config.additional_config.get("kvpool"):
            raise ValueError(f"kvpool's settings need --scheduler-cls {_ADAPTER}.PoolScheduler")
        return config

    EngineArgs.create_engine_config = checking


def _scheduler_of_ours(named: Any) -> Any:
    """Importing the adapter checks vLLM's version."""
    if isinstance(named, str) and not named.startswith("vllm."):
        module, _, name = named.rpartition(".")
        named = pkgutil.resolve_name(f"{module}:{name}")
    ours = isinstance(named, type) and any(cls.__module__ == _ADAPTER for cls in named.__mro__)
    return named if ours else None
