"""Pipeline stages must have the same requests after the same inputs.

Each stage passes its inputs on once a step. What changed in its lists travels in that message, so
comparing adds no message and no wait.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvpool import RankDivergenceError, _internal
from kvpool._util.text import quoted
from kvpool.integrations._engine.watch import Watch

Call = Callable[..., Any]


class _Changes(NamedTuple):
    came: set[str]
    went: set[str]


class Stages:
    def __init__(self, scheduler: Any, watch: Watch) -> None:
        self._scheduler, self._watch = scheduler, watch
        self._stage: int = scheduler.pp_group.rank_in_group
        self._mine: set[str] = set()
        self._told: set[str] = set()
        self._upstream: set[str] | None = None  # on the one rank of a stage that receives
        self._named: set[str] = set()
        self._dropped: dict[str, int] = {}  # since the last comparison, with the line

    def receive(self, call: Call, receiver: Any) -> Any:
        inputs = call(receiver)
        if self._stage and inputs is not None:
            self._upstream = self._upstream or set()
            if inputs and isinstance(inputs[-1], _Changes):
                came, went = inputs.pop()
                self._upstream = self._upstream - went | came
        return inputs

    def send(self, call: Call, inputs: list[Any]) -> Any:
        if self._mine != self._told:
            inputs = [*inputs, _Changes(self._mine - self._told, self._told - self._mine)]
            self._told = self._mine
        return call(inputs)

    def release(self, call: Call, retirer: Any, req: Any, /, **kwargs: Any) -> Any:
        self._dropped[req.rid] = _internal.here(self._watch.ledger)
        return call(retirer, req, **kwargs)

    def ingest(self, call: Call) -> Any:
        inputs = call()
        lists = self._scheduler.request_lists().items()
        # An aborted receive waits there for its own stage's peer.
        self._mine = {r.rid for kind, reqs in lists if kind.name != "PD_RELEASING" for r in reqs}
        if self._upstream is not None:
            differing = self._mine ^ self._upstream
            for rid in sorted(differing - self._named):
                with self._watch.surviving():
                    self._report(rid)
            self._named = differing
        self._dropped.clear()
        return inputs

    def _report(self, rid: str) -> None:
        ledger, stage = self._watch.ledger, self._stage
        has, lacks = (stage, stage - 1) if rid in self._mine else (stage - 1, stage)
        story = [("dropped", self._dropped[rid])] if rid in self._dropped else []
        story.append(("compared", _internal.here(ledger)))
        headline = f"after the same inputs, pipeline stage {has} has {quoted(rid)}"
        headline += f" and stage {lacks} does not"
        _internal.violate(ledger, RankDivergenceError, headline, self._watch.owners.get(rid), story)
