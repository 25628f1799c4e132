"""Several pools over one range of block numbers."""

import gc
import itertools
import subprocess
import sys

import pytest
from rigs.pools import Pools
from rigs.sharing import ids

import kvpool
from kvpool.memcheck import check_step


class Engine(Pools):
    def __init__(self, count=8):
        self.ledger = kvpool.Ledger()
        self.blocks = blocks = kvpool.Blocks(self.ledger, count)
        self.full = blocks.kv_pool("full", page_size=8)
        self.local = blocks.kv_pool("local", page_size=4, window=4)
        self.states = blocks.state_pool("states")
        self.pools = blocks, self.full, self.local, self.states
        self.req = self.ledger.owner("req")

    def prefill(self, tokens):
        leases = self.ledger.alloc(self.req, (self.full, 0), (self.local, 0), self.states)
        self.ledger.extend(leases, tokens)
        self.ledger.commit(leases, tokens)
        return leases


@pytest.fixture
def engine():
    yield (engine := Engine())
    engine.ledger.audit()
    engine.req.retire()
    assert engine.is_empty()


def test_pages_and_states_share_one_budget(engine):
    full, local, state = engine.prefill(16)
    assert sorted([*full.pages, *local.pages, state.slot]) == list(range(1, 8))
    assert {pool.available for pool in engine.pools} == {1}
    with engine.refuses(kvpool.PoolExhaustedError, '2 blocks of "blocks"'):
        engine.ledger.alloc(engine.req, (engine.full, 1), engine.states)
    assert engine.blocks.usage() == (8, 7, 0, 0, 1)


def test_a_pin_keeps_blocks_from_every_pool(engine):
    seq = engine.full.alloc(engine.req, 64)
    with engine.ledger.pin([seq], "forward"):
        seq.release()
        with engine.refuses(kvpool.PoolExhaustedError, "8 draining"):
            engine.states.alloc(engine.req)
    assert engine.states.alloc(engine.req).slot in range(1, 9)


def test_one_order_of_eviction_spans_the_pools(engine):
    cache = kvpool.PrefixCache(engine.full, engine.states, lend_checkpoints=True)
    for base in 0, 100:
        seq, state = leases = cache.match(engine.req, ids(9, base))
        engine.ledger.extend(leases, 8)
        engine.ledger.commit(leases, 8)
        cache.insert([seq], ids(8, base), checkpoint=state)
        state.release(), seq.release()
    engine.local.alloc(engine.req, 4 * 5)
    assert [cache.probe(ids(9, base))[::3] for base in (0, 100)] == [(0, 8), (8, 8)]


@pytest.mark.parametrize(("replace_idle", "cached"), [(False, 1), (True, 0)])
def test_an_idle_copy_stays_or_gives_way(engine, replace_idle, cached):
    cache = kvpool.PrefixCache(engine.full, replace_idle=replace_idle)
    seqs = [engine.full.alloc(engine.req, 8) for _ in range(2)]
    pages = [seq.pages for seq in seqs]
    engine.ledger.commit(seqs, 8)
    cache.insert(seqs[0], ids(8))
    seqs[0].release()
    cache.insert(seqs[1], ids(8))
    assert engine.blocks.usage().cached == cached
    assert cache.match(engine.req, ids(9))[0].pages == pages[replace_idle]


def test_hits_are_multiples_of_the_page_size_that_is_asked_for(engine):
    cache = kvpool.PrefixCache(engine.full, page_size=16)
    (seq := engine.full.alloc(engine.req, 24)).commit()
    cache.insert(seq, ids(24))
    assert cache.probe(ids(25)).tokens == 16


def test_a_chunk_gives_up_its_pages_when_the_next_begins(engine):
    seq = engine.blocks.kv_pool("chunked", page_size=4, chunk=8).alloc(engine.req, 0)
    held = []
    for _ in range(5):
        seq.extend(4)
        seq.commit()
        held.append(len(seq.pages) - seq.pages.count(0))
    assert held == [1, 2, 1, 2, 1]


