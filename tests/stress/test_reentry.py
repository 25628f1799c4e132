"""The user's code, running in the middle of kvpool's calls."""

import contextlib
import gc
import itertools
import logging
import signal
import sys
import warnings
import weakref

import pytest
from stress.support import World, forked

import kvpool


class Meddling:
    """An int, or a reason, that runs `action` whenever it is looked at."""

    def __init__(self, action, value=1):
        self.action, self.value = action, value

    def __index__(self):
        self.action()
        return self.value

    def __repr__(self):
        self.action()
        return "meddling"


@forked
def test_finalizers_may_call_the_ledger_at_every_allocation(strict):
    world, ids, running = World(strict), itertools.count(), True

    class Litter:
        def __init__(self):
            self.cycle, self.req = self, world.ledger.owner(next(ids))
            self.seq, _ = world.ledger.alloc(self.req, (world.kv, 5), world.rows)
            self.pin = world.ledger.pin([self.req], "litter")

        def __del__(self):
            world.ledger.extend([self.seq], 4)
            world.ledger.commit([self.seq], 2)
            world.ledger.check()
            self.req.retire(self)
            self.pin.release()
            if running:
                Litter()

    gc.collect()  # or the oldest generation would wait for many more objects
    gc.set_threshold(1, 1, 1)
    Litter()
    world.ledger.snapshot()
    for i in range(3):
        world.serve(f"req-{i}")
    running = False
    gc.collect()
    assert next(ids) > 100
    world.assert_all_returned()


@forked
def test_an_interrupt_at_each_line_of_a_request_loses_nothing(strict):
    world = World(strict)
    world.serve("warm-up")
    sys.unraisablehook = lambda _: None  # one that lands in a finalizer is not raised

    def interrupt_at(nth):
        def trace(frame, event, argument):
            if next(events) == nth:
                raise KeyboardInterrupt
            return trace

        events = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                world.serve("req")
            finally:
                sys.settrace(None)
        return next(events) > nth

    for nth in itertools.count():
        interrupted = interrupt_at(nth)
        world.reclaim()  # the interrupt may fall between `with` and its block
        world.assert_all_returned()
        if not interrupted:
            break
    assert nth > 100


@forked
def test_real_signals_while_errors_are_being_built_lose_nothing(strict):
    world, armed = World(strict), []

    def interrupt(*_):
        if armed:
            raise armed.pop()

    def misbehave():
        with world.ledger.owner("clumsy") as req, contextlib.suppress(kvpool.DoubleReleaseError):
            seq = world.kv.alloc(req, 5)
            seq.release()
            seq.release()

    world.serve("warm-up"), misbehave()
    sys.unraisablehook = lambda _: None
    signal.signal(signal.SIGALRM, interrupt)
    for i in range(200):
        with contextlib.suppress(KeyboardInterrupt):
            armed.append(KeyboardInterrupt)
            signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + 5 * i))
            while armed:
                misbehave(), world.serve("req")
        world.reclaim()
        world.assert_all_returned()


CALLS = {
    "alloc": lambda w, req, seq, n: w.kv.alloc(req, n),
    "batch alloc": lambda w, req, seq, n: w.ledger.alloc(req, w.rows, (w.kv, n)),
    "extend": lambda w, req, seq, n: seq.extend(n),
    "batch extend": lambda w, req, seq, n: w.ledger.extend([seq], [n]),
    "truncate": lambda w, req, seq, n: seq.truncate(n),
    "fork": lambda w, req, seq, n: seq.fork(req, n),
    "locations": lambda w, req, seq, n: seq.locations(n),
    "committed_pages": lambda w, req, seq, n: seq.committed_pages(n),
    "fill": lambda w, req, seq, n: w.tables.fill([seq], 1, starts=[n]),
    "match": lambda w, req, seq, n: w.cache.match(req, [n]),
    "insert": lambda w, req, seq, n: w.cache.insert([seq], [n]),
    "pin": lambda w, req, seq, n: w.ledger.pin([seq], "late", timeout=n),
}


@forked
def test_an_argument_that_retires_the_owner_is_a_use_after_release(strict):
    world = World(strict)
    for name, call in CALLS.items():
        req = world.ledger.owner(name)
        seq = world.kv.alloc(req, 9)
        seq.commit(1)
        with pytest.raises(kvpool.UseAfterReleaseError):
            call(world, req, seq, Meddling(req.retire))
        world.assert_all_returned()


@forked
def test_an_argument_that_empties_its_own_list_is_refused():
    world = World()
    with world.ledger.owner("req") as req:
        seqs = [world.kv.alloc(req, 1) for _ in range(3)]
        counts = [1, 1]
        counts.insert(0, Meddling(counts.clear))
        with pytest.raises(ValueError, match="changed while"):
            world.ledger.extend(seqs, counts)
        with pytest.raises(ValueError, match="one count or 0 of them"):
            world.ledger.extend(seqs, [Meddling(seqs.clear), 1, 1])
        assert [seq.tokens for seq in req.leases] == [1, 1, 1]


@forked
def test_callbacks_handlers_and_reasons_may_call_the_ledger(strict):
    calls = []

    def reenter(who):
        if who not in calls:
            calls.append(who)
            world.reclaim()
            world.serve(who)

    def on_violation(error):
        if isinstance(error, kvpool.OrphanError):
            error.reclaim(pins=True)
        else:
            reenter("callback")

    class Handler(logging.Handler):
        def emit(self, record):
            reenter("handler")

    world = World(strict, on_violation=on_violation)
    logging.getLogger("kvpool").addHandler(Handler())
    req = world.ledger.owner("req")
    seq = world.kv.alloc(req, 5)
    pins = [world.ledger.pin([req], "slow", timeout=0) for _ in range(2)]
    warnings.simplefilter("always")
    warnings.showwarning = lambda *_: (pins and pins.pop().release(), reenter("warning"))
    world.ledger.check()
    req.retire(Meddling(lambda: reenter("reason")))
    seq.release()
    world.kv.alloc(world.ledger.owner("dropped"), 5)
    assert calls == ["warning", "reason", "callback", "handler"]
    world.assert_all_returned()


@forked
def test_a_dying_lease_is_not_handed_to_its_own_weak_reference_callback(strict):
    world, seen = World(strict), []
    with world.ledger.owner("req") as req:
        seq = world.kv.alloc(req, 5)
        weakref.finalize(seq, lambda: seen.extend(req.leases))
        del seq
        assert seen[0] is req.leases[0]
        assert seen[0].tokens == 5
    world.assert_all_returned()


@forked
def test_a_spent_lease_whose_ledger_dies_with_the_call_is_refused():
    def foreign():
        other = World()
        with other.ledger.owner("req") as req:
            seq = other.kv.alloc(req, 4)
        yield seq

    with pytest.raises(ValueError, match="another ledger"):
        World().cache.insert(foreign(), [])
