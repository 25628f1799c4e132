"""A KV connector that moves nothing, and holds blocks in each of the ways that real ones do."""

import random
from collections import Counter

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.outputs import KVConnectorOutput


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
        self.promised, self.in_step, self.seen = {}, [], Counter()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        memory = self.server.memory
        simple = len(memory.specs) == 1 and not self.server.scheduler.num_spec_tokens
        at_once = simple and self.draw.random() < self.at_once
        remote = request.num_prompt_tokens - (at_once or self.draw.random() < 0.5 or not simple)
        if (
            remote <= num_computed_tokens
            or request.num_preemptions
            or self.draw.random() >= self.loads
        ):
            return 0, False
        self.promised[request.request_id] = num_computed_tokens, remote, at_once
        return remote - num_computed_tokens, not at_once

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            start, stop, at_once = self.promised.pop(request.request_id)
            load = request.request_id, blocks.get_block_ids(), start, stop
            unhashed = blocks.get_unhashed_block_ids_all_groups()
            assert at_once or all(map(len, unhashed))
            (self.in_step if at_once else self.loading).append(load)

    def build_connector_meta(self, scheduler_output):
        meta = Nothing()
        meta.loads, self.in_step = self.in_step, []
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
        self.sending.append((id, block_ids, min(tokens, request.num_tokens - 1)))
        return True, None

    def progress(self, plan):
        output = KVConnectorOutput(finished_sending=set(), finished_recving=set())
        for load in plan.kv_connector_metadata.loads:
            if not self._load(output, *load):
                self.server.rows[load[0]].damaged = True
        if self.loading and self.draw.random() < 0.4:
            output.finished_recving.add(self.loading[0][0])
            self._load(output, *self.loading.pop(0))
        if self.sending and self.draw.random() < 0.4:
            output.finished_sending.add(self.sending[0][0])
            self._send(*self.sending.pop(0))
        return output

    def _load(self, output, id, tables, start, stop):
        memory, text = self.server.memory, self.server.texts[id]
        fails = self.draw.random() < self.failures
        self.seen["failed load" if fails else "load"] += 1
        for group, table in enumerate(tables):
            if memory.is_state(group):
                memory.blocks[table[memory.column(group, stop)]] = not fails and memory.state(
                    group, text, stop
                )
                continue
            size = memory.specs[group].block_size
            first = max(start, next(i for i, block in enumerate(table) if block) * size)
            bad = self.draw.randrange(first, stop) // size * size if fails else stop
            bad = max(bad, first)
            memory.write(
                group, table, first, memory.kv(group, text, first, bad) + [None] * (stop - bad)
            )
            if fails and len(tables) == 1:
                output.invalid_block_ids.add(table[bad // size])
        if fails and len(tables) > 1:
            output.failed_recving.add(id)
        return not fails

    def _send(self, id, tables, tokens):
        memory, text = self.server.memory, self.server.texts[id]
        self.seen["send"] += 1
        for group, table in enumerate(tables):
            if not memory.is_state(group):
                first = memory.window_start(group, tokens + 1)
                assert memory.has(group, table, text, first, tokens), f"{id} sent wrong KV"
