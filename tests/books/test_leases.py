import pytest
from rigs.books import split

import kvpool


@pytest.mark.parametrize(("tokens", "pages"), [(0, 0), (1, 1), (4, 1), (5, 2), (32, 8)])
def test_the_pool_rounds_tokens_up_to_pages(kv, req, tokens, pages):
    seq = kv.alloc(req, tokens)
    assert (seq.tokens, seq.committed, len(seq.pages)) == (tokens, 0, pages)
    assert split(kv) == (pages, 0, 8 - pages)


def test_a_pool_may_repeat_and_padding_is_never_handed_out(engine, ledger, kv, req):
    wants = (kv, 12), engine.mamba, (kv, 20), engine.mamba
    a, first, b, second = ledger.alloc(req, *wants)
    assert sorted(a.pages + b.pages) == list(range(1, 9))
    assert {first.slot, second.slot} == {1, 2}


def test_pages_is_a_copy(kv, req):
    seq = kv.alloc(req, 8)
    seq.pages.clear()
    assert len(seq.pages) == 2


def test_a_batch_takes_one_count_or_one_each(engine, ledger, req):
    a, b, state = ledger.alloc(req, (engine.kv, 3), (engine.draft, 4), engine.mamba)
    ledger.extend([a, b], 1)
    assert (len(a.pages), len(b.pages)) == (1, 2)
    ledger.extend(iter([a, b, state]), [5, 0, 9])
    ledger.commit([a, b, state], 2)
    ledger.commit([a, b, state], [7, 0, 7])
    assert (a.tokens, b.tokens) == (9, 5)
    assert (a.committed, b.committed, state.committed) == (9, 2, 9)


def test_rollback_keeps_what_is_committed(kv, req):
    seq = kv.alloc(req, 14)
    pages = seq.pages
    seq.commit(5)
    with pytest.raises(ValueError, match="committed"):
        seq.truncate(4)
    seq.rollback()
    assert (seq.tokens, seq.pages, split(kv)) == (5, pages[:2], (2, 0, 6))
    seq.extend(2)
    seq.commit()
    assert seq.committed == 7


def test_only_committed_pages_are_listed_for_a_transfer(engine, kv, req):
    seq = kv.alloc(req, 16)
    seq.commit(9)
    assert seq.committed_pages() == seq.pages[:3]
    assert seq.committed_pages(3, 5) == seq.pages[:2]
    assert seq.committed_pages(4, 8) == seq.pages[1:2]
    assert seq.committed_pages(5, 5) == []
    with engine.refuses(kvpool.UncommittedError, '"kv" held by "req".* 9 committed') as caught:
        seq.committed_pages(0, 10)
    assert caught.value.owner == "req"


def test_a_late_result_is_skipped_and_the_rest_is_committed(engine, ledger, kv, req):
    aborted = ledger.owner("aborted")
    retired, state = ledger.alloc(aborted, (kv, 2), engine.mamba)
    released, running = ledger.alloc(req, (kv, 2), (kv, 2))
    aborted.retire("abort")
    released.release()
    ledger.commit([retired, state, released, running], 2)
    retired.commit()
    released.commit(1)
    state.commit(1)
    assert (running.committed, ledger.violations) == (2, 0)


@pytest.mark.parametrize("how", ["move_to", "save"])
def test_a_result_for_a_moved_or_saved_lease_raises(engine, ledger, kv, req, how):
    gone = kv.alloc(req, 2)
    gone.move_to(req) if how == "move_to" else engine.host.save(req)
    running = kv.alloc(req, 2)
    with engine.refuses(kvpool.UseAfterReleaseError, rf"by {how}\(\)"):
        ledger.commit([running, gone], 1)
    with engine.refuses(kvpool.UseAfterReleaseError):
        gone.commit()
    assert running.committed == 0


def test_move_to_hands_over_the_same_units(engine, ledger, kv, req):
    with ledger.owner("prefill") as giver:
        old = seq, state, slot = ledger.alloc(giver, (kv, 6), engine.mamba, engine.meta)
        state.extend(5)
        ledger.commit([seq, state], 5)
        units = seq.pages, state.slot, slot.slot
        seq, state, slot = (lease.move_to(req) for lease in old)
        giver.close()
    assert (seq.pages, state.slot, slot.slot) == units
    assert (seq.tokens, seq.committed, state.committed) == (6, 5, 5)
    assert req.leases == (seq, state, slot)
    assert all(lease.released and lease.owner is giver for lease in old)


def test_a_move_to_an_ended_owner_keeps_the_token(engine, ledger, kv, req):
    seq, ended = kv.alloc(req, 4), ledger.owner("ended")
    ended.close()
    with engine.refuses(kvpool.UseAfterReleaseError, '"ended"'):
        seq.move_to(ended)
    assert not seq.released


USES = {
    "tokens": lambda e, seq, state: seq.tokens,
    "committed": lambda e, seq, state: seq.committed,
    "pages": lambda e, seq, state: seq.pages,
    "extend": lambda e, seq, state: seq.extend(0),
    "ledger.extend": lambda e, seq, state: e.ledger.extend([seq], 1),
    "truncate": lambda e, seq, state: seq.truncate(0),
    "rollback": lambda e, seq, state: seq.rollback(),
    "committed_pages": lambda e, seq, state: seq.committed_pages(),
    "locations": lambda e, seq, state: seq.locations(),
    "move_to": lambda e, seq, state: seq.move_to(seq.owner),
    "pin": lambda e, seq, state: e.ledger.pin([seq], "forward"),
    "slot": lambda e, seq, state: state.slot,
    "state.committed": lambda e, seq, state: state.committed,
    "indices": lambda e, seq, state: e.mamba.indices([state]),
}


@pytest.mark.parametrize("use", USES)
def test_a_spent_token_shows_only_its_owner_and_pool(engine, ledger, kv, req, use):
    seq, state = ledger.alloc(req, (kv, 6), engine.mamba)
    seq.release()
    state.release()
    assert (seq.owner, seq.pool, seq.released) == (req, kv, True)
    with engine.refuses(kvpool.UseAfterReleaseError, '(2 pages of "kv"|1 slot of "state")') as got:
        USES[use](engine, seq, state)
    assert got.value.owner == "req"
    assert [site.role for site in got.value.sites] == ["acquired", "released", "used"]
    assert {site.file for site in got.value.sites} == {__file__}
