"""Which of this side's transfers a message from the peer is about.

An id may be used again at once, and either side may be first to hear of a request. But each side
ends every transfer with exactly one "end", and messages keep their order. So under one id, the
peer's Nth transfer is the partner of this side's Nth.
"""

import threading
from collections import deque

from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message

# Ids whose requests reached only the peer are forgotten beyond this many, oldest first.
_MOST_UNCLAIMED = 1 << 16


class Pairs:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._ours: dict[str | int, deque[Transfer]] = {}  # that the peer has not ended
        self._early: dict[str | int, deque[Message]] = {}  # about transfers not yet opened here

    def open(self, transfer: Transfer) -> list[Message]:
        """Returns what the peer has already said of it."""
        id = transfer.owner.id
        heard: list[Message] = []
        with self._lock:
            early = self._early.get(id, deque())
            while early and not (heard and heard[-1]["type"] == "end"):
                heard.append(early.popleft())
            if not early:
                self._early.pop(id, None)
            if not (heard and heard[-1]["type"] == "end"):
                self._ours.setdefault(id, deque()).append(transfer)
        return heard

    def route(self, message: Message) -> Transfer | None:
        """The message's transfer, or None if it is kept for one that is not yet open."""
        id = message["id"]
        with self._lock:
            if id not in self._ours:
                self._early.setdefault(id, deque()).append(message)
                if len(self._early) > _MOST_UNCLAIMED:
                    del self._early[next(iter(self._early))]
                return None
            ours = self._ours[id]
            transfer = ours.popleft() if message["type"] == "end" else ours[0]
            if not ours:
                del self._ours[id]
            return transfer

    def running(self, id: str | int | None = None) -> list[Transfer]:
        """Oldest first."""
        with self._lock:
            queues = list(self._ours.values()) if id is None else [self._ours.get(id, deque())]
            return [t for queue in queues for t in queue if t.status == "running"]

    def abandon(self) -> list[Transfer]:
        """Forgets and returns all of this side's transfers: the peer will say no more of them."""
        with self._lock:
            ours, self._ours = self._ours, {}
        return [transfer for queue in ours.values() for transfer in queue]
