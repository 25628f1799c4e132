"""Block ids, in the shapes that vLLM's scheduler and connectors ask its own manager for."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvpool.integrations.vllm._serve.allocation import Allocation

Ids = tuple[list[int], ...]  # for each group


class Block(NamedTuple):
    block_id: int
    block_hash: bytes | None  # only whether there is one means anything
    is_null: bool


class Tables:
    """A request's blocks, or those that a step added. It reads them only when it is asked."""

    __slots__ = ("_allocation", "_starts", "_state_start")

    def __init__(
        self, allocation: Allocation, starts: list[int] | None = None, state_start: int = 0
    ) -> None:
        self._allocation, self._starts, self._state_start = allocation, starts, state_start

    def get_block_ids(
        self, allow_none: bool = False, *, group_ids: Iterable[int] | None = None
    ) -> Ids | None:
        ids = self._allocation.ids(self._starts, self._state_start)
        if group_ids is not None:
            ids = tuple(ids[group] for group in group_ids)
        return None if allow_none and not any(ids) else ids

    @property
    def blocks(self) -> tuple[list[Block], ...]:
        return tuple(
            [Block(id, b"" if id and at < cached else None, not id) for at, id in enumerate(ids)]
            for ids, cached in self._with_cached_columns()
        )

    def get_unhashed_block_ids_all_groups(self) -> list[list[int]]:
        """Those that no hit has filled, for a connector to load."""
        return [[id for id in ids[cached:] if id] for ids, cached in self._with_cached_columns()]

    def get_unhashed_block_ids(self) -> list[int]:
        """With the nulls behind a window, since its callers pair blocks with tokens by position."""
        ((ids, cached),) = self._with_cached_columns()
        return ids[cached:]

    def _with_cached_columns(self) -> Iterator[tuple[list[int], int]]:
        return zip(self._allocation.ids(), self._allocation.cached_columns(), strict=True)


class NoTables:
    def __init__(self, groups: int) -> None:
        self.blocks = ((),) * groups

    def get_block_ids(
        self, allow_none: bool = False, *, group_ids: Iterable[int] | None = None
    ) -> Ids | None:
        if allow_none:
            return None
        return tuple([] for _ in (self.blocks if group_ids is None else group_ids))


class Hit(NamedTuple):
    """What a look-up found. The scheduler only hands it back."""

    needs: int  # the idle blocks that it would put to use
    must_wait: bool  # for a window that this step is still to write
