"""The two ends of a link, and the pairing of their transfers."""

import atexit
import weakref
from collections.abc import Callable
from typing import Self

import torch
import torch.distributed as dist

from kvpool._arguments import instance, whole_number
from kvpool._native import Ledger, Owner
from kvpool._records import quoted
from kvpool.distributed import _frames
from kvpool.distributed._incoming import Incoming
from kvpool.distributed._outgoing import Outgoing
from kvpool.distributed._pairs import Pairs
from kvpool.distributed._streams import own_stream
from kvpool.distributed._transfer import Transfer
from kvpool.distributed._wire import Message, Wire

_TOWARDS_RECEIVER, _TOWARDS_SENDER = 0x6B760001, 0x6B760002  # tags, apart from the user's own


class _Link:
    _kind: type[Transfer]
    _tags: tuple[int, int]

    def __init__(
        self,
        ledger: Ledger,
        peer: int,
        *,
        group: dist.ProcessGroup | None = None,
        timeout: float = 60.0,
    ) -> None:
        """`peer` is a rank in `group`. One that is silent for `timeout` seconds counts as dead."""
        self._ledger = instance("ledger", ledger, Ledger)
        self._peer = whole_number("peer", peer, least=0, most=dist.get_world_size(group) - 1)
        if peer == dist.get_rank(group):
            raise ValueError(f"peer must be another rank, got this one, {peer}")
        if not timeout >= 1:
            raise ValueError(f"timeout must be at least 1 second, got {timeout}")
        backends = _frames.backends(group)
        if backends.get("cpu") != "gloo":
            raise ValueError(
                f'the group needs Gloo for its messages, got {backends}: use "cpu:gloo,cuda:nccl"'
            )
        self._has_nccl = backends.get("cuda") == "nccl"
        self._timeout = timeout
        self._pairs = Pairs()
        # In the order of opening, which is the same on all ranks. Weakly once `poll` has returned
        # them, so that one which is dropped unreleased shows as an orphan.
        self._unreleased: list[weakref.ref[Transfer]] = []
        self._unreported: set[Transfer] = set()
        self._error: str | None = None
        self._wire = Wire(self, self._peer, group, self._tags)
        self._wire.start()
        atexit.register(self.close)  # a thread that wakes in Gloo during exit aborts the process

    @property
    def error(self) -> str | None:
        """Why the link is down, or None. All transfers on a link that is down fail."""
        return self._error

    def open(self, owner: Owner, tokens: int) -> Transfer:
        """This side's half of the transfer of an owner's first `tokens`. It allocates nothing.

        Both sides open it, under the same owner id, as soon as they know of the request: from then
        on either can cancel. To reject a request at the door, open and cancel.
        """
        instance("owner", owner, Owner)
        tokens = whole_number("tokens", tokens, least=0)
        earlier = self._pairs.latest(owner.id)
        if earlier and earlier.owner is owner and earlier.status == "running":
            raise ValueError(f"a transfer of {quoted(owner.id)} is already running on this link")
        transfer = self._kind(self._ledger, owner, tokens, self._wire, self._has_nccl)
        if earlier and earlier.owner.ended:
            earlier._tend()  # the peer must hear of its end first
        self._unreported.add(transfer)
        self._unreleased.append(weakref.ref(transfer))
        for message in self._pairs.open(transfer):
            transfer._hear(message, self._peer)
        if self._error:
            self._broken(self._error)
        return transfer

    def poll(self) -> list[Transfer]:
        """Call it once a round. It never waits.

        Sends what is newly committed, cancels the transfers of ended owners, and returns, once
        each, those that have ended and are not yet released.
        """
        if self._error is None and self._wire.silence() > self._timeout:
            self._broken(f"rank {self._peer} was silent for {self._timeout:g} s")
        # Ranks learn of an end in different rounds, so until its release a transfer pins as if
        # it were running.
        unreleased = [t for ref in self._unreleased if (t := ref()) and not t._pin.released]
        for transfer in unreleased:
            transfer._tend()
        ended = [t for t in unreleased if t in self._unreported and t.status != "running"]
        self._unreported = self._unreported.intersection(unreleased).difference(ended)
        self._unreleased = list(map(weakref.ref, unreleased))
        self._pairs.running()  # so that it holds none of those returned
        self._wire.wake()
        return ended

    def close(self) -> None:
        """Fails what is still running, on both sides. `poll` goes on returning those transfers."""
        atexit.unregister(self.close)
        self._broken("the link was closed")
        self._wire.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _arrived(self, message: Message, receive: Callable[[torch.Tensor], None]) -> None:
        if message["type"] == "piece":
            # The payload lands beside the pool, so a late one does no harm.
            device = torch.device(message["device"])
            with own_stream(device):
                data = torch.empty(message["bytes"], dtype=torch.uint8, device=device)
            receive(data)
            if isinstance(transfer := self._pairs.route(message), Incoming):
                transfer._take_piece(message, data)
        elif transfer := self._pairs.route(message):
            transfer._hear(message, self._peer)
            self._wire.wake()

    def _post_piece(self) -> None:
        for transfer in self._pairs.running():
            if isinstance(transfer, Outgoing) and transfer._post_piece():
                return

    def _broken(self, reason: str) -> None:
        self._error = self._error or reason
        for transfer in self._pairs.abandon():
            transfer.cancel(self._error)
        self._wire.shut()


class Sender(_Link):
    """The prefill side of a link to one `Receiver`. Only committed tokens ever leave it."""

    _kind, _tags = Outgoing, (_TOWARDS_RECEIVER, _TOWARDS_SENDER)


class Receiver(_Link):
    """The decode side of a link to one `Sender`."""

    _kind, _tags = Incoming, (_TOWARDS_SENDER, _TOWARDS_RECEIVER)
