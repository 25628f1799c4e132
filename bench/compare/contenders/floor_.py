"""A bare, unchecked C++ free list behind the same binding."""

import kvpool_floor

from bench.compare.work import Case, Turns, Work, churn, looped


def alloc_release(case: Case) -> Work:
    pool, tokens = kvpool_floor.FreeList(case.pages, case.page_size), case.tokens
    churn(case, pool.alloc, kvpool_floor.Pages.release)

    def loop(turns: Turns) -> None:
        for _ in turns:
            pool.alloc(tokens).release()

    return looped(loop)
