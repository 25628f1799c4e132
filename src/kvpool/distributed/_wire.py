"""Messages to and from one peer, on two threads, so that the scheduler's never waits."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from kvpool.distributed import _frames

Message = dict[str, Any]

_HEARTBEAT_SECONDS = 0.2
# When a Gloo wait times out it closes the group's connections to every peer, so never let it.
_FOREVER = timedelta(days=3650)


class Endpoint(Protocol):
    def _arrived(self, message: Message, receive: Callable[[torch.Tensor], None]) -> None:
        """On the reading thread. If a payload follows the message, it must be received."""

    def _next_piece(self) -> tuple[Message, torch.Tensor | None] | None:
        """On the writing thread, whenever no message is waiting."""

    def _broken(self, reason: str) -> None:
        """On any thread, perhaps more than once. It must `shut` the wire."""


class Wire:
    def __init__(
        self, endpoint: Endpoint, peer: int, group: dist.ProcessGroup | None, tags: tuple[int, int]
    ) -> None:
        self._endpoint, self._peer, self._group = endpoint, peer, group
        self._out_tag, self._in_tag = tags
        self._outbox: deque[Message] = deque()
        self._shut = False
        self._wake = threading.Event()
        self._heard_at = time.monotonic()
        self._threads = [
            threading.Thread(target=self._guard, args=[loop], name=f"kvpool-{name}", daemon=True)
            for name, loop in (("read", self._read), ("write", self._write))
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def post(self, message: Message) -> None:
        """Messages keep their order, and overtake any pieces that are waiting."""
        if not self._shut:
            self._outbox.append(message)
            self.wake()

    def shut(self) -> None:
        """Tells the peer that nothing more will come. Both threads end once it says the same."""
        self.post({"type": "close"})
        self._shut = True

    def wake(self) -> None:
        self._wake.set()

    def silence(self) -> float:
        return time.monotonic() - self._heard_at

    def join(self, wait_seconds: float) -> None:
        deadline = time.monotonic() + wait_seconds
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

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
        while True:
            self._wake.clear()
            outgoing = (
                (self._outbox.popleft(), None) if self._outbox else self._endpoint._next_piece()
            )
            if outgoing is None:
                if self._wake.wait(_HEARTBEAT_SECONDS):
                    continue
                # Besides showing life, this finds a dead peer that Gloo did not tell the reader of.
                outgoing = {"type": "heartbeat"}, None
            message, payload = outgoing
            data = _frames.encode(message)
            for part in filter(None, (data[: _frames.FRAME_BYTES], data[_frames.FRAME_BYTES :])):
                self._send(_frames.to_tensor(part))
            if payload is not None:
                self._send(payload)
            if message["type"] == "close":
                return

    def _receive_bytes(self, count: int) -> bytes:
        tensor = torch.empty(count, dtype=torch.uint8, device="cpu")
        self._receive(tensor)
        return _frames.to_bytes(tensor)

    def _send(self, tensor: torch.Tensor) -> None:
        _finish(
            dist.isend(tensor, group=self._group, tag=self._out_tag, group_dst=self._peer), tensor
        )

    def _receive(self, tensor: torch.Tensor) -> None:
        _finish(
            dist.irecv(tensor, group=self._group, tag=self._in_tag, group_src=self._peer), tensor
        )


def _finish(work: dist.Work | None, tensor: torch.Tensor) -> None:
    assert work is not None
    if tensor.is_cuda:
        work.wait()  # NCCL's only orders the current stream
        torch.cuda.current_stream(tensor.device).synchronize()
    else:
        work.wait(_FOREVER)
