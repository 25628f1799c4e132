"""The bytes of one lease, in pieces small enough that copying one never holds up a scheduler."""

from typing import Any

import torch

from kvpool._native import KVLease, StateLease
from kvpool._records import quoted

Piece = list[int]  # [start, stop], as JSON has it: in tokens, or in the layers of a state


def _piece_bytes(device: torch.device) -> int:
    """A CPU copy holds the interpreter lock; a GPU wants fewer, larger messages."""
    return 64 << 20 if device.type == "cuda" else 4 << 20


class _Cargo:
    """A scheduler's thread calls `seal` once the lease is pinned. A wire's thread then calls `read`
    or `write`, which never look at the lease again: by then it may be spent."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sealed: torch.cuda.Event | None = None

    def _seal(self) -> None:
        if self.device.type == "cuda":
            self._sealed = torch.cuda.current_stream(self.device).record_event()

    def wait_for_seal(self) -> None:
        """Until the device has done the scheduler's work up to the seal."""
        if self._sealed is not None:
            self._sealed.synchronize()


class KVCargo(_Cargo):
    def __init__(self, seq: KVLease, tokens: int) -> None:
        super().__init__(seq.pool.device)
        self.lease, self._pool = seq, seq.pool
        self.windowed = self._pool.spec.window is not None
        window, page_size = self._pool.spec.window or tokens, self._pool.page_size
        self.first = max(0, tokens - window) // page_size * page_size  # no earlier token is needed
        self.sealed = 0  # tokens
        self._pages = torch.empty(0, dtype=torch.int64)

    def describe(self) -> dict[str, Any]:
        spec = self._pool.spec
        fields = ("is_mla", "layers", "heads", "head_dim", "v_head_dim", "window")
        return {
            "pool": self._pool.name,
            "kind": "KV",
            **{field: getattr(spec, field) for field in fields},
            "dtype": str(spec.dtype),
            "page_size": self._pool.page_size,
            "has_memory": self.device.type != "meta",
        }

    def seal(self, tokens: int) -> None:
        if self.device.type != "meta":
            self._pages = torch.tensor(self.lease.pages, dtype=torch.int64, device="cpu")
        self._seal()
        self.sealed = tokens

    def was_cut(self) -> bool:
        """Whether the lease has lost a page that it had for these tokens at the seal."""
        size = self._pool.page_size
        span = slice(self.first // size, -(-self.sealed // size))
        return self.lease.tokens < self.sealed or (
            self.device.type != "meta" and self.lease.pages[span] != self._pages[span].tolist()
        )

    def piece(self, start: int) -> Piece | None:
        start = max(start, self.first)
        most = max(1, _piece_bytes(self.device) // self._pool.spec.bytes_per_token)
        return [start, min(start + most, self.sealed)] if start < self.sealed else None

    def read(self, piece: Piece) -> torch.Tensor:
        return self._pool._gather(self._locations(piece))

    def write(self, piece: Piece, data: torch.Tensor) -> None:
        self._pool._scatter(self._locations(piece), data.to(self.device))

    def _locations(self, piece: Piece) -> torch.Tensor:
        tokens, size = torch.arange(*piece, device="cpu"), self._pool.page_size
        return (self._pages[tokens // size] * size + tokens % size).to(self.device)


class StateCargo(_Cargo):
    first = 0

    def __init__(self, state: StateLease) -> None:
        super().__init__(state.pool.device)
        self.lease, self._pool, self._slot = state, state.pool, state.slot
        self.sealed = 0  # layers of tensors, tensor after tensor
        self._names = sorted(self._pool.spec.tensors)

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

    def seal(self, tokens: int) -> None:
        self._seal()
        self.sealed = len(self._names) * self._pool.spec.layers

    def piece(self, start: int) -> Piece | None:
        if start == self.sealed:
            return None
        layers = self._pool.spec.layers
        most = max(1, _piece_bytes(self.device) // self._view([start, start + 1]).nbytes)
        return [start, start + min(most, layers - start % layers)]

    def read(self, piece: Piece) -> torch.Tensor:
        return self._view(piece).clone(memory_format=torch.contiguous_format)

    def write(self, piece: Piece, data: torch.Tensor) -> None:
        view = self._view(piece)
        view.copy_(data.view(view.shape))

    def _view(self, piece: Piece) -> torch.Tensor:
        start, stop = piece
        which, layer = divmod(start, self._pool.spec.layers)
        tensor = self._pool.tensor(self._names[which])
        as_bytes = tensor.view(*tensor.shape[:2], -1).view(torch.uint8)
        return as_bytes[layer : layer + stop - start, self._slot]


Cargo = KVCargo | StateCargo


def mismatch(sent: list[dict[str, Any]], expected: list[dict[str, Any]]) -> str | None:
    """The first difference between the sender's leases and the receiver's, in words."""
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
    return None
