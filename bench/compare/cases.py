"""What is measured."""

from collections.abc import Iterator
from dataclasses import replace

from bench.compare.work import BATCH, PREFIX, Case

REFERENCE = Case("", page_size=16, pages=1 << 17)
SIZES = (16, 1024, 16384)
CONTEXT, LONG_CONTEXT = 1024, 8192
# vLLM keeps a Python object for each page, and SGLang copies its whole free list on each free.
MOST_PEER_PAGES = 1 << 18
SMALL_BLOCK = 1, 4, 128  # 32 KiB in a page of 16 tokens
LARGE_MODEL = 32, 8, 128  # 512 MiB in a prefix
COPIER = "copier_save", "copier_mirror", "copier_load"
PRODUCTS = "product_beside_pool", "product_beside_copier"

TITLES = {
    "alloc_release": "alloc and release",
    "request": "a request's pages: new owner, ids and end",
    "read_ids": "alloc, read the ids, release",
    "decode_step": f"decode step, {BATCH} requests",
    "changing_batch": "decode step, one request leaves and one joins",
    "state_slot": "state slot",
    "hit_from_list": f"prefix hit, {PREFIX} tokens, list",
    "hit_from_array": f"prefix hit, {PREFIX} tokens, array",
    "miss_insert_evict": f"prefix miss, insert, evict, {PREFIX} tokens",
    "mixed_requests": "hits and misses, while eviction learns",
    "insert_page": "insert one more page",
    "slowest_prefix": "slowest request among 100,000 prefixes",
    "slowest_salt": "slowest request among 100,000 salts",
    "backup_restore": "backup and restore",
    "host_hit": "prefix hit from the host",
    "empty_plan": f"decode step and an empty plan, {BATCH} requests",
    "plan_cost": "take and pickle a plan",
    "copier_save": "copier, to a backup",
    "copier_mirror": "copier, to the host tier",
    "copier_load": "copier, from the host",
    "product_beside_pool": "matrix product beside a pool's copy to the host",
    "product_beside_copier": "matrix product beside a copier's copy to the host",
    "store_holes": "a backup among 50,000 holes",
    "store_age": "a request, once the host tier is old",
    "bookkeeping": "bookkeeping, bytes a page",
    "host_bookkeeping": "host tier's books, bytes a page beside the ids",
    "whole_trace": "whole trace",
    "trace_memory": "whole trace, peak heap bytes a page",
}


def all_cases(base: Case, page_sizes: list[int], log_pools: list[int]) -> Iterator[Case]:
    """`base` has the device, the model's shape, the store's age and the trace."""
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
        for tokens in SIZES:
            yield replace(sized, work="request", tokens=tokens)
        yield replace(sized, work="read_ids", tokens=SIZES[-1])
        pages = (BATCH + 1) * ((LONG_CONTEXT + 2 * BATCH + 512) // page_size + 3)
        yield replace(sized, work="changing_batch", tokens=LONG_CONTEXT, pages=pages)
        yield replace(sized, work="insert_page", tokens=10**6)
        pages = BATCH * (2 * CONTEXT // page_size + 3)
        yield replace(sized, work="decode_step", tokens=CONTEXT, pages=pages)
        for work in ("hit_from_list", "hit_from_array", "miss_insert_evict"):
            yield replace(sized, work=work, pages=8 * -(-PREFIX // page_size))
        pages = 2 * -(-PREFIX // page_size)
        for work in ("backup_restore", "host_hit"):
            yield replace(sized, work=work, tokens=PREFIX, pages=pages, shape=base.shape)
    yield from _with_workers(books, base.shape)
    for work in ("slowest_prefix", "slowest_salt"):
        yield replace(books, work=work, pages=1 << 19)
    yield replace(books, work="mixed_requests", pages=1 << 14)
    yield replace(books, work="state_slot", page_size=1, pages=256)
    yield replace(books, work="store_holes", page_size=1, pages=50_000)
    yield replace(books, work="store_age", requests=base.requests)
    yield replace(books, work="bookkeeping")
    yield replace(books, work="host_bookkeeping")
    for work in ("whole_trace", "trace_memory"):
        yield replace(books, work=work, trace=base.trace)


def _with_workers(books: Case, model: tuple[int, int, int]) -> Iterator[Case]:
    def copying(work: str, tokens: int, shape: tuple[int, int, int]) -> Case:
        pages = 2 * tokens // books.page_size
        return replace(books, work=work, tokens=tokens, pages=pages, shape=shape)

    yield replace(books, work="empty_plan", tokens=CONTEXT)
    for shape in SMALL_BLOCK, model:
        yield copying("plan_cost", PREFIX, shape)
    for work in COPIER:
        yield copying(work, 10 * PREFIX, SMALL_BLOCK)
        yield copying(work, PREFIX, model)
    for work in PRODUCTS if books.device.startswith("cuda") else ():
        yield copying(work, PREFIX, LARGE_MODEL)


def describe(case: Case) -> list[str]:
    parts = [f"{case.tokens} tokens"] if case.tokens else []
    if case.work == "whole_trace":
        parts.append(f"{len(case.trace)} requests")
    if case.requests:
        parts.append(f"after {case.requests} requests")
    if case.work != "state_slot":
        parts.append(f"page {case.page_size}")
    if case.work in ("plan_cost", *COPIER, *PRODUCTS):
        block = case.copied_bytes * case.page_size // case.tokens
        parts.append(f"{case.copied_bytes >> 20} MiB in blocks of {block >> 10} KiB")
    if case.work == "alloc_release":
        size = f"2^{case.pages.bit_length() - 1}"
        parts.append(f"{size} pages, {'churned' if case.churned else 'fresh'}")
    return parts
