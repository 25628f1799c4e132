"""Blocks that wait for work outside the order of the workers' stream: a connector's."""

from collections.abc import Iterable, Sequence

from kvpool import Lease, Pin
from kvpool.integrations._engine.books import Books
from kvpool.integrations.vllm._serve.allocation import Allocation


class Pins:
    def __init__(self, books: Books) -> None:
        self._books = books
        self.transfers: dict[str, Pin] = {}  # by request id, until the connector reports their end
        self.covers_steps = False  # whether a load could overtake a step in flight
        self.slid: list[Pin] = []  # on windows that have moved on during this step
        self.doubtful: list[Pin] = []  # in log mode, on what was freed of a running request

    def begin_transfer(self, allocation: Allocation, what: str) -> None:
        id = allocation.request.request_id
        if id not in self.transfers:
            self.transfers[id] = self._books.hold([allocation.owner], f"{what} of {id}")

    def end_transfers(self, request_ids: Iterable[str]) -> None:
        self.release(self.transfers.pop(id) for id in request_ids if id in self.transfers)

    def cover_step(self, allocation: Allocation, leases: Sequence[Lease] = ()) -> Pin:
        """On these leases, or else on all that it holds."""
        label = f"a step in flight of {allocation.owner.id}"
        return self._books.hold(leases or [allocation.owner], label)

    def cover_windows(self, allocation: Allocation, processed: int) -> None:
        """A window gives up what lies behind its cached tokens, which a pass may still read."""
        if allocation.windows and allocation.published > processed:
            self.slid.append(self.cover_step(allocation, allocation.windows))

    def release(self, pins: Iterable[Pin]) -> None:
        for pin in pins:
            self._books.end_hold(pin)
