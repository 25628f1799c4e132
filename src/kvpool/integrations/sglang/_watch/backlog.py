"""Judges indices that lie on a device, in order, without making the scheduler wait for them."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvpool import Ledger, _internal

_FEW = 256  # so many indices are quicker to list than to reach through NumPy


def on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def start_copy(tensor: torch.Tensor) -> tuple[Any, Any]:
    """An array that will have the values, and an event that says when."""
    host = tensor.to("cpu", non_blocking=True)
    event = torch.get_device_module(tensor.device).Event()
    event.record()
    return host.numpy(), event


class _Entry(NamedTuple):
    judge: Callable[..., object]
    arguments: tuple[Any, ...]
    copy: Any  # the event, or None if there is nothing to wait for
    site: int
    passes: int  # launched before it


class Backlog:
    def __init__(self, ledger: Ledger, passes: Callable[[], int]) -> None:
        self._ledger, self._passes = ledger, passes
        self.entries: deque[_Entry] = deque()

    def read(self, indices: Any, judge: Callable[..., object], *arguments: Any) -> None:
        """Calls `judge(*arguments, values)` in its turn. `indices` is a tensor or an array, and
        `values` an array or a list."""
        if isinstance(indices, torch.Tensor):
            if indices.ndim != 1:
                indices = indices.reshape(-1)
            if not on_host(indices):
                values, copy = start_copy(indices)
                self._append(judge, (*arguments, values), copy)
                return
            indices = indices.tolist() if indices.numel() <= _FEW else indices.numpy()
        if self.entries:
            self.then(judge, *arguments, indices.copy())  # the engine may write to its own
        else:
            judge(*arguments, indices)

    def then(self, judge: Callable[..., object], *arguments: Any) -> None:
        """At once, unless something earlier is still on its way."""
        self.catch_up()
        if self.entries:
            self._append(judge, arguments, None)
        else:
            judge(*arguments)

    def catch_up(self, finished_pass: int = 0) -> None:
        """Judges what has arrived. It waits only for copies that were queued ahead of that pass,
        whose result the scheduler is about to wait for."""
        while self.entries:
            judge, arguments, copy, site, passes = self.entries[0]
            if copy is not None and not copy.query():
                if passes >= finished_pass:
                    return
                copy.synchronize()
            self.entries.popleft()
            _internal.backdate(self._ledger, site)
            try:
                judge(*arguments)
            finally:
                _internal.backdate(self._ledger, 0)

    def _append(self, judge: Callable[..., object], arguments: tuple[Any, ...], copy: Any) -> None:
        site = _internal.here(self._ledger)
        self.entries.append(_Entry(judge, arguments, copy, site, self._passes()))
