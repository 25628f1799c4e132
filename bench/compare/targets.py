"""The speed targets, as ratios within one run."""

from collections.abc import Iterator
from typing import NamedTuple

from bench.compare.cases import COPIER, PRODUCTS, SIZES, TITLES
from bench.compare.runner import PEERS, Result
from bench.compare.work import Case

Results = dict[Case, dict[str, Result]]
VLLM, SGLANG = PEERS["vllm"], PEERS["sglang"]


class Verdict(NamedTuple):
    work: str
    against: str
    ours: float
    theirs: float
    ratio: float
    target: float | None
    at_most: bool = False

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target


class _Target(NamedTuple):
    title: str
    work: str
    against: str
    contenders: tuple[str, ...]
    ratio: float | None
    at_most: bool = False
    tokens: int | None = None
    page_size: int = 16


def _targets() -> Iterator[_Target]:
    for tokens in SIZES:
        for peer in ("vLLM", VLLM), ("SGLang", SGLANG):
            yield _Target(f"a request of {tokens} tokens", "request", *peer, None, tokens=tokens)
    for tokens, ratio in zip(SIZES, (30, 100, 300), strict=True):
        row = f"alloc and release, {tokens} tokens", "alloc_release"
        yield _Target(*row, "vLLM", VLLM, ratio, tokens=tokens)
        yield _Target(*row, "SGLang", SGLANG, 30, tokens=tokens)
        yield _Target(*row, "a bare free list", ("floor",), 2, True, tokens)
        yield _Target(*row, "itself, ten times the pool", ("tenfold",), 1.2, True, tokens)
    row = "decode step", "decode_step"
    yield _Target(*row, "vLLM", VLLM, 50)
    yield _Target(*row, "SGLang", SGLANG, 15)
    yield _Target(*row, "itself, ten times the context", ("tenfold",), 1.2, True)
    yield _Target("state slot", "state_slot", "SGLang", SGLANG, 20)
    yield _Target("prefix hit, from a list", "hit_from_list", "vLLM", VLLM, 20)
    yield _Target("prefix hit, from an array", "hit_from_array", "SGLang", SGLANG, 3)
    yield _Target("prefix miss, insert, evict", "miss_insert_evict", "SGLang", SGLANG, 3)
    row = "backup and restore", "backup_restore"
    yield _Target(*row, "one contiguous copy", ("copy", "memcpy"), 0.9)
    yield _Target(*row, "SGLang", SGLANG, 2)
    yield _Target(*row, "CuPy", ("cupy",), None)
    yield _Target(
        "prefix hit from the host", "host_hit", "one contiguous copy", ("copy", "memcpy"), 0.9
    )
    for work in COPIER:
        yield _Target(TITLES[work], work, "one contiguous copy", ("copy", "memcpy"), 0.9)
    yield _Target("whole trace", "whole_trace", "vLLM", VLLM, None)
    for title, work, against, ratio in (
        ("alloc, ids and release, 16384 tokens", "read_ids", "itself, without the ids", 4),
        ("prefix hit, from an array", "hit_from_array", "itself, by LRU", 1.5),
        ("prefix miss, insert, evict", "miss_insert_evict", "itself, by LRU", 1.5),
        ("hits and misses, while eviction learns", "mixed_requests", "itself, by LRU", 1.5),
        ("changing batch", "changing_batch", "itself, unchanged", 1.5),
        ("insert a page of a million tokens", "insert_page", "itself, of 10,000", 2),
        ("a backup among 50,000 holes", "store_holes", "itself, among 500", 2),
        ("a request on an old host tier", "store_age", "itself, on a new one", 1.3),
        ("slowest request, 100,000 prefixes", "slowest_prefix", "the median", 100),
        ("slowest request, 100,000 salts", "slowest_salt", "the median", 100),
        ("decode step and an empty plan", "empty_plan", "itself, without the plan", 1.1),
        ("take and pickle a plan", "plan_cost", "its copies", 0.02),
        *((TITLES[work], work, "the product alone", 1.05) for work in PRODUCTS),
    ):
        yield _Target(title, work, against, ("control",), ratio, True)
    yield _Target(
        "changing batch, page 1",
        "changing_batch",
        "itself, unchanged",
        ("control",),
        1.5,
        True,
        page_size=1,
    )
    for title, work, ratio in (
        ("decode step", "decode_step", 2),
        ("prefix hit, from an array", "hit_from_array", 4),
        ("prefix miss, insert, evict", "miss_insert_evict", 8),
    ):
        yield _Target(f"{title}, page 1", work, "SGLang", SGLANG, ratio, page_size=1)


def verdicts(results: Results) -> list[Verdict]:
    """Each is the worst for kvpool among the pools measured and the other side's variants."""
    found = []
    for target in _targets():
        candidates = [
            _verdict(target, row["kvpool"], row[name], scaled=name == "tenfold")
            for case, row in results.items()
            if case.work == target.work and target.tokens in (None, case.tokens)
            if case.page_size == target.page_size or case.work in ("state_slot", "store_holes")
            for name in target.contenders
            if name in row
        ]
        if candidates:
            found.append((max if target.at_most else min)(candidates, key=lambda v: v.ratio))
    return found


def _verdict(target: _Target, ours: Result, theirs: Result, *, scaled: bool) -> Verdict:
    ratio = 1 / theirs.ratio if target.at_most and not scaled else theirs.ratio
    return Verdict(
        target.title,
        target.against,
        ours.median,
        ours.median * theirs.ratio,  # as if the machine had kept one speed
        ratio,
        target.ratio,
        target.at_most,
    )
