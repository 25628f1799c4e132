import pytest
from rigs.books import PAGE_BYTES, STATE_BYTES, Engine, split

import kvpool


def test_a_backup_takes_kv_and_state_and_gives_them_back_in_order(engine, ledger, kv, req):
    state, slot, seq, draft = ledger.alloc(
        req, engine.mamba, engine.meta, (kv, 6), (engine.draft, 0)
    )
    state.extend(5)
    ledger.commit([seq, state], 5)
    backup = engine.host.save(req)
    assert req.leases == (slot, backup)
    assert all(lease.released for lease in (state, seq, draft))
    assert (engine.host.usage().held, kv.available) == (2 * PAGE_BYTES + STATE_BYTES, 8)
    state, seq, draft = backup.restore()
    assert (state.pool, seq.pool, draft.pool) == (engine.mamba, kv, engine.draft)
    assert (state.committed, seq.tokens, seq.committed, draft.tokens) == (5, 6, 5, 0)
    assert split(engine.host) == (0, 0, 1024)
    with engine.refuses(kvpool.UseAfterReleaseError, r"by restore\(\)"):
        backup.restore()
    with engine.refuses(kvpool.DoubleReleaseError):
        backup.release()


def test_an_owner_with_nothing_still_gets_a_backup(engine, req):
    assert engine.host.save(req).restore() == ()


@pytest.mark.parametrize(("tokens", "never_fits"), [(8, False), (9, True)])
def test_a_request_keeps_its_pages_when_the_store_is_full(tokens, never_fits):
    engine = Engine(kvpool.Ledger(), host_bytes=2 * PAGE_BYTES)
    with engine.admit("a") as a, engine.admit("b", tokens) as b:
        engine.host.save(a)
        with engine.refuses(kvpool.PoolExhaustedError, 'bytes of "host"') as caught:
            engine.host.save(b)
        assert (caught.value.available, caught.value.never_fits) == (PAGE_BYTES, never_fits)


def test_a_request_keeps_its_backup_when_one_pool_is_full(engine, ledger, kv, req):
    ledger.alloc(req, engine.mamba, (kv, 8))
    backup = engine.host.save(req)
    with engine.admit("other", 28), engine.refuses(kvpool.PoolExhaustedError) as caught:
        backup.restore()
    assert (caught.value.pool, caught.value.never_fits) == (kv, False)
    assert len(backup.restore()) == 2


def test_a_pinned_owner_cannot_be_saved(engine, ledger, kv, req):
    kv.alloc(req, 4)
    with ledger.pin([req], "decode"), engine.refuses(kvpool.InFlightError, '"decode"') as caught:
        engine.host.save(req)
    assert caught.value.owner == "req"
    assert [site.role for site in caught.value.sites] == ["acquired", "pinned", "used"]


def test_a_pinned_backup_drains(engine, ledger, kv, req):
    kv.alloc(req, 4)
    backup = engine.host.save(req)
    with ledger.pin([backup], "to disk"):
        backup.release()
        assert split(engine.host) == (0, PAGE_BYTES, 1024 - PAGE_BYTES)
    assert engine.is_empty()


def test_a_moved_backup_restores_to_its_new_owner(engine, req):
    with engine.admit("giver") as giver:
        backup = engine.host.save(giver).move_to(req)
    (seq,) = backup.restore()
    assert seq.owner is req


def test_holes_smaller_than_a_page_add_up_to_the_last_byte():
    engine = Engine(kvpool.Ledger(), host_bytes=32 * STATE_BYTES)
    with engine.ledger.owner("small") as small:
        for _ in range(32):
            engine.mamba.alloc(small)
            engine.host.save(small)
        for backup in small.leases[::2]:
            backup.release()
        with engine.admit("large", 20) as large:
            engine.host.save(large)
            assert split(engine.host) == (640, 0, 0)
            engine.ledger.audit()
    assert engine.is_empty()
