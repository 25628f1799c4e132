"""Plans as values, and what a copier does with one that it should not have been given."""

import copy
import multiprocessing
import pickle

import pytest
from rigs.sharing import ids
from rigs.workers import Worker, Workers, work_in

import kvpool


@pytest.fixture
def ledger():
    return kvpool.Ledger()


@pytest.fixture
def blocks(ledger):
    return kvpool.Blocks(ledger, 8)


def plans_that_zero(blocks, owner, count):
    states = blocks.state_pool("states")
    return [(states.alloc(owner).slot, blocks.take_plan()) for _ in range(count)]


def refuses(worker, plan, match):
    before = worker.all_bytes()
    with pytest.raises(ValueError, match=match):
        worker.copier.run(plan)
    assert worker.all_bytes() == before


def test_a_skipped_or_repeated_plan_copies_nothing_and_the_right_one_still_runs(
    blocks, req, device
):
    worker = Worker(0, 8, device=device)
    (a, first), (b, second) = plans_that_zero(blocks, req, 2)
    refuses(worker, second, "expected plan 0, got 1, so one was skipped")
    worker.copier.run(first)
    worker.write(a, 7)
    refuses(worker, first, "expected plan 1, got 0, which is repeated")
    refuses(worker, blocks.take_plan(), "skipped")  # even an empty one tells
    worker.copier.run(second)
    assert worker.holds(a, 7)
    assert worker.holds(b, 0)


def test_an_empty_plan_is_false_and_may_be_run_or_left_out(blocks, req, device):
    worker, empty = Worker(0, 8, device=device), [blocks.take_plan() for _ in range(3)]
    ((slot, plan),) = plans_that_zero(blocks, req, 1)
    assert (any(empty), bool(plan)) == (False, True)
    for each in empty[1], plan:
        worker.copier.run(each)
    assert worker.holds(slot, 0)


@pytest.mark.parametrize(
    ("count", "host_blocks", "match"),
    [(7, 8, "block 8, which is out of range"), (8, 7, "at least 8 blocks .* host_blocks is 7")],
)
def test_a_plan_out_of_range_copies_not_even_its_first_block(
    ledger, blocks, req, device, count, host_blocks, match
):
    ledger.alloc(req, *[blocks.state_pool("states")] * 8)
    blocks.host_store(8).save(req)
    refuses(Worker(1, count, host_blocks, device), blocks.take_plan(), match)


def test_a_call_that_raises_adds_nothing_to_the_plan(cluster):
    c = cluster("full states", count=6, on_host=4)
    backup = c.host.save(c.prefill(ids(19, 100))[0].owner)
    seq, state = c.prefill(ids(11))
    req = c.owner()
    new = c.states.alloc(req)
    for call in backup.restore, lambda: c.ledger.alloc(req, c.states, (c.full, 9)):
        with c.refuses(kvpool.PoolExhaustedError):
            call()
    c.full.alloc(req, 16)
    for call in seq.fork, state.fork, state.capture, c.host.save:
        with c.refuses(kvpool.PoolExhaustedError):
            call(req)
    with c.refuses(kvpool.PoolExhaustedError):
        c.cache.match(req, ids(9))
    assert c.step() == {"zeroed": 1}
    assert c.workers.hold(new.slot, 0)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_plan_can_be_pickled_and_copied(blocks, req, device, protocol):
    worker = Worker(2, 8, device=device)
    for slot, plan in plans_that_zero(blocks, req, 2):
        again = copy.deepcopy(pickle.loads(pickle.dumps(plan, protocol)))
        assert repr(again) == repr(plan)
        worker.copier.run(again)
        assert worker.holds(slot, 0)


def test_a_pickled_plan_takes_four_bytes_a_block(ledger, req):
    blocks = kvpool.Blocks(ledger, 10_000)
    blocks.kv_pool("full", page_size=1).alloc(req, 10_000).commit()
    blocks.host_store(10_000).save(req)
    plan = blocks.take_plan()
    assert work_in(plan) == {"saved": 10_000}
    assert len(pickle.dumps(plan)) < 4 * 10_000 + 100


def test_a_plan_that_was_cut_short_cannot_be_unpickled(blocks, req):
    ((_, plan),) = plans_that_zero(blocks, req, 1)
    make, (number, steps) = plan.__reduce__()
    for size in range(1, len(steps)):
        with pytest.raises(ValueError, match="only part of one"):
            make(number, steps[:size])


def obey(pipe, *shape):
    worker = Worker(*shape)
    for name, arguments in iter(pipe.recv, None):
        pipe.send(
            getattr(worker.copier if name in ("run", "synchronize") else worker, name)(*arguments)
        )


class Remote:
    """A `Worker` in a process of its own."""

    def __init__(self, context, *shape):
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=obey, args=(theirs, *shape), daemon=True)
        self.process.start()
        theirs.close()
        self.copier = self

    def __getattr__(self, name):
        def call(*arguments):
            self.pipe.send((name, arguments))
            return self.pipe.recv()

        return call


@pytest.mark.parametrize("device", ["cpu"])  # a forked child cannot use a GPU
def test_workers_in_other_processes_get_the_same_bytes(cluster):
    c = cluster()
    c.workers = Workers(c.blocks, count=0)
    c.workers.all = [Remote(multiprocessing.get_context("fork"), kind, 32, 64) for kind in range(3)]
    c.serve(ids(16))
    c.evict_device()
    leases = c.prefill(ids(19))
    assert c.ledger.snapshot()["host_hit_tokens"] == 16
    sample = c.owner()
    for lease in leases:
        lease.fork(sample)
    backup = c.host.save(sample)
    c.evict_device()
    leases[0].owner.retire()
    restored = backup.restore()
    c.step()
    assert c.have(restored, ids(19))
    while c.workers.all:
        worker = c.workers.all.pop()
        worker.pipe.send(None)
        worker.process.join()
        assert worker.process.exitcode == 0
