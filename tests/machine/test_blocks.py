"""Pools over one range of blocks, in any order of calls, under each of the cache's options.

A block holds a hash of every id up to its end, so no model of what is cached is needed.
"""

import contextlib

from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from machine.base import pick, picks
from machine.test_machine import SETTINGS
from rigs.sharing import hashes

import kvpool

GROUPS = {
    "full": {"page_size": 4},
    "fine": {"page_size": 2},
    "window": {"page_size": 2, "window": 5},
    "chunked": {"page_size": 4, "chunk": 8},
}
STEP = 4


def first_read(group, tokens):
    window, chunk = group.get("window"), group.get("chunk")
    start = max(tokens - window, 0) if window else tokens // chunk * chunk if chunk else 0
    return start // group["page_size"]


class Groups(RuleBasedStateMachine):
    @initialize(
        names=st.sets(st.sampled_from(list(GROUPS)), min_size=1).map(sorted),
        states=st.integers(0, 2),
        count=st.integers(8, 60),
        replace_idle=st.booleans(),
    )
    def start(self, names, states, count, replace_idle):
        self.ledger, self.names = kvpool.Ledger(), names
        self.blocks = kvpool.Blocks(self.ledger, count)
        kv = [self.blocks.kv_pool(name, **GROUPS[name]) for name in names]
        self.states = [self.blocks.state_pool(f"state {i}") for i in range(states)]
        options = {"page_size": STEP, "lend_checkpoints": True, "replace_idle": replace_idle}
        self.cache = kvpool.PrefixCache(*kv, *self.states, **options)
        self.memory, self.running, self.pins, self.number = {}, [], [], 0

    @rule(parts_at=st.sampled_from([0, 6, 12, 17]), steps=st.integers(0, 6), stays=st.booleans())
    def admit(self, parts_at, steps, stays):
        ids = [parts_at if at >= parts_at else -1 for at in range(25)]
        self.number += 1
        owner, probe = self.ledger.owner(self.number), self.cache.probe(ids)
        before = self.blocks.available
        if sum(probe.needs) > before:
            return owner.close()
        leases = list(self.cache.match(owner, ids))
        assert {lease.committed for lease in leases} == {probe.tokens}
        assert before - self.blocks.available == sum(probe.needs)
        self.running.append((leases, ids))
        self.every_request_reads_its_own_tokens()
        for _ in range(steps):
            self.step(-1, "all")
        return None if stays else self.end(-1, under_a_pin=False)

    @precondition(lambda self: self.running)
    @rule(which=picks, windows=st.sampled_from(["all", "last", "none"]))
    def step(self, which, windows):
        """A pass reads each state from one block and writes it to another."""
        leases, ids = pick(self.running, which)
        seqs, done = leases[: len(self.names)], leases[0].committed
        if (end := done + STEP) >= len(ids):
            return
        with contextlib.suppress(kvpool.PoolExhaustedError):
            self.ledger.extend(seqs, end - seqs[0].tokens)
            states, sums = self.ledger.alloc(seqs[0].owner, *self.states), hashes(ids)
            self.ledger.extend(states, end)
            for seq in seqs:
                size = seq.pool.page_size
                for page in range(done // size, end // size):
                    self.memory[seq.pages[page]] = seq.pool.name, sums[(page + 1) * size - 1]
            self.memory |= {state.slot: (state.pool.name, sums[end - 1]) for state in states}
            for lease in *seqs, *states:
                lease.commit()
            self.cache.insert(seqs, ids[done:end], start=done, checkpoint=states, windows=windows)
            for state in leases[len(seqs) :]:
                state.release()
            leases[len(seqs) :] = states

    @precondition(lambda self: self.running)
    @rule(which=picks, under_a_pin=st.booleans())
    def end(self, which, under_a_pin):
        owner = self.running.pop(which % len(self.running))[0][0].owner
        if under_a_pin:
            self.pins.append(self.ledger.pin([owner], "late"))
        owner.retire()

    @rule()
    def unpin(self):
        while self.pins:
            self.pins.pop().release()

    @invariant()
    def every_request_reads_its_own_tokens(self):
        self.ledger.audit()
        for leases, ids in self.running:
            sums, done = hashes(ids), leases[0].committed
            for name, seq in zip(self.names, leases, strict=False):
                size = seq.pool.page_size
                for page in range(first_read(GROUPS[name], done), done // size):
                    assert self.memory[seq.pages[page]] == (name, sums[(page + 1) * size - 1])
            for state in leases[len(self.names) :] if done else ():
                assert self.memory[state.slot] == (state.pool.name, sums[done - 1])

    def teardown(self):
        if hasattr(self, "blocks"):
            self.unpin()
            while self.running:
                self.end(0, under_a_pin=False)
            assert self.blocks.available == self.blocks.usage().capacity


def test_any_order_of_calls_reads_the_right_blocks():
    run_state_machine_as_test(Groups, settings=SETTINGS)
