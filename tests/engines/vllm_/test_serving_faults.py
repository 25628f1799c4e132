"""Faults put into a vLLM that serves from kvpool's books, and one that stock vLLM has."""

import gc
import json
import logging

import pytest
from vllm.v1.request import RequestStatus

import kvpool
from tools.engines.vllm.rig.checker import CheckedServer


@pytest.fixture
def busy(start):
    def busy(**options):
        server = start(server=CheckedServer, kind="pool", **options)
        if server.connector:
            server.connector.loads, server.connector.ways = 0, ["send"]
        for id, token in ("req-A", 1), ("req-B", 2):
            server.submit(id, [token] * 40)
        for _ in range(3):
            server.step()
        return server, server.scheduler, server.scheduler.requests["req-A"]

    return busy


def places(error):
    return [(site.role, site.function) for site in error.sites]


def test_a_second_free_names_both_of_vllms_lines(busy):
    server, scheduler, request = busy()
    server.abort("req-A")
    with pytest.raises(kvpool.DoubleReleaseError, match='(?s)"req-A".*FINISHED_ABORTED') as caught:
        scheduler._free_request_blocks(request)
    assert places(caught.value) == [
        ("acquired", "schedule"),
        ("first released", "_free_request_blocks"),
        ("released again", "_free_request_blocks"),
    ]


def test_a_request_that_runs_on_after_its_free_is_named_at_its_next_step(busy):
    server, _, request = busy()
    server.manager.free(request)
    with pytest.raises(kvpool.UseAfterReleaseError, match="req-A"):
        server.step()


def test_a_request_that_falls_out_of_the_queues_is_an_orphan(busy, monkeypatch, tmp_path):
    monkeypatch.setenv("KVPOOL_SNAPSHOT_DIR", str(tmp_path))
    server, scheduler, request = busy()
    scheduler.running.remove(request)
    with pytest.raises(kvpool.OrphanError, match='"req-A" is not among the live owners'):
        server.step()
    (snapshot,) = tmp_path.iterdir()
    assert json.loads(snapshot.read_text())["violation_counts"] == {"OrphanError": 1}


def test_a_deferred_free_cannot_be_made_twice(busy):
    server, scheduler, _ = busy(overlap=True, connector="IdsConnector")
    server.connector.ways = ["neither"]
    server.abort("req-A")
    assert server.manager.groups.blocks.usage().draining == 3
    scheduler.deferred_frees.append(scheduler.deferred_frees[0])
    with pytest.raises(kvpool.DoubleReleaseError, match="a step in flight of req-A"):
        server.step()


def test_a_send_that_never_ends_is_warned_of_and_keeps_its_blocks(busy, monkeypatch, tmp_path):
    monkeypatch.setenv("KVPOOL_WATCH_TIMEOUT", "0")
    monkeypatch.setenv("KVPOOL_WATCH_DIR", str(tmp_path))
    server, scheduler, request = busy(connector="IdsConnector")
    server.network_up = False
    server.abort("req-A")
    with pytest.warns(kvpool.StalledPinWarning, match='"send of req-A"'):
        server.step()
    scheduler._free_blocks(request)  # too early, and still the blocks wait for the connector
    assert server.manager.groups.blocks.usage().draining == 3
    scheduler.shutdown()
    (metrics,) = tmp_path.glob("*.prom")
    assert 'pool="blocks",state="draining",unit="block"} 3.0' in metrics.read_text()


@pytest.mark.parametrize("ending", ["shut down", "dropped"])
def test_an_engine_that_ends_with_requests_in_flight_reports_nothing(ending, caplog):
    server = CheckedServer(kind="pool", overlap=True, connector="IdsConnector")
    for number in range(6):
        server.submit(f"req-{number}", [number] * 40, 3 + number)
    for _ in range(6):
        server.step()
    ledger = server.scheduler.ledger
    assert ledger.holders()
    with caplog.at_level(logging.DEBUG, "kvpool"):
        if ending == "shut down":
            server.scheduler.shutdown()
        del server
        gc.collect()
    assert (ledger.holders(), ledger.violations) == ([], 0)
    assert not [record for record in caplog.records if record.name == "kvpool"]


def priority_trap(start, kind):
    """The later request needs a block just after the earlier one's chunk was scheduled."""
    options = {"scheduling_policy": "priority", "long_prefill_token_threshold": 32}
    server = start(server=CheckedServer, kind=kind, blocks=15, budget=64, **options)
    server.submit("low", list(range(192)), 12, priority=9)
    server.step()
    server.submit("high", list(range(500, 580)), 1, priority=0)
    server.drain()
    return server


def test_a_chunk_that_a_preemption_takes_back_is_never_served(start):
    server = priority_trap(start, "pool")
    assert server.preemptions == 1
    assert {request.status for request in server.requests} == {RequestStatus.FINISHED_LENGTH_CAPPED}


def test_stock_vllm_serves_it(start):
    with pytest.raises(AssertionError, match="low read wrong KV"):
        priority_trap(start, "stock")


def test_the_watcher_names_it(start):
    with pytest.raises(
        kvpool.UncommittedError, match='hit of "low", but was never computed'
    ) as caught:
        priority_trap(start, "watched")
    assert [site.role for site in caught.value.sites] == ["preempted", "hit"]


def test_no_token_comes_from_a_step_that_was_scheduled_after_a_failed_load(start):
    server = start(server=CheckedServer, kind="pool", overlap=True, connector="IdsConnector")
    server.connector.loads = server.connector.at_once = server.connector.failures = 1
    server.submit("req", list(range(85)), 10)
    steps = server.serve([], load=1, aborts=0)
    made = [token for _, results in steps for _, tokens, _ in results for token in tokens]
    assert server.connector.seen["failed load"] == 1
    assert made == server.texts["req"].tokens[85:95]
