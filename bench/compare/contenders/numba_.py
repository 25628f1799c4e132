"""What a user would write instead: an unchecked free list, compiled by Numba."""

import numba
import numpy as np

from bench.compare.work import Case, Turns, Work, churn, looped


@numba.njit
def _take(free: np.ndarray, count: int) -> np.ndarray:
    """`free[0]` is how many pages follow it."""
    free[0] -= count
    return free[free[0] + 1 : free[0] + 1 + count].copy()


@numba.njit
def _give(free: np.ndarray, pages: np.ndarray) -> None:
    top = free[0] + 1
    for i in range(len(pages)):
        free[top + i] = pages[i]
    free[0] += len(pages)


def alloc_release(case: Case) -> Work:
    free = np.arange(case.pages + 1, dtype=np.int32)
    free[0] = case.pages
    churn(
        case, lambda tokens: _take(free, tokens // case.page_size), lambda pages: _give(free, pages)
    )
    count = -(-case.tokens // case.page_size)

    def loop(turns: Turns) -> None:
        for _ in turns:
            _give(free, _take(free, count))

    return looped(loop)
