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

    def begin_transfer(self, holding: Allocation, what: str) -> None:
        id = holding.request.request_id
        if id not in self.transfers:
            self.transfers[id] = self._books.hold([holding.owner], f"{what} of {id}")

    def end_transfers(self, request_ids: Iterable[str]) -> None:
        self.release(self.transfers.pop(id) for id in request_ids if id in self.transfers)

    def cover_step(self, holding: Allocation, leases: Sequence[Lease] = ()) -> Pin:
        """On these leases, or else on all that it holds."""
        label = f"a step in flight of {holding.owner.id}"
        return self._books.hold(leases or [holding.owner], label)

    def cover_windows(self, holding: Allocation, processed: int) -> None:
        """A window gives up what lies behind its cached tokens, which a pass may still read."""
        if holding.windows and holding.published > processed:
            self.slid.append(self.cover_step(holding, holding.windows))

    def release(self, pins: Iterable[Pin]) -> None:
        for pin in pins:
            self._books.end_hold(pin)
