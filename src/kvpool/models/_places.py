"""Where each of a model's layers lies in its pools."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvpool.models._config import Config
from kvpool.models._layouts import BOTH, FULL, RECURRENT, SLIDING
from kvpool.models._spec import ModelSpec, _layer_spec, language_model


@dataclass(frozen=True)
class Place:
    kv: tuple[int, int] | None  # which of `ModelSpec.kv`, and which of that pool's layers
    state: int | None  # which of the state pool's layers


def places(values: Mapping[str, Any], spec: ModelSpec) -> list[Place]:
    """One for each of the model's layers, where `spec` is `from_config(values)`."""
    config, family = language_model(Config(values))
    found = []
    used: Counter[int] = Counter()
    states = 0
    for layer, kind in enumerate(family.layout(config)):
        kv = state = None
        if kind in (FULL, SLIDING, BOTH):
            own = _layer_spec(config, family, layer, kind, 1)
            pool = [replace(each, layers=1, dtype=own.dtype) for each in spec.kv].index(own)
            kv = pool, used[pool]
            used[pool] += 1
        if kind in (RECURRENT, BOTH):
            state = states
            states += 1
        found.append(Place(kv, state))
    return found
