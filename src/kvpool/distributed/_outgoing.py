"""The sender's side of a transfer."""

import torch

from kvpool.distributed._cargo import Cargo, KVCargo, mismatch
from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message


class Outgoing(Transfer):
    _sent: list[int] | None = None  # how far each lease has got, once the two sides match
    _all_sealed = False
    _said_all = False

    def _begin(self, cargo: list[Cargo]) -> None:
        self._cover(c for c in cargo if isinstance(c, KVCargo))
        self._cargo = cargo

    def _advance(self, cargo: list[Cargo]) -> None:
        """Hands what is newly committed to the wire.

        It reads only the books, never how far the wire has got, so that all ranks pin alike.
        """
        if self._all_sealed:
            return
        fresh = [c for c in cargo if self._has_more(c)]
        if fresh:
            self._cover(c for c in cargo if isinstance(c, KVCargo) or c.sealed or c in fresh)
        for c in fresh:
            if problem := self._problem(c):
                self.cancel(problem)
            c.seal(min(c.lease.committed, self._tokens))
        self._all_sealed = all(
            c.sealed == self._tokens if isinstance(c, KVCargo) else c.sealed for c in cargo
        )

    def _has_more(self, cargo: Cargo) -> bool:
        committed = cargo.lease.committed
        if isinstance(cargo, KVCargo):
            return min(committed, self._tokens) > cargo.sealed
        # A pinned state may be changing.
        return not cargo.sealed and committed >= self._tokens and not cargo.lease._pinned

    def _problem(self, cargo: Cargo) -> str | None:
        committed = cargo.lease.committed
        if not isinstance(cargo, KVCargo):
            ahead = committed > self._tokens
            return (
                f"the state has consumed {committed} tokens, not {self._tokens}" if ahead else None
            )
        if committed > self._tokens and 0 in cargo.lease.committed_pages(cargo.first, self._tokens):
            return f"the window has moved on from the pages that token {self._tokens} needs"
        return None

    def _next_piece(self) -> tuple[Message, torch.Tensor | None] | None:
        """On the writing thread."""
        with self._lock:
            cargo, offer = self._cargo, self._offer
            if self._status != "running" or cargo is None or offer is None or self._said_all:
                return None
            if self._sent is None and not self._match(cargo, offer):
                return None
            assert self._sent is not None
            all_sealed = self._all_sealed  # read first: the scheduler may seal more meanwhile
            for index, c in enumerate(cargo):
                if c.device.type == "meta" or not (piece := c.piece(self._sent[index])):
                    continue
                direct = self._has_nccl and offer["direct"][index] and c.device.type == "cuda"
                with c.on_own_stream():
                    data = c.read(piece).flatten().to(c.device if direct else "cpu")
                self._sent[index] = piece[1]
                message = {"lease": index, "piece": piece, "bytes": len(data), "direct": direct}
                return {"type": "piece", **message}, data
            self._said_all = all_sealed
            return ({"type": "all", "metadata": self._metadata}, None) if all_sealed else None

    def _match(self, cargo: list[Cargo], offer: Message) -> bool:
        problem = mismatch([c.describe() for c in cargo], offer["leases"])
        if offer["tokens"] != self._tokens:
            problem = f"the sender has {self._tokens} tokens, but the receiver {offer['tokens']}"
        if problem:
            self.cancel(f"refused: {problem}")
        else:
            self._sent = offer["starts"]
        return not problem
