"""What vLLM's scheduler and connectors use of its own block pool."""

import dataclasses
from collections.abc import Collection, Iterable

from kvpool import Blocks, DoubleReleaseError, Pin, UseAfterReleaseError, _internal
from kvpool.integrations._engine.books import Books
from kvpool.integrations.vllm._serve.block_tables import Block
from kvpool.integrations.vllm._serve.pins import Pins


@dataclasses.dataclass(slots=True)
class _Cover:
    pin: Pin | None  # None in log mode, for a hold that came too late
    since: int  # a call site
    holds: int = 0


def _named(ids: Collection[int]) -> str:
    return f"block {min(ids)}" + (f" and {len(ids) - 1} more" if len(ids) > 1 else "")


class _ById:
    def __getitem__(self, id: int) -> Block:
        return Block(id, None, not id)


class BlockPool:
    """A connector holds blocks by id with `touch`, and gives them back with `free_blocks`. Each
    hold is a pin on the leases that have those blocks."""

    blocks = _ById()

    def __init__(self, books: Books, blocks: Blocks, pins: Pins) -> None:
        self._books, self._blocks, self._pins = books, blocks, pins
        self._holds: dict[int, list[_Cover]] = {}  # by block, the oldest first
        self._ended: dict[int, tuple[int, int]] = {}  # where its last one began and ended

    def get_num_free_blocks(self) -> int:
        return self._blocks.available

    def touch(self, blocks: Iterable[Block]) -> None:
        """A block that is held already gets a new pin too. Otherwise stores that overlap on a
        shared prefix would keep all of the first one's request for ever."""
        site, holds = _internal.here(self._books.ledger), self._holds
        ids = [block.block_id for block in blocks if block.block_id]
        covers = {id: holds[id][-1] for id in ids if id in holds}
        leased = _internal.leases_with(self._blocks, ids)
        if late := set(ids).difference(covers, *(its for _, its in leased)):
            headline = f"a connector has asked to hold {_named(late)}, which no request has"
            story = [("held", site)]
            with self._books.surviving():
                _internal.violate(self._books.ledger, UseAfterReleaseError, headline, None, story)
            covers |= dict.fromkeys(late, _Cover(None, site))
        for lease, its in leased:
            label = f"a connector's hold on blocks of {lease.owner.id}"
            covers |= dict.fromkeys(its, _Cover(self._books.hold([lease], label), site))
        for id in ids:
            covers[id].holds += 1
            holds.setdefault(id, []).append(covers[id])

    def free_blocks(self, ordered_blocks: Iterable[Block | Pin]) -> None:
        """The scheduler gives back the pins that it was handed in place of blocks."""
        site, wrong = _internal.here(self._books.ledger), []
        for block in ordered_blocks:
            if isinstance(block, Pin):
                self._pins.release([block])
            elif block.block_id in self._holds:
                self._let_go(block.block_id, site)
            elif block.block_id:
                wrong.append(block.block_id)
        if wrong:
            self._report(wrong, site)

    def _let_go(self, id: int, site: int) -> None:
        """A free does not say which hold it ends, and any of them keeps the block."""
        cover = self._holds[id].pop(0)
        if not self._holds[id]:
            del self._holds[id]
            self._ended[id] = cover.since, site
        cover.holds -= 1
        if not cover.holds and cover.pin:
            self._pins.release([cover.pin])

    def _report(self, ids: list[int], site: int) -> None:
        headline = f"a connector has freed {_named(ids)}, which it did not hold"
        story = [("released", site)]
        if last := self._ended.get(min(ids)):
            story = [("held", last[0]), ("first released", last[1]), ("released again", site)]
        _internal.violate(self._books.ledger, DoubleReleaseError, headline, None, story)
