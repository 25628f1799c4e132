"""Which bytes each pool manages. Two tensors on the same bytes would be two requests on one
page, in another form."""

import gc
import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from kvpool import _native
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


# A pool's claim lasts as long as the pool, which its leases and their owners keep alive.
_claims: weakref.WeakKeyDictionary[_native.Pool, list[Region]] = weakref.WeakKeyDictionary()


def claim(pool: _native.Pool, tensors: Iterable[torch.Tensor]) -> None:
    _claims[pool] = _spans(tensors)


def require_unclaimed(ledger: _native.Ledger, tensors: Iterable[torch.Tensor]) -> None:
    """The tensors, each `[units, ...]`, must share no byte with each other or with a pool."""
    spans = _spans(tensors)
    if _overlap(spans):
        raise ValueError("the tensors must not overlap in memory, got two that do")
    if _rivals(ledger, spans):
        gc.collect()  # a dropped pool may be waiting in a cycle
        if rivals := _rivals(ledger, spans):
            raise ValueError(
                f"the tensors must not overlap another pool's, got bytes that {rivals[0]} "
                "manages, which both would hand out: for several kinds of page in one memory, "
                "use kvpool.Blocks"
            )


def pools_of(ledger: _native.Ledger) -> list[_native.Pool]:
    """Its living pools that have tensors."""
    pools = (reference() for reference in _claims.keyrefs())  # a copy: threads may make more
    return [pool for pool in pools if pool is not None and _native.ledger_of(pool) is ledger]


def _rivals(ledger: _native.Ledger, spans: list[Region]) -> list[str]:
    return [quoted(pool.name) for pool in pools_of(ledger) if _overlap(spans + _claims[pool])]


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
