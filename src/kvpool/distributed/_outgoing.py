"""The sender's side of a transfer."""

from kvpool.distributed._cargo import Cargo, KVCargo, mismatch
from kvpool.distributed._streams import own_stream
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
        fresh = [] if self._all_sealed else [c for c in cargo if self._has_more(c)]
        # Before the pin is renewed, which lets go of any page that a window has left behind.
        for c in cargo:
            if (fresh or not isinstance(c, KVCargo)) and (problem := self._problem(c)):
                self.cancel(problem)
        if fresh:
            self._cover(c for c in cargo if isinstance(c, KVCargo) or c.sealed or c in fresh)
        for c in fresh:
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

    def _post_piece(self) -> bool:
        """On the writing thread. Returns whether it had anything to say."""
        cargo, offer = self._cargo, self._offer
        if cargo is None or offer is None or self._said_all:
            return False
        try:
            if self._sent is None and not self._match(cargo, offer):
                return True
            all_sealed = self._all_sealed  # read first: the scheduler may seal more meanwhile
            if any(self._post_from(c, index, offer) for index, c in enumerate(cargo)):
                return True
        except Exception as error:
            return self.cancel(error)
        with self._lock:
            if all_sealed and self._status == "running":
                self._tell({"type": "all", "metadata": self._metadata})
        self._said_all = all_sealed
        return all_sealed

    def _post_from(self, cargo: Cargo, index: int, offer: Message) -> bool:
        assert self._sent is not None
        if cargo.device.type == "meta" or not (piece := cargo.piece(self._sent[index])):
            return False
        target = offer["devices"][index]
        direct = self._has_nccl and cargo.device.type == "cuda" and target != "cpu"
        cargo.wait_for_seal()  # outside the lock, or a cancel would wait for a forward pass
        with self._lock:
            if self._status == "running":
                with own_stream(cargo.device):
                    data = cargo.read(piece).flatten().to(cargo.device if direct else "cpu")
                self._sent[index] = piece[1]
                message = {"type": "piece", "lease": index, "piece": piece, "bytes": len(data)}
                self._tell({**message, "device": target if direct else "cpu"}, data)
        return True

    def _match(self, cargo: list[Cargo], offer: Message) -> bool:
        problem = mismatch([c.describe() for c in cargo], offer["leases"])
        if offer["tokens"] != self._tokens:
            problem = f"the sender has {self._tokens} tokens, but the receiver {offer['tokens']}"
        if problem:
            self.cancel(f"refused: {problem}")
        else:
            self._sent = offer["starts"]
        return not problem
