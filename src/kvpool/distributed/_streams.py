"""The wire's threads keep off the scheduler's CUDA streams, so neither waits for the other."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_streams = threading.local()


@contextlib.contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """This thread's stream on a GPU, finished on leaving."""
    if device.type != "cuda":
        yield
        return
    streams = vars(_streams)
    if str(device) not in streams:
        streams[str(device)] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    stream = streams[str(device)]
    with torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()
