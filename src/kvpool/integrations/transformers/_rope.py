"""Rotary embeddings that change with the length of a pass, such as LongRoPE and dynamic NTK.

transformers rotates all of a pass by its greatest position, so a cached key may not be the one that
a later pass needs. A *rotation* is named by the shortest length that gets it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

from kvpool.integrations.transformers._stamps import Cached

MIXED = 0  # The rotation of a token that attended to keys of another. No pass has it.


@dataclass(frozen=True)
class _Switch:
    module: Any
    prefix: str  # of the module's attributes for this kind of layer
    kind: str
    length: int  # the greatest with the first rotation

    @property
    def is_dynamic(self) -> bool:
        return "dynamic" in self.kind

    def rotation(self, length: int) -> int:
        if length <= self.length:
            return 1
        return length if self.is_dynamic else self.length + 1

    def remembered(self) -> int:
        """Dynamic NTK keeps to the longest pass that it has seen, until one is under its switch."""
        seen = getattr(self.module, f"{self.prefix}max_seq_len_cached", 0)
        return int(seen) if self.is_dynamic else 0


def _switches(model: PreTrainedModel) -> Iterator[_Switch]:
    module: Any
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        for layers, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            settings, prefix = module.config.rope_parameters, f"{layers}_" if layers else ""
            settings = settings[layers] if layers else settings
            if "dynamic" in kind:
                yield _Switch(module, prefix, kind, module.original_max_seq_len)
            # PhiMoE scales its keys by length under every kind but the default.
            if kind == "longrope" or (kind != "default" and "long_mscale" in settings):
                kind = "longrope" if kind == "longrope" else "long_mscale"
                yield _Switch(module, prefix, kind, settings["original_max_position_embeddings"])


class Rope:
    """False for a model whose keys do not depend on the length."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._switches = list(_switches(model))
        self._model_type = model.config.model_type

    def __bool__(self) -> bool:
        return bool(self._switches)

    def rotation(self, length: int) -> int:
        """What a model that has run nothing else gives a pass of this length."""
        return max(switch.rotation(length) for switch in self._switches)

    def next_rotation(self, length: int) -> int:
        """What the model will give it, after all that it has run."""
        seen = (switch.remembered() for switch in self._switches if length >= switch.length)
        return self.rotation(max([length, *seen]))

    def forget(self) -> None:
        """Makes `next_rotation` equal `rotation`, as a short pass would."""
        for switch in self._switches:
            if switch.remembered() > switch.length:
                module, prefix = switch.module, switch.prefix
                setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
                setattr(module, f"{prefix}max_seq_len_cached", switch.length)

    def check_neighbours(self, lengths: Sequence[int]) -> None:
        longest = max(lengths)
        for row, length in enumerate(lengths):
            if self.rotation(length) != self.rotation(longest):
                raise ValueError(
                    f"{self._rule()}, so row {row}, of {length} tokens, would be rotated like its "
                    f"neighbour of {longest}: give them separate passes"
                )

    def check_cached(self, cached: Sequence[Cached], rotation: int, length: int) -> None:
        for row, stamps in enumerate(cached):
            if any(stamp.rotation != rotation for _, stamp in stamps):
                raise ValueError(
                    f"{self._rule()}, and row {row} holds tokens that were computed for another "
                    f"length than {length}: compute it from its first token in one pass"
                )

    def _rule(self) -> str:
        first = min(self._switches, key=lambda switch: switch.length)
        return f"{self._model_type}'s {first.kind} RoPE changes all keys past {first.length} tokens"
