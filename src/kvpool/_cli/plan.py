"""`kvpool plan`."""

import argparse
import dataclasses
import json
import os
import sys
from typing import TYPE_CHECKING

from kvpool._cli.arguments import Commands, between, size
from kvpool._cli.errors import UsageError, blaming_input
from kvpool._cli.report import check_page_path
from kvpool._cli.workload_options import TRACE, add_workload_options

if TYPE_CHECKING:
    from kvpool._replay.harness.summary import Summary
    from kvpool._replay.planning.plan import Plan
    from kvpool._replay.planning.runs import Case

# The replay's options that a plan leaves as they are by default.
_FIXED = {"no_prefix_cache": False, "speculate": 0, "host_cache": True, "chunk_size": 8192}


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "plan",
        help="find how much host memory is worth giving",
        description="Replays a trace with more and more host memory, until hits level off.",
        epilog="Exit status: 0 done, 1 a replay failed, 2 bad input.",
    )
    add = parser.add_argument
    add("trace", metavar="TRACE", help=TRACE)
    add(
        "--memory",
        type=size,
        required=True,
        metavar="SIZE",
        help="on each GPU, for KV and state; GiB counts in 1024s and GB in 1000s",
    )
    add(
        "--ranks",
        type=between(1, 64),
        default=1,
        metavar="N",
        help="tensor-parallel GPUs, for all of which the host memory then counts (default: 1)",
    )
    add("-o", "--output", metavar="FILE", help="write an HTML page with a chart")
    add("--json", action="store_true", help="print the plan as JSON")
    add_workload_options(parser)
    parser.set_defaults(**_FIXED)
    return parser


def run(args: argparse.Namespace) -> int:
    if args.model is None and args.bytes_per_token is None:
        raise UsageError("give the model's config.json with --model, or else --bytes-per-token")
    if args.ranks > 1 and args.bytes_per_token is not None:
        raise UsageError("--ranks needs --model: with --bytes-per-token, give all GPUs' --memory")
    if args.output is not None:
        check_page_path(args.output, args.trace, args.model)
    from concurrent.futures.process import BrokenProcessPool

    from kvpool._replay.planning import showing
    from kvpool._replay.planning.plan import ReplayError
    from kvpool._util.files import write_whole

    try:
        with blaming_input(ValueError, MemoryError):
            plan = _make(args)
    except ReplayError as error:
        print(f"kvpool plan: {error}", file=sys.stderr)
        return 1
    except BrokenProcessPool:
        print(
            "kvpool plan: a replay was killed, perhaps for its memory: try --limit", file=sys.stderr
        )
        return 1
    print(json.dumps(dataclasses.asdict(plan), indent=2) if args.json else showing.table(plan))
    if args.output is not None:
        with blaming_input():
            write_whole(
                args.output, showing.page(plan, os.path.basename(os.path.abspath(args.trace)))
            )
        print(f"Wrote {args.output}", file=sys.stderr)
    return 0


def _make(args: argparse.Namespace) -> "Plan":
    from kvpool._cli.replay_job import model_of, sizes_of, trace_of
    from kvpool._replay.harness.job import Job
    from kvpool._replay.planning import plan, reach, runs
    from kvpool._replay.scheduler.clock import Clock

    model, (trace, source) = model_of(args, args.ranks), trace_of(args)
    # Under vLLM, ranks that all hold the same bytes keep one copy of them on the host.
    copies = 1 if args.ranks == 1 or model == model_of(args) else args.ranks
    for warning in source.warnings:
        print(f"kvpool: warning: {warning}", file=sys.stderr)

    def job(host_memory: int, eviction: str) -> Job:
        case = argparse.Namespace(
            **vars(args), host_memory=host_memory // copies, eviction=eviction
        )
        clock = Clock(args.step_ms, args.tokens_per_second)
        return Job(trace, [sizes_of(case, model, trace)], "meta", clock)

    job(0, "lru")  # too little memory is an error before anything starts
    print("Replaying the trace at each size", file=sys.stderr)
    with runs.runner() as run_all:
        sizes = [copies * size for size in reach.first_sizes(trace, model, args.memory)]
        done = plan.replay_all(sizes, copies * args.memory, job, run_all, _show_progress)
    if (rejected := done[0, "adaptive"].rejected) == len(trace):
        raise UsageError("every request is too long for this memory: raise --memory")
    rows = plan.rows_of(done)
    lasting = [spec for spec in model.kv if spec.window is None] or model.kv
    knee, per_token = plan.knee_of(rows), sum(spec.bytes_per_token for spec in lasting)
    flags = plan.vllm_flags(knee, args.kv_dtype, args.ranks)
    counts = len(trace), rejected, args.ranks, args.memory, per_token
    return plan.Plan(source, *counts, rows, knee, flags)


def _show_progress(case: "Case", summary: "Summary", done: int, total: int) -> None:
    from kvpool._replay.planning.plan import exact, share

    what = f"host memory {exact(case[0])}, {case[1]}"
    print(f"[{done}/{total}] {what}: {share(summary):.1%} hit", file=sys.stderr)
