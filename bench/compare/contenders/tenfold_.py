"""kvpool again, with ten times the pool or ten times the context, for the same pages moved."""

from dataclasses import replace

from bench.compare.contenders import kvpool_
from bench.compare.work import Case, Work

_MOST_PAGES = 1 << 24


def alloc_release(case: Case) -> Work | None:
    if 10 * case.pages > _MOST_PAGES:
        return None
    return kvpool_.alloc_release(replace(case, pages=10 * case.pages))


def decode_step(case: Case) -> Work:
    return kvpool_.decode_step(replace(case, pages=10 * case.pages, tokens=10 * case.tokens))
