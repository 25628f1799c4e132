import contextlib
import itertools

import pytest
from rigs.books import Engine, source

import kvpool
from kvpool.testing import ExplorationError, explore


def finding(scenario):
    with pytest.raises(ExplorationError) as caught:
        explore(scenario)
    return caught.value


def test_a_skipped_teardown_is_found_with_the_failed_line_and_the_leaked_one():
    def serve(ledger):
        engine, req = Engine(ledger), ledger.owner("req")
        seq = engine.kv.alloc(req, 8)
        engine.mamba.alloc(req)
        seq.extend(1)
        req.retire("finished")

    error = finding(serve)
    assert error.call == 2
    assert source(error.site) == "engine.mamba.alloc(req)"
    assert f'call 2 found "state" full, at {error.site}' in str(error)
    assert f'acquired  test_explore.py:{error.site.line - 1} in serve, 2 pages of "kv"' in str(
        error
    )


def test_one_scope_survives_the_failure_of_every_kind_of_acquiring_call():
    failed = []

    def serve(ledger):
        engine = Engine(ledger)
        cache = kvpool.PrefixCache(engine.kv, engine.mamba)
        with ledger.owner("req") as req:
            try:
                seq, state = cache.match(req, [1, 2, 3])
                ledger.alloc(req, engine.meta, (engine.draft, 1))
                seq.extend(2)
                ledger.extend([seq, state], [1, 3])
                ledger.commit([seq, state], 3)
                seq.fork(req)
                state.fork(req)
                engine.host.save(req).restore()
            except kvpool.PoolExhaustedError as error:
                failed.append(error.pool.name)
                raise

    assert explore(serve) == 8
    assert failed[:7] == ["state", "metadata", "kv", "kv", "kv", "state", "host"]


def test_a_double_release_is_found_though_the_scheduler_swallows_it():
    def serve(ledger):
        engine = Engine(ledger)
        with ledger.owner("req") as req, contextlib.suppress(Exception):
            seq = engine.kv.alloc(req, 8)
            try:
                seq.extend(1)
            except kvpool.PoolExhaustedError:
                seq.release()
            seq.release()

    error = finding(serve)
    assert error.call == 2
    assert "DoubleReleaseError" in str(error)
    assert f"released again  test_explore.py:{error.site.line + 3} in serve" in str(error)


def test_a_pin_that_the_failure_path_forgets_is_found():
    def serve(ledger):
        engine = Engine(ledger)
        with ledger.owner("req") as req:
            seq = engine.kv.alloc(req, 8)
            forward = ledger.pin([req], "forward")
            seq.extend(1)
            forward.release()

    assert 'pin "forward" on "req"' in str(finding(serve))


def test_a_crash_in_the_failure_path_is_the_cause():
    def serve(ledger):
        with ledger.owner("req") as req:
            seq = None
            with contextlib.suppress(kvpool.PoolExhaustedError):
                seq = Engine(ledger).kv.alloc(req, 8)
            seq.commit()

    assert isinstance(finding(serve).__cause__, AttributeError)


def test_a_scenario_that_is_wrong_by_itself_is_call_zero():
    error = finding(lambda ledger: Engine(ledger).admit("req", tokens=1000))
    assert (error.call, error.site) == (0, None)
    assert "with no call failing\nPoolExhaustedError" in str(error)


def test_a_scenario_that_would_prove_nothing_is_refused():
    runs = itertools.count()

    def changing(ledger):
        if next(runs) == 0:
            Engine(ledger).admit("req").retire()

    async def never_run(ledger):
        pass

    with pytest.raises(ValueError, match="on the ledger it is given"):
        explore(lambda _: Engine(kvpool.Ledger()).admit("req").retire())
    with pytest.raises(ValueError, match="must repeat itself"):
        explore(changing)
    with pytest.raises(TypeError, match="got a coroutine"):
        explore(never_run)
    with pytest.raises(TypeError, match="must be a callable"):
        explore(None)
