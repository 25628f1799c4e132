"""`python -m bench.compare`, which `make bench` runs."""

import argparse
import dataclasses
import json
import math
import os
import platform
import random
from pathlib import Path

import torch

import kvpool
from bench.compare import report
from bench.compare.cases import MOST_PEER_PAGES, REFERENCE, TITLES, all_cases
from bench.compare.runner import PEERS, Runner
from bench.compare.targets import Results, verdicts
from bench.compare.work import Case
from kvpool._replay import traces


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", help="of kvpool's pools; the engines' books stay on the CPU")
    add("--model", metavar="CONFIG", help="sizes the copies (default: SmolLM2-135M's shape)")
    add("--trace", help="for the end-to-end case (default: 2000 generated requests)")
    add("--page-size", type=int, nargs="+", default=[1, 16, 256], metavar="N")
    add("--pools", type=int, nargs="+", default=[13, 17, 24], metavar="LOG2", help="pool sizes")
    add(
        "--only",
        nargs="+",
        choices=TITLES,
        default=list(TITLES),
        metavar="WORK",
        help=", ".join(TITLES),
    )
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for the copies")
    add("--age", type=int, default=10**6, help="requests that an old host tier has served")
    add("--rounds", type=int, default=15)
    add("--tail-seconds", type=float, default=0.3, help="spent on each p99.9, at most")
    add("--out", type=Path, default=Path("build/bench"), help="for results.json and chart.png")
    args = parser.parse_args()
    if args.rounds < 2 or min(args.threads, *args.page_size, *args.pools) < 1:
        parser.error("--rounds must be at least 2, and the other numbers at least 1")
    try:
        args.base = base_case(args)
    except (OSError, ValueError, RuntimeError) as error:
        parser.error(str(error))
    return args


def base_case(args: argparse.Namespace) -> Case:
    kvpool.KVPool(kvpool.Ledger(), kvpool.KVSpec(1, 1, 1), pages=1, page_size=1, device=args.device)
    shape = 30, 3, 64
    if args.model:
        if not (specs := kvpool.models.from_config(args.model).kv):
            raise ValueError(f"{args.model} has no KV to copy")
        # Every contender copies bf16 keys and values, so the heads are sized to the same bytes.
        layers, heads = specs[0].layers, specs[0].heads
        shape = layers, heads, math.ceil(specs[0].bytes_per_token / (4 * layers * heads))
    if args.trace:
        trace = tuple((a.prompt, a.length - a.prompt) for a in traces.read(args.trace, None)[0])
    else:
        chance = random.Random(0)
        trace = tuple((chance.randint(50, 2500), chance.randint(10, 400)) for _ in range(2000))
    return dataclasses.replace(
        REFERENCE, device=args.device, shape=shape, trace=trace, requests=args.age
    )


def hardware(args: argparse.Namespace) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "a CPU")
    gpu = f", {torch.cuda.get_device_name(args.device)}" if args.device.startswith("cuda") else ""
    return (
        f"{cpu}, {args.threads} threads{gpu}; Python {platform.python_version()}, "
        f"torch {torch.__version__}, kvpool {kvpool.__version__}"
    )


def main() -> None:
    args = parse()
    print(hardware(args), "\nMedian, half the interquartile range, p99.9, and time over kvpool's\n")
    runner = Runner(args.peers, args.threads, args.rounds, args.tail_seconds)
    results: Results = {}
    for case in all_cases(args.base, args.page_size, args.pools):
        if case.work in args.only:
            with_peers = case.work != "alloc_release" or case.pages <= MOST_PEER_PAGES
            results[case] = runner.measure(case, with_peers=with_peers)
            print(report.case_table(case, results[case]), flush=True)
    runner.close()

    found = verdicts(results)
    print(f"\n{report.verdict_table(found)}\n")
    for name, why in runner.missing.items():
        print(f"Not measured: {report.NAMES.get(name, name)} ({why})")
    rows = [
        dataclasses.asdict(case)
        | {"trace": len(case.trace)}
        | {"results": {name: dataclasses.asdict(result) for name, result in row.items()}}
        for case, row in results.items()
    ]
    targets = [verdict._asdict() | {"met": verdict.met} for verdict in found]
    document = {
        "hardware": hardware(args),
        "missing": runner.missing,
        "cases": rows,
        "targets": targets,
    }
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.json").write_text(json.dumps(document, indent=1))
    report.draw(found, args.out / "chart.png")
    print(f"Wrote results.json and chart.png in {args.out}")


if __name__ == "__main__":
    main()
