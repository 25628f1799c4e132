"""Preempted requests, which wait on the host to go on where they were."""

from typing import Any, NamedTuple

from kvpool import Backup, BackupStore, KVLease, Owner, PoolExhaustedError, _internal
from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._serve.allocation import Allocation
from kvpool.integrations.vllm._serve.groups import Groups


class Saved(NamedTuple):
    backup: Backup
    allocation: Allocation  # as it will be, with no leases yet
    tokens: int  # that its passes have computed, if all their drafts were accepted
    least: int  # with fewer, it would lack its window or its state
    needs: int  # blocks
    had_failed_a_load: bool


class Backups:
    def __init__(self, groups: Groups, vllm_config: Any, kv_cache_config: Any) -> None:
        self._groups, self._has_states = groups, bool(groups.states or groups.rings)
        self.saved: dict[str, Saved] = {}
        # Otherwise a request resumes from its last hit. Under drafts only the worker knows which
        # state was accepted. Several draft modules keep inputs in the worker, which forgets them.
        # A replay would rebuild windows that it takes a hit to lack.
        can_resume = not (
            (self._has_states and vllm_config.num_speculative_tokens)
            or groups.lookahead > 1
            or any(group.prefix_replay_tokens for group in kv_cache_config.kv_cache_groups)
        )
        self._store: BackupStore | None = groups.host if can_resume else None

    def save(self, allocation: Allocation) -> bool:
        """Passes in flight count as done, since the copy is queued behind them."""
        request, owner = allocation.request, allocation.owner
        tokens = request.num_computed_tokens
        committed = max((seq.committed for seq in allocation.seqs), default=0)
        if self._store is None or allocation.loaded or not committed <= tokens > 0:
            return False
        if any(map(_internal.is_pinned, owner.leases)):
            return False
        least = tokens if self._has_states else max(committed, 1)
        if request.prefix_cache_hit_limit is not None and request.prefix_cache_hit_limit < least:
            return False
        heir = allocation.shrink_to(tokens)
        blocks = sum(
            len(lease.pages) - lease.pages.count(0) if isinstance(lease, KVLease) else 1
            for lease in owner.leases
        )
        try:
            backup = self._store.save(owner, keep_shared=True)
        except PoolExhaustedError:
            return False
        self.saved[request.request_id] = Saved(
            backup, heir, tokens, least, blocks - backup.kept, request.has_failed_kv_load
        )
        request.has_failed_kv_load = True  # vLLM's way to have no connector load on top of it
        return True

    def resumes_at(self, request: Any, limit: int) -> int:
        """The tokens that it would have. By now its last results have come in."""
        if (saved := self.saved.get(request.request_id)) is None:
            return 0
        if (tokens := min(saved.tokens, limit)) >= saved.least:
            return tokens
        self.drop(request.request_id, "it cannot resume from its backup")
        return 0

    def restore(self, request_id: str) -> Allocation:
        leases = self.saved[request_id].backup.restore()
        allocation = self._take(request_id).allocation
        allocation.inherit(leases)
        return allocation

    def make_room_for(self, request_id: str) -> None:
        """Nothing runs, and it does not fit. Backups keep the pages that they shared."""
        keeping = [id for id, saved in self.saved.items() if saved.backup.kept and id != request_id]
        usage, own = self._groups.blocks.usage(), self.saved.get(request_id)
        if keeping:
            self.drop(keeping[0], "its shared pages were needed")
        elif own and usage.held + usage.draining == own.backup.kept:
            self.drop(request_id, "its backup did not fit")

    def drop(self, request_id: str, reason: str) -> None:
        if request_id in self.saved:
            self._take(request_id).allocation.owner.retire(reason)

    def drop_all(self, reason: str) -> None:
        for request_id in list(self.saved):
            self.drop(request_id, reason)

    def owners(self, requests: dict[str, Any]) -> list[Owner]:
        """Of those that the scheduler still has waiting."""
        return [
            saved.allocation.owner
            for id, saved in self.saved.items()
            if requests.get(id) is saved.allocation.request
            and requests[id].status is _vllm.RequestStatus.PREEMPTED
        ]

    def _take(self, request_id: str) -> Saved:
        saved = self.saved.pop(request_id)
        saved.allocation.request.has_failed_kv_load = saved.had_failed_a_load
        return saved
