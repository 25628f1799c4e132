"""kvpool's host tier under vLLM's scheduler, beside stock and vLLM's two offloading connectors."""

import argparse
import gc
from collections import Counter, deque
from pathlib import Path
from time import thread_time
from typing import Any, NamedTuple

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.envs import enable_envs_cache
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata
from vllm.v1.token_buffer import TokenBuffer

from kvpool._replay import traces
from kvpool._replay.traces.arrival import Arrival
from tools.engines.vllm.rig import planning, shapes
from tools.engines.vllm.rig.server import Server, traced

SHRINK = 4  # every length is divided by this, so that a run takes minutes
DEVICE_TOKENS, HOST_TIMES = 491_520, 8  # 60 GiB of Llama-3.1-8B's KV
LOAD, TURN = 128, 50  # requests in each scheduler, and steps before the next has its turn
CONNECTORS = "OffloadingConnector", "SimpleCPUOffloadConnector"


class Work(NamedTuple):
    layers: list[shapes.Layer]
    requests: int = 1500
    longer: int = 1  # answers


WIDTH = 4096  # bytes of a token in a layer. OffloadingConnector would pad much smaller blocks.
FULL = shapes.full(width=WIDTH)
STATES = [shapes.full(128, width=WIDTH), *[shapes.state(128)] * 3]  # as Qwen 3.5
WORK = {
    "attention": Work([FULL]),
    "windows": Work([FULL, *[shapes.window(1024 // SHRINK)] * 5]),  # as Gemma 3
    "states": Work(STATES),
    "states, long answers": Work(STATES, requests=250, longer=8),
}


def start(kind: str, layers: list[shapes.Layer], device_tokens: int, host_times: int) -> Server:
    blocks = device_tokens // SHRINK // layers[0].block
    options = {"overlap": True, "blocks": blocks, "budget": 8192 // SHRINK}
    if kind in CONNECTORS:
        size = blocks * host_times * planning.configure(layers, **options).block_bytes()
        options["kv_transfer_config"] = KVTransferConfig(
            kind, kv_role="kv_both", kv_connector_extra_config={"cpu_bytes_to_use": size}
        )
    if kind == "kvpool":
        return Server(layers, kind="pool", host=blocks * host_times, **options)
    return Server(layers, kind="stock", **options)


def finished_at_once(meta: Any) -> KVConnectorOutput | None:
    """What a connector's worker reports if every copy ends within its step."""
    if meta is None:
        return None
    if hasattr(meta, "store_jobs"):
        done: Any = OffloadingWorkerMetadata(dict.fromkeys([*meta.load_jobs, *meta.store_jobs], 1))
        arrived = {job.req_id for job in meta.load_jobs.values() if not job.sync}
    else:
        stored = meta.store_event >= 0
        done = SimpleCPUOffloadWorkerMetadata({meta.store_event: 1}) if stored else None
        arrived = set(meta.load_event_to_reqs.get(meta.load_event, ()))
    return KVConnectorOutput(finished_recving=arrived, kv_connector_worker_meta=done)


class Run:
    def __init__(self, server: Server, arrivals: list[Arrival], longer: int, load: int) -> None:
        self.server, self.longer, self.load = server, longer, load
        self.work = enumerate(traced(arrivals, shrink=SHRINK))
        self.in_flight = deque[tuple[Any, Any]]()
        self.counts, self.reached, self.seconds = Counter[str](), dict[str, int](), 0.0

    def step(self) -> bool:
        scheduler = self.server.scheduler
        while len(scheduler.requests) < self.load and (item := next(self.work, None)):
            self._add(str(item[0]), *item[1])
        if not scheduler.requests:
            return False
        self.seconds -= thread_time()
        plan = scheduler.schedule()
        self.seconds += thread_time()
        tokens = [self._count(id, new) for id, new in plan.num_scheduled_tokens.items()]
        report = finished_at_once(plan.kv_connector_metadata)
        result = ModelRunnerOutput([*plan.num_scheduled_tokens], tokens, kv_connector_output=report)
        self.in_flight.append((plan, result))
        self.seconds -= thread_time()
        while len(self.in_flight) > bool(tokens):
            scheduler.update_from_output(*self.in_flight.popleft())
        self.seconds += thread_time()
        return True

    def _add(self, id: str, prompt: list[int], outputs: int) -> None:
        prompt = prompt[: self.server.max_len // 2]
        outputs = min(outputs * self.longer, self.server.max_len - len(prompt))
        self.counts.update(prefill=1 - outputs, prompt=len(prompt))
        given = id, TokenBuffer(prompt), SamplingParams(max_tokens=outputs, ignore_eos=True), None
        hasher = self.server.hasher
        hashes = Request(*given, block_hasher=hasher).block_hashes  # the front end's work
        self.seconds -= thread_time()
        self.server.scheduler.add_request(Request(*given, block_hasher=hasher, block_hashes=hashes))
        self.seconds += thread_time()

    def _count(self, id: str, new: int) -> list[int]:
        """Returns what the pass samples."""
        request = self.server.scheduler.requests[id]
        end, reached = request.num_computed_tokens, self.reached.get(id)
        self.counts["prefill"] += new
        if reached is None:
            self.counts["hit"] += end - new
        elif end - new < reached:
            self.counts["twice"] += min(reached, end) - (end - new)
        self.reached[id] = max(end, reached or 0)
        return [] if request.is_prefill_chunk else [2_000_000 + int(id)]


def compare(runs: dict[str, Run]) -> None:
    """They take turns, so that all meet the same machine."""
    gc.collect()
    gc.disable()  # or one's garbage is charged to another
    going = list(runs.values())
    while going:
        going = [run for run in going if all(run.step() for _ in range(TURN))]
    gc.enable()
    for run in runs.values():
        run.server.scheduler.shutdown()


def hits_of_the_device(arrivals: list[Arrival]) -> dict[str, int]:
    """With no host, at 150 GiB of Llama-3.1-8B's KV, most of which the few requests leave free."""
    servers = {kind: start(kind, [FULL], 1_228_800, 0) for kind in ("stock", "kvpool")}
    runs = {kind: Run(server, arrivals, 1, load=8) for kind, server in servers.items()}
    compare(runs)
    return {kind: run.counts["hit"] for kind, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, required=True, help="the Mooncake trace's folder")
    parser.add_argument("--only", nargs="*", choices=WORK, default=list(WORK), metavar="WORK")
    parser.add_argument("--requests", type=int, help="at most this many")
    args = parser.parse_args()
    enable_envs_cache()  # as the engine core does
    kinds, file = ("stock", *CONNECTORS, "kvpool"), args.traces / "mooncake_conversation.jsonl"
    print(f"| Work | Figure | {' | '.join(kinds)} |\n|---|---|{'--:|' * len(kinds)}")
    for name in args.only:
        layers, count, longer = WORK[name]
        arrivals = traces.read(file, min(count, args.requests or count))[0]
        servers = {kind: start(kind, layers, DEVICE_TOKENS, HOST_TIMES) for kind in kinds}
        runs = {kind: Run(server, arrivals, longer, LOAD) for kind, server in servers.items()}
        compare(runs)
        for figure, cells in {
            "prefill tokens": [f"{run.counts['prefill']:,}" for run in runs.values()],
            "computed twice": [f"{run.counts['twice']:,}" for run in runs.values()],
            "scheduler time": [f"{run.seconds:.2f} s" for run in runs.values()],
        }.items():
            print(f"| {name} | {figure} | {' | '.join(cells)} |", flush=True)
    hits = hits_of_the_device(traces.read(file, args.requests)[0])
    print(f"| attention, no host | hit tokens | {hits['stock']:,} | | | {hits['kvpool']:,} |")


if __name__ == "__main__":
    main()
