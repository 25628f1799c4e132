import pytest

import kvpool
from kvpool import PoolExhaustedError


def facts(caught):
    error = caught.value
    return error.pool.name, error.wanted, error.available, error.draining, error.never_fits


def test_one_short_pool_fails_the_whole_allocation(engine, ledger, kv, req):
    engine.mamba.alloc(req)
    with engine.refuses(PoolExhaustedError, '2 slots of "state" wanted, 1 available') as caught:
        ledger.alloc(req, (kv, 8), engine.mamba, engine.meta, engine.mamba)
    assert caught.value.pool is engine.mamba
    assert facts(caught) == ("state", 2, 1, 0, False)
    assert ledger.violations == 0


def test_the_error_says_what_is_about_to_come_back(engine, ledger, kv, req):
    with engine.admit("aborted", 24) as aborted, ledger.pin([aborted], "forward"):
        aborted.retire("abort")
        with engine.refuses(PoolExhaustedError) as caught:
            kv.alloc(req, 32)
    assert facts(caught) == ("kv", 8, 2, 6, False)
    assert len(kv.alloc(req, 32).pages) == 8


def test_wants_of_one_pool_are_rounded_and_then_added(engine, ledger, kv, req):
    with engine.refuses(PoolExhaustedError, "never fit") as caught:
        ledger.alloc(req, (kv, 17), (kv, 13))
    assert facts(caught) == ("kv", 9, 8, 0, True)


def test_a_pool_that_can_never_serve_is_named_before_a_busy_one(engine, ledger, kv, req):
    kv.alloc(req, 32)
    with engine.refuses(PoolExhaustedError) as caught:
        ledger.alloc(req, (kv, 1), (engine.draft, 17))
    assert facts(caught) == ("draft", 5, 4, 0, True)


@pytest.mark.parametrize(("more", "wanted", "never_fits"), [(8, 2, False), (9, 3, True)])
def test_a_batch_grows_whole_or_not_at_all(engine, ledger, kv, req, more, wanted, never_fits):
    a, b, _ = ledger.alloc(req, (kv, 1), (engine.draft, 8), (engine.draft, 4))
    with engine.refuses(PoolExhaustedError) as caught:
        ledger.extend([a, b], [8, more])
    assert facts(caught) == ("draft", wanted, 1, 0, never_fits)
    assert (a.tokens, b.tokens) == (1, 8)


def test_a_full_pool_still_serves_what_needs_no_page(kv, req):
    seq = kv.alloc(req, 29)
    seq.extend(3)
    assert kv.alloc(req, 0).pages == []
    with pytest.raises(kvpool.PoolExhaustedError) as caught:
        seq.extend(1)
    assert facts(caught) == ("kv", 1, 0, 0, True)


def test_alike_leases_are_summed_in_the_message():
    ledger = kvpool.Ledger()
    rows = kvpool.SlotPool(ledger, slots=40, name="rows")
    with ledger.owner("req") as req:
        ledger.alloc(req, *[rows] * 40)
        with pytest.raises(
            kvpool.PoolExhaustedError, match='held 40 slots of "rows" in 40 leases for'
        ):
            rows.alloc(req)
