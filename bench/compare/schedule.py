"""One set of scheduling decisions for a whole trace, for every manager to carry out alike."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from bench.compare.work import BATCH, Case

CHUNK = 8192


class Step(NamedTuple):
    admitted: list[int]  # they join the end of the batch
    new: list[int]  # tokens, for each request of the batch
    finished: list[int]  # places in the batch, last first


def steps(case: Case) -> Iterator[Step]:
    """Continuous batching with chunked prefill. It admits only what will fit, so none retracts."""
    waiting = deque(range(len(case.trace)))
    prompts: list[int] = []  # left to compute, for each request of the batch
    outputs: list[int] = []
    reserved: list[int] = []
    while waiting or prompts:
        admitted = []
        while waiting and len(prompts) < BATCH and sum(prompts) < CHUNK:
            prompt, output = case.trace[waiting[0]]
            pages = (prompt + output) // case.page_size + 1
            if prompts and sum(reserved) + pages >= case.pages:
                break
            admitted.append(waiting.popleft())
            prompts.append(prompt)
            outputs.append(output)
            reserved.append(pages)
        new = [min(left, CHUNK) or 1 for left in prompts]
        outputs = [out - (not left) for out, left in zip(outputs, prompts, strict=True)]
        prompts = [max(left - CHUNK, 0) for left in prompts]
        finished = [i for i in reversed(range(len(new))) if not prompts[i] and outputs[i] <= 0]
        yield Step(admitted, new, finished)
        for i in finished:
            del prompts[i], outputs[i], reserved[i]
