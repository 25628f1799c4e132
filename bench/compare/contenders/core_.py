"""kvpool's C++ core, with every check and without Python."""

import kvpool_floor

from bench.compare.work import BATCH, Case, Work, churn


def alloc_release(case: Case) -> Work:
    core = kvpool_floor.Core(case.pages, case.page_size)
    churn(case, core.take, core.give)
    return Work(lambda count: core.alloc_release(case.tokens, count))


def decode_step(case: Case) -> Work:
    core = kvpool_floor.Core(case.pages, case.page_size)
    return Work(lambda count: core.decode(BATCH, case.tokens, count))
