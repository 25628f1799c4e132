"""Two tiers, kept pages and sleep, in any order, on two ranks and beside a router.

A token's bytes are a hash of every id up to it, so no model of what is cached is needed.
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
from rigs.pools import overwrite
from rigs.sharing import PAGE, Rig, Router, holds, run, teach

import kvpool

TEXTS = [(None, 0), (None, 5), (None, 8), (None, 13), ("tenant", 0)]
texts = st.sampled_from(TEXTS)


def prompt(text, tokens):
    return [text[1] + 1 if i >= text[1] else 0 for i in range(tokens)]


class Rank(Rig):
    def __init__(self, device, strict, mix, host_bytes):
        super().__init__(device)
        self.ledger = kvpool.Ledger(strict=strict)
        make = {
            "full": lambda: self.kv(10),
            "window": lambda: self.kv(8, window=6),
            "state": self.states,
        }
        self.on_device = [make[kind]() for kind in mix.split()]
        self.is_plain = mix == "full"
        self.store = self.host(host_bytes)
        self.cache = kvpool.PrefixCache(*self.on_device, host=self.store, events=True)
        self.running, self.saved, self.pins = [], [], []

    def request(self, text, tokens, windows, stays):
        req, ids = self.owner(), prompt(text, tokens)
        probe, before = self.cache.probe(ids, salt=text[0]), self.available()
        try:
            leases = self.cache.match(req, ids, salt=text[0])
            assert all(holds(lease, ids[: probe.tokens]) for lease in leases)
            assert [a - b for a, b in zip(before, self.available(), strict=True)] == [*probe.needs]
            seqs = [lease for lease in leases if isinstance(lease, kvpool.KVLease)]
            done = probe.tokens
            for end in [*range(probe.tokens + PAGE, tokens, PAGE), tokens]:
                run(leases, ids[:end])
                fork = leases[-1].fork(req) if len(leases) > len(seqs) and end % 8 == 0 else None
                start = [0, done, done // 2][(tokens + end) % 3]
                if start < done:
                    with self.refuses(ValueError, "other token ids"):
                        self.cache.insert(seqs, [*ids[start : done - 1], 99], start=start)
                options = {"start": start, "checkpoint": fork, "windows": windows}
                self.cache.insert(seqs, ids[start:end], **options)
                done = end
        except kvpool.PoolExhaustedError:
            stays = False
        self.running.append((leases, ids)) if stays else req.retire()

    def available(self):
        return [pool.available for pool in self.on_device]

    def save(self, which, keep_shared):
        leases, ids = entry = pick(self.running, which)
        with contextlib.suppress(kvpool.PoolExhaustedError, kvpool.InFlightError):
            self.saved.append((self.store.save(leases[0].owner, keep_shared=keep_shared), ids))
            self.running.remove(entry)

    def restore(self, which):
        backup, ids = entry = pick(self.saved, which)
        with contextlib.suppress(kvpool.PoolExhaustedError):
            self.running.append((backup.restore(), ids))
            self.saved.remove(entry)

    def end(self, which, under_a_pin):
        entry = pick(self.running + self.saved, which)
        owner = (entry[0] if entry in self.saved else entry[0][0]).owner
        (self.saved if entry in self.saved else self.running).remove(entry)
        if under_a_pin:
            self.pins.append(self.ledger.pin([owner], "late"))
        owner.retire()

    def unpin(self):
        while self.pins:
            self.pins.pop().release()

    def nap(self, keep_host_cache):
        busy = any(pool.available < pool.usage().capacity for pool in self.on_device)
        with self.refuses(kvpool.InFlightError) if busy else contextlib.nullcontext():
            self.ledger.sleep(keep_host_cache=keep_host_cache)
            assert keep_host_cache or self.store.usage().cached == 0
            overwrite(self.on_device)
            self.ledger.audit()
            self.ledger.wake()


class Tiers(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device, self.ranks = device, []

    @initialize(
        strict=st.booleans(),
        mix=st.sampled_from(
            ["full", "window", "full window", "full state", "full full window state"]
        ),
        host_bytes=st.sampled_from([100, 333, 700, 2000]),
        has_learned=st.booleans(),
    )
    def start(self, strict, mix, host_bytes, has_learned):
        self.ranks = [Rank(self.device, strict, mix, host_bytes) for _ in range(2)]
        for rank in self.ranks if has_learned else ():
            teach(rank.ledger, rank.cache)
        self.router = Router(self.ranks[0].cache)

    def each(self, call, *arguments):
        for rank in self.ranks:
            call(rank, *arguments)

    @rule(
        text=texts,
        tokens=st.integers(1, 26),
        windows=st.sampled_from(["all", "last", "none"]),
        stays=st.booleans(),
    )
    def request(self, text, tokens, windows, stays):
        self.each(Rank.request, text, tokens, windows, stays)

    @rule(text=texts, tokens=st.integers(9, 26), which=picks)
    def request_again_after_an_eviction(self, text, tokens, which):
        self.request(text, tokens, "all", stays=False)
        for rank in self.ranks:
            with rank.owner() as req:
                pool = pick(rank.on_device, which)
                for _ in range(pool.available):
                    rank.ledger.alloc(req, (pool, 1) if isinstance(pool, kvpool.KVPool) else pool)
        self.request(text, tokens, "last", stays=which % 3 == 0)

    @precondition(lambda self: self.ranks[0].running)
    @rule(which=picks, keep_shared=st.booleans())
    def save(self, which, keep_shared):
        self.each(Rank.save, which, keep_shared)

    @precondition(lambda self: self.ranks[0].saved)
    @rule(which=picks)
    def restore(self, which):
        self.each(Rank.restore, which)

    @precondition(lambda self: self.ranks[0].running or self.ranks[0].saved)
    @rule(which=picks, under_a_pin=st.booleans())
    def end(self, which, under_a_pin):
        self.each(Rank.end, which, under_a_pin)

    @rule(keep_host_cache=st.booleans())
    def unpin_and_nap(self, keep_host_cache):
        self.each(Rank.unpin)
        self.each(Rank.nap, keep_host_cache)

    @rule(salt=st.sampled_from([None, "tenant"]))
    def forget(self, salt):
        self.each(lambda rank: rank.cache.forget(salt))

    @invariant()
    def the_ranks_the_router_and_the_bytes_agree(self):
        first, second = self.ranks
        first.ledger.audit()
        assert first.ledger.digest() == second.ledger.digest()
        assert all(holds(lease, ids) for leases, ids in first.running for lease in leases)
        self.router.listen()
        for text in TEXTS:
            ids = prompt(text, 27)
            told = [self.router.known(tier, ids, text[0]) for tier in ("device", "host")]
            probe = first.cache.probe(ids, salt=text[0])
            assert probe.known == max(told)
            assert not first.is_plain or probe.tokens - probe.on_host == told[0]
        if first.is_plain and not first.saved and not first.pins:  # backups hold what they refer to
            assert first.store.usage().cached == 64 * len(self.router.pages["host"])

    def teardown(self):
        self.each(Rank.unpin)
        self.each(Rank.finish)


def test_any_order_of_calls_serves_the_right_bytes_from_either_tier(device):
    run_state_machine_as_test(lambda: Tiers(device), settings=SETTINGS)
