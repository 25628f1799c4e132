"""What watching costs SGLang's scheduler, beside SGLang's own page check.

Run: tools/engines/python sglang -m bench.sglang_overhead

A real engine serves a one-layer model. The figure is the scheduler thread's CPU time from the end
of one forward pass to the start of the next. The modes take turns, each in a new engine.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

MODES = {
    "stock": {},
    "KVPOOL_WATCH=1": {"KVPOOL_WATCH": "1"},
    "SGLANG_CHECK_KV_PAGE_INVARIANTS=1": {"SGLANG_CHECK_KV_PAGE_INVARIANTS": "1"},
}


def save_model(folder: str) -> None:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=4096,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def time_steps(out: Path) -> None:
    from sglang.srt.managers.scheduler import Scheduler

    run_batch, ended = Scheduler.run_batch, 0.0

    def timed(scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal ended
        spent = time.thread_time() - ended
        if batch.forward_mode.is_decode():
            with out.open("a") as file:
                print(spent * 1e6, file=file)
        result = run_batch(scheduler, batch, *args, **kwargs)
        ended = time.thread_time()
        return result

    Scheduler.run_batch = timed


def serve(options: argparse.Namespace, model: str, mode: str, out: Path) -> None:
    import sglang

    os.environ.update({"KVPOOL_WATCH": "0"} | MODES[mode])
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{out}.rendezvous"
    multiprocessing.set_start_method("fork", force=True)  # so the scheduler keeps the timer
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    time_steps(out)
    engine = sglang.Engine(
        model_path=model,
        device="cpu",
        host="127.0.0.1",
        nccl_port=29611,
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        skip_tokenizer_init=True,
        disable_overlap_schedule=True,
        page_size=options.page_size,
        max_total_tokens=options.pool_tokens,
        max_running_requests=options.requests,
        log_level="error",
    )
    try:
        chance = random.Random(0)
        lengths = [chance.randrange(32, 96) for _ in range(options.requests)]
        engine.generate(
            input_ids=[chance.choices(range(1024), k=length) for length in lengths],
            sampling_params={"temperature": 0, "max_new_tokens": options.steps, "ignore_eos": True},
        )
    finally:
        engine.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--pool-tokens", type=int, default=1 << 19)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    # Imported once, for all the engines.
    import sglang.srt.entrypoints.engine
    import sglang.srt.models.registry  # noqa: F401

    medians: dict[str, list[float]] = {mode: [] for mode in MODES}
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        for turn, mode in enumerate([*MODES] * options.rounds):
            out = Path(folder, f"steps-{turn}")
            process = multiprocessing.get_context("fork").Process(
                target=serve, args=(options, folder, mode, out)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"the engine failed with {mode}")
            medians[mode].append(statistics.median(map(float, out.read_text().split())))
    print(
        f"Median microseconds a decode step, and the range over rounds: {json.dumps(vars(options))}"
    )
    for mode, times in medians.items():
        print(f"{mode:36} {statistics.median(times):6.0f}  ({min(times):.0f} to {max(times):.0f})")


if __name__ == "__main__":
    main()
