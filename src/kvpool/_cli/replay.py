"""`kvpool replay`."""

import argparse
import dataclasses
import json
import os
import sys
from typing import TYPE_CHECKING

from kvpool._cli.arguments import Commands, between, device, size
from kvpool._cli.errors import UsageError, blaming_input
from kvpool._replay.units import format_bytes

if TYPE_CHECKING:
    from kvpool._replay.job import Job

_MAX_GENERATED = 10**6
_RANK_BUG = "unvoted-abort"
_BUGS = (
    "forgotten-abort",
    "double-release",
    "skipped-teardown",
    _RANK_BUG,
    "forgotten-backup",
    "paused-batch",
)


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "replay",
        help="run a request trace through the reference scheduler",
        description="Runs a request trace through the reference scheduler on real pools. With no "
        "arguments: a small hybrid model and a generated workload, with faults.",
        epilog="Exit status: 0 clean, 1 a leak, violation, wrong byte or crash, 2 bad input.",
    )
    add = parser.add_argument
    add("trace", nargs="?", metavar="TRACE", help="Mooncake JSONL or Azure CSV, plain or gzipped")
    add("--model", metavar="CONFIG", help="a Hugging Face config.json (default: a small hybrid)")
    add(
        "--memory",
        type=size,
        metavar="SIZE",
        help="for KV and state together (default: 40GiB with --model, else 256MiB with TRACE, "
        "else 1MiB)",
    )
    add(
        "--host-memory",
        type=size,
        metavar="SIZE",
        help="for retracted requests; 0 always recomputes (default: an eighth of --memory)",
    )
    add(
        "--page-size",
        type=between(1, 1 << 16),
        default=16,
        metavar="N",
        help="tokens in a page (default: 16)",
    )
    add(
        "--chunk-size",
        type=between(1, 1 << 20),
        metavar="N",
        help="prompt tokens in a step (default: 8192 with TRACE, else 256)",
    )
    add(
        "--device",
        type=device,
        help="cpu or cuda:N to write and verify bytes, meta for the books alone "
        "(default: meta with --model, else cpu)",
    )
    add(
        "--faults",
        type=between(0.0, 1.0),
        metavar="RATE",
        help="share of requests to abort or fail (default: 0 with TRACE, else 0.1)",
    )
    add("--seed", type=int, default=0, help="for the faults and the workload (default: 0)")
    add("--limit", type=between(1, 10**9), metavar="N", help="only the earliest N requests")
    add(
        "--step-ms",
        type=between(0.0, 60_000.0),
        default=20.0,
        metavar="MS",
        help="simulated time that every step takes (default: 20)",
    )
    add(
        "--tokens-per-second",
        type=between(1.0, 1e12),
        default=100_000.0,
        metavar="N",
        help="simulated rate for a step's tokens, on top of --step-ms (default: 100000)",
    )
    add(
        "--ranks",
        type=between(1, 64),
        metavar="N",
        help="run N tensor-parallel processes, each with --memory (default: 1)",
    )
    add("--pipeline", action="store_true", help="make the ranks the stages of a pipeline")
    add("--disaggregate", action="store_true", help="run a prefill and a decode process")
    add(
        "--bug",
        choices=_BUGS,
        metavar="NAME",
        help=f"put a known bug into the scheduler, to see its error: {', '.join(_BUGS)}",
    )
    add("--json", action="store_true", help="print the summary as JSON")
    return parser


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from kvpool._replay.processes import SetupError, run_processes
    from kvpool._replay.report import render

    _fill_defaults(args)
    _check_modes(args)
    # torch reports a missing GPU or a failed allocation as a RuntimeError.
    with blaming_input(ValueError, RuntimeError, MemoryError):
        job = _prepare(args)
        replay = job.replay(0) if job.processes == 1 else None
    with tqdm(total=len(job.trace), unit=" requests", leave=False, disable=None) as bar:
        try:
            summary = replay.run(bar.update) if replay else run_processes(job, bar.update)
        except SetupError as refusal:
            raise UsageError(str(refusal)) from None
    if args.bug and summary.ok:
        raise UsageError(
            f"nothing in this run set off --bug {args.bug}: raise --faults or --limit, "
            "or lower --memory"
        )
    print(json.dumps(dataclasses.asdict(summary), indent=2) if args.json else render(summary))
    for error in summary.errors:
        print(error, file=sys.stderr)
    return 0 if summary.ok else 1


