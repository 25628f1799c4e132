"""kvpool's own settings, from `--additional-config '{"kvpool": {...}}'`."""

import dataclasses
from typing import Any, Literal

from kvpool._util.text import parse_bytes

_EXPECTED = {
    "host_memory": 'a size such as "200GiB", or a whole number of bytes',
    "eviction": '"adaptive" or "lru"',
}


@dataclasses.dataclass(frozen=True)
class Settings:
    host_memory: int = 0  # in all, over the engine's workers
    eviction: Literal["adaptive", "lru"] = "adaptive"


def read(vllm_config: Any) -> Settings:
    extra = vllm_config.additional_config
    extra = extra if isinstance(extra, dict) else {}
    if misplaced := sorted(extra.keys() & _EXPECTED):
        raise _error(f'{misplaced[0]} belongs inside "kvpool"')
    given = extra.get("kvpool", {})
    if not isinstance(given, dict):
        raise _error(f'"kvpool" must be an object, got {given!r}')
    if unknown := [name for name in given if name not in _EXPECTED]:
        raise _error(f"there is no setting {unknown[0]!r}")
    size, eviction = given.get("host_memory"), given.get("eviction", Settings.eviction)
    if eviction not in ("adaptive", "lru"):
        raise _error(f"eviction cannot be {eviction!r}")
    try:
        return Settings(0 if size is None else parse_bytes(str(size)), eviction)
    except ValueError:
        raise _error(f"host_memory cannot be {size!r}") from None


def _error(problem: str) -> ValueError:
    settings = "".join(f"\n  {name}: {expected}" for name, expected in _EXPECTED.items())
    return ValueError(
        f"kvpool: {problem}. The settings in --additional-config "
        f"'{{\"kvpool\": {{...}}}}' are:{settings}"
    )
