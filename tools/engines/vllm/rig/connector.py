"""A KV connector that moves nothing, and holds blocks in each of the ways that real ones do."""

import copy
import random
from collections import Counter

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.outputs import KVConnectorOutput


def several(*configs):
    """vLLM's MultiConnector, of these."""
    fields = "kv_connector", "kv_role", "kv_connector_extra_config"
    each = [{field: getattr(config, field) for field in fields} for config in configs]
    return KVTransferConfig(
        "MultiConnector", kv_role="kv_both", kv_connector_extra_config={"connectors": each}
    )


class Nothing(KVConnectorMetadata):
    pass


class SlowConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.draw = random.Random(0)
        self.ways = ["send", "offload", "neither"]
        self.loads = 0.3  # the share of new requests whose prompts come from a peer
        self.sending, self.loading, self.offloading = [], [], []

    def bind_gpu_block_pool(self, gpu_block_pool):
        self.pool = gpu_block_pool

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        remote = (request.num_prompt_tokens - 1) // 64 * 64
        if num_computed_tokens or not remote or self.draw.random() >= self.loads:
            return 0, False
        return remote, True

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.loading.append(request.request_id)

    def request_finished_all_groups(self, request, block_ids):
        if request.request_id in self.loading:
            return False, None
        way = self.draw.choice(self.ways)
        if way == "send":
            self.sending.append(request.request_id)
        elif way == "offload":
            blocks = [self.pool.blocks[id] for group in block_ids for id in group]
            self.pool.touch(blocks)
            self.offloading.append(blocks)
        return way == "send", None

    def progress(self):
        """Ends the oldest transfer of some kinds."""
        sent, loaded, offloaded = (
            [queue.pop(0)] if queue and self.draw.random() < 0.4 else []
            for queue in (self.sending, self.loading, self.offloading)
        )
        for blocks in offloaded:
            self.pool.free_blocks(block for block in reversed(blocks))
        return KVConnectorOutput(finished_sending=set(sent), finished_recving=set(loaded))

    def has_pending_push_work(self):
        return bool(self.offloading)

    def build_connector_meta(self, scheduler_output):
        return Nothing()

    def start_load_kv(self, *args, **kwargs):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv


