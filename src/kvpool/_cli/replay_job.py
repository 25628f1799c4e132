"""From the options of `kvpool replay` to a job. Importing this imports torch."""

import argparse
import os
from collections.abc import Sequence

import torch

from kvpool import KVSpec
from kvpool._cli.errors import UsageError
from kvpool._cli.workload_options import KV_DTYPES
from kvpool._replay import builtin
from kvpool._replay.harness.job import Job
from kvpool._replay.scheduler.clock import Clock
from kvpool._replay.scheduler.sizing import Sizes, size_pools, stage_of, with_layers
from kvpool._replay.traces import Arrival, Source, read
from kvpool._util.text import format_bytes
from kvpool.models import ModelSpec
from kvpool.models._served import as_served

_MAX_GENERATED = 10**6
_MAX_BYTES_PER_TOKEN = 1 << 24


def prepare(args: argparse.Namespace) -> tuple[Job, Source]:
    _require_host_memory(args)
    model = model_of(args, tp=1 if args.pipeline else args.ranks)
    parts = [model] * _processes(args)
    if args.pipeline:
        parts = [stage_of(model, stage, args.ranks) for stage in range(args.ranks)]
    if args.trace is not None:
        trace, source = trace_of(args)
    elif (args.limit or 0) <= _MAX_GENERATED:
        trace = builtin.workload(args.limit or builtin.REQUESTS, args.seed)
        source = Source.of(trace, "generated")
    else:
        raise UsageError(
            f"without TRACE, --limit is {_MAX_GENERATED:,} at most, got {args.limit:,}"
        )
    sizes = sizes_of(args, parts[0], trace)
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


def model_of(args: argparse.Namespace, tp: int = 1) -> ModelSpec:
    """`--bytes-per-token` stands in for the config, which is then not read."""
    name = KV_DTYPES[args.kv_dtype]
    if name and (args.model is None or args.bytes_per_token is not None):
        raise UsageError("--kv-dtype sizes a config: give --model, and no --bytes-per-token")
    if args.bytes_per_token is not None:
        if not 1 <= args.bytes_per_token <= _MAX_BYTES_PER_TOKEN:
            most = format_bytes(_MAX_BYTES_PER_TOKEN)
            raise UsageError(f"--bytes-per-token is 1 to {most}, got {args.bytes_per_token:,}")
        return ModelSpec((KVSpec.mla(1, args.bytes_per_token, dtype=torch.float8_e4m3fn),), None)
    if args.model is None:
        return builtin.MODEL
    dtype = getattr(torch, name) if name else None
    return as_served(args.model, tp=tp, kv_dtype=dtype, any_fp8=args.kv_dtype == "fp8")


def trace_of(args: argparse.Namespace) -> tuple[list[Arrival], Source]:
    return read(
        args.trace,
        args.limit,
        columns=args.columns,
        time_unit=args.time_unit,
        block_size=args.block_size,
        turns=args.turns,
        step_ms=args.step_ms,
    )


def sizes_of(args: argparse.Namespace, model: ModelSpec, trace: Sequence[Arrival]) -> Sizes:
    return size_pools(
        model,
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
