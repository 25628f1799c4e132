"""What vLLM's scheduler and connectors use of its own block pool."""

import dataclasses
from collections.abc import Iterable

from kvpool import Blocks, DoubleReleaseError, Pin, _internal
from kvpool.integrations._engine.books import Books
from kvpool.integrations.vllm._serve.block_tables import Block
from kvpool.integrations.vllm._serve.pins import Pins


@dataclasses.dataclass(slots=True)
class _Cover:
    pin: Pin
    blocks: int  # that the connector still holds


@dataclasses.dataclass(slots=True)
class _Hold:
    cover: _Cover | None
    since: int  # a call site, as is the next
    count: int = 0
    ended: int = 0


class _ById:
    def __getitem__(self, id: int) -> Block:
        return Block(id, None, not id)


class BlockPool:
    """A connector holds blocks by id with `touch`, and gives them back with `free_blocks`. Each
    hold is a pin on the leases that have those blocks."""

    blocks = _ById()

    def __init__(self, books: Books, blocks: Blocks, pins: Pins) -> None:
        self._books, self._blocks, self._pins = books, blocks, pins
        self._holds: dict[int, _Hold] = {}  # each block's latest, also once it has ended

    def get_num_free_blocks(self) -> int:
        return self._blocks.available

    def touch(self, blocks: Iterable[Block]) -> None:
        site, holds = _internal.here(self._books.ledger), self._holds
        ids = [block.block_id for block in blocks if block.block_id]
        new = {id: _Hold(None, site) for id in ids if id not in holds or not holds[id].count}
        # Some also name blocks that a window has given up, which they do not read.
        for lease, its in _internal.leases_with(self._blocks, list(new)):
            label = f"a connector's hold on blocks of {lease.owner.id}"
            cover = _Cover(self._books.hold([lease], label), len(its))
            for id in its:
                new[id].cover = cover
        holds.update(new)
        for id in ids:
            holds[id].count += 1

    def free_blocks(self, ordered_blocks: Iterable[Block | Pin]) -> None:
        """The scheduler gives back the pins that it was handed in place of blocks."""
        site, wrong = _internal.here(self._books.ledger), []
        for block in ordered_blocks:
            if isinstance(block, Pin):
                self._pins.release([block])
            elif (hold := self._holds.get(block.block_id)) and hold.count:
                self._let_go(hold, site)
            elif block.block_id:
                wrong.append(block.block_id)
        if wrong:
            self._report(wrong, site)

    def _let_go(self, hold: _Hold, site: int) -> None:
        hold.count, hold.ended = hold.count - 1, site
        if not hold.count and (cover := hold.cover):
            hold.cover, cover.blocks = None, cover.blocks - 1
            if not cover.blocks:
                self._pins.release([cover.pin])

    def _report(self, ids: list[int], site: int) -> None:
        others = f" and {len(ids) - 1} more" if ids[1:] else ""
        headline = f"a connector has freed block {ids[0]}{others}, which it did not hold"
        story = [("released", site)]
        if hold := self._holds.get(ids[0]):
            story = [("held", hold.since), ("first released", hold.ended), ("released again", site)]
        _internal.violate(self._books.ledger, DoubleReleaseError, headline, None, story)
