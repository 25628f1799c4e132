"""Pools keep no history, so a backward pass would leave out all that went through them.

It is the backward pass that raises, since much inference runs with autograd left on.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch


def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError(
        "gradients do not flow through a PagedCache: call the model without it to train"
    )


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stored: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return stored.view_as(stored)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        _refuse()


def refuse_between(stored: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`stored`, which was read back from the pages that `source` was written to."""
    if source.requires_grad:
        stored = _Stored.apply(stored, source)  # type: ignore[no-untyped-call]
    return stored


def refuse_from(output: object) -> None:
    """A call's results also depend on earlier calls, which its own graph does not show."""
    if isinstance(output, Mapping):
        output = tuple(output.values())
    if isinstance(output, tuple):
        for each in output:
            refuse_from(each)
    elif isinstance(output, torch.Tensor) and output.grad_fn is not None:
        output.register_hook(_refuse)  # type: ignore[no-untyped-call]
