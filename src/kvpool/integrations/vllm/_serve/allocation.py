"""What one request holds, from its admission until it ends or is preempted."""

import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

from kvpool import KVLease, Owner, PoolExhaustedError, StateLease, _internal
from kvpool.integrations.vllm._serve.groups import Groups
from kvpool.integrations.vllm._serve.keys import Key
from kvpool.integrations.vllm._serve.states import States

# Looking past these lines for vLLM's own would cost more than the calls that they make.
_internal.mark_library(__file__, False)


class Allocation:
    """Its sequences always have whole pages. `published` tokens have been offered to the cache,
    and a later request could hit `reusable` of them."""

    __slots__ = (
        *("cached", "final", "groups", "key", "loaded", "owner", "prefill_end", "published"),
        *("request", "reusable", "rings", "room", "seqs", "states", "widths", "windows", "witness"),
    )

    def __init__(
        self, groups: Groups, owner: Owner, request: Any, key: Key | None, hit: int
    ) -> None:
        self.groups, self.owner, self.request, self.key = groups, owner, request, key
        self.published = self.reusable = hit
        self.prefill_end: int = request.num_tokens
        self.loaded = 0  # tokens that a connector is to bring, until it is known that it has
        self.room = -1  # a step that ends within this many tokens needs nothing done
        self.final = False  # whether it was freed as a finished request
        self.witness: Any = None  # once it has ended, a spent lease that tells its story
        self.states = States(groups) if groups.states else None
        self.widths = [hit // group.block_size * group.is_cached for group in groups.paged]
        self.cached: tuple[KVLease, ...]  # the first of `seqs`
        self.seqs: tuple[KVLease, ...]
        self.windows: list[KVLease]
        self.rings: tuple[StateLease, ...]

    def adopt(self, matched: tuple[Any, ...], others: tuple[Any, ...]) -> None:
        """Takes a lease for each of the cache's groups, and for each of `groups.uncached`."""
        count = sum(group.is_cached for group in self.groups.paged)
        self._hold(matched[:count] + others)
        checkpoint = matched[count:]
        if self.states and self.published:
            self.states.resume(checkpoint, self.published)
        else:
            for state in checkpoint:  # which column needs one is not yet known
                state.release()

    def shrink_to(self, tokens: int) -> "Allocation":
        """Gives up what a backup of so many tokens can spare. Returns what is to `inherit` it."""
        self.trim(min((seq.committed for seq in self.windows), default=0))
        heir = Allocation(self.groups, self.owner, self.request, self.key, 0)
        heir.published, heir.reusable = self.published, self.reusable
        heir.widths = [group.pages(tokens) for group in self.groups.paged]
        heir.states = self.states and self.states.keep_only(tokens)
        for seq, width, size in zip(self.seqs, heir.widths, self.groups.sizes, strict=True):
            seq.truncate(width * size)
        return heir

    def inherit(self, restored: tuple[Any, ...]) -> None:
        groups, of = self.groups, {lease.pool: lease for lease in restored}
        self._hold(tuple(of[group.pool] for group in groups.paged + groups.rings))
        self.prefill_end = self.request.num_tokens
        if states := self.states:
            states.columns[states.width - 1] = tuple(of[group.pool] for group in groups.states)

    def _hold(self, leases: tuple[Any, ...]) -> None:
        paged = self.groups.paged
        self.seqs, self.rings = leases[: len(paged)], leases[len(paged) :]
        self.cached = self.seqs[: sum(group.is_cached for group in paged)]
        self.windows = [seq for seq, group in zip(self.seqs, paged, strict=True) if group.window]

    def skip_to(self, tokens: int) -> None:
        """After a hit or for a load, a window that lacks these tokens gets only their last."""
        for i, (seq, group) in enumerate(zip(self.seqs, self.groups.paged, strict=True)):
            if group.window and seq.tokens < tokens:
                resume = group.resumes_at(self.request, tokens)
                _internal.skip_to_window(self.groups.ledger, [seq], resume)
                self.widths[i] = group.pages(seq.tokens)
                seq.extend(self.widths[i] * group.block_size - seq.tokens)

    def expect_load(self, tokens: int) -> None:
        """Room for tokens that a connector brings: of a window or a state, only the last."""
        self.loaded = tokens
        if self.states and tokens > self.states.width * self.states.size:
            self.states.let_go(tokens, None)
        self.skip_to(tokens)
        self.grow(tokens, tokens, 0)

    def grow(self, start: int, end: int, lookahead: int) -> bool:
        """Makes room for a pass, in every group or in none."""
        groups, states = self.groups, self.states
        slots = min(end + lookahead, groups.max_len)
        widths, more = [], []
        for size, width in zip(groups.sizes, self.widths, strict=True):
            wanted = max(-(-slots // size), width)
            widths.append(wanted)
            more.append((wanted - width) * size)
        taken = []
        try:
            if states:
                taken = states.take(self.owner, self.request, start, end)
            groups.ledger.extend(self.seqs, more)
        except PoolExhaustedError:
            for state in sum(taken, ()):
                state.release()
            return False
        self.widths = widths
        if states:
            states.grow(self.request, start, end, taken)
        return True

    def settle(self, processed: int) -> None:
        """Passes have finished with this many tokens, so what lies behind them can go."""
        if self.loaded:
            if processed <= self.loaded:
                return
            self.loaded = 0
        groups, new = self.groups, processed - self.published
        # A prompt's last page waits for its load, or for the tokens that its drafts look ahead to.
        late = new >= groups.page and self.published + groups.page <= self.prefill_end
        if late or new >= groups.stride:
            self.publish(processed)
        if self.windows:
            _commit(self.windows, processed, groups)
        if self.states:
            keeps = self.key and groups.interval == 0
            self.states.let_go(processed, self.request.num_prompt_tokens if keeps else None)

    def trim(self, processed: int) -> None:
        """Gives up at once the pages that `grow` would."""
        if self.windows and not self.loaded:
            _internal.skip_to_window(self.groups.ledger, self.windows, max(processed, 0))

    def publish_all(self) -> None:
        """Caches what it can, before it lets go."""
        request = self.request
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        if processed <= self.loaded:
            return
        self.loaded = 0
        self.publish(processed)
        if self.states and self.key:
            last = self.states.last_checkpoint(min(processed, self.published))
            if last > self.reusable:
                self._insert(self.key, last)

    def end(self, *, preempted: bool) -> str:
        """Gives the reason with which to retire its owner."""
        request = self.request
        self.room, self.final = -1, request.is_finished()
        self.request = None  # or its prompt and images would wait for the collector
        return "preempted" if preempted else str(request.status.name)

    def measure_room(self, processed: int, scheduled: int) -> None:
        groups = self.groups
        room = min(map(operator.mul, self.widths, groups.sizes), default=groups.max_len)
        if self.states:
            room = min(room, self.states.room)
        page_end = (max(scheduled, self.published) // groups.page + 1) * groups.page
        if self.key and page_end <= self.prefill_end:
            room = min(room, page_end - 1)  # a prompt's pages are cached as they are scheduled
        if self.windows and scheduled - processed > 2 * groups.page:
            room = -1  # a long pass leaves many pages behind, which should not wait for a new one
        self.room = room

    def publish(self, computed: int) -> list[int]:
        """Caches what passes that are certain to run will have computed. Returns the lengths of
        the checkpoints that this left."""
        groups, key = self.groups, self.key
        if key is None or self.loaded:
            return []
        done = min(computed, key.catch_up()) // groups.page * groups.page
        if done <= self.published:
            return []
        _commit(self.cached, done, groups)
        stops = groups.stops(self.request, self.published, done)
        left = [stop for stop in stops if self._insert(key, stop)]
        if done not in stops:
            groups.insert(self.request, self.cached, key, self._known(done), done, None, "none")
        self.published = done
        if not self.states and groups.interval is None:
            self.reusable = done
        return left

    def _insert(self, key: Key, stop: int) -> bool:
        """With the window and the states that a hit of this length needs. Whether it had states."""
        states = self.states.checkpoint(stop) if self.states else None
        self.groups.insert(self.request, self.cached, key, self._known(stop), stop, states, "last")
        if states or not self.states:
            self.reusable = stop
        return states is not None

    def _known(self, tokens: int) -> int:
        return min(self.published, tokens) if self.cached else 0

    def lacks_its_window(self) -> bool:
        """Whether a failed load has sent it back to a token whose window it does not have."""
        computed = self.request.num_computed_tokens
        return any(
            group.window
            and 0 in seq.page_array(group.behind(computed), group.pages(computed + 1))[:1]
            for seq, group in zip(self.seqs, self.groups.paged, strict=True)
            if computed < seq.tokens
        )

    def ids(self, starts: list[int] | None = None, state_start: int = 0) -> tuple[list[int], ...]:
        """Each group's block table: whole, or from these columns on."""
        groups = self.groups
        tables: list[list[int]] = [[]] * len(groups.all)
        for i, group in enumerate(groups.paged):
            tables[group.place] = self.seqs[i].page_array(starts[i] if starts else 0).tolist()
        if self.states:
            for i, group in enumerate(groups.states):
                tables[group.place] = self.states.ids(i, state_start)
        for group, ring in zip(groups.rings, self.rings, strict=True):
            tables[group.place] = [ring.slot] if starts is None else []
        return tuple(tables)

    def pages_from(self, starts: list[int], but: Container[int] = ()) -> Iterator[int]:
        """The blocks of attention from these columns on, leaving out the groups in `but`."""
        for group, seq, start in zip(self.groups.paged, self.seqs, starts, strict=True):
            if group.place not in but:
                yield from filter(None, seq.page_array(start).tolist())

    def cached_columns(self) -> list[int]:
        """For each group, how many of its first blocks it has offered to the cache."""
        return [self.published // g.block_size * g.is_cached for g in self.groups.all]


def _commit(seqs: Sequence[KVLease], tokens: int, groups: Groups) -> None:
    groups.ledger.commit(seqs, [max(tokens - seq.committed, 0) for seq in seqs])
