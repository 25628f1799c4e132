"""From the options of `kvpool replay` to a job. Importing this imports torch."""

import argparse
import os

from kvpool._cli.errors import UsageError
from kvpool._replay import builtin
from kvpool._replay.harness.job import Job
from kvpool._replay.scheduler.clock import Clock
from kvpool._replay.scheduler.sizing import size_pools, stage_of, with_layers
from kvpool._replay.traces import Source, read
from kvpool._util.text import format_bytes
from kvpool.models import from_config

_MAX_GENERATED = 10**6


def prepare(args: argparse.Namespace) -> tuple[Job, Source]:
    _require_host_memory(args)
    tp = 1 if args.pipeline else args.ranks
    model = builtin.MODEL if args.model is None else from_config(args.model, tp=tp)
    parts = [model] * _processes(args)
    if args.pipeline:
        parts = [stage_of(model, stage, args.ranks) for stage in range(args.ranks)]
    if args.trace is not None:
        trace, source = read(
            args.trace,
            args.limit,
            columns=args.columns,
            time_unit=args.time_unit,
            block_size=args.block_size,
            step_ms=args.step_ms,
        )
    elif (args.limit or 0) <= _MAX_GENERATED:
        trace = builtin.workload(args.limit or builtin.REQUESTS, args.seed)
        source = Source.of(trace, "generated")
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
        prefix_cache=not args.no_prefix_cache,
        drafts=args.speculate,
        max_running=args.max_running,
        host_cache=args.host_cache,
        eviction=args.eviction,
    )
    job = Job(
        trace,
        [with_layers(sizes, part) for part in parts],
        args.device,
        Clock(args.step_ms, args.tokens_per_second),
        faults=args.faults,
        seed=args.seed,
        pipeline=args.pipeline,
        disaggregate=args.disaggregate,
        bug=args.bug,
        strict=args.strict or None,
    )
    return job, source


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
