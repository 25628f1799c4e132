"""What enters and leaves the prefix cache, in vLLM's own events and under its own hashes."""

import copy
import itertools
from typing import Any

from kvpool import PrefixCache, _internal
from kvpool.integrations.vllm import _vllm
from kvpool.integrations.vllm._serve.groups import Group, Groups


class RouterEvents:
    def __init__(self, groups: Groups, cache: PrefixCache, config: Any) -> None:
        self._groups, self._cache = groups, cache
        self._kinds = [
            _vllm.get_kv_cache_kind(group.manager_config, group.kv_cache_specs.values()).value
            for group in config.kv_cache_groups
        ]
        self._told: dict[int, tuple[Any, int]] = {}  # each cached block's event, and place in it
        self._on_host: dict[int, Any] = {}  # the hash of each block there
        self._events: list[Any] = []
        groups.on_insert = self._catch_up
        self._catch_up()

    def take(self) -> list[Any]:
        self._catch_up()
        events, self._events = self._events, []
        return events

    def clear(self) -> None:
        """Empties the cache, which takes one event."""
        self._catch_up()
        self._cache.clear()
        _internal.take_changes(self._cache)
        self._told.clear()
        self._on_host.clear()
        self._events.append(_vllm.AllBlocksCleared())

    def report_hit(self, request: Any, tokens: int) -> None:
        self._catch_up()
        for group in sorted(self._groups.cached, key=lambda group: group.place):
            self._events.append(self._stored(request, group, 0, tokens // group.block_size))

    def _catch_up(self, inserted_by: Any = None) -> None:
        for cached, column, start, blocks, on_host in _internal.take_changes(self._cache):
            group = self._groups.cached[column]
            if on_host and cached:
                self._copied(blocks, on_host)
            elif on_host:
                gone = [self._on_host.pop(block) for block in reversed(on_host)]
                self._events.append(_vllm.BlockRemoved(gone, _vllm.MEDIUM_CPU, group.place))
            elif cached:
                if group in self._groups.states:  # the cache counts those in its own pages
                    start = (start + 1) * self._groups.page // group.block_size - 1
                event = self._stored(inserted_by, group, start, start + len(blocks))
                self._told.update((block, (event, at)) for at, block in enumerate(blocks))
                self._events.append(event)
            else:
                gone = [event.block_hashes[at] for event, at in map(self._told.pop, blocks[::-1])]
                self._events.append(_vllm.BlockRemoved(gone, _vllm.MEDIUM_GPU, group.place))

    def _copied(self, blocks: list[int], on_host: list[int]) -> None:
        """Says of the host what was said of these blocks. Their request may have ended."""
        told = [self._told[block] for block in blocks]
        self._on_host.update(zip(on_host, (e.block_hashes[at] for e, at in told), strict=True))
        for _, alike in itertools.groupby(told, key=lambda each: id(each[0])):
            (whole, first), *rest = alike
            part, stop, size = copy.copy(whole), first + 1 + len(rest), whole.block_size
            part.medium = _vllm.MEDIUM_CPU
            part.token_ids = whole.token_ids[first * size : stop * size]
            if first:
                part.parent_block_hash = whole.block_hashes[first - 1]
            for name in "block_hashes", "extra_keys", "lookahead_token_ids":
                if each := getattr(whole, name):
                    setattr(part, name, each[first:stop])
            self._events.append(part)

    def _stored(self, request: Any, group: Group, first: int, stop: int) -> Any:
        size, ahead, lora = group.block_size, self._groups.lookahead, request.lora_request
        ends, tokens = range((first + 1) * size, stop * size + 1, size), request.all_token_ids
        extra_keys, item = [], 0
        for end in ends:
            if ahead:
                keys, item = _vllm.generate_lookahead_block_hash_extra_keys(
                    request, end - size, end, end + ahead, item
                )
            else:
                keys, item = _vllm.generate_block_hash_extra_keys(request, end - size, end, item)
            extra_keys.append(keys)
        return _vllm.BlockStored(
            block_hashes=[self._hash(request, end) for end in ends],
            parent_block_hash=self._hash(request, first * size) if first else None,
            token_ids=tokens[first * size : stop * size],
            block_size=size,
            lora_id=lora.adapter_id if lora else None,
            medium=_vllm.MEDIUM_GPU,
            lora_name=lora.name if lora else None,
            extra_keys=_vllm.to_event_extra_keys(extra_keys),
            group_idx=group.place,
            kv_cache_spec_kind=self._kinds[group.place],
            kv_cache_spec_sliding_window=getattr(group.params, "sliding_window", None),
            session_id=request.session_id,
            lookahead_token_ids=[tokens[end : end + ahead] for end in ends] if ahead else None,
        )

    def _hash(self, request: Any, tokens: int) -> Any:
        """A block's is that of its last hashed part, which covers all before it."""
        theirs = request.block_hashes[tokens // self._groups.hash_page - 1]
        return _vllm.maybe_convert_block_hash(theirs)
