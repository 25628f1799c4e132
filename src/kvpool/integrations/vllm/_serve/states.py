"""A request's recurrent states, in the shape of the block table that vLLM's workers read."""

from typing import Any

from kvpool import Owner, StateLease, _internal
from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._serve.groups import Groups

Column = tuple[StateLease, ...]  # a state of each group


class States:
    """A pass that ends in the nth block of tokens leaves its state in column n, and the states of
    its drafts in the columns after. The worker first copies it there from the column of the pass
    before, which so becomes a checkpoint, if that pass ended with its block. Every other column is
    null. Without prefix caching, every pass ends in column 0.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._params: Any = groups.states[0].params
        self._pools = [group.pool for group in groups.states]
        self.size: int = groups.states[0].block_size
        self._drafts: int = self._params.num_speculative_blocks
        self.columns: dict[int, Column] = {}
        self.width = 0
        self._running = -1  # its column, once there is one
        self._partial: set[int] = set()  # columns whose state is not that of their block's end
        # States outside the table, by their tokens: one that this step's pass is to write on its
        # way, and the latest among the answer's tokens, where the next turn would resume.
        self.inside: dict[int, Column] = {}
        self._latest: dict[int, Column] = {}

    def resume(self, checkpoint: Column, tokens: int) -> None:
        self.width = tokens // self.size
        self.columns[self.width - 1] = checkpoint

    def keep_only(self, tokens: int) -> "States":
        """Lets go of all but the states after so many tokens. Gives the table to put those in."""
        heir, column = States(self._groups), self._column(tokens)
        heir.width, heir._running = column + 1, column
        kept = self.columns.pop(column)
        for each in self.columns, self.inside, self._latest:
            release(each)
        self.columns[column] = kept
        return heir

    @property
    def room(self) -> int:
        """The tokens up to which a pass needs nothing done here."""
        return (self._running + 1) * self.size if len(self.columns) == 1 + self._drafts else -1

    def lacking(self, request: Any, start: int, end: int) -> int:
        """The blocks that `grow` would take, at most."""
        columns = len(self._new(end)) - len(self._spare(end))
        return (columns + bool(self.checkpoint_inside(request, start, end))) * len(self._pools)

    def take(self, owner: Owner, request: Any, start: int, end: int) -> list[Column]:
        """All that a pass from `start` to `end` lacks, or `PoolExhaustedError`."""
        count, each = self.lacking(request, start, end), len(self._pools)
        leases = self._groups.ledger.alloc(owner, *self._pools * (count // each))
        return [leases[at : at + each] for at in range(0, count, each)]

    def grow(self, request: Any, start: int, end: int, taken: list[Column]) -> None:
        if tokens := self.checkpoint_inside(request, start, end):
            self.inside[tokens] = taken.pop()
        # The worker leaves the state of a block's end behind for drafts that pass it, but not for
        # tokens that were known.
        if start % self.size and (start // self.size + 1) * self.size < min(
            end, request.num_tokens
        ):
            self._partial.add(start // self.size)
        if new := self._new(end):
            moved = [self.columns.pop(column) for column in self._spare(end)]
            self.columns.update(zip(new, moved + taken, strict=True))
            self.width, self._running = new.stop, new.stop - 1 - self._drafts

    def let_go(self, processed: int, keep_after: int | None) -> None:
        """Of the columns before the one that the last finished pass wrote. Of the checkpoints past
        `keep_after` tokens, the latest stays."""
        latest = processed // self._groups.page * self._groups.page
        if keep_after is not None and latest > keep_after and self._in_table(latest):
            release(self._latest)
            if latest < processed:
                self._latest[latest] = self.columns.pop(latest // self.size - 1)
        for column in [c for c in self.columns if c < self._column(processed)]:
            self._partial.discard(column)
            for state in self.columns.pop(column):
                state.release()

    def last_checkpoint(self, processed: int) -> int:
        """The most tokens after which it has a state that is final, or 0."""
        latest = processed // self._groups.page * self._groups.page
        if self._in_table(latest):
            return latest
        return next((tokens for tokens in self._latest if tokens <= latest), 0)

    def checkpoint(self, tokens: int) -> Column | None:
        """The states after so many tokens, committed, if a pass has written them or will."""
        states = self.inside.get(tokens) or self._latest.get(tokens) or self._in_table(tokens)
        if states is None or any(map(_internal.is_pinned, states)):
            return None
        self._groups.ledger.extend(states, tokens - states[0].tokens)
        self._groups.ledger.commit(states, tokens - states[0].committed)
        return states

    def checkpoint_inside(self, request: Any, start: int, end: int) -> int:
        """Some kernels can write one checkpoint from inside a pass. After how many tokens, or 0."""
        params, groups = self._params, self._groups
        if not params.num_prefill_checkpoint_blocks or groups.cache is None:
            return 0
        lengths = [request.num_prompt_tokens]
        if groups.interval is None:
            lengths.append(min(end, request.num_tokens))
        alignment = params.prefill_checkpoint_alignment
        found: int = max(
            at
            * _vllm.is_mamba_prefill_checkpoint_valid(start, end, at, groups.hash_page, alignment)
            for at in map(groups.last_hit, lengths)
        )
        return found

    def ids(self, group: int, start: int) -> list[int]:
        table = [0] * (self.width - start)
        for column, states in self.columns.items():
            if column >= start:
                table[column - start] = states[group].slot
        return table

    def put_back_latest(self, group: int, table: list[int]) -> None:
        """Into the column that it had, where a connector looks for it once the request ends."""
        for tokens, states in self._latest.items():
            table[tokens // self.size - 1] = states[group].slot

    def _in_table(self, tokens: int) -> Column | None:
        column = tokens // self.size - 1
        return None if column in self._partial else self.columns.get(column)

    def _column(self, tokens: int) -> int:
        return (tokens - 1) // self.size if self._params.enable_prefix_caching else 0

    def _new(self, end: int) -> range:
        return range(max(self._column(end), self.width), self._column(end) + 1 + self._drafts)

    def _spare(self, end: int) -> range:
        """The drafts' columns that the pass jumps over, whose blocks can move on with it."""
        if self._running < 0:
            return range(0)
        return range(self._running + 1, min(self._column(end), self.width))


def release(columns: dict[int, Column]) -> None:
    while columns:
        for state in columns.popitem()[1]:
            state.release()
