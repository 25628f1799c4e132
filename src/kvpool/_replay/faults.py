"""Seeded faults: clients that go away at every stage, and forward passes that fail."""

import random
from collections.abc import Callable, Iterable

from kvpool._replay.batch import Batch
from kvpool._replay.request import FORWARD_FAILED, Ending, Request, Stage

CAUSES = ("queued", "middle_chunk", "last_chunk", "decoding", "retracted", FORWARD_FAILED.cause)


class Faults:
    """Strikes a share `rate` of the requests, and the same share of the retractions."""

    def __init__(self, rate: float, seed: int, chunk_size: int) -> None:
        self._rate = rate
        self._chunk_size = chunk_size
        # Two streams, so that which requests are doomed does not depend on the memory.
        self._plans = random.Random(f"plans {seed}")
        self._retractions = random.Random(f"retractions {seed}")
        # Each doomed request, with the number of launched tokens at which it is struck.
        self._aborts: dict[Request, tuple[int, str]] = {}
        self._failures: dict[Request, int] = {}
        self._spared: set[Request] = set()

    def plan(self, request: Request) -> None:
        """Decides the fate of a request that has just been submitted."""
        draw = self._plans
        if draw.random() >= self._rate:
            return
        moments = {"queued": 0, "last_chunk": request.prompt}
        if request.prompt > self._chunk_size:
            moments["middle_chunk"] = draw.randint(1, request.prompt - self._chunk_size)
        if request.length > request.prompt:
            moments["decoding"] = draw.randint(request.prompt + 1, request.length)
        cause = draw.choice([*moments, FORWARD_FAILED.cause])
        if cause in moments:
            self._aborts[request] = moments[cause], cause
        else:
            self._failures[request] = draw.randint(1, request.length)

    def strike(self, waiting: Iterable[Request], end: Callable[[Request, Ending], None]) -> None:
        """Between two steps, with a pass in flight, aborts the requests whose moment has come."""
        if not self._rate:
            return
        for request, (moment, cause) in list(self._aborts.items()):
            if request.launched >= moment or request.stage is Stage.ENDED:
                del self._aborts[request]
                end(request, Ending("aborted", cause))
        retracted = [request for request in waiting if request.stage is Stage.RETRACTED]
        for request in retracted:
            if request not in self._spared and self._retractions.random() < self._rate:
                end(request, Ending("aborted", "retracted"))
        self._spared = set(retracted)

    def find_culprit(self, batch: Batch) -> Request | None:
        """The request that makes this pass fail, if any."""
        for request, moment in list(self._failures.items()):
            if request.stage is Stage.ENDED:
                del self._failures[request]
            elif request.launched >= moment and request in batch.requests:
                return request
        return None
