"""Tells a cache when a call of the model begins and ends, which transformers does not."""

from abc import ABC, abstractmethod
from typing import Any

import torch


class Hooked(ABC):
    @abstractmethod
    def _before(self, model: torch.nn.Module, batch: int, new: int) -> None: ...

    @abstractmethod
    def _after(self, *, completed: bool) -> None: ...


def install(model: torch.nn.Module) -> None:
    """Once a model. The hooks hold nothing, and ignore calls with any other cache."""
    if _before not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before, with_kwargs=True)
        model.register_forward_hook(_after, with_kwargs=True, always_call=True)


def _before(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if isinstance(cache := kwargs.get("past_key_values"), Hooked):
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        inputs = next((each for each in given if each is not None), None)
        if not isinstance(inputs, torch.Tensor) or inputs.dim() < 2 or not inputs.numel():
            raise ValueError(f"the model's input must be [rows, new tokens], got {inputs!r}")
        cache._before(model, *inputs.shape[:2])


def _after(model: torch.nn.Module, args: object, kwargs: dict[str, Any], output: object) -> None:
    if isinstance(cache := kwargs.get("past_key_values"), Hooked):
        cache._after(completed=output is not None)
