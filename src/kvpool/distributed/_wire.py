"""Messages to and from one peer, on two threads, so that the scheduler's never waits."""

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
from kvpool.distributed._streams import own_stream

Message = dict[str, Any]

_HEARTBEAT_SECONDS = 0.2
_CLOSING_SECONDS = 2.0
# When a Gloo wait times out it closes the group's connections to every peer, so never let it.
_FOREVER = timedelta(days=3650)

_wires: "weakref.WeakValueDictionary[object, Wire]" = weakref.WeakValueDictionary()


class Endpoint(Protocol):
    def _arrived(self, message: Message, receive: Callable[[torch.Tensor], None]) -> None:
        """On the reading thread. If a payload follows the message, it must be received."""

    def _post_piece(self) -> None:
        """On the writing thread, whenever nothing is waiting. It may `post` one."""

    def _broken(self, reason: str) -> None:
        """On any thread, perhaps more than once. It must `shut` the wire."""


class Wire:
    def __init__(
        self, endpoint: Endpoint, peer: int, group: dist.ProcessGroup | None, tags: tuple[int, int]
    ) -> None:
        self._endpoint, self._peer, self._group = endpoint, peer, group or dist.group.WORLD
        self._out_tag, self._in_tag = tags
        self._outbox: deque[tuple[Message, torch.Tensor | None]] = deque()
        self._shut = False
        self._wake = threading.Event()
        self._heard_at = time.monotonic()
        self._threads = [
            threading.Thread(target=self._guard, args=[loop], name=f"kvpool-{name}", daemon=True)
            for name, loop in (("read", self._read), ("write", self._write))
        ]

    def start(self) -> None:
        key = self._group, self._peer, self._out_tag
        # Two wires with the same tags would read each other's messages.
        if (other := _wires.get(key)) and not (other._shut and other.join()):
            raise ValueError(
                f"this group already has such a link to rank {self._peer}, open or not yet closed "
                "by its peer: close it, or use another group"
            )
        _wires[key] = self
        for thread in self._threads:
            thread.start()

    def post(self, message: Message, payload: torch.Tensor | None = None) -> None:
        """Messages keep their order. Pieces are made one at a time, so none waits behind many."""
        if not self._shut:
            self._outbox.append((message, payload))
            self.wake()

    def shut(self) -> None:
        """Tells the peer that nothing more will come. Both threads end once it says the same."""
        self.post({"type": "close"})
        self._shut = True

    def wake(self) -> None:
        self._wake.set()

    def silence(self) -> float:
        return time.monotonic() - self._heard_at

    def join(self) -> bool:
        """Gives the threads a moment to end, and says whether they did."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            # Gloo wraps the cause in a source line and a paragraph of advice.
            cause = re.sub(r"^\[.*?\] |(\. |\n).*", "", str(error), flags=re.DOTALL) or repr(error)
            self._endpoint._broken(f"the link to rank {self._peer} broke: {cause}")

    def _read(self) -> None:
        while True:
            data = self._receive_bytes(_frames.FRAME_BYTES)
            if more := _frames.overflow(data):
                data += self._receive_bytes(more)
            self._heard_at = time.monotonic()
            message = _frames.decode(data)
            if message["type"] == "close":
                return self._endpoint._broken(f"rank {self._peer} closed the link")
            if message["type"] != "heartbeat":
                self._endpoint._arrived(message, self._receive)

    def _write(self) -> None:
        sent_at = time.monotonic()
        while True:
            self._wake.clear()
            if not self._outbox:
                self._endpoint._post_piece()
            if self._outbox:
                kind = self._send_message(*self._outbox.popleft())
            elif (rest := sent_at + _HEARTBEAT_SECONDS - time.monotonic()) > 0:
                self._wake.wait(rest)
                continue
            else:
                # Besides showing life, this finds a dead peer that Gloo did not tell the reader of.
                kind = self._send_message({"type": "heartbeat"}, None)
            if kind == "close":
                return
            sent_at = time.monotonic()

    def _send_message(self, message: Message, payload: torch.Tensor | None) -> object:
        data = _frames.encode(message)
        for part in filter(None, (data[: _frames.FRAME_BYTES], data[_frames.FRAME_BYTES :])):
            self._send(_frames.to_tensor(part))
        if payload is not None:
            self._send(payload)
        return message["type"]

    def _receive_bytes(self, count: int) -> bytes:
        tensor = torch.empty(count, dtype=torch.uint8, device="cpu")
        self._receive(tensor)
        return _frames.to_bytes(tensor)

    def _send(self, tensor: torch.Tensor) -> None:
        with own_stream(tensor.device):
            work = dist.isend(tensor, group=self._group, tag=self._out_tag, group_dst=self._peer)
            _finish(work, tensor)

    def _receive(self, tensor: torch.Tensor) -> None:
        with own_stream(tensor.device):
            work = dist.irecv(tensor, group=self._group, tag=self._in_tag, group_src=self._peer)
            _finish(work, tensor)


def _finish(work: dist.Work | None, tensor: torch.Tensor) -> None:
    assert work is not None
    if tensor.is_cuda:
        work.wait()  # NCCL's only orders the current stream
    else:
        work.wait(_FOREVER)
