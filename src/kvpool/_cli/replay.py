"""`kvpool replay`."""

import argparse
import dataclasses
import json
import sys

from kvpool._cli.errors import UsageError, blaming_input
from kvpool._cli.replay_options import add_parser, check_modes, fill_defaults

__all__ = ["add_parser", "run"]


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from kvpool._cli.replay_job import prepare
    from kvpool._replay.processes import SetupError, run_processes
    from kvpool._replay.report import render

    fill_defaults(args)
    check_modes(args)
    # torch reports a missing GPU or a failed allocation as a RuntimeError.
    with blaming_input(ValueError, RuntimeError, MemoryError):
        job = prepare(args)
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
