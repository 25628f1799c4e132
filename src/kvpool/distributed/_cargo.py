"""The bytes of one lease, in pieces small enough that copying one never holds up a scheduler.

Another thread may spend the lease at any moment. So each look at it tests `released` in the same
step, and a spent one gives an answer that does no harm until its transfer is failed.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from kvpool import KVLease, StateLease, _internal
from kvpool._util.text import quoted
from kvpool.distributed._ids import known_ids
from kvpool.distributed._origin import Origin
from kvpool.distributed._staging import StreamOrder

Piece = list[int]  # [start, stop], as JSON has it: in tokens, or in the layers of a state


def _piece_bytes(device: torch.device) -> int:
    """A CPU copy holds the interpreter lock; a GPU wants fewer, larger messages."""
    return 64 << 20 if device.type == "cuda" else 4 << 20


class _Cargo:
    """Of its `size`, `due` is fit to be sent, and `sealed` is pinned and located as well."""

    def __init__(self, lease: KVLease | StateLease, tokens: int, size: int) -> None:
        self.lease, self.device, self.tokens, self.size = lease, lease.pool.device, tokens, size
        self.origin = Origin.of(lease)  # as last seen by one of the caller's own calls
        self.ids = known_ids(lease, tokens)  # likewise
        self.due = self.sealed = 0
        self.order = StreamOrder(self.device)

    def committed(self) -> int:
        return 0 if self.lease.released else self.lease.committed

    def reader(self, piece: Piece) -> tuple[torch.Tensor, Callable[[], None]]:
        """A buffer on the device, and the call that fills it. Only that call touches the pool, and
        only this one waits or allocates."""
        self.order.take_over()
        data = torch.empty(self._bytes(piece), dtype=torch.uint8, device=self.device)
        return data, self._copier(piece, data, into_pool=False)

    def writer(self, piece: Piece, data: torch.Tensor) -> Callable[[], None]:
        """As `reader`, the other way."""
        if len(data) != (size := self._bytes(piece)):
            raise ValueError(f"the piece {piece} must be {size} bytes, got {len(data)}")
        self.order.take_over()
        return self._copier(piece, data.to(self.device), into_pool=True)

    def _bytes(self, piece: Piece) -> int:
        raise NotImplementedError

    def _copier(self, piece: Piece, data: torch.Tensor, into_pool: bool) -> Callable[[], None]:
        raise NotImplementedError


class KVCargo(_Cargo):
    lease: KVLease

    def __init__(self, seq: KVLease, tokens: int) -> None:
        super().__init__(seq, tokens, tokens)
        self._pool = seq.pool
        self.windowed = self._pool.spec.window is not None
        window, page_size = self._pool.spec.window or tokens, self._pool.page_size
        self._first_page = max(0, tokens - window) // page_size  # no earlier one is needed
        self.first = self._first_page * page_size
        self._pages = array("i")  # from that one on
        self._cuts = _internal.cuts(seq)

    def describe(self) -> dict[str, Any]:
        spec = self._pool.spec
        fields = ("is_mla", "layers", "heads", "head_dim", "v_head_dim", "window")
        return {
            "pool": self._pool.name,
            "kind": "KV",
            **{field: getattr(spec, field) for field in fields},
            "dtype": str(spec.dtype),
            "extra": str(spec.extra),
            "page_size": self._pool.page_size,
            "has_memory": self.device.type != "meta",
        }

    def require_room(self) -> None:
        room, committed = self.tokens if self.windowed else self.lease.tokens, self.lease.committed
        if room < self.tokens or committed > self.tokens:
            raise ValueError(
                f"each lease must have room for the {self.tokens} tokens and no more of them "
                f"committed, got {self.lease!r}, with {room} and {committed}"
            )

    def present(self) -> int:
        return self.committed()

    def falls_due(self) -> bool:
        self.due = max(self.due, min(self.committed(), self.tokens))
        return self.due > self.sealed

    def locate(self, tokens: int) -> None:
        """Learns the pages up to here that it does not know yet."""
        start, stop = self._first_page + len(self._pages), -(-tokens // self._pool.page_size)
        if start < stop:
            self._pages.frombytes(self._page_bytes(start, stop))
        self.order.hand_over()

    def problem(self) -> str | None:
        first = self._first_page
        slid = self.committed() > self.tokens > 0 and self._page_bytes(first, first + 1) == bytes(4)
        needs = f"the pages that token {self.tokens} needs"
        return f"the window has moved on from {needs}" if slid else None

    def was_cut(self) -> bool:
        """Whether the lease has lost a page that it had for these tokens when they were located."""
        if not self.lease.released and self.lease.tokens < self.tokens:
            return True
        if self.lease.released or _internal.cuts(self.lease) == self._cuts:
            return False
        now = self._page_bytes(self._first_page, self._first_page + len(self._pages))
        return now != self._pages.tobytes() and not self.lease.released

    def piece(self, start: int) -> Piece | None:
        start = max(start, self.first)
        if start >= self.sealed or self.device.type == "meta":
            return None
        most = max(1, _piece_bytes(self.device) // self._pool.spec.bytes_per_token)
        return [start, min(start + most, self.sealed)]

    def _page_bytes(self, start: int, stop: int) -> bytes:
        return b"" if self.lease.released else self.lease.page_array(start, stop).tobytes()

    def _bytes(self, piece: Piece) -> int:
        return (piece[1] - piece[0]) * self._pool.spec.bytes_per_token

    def _copier(self, piece: Piece, data: torch.Tensor, into_pool: bool) -> Callable[[], None]:
        size = self._pool.page_size
        page, offset = np.divmod(np.arange(*piece) - self.first, size)
        pages = np.array(self._pages[page[0] : page[-1] + 1], dtype=np.int64)
        at = torch.from_numpy(pages[page - page[0]] * size + offset).to(self.device)

        def copy() -> None:
            self._pool._copy_packed(into_pool, at.data_ptr(), len(at), data.data_ptr(), 0)
            self.order.copied()

        return copy


class StateCargo(_Cargo):
    """It is measured in layers of tensors, tensor after tensor."""

    lease: StateLease

    def __init__(self, state: StateLease, tokens: int) -> None:
        self._pool, self._slot = state.pool, state.slot
        self._names = sorted(self._pool.spec.tensors)
        super().__init__(state, tokens, len(self._names) * self._pool.spec.layers)
        self._had = self.committed()

    def describe(self) -> dict[str, Any]:
        spec = self._pool.spec
        tensors = {name: f"{list(shape)} {dtype}" for name, (shape, dtype) in spec.tensors.items()}
        return {
            "pool": self._pool.name,
            "kind": "state",
            "layers": spec.layers,
            "tensors": tensors,
            "has_memory": self.device.type != "meta",
        }

    def require_room(self) -> None:
        if (consumed := self.lease.tokens) > self.tokens:
            raise ValueError(
                f"a state must have consumed no more than the {self.tokens} tokens, got "
                f"{self.lease!r}, with {consumed}"
            )

    def present(self) -> int:
        return self.size if self.committed() == self.tokens > 0 else 0

    def falls_due(self) -> bool:
        # A pinned state may be changing.
        if self.committed() >= self.tokens and not _internal.is_pinned(self.lease):
            self.due = self.size
        return self.due > self.sealed

    def locate(self, layers: int) -> None:
        self.order.hand_over()

    def problem(self) -> str | None:
        return self.overshoot() if self.committed() > self.tokens else None

    def overshoot(self) -> str | None:
        consumed = 0 if self.lease.released else self.lease.tokens
        too_many = f"the state has consumed {consumed} tokens, not {self.tokens}"
        return too_many if consumed > self.tokens else None

    def make_room(self) -> None:
        """A state is extended before it is committed, as for a pass."""
        missing = 0 if self.lease.released else self.tokens - self.lease.tokens
        if missing > 0 and not self.lease.released:
            self.lease.extend(missing)

    def was_run(self) -> bool:
        """Whether the books show a forward pass on it while it was being filled."""
        return self._had < min(self.committed(), self.tokens)

    def piece(self, start: int) -> Piece | None:
        if start >= self.sealed or self.device.type == "meta":
            return None
        layers = self._pool.spec.layers
        most = max(1, _piece_bytes(self.device) // self._bytes([start, start + 1]))
        return [start, start + min(most, layers - start % layers)]

    def _bytes(self, piece: Piece) -> int:
        return sum(view.nbytes for view in self._views(piece))

    def _copier(self, piece: Piece, data: torch.Tensor, into_pool: bool) -> Callable[[], None]:
        views = self._views(piece)
        pairs = list(zip(views, data.view(len(views), -1), strict=True))

        def copy() -> None:
            for view, row in pairs:
                view.copy_(row) if into_pool else row.copy_(view)
            self.order.copied()

        return copy

    def _views(self, piece: Piece) -> list[torch.Tensor]:
        start, stop = piece
        which, first = divmod(start, self._pool.spec.layers)
        layers = self._pool._layers[self._names[which]][first : first + stop - start]
        return [layer[self._slot].view(-1).view(torch.uint8) for layer in layers]


Cargo = KVCargo | StateCargo


def mismatch(
    sent: list[dict[str, Any]], expected: list[dict[str, Any]], pools: tuple[list[str], list[str]]
) -> str | None:
    """The first difference between the sender's leases and the receiver's, in words. `pools` has
    the names in each side's ledger."""
    kinds = [[lease["kind"] for lease in side] for side in (sent, expected)]
    if kinds[0] != kinds[1]:
        return f"the sender has the leases {kinds[0]}, but the receiver {kinds[1]}"
    for ours, theirs in zip(sent, expected, strict=True):
        for field, value in ours.items():
            if field != "pool" and value != theirs.get(field):
                return (
                    f"{field} is {value} in the sender's {quoted(ours['pool'])}, "
                    f"but {theirs.get(field)} in the receiver's {quoted(theirs['pool'])}"
                )
    for ours, theirs in zip(sent, expected, strict=True):
        # Each side may have its own name for a pool, if no other pool could be meant.
        if ours["pool"] != theirs["pool"] and (
            ours["pool"] in pools[1]
            or theirs["pool"] in pools[0]
            or _has_twin(ours, sent)
            or _has_twin(theirs, expected)
        ):
            return (
                f"the sender's leases are of the pools {[each['pool'] for each in sent]}, but the "
                f"receiver's of {[each['pool'] for each in expected]}: name the pools alike, and "
                "give the leases in the same order"
            )
    return None


def _has_twin(lease: dict[str, Any], leases: list[dict[str, Any]]) -> bool:
    """Whether one of the leases is of another pool, which only its name tells apart."""
    return any(other != lease and other | {"pool": lease["pool"]} == lease for other in leases)


def conflict(sent: Iterable[Sequence[Any]], expected: Iterable[Sequence[Any]]) -> str | None:
    """As `mismatch`, for their origins."""
    problems = (Origin(*a).conflict(Origin(*b)) for a, b in zip(sent, expected, strict=True))
    return next(filter(None, problems), None)