def _fill_defaults(args: argparse.Namespace) -> None:
    traced, modelled = args.trace is not None, args.model is not None
    if args.memory is None:
        args.memory = size("40GiB" if modelled else "256MiB" if traced else "1MiB")
    if args.host_memory is None:
        args.host_memory = args.memory // 8
    if args.chunk_size is None:
        args.chunk_size = 8192 if traced else 256
    if args.device is None:
        args.device = "meta" if modelled else "cpu"
    if args.faults is None:
        args.faults = 0.0 if traced and not args.bug else 0.1
    if args.ranks is None:
        args.ranks = 2 if args.bug == _RANK_BUG else 1


def _check_modes(args: argparse.Namespace) -> None:
    if args.disaggregate and (args.ranks > 1 or args.pipeline or args.bug):
        raise UsageError("--disaggregate cannot be combined with --ranks, --pipeline or --bug")
    if args.ranks == 1 and (args.pipeline or args.bug == _RANK_BUG):
        option = "--pipeline" if args.pipeline else f"--bug {args.bug}"
        raise UsageError(f"{option} needs --ranks of 2 or more, got 1")
    if args.ranks > 1 and args.bug not in (None, _RANK_BUG):
        raise UsageError(f"--bug {args.bug} runs in one process, got --ranks {args.ranks}")


def _prepare(args: argparse.Namespace) -> "Job":
    from kvpool._replay import builtin
    from kvpool._replay.clock import Clock
    from kvpool._replay.job import Job
    from kvpool._replay.sizing import size_pools, stage_of, with_layers
    from kvpool._replay.traces import read_trace
    from kvpool.models import from_config

    _require_host_memory(args)
    tp = 1 if args.pipeline else args.ranks
    model = builtin.MODEL if args.model is None else from_config(args.model, tp=tp)
    parts = [model] * _processes(args)
    if args.pipeline:
        parts = [stage_of(model, stage, args.ranks) for stage in range(args.ranks)]
    if args.trace is not None:
        trace = read_trace(args.trace, args.limit)
    elif (args.limit or 0) <= _MAX_GENERATED:
        trace = builtin.workload(args.limit or builtin.REQUESTS, args.seed)
    else:
        raise UsageError(
            f"without TRACE, --limit is {_MAX_GENERATED:,} at most, got {args.limit:,}"
        )
    sizes = size_pools(
        parts[0],
        trace,
        memory=args.memory,
        host_memory=args.host_memory,
        page_size=args.page_size,
        chunk_size=args.chunk_size,
    )
    return Job(
        trace,
        [with_layers(sizes, part) for part in parts],
        args.device,
        Clock(args.step_ms, args.tokens_per_second),
        faults=args.faults,
        seed=args.seed,
        pipeline=args.pipeline,
        disaggregate=args.disaggregate,
        bug=args.bug,
    )


def _processes(args: argparse.Namespace) -> int:
    return 2 if args.disaggregate else int(args.ranks)


def _require_host_memory(args: argparse.Namespace) -> None:
    """Linux grants more than it has, and kills the process once the pages are written."""
    needed = _processes(args) * (args.host_memory + (args.memory if args.device == "cpu" else 0))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if args.device != "meta" and needed > installed:
        raise UsageError(
            f"--device {args.device} would take {format_bytes(needed)} of this machine's "
            f"{format_bytes(installed)}: lower --memory or --host-memory, or use --device meta"
        )
