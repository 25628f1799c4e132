"""Ranks hear of an abort in different rounds, and must still free in the same one."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import torch
import torch.distributed as dist

from kvpool import Ledger, RankDivergenceError, _internal
from kvpool._util.arguments import instance
from kvpool.distributed import _frames

Id = str | int


@dataclass(frozen=True, init=False)
class Vote:
    """The owners that a rank sees as ready and as failed. An abort counts as failed.

    Both are sorted tuples, ints first, and nothing that failed is ready.
    """

    ready: tuple[Id, ...]
    failed: tuple[Id, ...]

    def __init__(self, ready: Iterable[Id] = (), failed: Iterable[Id] = ()) -> None:
        failures = _ids("failed", failed)
        object.__setattr__(self, "ready", _sorted(_ids("ready", ready) - failures))
        object.__setattr__(self, "failed", _sorted(failures))

    def merge(self, other: "Vote") -> "Vote":
        """Ready where both are, failed where either is."""
        instance("other", other, Vote)
        return Vote(set(self.ready) & set(other.ready), self.failed + other.failed)


def agree(
    vote: Vote, *, group: dist.ProcessGroup | None = None, ledger: Ledger | None = None
) -> Vote:
    """Merges the votes of all ranks in a group, each of which must call it.

    With `ledger`, every rank raises RankDivergenceError if their digests differ. It costs one small
    collective, and a second only if some rank's vote is longer than about 450 bytes.
    """
    instance("vote", vote, Vote)
    digest = None if ledger is None else instance("ledger", ledger, Ledger).digest()
    message = _frames.encode([vote.ready, vote.failed, digest])
    messages = _gather(message[: _frames.FRAME_BYTES], group)
    if longest := max(map(_frames.overflow, messages)):
        rests = _gather(message[_frames.FRAME_BYTES :].ljust(longest), group)
        messages = [frame + rest for frame, rest in zip(messages, rests, strict=True)]
    ballots = list(map(_frames.decode, messages))
    if ledger is not None:
        _compare(ledger, [digest for _, _, digest in ballots])
    return reduce(Vote.merge, (Vote(ready, failed) for ready, failed, _ in ballots))


def _gather(data: bytes, group: dist.ProcessGroup | None) -> list[bytes]:
    # Through the host if the group can, since reading a GPU's result waits for its stream.
    mine = _frames.to_tensor(data).to("cpu" if "cpu" in _frames.backends(group) else "cuda")
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group=group)
    return list(map(_frames.to_bytes, everyone))


def _compare(ledger: Ledger, digests: list[int | None]) -> None:
    ranks: dict[int, list[str]] = {}
    for rank, digest in enumerate(digests):
        if digest is not None:
            ranks.setdefault(digest, []).append(str(rank))
    if len(ranks) > 1:
        camps = "; ".join(f"rank {', '.join(who)}: {digest:016x}" for digest, who in ranks.items())
        headline = f"the ranks' books differ ({camps}): some call was not made alike on all of them"
        _internal.violate(
            ledger, RankDivergenceError, headline, None, [("compared", _internal.here(ledger))]
        )


def _ids(name: str, ids: Iterable[Id]) -> set[Id]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} must be a collection of owner ids, got {type(ids).__name__}")
    members = list(ids)
    for id in members:
        if isinstance(id, bool) or not isinstance(id, str | int):
            raise TypeError(f"{name} must hold owner ids, str or int, got {type(id).__name__}")
    return set(members)


def _sorted(ids: set[Id]) -> tuple[Id, ...]:
    return tuple(sorted(ids, key=lambda id: (isinstance(id, str), id)))
