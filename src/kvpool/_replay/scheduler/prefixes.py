"""How a prompt starts from the prefix cache, and what it leaves there."""

import contextlib
from typing import Literal

from kvpool import BackupStore, KVPool, PoolExhaustedError, PrefixCache, StatePool
from kvpool._replay.scheduler.request import Request


class Prefixes:
    def __init__(
        self,
        kv: list[KVPool],
        states: list[StatePool],
        host: BackupStore | None,
        eviction: Literal["adaptive", "lru"],
    ) -> None:
        self.cache = PrefixCache(*kv, *states, host=host, eviction=eviction)
        self._page_size = kv[0].page_size
        self._has_host = host is not None
        # Where a prefix is served only if a checkpoint or a window was left at its end.
        self._needs_stops = bool(states) or any(pool.spec.window for pool in kv)

    def match(self, request: Request) -> None:
        """Gives a request that holds nothing its longest cached prefix, which may be empty."""
        ids = request.prompt_ids = request.token_ids(0, request.prompt)
        stops: set[int] = set()
        if self._has_host or self._needs_stops:
            probe = self.cache.probe(ids)
            request.loaded = probe.on_host
            if self._needs_stops:
                stops = {self._branch_point(request), probe.known}
        request.hold(self.cache.match(request.owner, ids))
        request.launched = request.committed
        request.stops = sorted(stop for stop in stops if stop > request.launched)

    def capture(self, request: Request) -> None:
        """Call it after launching a pass that ends at a stop, and before the next."""
        with contextlib.suppress(PoolExhaustedError):  # Running requests have every slot.
            request.captures += [state.capture(request.owner) for state in request.states]

    def insert(self, request: Request) -> None:
        """Call it after each chunk's commit: the next growth slides a window past these pages."""
        tokens, checkpoint = request.committed, None
        if request.captures and request.captures[0].tokens == tokens:
            checkpoint = request.captures.pop(0)
            checkpoint.commit()
        # A window pool has room for one window of each prefix, and not for all of its pages.
        windows: Literal["last", "none"] = "last" if tokens in request.stops else "none"
        known = request.prompt_ids
        ids = known[:tokens] if tokens <= len(known) else request.token_ids(0, tokens)
        self.cache.insert(request.seqs, ids, checkpoint=checkpoint, windows=windows)

    def finish(self, request: Request) -> None:
        """A session's next turn starts with this one's output."""
        if request.arrival.ends:
            request.stops.append(request.committed)
            self.insert(request)

    def _branch_point(self, request: Request) -> int:
        """Where a later prompt is likeliest to part from this one: after its last whole block.

        A server would take the end of the system prompt, or of the last complete turn.
        """
        arrival = request.arrival
        tokens = min(arrival.named, arrival.prompt - 1)
        if not arrival.ends:  # A session's next turn has all of it.
            tokens -= tokens % arrival.block_tokens
        return tokens - tokens % self._page_size
