"""What the scheduler asks of a model, and the model that runs on the books alone."""

import functools
from collections.abc import Callable

from kvpool._replay.batch import Batch
from kvpool._replay.request import Request


class ForwardError(Exception):
    """A forward pass failed because of one request. Nothing that it wrote is valid."""

    def __init__(self, culprit: Request) -> None:
        super().__init__(f"request {culprit.id} failed its forward pass")
        self.culprit = culprit


class Model:
    """Computes nothing. `find_culprit` says which request, if any, makes a pass fail."""

    def __init__(self, find_culprit: Callable[[Batch], Request | None]) -> None:
        self._find_culprit = find_culprit
        self.verified_bytes = 0
        self.wrong_bytes = 0
        self.mismatches: list[str] = []

    def launch(self, batch: Batch) -> Callable[[], None]:
        """Starts a pass. The function returned waits for it, and may raise `ForwardError`."""
        return functools.partial(self._conclude, self._find_culprit(batch))

    def verify(self, request: Request) -> None:
        """Compares a request's memory with what its committed tokens should have left there."""

    def _conclude(self, culprit: Request | None) -> None:
        if culprit is not None:
            raise ForwardError(culprit)
