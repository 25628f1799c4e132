"""What the runner and its workers share. A worker may have neither kvpool nor another engine."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from time import perf_counter_ns
from typing import TypeVar

T = TypeVar("T")
Turns = Iterator[None]

BATCH = 256  # requests in a decode step
PREFIX = 4096  # tokens in the prefix cases


@dataclass(frozen=True)
class Case:
    work: str  # the name of the function, in each contender that can do it
    page_size: int = 16
    pages: int = 1 << 17
    tokens: int = 0  # allocated, copied, or each request's context
    requests: int = 0  # served before the clock starts
    churned: bool = False
    device: str = "cpu"
    shape: tuple[int, int, int] = (0, 0, 0)  # layers, heads, head_dim: for the copies
    trace: tuple[tuple[int, int], ...] = field(default=(), repr=False)  # prompts and outputs

    @property
    def copied_bytes(self) -> int:
        """Whole pages of bf16 keys and values."""
        return -(-self.tokens // self.page_size) * self.page_size * 4 * math.prod(self.shape)


@dataclass
class Work:
    """`run(n)` does it n times, and returns the nanoseconds that count."""

    run: Callable[[int], int]
    note: str = ""  # how it would run differently on a GPU
    keep: object = None  # whatever must live as long as the work


def looped(loop: Callable[[Turns], object], note: str = "") -> Work:
    """The contender writes the loop: a function call for each turn would hide the fastest."""

    def run(count: int) -> int:
        turns = repeat(None, count)
        start = perf_counter_ns()
        loop(turns)
        return perf_counter_ns() - start

    return Work(run, note)


def churn(case: Case, take: Callable[[int], T], give: Callable[[T], object]) -> list[T]:
    """Leaves a pool 90% full, with its free pages in scattered runs. Keep the result."""
    if not case.churned:
        return []
    chance, left, held = random.Random(0), case.pages, []
    longest = max(8, case.pages // 2048)
    while left:
        pages = min(left, chance.randint(1, longest))
        held.append((pages, take(pages * case.page_size)))
        left -= pages
    chance.shuffle(held)
    while left < case.pages // 10:
        pages, lease = held.pop()
        give(lease)
        left += pages
    return [lease for _, lease in held]


def prompt(first: int, length: int = PREFIX) -> list[int]:
    """Prompts with different first tokens share nothing."""
    return [first, *(1000 + i * 7919 % 49000 for i in range(1, length))]