def test_blocks_are_copied_only_to_their_own_host_store(engine):
    engine.prefill(12)
    with_bytes = kvpool.BackupStore(engine.ledger, capacity_bytes=1 << 10)
    of_others = kvpool.Blocks(engine.ledger, 4).host_store(8)
    for host in with_bytes, of_others:
        with engine.refuses(ValueError, "only to the store from their host_store"):
            host.save(engine.req)
        with engine.refuses(ValueError, "only to the store from their host_store"):
            kvpool.PrefixCache(engine.full, host=host)
    kv = kvpool.KVPool(engine.ledger, kvpool.KVSpec(1, 1, 1), pages=1, page_size=1)
    with engine.refuses(ValueError, "none of their pools"):
        kvpool.PrefixCache(kv, host=engine.blocks.host_store(8))
    with engine.refuses(ValueError, "already has a host store"):
        engine.blocks.host_store(8)


@pytest.mark.parametrize("option", ["page_size", "lend_checkpoints", "replace_idle"])
def test_other_pools_do_not_take_the_options_for_blocks(engine, option):
    kv = kvpool.KVPool(engine.ledger, kvpool.KVSpec(1, 1, 1), pages=1, page_size=1)
    with pytest.raises(ValueError, match="for pools of Blocks"):
        kvpool.PrefixCache(kv, **{option: 1 if option == "page_size" else True})


def test_one_blocks_has_one_cache_and_only_its_own_pools_may_differ_in_size(engine):
    other = kvpool.Blocks(engine.ledger, 4).kv_pool("other", page_size=8)
    for pools in itertools.permutations([engine.full, engine.local, other]):
        with engine.refuses(ValueError, "one page size"):
            kvpool.PrefixCache(*pools)
    cache = kvpool.PrefixCache(engine.full)
    with engine.refuses(ValueError, '"blocks" already has one'):
        kvpool.PrefixCache(engine.local)
    assert cache.probe(ids(9)).tokens == 0


def test_bad_sizes_are_named(engine):
    for options, match in [
        ({"page_size": 0}, "page_size"),
        ({"page_size": 4, "window": 0}, "window"),
        ({"page_size": 4, "chunk": -1}, "chunk"),
        ({"page_size": 4, "window": 8, "chunk": 8}, "not both"),
    ]:
        with engine.refuses(ValueError, match):
            engine.blocks.kv_pool("bad", **options)
    with engine.refuses(ValueError, "count"):
        kvpool.Blocks(engine.ledger, 0)


def test_a_steps_indices_can_be_had_and_checked(engine):
    a, b = (engine.full.alloc(engine.req, 2) for _ in range(2))
    assert b.locations().tolist() == [8 * b.pages[0], 8 * b.pages[0] + 1]
    check_step([a, b], block_table=[a.pages, b.pages], lengths=[2, 2], locations=b.locations())
    with pytest.raises(kvpool.CorruptionError, match="block_table"):
        check_step([a, b], block_table=[b.pages, a.pages])


def test_reports_show_the_blocks_once_for_as_long_as_a_pool_lives():
    ledger = kvpool.Ledger()
    blocks = kvpool.Blocks(ledger, 4, name="gpu")
    pools = [blocks.kv_pool("full", page_size=8), blocks.state_pool("states")]
    del blocks
    gc.collect()
    (shown,) = ledger.snapshot()["pools"]
    assert (shown["name"], shown["kind"], shown["unit"]) == ("gpu", "blocks", "block")
    pools.clear()
    assert ledger.snapshot()["pools"] == []


def test_it_needs_no_torch():
    program = """if True:
        import kvpool, sys
        ledger = kvpool.Ledger()
        cache = kvpool.PrefixCache(kvpool.Blocks(ledger, 4).kv_pool("full", page_size=2))
        with ledger.owner("req") as req:
            (seq,) = cache.match(req, [1, 2])
            seq.extend(2), seq.commit(), cache.insert(seq, [1, 2])
        print(cache.probe([1, 2, 3]).tokens, "torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2 False\n"
