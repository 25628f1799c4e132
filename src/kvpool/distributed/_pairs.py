"""Which of this side's transfers a message from the peer is about.

An id may be used again at once, and either side may be first to hear of a request. But each side
ends every transfer with exactly one "end", and messages keep their order. So under one id, the
peer's Nth transfer is the partner of this side's Nth.
"""

import weakref
from collections import OrderedDict, deque

from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message

# Ids whose requests reached only one side are forgotten beyond this many, oldest first.
_MOST_UNCLAIMED = 1 << 16


class Pairs:
    """Until the link is down only the wire's threads use it, so no interrupt lands in it."""

    def __init__(self) -> None:
        # Those that the peer has not ended. Weakly, since it may never hear of one that ended here.
        self._ours: OrderedDict[str | int, deque[weakref.ref[Transfer]]] = OrderedDict()
        # About transfers not yet opened here.
        self._early: OrderedDict[str | int, deque[Message]] = OrderedDict()

    def open(self, id: str | int, transfer: weakref.ref[Transfer]) -> None:
        """Tells it what the peer has already said of it."""
        self._ours.setdefault(id, deque()).append(transfer)
        early = self._early.get(id)
        while early and id in self._ours:
            self.deliver(early.popleft())
        if not early:
            self._early.pop(id, None)

    def forget_unclaimed(self, running: int) -> None:
        while len(self._ours) > _MOST_UNCLAIMED + running:
            id, ours = self._ours.popitem(last=False)
            if (latest := ours[-1]()) and latest.status == "running":
                self._ours[id] = ours
                return

    def partner(self, id: str | int) -> Transfer | None:
        """Of the transfer that the peer now has under this id."""
        return self._ours[id][0]() if id in self._ours else None

    def deliver(self, message: Message) -> None:
        """Now, or when its transfer is opened."""
        id = message["id"]
        if id not in self._ours:
            # These answer an offer, so they are never news for a transfer that is yet to open.
            if message["type"] not in ("ids", "all"):
                self._early.setdefault(id, deque()).append(message)
            if len(self._early) > _MOST_UNCLAIMED:
                self._early.popitem(last=False)
            return
        if transfer := self.partner(id):
            transfer._hear(message)
        if message["type"] == "end":
            self._ours[id].popleft()
            if not self._ours[id]:
                del self._ours[id]
