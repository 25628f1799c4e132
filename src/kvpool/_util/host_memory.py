"""How much host memory a process may have. Asking for more gets it killed, much later."""

import os
from collections.abc import Iterator
from pathlib import Path

from kvpool._util.text import format_bytes

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require(wanted: int, what: str) -> None:
    allowed, by = min(_limits())
    if wanted > allowed:
        raise MemoryError(
            f"{what} needs {format_bytes(wanted)} of host memory, and {by} {format_bytes(allowed)}"
        )


def _limits() -> Iterator[tuple[int, str]]:
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine has"
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for each in Path(group), *Path(group).parents:
            file = _GROUPS / controllers / each.relative_to("/") / name
            if file.is_file() and (text := file.read_text().strip()).isdigit():
                yield int(text), "this process's cgroup allows"
