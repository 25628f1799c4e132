"""`vllm serve` with SmolLM2 on a CPU, on chats whose history is four times the device's memory."""

import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools.engines.vllm.rig import models
from tools.engines.vllm.rig.serve import Served

CHATS, HISTORY, CLIENTS = 12, 512, 2
QUESTION = ANSWER = 16
DEVICE_BLOCKS = CHATS * HISTORY // 4 // 16
KINDS: dict[str, dict[str, Any]] = {
    "stock": {},
    "kvpool": {
        "scheduler_cls": "kvpool.integrations.vllm.PoolScheduler",
        "additional_config": {"kvpool": {"host_memory": "2GiB"}},
    },
}


def turn(server: Served, chat: list[int]) -> float:
    """Returns the time to its first token."""
    began = time.monotonic()
    with server.complete(chat, ANSWER, ignore_eos=True, stream=True) as reply:
        arrivals = [time.monotonic() for line in reply.iter_lines(chunk_size=None) if line]
    return arrivals[0] - began


def measure(options: dict[str, Any], folder: Path) -> tuple[float, float]:
    draw = random.Random(0)
    chats = [draw.choices(range(100, 40_000), k=HISTORY + QUESTION) for _ in range(CHATS)]
    sizes = {"max_model_len": 2 * HISTORY, "max_num_batched_tokens": 2 * HISTORY}
    sizes |= {"num_gpu_blocks_override": DEVICE_BLOCKS, "kv_cache_memory_bytes": 1 << 30}
    with Served(models.SMOL, folder, 8400, **sizes, **options) as server:
        server.wait_until_up()
        for chat in chats:
            server.complete(chat[:HISTORY], 1)
        began = time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as clients:
            waits = list(clients.map(lambda chat: turn(server, chat), chats))
        return CHATS / (time.monotonic() - began), statistics.median(waits)


def main() -> None:
    print("| Server | Requests a second | Median time to the first token |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for kind, options in KINDS.items():
            rate, wait = measure(options, Path(folder, kind))
            print(f"| {kind} | {rate:.2f} | {wait:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
