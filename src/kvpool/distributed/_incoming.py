"""The receiver's side of a transfer."""

from itertools import starmap

import torch

from kvpool import KVPoolError, _internal
from kvpool._internal import describe_reason
from kvpool._util.text import quoted
from kvpool.distributed._cargo import Cargo, KVCargo, StateCargo, conflict
from kvpool.distributed._ids import SentIds, known_ids
from kvpool.distributed._origin import Origin
from kvpool.distributed._staging import finish
from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message


class Incoming(Transfer):
    # Those whose leases only a success makes whole again. Each is listed before it is changed.
    _altered: tuple[Cargo, ...] = ()
    _origins: tuple[Origin, ...] = ()  # of the sender's leases, once all has arrived
    _ids: tuple[SentIds, ...] = ()  # likewise
    _committing = False  # from then on, a commit may be that of an interrupted `release`

    def _begin(self, cargo: list[Cargo]) -> None:
        for c in cargo:
            c.require_room()
        self._skip_to_windows([c for c in cargo if isinstance(c, KVCargo) and c.windowed])
        self._cover(cargo, _internal.pin_to_fill)
        for c in cargo:
            c.locate(c.size)
        offer = {
            "type": "offer",
            "id": self._id,
            "identity": self._identity,
            "tokens": self._tokens,
            "leases": [c.describe() for c in cargo],
            "pools": self._pools,
            "origins": [c.origin for c in cargo],
            "known": [len(c.ids) for c in cargo],
            # What is committed here already, by a prefix hit, need not come again.
            "starts": [c.present() for c in cargo],
        }
        pinned = not any(c.lease.released for c in cargo)
        self._cargo = cargo  # one step
        if pinned and self._status == "running":
            self._offer = offer
            self._wire.post(offer)

    def _skip_to_windows(self, windowed: list[KVCargo]) -> None:
        """Only the last window will come."""
        if not windowed:
            return
        before = self._altered
        self._altered += tuple(c for c in windowed if c.first or c.lease.tokens < self._tokens)
        try:
            _internal.skip_to_window(self._ledger, [c.lease for c in windowed], self._tokens)
        except (KVPoolError, ValueError):
            self._altered = before
            raise

    def _tend(self) -> None:
        self._fail_if_abandoned()
        self._spoil_if_failed()

    def _hear(self, message: Message) -> None:
        if message["type"] == "all" and self._cargo is not None:
            # The sender's leases may have been inserted or outdated since the two sides matched.
            self._origins = tuple(starmap(Origin, message["origins"]))
            if problem := conflict(self._origins, [c.origin for c in self._cargo]):
                self._refuse(problem)
        if message["type"] in ("ids", "all") and self._cargo is not None:
            self._ids = tuple(starmap(SentIds, message["ids"]))
            for sent, cargo in zip(self._ids, self._cargo, strict=True):
                if problem := sent.conflict(cargo.ids):
                    self._refuse(problem)
        if message["type"] != "ids":
            super()._hear(message)

    def _cargo_of(self, piece: Message) -> Cargo:
        assert self._cargo is not None
        cargo: Cargo = self._cargo[piece["lease"]]
        return cargo

    def _take_piece(self, message: Message, data: torch.Tensor) -> None:
        """On the reading thread."""
        cargo = self._cargo_of(message)
        try:
            copy = cargo.writer(message["piece"], data)
            with self._lock:
                if isinstance(cargo, KVCargo) and cargo.committed() > message["piece"][0]:
                    self._fail("the receiver committed tokens that were still to arrive")
                if self._fail_if_abandoned() or self._status != "running":
                    return
                if isinstance(cargo, StateCargo) and cargo not in self._altered:
                    self._altered += (cargo,)
                copy()
            finish(cargo.device)
        except Exception as error:
            self._fail(error)

    def _spoil_if_failed(self) -> None:
        if self._status == "failed":
            for cargo in self._altered:
                _internal.spoil(
                    cargo.lease,
                    f"a transfer had begun to fill it, and failed: {describe_reason(self._reason)}",
                )

    def _conclude(self) -> None:
        self._spoil_if_failed()
        if self._status != "succeeded":
            return
        heard = zip(self._cargo or (), self._origins, self._ids, strict=True)
        sent = {c: (origin, ids) for c, origin, ids in heard if not c.lease.released}
        for c, (origin, ids) in sent.items():
            if problem := self._unfit(c, origin, ids):
                raise ValueError(
                    f"{c.lease!r} {problem} after the transfer of {quoted(self._id)} started, so "
                    "what it holds is wrong: release it, then the transfer"
                )
        for c, (origin, ids) in sent.items():
            origin.pass_to(c.lease)
            ids.pass_to(c.lease)
            if isinstance(c, StateCargo):
                c.make_room()
        self._committing = True
        counts = [max(0, self._tokens - c.committed()) for c in sent]
        self._ledger.commit([c.lease for c in sent], counts)

    def _unfit(self, cargo: Cargo, sent: Origin, ids: SentIds) -> str | None:
        """What was done to a lease meanwhile, so that it cannot take what arrived."""
        if sent.conflict(own := Origin.of(cargo.lease)):
            return f"was inserted under the salt {own.salt!r}, not the sender's {sent.salt!r},"
        if ids.conflict(known_ids(cargo.lease, self._tokens)):
            return "was inserted under other token ids than the sender's"
        if isinstance(cargo, StateCargo):
            return "was run" if cargo.was_run() and not self._committing else None
        return "was truncated" if cargo.committed() < self._tokens and cargo.was_cut() else None
