"""What is measured."""

from collections.abc import Iterator
from dataclasses import replace

from bench.compare.work import BATCH, PREFIX, Case

REFERENCE = Case("", page_size=16, pages=1 << 17)
SIZES = (16, 1024, 16384)
CONTEXT = 1024
# vLLM keeps a Python object for each page, and SGLang copies its whole free list on each free.
MOST_PEER_PAGES = 1 << 18

TITLES = {
    "alloc_release": "alloc and release",
    "decode_step": f"decode step, {BATCH} requests",
    "state_slot": "state slot",
    "hit_from_list": f"prefix hit, {PREFIX} tokens, list",
    "hit_from_array": f"prefix hit, {PREFIX} tokens, array",
    "miss_insert_evict": f"prefix miss, insert, evict, {PREFIX} tokens",
    "backup_restore": "backup and restore",
    "bookkeeping": "bookkeeping, bytes a page",
    "whole_trace": "whole trace",
}


def all_cases(base: Case, page_sizes: list[int], log_pools: list[int]) -> Iterator[Case]:
    """`base` has the device, the model's shape and the trace."""
    books = replace(REFERENCE, device=base.device)
    for page_size in page_sizes:
        sized = replace(books, page_size=page_size)
        for tokens in SIZES:
            for pages in (1 << log for log in log_pools):
                for churned in (False, True):
                    if tokens <= page_size * (pages // 10 if churned else pages):
                        yield replace(
                            sized, work="alloc_release", tokens=tokens, pages=pages, churned=churned
                        )
        pages = BATCH * (2 * CONTEXT // page_size + 3)
        yield replace(sized, work="decode_step", tokens=CONTEXT, pages=pages)
        for work in ("hit_from_list", "hit_from_array", "miss_insert_evict"):
            yield replace(sized, work=work, pages=8 * -(-PREFIX // page_size))
        pages = 2 * -(-PREFIX // page_size)
        yield replace(sized, work="backup_restore", tokens=PREFIX, pages=pages, shape=base.shape)
    yield replace(books, work="state_slot", page_size=1, pages=256)
    yield replace(books, work="bookkeeping")
    yield replace(books, work="whole_trace", trace=base.trace)


def describe(case: Case) -> list[str]:
    parts = [f"{case.tokens} tokens"] if case.tokens else []
    if case.work == "whole_trace":
        parts.append(f"{len(case.trace)} requests")
    if case.work != "state_slot":
        parts.append(f"page {case.page_size}")
    if case.work == "alloc_release":
        size = f"2^{case.pages.bit_length() - 1}"
        parts.append(f"{size} pages, {'churned' if case.churned else 'fresh'}")
    return parts
