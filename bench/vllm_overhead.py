"""What watching adds to vLLM's scheduler: tools/engines/python vllm -m bench.vllm_overhead"""

import argparse
import random
import statistics
from collections.abc import Callable
from time import thread_time
from typing import Any

from tools.engines.vllm.rig.server import Server

CASES = {
    "attention": {"model": "attention"},
    "hybrid": {"model": "hybrid-cow", "overlap": True, "connector": True},
}


def requests(count: int) -> list[tuple[list[int], int]]:
    draw = random.Random(0)
    return [
        ([n % 4] * 512 + [10 + n] * draw.randint(64, 1024), draw.randint(64, 320))
        for n in range(count)
    ]


class Timed:
    """A server, and the CPU time inside its scheduler."""

    def __init__(self, **options: Any) -> None:
        self.server, self.seconds = Server(blocks=16_384, budget=8192, **options), 0.0
        for name in "schedule", "update_from_output", "finish_requests":
            setattr(self.server.scheduler, name, self._timed(getattr(self.server.scheduler, name)))

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            began = thread_time()
            result = call(*args)
            self.seconds += thread_time() - began
            return result

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--load", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()

    work = requests(args.requests)
    for name in args.cases:
        options = CASES[name]
        stock_us, watched_us = [], []
        for turn in range(args.rounds):
            stock, watched = Timed(kind="stock", **options), Timed(**options)
            # Step by step in turn, so that the machine's noise falls on both.
            order = (stock, watched) if turn % 2 else (watched, stock)
            steps = 0
            for a, b in zip(*(s.server.serve(work, load=args.load) for s in order), strict=True):
                assert a == b
                steps += 1
            stock_us.append(stock.seconds / steps * 1e6)
            watched_us.append(watched.seconds / steps * 1e6)
        added = [after / before - 1 for before, after in zip(stock_us, watched_us, strict=True)]
        print(
            f"{name}: {statistics.median(stock_us):.0f} us a step, "
            f"{statistics.median(watched_us):.0f} watched; adds {statistics.median(added):.0%} "
            f"({min(added):.0%} to {max(added):.0%} over {args.rounds} rounds of {steps} steps)"
        )


if __name__ == "__main__":
    main()
