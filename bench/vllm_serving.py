"""vLLM's scheduler on kvpool against stock, in scheduler time: `make bench-vllm`."""

import argparse
import gc
import random
import statistics
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from time import thread_time
from typing import Any

from vllm.envs import enable_envs_cache
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.token_buffer import TokenBuffer

from kvpool._replay import traces
from kvpool._replay.traces.arrival import Arrival
from tools.engines.vllm.rig.server import Server

# A trace, the model, its blocks and the requests.
WORK = {
    "Azure": ("azure_conversation.csv", "attention", 1 << 16, 2000),
    "Mooncake": ("mooncake_conversation.jsonl", "attention", 1 << 19, 1500),
    "Azure, 3 state groups": ("azure_conversation.csv", "3 states", 1 << 13, 2000),
    "Azure, 5 window groups": ("azure_conversation.csv", "5 windows", 1 << 18, 2000),
}
BUSY, TURN = 240, 10  # steps with that many requests are timed, so many in a row for each server
VOCABULARY = list(range(1000, 51000))


def prompts(arrivals: list[Arrival]) -> Iterator[tuple[TokenBuffer, int]]:
    for number, arrival in enumerate(arrivals):
        prompt: list[int] = []
        for id in [*arrival.blocks, *range(-number * 256 - 1, -number * 256 - 256, -1)]:
            if len(prompt) >= arrival.prompt:
                break
            prompt += [
                id % 50_000,
                60_000 + id // 50_000,
                *VOCABULARY[(at := id % 40_000) : at + 510],
            ]
        yield TokenBuffer(prompt[: arrival.prompt]), max(arrival.output_tokens, 1)


class Timed:
    """Keeps 288 requests in an async scheduler, and counts the CPU time of each busy step."""

    def __init__(self, kind: str, model: str, blocks: int, arrivals: list[Arrival]) -> None:
        self.server = Server(model, kind=kind, overlap=True, blocks=blocks, budget=8192)
        self.work, self.in_flight = enumerate(prompts(arrivals)), deque[tuple[Any, Any]]()
        self.has_work = True

    def step(self) -> float | None:
        scheduler, seconds = self.server.scheduler, 0.0
        while len(scheduler.requests) < 288:
            if (item := next(self.work, None)) is None:
                self.has_work = False
                return None
            number, (prompt, outputs) = item
            given = str(number), prompt, SamplingParams(max_tokens=outputs, ignore_eos=True), None
            hasher = self.server.hasher
            hashes = Request(*given, block_hasher=hasher).block_hashes  # the front end's work
            seconds -= thread_time()
            scheduler.add_request(Request(*given, block_hasher=hasher, block_hashes=hashes))
            seconds += thread_time()
        seconds -= thread_time()
        plan = scheduler.schedule()
        seconds += thread_time()
        ids = list(plan.num_scheduled_tokens)
        tokens = [[] if scheduler.requests[id].is_prefill_chunk else [int(id)] for id in ids]
        self.in_flight.append((plan, ModelRunnerOutput(ids, tokens)))
        while len(self.in_flight) > bool(ids):
            result = self.in_flight.popleft()
            seconds -= thread_time()
            scheduler.update_from_output(*result)
            seconds += thread_time()
        return seconds if len(ids) >= BUSY else None


def compare(model: str, blocks: int, arrivals: list[Arrival]) -> dict[str, float]:
    """Each one's mean time for a busy step. They take turns, so that all meet the same machine."""
    kinds = "stock", "pool"
    servers = {kind: Timed(kind, model, blocks, arrivals) for kind in kinds}
    times: dict[str, list[float]] = {kind: [] for kind in kinds}
    gc.collect()
    gc.disable()  # or one's garbage is charged to another
    while all(server.has_work for server in servers.values()):
        for kind, server in servers.items():
            times[kind] += filter(None, [server.step() for _ in range(TURN)])
    gc.enable()
    for server in servers.values():
        server.server.scheduler.shutdown()
    return {kind: statistics.mean(steps) for kind, steps in times.items()}


def generated(count: int) -> list[Arrival]:
    draw = random.Random(0)
    return [Arrival(0, draw.randint(50, 2500), draw.randint(10, 400)) for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="the folder of the Azure and Mooncake traces")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK), metavar="WORK")
    parser.add_argument("--requests", type=int, help="at most this many of each trace")
    args = parser.parse_args()
    enable_envs_cache()  # as the engine core does
    print("Thread CPU time of schedule, update_from_output and making requests.")
    print("No model runs, and prompts come hashed, as from a front end.\n")
    print("| Work | Stock, a step | kvpool | Ratio |")
    print("|---|--:|--:|--:|")
    for name in args.only:
        file, model, blocks, count = WORK[name]
        count = min(count, args.requests or count)
        if args.traces:
            arrivals = traces.read(args.traces / file, count)[0]
        elif name == "Mooncake":
            continue
        else:
            name, arrivals = name.replace("Azure", "Generated"), generated(count)
        mean = compare(model, blocks, arrivals)
        print(
            f"| {name} | {mean['stock'] * 1e6:.0f} us | {mean['pool'] * 1e6:.0f} us "
            f"| {mean['stock'] / mean['pool']:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