class IdsConnector(SlowConnector):
    """Reads only block ids, as NIXL's does. It moves a CheckedServer's stamps late, or fails."""

    bind_gpu_block_pool = KVConnectorBase_V1.bind_gpu_block_pool

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.ways, self.failures, self.at_once = ["send", "neither"], 0.3, 0.3
        self.promised, self.in_step, self.started, self.seen = {}, [], [], Counter()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        memory = self.server.memory
        has_states = any(map(memory.is_state, range(len(memory.groups))))
        # vLLM can hear of a failure inside a step only if there is one group.
        at_once = len(memory.groups) == 1 and not has_states and self.draw.random() < self.at_once
        # A state cannot compute its last token again.
        remote = request.num_prompt_tokens - (at_once or has_states or self.draw.random() < 0.5)
        if (
            remote <= num_computed_tokens
            or request.num_preemptions
            or self.draw.random() >= self.loads
        ):
            return 0, False
        self.promised[request.request_id] = num_computed_tokens, at_once
        return remote - num_computed_tokens, not at_once

    def get_loaded_kv_cache_group_ids(self, request):
        """Like a peer, it has every group. Like a store, it lacks windows that can be replayed."""
        replays = self.server.scheduler.prefix_replay_tokens and request.num_prompt_tokens % 2
        groups = enumerate(self.server.memory.groups)
        return tuple(n for n, group in groups if group.prefix_cacheable or not replays)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            start, at_once = self.promised.pop(request.request_id)
            tables, loaded = blocks.get_block_ids(), self.get_loaded_kv_cache_group_ids(request)
            tables = {group: tables[group] for group in loaded}
            # NIXL writes to these and to no others.
            unhashed = None if at_once else blocks.get_unhashed_block_ids_all_groups()
            load = request.request_id, tables, unhashed, start, start + num_external_tokens
            (self.in_step if at_once else self.loading).append(load)
            self.started.append(request.request_id)

    def build_connector_meta(self, scheduler_output):
        meta = Nothing()
        meta.loads, self.in_step = self.in_step, []
        meta.started, self.started = self.started, []
        return meta

    def request_finished_all_groups(self, request, block_ids):
        id, tokens = request.request_id, request.num_computed_tokens - request.num_in_flight_tokens
        row = self.server.rows.get(id)
        if (
            not row
            or row.damaged
            or not request.num_output_tokens
            or tokens <= 0
            or self.draw.choice(self.ways) != "send"
        ):
            return False, None
        # A peer that gets a whole prompt computes its last token again.
        again = request.max_tokens == 1
        self.sending.append((id, block_ids, row, min(tokens, request.num_tokens - 1), again))
        return True, None

    def progress(self, plan):
        output = KVConnectorOutput(finished_sending=set(), finished_recving=set())
        may_land = self.loading and not self.server.is_waited_for(self.loading[0][0])
        if may_land and self.draw.random() < 0.4:
            output.finished_recving.add(self.loading[0][0])
            self._load(output, *self.loading.pop(0))
        # Only an abort ends a request before its first pass. No peer is told of that, so its own
        # worker starts the send, in a later step.
        if self.sending and self.sending[0][2].has_run and self.draw.random() < 0.4:
            output.finished_sending.add(self.sending[0][0])
            self._send(*self.sending.pop(0))
        return output

    def load_in_step(self, plan, passes, output):
        for load in plan.kv_connector_metadata.loads:
            if not self._load(output, *load):
                next(each for each in passes if each.id == load[0]).row.damaged = True

    def _load(self, output, id, tables, unhashed, start, stop):
        memory, text = self.server.memory, self.server.texts[id]
        fails = self.draw.random() < self.failures
        by_block = len(memory.groups) == 1 and not memory.is_state(0)
        self.seen["failed load" if fails else "load"] += 1
        for group, table in tables.items():
            if unhashed:
                table = [block * (block in unhashed[group]) for block in table]
            if memory.is_state(group) or memory.is_ring(group):
                block = table[memory.column(group, stop) if memory.is_state(group) else 0]
                assert block, "a load into the null block"
                memory.blocks[block] = not fails and memory.state(group, text, stop)
                continue
            size = memory.groups[group].block_size
            first = next((at for at, block in enumerate(table) if block), len(table)) * size
            first = max(first, start * memory.groups[group].prefix_cacheable)
            if first >= stop:
                fails = fails and not by_block
                continue
            bad = max(self.draw.randrange(first, stop) // size * size, first) if fails else stop
            values = memory.kv(group, text, first, bad) + [None] * (stop - bad)
            memory.write(group, table, first, values)
            if fails and by_block:
                output.invalid_block_ids.add(table[bad // size])
        if fails and not by_block:
            output.failed_recving.add(id)
        return not fails

    def _send(self, id, tables, row, tokens, again):
        memory = self.server.memory
        self.seen["send"] += 1
        for group, table in enumerate(tables if self.server.checks_reads else ()):
            if memory.is_state(group) or memory.is_ring(group) or memory.is_drafters(group):
                continue
            first = memory.window_start(group, tokens - again)
            first = max(first, memory.window_start(group, max(row.first, row.replay_end)))
            assert memory.has(group, table, row.text, first, tokens), f"{id} sent wrong KV"


class HoldingConnector(IdsConnector):
    """Also stores as Mooncake's does: it holds a request's blocks by id for each of its chunks,
    and each checkpoint that it is offered. They must not change until it frees them."""

    bind_gpu_block_pool = SlowConnector.bind_gpu_block_pool

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.at_once, self.ends = 0, 0.15  # the second is each store's chance to end in a step
        self.storing, self.to_store, self.holds = [], [], 0

    def build_connector_meta(self, scheduler_output):
        state, scheduler = scheduler_output.kv_connector_block_state, self.server.scheduler
        for id, count in scheduler_output.num_scheduled_tokens.items():
            request = scheduler.requests[id]
            if (start := request.num_computed_tokens) < request.num_prompt_tokens:
                end = min(start + count, request.num_prompt_tokens)
                self._hold_pages(state.get_block_ids(id), end)
        for id, offers in state.boundary_state_offloads.items():
            for group, block, tokens in offers:
                self.seen["checkpoint"] += 1
                self._hold({block: self.server.memory.state(group, self.server.texts[id], tokens)})
        meta = super().build_connector_meta(scheduler_output)
        meta.stores, self.to_store = self.to_store, []
        return meta

    def request_finished_all_groups(self, request, block_ids):
        if request.num_output_tokens and self.draw.random() < 0.5:
            done = request.num_computed_tokens - request.num_in_flight_tokens
            self._hold_pages(block_ids, min(done, request.num_tokens - 1))
        return super().request_finished_all_groups(request, block_ids)

    def has_pending_push_work(self):
        return bool(self.holds)

    def progress(self, plan):
        """A store may read its blocks from the end of its step's pass."""
        blocks = self.server.memory.blocks
        for store in self.storing:
            for id, content in store.items():
                if content is ...:
                    store[id] = content = copy.copy(blocks.get(id))
                assert blocks.get(id) == content, f"block {id} changed while a connector held it"
        output, storing, self.storing = super().progress(plan), self.storing, []
        output.kv_connector_worker_meta = ended = []
        for store in storing:
            (ended if self.draw.random() < self.ends else self.storing).append(store)
        self.storing += plan.kv_connector_metadata.stores
        return output

    def update_connector_output(self, connector_output):
        for store in connector_output.kv_connector_worker_meta:
            self.holds -= 1
            self.pool.free_blocks(self.pool.blocks[id] for id in reversed(store))

    def _hold_pages(self, tables, tokens):
        memory = self.server.memory
        whole = [
            table[: max(tokens - memory.shift, 0) // memory.groups[group].block_size]
            for group, table in enumerate(tables)
            if memory.groups[group].prefix_cacheable and not memory.is_state(group)
        ]
        self._hold({id: ... for table in whole for id in table if id})

    def _hold(self, store):
        if store:
            self.seen["store"] += 1
            self.holds += 1
            self.pool.touch([self.pool.blocks[id] for id in store])
            self.to_store.append(store)
