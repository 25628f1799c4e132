"""One request's passage between two processes, as one side sees it."""

import json
import threading
from collections.abc import Iterable
from typing import Any, Literal, Self

import torch

from kvpool._errors import describe_reason
from kvpool._native import KVLease, Ledger, Owner, StateLease
from kvpool._records import quoted
from kvpool.distributed._cargo import Cargo, KVCargo, StateCargo
from kvpool.distributed._wire import Message, Wire

_LONGEST_REASON = 1000


class Transfer:
    """A token, like the pin that it holds: `release` it once, after `poll` has returned it.

    The wire's threads touch the pools only under this object's lock, and only while it is running.
    So the moment that it ends it is quiet, whatever the peer does.
    """

    def __init__(
        self, ledger: Ledger, owner: Owner, tokens: int, wire: Wire, has_nccl: bool
    ) -> None:
        self._ledger, self._owner, self._tokens = ledger, owner, tokens
        self._wire, self._has_nccl = wire, has_nccl
        self._label = f"transfer of {owner.id}"
        self._opened = ledger._site()
        self._pin = ledger.pin([owner], self._label, timeout=None)  # it may wait long in a queue
        self._lock = threading.RLock()
        self._status: Literal["running", "succeeded", "failed"] = "running"
        self._reason: Any = None
        self._metadata = "null"
        self._cargo: list[Cargo] | None = None
        self._offer: Message | None = None  # the receiver's word that it has allocated

    @property
    def owner(self) -> Owner:
        return self._owner

    @property
    def status(self) -> Literal["running", "succeeded", "failed"]:
        return self._status

    @property
    def reason(self) -> Any:
        """Why it failed: the first reason given on this side, or else the peer's, as text."""
        return self._reason

    @property
    def receiver_ready(self) -> bool:
        """Whether the receiver has allocated. No bytes move before it has."""
        return self._offer is not None

    @property
    def metadata(self) -> Any:
        """JSON values, such as the first sampled token. The sender sets them before the `poll` that
        follows its last commit, and the receiver has them on success."""
        return json.loads(self._metadata)

    @metadata.setter
    def metadata(self, value: Any) -> None:
        self._metadata = json.dumps(value)

    def start(self, leases: Iterable[KVLease | StateLease]) -> None:
        """Names the leases to send, or to receive into, in the same order on both sides."""
        cargo = list(map(self._load, leases))
        if len({id(c.lease) for c in cargo}) < len(cargo):
            raise ValueError(f"leases must all differ, got {[c.lease for c in cargo]}")
        if self._cargo is not None:
            raise ValueError(f"the transfer of {quoted(self._owner.id)} was already started")
        if not self._pin.released:
            self._begin(cargo)

    def cancel(self, reason: object = "cancelled") -> bool:
        """Fails it on both sides, at any stage. Returns False if it had already ended."""
        return self._end("failed", reason)

    def release(self) -> None:
        """Releases its pin. On the receiver's side, first commits what arrived if all of it did."""
        if self._status == "running":
            self._ledger._violate(
                "InFlightError",
                f"the transfer of {quoted(self._owner.id)} cannot be released while it is "
                "running: wait for poll() to return it, or cancel it",
                self._owner,
                [("opened", self._opened), ("released", self._ledger._site())],
            )
        if self._status == "succeeded" and not self._pin.released:
            self._accept()
        self._pin.release()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Transfer of {quoted(self._owner.id)}: {self._status}>"

    def _load(self, lease: KVLease | StateLease) -> Cargo:
        if not isinstance(lease, KVLease | StateLease):
            raise TypeError(f"leases must be KVLeases and StateLeases, got {type(lease).__name__}")
        if lease.owner is not self._owner:
            raise ValueError(f"leases must be held by {quoted(self._owner.id)}, got {lease!r}")
        lease.committed  # noqa: B018 (a spent token raises)
        return KVCargo(lease, self._tokens) if isinstance(lease, KVLease) else StateCargo(lease)

    def _cover(self, cargo: Iterable[Cargo]) -> None:
        """Pins these leases as they are now, in place of whatever was pinned."""
        before, self._pin = self._pin, self._ledger.pin([c.lease for c in cargo], self._label)
        before.release()

    def _end(self, status: Literal["succeeded", "failed"], reason: object = None) -> bool:
        text = None if status == "succeeded" else describe_reason(reason)[:_LONGEST_REASON]
        with self._lock:
            if self._status != "running":
                return False
            # In this order: whoever sees the end may use the id again, and must not overtake it.
            self._tell({"type": "end", "failure": text})
            self._reason, self._status = reason, status
            return True

    def _tell(self, message: Message, payload: torch.Tensor | None = None) -> None:
        """Under the lock, so that nothing follows the transfer's "end"."""
        self._wire.post({**message, "id": self._owner.id}, payload)

    def _hear(self, message: Message, peer: int) -> None:
        if message["type"] == "offer":
            self._offer = message
        elif message["type"] == "all":
            self._metadata = message["metadata"]
            self._end("succeeded")
        elif message["failure"] is None:
            self._end("succeeded")
        else:
            self._end("failed", f"rank {peer}: {message['failure']}")

    def _tend(self) -> None:
        """Once a round, on the scheduler's thread."""
        if self._owner.ended:
            reason = self._owner.reason
            self.cancel("its owner ended" if reason is None else reason)
        elif any(cargo.lease.released for cargo in self._cargo or ()):
            self.cancel("one of its leases was released")
        elif self._cargo is not None:
            self._advance(self._cargo)

    def _begin(self, cargo: list[Cargo]) -> None:
        raise NotImplementedError

    def _advance(self, cargo: list[Cargo]) -> None:
        """What a side does each round."""

    def _accept(self) -> None:
        """What a side does with a success."""
