"""Prefixes are inserted, matched, evicted and cleared.

Equal token ids are written with different stamps, so a hit shows whose bytes it got.
"""

from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule
from machine import memory
from machine.base import pick, picks
from machine.model import GIVEN_UP, Cache, Entry
from machine.rules_forks import ForkRules
from machine.rules_leases import LeaseRules

import kvpool

# A salt, and the token from which a prompt differs from the others.
TOPICS = (None, 0), (None, 5), (None, 9), ("tenant", 0)
topics = st.integers(0, len(TOPICS) - 1)


def prompt(topic, tokens):
    salt, branch = TOPICS[topic]
    return salt, tuple(branch if i >= branch else 0 for i in range(tokens))


def entries(pool, topic, tokens):
    key = prompt(topic, tokens)
    return [entry for entry in pool.cache.entries if entry.unit.pool is pool and entry.key == key]


def can_serve(pool, topic, tokens):
    if pool.kind == "state":
        return bool(entries(pool, topic, tokens))
    pages = range(pool.window_start(tokens), tokens // pool.page_size)
    return all(entries(pool, topic, (page + 1) * pool.page_size) for page in pages)


def longest_hit(cache, topic, tokens):
    size = cache.pools[0].page_size
    lengths = range(size, tokens, size)
    return max((n for n in lengths if all(can_serve(p, topic, n) for p in cache.pools)), default=0)


class CacheRules(LeaseRules, ForkRules):
    def __init__(self, device):
        super().__init__(device)
        target, draft, window = self.kvs
        self.caches = []
        for pools in [target, window, self.states], [draft]:
            self.caches.append(Cache(kvpool.PrefixCache(*(pool.real for pool in pools)), pools))
            for pool in pools:
                pool.cache = self.caches[-1]

    @rule(
        which=picks,
        who=picks,
        topic=topics,
        tokens=st.integers(0, 18),
        pages=st.integers(1, 2),
        ends=st.booleans(),
    )
    def serve(self, which, who, topic, tokens, pages, ends):
        """A request takes its hit, then prefills and inserts chunk by chunk."""
        cache, owner = pick(self.caches, which), pick(self.model.owners, who)
        if ends:  # in place of an earlier one, or the pools would soon be full for good
            self.retire_and_admit_under_the_same_id(who, [])
            owner = self.model.owners[-1]
        leases = self.match(cache, owner, topic, tokens)
        seqs = [lease for lease in leases if lease.pool.kind == "kv"]
        while seqs and (chunk := min(pages * seqs[0].pool.page_size, tokens - seqs[0].tokens)):
            if not self.grow(dict.fromkeys(seqs, chunk)):
                return
            self.advance(dict.fromkeys(leases[len(seqs) :], chunk))
            self.commit_counts(dict.fromkeys(leases, chunk))
            done, state = seqs[0].tokens, leases[-1]
            aligned = state.pool.kind == "state" and done % seqs[0].pool.page_size == 0
            copy = self.capture if done % 8 else self.copy_state
            self.insert(seqs, done, copy(state, owner) if aligned else None)

    @rule(who=picks, first=topics, second=topics, tokens=st.integers(5, 13), more=st.integers(0, 5))
    def two_turns_of_a_hybrid_model(self, who, first, second, tokens, more):
        """By chance alone, three pools would seldom all have the same prefix."""
        self.serve(0, who, first, tokens, pages=1, ends=True)
        self.serve(0, -1, second, tokens + more, pages=1, ends=True)

    @rule(which=picks, who=picks, topic=topics, limit=st.none() | st.integers(0, 14))
    def look_up(self, which, who, topic, limit):
        self.match(pick(self.caches, which), pick(self.model.owners, who), topic, 19, limit)

    @precondition(lambda self: self.model.leases("kv"))
    @rule(
        which=picks,
        other=picks,
        back=st.integers(-1, 5),
        windows=st.sampled_from(["all", "last", "none"]),
    )
    def insert_any_sequences(self, which, other, back, windows):
        """Forked, restored, moved, pinned, slid, or from before a `clear`."""
        seq = pick(self.model.leases("kv"), which)
        pools = [pool for pool in seq.pool.cache.pools if pool.kind == "kv"]
        peers = [
            [s for s in self.model.leases("kv") if (s.pool, s.topic) == (pool, seq.topic)]
            for pool in pools
        ]
        if all(peers):
            seqs = [pick(candidates, other) for candidates in peers]
            self.insert(seqs, max(min(s.committed for s in seqs) - back, 0), None, windows)

    @precondition(lambda self: any(not cache.exact for cache in self.caches))
    @rule(which=picks)
    def clear(self, which):
        cache = pick(self.caches, which)
        cache.real.clear()
        cache.entries, cache.exact = [], True
        cache.cleared = cache.epoch = cache.epoch + 1

    @rule(which=picks, topic=topics)
    def forget(self, which, topic):
        cache, (salt, _) = pick(self.caches, which), TOPICS[topic]
        cache.real.forget(salt)
        cache.entries = [entry for entry in cache.entries if entry.key[0] != salt]
        cache.forgotten[salt] = cache.epoch = cache.epoch + 1

    def match(self, cache, owner, topic, tokens, limit=None):
        salt, ids = prompt(topic, tokens)

        def call():
            return cache.real.match(owner.real, ids, salt=salt, limit=limit)

        if self.states in cache.pools and self.is_short(Counter([self.states]), call):
            return []
        hit, _, needs, known = cache.real.probe(ids, salt=salt, limit=limit)
        most = max(tokens if limit is None else min(tokens, limit + 1), 1)
        assert hit <= known < most
        if cache.exact:
            full = Cache(None, cache.pools[:1])
            assert (hit, known) == (longest_hit(cache, topic, most), longest_hit(full, topic, most))
        before = [pool.real.available for pool in cache.pools]
        leases = [
            (self.share if pool.kind == "kv" else self.resume)(real, pool, owner, topic, hit)
            for real, pool in zip(call(), cache.pools, strict=True)
        ]
        assert needs == tuple(
            n - p.real.available for n, p in zip(before, cache.pools, strict=True)
        )
        return leases

    def share(self, real, pool, owner, topic, hit):
        first = pool.window_start(hit)
        units, stamps = [GIVEN_UP] * first, [0] * first * pool.page_size
        for page, index in enumerate(real.pages[first:], first + 1):
            known = {e.unit.index: e for e in entries(pool, topic, page * pool.page_size)}
            units.append(known[index].unit)
            stamps += known[index].stamps
        contents = {"units": units, "stamps": stamps, "committed": hit, "topic": topic}
        return self.model.add(real, pool, owner, matched=True, **contents)

    def resume(self, real, pool, owner, topic, hit):
        stamps = [memory.stamp_of(real)] if hit else []
        assert not hit or stamps in [entry.stamps for entry in entries(pool, topic, hit)]
        return self.adopt(
            real, pool, owner, stamps=stamps, committed=hit, topic=topic, matched=True
        )

    def insert(self, seqs, tokens, checkpoint, windows="all"):
        cache, topic = seqs[0].pool.cache, seqs[0].topic
        salt, ids = prompt(topic, tokens)

        matched = any(seq.matched for seq in seqs)

        def call(salt=None if matched and tokens % 3 else salt):
            state = checkpoint and checkpoint.real
            options = {"checkpoint": state, "salt": salt, "limit": tokens, "windows": windows}
            cache.real.insert([seq.real for seq in seqs], [*ids, 1], **options)

        def offer(unit, end, stamps):
            if not (cache.exact and entries(unit.pool, topic, end)):
                cache.entries.append(Entry(prompt(topic, end), unit, stamps))

        if any(tokens > seq.committed for seq in seqs):
            self.refused(kvpool.UncommittedError, call)
            return
        if matched:
            self.refused(ValueError, lambda: call("another tenant"))
        call()
        if all(seq.epoch >= max(cache.cleared, cache.forgotten.get(salt, 0)) for seq in seqs):
            size = seqs[0].pool.page_size
            for seq in seqs:
                last = seq.pool.window_start(tokens // size * size)
                first = {"all": 0, "last": last, "none": tokens}[windows] if seq.pool.window else 0
                for page in range(max(seq.first, first), tokens // size):
                    end = (page + 1) * size
                    offer(seq.units[page], end, seq.stamps[end - size : end])
            if checkpoint:
                offer(checkpoint.units[0], tokens, checkpoint.stamps)
        if checkpoint:
            self.model.spend(checkpoint, "cached")

    @invariant()
    def the_caches_find_what_they_were_given(self):
        for cache in self.caches:
            for topic in range(len(TOPICS)):
                salt, ids = prompt(topic, 19)
                found, expected = cache.real.peek(ids, salt=salt), longest_hit(cache, topic, 19)
                assert found == expected if cache.exact else found <= expected
