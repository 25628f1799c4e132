"""The small hybrid model and the generated workload that a bare `kvpool replay` runs."""

import random

import torch

from kvpool import KVSpec, StateSpec
from kvpool._replay.traces import Arrival
from kvpool.models import ModelSpec

_STATE = {"conv": ((3, 32), torch.bfloat16), "ssm": ((2, 8, 8), torch.float32)}
MODEL = ModelSpec(kv=(KVSpec(layers=2, heads=2, head_dim=16),), state=StateSpec(6, _STATE))
REQUESTS = 300
_WAVE, _BURST = 75, 25
_SYSTEM_PROMPTS, _SYSTEM_TOKENS = 3, 96
_TOO_LONG = 100_000  # More tokens than the default memory can ever hold.


def workload(requests: int, seed: int) -> list[Arrival]:
    """Waves: a burst of chat turns that outgrow the memory together, then long documents
    that each open with one of a few system prompts."""
    draw = random.Random(f"workload {seed}")
    arrivals, now = [], 0
    for number in range(requests):
        place = number % _WAVE
        if place < _BURST:
            arrivals.append(Arrival(now, draw.randint(4, 60), draw.randint(200, 300)))
        else:
            prompt = _TOO_LONG if place == _WAVE - 1 else draw.randint(100, 1200)
            system = (number % _SYSTEM_PROMPTS,)
            arrivals.append(Arrival(now, prompt, draw.randint(1, 10), system, _SYSTEM_TOKENS))
            now += round(draw.expovariate(1 / 200_000))
    return arrivals
