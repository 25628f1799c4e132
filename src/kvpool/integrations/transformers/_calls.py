"""Tells a cache what transformers does not: that a call begins or ends, or that it is dropped."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from kvpool.integrations.transformers import _gradients, _images

# Where their LongRoPE switches, these drop the cache and compute the whole text again.
_RECOMPUTING = ("phi3", "phimoe")


class Hooked(ABC):
    @abstractmethod
    def _before(self, model: object, batch: int, new: int, inputs: dict[str, Any]) -> None: ...

    @abstractmethod
    def _after(self, *, completed: bool) -> None: ...

    @abstractmethod
    def _start_over(self) -> None: ...

    @abstractmethod
    def _shifts(self) -> list[int]: ...


def cache_keyword(model: PreTrainedModel) -> str:
    """Newer releases say `cache`, and warn of the older name."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def install(model: PreTrainedModel) -> None:
    """Once a model. The hooks hold nothing, and ignore calls with any other cache."""
    if _before in model._forward_pre_hooks.values():
        return
    model.register_forward_pre_hook(_before, with_kwargs=True)
    model.register_forward_hook(_after, with_kwargs=True, always_call=True)
    if model.config.model_type in _RECOMPUTING:
        name = "prepare_inputs_for_generation"
        setattr(model, name, partial(_prepare, getattr(model, name), cache_keyword(model)))
    if _images.moves_positions(model):
        name = "_prepare_position_ids_for_generation"
        setattr(model, name, partial(_number, getattr(model, name), model.base_model))


def _find(values: Iterable[object]) -> Hooked | None:
    return next((each for each in values if isinstance(each, Hooked)), None)


def _prepare(
    stock: Callable[..., dict[str, Any]],
    keyword: str,
    /,
    *args: Any,
    inputs_embeds: object = None,
    **kwargs: Any,
) -> dict[str, Any]:
    """Empties a dropped cache and puts it back, or generation would go on outside the pools.

    `generate()` looks for `inputs_embeds` in this signature.
    """
    inputs = stock(*args, inputs_embeds=inputs_embeds, **kwargs)
    if (cache := _find(kwargs.values())) and not _find(inputs.values()):
        # Some releases drop the cache and still feed only the new tokens, losing the context.
        kwargs["next_sequence_length"] = None
        inputs = stock(*args, inputs_embeds=inputs_embeds, **kwargs)
        if (positions := inputs.get("position_ids")) is not None and positions.min() > 0:
            raise ValueError(
                "at its LongRoPE switch this model computes its whole text again, got only a part: "
                "give generate() all the ids, and no prefill_chunk_size"
            )
        cache._start_over()
        inputs[keyword] = cache
    return inputs


def _number(
    stock: Callable[..., torch.Tensor], base: Any, prompt: torch.Tensor, inputs: dict[str, Any]
) -> torch.Tensor:
    """`generate()` would shift the positions as for the model's last prompt, whosever that was."""
    if cache := _find(inputs.values()):
        shifts = cache._shifts()
        base.rope_deltas = None  # It then numbers the whole prompt afresh.
        if any(shifts) and not _images.has_grids(inputs):
            beams = max(len(shifts) // len(prompt), 1)
            base.rope_deltas = torch.tensor(shifts[::beams], device=prompt.device)[:, None]
    return stock(prompt, inputs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]] | None:
    if not (cache := _find((*args, *kwargs.values()))):
        return None
    names = inspect.signature(model.forward).parameters if args else ()
    inputs = dict(**dict(zip(names, args, strict=False)), **kwargs)
    given = inputs.get("input_ids"), inputs.get("inputs_embeds")
    tokens = next((each for each in given if each is not None), None)
    if not isinstance(tokens, torch.Tensor) or tokens.dim() < 2 or not tokens.numel():
        raise ValueError(f"the model's input must be [rows, new tokens], got {tokens!r}")
    cache._before(model, tokens.shape[0], tokens.shape[1], inputs)
    return (), inputs


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
) -> None:
    if cache := _find((*args, *kwargs.values())):
        cache._after(completed=output is not None)
        _gradients.refuse_from(output)
