"""Memcheck inside stock SGLang. `KVPOOL_WATCH=1` turns it on; there is nothing to call."""

import logging
import os
from collections.abc import Callable
from typing import Any

from kvpool import _internal
from kvpool.integrations._engine import settings
from kvpool.integrations._engine.hooks import Hook, apply_hooks, warn_if_untested
from kvpool.integrations._engine.watch import Watch
from kvpool.integrations.sglang._watch import hook_points, limits
from kvpool.integrations.sglang._watch.shadows import Shadows

__all__: list[str] = []

_TESTED = "1.0.1"
# Every free passes through these, so their lines would not tell one caller from another.
_PLUMBING = ("mem_cache/", "plugins/", "utils/", "managers/scheduler_components/request_retirer.py")


def _install() -> None:
    """Runs in each of SGLang's processes. Only a scheduler's gets as far as `_attach`."""
    if settings.mode() == "off":
        return
    warn_if_untested("sglang", _TESTED)
    start = Hook("sglang.srt.managers.scheduler:Scheduler.__init__", "self", _start)
    apply_hooks("SGLang", [start])


def _start(original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    original(scheduler, *args, **kwargs)
    _attach(scheduler)


def _attach(scheduler: Any) -> None:
    """By now the pools have their final sizes, and other plugins' hooks lie inside ours."""
    import sglang

    limits.require_supported(scheduler)
    for part in _PLUMBING:
        _internal.mark_library(os.path.join(sglang.__path__[0], "srt", part), True)
    shadows = Shadows(scheduler, Watch("SGLang", settings.mode()))
    hook_points.apply(scheduler, shadows)
    pools = ", ".join(pool.name for pool in shadows.pools)
    logging.getLogger("kvpool").warning("kvpool is watching: %s", pools)
