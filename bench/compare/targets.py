"""The speed targets, as ratios within one run, for pages of 16 tokens."""

from collections.abc import Iterator
from typing import NamedTuple

from bench.compare.cases import REFERENCE, SIZES
from bench.compare.runner import PEERS, Result
from bench.compare.work import Case

Results = dict[Case, dict[str, Result]]
SGLANG = PEERS["sglang"]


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


def verdicts(results: Results) -> list[Verdict]:
    def best(work: str, names: tuple[str, ...], **fields: object) -> float | None:
        """A contender's lowest median among the cases that fit."""
        medians = [
            found[name].median
            for case, found in results.items()
            for name in names
            if name in found
            and case.work == work
            and (case.page_size == 16 or work == "state_slot")
            if all(getattr(case, field) == value for field, value in fields.items())
        ]
        return min(medians, default=None)

    def faster(
        title: str, ours: float | None, peer: str, theirs: float | None, target: float | None
    ) -> Iterator[Verdict]:
        if ours and theirs:
            yield Verdict(title, peer, ours, theirs, theirs / ours, target)

    def slower(
        title: str, ours: float | None, base: str, theirs: float | None, target: float
    ) -> Iterator[Verdict]:
        if ours and theirs:
            yield Verdict(title, base, ours, theirs, ours / theirs, target, at_most=True)

    found: list[Verdict] = []
    work, kvpool = "alloc_release", ("kvpool",)
    for tokens, target in zip(SIZES, (30, 100, 300), strict=True):
        # kvpool on a churned pool, against each engine on whichever pool suits it best.
        title, pool = f"alloc and release, {tokens} tokens", REFERENCE.pages
        ours = best(work, kvpool, tokens=tokens, pages=pool, churned=True)
        found += faster(title, ours, "vLLM", best(work, ("vllm",), tokens=tokens), target)
        found += faster(title, ours, "SGLang", best(work, SGLANG, tokens=tokens), 30)
        floor = best(work, ("floor",), tokens=tokens, pages=pool, churned=True)
        found += slower(title, ours, "a bare free list", floor, 2)
        larger = best(work, ("tenfold",), tokens=tokens, pages=pool, churned=True)
        found += slower(f"{title}, ten times the pool", larger, "itself", ours, 1.2)

    work = "decode_step"
    ours = best(work, kvpool)
    found += faster("decode step", ours, "vLLM", best(work, ("vllm",)), 50)
    found += faster("decode step", ours, "SGLang", best(work, SGLANG), None)
    longer = best(work, ("tenfold",))
    found += slower("decode step, ten times the context", longer, "itself", ours, 1.2)

    for title, work, peer, names, least in (
        ("state slot", "state_slot", "SGLang", SGLANG, 20),
        ("prefix hit, from a list", "hit_from_list", "vLLM", ("vllm",), 20),
        ("prefix hit, from an array", "hit_from_array", "SGLang", SGLANG, 3),
        ("prefix miss, insert, evict", "miss_insert_evict", "SGLang", SGLANG, 3),
        ("backup and restore", "backup_restore", "one contiguous copy", ("copy", "memcpy"), 0.9),
        ("backup and restore", "backup_restore", "SGLang", SGLANG, 2),
        ("backup and restore", "backup_restore", "CuPy", ("cupy",), None),
        ("whole trace", "whole_trace", "vLLM", ("vllm",), None),
    ):
        found += faster(title, best(work, kvpool), peer, best(work, names), least)
    return found
