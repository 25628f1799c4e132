"""Follows each request to its end, which a connector may delay."""

from typing import Any

from kvpool import InFlightError, Pin, UseAfterReleaseError, _internal
from kvpool._util.text import quoted
from kvpool.integrations._engine.watch import Watch
from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._watch.detached import OUTSIDE
from kvpool.integrations.vllm._watch.references import Call, References


class Endings:
    def __init__(self, watch: Watch, scheduler: Any, blocks: References) -> None:
        self._watch = watch
        self._scheduler = scheduler
        self._blocks = blocks
        self._holds: dict[str, tuple[Pin, int]] = {}  # each with the site where it began
        self._freed_unfinished: list[tuple[Any, int]] = []  # each with the site of its free

    def schedule(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._freed_unfinished:
            self._check_early_frees()
        live = self._live()
        if self._watch.logging:
            self._end_lost_requests(live)
        self._watch.step(live)
        self._blocks.compare()
        return original(*args, **kwargs)

    def update(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._freed_unfinished:
            self._check_early_frees()
        return original(*args, **kwargs)

    def has_leak(self) -> bool:
        return bool(self._freed_unfinished or self._holders_besides(self._live()))

    def free(self, original: Call, request: Any) -> None:
        self._let_go(request)
        self._blocks.on_behalf(request.request_id, original, request)

    def pop(self, original: Call, request: Any) -> Any:
        self._let_go(request)
        blocks = self._blocks.on_behalf(request.request_id, original, request)
        self._blocks.defer(request.request_id, blocks)
        return blocks

    def finish(
        self, original: Call, request: Any, delay_free_blocks: bool = False, **kwargs: Any
    ) -> Any:
        if delay_free_blocks:
            self._hold(request.request_id, "a connector's load into a finished request")
        return original(request, delay_free_blocks, **kwargs)

    def ask_connector(self, original: Call, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(request, *args, **kwargs)
        if result[0]:
            self._hold(request.request_id, "a connector's delayed free")
        return result

    def forget(self, original: Call, request: Any, *args: Any, **kwargs: Any) -> None:
        if hold := self._holds.pop(request.request_id, None):
            self._watch.end_hold(hold[0])
        original(request, *args, **kwargs)
        self._watch.finish(request.request_id)

    def shutdown(self, original: Call, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)  # a connector may still free what it holds
        self._holds.clear()
        self._watch.close()

    def _hold(self, request_id: str, label: str) -> None:
        if request_id not in self._holds:
            pin = self._watch.hold([self._watch.owner(request_id)], label)
            self._holds[request_id] = pin, _internal.here(self._watch.ledger)

    def _let_go(self, request: Any) -> None:
        self._require_not_held(request.request_id)
        if request.status == _vllm.RequestStatus.RUNNING:
            self._freed_unfinished.append((request, _internal.here(self._watch.ledger)))

    def _check_early_frees(self) -> None:
        """A request that was freed as it ran must have been preempted, or have ended since."""
        while self._freed_unfinished:
            (request, site), ledger = self._freed_unfinished.pop(), self._watch.ledger
            if request.status != _vllm.RequestStatus.RUNNING:
                continue
            headline = f"{quoted(request.request_id)} is still running, but its blocks were freed"
            story = [("freed", site), ("scheduled", _internal.here(ledger))]
            owner = self._watch.owner(request.request_id)
            with self._watch.surviving():
                _internal.violate(ledger, UseAfterReleaseError, headline, owner, story)
            self._scheduler.fail(request)

    def _end_lost_requests(self, live: set[str]) -> None:
        """Logs the leaks of requests that vLLM still knows, and has it free them."""
        watch, scheduler = self._watch, self._scheduler
        if lost := self._holders_besides(live) & scheduler.requests.keys():
            others = [owner for id, owner in watch.owners.items() if id not in lost]
            watch.ledger.check([*others, *watch.leaked])
            watch.ledger.check([*watch.owners.values(), *watch.leaked])  # once is enough
        for id in sorted(lost):
            if (request := scheduler.requests[id]).is_finished():
                scheduler._free_blocks(request)
            else:
                scheduler.fail(request)
                live.add(id)

    def _holders_besides(self, ids: set[str]) -> set[str]:
        return {id for id in self._watch.owners.keys() - ids if self._watch.owners[id].leases}

    def _require_not_held(self, request_id: str) -> None:
        if request_id not in self._holds:
            return
        (pin, site), ledger = self._holds[request_id], self._watch.ledger
        headline = f"the blocks of {quoted(request_id)} were freed during {pin.label}"
        story = [("held since", site), ("freed", _internal.here(ledger))]
        with self._watch.surviving():
            _internal.violate(ledger, InFlightError, headline, self._watch.owner(request_id), story)

    def _live(self) -> set[str]:
        """From the queues: a request that is only in `requests` will never run or be freed."""
        scheduler = self._scheduler
        live = {request.request_id for request in scheduler.running if not request.is_finished()}
        live.update(self._holds, self._blocks.deferred.waiting(), [OUTSIDE])
        live.update(scheduler.grammar_compile_error_reqs)  # which vLLM is about to end
        for queue in scheduler.kv_holding_waiting, scheduler.waiting, scheduler.async_kv_waiting:
            # The others can be long, and seldom have a request that holds anything.
            if not self._holders_besides(live):
                break
            live.update(request.request_id for request in queue if not request.is_finished())
        return live
