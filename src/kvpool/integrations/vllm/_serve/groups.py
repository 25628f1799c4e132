"""vLLM's cache groups as kvpool's pools, which all draw on its one set of block ids."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from kvpool import Blocks, KVLease, Ledger, PrefixCache, StateLease, _internal
from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._serve.keys import Key

_internal.mark_library(__file__, False)

FULL, WINDOW, CHUNKED = "full attention", "sliding window", "chunked attention"
STATE, RING = "state", "circular buffer"
# By exact class: a subclass has rules of its own.
KINDS = {
    _vllm.FullAttentionManager: FULL,
    _vllm.SlidingWindowManager: WINDOW,
    _vllm.DFlashSlidingWindowManager: WINDOW,
    _vllm.ChunkedLocalAttentionManager: CHUNKED,
    _vllm.MambaManager: STATE,
    _vllm.CircularBufferManager: RING,
}


@dataclasses.dataclass(slots=True)
class Group:
    place: int  # among all of the groups
    kind: str
    block_size: int
    params: Any  # of vLLM's own manager for it
    is_cached: bool
    pool: Any = None
    window: int = 0  # the earlier tokens that a pass reads, or a chunk's; 0 for all of them
    most: int = 1 << 62  # of the pages that one request can need at once

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def behind(self, tokens: int) -> int:
        """The pages that a request with this many tokens no longer needs."""
        if not self.window:
            return 0
        read = tokens % self.window if self.kind == CHUNKED else self.window
        return max(tokens - read, 0) // self.block_size

    def resumes_at(self, request: Any, tokens: int) -> int:
        """The length whose window it needs, to go on from a hit or a load. vLLM computes the last
        token of a whole prompt again, and a replay starts one token before the window."""
        return max(tokens - (tokens == request.num_tokens or not self.is_cached), 0)


class Groups:
    def __init__(
        self,
        ledger: Ledger,
        config: Any,
        options: dict[str, Any],
        host_blocks: int,
        eviction: Literal["adaptive", "lru"],
    ) -> None:
        """`options` are the arguments of vLLM's own manager."""
        self.ledger = ledger
        self.page: int = options["scheduler_block_size"]  # hits and inserts are multiples of this
        self.hash_page: int = options["hash_block_size"]
        self.max_len: int = options["max_model_len"]
        self.lookahead: int = options["num_hash_lookahead_tokens"]
        # Block 0 is vLLM's null block, as it is kvpool's padding. A model with no KV has no other.
        self.blocks = Blocks(ledger, max(config.num_blocks - 1, 1))
        self.host = self.blocks.host_store(host_blocks) if host_blocks else None
        self.all = [self._add(*each, options) for each in enumerate(config.kv_cache_groups)]
        self.states = [group for group in self.all if group.kind == STATE]
        self.rings = [group for group in self.all if group.kind == RING]
        # Those with pages, and of them first the ones that the cache has.
        paged = [group for group in self.all if group.kind not in (STATE, RING)]
        self.paged = sorted(paged, key=lambda group: not group.is_cached)
        self.sizes = [group.block_size for group in self.paged]
        self.cached = [group for group in self.paged + self.states if group.is_cached]
        # What a request starts with in the others, as `Ledger.alloc` takes it.
        self.uncached = [(group.pool, 0) for group in self.paged if not group.is_cached]
        self.uncached += [group.pool for group in self.rings]
        self.cache: PrefixCache | None = None
        self.on_insert: Callable[[Any], None] | None = None  # told whose request it was
        self.before_pass = False  # whether this step has yet to compute what is now inserted
        # For a connector to store: each new checkpoint's request, tokens and states.
        self.checkpoints: list[tuple[str, int, Sequence[StateLease]]] | None = None
        if self.cached:
            self.cache = PrefixCache(
                *(group.pool for group in self.cached),
                host=self.host,
                page_size=self.page,
                lend_checkpoints=True,
                replace_idle=True,
                eviction=eviction,
            )

        kinds = {group.kind for group in self.cached}
        # Tokens between the windows or states that are kept. None: a page. 0: only where needed.
        self.interval: int | None = config.prefix_cache_retention_interval
        _vllm._validate_prefix_cache_retention_interval(self.interval, self.page, config)
        if not kinds & {WINDOW, STATE}:
            self.interval = None
        self.is_sparse = bool(kinds - {FULL})
        # Generated tokens are cached this many at a time, and when the request lets go.
        prompt = options["enable_kv_cache_events"] or (self.is_sparse and self.interval != 0)
        self.stride = self.page if prompt else 256
        # Whether one kernel both writes and reads a window, for all of a step's requests.
        self.reads_early = any(
            group.kind == WINDOW and not group.params.same_step_hits for group in self.cached
        )

    def _add(self, place: int, theirs: Any, options: dict[str, Any]) -> Group:
        kind, size, policy = KINDS[theirs.manager_cls], theirs.block_size, theirs.manager_config
        is_cached = bool(options["enable_caching"]) and theirs.prefix_cacheable
        group, name = Group(place, kind, size, policy.params, is_cached), f"group {place} ({kind})"
        if kind in (STATE, RING):
            group.pool = self.blocks.state_pool(name, zero=False)
            return group
        if kind != FULL:
            chunked = kind == CHUNKED
            reach = policy.params.attention_chunk_size if chunked else theirs.sliding_window_reach
            group.window = max(reach, 1)
            # A DFlash drafter's window is held like any other, and not only at its end.
            rules = _vllm.ChunkedLocalAttentionManager if chunked else _vllm.SlidingWindowManager
            in_flight = options["max_in_flight_tokens"] or self.max_len
            group.most = rules.max_admission_blocks(policy, size, in_flight, self.max_len)
        reads = {"chunk" if kind == CHUNKED else "window": group.window or None}
        group.pool = self.blocks.kv_pool(name, page_size=size, **reads)
        return group

    def insert(
        self,
        request: Any,
        seqs: Sequence[KVLease],
        key: Key,
        start: int,
        tokens: int,
        states: Sequence[StateLease] | None,
        windows: Literal["last", "none"],
    ) -> None:
        """The cache knows the ids up to `start`. `windows` applies unless every page is kept."""
        assert self.cache is not None
        kept = "all" if self.interval is None else windows
        self.cache.insert(
            seqs,
            key.ids[start:tokens],
            start=start,
            salt=key.salt,
            checkpoint=states,
            windows=kept,
            before_pass=self.before_pass,
        )
        if states and self.checkpoints is not None:
            self.checkpoints.append((request.request_id, tokens, states))
        if self.on_insert:
            self.on_insert(request)

    def last_hit(self, tokens: int) -> int:
        """The most that can be hit of a prompt of this length."""
        length: int = _vllm.get_reusable_prefix_length(tokens, self.lookahead, self.page)
        return length

    def stops(self, request: Any, after: int, until: int) -> list[int]:
        """The lengths in a range at which a later request could resume this one."""
        if not self.is_sparse:
            return []
        ends = _vllm.replay_boundaries(request.num_prompt_tokens, self.lookahead)
        stops = {n // self.page * self.page for n in (*ends, request.shared_prefix_boundary)}
        step = self.page if self.interval is None and self.states else self.interval
        if step:
            stops.update(range(after // step * step + step, until + 1, step))
        return sorted(stop for stop in stops if after < stop <= until)
