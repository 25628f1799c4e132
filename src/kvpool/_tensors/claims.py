"""Which bytes each pool manages. Two tensors on the same bytes would be two requests on one
page, in another form."""

import gc
import math
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvpool import _internal, _native
from kvpool._util.text import quoted


class Region(NamedTuple):
    """`units` blocks of `size` bytes, `stride` apart."""

    device: str
    start: int
    stride: int
    size: int
    units: int

    @property
    def stop(self) -> int:
        return self.start + (self.units - 1) * self.stride + self.size

    def meets(self, later: "Region") -> bool:
        """Whether it shares a byte with one that starts inside it."""
        period = math.gcd(self.stride, later.stride)
        if self.size <= (later.start - self.start) % period <= period - later.size:
            return False
        for start in range(later.start, min(self.stop, later.stop), later.stride):
            offset = (start - self.start) % self.stride
            if offset < self.size or offset + later.size > self.stride:
                return True
        return False


@dataclass(frozen=True, eq=False)
class Claim:
    """It lasts as long as the pool, which its leases and their owners keep alive, and after that
    while a pin or an orphan has part of it."""

    pool: weakref.ref[_native.Pool]
    kind: str
    name: str
    regions: list[Region]


# The inner dicts are ordered sets. Each is copied to be read, since threads may make more pools.
_claims: weakref.WeakKeyDictionary[_native.Ledger, dict[Claim, None]] = weakref.WeakKeyDictionary()


def claim(pool: _native.Pool, tensors: Iterable[torch.Tensor]) -> None:
    ledger = _native.ledger_of(pool)
    kind = "state" if isinstance(pool, _native.StatePoolBase) else "kv"
    _claims.setdefault(ledger, {})[Claim(weakref.ref(pool), kind, pool.name, _spans(tensors))] = (
        None
    )
    _expire(ledger)


def require_apart(tensors: Iterable[torch.Tensor]) -> list[Region]:
    spans = _spans(tensors)
    if _overlap(spans):
        raise ValueError("the tensors must not overlap in memory, got two that do")
    return spans


def require_unclaimed(ledger: _native.Ledger, tensors: Iterable[torch.Tensor]) -> None:
    """The tensors, each `[units, ...]`, must share no byte with each other or with a pool."""
    spans = require_apart(tensors)
    _expire(ledger)
    if _rivals(ledger, spans):
        gc.collect()  # a dropped pool may be waiting in a cycle
        _expire(ledger)
        for rival in _rivals(ledger, spans):
            problem = (
                "was dropped with, while a pin or an orphan still has part of them: release the "
                "pin, or reclaim the orphan"
                if rival.pool() is None
                else "manages, which both would hand out: for several kinds of page in one "
                "memory, use kvpool.Blocks"
            )
            raise ValueError(
                "the tensors must not overlap another pool's, got bytes that "
                f"{quoted(rival.name)} {problem}"
            )


def pools_of(ledger: _native.Ledger) -> list[_native.Pool]:
    """Its living pools that have tensors."""
    return [pool for each in _claims_of(ledger) if (pool := each.pool()) is not None]


def _claims_of(ledger: _native.Ledger) -> list[Claim]:
    return list(_claims.get(ledger, ()))


def _expire(ledger: _native.Ledger) -> None:
    """Ends the claims of dropped pools that the ledger no longer lists.

    It lists them by name, which a living pool may have taken since. So those are counted off.
    """
    pools = {each: each.pool() for each in _claims_of(ledger)}
    if dropped := [each for each, pool in pools.items() if pool is None]:
        listed = Counter((p["kind"], p["name"]) for p in _internal.state(ledger, False)["pools"])
        listed.subtract((each.kind, each.name) for each, pool in pools.items() if pool is not None)
        for each in dropped:
            if listed[each.kind, each.name] <= 0:
                _claims[ledger].pop(each, None)


def _rivals(ledger: _native.Ledger, spans: list[Region]) -> list[Claim]:
    return [each for each in _claims_of(ledger) if _overlap(spans + each.regions)]


def _spans(tensors: Iterable[torch.Tensor]) -> list[Region]:
    return [
        Region(str(t.device), t.data_ptr(), t.stride(0) * t.itemsize, t[0].nbytes, len(t))
        for t in tensors
        if not t.is_meta and t.numel()
    ]


def _overlap(spans: list[Region]) -> bool:
    spans = sorted(spans)
    for index, span in enumerate(spans):
        for later in spans[index + 1 :]:
            if later.device != span.device or later.start >= span.stop:
                break
            if span.meets(later):
                return True
    return False
