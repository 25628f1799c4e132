"""A call's mask, positions and images: whether they follow from a row, and what they add to it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from transformers import PreTrainedModel

from kvpool.integrations.transformers import _arguments, _images
from kvpool.integrations.transformers._stamps import Cached, Stamp, last


def check_unpadded(cached: Sequence[Cached]) -> None:
    for row, stamps in enumerate(cached):
        if any(stamp.padding for _, stamp in stamps):
            raise ValueError(
                f"row {row} holds padding, which forward would attend to: go on with a "
                "PagedCache and the row's attention_mask, or compute it without padding"
            )


def check_known(cached: Sequence[Cached], known: Sequence[bool], own: Sequence[str]) -> None:
    """All images have the same placeholder ids, so a prefix hit may hold another request's.

    Nor was a hit computed with the call's `own` arguments, which may be meant for the whole text.
    """
    for row, stamps in enumerate(cached):
        if not known[row] and any(stamp.opaque for _, stamp in stamps):
            raise ValueError(
                f"row {row} holds tokens that their ids do not determine (an image, embeddings, or "
                "a mask, positions or other argument of the caller's own), and they may be "
                "another request's. Pass same_inputs=True if the row is this request's own, or "
                "was matched under ids or a salt that tell such inputs apart"
            )
        if not known[row] and stamps and own:
            raise ValueError(
                f"row {row} holds tokens that were computed without {', '.join(own)}, which may "
                "change them. Start from an empty row, or pass same_inputs=True if they are as "
                "this request needs them"
            )


def plain_stamps(
    model: PreTrainedModel, cached: Sequence[Cached], rotation: int, inputs: dict[str, Any]
) -> list[list[Stamp]]:
    """For tokens that have no padding and are numbered on from their row's last."""
    opaque = _by_token(_undetermined(model, inputs), *inputs["input_ids"].shape)
    return [
        [Stamp(rotation, 0, end.shift, end.opaque | flag) for flag in accumulate(flags, max)]
        for end, flags in zip(map(last, cached), opaque, strict=True)
    ]


def _undetermined(model: PreTrainedModel, inputs: dict[str, Any]) -> torch.Tensor | bool:
    return bool(_arguments.callers_own(model, inputs)) or _images.stand_ins(model, inputs)


def _by_token(values: torch.Tensor | bool, batch: int, new: int) -> list[list[int]]:
    if isinstance(values, bool):
        return [[int(values)] * new] * batch
    return values.long().expand(batch, new).tolist()


class Inputs:
    """A call with a `PagedCache`, whose rows have `past` tokens each.

    An M-RoPE model that is given no positions would go by its last prompt, so this adds them to
    `inputs`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        cached: Sequence[Cached],
        past: int,
        new: int,
        inputs: dict[str, Any],
    ) -> None:
        self._cached, self._past, self._new = cached, past, new
        self._ends, batch = [last(each) for each in cached], len(cached)
        self._mrope = _images.moves_positions(model)
        mask = inputs.get("attention_mask")
        self._custom = mask is not None and not (isinstance(mask, torch.Tensor) and mask.dim() == 2)
        # For each row, the padding before each token and after the last.
        if self._custom:
            self._padding = [[end.padding] * (past + new + 1) for end in self._ends]
        elif mask is None:
            self._padding = [[0] * (past + new + 1)] * batch
        elif mask.shape[1] < past + new:
            raise ValueError(
                f"attention_mask must cover the cache's {past} tokens and the {new} new ones, got "
                f"{mask.shape[1]}: generate() feeds cached tokens again with use_cache=False, and "
                "in some releases with prefill_chunk_size"
            )
        else:
            hidden = (mask == 0).cumsum(1).expand(batch, -1)
            self._padding = [[0, *row] for row in hidden.tolist()]
        self._opaque = _by_token(_undetermined(model, inputs), batch, new)

        if self._mrope and inputs.get("position_ids") is None:
            if _images.has_images(inputs):
                inputs["position_ids"] = _images.positions(model, past, inputs)
            else:
                numbers = [[self._next(row, past + i) for i in range(new)] for row in range(batch)]
                inputs["position_ids"] = torch.tensor(numbers, device=model.device)
        if (positions := inputs.get("position_ids")) is None:
            self._positions = [list(range(past, past + new))] * batch
        else:
            # M-RoPE has three for each token, which may follow the token's place in the text.
            flat = positions[-3:].amax(0) if positions.dim() == 3 else positions
            self._positions = _by_token(flat, batch, new)

    @property
    def length(self) -> int:
        """As the rotary embedding sees it."""
        return max(map(max, self._positions)) + 1

    def _next(self, row: int, index: int) -> int:
        """The position of a token of text that goes on from the row."""
        return index - self._padding[row][index] + self._ends[row].shift

    def _is_hidden(self, row: int, index: int) -> bool:
        return self._padding[row][index + 1] > self._padding[row][index]

    def check(self, *, given: bool) -> None:
        """A cache may hide more of its own tokens, or skip positions, as the stock cache may."""
        past = self._past
        for row, cached in enumerate(self._cached):
            for index, stamp in () if self._custom else cached:
                hidden = self._padding[row][index + 1]
                if hidden < stamp.padding or (given and hidden > stamp.padding):
                    raise ValueError(
                        f"row {row} was computed with {stamp.padding} of its first {index + 1} "
                        f"tokens as padding, got an attention_mask that hides {hidden}"
                    )
            if not past or self._is_hidden(row, past):
                continue
            expected, got = self._next(row, past), self._positions[row][0]
            exact = given or (self._mrope and not self._opaque[row][0])
            if got != expected and (exact or not got):
                raise ValueError(
                    f"row {row} must go on at position {expected}, got {got}. generate() starts "
                    "again at 0 with use_cache=False, with a prompt that has no new token, and in "
                    "some releases with prefill_chunk_size"
                )

    def stamps(self, rotations: Sequence[int]) -> list[list[Stamp]]:
        rows: list[list[Stamp]] = []
        for row, (_, _, shift, opaque) in enumerate(self._ends):
            rows.append([])
            for index, position in enumerate(self._positions[row], self._past):
                padding = self._padding[row][index + 1]
                if not self._is_hidden(row, index):
                    own = position - (index - padding)
                    # The text after an image goes on from the greatest of its positions.
                    shift = max(own, shift - 1) if self._mrope else own
                opaque |= self._opaque[row][index - self._past] or self._custom or shift != 0
                rows[-1].append(Stamp(rotations[row], padding, shift, opaque))
        return rows
