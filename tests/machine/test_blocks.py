"""One Blocks and its workers' bytes, in any order of calls, under each of the cache's options.

A block holds a hash of every id up to its last token, so no model of what is cached is needed.
Calls only book work. `launch` takes the plan, and then runs the passes that were scheduled with it.
"""

import contextlib
import dataclasses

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
from rigs.sharing import hashes, teach
from rigs.workers import Workers

import kvpool

GROUPS = {
    "full": {"page_size": 4},
    "fine": {"page_size": 2},
    "window": {"page_size": 2, "window": 5},
    "chunked": {"page_size": 4, "chunk": 8},
}
PAGE, LONGEST = 4, 25
short = contextlib.suppress(kvpool.PoolExhaustedError)


def first_read(pool, tokens):
    window, chunk = GROUPS[pool.name].get("window"), GROUPS[pool.name].get("chunk")
    start = max(tokens - window, 0) if window else tokens // chunk * chunk if chunk else 0
    return start // pool.page_size


@dataclasses.dataclass(eq=False)
class Request:
    owner: kvpool.Owner
    ids: list
    leases: list
    done: int  # the tokens that passes have computed
    backup: kvpool.Backup | None = None

    @property
    def seqs(self):
        return [lease for lease in self.leases if isinstance(lease, kvpool.KVLease)]

    @property
    def states(self):
        return self.leases[len(self.seqs) :]

    def value(self, pool, tokens):
        return tokens and hashes(self.ids)[tokens - 1] * 31 + sum(pool.name.encode())

    def pages(self, start, end):
        """The blocks that hold these tokens, and what a pass that ends there leaves in each."""
        for seq in self.seqs:
            size, first = seq.pool.page_size, start(seq.pool)
            for page in range(first, -(-end // size)):
                yield seq.pages[page], self.value(seq.pool, min((page + 1) * size, end))


class Groups(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device, self.requests, self.passes, self.pins = device, [], {}, []

    @initialize(
        names=st.sets(st.sampled_from(list(GROUPS))).map(sorted),
        states=st.integers(0, 2),
        count=st.integers(8, 60),
        on_host=st.sampled_from([0, 9, 30, 200]),
        options=st.fixed_dictionaries(
            {"lend_checkpoints": st.booleans(), "replace_idle": st.booleans()}
        ),
        strict=st.booleans(),
        has_learned=st.booleans(),
    )
    def start(self, names, states, count, on_host, options, strict, has_learned):
        self.ledger, self.lends, self.number = kvpool.Ledger(), options["lend_checkpoints"], 0
        self.blocks = kvpool.Blocks(self.ledger, count)
        kv = [self.blocks.kv_pool(name, **GROUPS[name]) for name in names]
        self.states = [self.blocks.state_pool(f"state {i}") for i in range(states or not kv)]
        self.host = self.blocks.host_store(on_host)
        self.cache = kvpool.PrefixCache(
            *kv, *self.states, page_size=PAGE, host=self.host, **options
        )
        if has_learned:
            teach(self.ledger, self.cache)
        self.workers = Workers(self.blocks, self.host, count=2, device=self.device, strict=strict)

    def at_rest(self):
        return [r for r in self.requests if not r.backup and r not in self.passes]

    def new_owner(self):
        self.number += 1
        return self.ledger.owner(self.number)

    @rule(
        parts_at=st.sampled_from([0, 6, 12, 17]),
        steps=st.integers(0, 6),
        early=st.booleans(),
        stays=st.booleans(),
    )
    def admit(self, parts_at, steps, early, stays):
        ids = [parts_at if at >= parts_at else -1 for at in range(LONGEST)]
        owner, probe, before = self.new_owner(), self.cache.probe(ids), self.blocks.available
        if sum(probe.needs) > before:
            assert not probe.on_host
            return owner.close()
        leases = list(self.cache.match(owner, ids))
        assert {lease.committed for lease in leases} == {probe.tokens}
        assert before - self.blocks.available == sum(probe.needs)
        self.requests.append(request := Request(owner, ids, leases, probe.tokens))
        for _ in range(steps):
            self.schedule_for(request, PAGE, "all", early)
            self.launch()
        return None if stays else self.end_of(request, under_a_pin=False)

    @precondition(lambda self: self.at_rest())
    @rule(
        which=picks,
        tokens=st.sampled_from([1, 3, PAGE, 2 * PAGE]),
        windows=st.sampled_from(["all", "last", "none"]),
        early=st.booleans(),
    )
    def schedule(self, which, tokens, windows, early):
        self.schedule_for(pick(self.at_rest(), which), tokens, windows, early)

    def schedule_for(self, request, tokens, windows, early):
        """With lent checkpoints a pass reads each state from one block and writes it to another."""
        end = request.done + tokens
        if tokens >= PAGE:
            end -= end % PAGE
        if end >= LONGEST:
            return
        with short:
            read = request.states
            self.ledger.extend(request.seqs, [max(end - seq.tokens, 0) for seq in request.seqs])
            if self.lends:
                states = self.ledger.alloc(request.owner, *self.states)
                request.leases[len(request.seqs) :] = states
            self.ledger.extend(request.states, [end - state.tokens for state in request.states])
            early = early and (self.lends or not self.states)
            self.passes[request] = end, read, None if early else windows
            if early:
                self.insert(request, end, windows, before_pass=True)

    def insert(self, request, end, windows, before_pass=False):
        self.ledger.commit(request.leases, [end - lease.committed for lease in request.leases])
        checkpoint = request.states if end % PAGE == 0 else []
        if not self.lends:
            copy = kvpool.StateLease.capture if end % 8 else kvpool.StateLease.fork
            fits = self.blocks.available >= len(checkpoint)
            checkpoint = [copy(state, request.owner) for state in checkpoint if fits]
        options = {"checkpoint": checkpoint, "windows": windows}
        self.cache.insert(request.seqs, request.ids[:end], **options, before_pass=before_pass)

    @rule()
    def launch(self):
        self.workers.run()
        passes, self.passes = self.passes, {}
        for request, (end, *_) in passes.items():
            for block, value in request.pages(lambda p, r=request: r.done // p.page_size, end):
                self.workers.write(block, value)
            for state in request.states if self.lends else ():
                self.workers.write(state.slot, request.value(state.pool, end))
        for request in self.requests:
            if not request.backup:
                self.check_reads(request, *passes.get(request, (request.done, request.states))[:2])
        for request, (end, read, _) in passes.items():
            request.done = end
            for state in () if self.lends else request.states:
                self.workers.write(state.slot, request.value(state.pool, end))
            for state in read if self.lends else ():
                state.release()
        for request, (end, _, windows) in passes.items():
            if windows:
                self.insert(request, end, windows)

    def check_reads(self, request, end, states):
        for block, value in request.pages(lambda pool: first_read(pool, request.done), end):
            assert self.workers.hold(block, value)
        for state in states:
            assert self.workers.hold(state.slot, request.value(state.pool, request.done))

    @precondition(lambda self: self.at_rest())
    @rule(which=picks)
    def fork(self, which):
        parent, owner = pick(self.at_rest(), which), self.new_owner()
        try:
            leases = [lease.fork(owner) for lease in parent.leases]
            self.requests.append(Request(owner, parent.ids, leases, parent.done))
        except kvpool.PoolExhaustedError:
            owner.retire()
        except ValueError as error:
            self.must_await_a_pass(error)
            owner.retire()

    @precondition(lambda self: self.at_rest())
    @rule(which=picks, keep_shared=st.booleans())
    def save(self, which, keep_shared):
        request = pick(self.at_rest(), which)
        try:
            with short:
                request.backup = self.host.save(request.owner, keep_shared=keep_shared)
        except ValueError as error:
            self.must_await_a_pass(error)

    def must_await_a_pass(self, error):
        assert "before_pass" in str(error)
        assert any(windows is None for *_, windows in self.passes.values())

    @precondition(lambda self: any(request.backup for request in self.requests))
    @rule(which=picks)
    def restore(self, which):
        request = pick([request for request in self.requests if request.backup], which)
        with short:
            request.leases, request.backup = list(request.backup.restore()), None

    @precondition(lambda self: self.requests)
    @rule(which=picks, under_a_pin=st.booleans())
    def end(self, which, under_a_pin):
        self.end_of(pick(self.requests, which), under_a_pin)

    def end_of(self, request, under_a_pin):
        if request in self.passes:
            self.launch()
        self.requests.remove(request)
        if under_a_pin:
            self.pins.append(self.ledger.pin([request.owner], "late"))
        request.owner.retire()

    @rule()
    def evict_everything(self):
        with self.new_owner() as owner:
            pool = self.blocks.state_pool("crowd")
            self.ledger.alloc(owner, *[pool] * self.blocks.available)

    @rule(keep_host_cache=st.booleans())
    def unpin_and_nap(self, keep_host_cache):
        while self.pins:
            self.pins.pop().release()
        if self.blocks.available == self.blocks.usage().capacity:
            self.ledger.sleep(keep_host_cache=keep_host_cache)
            self.workers.run()
            self.workers.lend_their_memory()
            self.ledger.wake()

    @invariant()
    def the_books_add_up(self):
        self.ledger.audit()

    def teardown(self):
        if hasattr(self, "blocks"):
            self.launch()
            while self.requests:
                self.end(0, under_a_pin=False)
            self.unpin_and_nap(keep_host_cache=False)
            assert all(p.usage().free == p.usage().capacity for p in (self.blocks, self.host))


def test_any_order_of_calls_leaves_every_worker_the_right_bytes(device):
    run_state_machine_as_test(lambda: Groups(device), settings=SETTINGS)
