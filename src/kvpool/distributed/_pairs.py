"""Which of this side's transfers a message from the peer is about.

An id may be used again at once, and either side may be first to hear of a request. But each side
ends every transfer with exactly one "end", and messages keep their order. So under one id, the
peer's Nth transfer is the partner of this side's Nth.
"""

import threading
import weakref
from collections import deque

from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message

# Ids whose requests reached only one side are forgotten beyond this many, oldest first.
_MOST_UNCLAIMED = 1 << 16


class Pairs:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Those that the peer has not ended. Weakly, since it may never hear of one that ended here.
        self._ours: dict[str | int, deque[weakref.ref[Transfer]]] = {}
        self._latest: dict[str | int, Transfer] = {}  # oldest first; only the latest can be running
        self._abandoned = False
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
                self._ours.setdefault(id, deque()).append(weakref.ref(transfer))
            self._latest.pop(id, None)
            self._latest[id] = transfer
            if len(self._ours) > _MOST_UNCLAIMED + len(self._latest):
                del self._ours[next(old for old in self._ours if old not in self._latest)]
        return heard

    def route(self, message: Message) -> Transfer | None:
        """The message's transfer, or None if that is gone, or not yet open and will get it then."""
        id = message["id"]
        with self._lock:
            if id not in self._ours:
                # Pieces answer an offer, so they are never news for a transfer that is yet to open.
                if message["type"] in ("piece", "all") or self._abandoned:
                    return None
                self._early.setdefault(id, deque()).append(message)
                if len(self._early) > _MOST_UNCLAIMED:
                    del self._early[next(iter(self._early))]
                return None
            ours = self._ours[id]
            transfer = ours.popleft() if message["type"] == "end" else ours[0]
            if not ours:
                del self._ours[id]
            return transfer()

    def latest(self, id: str | int) -> Transfer | None:
        with self._lock:
            return self._latest.get(id)

    def running(self) -> list[Transfer]:
        """Oldest first. It lets go of those that have ended."""
        with self._lock:
            self._latest = {id: t for id, t in self._latest.items() if t.status == "running"}
            return list(self._latest.values())

    def abandon(self) -> list[Transfer]:
        """Returns the running transfers, and routes nothing from now on."""
        with self._lock:
            self._abandoned = True
            self._ours.clear()
            return self.running()
