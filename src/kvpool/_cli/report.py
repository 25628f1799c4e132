"""`kvpool report`."""

import argparse
import os
import sys

from kvpool._cli.arguments import Commands
from kvpool._cli.errors import UsageError, blaming_input


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "report",
        help="show who holds what in a snapshot",
        description="Prints a snapshot's pools, its holders by call site and its violations.",
        epilog="Exit status: 0, whatever the snapshot shows, or 2 if it cannot be read.",
    )
    parser.add_argument(
        "snapshot",
        metavar="SNAPSHOT",
        help="a file from KVPOOL_SNAPSHOT_DIR, or ledger.snapshot() saved as JSON",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="also write an offline HTML page")
    return parser


def run(args: argparse.Namespace) -> int:
    from kvpool._report import page, reading, terminal
    from kvpool._util.files import write_whole

    with blaming_input(ValueError):
        snapshot = reading.read(args.snapshot)
    if args.output is not None:
        check_page_path(args.output, args.snapshot)
        html = page.render({os.path.basename(args.snapshot): snapshot})
        with blaming_input():
            write_whole(args.output, html)
    encoding = sys.stdout.encoding or "utf-8"
    print(terminal.render(snapshot).encode(encoding, "backslashreplace").decode(encoding))
    if args.output is not None:
        print(f"Wrote {args.output}", file=sys.stderr)
    return 0


def check_page_path(path: str, *inputs: str | None) -> None:
    if not path or os.path.isdir(path):
        raise UsageError(f"expected a file name for the page, got the folder {path or '.'}")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise UsageError(f"{path}: there is no folder {folder}")
    sources = [source for source in inputs if source and os.path.exists(source)]
    if os.path.exists(path) and any(os.path.samefile(path, source) for source in sources):
        raise UsageError(f"{path}: the page would replace the input: give it another name")
