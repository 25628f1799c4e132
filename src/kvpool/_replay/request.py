"""A request, as the scheduler tracks it. What it holds is the ledger's business."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from kvpool import Backup, KVLease, Owner, StateLease
from kvpool._replay.traces import Arrival


class Stage(Enum):
    QUEUED = auto()
    RUNNING = auto()
    TRANSFERRING = auto()  # Prefilled and not yet delivered, or allocated and not yet arrived.
    RETRACTED = auto()
    RESTARTED = auto()  # It shared a forward pass that failed.
    ENDED = auto()


class Ending(NamedTuple):
    """The reason given to `Owner.retire`."""

    outcome: str
    cause: str = ""


FINISHED = Ending("finished")
REJECTED = Ending("rejected", "can never fit")
FORWARD_FAILED = Ending("aborted", "failed_forward")
PEER_LOST = Ending("aborted", "peer_lost")
OUTVOTED = Ending("aborted", "on another rank")  # A vote carries ids, not reasons.


@dataclass(eq=False, slots=True)
class Request:
    id: int
    arrival: Arrival
    owner: Owner
    prompt: int  # Tokens to prefill; after a recompute, the output so far is among them.
    length: int  # Tokens through the model when it finishes.
    stage: Stage = Stage.QUEUED
    launched: int = 0  # Tokens given to forward passes, which may still be in flight.
    seqs: list[KVLease] = field(default_factory=list)  # One for each KV pool.
    states: list[StateLease] = field(default_factory=list)  # One, if the model is a hybrid.
    backup: Backup | None = None

    @property
    def committed(self) -> int:
        """Tokens whose results have come back."""
        return (self.seqs[0] if self.seqs else self.states[0]).committed

    def hold(self, leases: Iterable[object]) -> None:
        held = list(leases)
        self.seqs = [lease for lease in held if isinstance(lease, KVLease)]
        self.states = [lease for lease in held if isinstance(lease, StateLease)]
        self.backup = None

    def start_over(self) -> None:
        """Gives up KV and state. The owner lives on, and prefills again all that it had."""
        self.prompt = max(self.prompt, self.committed)
        self.launched = 0
        for lease in self.owner.leases:
            lease.release()
