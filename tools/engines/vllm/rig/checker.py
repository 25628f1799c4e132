"""A worker that checks every read against what the blocks hold, and a server that runs it.

It sees only the plans, as a real worker does. Each plan runs as late as it could, so that whatever
a connector writes meanwhile lands first.
"""

import copy
import random

from vllm.v1.outputs import DraftTokenIds

from tools.engines.vllm.rig.host import Host
from tools.engines.vllm.rig.memory import Memory, Text
from tools.engines.vllm.rig.server import Server


class Row:
    """What the worker knows of a request since it was last admitted."""

    def __init__(self, text, new, replayed):
        self.text, self.tables = text, [list(table) for table in new.block_ids]
        self.first = self.valid = new.num_computed_tokens
        self.replay_start = new.replay_start
        self.replay_end = new.replay_start and new.replay_start + replayed
        self.columns = {}  # where each state group's state is
        self.has_run = False
        self.damaged = False  # by a load that failed


class Pass:
    """One request's share of a step. In each layer, all read their states before any writes."""

    def __init__(self, server, plan, id):
        row, request = server.rows[id], server.scheduler.requests[id]
        self.memory, self.id, self.row, self.text = server.memory, id, row, row.text
        held = {block for table in server.manager.get_block_ids(id) for block in table}
        # A block that it no longer holds reads as the null block.
        self.tables = [[block * (block in held) for block in table] for table in row.tables]
        self.count, self.samples = plan.num_scheduled_tokens[id], not request.is_prefill_chunk
        self.drafts = len(plan.scheduled_spec_decode_tokens.get(id, ()))
        orders = (plan.mamba_prefill_checkpoints or {}).items()
        self.checkpoints = {group: each[id] for group, each in orders if id in each}
        self.checks = server.checks_reads
        self.lookahead, self.max_len = server.scheduler.num_lookahead_tokens, server.max_len

    def begin(self, accepted):
        """The worker counts the tokens itself: the scheduler hopes that all drafts are accepted."""
        self.start, self.accepted, self.row.has_run = self.row.valid, accepted, True
        self.end = self.start + self.count
        self.valid = self.row.valid = self.end - self.drafts + accepted

    def read_early(self, group):
        memory, row, start, table = self.memory, self.row, self.start, self.tables[group]
        if memory.is_state(group) and start:
            block = table[row.columns.get(group, memory.column(group, start))]
            self._expect(memory.blocks.get(block) == self._state(group, start), "a wrong state")
        elif memory.is_ring(group):
            # A hit ends where the ring is empty. A loaded one may have the last token already.
            if start > row.first or start % memory.groups[group].block_size:
                right = self._state(group, start), self._state(group, start + 1)
                self._expect(memory.blocks.get(table[0]) in right, "a wrong ring")
        elif not getattr(memory.params[group], "same_step_hits", True):
            self._read_kv(group, start)

    def write(self, group):
        memory, table = self.memory, self.tables[group]
        if memory.is_state(group):
            self._write_states(group, table)
        elif memory.is_ring(group):
            (block,) = table
            assert block, "a ring is the null block"
            memory.blocks[block] = self._state(group, self.valid)
        else:
            # A replay leaves the cached KV alone.
            start = max(self.start, self.row.replay_end * memory.groups[group].prefix_cacheable)
            unsure = min(self.end + self.lookahead, self.max_len) - self.valid
            values = memory.kv(group, self.text, start, self.valid) + [None] * unsure
            if start < self.valid and self.checks:
                memory.write(group, table, start, values, self._needed_from(group))

    def read(self, group):
        if not self.memory.is_state(group) and not self.memory.is_ring(group):
            self._read_kv(group, self.valid)

    def sampled(self):
        tokens = self.text.upto(self.valid + 1).tokens
        return tokens[self.valid - self.accepted : self.valid + 1] if self.samples else []

    def _needed_from(self, group):
        memory, row = self.memory, self.row
        if memory.is_drafters(group):  # it attends only from past the pass's last token
            return memory.window_start(group, self.valid)
        first = memory.window_start(group, self.start)
        if memory.groups[group].prefix_replay_tokens:
            return max(first, row.replay_start)
        return max(first, memory.window_start(group, row.replay_end))

    def _read_kv(self, group, stop):
        if self.memory.is_drafters(group) and not self.samples:
            return
        right = self.memory.has(
            group, self.tables[group], self.text, self._needed_from(group), stop
        )
        self._expect(right, f"wrong KV in group {group}")

    def _write_states(self, group, table):
        memory, size = self.memory, self.memory.groups[group].block_size
        column, certain = memory.column(group, self.end), self.end - self.drafts
        written = {
            column + n: self._state(group, certain + n) if n <= self.accepted else None
            for n in range(self.drafts + 1)
        }
        self.row.columns[group] = column + self.accepted
        boundary = self.valid // size * size
        if memory.params[group].enable_prefix_caching and boundary >= certain:
            written[boundary // size - 1] = self._state(group, boundary)
            if boundary // size - 1 == column:
                self.row.columns[group] = column
        for at, state in written.items():
            assert table[at], "a state was written to the null block"
            memory.blocks[table[at]] = state
        if group in self.checkpoints:
            offset, block = self.checkpoints[group]
            alignment = memory.params[group].prefill_checkpoint_alignment
            assert 0 < offset < self.count and offset % alignment == 0, "no kernel can save that"  # noqa: PT018
            memory.blocks[block] = self._state(group, self.start + offset)

    def _state(self, group, tokens):
        return self.memory.state(group, self.text, tokens)

    def _expect(self, right, otherwise):
        assert right or self.row.damaged or not self.checks, f"{self.id} read {otherwise}"


class CheckedServer(Server):
    def __init__(self, *args, accepts=0.7, **options):
        super().__init__(*args, **options)
        self.memory, self.texts, self.rows = Memory(self.scheduler), {}, {}
        self.draw, self.accepts, self.checks_reads = random.Random(0), accepts, True
        self.hits = self.accepted = self.preemptions = self.prefilled = 0
        self.started, self.answered = {}, {}  # by id: its latest hit, and its tokens
        self.reached, self.computed_twice = {}, 0
        self.host, self.runs_copies = None, True
        if host_blocks := self.core.model_executor.host_blocks:
            self.host = Host(self.memory, self.scheduler.kv_cache_config.num_blocks, host_blocks)
        if self.connector:
            self.connector.server = self

    def submit(self, id, *args, **fields):
        super().submit(id, *args, **fields)
        self.texts[id], self.answered[id] = Text(self.requests[-1]), []

    def step(self):
        plan = self.schedule()
        self.preemptions += len(plan.preempted_req_ids or ())
        self.in_flight.append((plan, self._take(plan)))
        outputs = []
        while self.in_flight and (
            len(self.in_flight) >= self.depth or not plan.num_scheduled_tokens
        ):
            outputs += self.complete_one()
        return plan, outputs

    def complete_one(self):
        outputs = self._complete(*self.in_flight.popleft())
        for id, tokens, _ in outputs:
            self.answered[id] += tokens
        return outputs

    def is_waited_for(self, loading):
        """Whether a worker would hold back a connector's load for a copy that has yet to run."""
        for plan, _ in self.in_flight:
            if loading in plan.kv_connector_metadata.started:
                copies = getattr(plan, "kvpool_copies", None)
                return bool(copies and copies.before_a_transfer)
        return False

    def wrong_answers(self):
        return [
            id
            for request in self.requests
            if (answer := self.answered[id := request.request_id])
            != self.texts[id].tokens[request.num_prompt_tokens :][: len(answer)]
        ]

    def _take(self, plan):
        for new in plan.scheduled_new_reqs:
            row = Row(self.texts[new.req_id], new, self.scheduler.prefix_replay_tokens)
            self.rows[new.req_id], self.started[new.req_id] = row, max(row.first, row.replay_end)
            self.hits += self.started[new.req_id]
        cached = plan.scheduled_cached_reqs
        for id, tables in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, more in zip(self.rows[id].tables, tables or (), strict=bool(tables)):
                table += more
        passes = [Pass(self, plan, id) for id in plan.num_scheduled_tokens]
        self.prefilled += sum(each.count for each in passes if each.count > 1 + each.drafts)
        return passes

    def _complete(self, plan, passes):
        blocks = self.memory.blocks
        copies = self.runs_copies and getattr(plan, "kvpool_copies", None)
        if copies and copies.before_a_transfer:
            self.host.run(copies.plan)
        from_connector = self.connector and self.network_up and self.connector.progress(plan)
        if copies and not copies.before_a_transfer:
            self.host.run(copies.plan)
        for block in plan.new_block_ids_to_zero or ():
            blocks.pop(block, None)
        for source, target in plan.kv_cache_block_copies or ():
            blocks[target] = copy.copy(blocks.get(source))
        if self.connector and self.network_up:
            self.connector.load_in_step(plan, passes, from_connector)
        for each in passes:
            accepted = 0
            while accepted < each.drafts and self.draw.random() < self.accepts:
                accepted += 1
            self.accepted += accepted
            each.begin(accepted)
            reached = self.reached.get(each.id, 0)
            self.computed_twice += max(min(reached, each.valid) - each.start, 0)
            self.reached[each.id] = max(reached, each.valid)
        for phase in Pass.read_early, Pass.write, Pass.read:
            for each in passes:
                for group in range(len(each.tables)):
                    phase(each, group)
        ids, sampled = [each.id for each in passes], [each.sampled() for each in passes]
        outputs = self.update(plan, ids, sampled, from_connector or None)
        drafts = self.scheduler.num_spec_tokens
        if drafts and not self.scheduler.scheduler_config.async_scheduling:
            running = {request.request_id for request in self.scheduler.running}
            ids = [
                p.id for p in passes if p.samples and p.id in running and p.row is self.rows[p.id]
            ]
            self.scheduler.update_draft_token_ids(DraftTokenIds(ids, [[9] * drafts for _ in ids]))
        return outputs
