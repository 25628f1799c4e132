"""A worker that follows what every block holds, and a server that runs it.

It sees only the plans, as a real worker does. A token's KV, and a state, is a stamp: a hash of the
salt and all the tokens so far. Each plan runs as late as it could, so that whatever a connector
writes meanwhile lands first.
"""

import random

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from tools.engines.vllm.rig.server import Server


class Text:
    """A request's true tokens. The model's next token depends on all of them."""

    def __init__(self, request):
        self.stamps = [
            hash((request.cache_salt, request.lora_request and request.lora_request.lora_name))
        ]
        self.tokens = []
        for token in request.prompt_token_ids:
            self._add(token)

    def _add(self, token):
        self.tokens.append(token)
        self.stamps.append(hash((self.stamps[-1], token)))

    def upto(self, length):
        while len(self.tokens) < length:
            self._add(10 + self.stamps[-1] % 3)
        return self


class Memory:
    def __init__(self, scheduler):
        self.specs = [group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups]
        self.shift = scheduler.num_hash_lookahead_tokens  # a draft's KV has seen the next token
        self.blocks = {}

    def kv(self, group, text, start, stop):
        stamps = text.upto(stop + self.shift).stamps
        return [(group, stamp) for stamp in stamps[start + 1 + self.shift : stop + 1 + self.shift]]

    def write(self, group, table, start, values):
        size = self.specs[group].block_size
        for at, value in enumerate(values, start):
            assert table[at // size], "a write to the null block"
            block = self.blocks.get(table[at // size])
            if not isinstance(block, list) or len(block) != size:
                block = self.blocks[table[at // size]] = [None] * size
            block[at % size] = value

    def window_start(self, group, tokens):
        window = self.specs[group].sliding_window
        return max(tokens - window + 1, 0) if window else 0

    def has(self, group, table, text, start, stop):
        size, found = self.specs[group].block_size, []
        for id in table[start // size : -(-stop // size)]:
            block = self.blocks.get(id)
            found += block if isinstance(block, list) else [None] * size
        return found[start % size :][: stop - start] == self.kv(group, text, start, stop)

    def column(self, group, tokens):
        spec = self.specs[group]
        return (tokens - 1) // spec.block_size if spec.mamba_cache_mode == "align" else 0

    def is_state(self, group):
        return isinstance(self.specs[group], specs.MambaSpec)

    def state(self, group, text, tokens):
        return group, text.upto(tokens).stamps[tokens]


class Row:
    """What the worker knows of a request since it was last admitted."""

    def __init__(self, text, tables, computed):
        self.text, self.tables, self.valid = text, [list(table) for table in tables], computed
        self.columns = {}  # where each state group's state is
        self.damaged = False  # by a load that failed, until the scheduler has heard of it


class CheckedServer(Server):
    def __init__(self, *args, accepts=0.7, **options):
        super().__init__(*args, **options)
        self.memory, self.texts, self.rows = Memory(self.scheduler), {}, {}
        self.draw, self.accepts = random.Random(0), accepts
        self.hits = self.accepted = self.preemptions = 0
        if self.connector:
            self.connector.server = self

    def submit(self, id, *args, **fields):
        super().submit(id, *args, **fields)
        self.texts[id] = Text(self.requests[-1])

    def step(self):
        plan = self.scheduler.schedule()
        self.preemptions += len(plan.preempted_req_ids or ())
        self.in_flight.append((plan, self._read(plan), None))
        outputs = []
        while self.in_flight and (
            len(self.in_flight) >= self.depth or not plan.num_scheduled_tokens
        ):
            outputs += self._complete(*self.in_flight.popleft())
        return plan, outputs

    def _read(self, plan):
        starts, cached = {}, plan.scheduled_cached_reqs
        for new in plan.scheduled_new_reqs:
            self.rows[new.req_id] = Row(
                self.texts[new.req_id], new.block_ids, new.num_computed_tokens
            )
            starts[new.req_id] = new.num_computed_tokens
            self.hits += new.num_computed_tokens
        for id, tables, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            starts[id] = start
            if id in cached.resumed_req_ids:
                self.rows[id] = Row(self.texts[id], tables, start)
            elif tables:
                for table, more in zip(self.rows[id].tables, tables, strict=True):
                    table += more
        work = []
        for id, count in plan.num_scheduled_tokens.items():
            row, request = self.rows[id], self.scheduler.requests[id]
            held = {block for table in self.manager.get_block_ids(id) for block in table} - {0}
            # A block that it no longer holds reads as the null block.
            tables = [[block * (block in held) for block in table] for table in row.tables]
            drafts = len(plan.scheduled_spec_decode_tokens.get(id, ()))
            work.append((id, row, tables, starts[id], count, drafts, not request.is_prefill_chunk))
        return work

    def _complete(self, plan, work, _):
        connector = self.connector and self.network_up and self.connector.progress(plan)
        for block in plan.new_block_ids_to_zero or ():
            self.memory.blocks.pop(block, None)
        passes = [self._begin(*item) for item in work]
        for each in passes:  # in each layer, all write before any reads
            next(each)
        sampled = [next(each) for each in passes]
        ids = [id for id, *_ in work]
        result = ModelRunnerOutput(
            ids, {id: n for n, id in enumerate(ids)}, sampled, kv_connector_output=connector or None
        )
        clients = self.scheduler.update_from_output(plan, result).values()
        if (
            drafts := self.scheduler.num_spec_tokens
        ) and not self.scheduler.scheduler_config.async_scheduling:
            self.scheduler.update_draft_token_ids(DraftTokenIds(ids, [[9] * drafts for _ in ids]))
        return [
            (o.request_id, o.new_token_ids, o.finish_reason) for c in clients for o in c.outputs
        ]

    def _begin(self, id, row, tables, start, count, drafts, samples):
        memory, text = self.memory, row.text
        if start < row.valid:  # it was sent back to what a failed load lacked
            row.damaged = False
        start = min(start, row.valid)  # the scheduler hopes that all drafts in flight are accepted
        accepted = 0
        while accepted < drafts and self.draw.random() < self.accepts:
            accepted += 1
        self.accepted += accepted
        end, row.valid = start + count, start + count - drafts + accepted
        valid = row.valid
        for group, table in enumerate(tables):
            if memory.is_state(group):
                self._check_state(id, row, group, table, start)
            else:
                memory.write(
                    group,
                    table,
                    start,
                    memory.kv(group, text, start, valid) + [None] * (end - valid),
                )
        yield
        for group, table in enumerate(tables):
            if memory.is_state(group):
                self._write_states(row, group, table, start, valid, end, drafts)
            elif not row.damaged:
                first = memory.window_start(group, start)
                assert memory.has(group, table, text, first, valid), (
                    f"{id} read wrong KV in group {group}"
                )
        yield text.upto(valid + 1).tokens[valid - accepted : valid + 1] if samples else []

    def _check_state(self, id, row, group, table, start):
        memory = self.memory
        if start and not row.damaged:
            block = table[row.columns.get(group, memory.column(group, start))]
            assert memory.blocks.get(block) == memory.state(group, row.text, start), (
                f"{id} read a wrong state"
            )

    def _write_states(self, row, group, table, start, valid, end, drafts):
        memory, spec = self.memory, self.memory.specs[group]
        column = row.columns[group] = memory.column(group, end)
        written = {column + 1 + n: None for n in range(drafts)}
        boundary = valid // spec.block_size * spec.block_size
        inside = spec.num_prefill_checkpoint_blocks and column and table[column - 1]
        if spec.mamba_cache_mode == "align" and start < boundary and (drafts or inside):
            # After drafts, the worker leaves the state of a boundary that they passed.
            at = boundary if drafts else column * spec.block_size
            written[memory.column(group, at)] = memory.state(group, row.text, at)
        written[column] = memory.state(group, row.text, valid)
        for at, state in written.items():
            assert table[at], "a state was written to the null block"
            memory.blocks[table[at]] = state
