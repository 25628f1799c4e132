"""A long simulation: PYTHONPATH=tests python -m simulation --operations 100_000_000"""

import argparse
import mmap
import random
import time
from pathlib import Path

from simulation.planned import Planned
from simulation.run import Simulation


def resident_kib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--operations", type=int, default=1_000_000, help="calls that change the books"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--workers", action="store_true", help="on Blocks, through copy plans")
    options = parser.parse_args()

    print(f"seed {options.seed}", flush=True)  # now, since a crash would not print it
    kind = Planned if options.workers else Simulation
    simulation, start = kind(options.seed, options.strict), time.process_time()
    for part in range(1, 51):
        simulation.run_to(options.operations * part // 50)
        print(
            f"{simulation.operations:>13,} operations {time.process_time() - start:7.1f} CPU s"
            f" {resident_kib():>9,} KiB resident",
            flush=True,
        )
    simulation.shut_down()
    for event, count in sorted(simulation.seen.items()):
        print(f"{count:>13,} {event}")
    print("nothing was lost")


if __name__ == "__main__":
    main()
