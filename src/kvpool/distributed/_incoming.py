"""The receiver's side of a transfer."""

from collections.abc import Callable

import torch

from kvpool.distributed._cargo import Cargo, KVCargo
from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message


class Incoming(Transfer):
    def _begin(self, cargo: list[Cargo]) -> None:
        for c in cargo:
            room = c.lease.tokens if isinstance(c, KVCargo) else self._tokens
            if room < self._tokens or c.lease.committed > self._tokens:
                raise ValueError(
                    f"each lease must have room for the {self._tokens} tokens and no more of them "
                    f"committed, got {c.lease!r}, with {room} and {c.lease.committed}"
                )
        self._cover(cargo)
        for c in cargo:
            c.seal(self._tokens)
        offer = {
            "type": "offer",
            "tokens": self._tokens,
            "leases": [c.describe() for c in cargo],
            # What is committed here already, by a prefix hit, need not come again.
            "starts": [c.lease.committed if isinstance(c, KVCargo) else 0 for c in cargo],
            "direct": [self._has_nccl and c.device.type == "cuda" for c in cargo],
        }
        with self._lock:
            self._cargo = cargo
            if self._status == "running":
                self._offer = offer
                self._tell(offer)

    def _take_piece(self, message: Message, receive: Callable[[torch.Tensor], None]) -> None:
        """On the reading thread. The payload lands beside the pool, so a late one does no harm."""
        assert self._cargo is not None
        cargo = self._cargo[message["lease"]]
        with cargo.on_own_stream():
            device = cargo.device if message["direct"] else "cpu"
            data = torch.empty(message["bytes"], dtype=torch.uint8, device=device)
            receive(data)
        with self._lock, cargo.on_own_stream():
            if self._status == "running":
                cargo.write(message["piece"], data)

    def _accept(self) -> None:
        leases = [c.lease for c in self._cargo or () if not c.lease.released]
        self._ledger.commit(leases, [self._tokens - lease.committed for lease in leases])
