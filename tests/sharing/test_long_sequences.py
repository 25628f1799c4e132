"""Inserts that resume, and pools that share one set of numbers, as an engine's groups do."""

import random

import numpy as np
import pytest
from rigs.sharing import hashes

import kvpool

pytestmark = pytest.mark.ignores_strict


def books(pages, page_size=4):
    ledger = kvpool.Ledger(strict=False)
    spec = kvpool.KVSpec(1, 1, 1)
    return ledger, kvpool.KVPool(ledger, spec, pages=pages, page_size=page_size, device="meta")


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda ids: np.array(ids, np.int32), iter])
def test_ids_that_have_shifted_or_another_salt_are_still_refused(form):
    ledger, kv = books(200)
    cache, ids = kvpool.PrefixCache(kv), list(range(601))
    with ledger.owner("req") as req:
        seq = kv.alloc(req, 600)
        seq.commit()
        cache.insert([seq], form(ids[:400]))
        for wrong, salt in (ids[1:], None), (ids[:600], "other"):
            with pytest.raises(ValueError, match="under (other token ids|another salt)"):
                cache.insert([seq], form(wrong), salt=salt)
        cache.insert([seq], form(ids[:600]))
    assert cache.peek(ids) == 600


def test_an_insert_starts_over_when_its_prefix_was_evicted():
    ledger, kv = books(260)
    cache, ids = kvpool.PrefixCache(kv), list(range(441))
    with ledger.owner("first") as first, ledger.owner("second") as second:
        seqs = [kv.alloc(owner, 440) for owner in (first, second)]
        for seq in seqs:
            seq.commit()
            cache.insert([seq], ids[:400])  # the cache keeps the first one's pages
        first.retire()
        kv.alloc(second, 4 * kv.available).release()
        assert cache.peek(ids) == 0
        cache.insert([seqs[1]], ids[:440])
        assert cache.peek(ids) == 440


class Groups:
    """Full attention, a window on smaller pages and two states, with what each block holds."""

    def __init__(self, blocks):
        self.ledger = kvpool.Ledger(strict=False)
        self.blocks = blocks = kvpool.Blocks(self.ledger, blocks)
        self.kv = (
            blocks.kv_pool("full", page_size=8),
            blocks.kv_pool("window", page_size=4, window=10),
        )
        self.states, self.memory = [blocks.state_pool(name) for name in "ab"], {}
        options = {"lend_checkpoints": True, "replace_idle": True}
        self.cache = kvpool.PrefixCache(*self.kv, *self.states, **options)

    def serve(self, owner, ids):
        """Yields after each chunk."""
        full, window, *states = self.cache.match(owner, ids)
        sums, done = hashes(ids), full.committed
        while True:
            for seq, size, first in (full, 8, 0), (window, 4, max(done - 10, 0) // 4):
                found = [self.memory[page] for page in seq.pages[first : done // size]]
                assert found == [(size, s) for s in sums[first * size + size - 1 : done : size]]
            assert not done or all(self.memory[s.slot] == sums[done - 1] for s in states)
            yield done
            if (end := done + 8 * random.Random(done).randint(1, 6)) > len(ids):
                return
            self.ledger.extend([full, window], end - done)
            before, states = states, self.ledger.alloc(owner, *self.states)
            for seq, size in (full, 8), (window, 4):
                for page in range(done // size, end // size):
                    self.memory[seq.pages[page]] = size, sums[page * size + size - 1]
            self.memory |= {state.slot: sums[end - 1] for state in states}
            self.ledger.extend(states, end)
            self.ledger.commit([full, window, *states], [end - done] * 2 + [end] * 2)
            self.cache.insert(
                [full, window],
                ids,
                limit=end,
                checkpoint=states,
                windows=["all", "last"][end % 16 // 8],
            )
            for state in before:
                state.release()
            done = end


@pytest.mark.parametrize("seed", range(4))
def test_groups_over_one_set_of_blocks_never_read_a_wrong_one(seed):
    draw, groups, running, hits = random.Random(seed), Groups(260), {}, []
    for number in range(3000):
        if len(running) < 4:
            ids = [token for _ in range(6) for token in [draw.randrange(2)] * draw.choice([40, 96])]
            owner = groups.ledger.owner(number)
            running[owner] = groups.serve(owner, ids), True
        owner = draw.choice(list(running))
        steps, is_new = running[owner]
        try:
            hits += [next(steps)] * is_new
            running[owner] = steps, False
        except (StopIteration, kvpool.PoolExhaustedError):
            running.pop(owner), owner.retire()
        groups.ledger.audit()
    assert sum(hit > 0 for hit in hits) > 30
    assert groups.ledger.snapshot()["pools"][0]["evictions"] > 1000
    for owner in running:
        owner.retire()
    assert [pool["name"] for pool in groups.ledger.snapshot()["pools"]] == ["blocks"]
    assert {pool.available for pool in (groups.blocks, *groups.kv, *groups.states)} == {260}


def test_a_lent_checkpoint_cannot_change():
    groups, ids = Groups(40), list(range(65))
    with groups.ledger.owner("first") as first, groups.ledger.owner("second") as second:
        last = max(groups.serve(first, ids))
        *_, state = groups.cache.match(second, ids)
        assert (state.committed, state.slot) == (last, first.leases[-1].slot)
        with pytest.raises(ValueError, match="is a checkpoint that others read"):
            state.extend(1)
