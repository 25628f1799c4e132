"""Owners come and go, and acquire, grow, commit, cut, move and release."""

from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule
from machine import memory
from machine.base import Base, batches, pick, pick_batch, picks
from machine.model import Owner

import kvpool
from kvpool import _internal

wants = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 14)), min_size=1, max_size=4)


class LeaseRules(Base):
    last_batch = ()

    @initialize(requests=st.lists(wants, min_size=3, max_size=3))
    def admit_requests(self, requests):
        for index, request in enumerate(requests):
            self.model.owners.append(Owner(self.ledger.owner(index)))
            self.alloc(index, request)

    @rule(who=picks, wants=wants)
    def alloc(self, who, wants):
        owner = pick(self.model.owners, who)
        wants = [(self.unit_pools[index], tokens) for index, tokens in wants]
        wanted = Counter()
        for pool, tokens in wants:
            wanted[pool] += pool.units_for(tokens) if pool.kind == "kv" else 1

        def call():
            arguments = [(p.real, n) if p.kind == "kv" else p.real for p, n in wants]
            return self.ledger.alloc(owner.real, *arguments)

        if self.is_short(wanted, call):
            return
        for real, (pool, tokens) in zip(call(), wants, strict=True):
            lease = self.adopt(real, pool, owner)
            if pool.kind == "kv":
                self.write(lease, 0, tokens)

    @rule(who=picks, wants=wants)
    def retire_and_admit_under_the_same_id(self, who, wants):
        owner = pick(self.model.owners, who)
        assert [owner.real.retire("first"), owner.real.retire("second")] == [True, False]
        self.model.retire(owner)
        self.refused(kvpool.UseAfterReleaseError, lambda: self.kvs[0].real.alloc(owner.real, 1))
        self.model.owners.append(Owner(self.ledger.owner(owner.real.id)))
        self.alloc(-1, wants)

    @precondition(lambda self: self.model.leases("kv"))
    @rule(batch=batches)
    def extend(self, batch):
        self.grow(pick_batch(self.model.leases("kv"), batch))

    @precondition(lambda self: self.last_batch)
    @rule(more=st.integers(0, 2))
    def extend_the_same_batch_again(self, more):
        """Whatever has become of it."""
        if all(seq in self.model.leases("kv") for seq in self.last_batch):
            self.grow(dict.fromkeys(self.last_batch, more))
        else:
            seqs = [seq.real for seq in self.last_batch]
            self.refused(kvpool.UseAfterReleaseError, lambda: self.ledger.extend(seqs, more))

    def grow(self, growth):
        """Extends and writes, if the pools allow it."""
        self.last_batch = list(growth)
        wanted = Counter()
        for seq, more in growth.items():
            wanted[seq.pool] += seq.pool.units_for(seq.tokens + more) - len(seq.units)
        before = {seq: list(seq.units) for seq in growth}
        available = {pool: self.model.available(pool) for pool in wanted}

        def slide():
            for seq, more in growth.items():
                if more:
                    self.model.slide(seq)

        def call():
            self.ledger.extend([seq.real for seq in growth], list(growth.values()))

        # What the windows give up counts, though a refused call gives up nothing.
        slide()
        returning = {pool: self.model.available(pool) - available[pool] for pool in wanted}
        kept = Counter(unit.pool for unit in {unit for seq in growth for unit in seq.held})
        for seq in growth:
            seq.units = before[seq]
        if self.is_short(wanted, call, kept, returning):
            return False
        call()
        slide()
        for seq, more in growth.items():
            self.model.take(seq, seq.real.pages[len(seq.units) :])
            self.write(seq, seq.tokens, seq.tokens + more)
        return True

    @precondition(lambda self: self.model.leases("kv", "state"))
    @rule(batch=batches)
    def commit(self, batch):
        self.commit_counts(pick_batch(self.model.leases("kv", "state"), batch))

    def commit_counts(self, counts):
        def call():
            self.ledger.commit([lease.real for lease in counts], list(counts.values()))

        def room(lease):
            return lease.tokens - lease.committed if lease.pool.kind == "kv" else lease.ahead

        if any(count > room(lease) for lease, count in counts.items()):
            self.refused(ValueError, call)
            return
        for lease, count in counts.items():
            lease.committed += count
            lease.ahead = max(lease.ahead - count, 0)
        call()

    def run_state(self, state):
        state.stamps, state.is_capture = [next(self.counter)], False
        memory.write_state(state.real, *state.stamps)

    @precondition(lambda self: self.model.leases("state"))
    @rule(batch=batches)
    def extend_states(self, batch):
        self.advance(pick_batch(self.model.leases("state"), batch))

    def advance(self, growth):
        self.ledger.extend([state.real for state in growth], list(growth.values()))
        for state, count in growth.items():
            state.ahead += count
            if count:
                self.run_state(state)

    @precondition(lambda self: self.model.leases("kv", "state"))
    @rule(which=picks, who=picks)
    def spoil_and_release(self, which, who):
        lease, owner = pick(self.model.leases("kv", "state"), which), pick(self.model.owners, who)
        _internal.spoil(lease.real, "its transfer failed")
        self.ledger.audit()
        self.refused(kvpool.CorruptionError, lambda: lease.real.fork(owner.real))
        self.refused(kvpool.CorruptionError, lambda: lease.real.commit(0))
        lease.real.release()
        self.model.spend(lease, "released")

    @precondition(lambda self: self.model.leases("kv"))
    @rule(which=picks, cut=st.integers(0, 9))
    def truncate(self, which, cut):
        seq = pick(self.model.leases("kv"), which)
        tokens = max(seq.tokens - cut, 0)
        if tokens < seq.committed:
            self.refused(ValueError, lambda: seq.real.truncate(tokens))
            return
        seq.real.rollback() if tokens == seq.committed else seq.real.truncate(tokens)
        del seq.stamps[tokens:], seq.units[seq.pool.units_for(tokens) :]

    @precondition(lambda self: self.model.leases())
    @rule(which=picks)
    def release(self, which):
        lease = pick(self.model.leases(), which)
        lease.real.release()
        self.model.spend(lease, "released")

    @precondition(lambda self: self.model.leases())
    @rule(which=picks, who=picks)
    def move(self, which, who):
        lease, owner = pick(self.model.leases(), which), pick(self.model.owners, who)
        if lease.pool is self.shadow:
            self.refused(ValueError, lambda: lease.real.move_to(owner.real))
        else:
            self.model.move(lease, lease.real.move_to(owner.real), owner)

    @precondition(lambda self: self.model.spent)
    @rule(which=picks)
    def use_a_spent_token(self, which):
        lease = pick(self.model.spent[::-1], which)
        error = self.refused(kvpool.DoubleReleaseError, lease.real.release)
        assert error.owner == lease.owner.real.id
        self.refused(kvpool.UseAfterReleaseError, lambda: self.ledger.pin([lease.real], "late"))
        if lease.pool.kind not in ("kv", "state"):
            return
        if lease.fate == "released":
            lease.real.commit(1)
        else:
            self.refused(kvpool.UseAfterReleaseError, lambda: lease.real.commit(1))
