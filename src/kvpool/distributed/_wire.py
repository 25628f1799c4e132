"""Messages to and from one peer, on two threads, so that the scheduler's never waits."""

import atexit
import contextlib
import os
import queue
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from kvpool.distributed import _frames

Message = dict[str, Any]
Parcel = tuple[Message, torch.Tensor | None]  # with the payload that follows it, in host memory

_HEARTBEAT_SECONDS = 0.2
_CLOSING_SECONDS = 2.0
# When a Gloo wait times out it closes the group's connections to every peer, so never let it.
_FOREVER = timedelta(days=3650)
_UNANSWERED_TAG = 0x6B760000

_wires: "weakref.WeakValueDictionary[object, Wire]" = weakref.WeakValueDictionary()


class Endpoint(Protocol):
    def _arrived(self, message: Message, receive: Callable[[torch.Tensor], None]) -> None:
        """On the reading thread. If a payload follows the message, it must be received."""

    def _catch_up(self) -> None:
        """On the writing thread, each time that it wakes."""

    def _broken(self, reason: str) -> None:
        """On any thread, perhaps more than once. It must `shut` the wire."""


class Producer(Protocol):
    def _next_parcel(self) -> Parcel | None:
        """On the writing thread, whenever no message is waiting, until it returns None."""


class Wire:
    """`post` takes a message, a weak reference to a source of parcels, or None just to wake the
    writer. Nothing overtakes a message posted before it. It is one call of C, so it is safe in a
    signal handler and cannot be half done."""

    def __init__(
        self, endpoint: Endpoint, peer: int, group: dist.ProcessGroup | None, tags: tuple[int, int]
    ) -> None:
        self._endpoint, self.peer = endpoint, peer
        self._group: Any = group or dist.group.WORLD
        self._out_tag, self._in_tag = tags
        self._outbox = queue.SimpleQueue[Message | weakref.ref[Producer] | None]()
        self.post: Callable[[Message | weakref.ref[Producer] | None], None] = self._outbox.put
        self._sources: deque[weakref.ref[Producer]] = deque()
        self._shut = self._done = False
        self._heard_at = time.monotonic()
        self._writer = threading.Thread(target=self._run, name="kvpool-write", daemon=True)

    def start(self) -> None:
        key = self._group, self.peer, self._out_tag
        # Two wires with the same tags would read each other's messages.
        while (other := _wires.setdefault(key, self)) is not self:
            if not (other._shut and other.join()):
                raise ValueError(
                    f"this group already has such a link to rank {self.peer}, open or not yet "
                    "closed by its peer: close it, or use another group"
                )
            _wires[key] = self
        self._writer.start()

    def shut(self) -> None:
        """Tells the peer that nothing more will come. Both threads end once it says the same."""
        discard = deque[Any](maxlen=0).append
        post, self.post, self._shut = self.post, discard, True
        post({"type": "close"})

    def silence(self) -> float:
        return time.monotonic() - self._heard_at

    def join(self) -> bool:
        """Gives the threads a moment to end, and says whether they did."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        # An interrupt in Thread.join marks a running thread as ended, before Python 3.13.
        while self._busy() and time.monotonic() < deadline:
            time.sleep(0.001)
        return not self._busy()

    def _busy(self) -> bool:
        return self._writer.ident is not None and not self._done

    def _sever(self) -> None:
        """Closes the group's connections, which is the only way to end a wait in Gloo."""
        with contextlib.suppress(RuntimeError):
            work = self._group.recv([torch.empty(1, device="cpu")], self.peer, _UNANSWERED_TAG)
            work.wait(timedelta(milliseconds=1))

    def _run(self) -> None:
        # Started from here, where no interrupt can leave one thread without the other.
        reader = threading.Thread(target=self._guard, args=[self._read], name="kvpool-read")
        reader.start()
        self._guard(self._write)
        reader.join()
        self._done = True

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            # Gloo wraps the cause in a source line and a paragraph of advice.
            cause = re.sub(r"^\[.*?\] |(\. |\n).*", "", str(error), flags=re.DOTALL) or repr(error)
            self._endpoint._broken(f"the link to rank {self.peer} broke: {cause}")

    def _read(self) -> None:
        while True:
            data = self._receive_bytes(_frames.FRAME_BYTES)
            if more := _frames.overflow(data):
                data += self._receive_bytes(more)
            self._heard_at = time.monotonic()
            message = _frames.decode(data)
            if message["type"] == "close":
                return self._endpoint._broken(f"rank {self.peer} closed the link")
            if message["type"] != "heartbeat":
                self._endpoint._arrived(message, self._receive)

    def _write(self) -> None:
        while True:
            message, payload = self._await_parcel()
            data = _frames.encode(message)
            for part in filter(None, (data[: _frames.FRAME_BYTES], data[_frames.FRAME_BYTES :])):
                self._send(_frames.to_tensor(part))
            if payload is not None:
                self._send(payload)
            if message["type"] == "close":
                return

    def _await_parcel(self) -> Parcel:
        """Parcels are made one at a time, so no message waits behind many."""
        deadline = time.monotonic() + _HEARTBEAT_SECONDS
        while (rest := deadline - time.monotonic()) > 0:
            self._endpoint._catch_up()
            try:
                posted = self._outbox.get(block=not self._sources, timeout=rest)
            except queue.Empty:
                if self._sources and (parcel := self._draw()):
                    return parcel
                continue
            if isinstance(posted, dict):
                return posted, None
            if posted is not None:
                self._sources.append(posted)
        # Besides showing life, this finds a dead peer that Gloo did not tell the reader of.
        return {"type": "heartbeat"}, None

    def _draw(self) -> Parcel | None:
        source = self._sources[0]()
        if source is not None and (parcel := source._next_parcel()):
            return parcel
        self._sources.popleft()
        return None

    def _receive_bytes(self, count: int) -> bytes:
        tensor = torch.empty(count, dtype=torch.uint8, device="cpu")
        self._receive(tensor)
        return _frames.to_bytes(tensor)

    def _send(self, tensor: torch.Tensor) -> None:
        self._group.send([tensor], self.peer, self._out_tag).wait(_FOREVER)

    def _receive(self, tensor: torch.Tensor) -> None:
        self._group.recv([tensor], self.peer, self._in_tag).wait(_FOREVER)


@atexit.register  # before any link's own `close`, so it runs after them all
def _leave_gloo() -> None:
    """A thread that wakes in Gloo while the interpreter shuts down aborts the process. One that
    waits for a frozen peer would, if that peer died or woke just then."""
    stuck = [wire for wire in _wires.values() if wire._busy()]
    for wire in stuck:
        wire._sever()
    for wire in stuck:
        wire.join()


os.register_at_fork(after_in_child=_wires.clear)  # the connections are still the parent's
