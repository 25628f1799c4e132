"""The sender's side of a transfer."""

import weakref

from kvpool import OwnershipError, UseAfterReleaseError, _internal
from kvpool.distributed._cargo import Cargo, KVCargo, StateCargo, conflict, mismatch
from kvpool.distributed._ids import SentIds, known_ids
from kvpool.distributed._origin import Origin
from kvpool.distributed._staging import to_host
from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message, Parcel


class Outgoing(Transfer):
    _sent: list[int] | None = None  # how far each lease has got, once the two sides match
    _sealing = True  # until all is sealed, or a lease proves unfit
    _said_ids = _said_all = False

    def _begin(self, cargo: list[Cargo]) -> None:
        self._cover(c for c in cargo if isinstance(c, KVCargo))
        self._wake_writer()
        self._cargo = cargo

    def _wake_writer(self) -> None:
        """Before the change that it is to see, which an interrupt may prevent. It looks under the
        lock, so not too soon."""
        self._wire.post(weakref.ref(self))

    def _tend(self) -> None:
        if self._fail_if_abandoned() or self._cargo is None or not self._sealing:
            return
        try:
            self._advance(self._cargo)
        except OwnershipError as error:
            self._fail(error)
            self._sealing = False
            if not isinstance(error, UseAfterReleaseError):  # or a finalizer let go of a lease
                raise

    def _advance(self, cargo: list[Cargo]) -> None:
        """Hands what is newly committed to the wire.

        It reads only the books, never how far the wire has got, so that all ranks pin alike.
        """
        fresh = [c for c in cargo if c.falls_due()]
        if fresh:
            self._cover(c for c in cargo if isinstance(c, KVCargo) or c.due)
        for c in fresh:
            c.locate(c.due)
        # After the pin is renewed, which lets go of pages that were released or left behind.
        for c in cargo:
            if (fresh or isinstance(c, StateCargo)) and (problem := c.problem()):
                self._fail(problem)
        if fresh and self._fail_if_abandoned():
            return
        for c in fresh:
            if isinstance(c, StateCargo) and self._status == "running" and not c.lease.released:
                _internal.require_sendable(c.lease)
        whole = all(c.due == c.size for c in cargo)
        if fresh or whole:
            for c in cargo:
                c.origin = Origin.of(c.lease)
                if whole:  # not at every poll, since it costs the whole prompt
                    c.ids = known_ids(c.lease, self._tokens)
            self._wake_writer()
            for c in fresh:
                c.sealed = c.due
            self._sealing = not whole

    def _hear(self, message: Message) -> None:
        if message["type"] != "offer":
            return super()._hear(message)
        if message["identity"] != self._identity:
            ours, theirs = self._identity, message["identity"]
            self._refuse(f"the sender's identity is {ours}, but the receiver's {theirs}")
        self._offer = message
        self._wake_writer()

    def _next_parcel(self) -> Parcel | None:
        try:
            with self._lock:
                cargo, sent = self._cargo, self._sent or self._match()
                if self._status != "running" or cargo is None or sent is None or self._said_all:
                    return None
                if not self._said_ids:
                    self._said_ids = True
                    if any(self._asked()):
                        return {"type": "ids", "id": self._id, "ids": self._ids(cargo, False)}, None
                pieces = ((index, c.piece(sent[index])) for index, c in enumerate(cargo))
                index, piece = next((pair for pair in pieces if pair[1]), (0, None))
                if piece is None:
                    if self._sealing:
                        return None
                    self._said_all = True
                    message: Message = {"type": "all", "id": self._id, "metadata": self._metadata}
                    message["origins"] = [c.origin for c in cargo]
                    message["ids"] = self._ids(cargo, True)
                    return message, None
            sent[index] = piece[1]
            return self._read(cargo[index], index, piece)
        except Exception as error:
            self._fail(error)
            return None

    def _asked(self) -> list[int]:
        """For each of the receiver's leases, how many ids it knows."""
        assert self._offer is not None
        asked: list[int] = self._offer["known"]
        return asked

    def _ids(self, cargo: list[Cargo], whole: bool) -> list[SentIds]:
        pairs = zip(cargo, self._asked(), strict=True)
        return [SentIds.of(c.ids if whole else c.ids[:known], known) for c, known in pairs]

    def _read(self, cargo: Cargo, index: int, piece: list[int]) -> Parcel | None:
        data, copy = cargo.reader(piece)
        with self._lock:
            if self._status != "running":
                return None
            copy()
        data = to_host(data)
        # A state is extended before a pass changes it, so one that still is not was read whole.
        if isinstance(cargo, StateCargo) and (problem := cargo.overshoot()):
            self._fail(problem)
        if self._fail_if_abandoned() or self._status != "running":
            return None
        place = {"id": self._id, "lease": index, "piece": piece}
        return {"type": "piece", **place, "bytes": len(data)}, data

    def _match(self) -> list[int] | None:
        if self._cargo is None or (offer := self._offer) is None:
            return None
        if offer["tokens"] != self._tokens:
            self._refuse(
                f"the sender has {self._tokens} tokens, but the receiver {offer['tokens']}"
            )
        elif problem := mismatch(
            [c.describe() for c in self._cargo], offer["leases"], (self._pools, offer["pools"])
        ) or conflict([c.origin for c in self._cargo], offer["origins"]):
            self._refuse(problem)
        else:
            self._sent = offer["starts"]
        return self._sent
