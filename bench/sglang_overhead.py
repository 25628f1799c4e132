"""What watching costs SGLang's scheduler, beside SGLang's own page check.

Run: tools/engines/python sglang -m bench.sglang_overhead

A real engine serves a one-layer model. The figure is the scheduler thread's CPU time from the end
of one forward pass to the start of the next. Each mode has an engine, and they take turns step by
step, so that a busy machine slows all alike. A second stock engine shows the noise.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from tools.engines.sglang.rig import scenarios
from tools.engines.sglang.rig.serve import fork_only

FORK = multiprocessing.get_context("fork")
MODES = {
    "stock": {},
    "stock again": {},
    "KVPOOL_WATCH=1": {"KVPOOL_WATCH": "1"},
    "SGLANG_CHECK_KV_PAGE_INVARIANTS=1": {"SGLANG_CHECK_KV_PAGE_INVARIANTS": "1"},
}


class Turns:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._started = FORK.Barrier(len(MODES))
        self._batons = [FORK.Semaphore(place == 0) for place in range(len(MODES))]

    def wait(self, place: int, step: int) -> None:
        if step == 0:
            self._started.wait(timeout=600)
        elif step <= self.steps:
            self._batons[(place + 1) % len(MODES)].release()
        if step < self.steps and not self._batons[place].acquire(timeout=600):
            raise TimeoutError("another engine has stopped")


def time_steps(out: Path, turns: Turns, place: int) -> None:
    from sglang.srt.managers.scheduler import Scheduler

    run_batch, ended, times = Scheduler.run_batch, 0.0, list[float]()

    def timed(scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal ended
        spent = time.thread_time() - ended
        if batch.forward_mode.is_decode():
            times.append(spent * 1e6)
            if len(times) == turns.steps + 1:
                out.write_text(" ".join(map(str, times[1:])))
            turns.wait(place, len(times) - 1)
        result = run_batch(scheduler, batch, *args, **kwargs)
        ended = time.thread_time()
        return result

    Scheduler.run_batch = timed


def serve(options: argparse.Namespace, page_size: int, out: Path, turns: Turns, place: int) -> None:
    import sglang

    os.environ.update({"KVPOOL_WATCH": "0"} | list(MODES.values())[place])
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{out}.rendezvous"
    fork_only()  # so the scheduler keeps the timer
    time_steps(out, turns, place)
    engine = sglang.Engine(
        model_path=str(out.parent),
        device="cpu",
        host="127.0.0.1",
        nccl_port=29611 + place,
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        skip_tokenizer_init=True,
        disable_overlap_schedule=True,
        page_size=page_size,
        max_total_tokens=options.pool_tokens,
        max_running_requests=options.requests,
        log_level="error",
    )
    try:
        chance = random.Random(0)
        lengths = [chance.randrange(32, 96) for _ in range(options.requests)]
        new = options.steps + 2
        engine.generate(
            input_ids=[chance.choices(range(1024), k=length) for length in lengths],
            sampling_params={"temperature": 0, "max_new_tokens": new, "ignore_eos": True},
        )
    finally:
        engine.shutdown()


def measure(options: argparse.Namespace, page_size: int) -> list[list[float]]:
    """Each mode's steps, in microseconds."""
    with tempfile.TemporaryDirectory() as folder:
        scenarios.save_attention(folder, layers=1, max_position_embeddings=4096)
        turns, outs = Turns(options.steps), [Path(folder, f"steps-{n}") for n in range(len(MODES))]
        engines = [
            FORK.Process(target=serve, args=(options, page_size, out, turns, place))
            for place, out in enumerate(outs)
        ]
        for engine in engines:
            engine.start()
        for mode, engine in zip(MODES, engines, strict=True):
            engine.join()
            if engine.exitcode:
                raise SystemExit(f"the engine failed with {mode}")
        return [list(map(float, out.read_text().split())) for out in outs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--page-size", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--pool-tokens", type=int, default=1 << 19)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    # Imported once, for all the engines.
    import sglang.srt.entrypoints.engine
    import sglang.srt.models.registry  # noqa: F401

    print("Median microseconds a decode step, and the time added to stock's, with its range")
    for page_size in options.page_size:
        rounds = [list(map(median, measure(options, page_size))) for _ in range(options.rounds)]
        for place, mode in enumerate(MODES):
            added = [times[place] / times[0] - 1 for times in rounds]
            print(
                f"pages of {page_size:<3} {mode:34} {median(times[place] for times in rounds):6.0f}"
                f" {median(added):+5.0%} ({min(added):+.0%} to {max(added):+.0%})"
            )


if __name__ == "__main__":
    main()
