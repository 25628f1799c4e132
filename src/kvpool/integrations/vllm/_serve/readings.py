"""What vLLM reads from its KV cache manager: hits, block ids and figures. Nothing moves a block."""

from collections import Counter
from types import SimpleNamespace
from typing import Any

from kvpool import Probe
from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._serve.allocation import Allocation
from kvpool.integrations.vllm._serve.block_tables import Ids, NoTables, Tables
from kvpool.integrations.vllm._serve.groups import Groups
from kvpool.integrations.vllm._serve.keys import Key
from kvpool.integrations.vllm._serve.needs import Needs
from kvpool.integrations.vllm._serve.states import States


class Readings:
    def __init__(self, groups: Groups, kv_cache_config: Any, *, collect_stats: bool) -> None:
        self.groups, self.kv_cache_config = groups, kv_cache_config
        self.allocations: dict[str, Allocation] = {}
        self.reloads = Counter[int]()  # of each adapter's id
        self.enable_caching = groups.cache is not None
        self.prefix_cache_stats = _vllm.PrefixCacheStats() if collect_stats else None
        self.num_kv_cache_groups = len(groups.all)
        self.empty_kv_cache_blocks = NoTables(len(groups.all))
        self.coordinator = SimpleNamespace(
            single_type_managers=[*map(_shell_of_its_manager, kv_cache_config.kv_cache_groups)],
            enable_partial_hash_hits=False,
            get_num_blocks_to_allocate=self._blocks_to_finish,
        )

    @property
    def usage(self) -> float:
        usage = self.groups.blocks.usage()
        return (usage.held + usage.draining) / usage.capacity

    def key_of(self, request: Any) -> Key:
        key: Key | None = vars(request).get("kvpool_key")
        if key is None:
            groups = self.groups
            key = request.kvpool_key = Key(request, groups.page, groups.lookahead, self.reloads)
        return key

    def probe(self, request: Any, limit: int | None = None) -> Probe | None:
        if self.groups.cache is None or not self.prefix_cache_lookup_enabled(request):
            return None
        key = self.key_of(request)
        return self.groups.cache.probe(key.for_lookup(), salt=key.salt, limit=limit)

    def prefix_cache_lookup_enabled(self, request: Any) -> bool:
        return self.enable_caching and request.prefix_cache_hit_limit != 0

    def get_num_cached_tokens(self, request: Any) -> int:
        found = self.probe(request)
        return found.tokens if found else 0

    def extend_cached_prefix(self, request: Any, num_tokens: int) -> int:
        found = self.probe(request)
        return max(found.known if found else 0, num_tokens)

    def get_state_checkpoint_tokens(self, num_tokens: int) -> int:
        groups = self.groups
        return groups.last_hit(num_tokens) if groups.states and self.enable_caching else 0

    def up_to_checkpoint(self, request: Any, start: int, count: int) -> int:
        """Cuts a chunk where the prompt would be hit again, unless the pass can save that state."""
        stop = self.groups.last_hit(request.num_prompt_tokens)
        if not start < stop < start + count:
            return count
        inside = States(self.groups).checkpoint_inside(request, start, start + count)
        return count if inside == stop else stop - start

    def estimate_cached_tokens(self, request: Any) -> int:
        allocation = self.allocations.get(request.request_id)
        return allocation.reusable if allocation else 0

    def get_blocks(self, request_id: str) -> Tables | NoTables:
        allocation = self.allocations.get(request_id)
        return Tables(allocation) if allocation else self.empty_kv_cache_blocks

    def get_block_ids(self, request_id: str) -> Ids:
        allocation = self.allocations.get(request_id)
        return allocation.ids() if allocation else tuple([] for _ in self.groups.all)

    def get_block_ids_for_computed_tokens(self, request_id: str, num_computed_tokens: int) -> Ids:
        tables = self.get_block_ids(request_id)
        for group in self.groups.paged:
            del tables[group.place][group.pages(num_computed_tokens) :]
        if (allocation := self.allocations.get(request_id)) and allocation.states:
            for i, group in enumerate(self.groups.states):
                allocation.states.put_back_latest(i, tables[group.place])
        return tables

    def record_prefix_cache_stats(self, request: Any, num_hits: int) -> None:
        stats = self.prefix_cache_stats
        if stats is not None and self.prefix_cache_lookup_enabled(request):
            stats.record(request.num_tokens, num_hits, request.num_preemptions > 0)

    def make_prefix_cache_stats(self) -> Any:
        stats = self.prefix_cache_stats
        self.prefix_cache_stats = None if stats is None else _vllm.PrefixCacheStats()
        return stats

    def _blocks_to_finish(
        self,
        request_id: str,
        num_tokens: int,
        num_tokens_main_model: int,
        total_computed_tokens: int,
        num_prompt_tokens: int,
        **_: Any,
    ) -> int:
        """What the scheduler keeps back for a prefill in flight, when it admits a load. One whose
        own load has failed holds nothing."""
        lengths = SimpleNamespace(
            num_tokens=num_tokens_main_model, num_prompt_tokens=num_prompt_tokens
        )
        needs = Needs(
            self.groups, lengths, self.allocations.get(request_id), 0, total_computed_tokens
        )
        return needs.for_prompt(drafts=num_tokens - num_tokens_main_model)

    # Only hits inside a block would have anything to take.

    def take_kv_cache_block_copies(self) -> tuple[list[Any], list[Any]]:
        return [], []

    def finalize_partial_tail_offloads(self, request: Any) -> list[Any]:
        return []


def _shell_of_its_manager(group: Any) -> Any:
    """vLLM asks only for its class and block size. Anything else would be an AttributeError."""
    shell = object.__new__(group.manager_cls)
    shell.block_size = group.block_size
    return shell
