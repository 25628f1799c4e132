"""The receiver's side of a transfer."""

import torch

from kvpool._records import quoted
from kvpool.distributed._cargo import Cargo, KVCargo
from kvpool.distributed._streams import own_stream
from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message


class Incoming(Transfer):
    def _begin(self, cargo: list[Cargo]) -> None:
        for c in cargo:
            room = c.lease.tokens if isinstance(c, KVCargo) and not c.windowed else self._tokens
            if room < self._tokens or c.lease.committed > self._tokens:
                raise ValueError(
                    f"each lease must have room for the {self._tokens} tokens and no more of them "
                    f"committed, got {c.lease!r}, with {room} and {c.lease.committed}"
                )
        if windowed := [c.lease for c in cargo if isinstance(c, KVCargo) and c.windowed]:
            self._ledger._skip_to_window(windowed, self._tokens)  # only the last window will come
        self._cover(cargo)
        for c in cargo:
            c.seal(self._tokens)
        offer = {
            "type": "offer",
            "tokens": self._tokens,
            "leases": [c.describe() for c in cargo],
            # What is committed here already, by a prefix hit, need not come again.
            "starts": [c.lease.committed if isinstance(c, KVCargo) else 0 for c in cargo],
            "devices": [str(c.device) if self._has_nccl else "cpu" for c in cargo],
        }
        with self._lock:
            self._cargo = cargo
            if self._status == "running":
                self._offer = offer
                self._tell(offer)

    def _take_piece(self, message: Message, data: torch.Tensor) -> None:
        """On the reading thread."""
        assert self._cargo is not None
        cargo = self._cargo[message["lease"]]
        try:
            cargo.wait_for_seal()
            with self._lock, own_stream(cargo.device):
                if self._status == "running":
                    cargo.write(message["piece"], data)
        except Exception as error:
            self.cancel(error)

    def _accept(self) -> None:
        cargo = [c for c in self._cargo or () if not c.lease.released]
        for c in cargo:
            if isinstance(c, KVCargo) and c.lease.committed < self._tokens and c.was_cut():
                raise ValueError(
                    f"{c.lease!r} was truncated after the transfer of {quoted(self._owner.id)} "
                    "started, so it lacks what arrived: release it, then the transfer"
                )
        leases = [c.lease for c in cargo]
        self._ledger.commit(leases, [max(0, self._tokens - lease.committed) for lease in leases])
