"""How many blocks a request lacks, counted as vLLM counts them and without taking any."""

from typing import Any, NamedTuple

from kvpool.integrations.vllm._serve.allocation import Allocation
from kvpool.integrations.vllm._serve.groups import Groups
from kvpool.integrations.vllm._serve.states import States


class Needs(NamedTuple):
    groups: Groups
    request: Any
    allocation: Allocation | None
    hit: int  # the tokens that a match will bring, if it holds nothing yet
    start: int  # where its next pass starts

    def for_pass(self, end: int, lookahead: int, *, after_load: bool) -> int:
        groups = self.groups
        count = self._pages(min(end + lookahead, groups.max_len), at_once=False) + self._others(end)
        if after_load and groups.states and groups.states[0].params.enable_prefix_caching:
            # The loaded state has a column of its own, unless the pass ends in the same one.
            size = groups.states[0].block_size
            count += len(groups.states) * ((self.start - 1) // size < (end - 1) // size)
        return count

    def for_prompt(self, drafts: int = 0) -> int:
        whole = min(self.request.num_tokens, self.groups.max_len)
        return self._pages(whole + drafts, at_once=True) + self._others(whole)

    def _pages(self, end: int, *, at_once: bool) -> int:
        """`at_once` counts no more of a window than it can need at one time."""
        count = 0
        for i, group in enumerate(self.groups.paged):
            if self.allocation:
                had = self.allocation.widths[i]
            else:
                behind = group.behind(group.resumes_at(self.request, self.start))
                had = max(self.hit // group.block_size * group.is_cached, behind)
            wanted = min(group.pages(end), group.most) if at_once else group.pages(end)
            count += max(wanted - had, 0)
        return count

    def _others(self, end: int) -> int:
        rings = 0 if self.allocation else len(self.groups.rings)
        if not self.groups.states:
            return rings
        states = (self.allocation and self.allocation.states) or States(self.groups)
        return rings + states.lacking(self.request, self.start, end)
