"""The rows of one forward pass."""

from dataclasses import dataclass, field

from kvpool import KVLease, StateLease
from kvpool._replay.request import Request


@dataclass(slots=True)
class Batch:
    budget: int  # Prompt tokens that it can still take. Decoding does not count against it.
    requests: list[Request] = field(default_factory=list)
    new: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, running: list[Request], budget: int) -> "Batch":
        """The next token of each request that decodes, and the next chunks of the prompts."""
        batch = cls(budget)
        for request in running:
            if request.launched < request.prompt:
                if batch.budget:
                    batch.add_chunk(request)
            elif request.launched < request.length:
                batch.requests.append(request)
                batch.new.append(1)
        return batch

    def next_chunk(self, request: Request) -> int:
        return min(request.prompt - request.launched, self.budget)

    def add_chunk(self, request: Request) -> None:
        self.requests.append(request)
        self.new.append(self.next_chunk(request))
        self.budget -= self.new[-1]

    def seqs(self, pools: int) -> list[KVLease]:
        """Every row's sequence in the first pool, then every row's in the next."""
        return [request.seqs[pool] for pool in range(pools) for request in self.requests]

    def states(self) -> list[StateLease]:
        return [state for request in self.requests for state in request.states]
