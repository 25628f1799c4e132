"""Opens a snapshot file, and refuses any other file by name."""

import functools
import reprlib
from typing import Any

import msgspec

from kvpool._report.schema import NAME, VERSION, Count, Seconds, Site, Snapshot
from kvpool._util.files import read_json

_MOST_BYTES = 256 << 20
_MOST_CELLS = 1 << 16
_MOST_SECONDS = 10**11  # within what `datetime` can show


def read(name: str) -> Snapshot:
    data = read_json(name, max_bytes=_MOST_BYTES)
    if not isinstance(data, dict) or data.get("format") != NAME:
        raise ValueError(
            f"{name}: expected a kvpool snapshot (the JSON of ledger.snapshot(), whose "
            f'"format" is "{NAME}"), got {reprlib.repr(data):.80}'
        )
    version, sites = data.get("version"), data.get("sites")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{name}: this kvpool reads snapshots up to version {VERSION}, "
            f"got version {version}: upgrade kvpool"
        )
    number = functools.partial(_number, len(sites) if isinstance(sites, list) else 0)
    try:
        snapshot = msgspec.convert(data, Snapshot, dec_hook=number)
        _check_relations(snapshot)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{name}: damaged snapshot: {error}") from None
    return snapshot


def _number(sites: int, kind: type, value: Any) -> object:
    """The bounds are here, and not in the schema, so that only reading needs msgspec."""
    types, least, end, what = {
        Site: ((int,), 0, sites, f"the index of one of the {sites} sites"),
        Count: ((int,), 0, 1 << 63, "a count"),
        Seconds: ((int, float), -_MOST_SECONDS, _MOST_SECONDS, "a number of seconds"),
    }[kind]
    if type(value) not in types or not least <= value < end:
        raise ValueError(f"Expected {what}, got {reprlib.repr(value)}")
    return kind(value)


def _check_relations(snapshot: Snapshot) -> None:
    for index, (*_, caller) in enumerate(snapshot["sites"]):
        if caller is not None and caller >= index:
            raise ValueError(f"Expected an earlier site, got {caller} - at `$.sites[{index}]`")
    for index, pool in enumerate(snapshot["pools"]):
        at = f"at `$.pools[{index}]"
        if (count := len(pool["history"])) > (most := len(snapshot["samples"])):
            raise ValueError(f"Expected at most {most} samples, got {count} - {at}.history`")
        if (count := sum(run for run, _ in pool["map"])) > _MOST_CELLS:
            raise ValueError(f"Expected at most {_MOST_CELLS} cells, got {count} - {at}.map`")
