"""With KVPOOL_WATCH=log, a fault costs only the request concerned, and its memory comes back."""

import pytest
from vllm.v1.engine import FinishReason
from vllm.v1.outputs import KVConnectorOutput

import kvpool
from tools.engines.vllm.rig.checker import CheckedServer

kinds = pytest.mark.parametrize("kind", ["pool", "watched"])
schedulings = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


@pytest.fixture
def busy(start, monkeypatch):
    def busy(model="hybrid", *, mode="log", others=2, **options):
        monkeypatch.setenv("KVPOOL_WATCH", mode)
        server = start(model, server=CheckedServer, **{"kind": "pool"} | options)
        if server.connector:
            server.connector.loads, server.connector.ways = 0, ["neither"]
        for number, id in enumerate(["victim", "req-B", "req-C"][: 1 + others]):
            server.submit(id, [number] * 40, 30)
        for _ in range(4):
            server.step()
        return server, server.requests[0]

    return busy


def outcome(server, caplog):
    """How each request ends, and what is logged. The worker checks every read meanwhile."""
    server.submit("newcomer", [9] * 70, 30)
    endings = {
        id: why for _, results in server.serve([], load=1, aborts=0) for id, _, why in results
    }
    assert server.wrong_answers() == []
    assert (server.scheduler.ledger.holders(), server.manager.usage) == ([], 0)
    assert server.scheduler.requests == {}
    assert {endings.pop(id) for id in ("req-B", "req-C", "newcomer")} == {FinishReason.LENGTH}
    logged = [record.message.split(":")[0] for record in caplog.records if record.name == "kvpool"]
    return endings.get("victim"), logged


@kinds
@schedulings
def test_a_request_that_falls_out_of_the_queues_fails(busy, caplog, kind, overlap):
    server, victim = busy(kind=kind, overlap=overlap)
    server.scheduler.running.remove(victim)
    assert outcome(server, caplog) == (FinishReason.ERROR, ["kvpool.OrphanError"])


@kinds
def test_a_finished_request_that_was_not_freed_is(busy, caplog, kind, monkeypatch):
    server, _ = busy(kind=kind)
    with monkeypatch.context() as patch:
        patch.setattr(server.scheduler, "_free_blocks", lambda request: None)
        server.abort("victim")
    assert outcome(server, caplog) == (None, ["kvpool.OrphanError"])


@kinds
@schedulings
@pytest.mark.parametrize("model", ["hybrid", "states-only"])
def test_a_request_that_is_freed_as_it_runs_fails(busy, caplog, kind, overlap, model):
    server, victim = busy(model, kind=kind, overlap=overlap)
    server.manager.free(victim)
    assert outcome(server, caplog) == (FinishReason.ERROR, ["kvpool.UseAfterReleaseError"])


def test_blocks_that_are_freed_in_the_middle_of_a_step_go_to_nobody_in_that_step(busy, caplog):
    server, victim = busy("attention", caching=False)
    lookup = server.manager.get_computed_blocks

    def free_and_look_up(*args):
        server.manager.free(victim)
        return lookup(*args)

    server.manager.get_computed_blocks = free_and_look_up
    held = set(server.manager.get_block_ids("victim")[0])
    server.submit("late", [8] * 40, 1)
    (late,) = server.scheduler.schedule().scheduled_new_reqs
    assert held.isdisjoint(late.block_ids[0])


@pytest.mark.parametrize("again", ["manager.free", "_free_blocks", "_free_request", "a connector"])
def test_a_second_free_changes_nothing(busy, caplog, again):
    server, victim = busy(connector="IdsConnector")
    server.abort("victim")
    if again == "a connector":
        output = KVConnectorOutput(finished_sending={"victim"})
        server.scheduler._update_from_kv_xfer_finished(output)
    else:
        (server.manager.free if again == "manager.free" else getattr(server.scheduler, again))(
            victim
        )
    assert outcome(server, caplog) == (None, ["kvpool.DoubleReleaseError"])


@kinds
@pytest.mark.parametrize("mode", ["log", "1"])
def test_a_leak_is_named_though_nothing_else_is_left_to_do(busy, caplog, kind, mode):
    server, victim = busy(kind=kind, mode=mode, others=0)
    server.scheduler.running.remove(victim)
    assert server.scheduler.has_requests()
    if mode == "1":
        with pytest.raises(kvpool.OrphanError, match="victim"):
            server.step()
    else:
        server.drain()
        assert (victim.get_finished_reason(), server.manager.usage) == (FinishReason.ERROR, 0)


def test_the_allocator_cannot_be_unwatched(busy):
    server, victim = busy(mode="0")
    server.scheduler.running.remove(victim)
    with pytest.raises(kvpool.OrphanError, match="victim"):
        server.step()
