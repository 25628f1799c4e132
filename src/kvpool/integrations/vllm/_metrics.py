"""Carries the ledger's figures from the scheduler's process to the front end's `/metrics`.

They travel in vLLM's own statistics, in a table of counts whose readers skip keys they do not know.
"""

import functools
import json
import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import Counter, Gauge

from kvpool import Ledger
from kvpool.integrations._figures import COUNTERS, GAUGES, figures
from kvpool.integrations.vllm import _vllm

_MARK = "kvpool:"
_EVERY = 1.0  # seconds


class Reporter:
    """In the scheduler. Each report reaches one of the front ends, so counters go as increases."""

    def __init__(self, ledger: Ledger, vllm_config: Any, block_bytes: int) -> None:
        self._block_bytes = block_bytes  # of one on the host, if there is a host store
        self._ledger, self._model = ledger, str(vllm_config.model_config.served_model_name)
        self._due, self._violations = 0.0, 0
        self._sent: dict[tuple[str, ...], float] = {}

    def add_to(self, stats: Any, *, idle: bool) -> None:
        now, violations = time.monotonic(), self._ledger.violations
        if now < self._due and not idle and violations == self._violations:
            return
        self._due, self._violations = now + _EVERY, violations
        samples = []
        for name, labels, value in self._figures():
            series = name, *labels.values()
            before = self._sent.get(series, 0) if name in COUNTERS else 0
            self._sent[series] = value
            samples.append((name, {"model_name": self._model, **labels}, value - before))
        stats.num_kv_fetch_reqs_by_stage[_MARK + json.dumps(samples)] = 0

    def _figures(self) -> Iterator[tuple[str, dict[str, str], float]]:
        """The books count the host in blocks, and an operator in bytes."""
        for name, labels, value in figures(self._ledger):
            if labels.get("pool") != "host" or name == "retractions":
                yield name, labels, value
            elif name == "host_blocks":
                yield "host_bytes", labels, value * self._block_bytes
            else:
                yield name, labels | {"unit": "byte"}, value * self._block_bytes


@functools.cache
def listen() -> None:
    """In a front end."""
    record = _vllm.StatLoggerManager.record

    @functools.wraps(record)
    def listening(self: Any, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        table = scheduler_stats.num_kv_fetch_reqs_by_stage if scheduler_stats else {}
        for key in [key for key in table if key.startswith(_MARK)]:
            del table[key]
            _publish(json.loads(key.removeprefix(_MARK)), kwargs.get("engine_idx") or 0)
        record(self, scheduler_stats, *args, **kwargs)

    _vllm.StatLoggerManager.record = listening


def _publish(samples: list[Any], engine: int) -> None:
    for name, labels, value in samples:
        series = _family(name, ("engine", *labels)).labels(engine, *labels.values())
        if isinstance(series, Counter):
            series.inc(value)
        else:
            series.set(value)


@functools.cache
def _family(name: str, labels: tuple[str, ...]) -> Counter | Gauge:
    if name in COUNTERS:
        return Counter(f"kvpool_{name}", COUNTERS[name], labels)
    return Gauge(f"kvpool_{name}", GAUGES[name], labels, multiprocess_mode="mostrecent")
