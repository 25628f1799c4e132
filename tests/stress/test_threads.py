"""Threads, forks and the end of the process."""

import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from stress.support import World, forked

import kvpool


@forked
def test_pages_under_a_pin_are_never_reused_while_threads_release_pins(strict):
    sys.setswitchinterval(1e-6)
    world, transfers, in_flight = World(strict), queue.SimpleQueue(), set()

    def transfer():
        for pin, pages in iter(transfers.get, None):
            world.ledger.holders()
            in_flight.difference_update(pages)
            pin.release()

    with ThreadPoolExecutor(3) as threads:
        workers = [threads.submit(transfer) for _ in range(3)]
        try:
            sent = 0
            while sent < 1000 and not any(worker.done() for worker in workers):
                with world.ledger.owner(sent) as req:
                    try:
                        pages = world.kv.alloc(req, 1 + sent % 40).pages
                    except kvpool.PoolExhaustedError:
                        os.sched_yield()
                        continue
                    assert in_flight.isdisjoint(pages)
                    in_flight.update(pages)
                    transfers.put((world.ledger.pin([req], "send"), pages))
                    world.ledger.check(live=[req])
                sent += 1
        finally:
            for _ in workers:
                transfers.put(None)
    assert [worker.result() for worker in workers] == [None] * 3
    world.assert_all_returned()


@forked
def test_of_threads_that_race_to_release_each_pin_exactly_one_wins(strict):
    sys.setswitchinterval(1e-6)
    told = []
    world = World(strict, on_violation=lambda error: told.append(type(error)))
    with world.ledger.owner("req") as req:
        world.kv.alloc(req, 9)
        pins = [world.ledger.pin([req], "send") for _ in range(100)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: [pin.release() for pin in pins], range(3)))
    assert told == [kvpool.DoubleReleaseError] * 200
    assert world.ledger.violations == 200
    world.assert_all_returned()


@forked
def test_a_child_forked_beside_a_busy_thread_has_whole_books_and_bytes_of_its_own(strict):
    world, stop = World(strict), threading.Event()
    with world.ledger.owner("parent") as req:
        seq = world.kv.alloc(req, 4)
        world.kv.keys(0)[seq.pages] = 7
        backup = world.host.save(req)

        def churn():
            while not stop.is_set():
                with world.ledger.owner("busy") as busy:
                    world.kv.alloc(busy, 30)

        @forked
        def child():
            world.ledger.audit()
            (seq,) = backup.restore()
            assert (world.kv.read(0, seq)[0] == 7).all()
            world.serve("child")  # over the bytes that the backup had

        thread = threading.Thread(target=churn)
        thread.start()
        try:
            for _ in range(3):
                child()
        finally:
            stop.set()
            thread.join()
        (seq,) = backup.restore()
        assert (world.kv.read(0, seq)[0] == 7).all()
    world.assert_all_returned()


def exit_of(program, strict):
    # Under the debug allocator of -X dev, CPython's own take_gil crashes daemon threads at exit.
    environment = os.environ | {"KVPOOL_STRICT": str(int(strict)), "PYTHONMALLOC": "pymalloc"}
    command = [sys.executable, "-X", "dev", "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    "work", ["rows.usage()", "ledger.holders()", "ledger.fence().synchronize()", "spent.release()"]
)
def test_the_process_exits_cleanly_while_daemon_threads_are_inside_a_call(work):
    program = f"""
import sys, threading, time, kvpool
ledger = kvpool.Ledger(on_violation=lambda error: time.sleep(0))
rows = kvpool.SlotPool(ledger, slots=2, name="rows")
req = ledger.owner("req")
held, spent = ledger.alloc(req, rows, rows)
spent.release()
def work():
    while True:
        {work}
class Slow:  # keeps the interpreter shutting down until the threads have asked for its lock
    def __del__(self, sleep=time.sleep):
        sleep(0.05)
sys.modules["slow"] = Slow()
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
"""
    assert exit_of(program, strict=False) == (0, "")


def test_the_process_exits_cleanly_with_everything_in_flight():
    program = """
import kvpool
def leave(strict):
    ledger = kvpool.Ledger(strict=strict)
    kv = kvpool.KVPool(ledger, kvpool.KVSpec(1, 1, 4), pages=8, page_size=4)
    host, cache = kvpool.BackupStore(ledger, capacity_bytes=999), kvpool.PrefixCache(kv)
    tables = kvpool.PageTables(kv, max_seqs=1, max_len=8, max_new_tokens=8)
    saved, running, aborted = map(ledger.owner, "abc")
    seqs = [kv.alloc(req, 4) for req in (saved, running, aborted)]
    ledger.commit(seqs, 4)
    cache.insert(seqs[1:2], range(4))
    host.save(saved)
    pin = ledger.pin([saved, running, aborted], "forward")
    aborted.retire(everything := dict(locals()))
    return everything
kept = leave(False), leave(True)
"""
    code, said = exit_of(program, strict=False)
    assert code == 0
    assert said.count("kvpool: at exit, 3 holders had not let go") == 1
    assert "Error" not in said
