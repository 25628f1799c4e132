"""Connectors that hold blocks by id, and free them when their stores have ended."""

import logging
import os
import random

import pytest
from engines.vllm_.test_serving import SHAPES, run
from vllm.v1.request import RequestStatus

import kvpool
from kvpool.integrations.vllm._serve.block_pool import BlockPool
from tools.engines.vllm.rig import geometries
from tools.engines.vllm.rig.checker import CheckedServer

GEOMETRIES = int(os.environ.get("KVPOOL_GEOMETRIES", "60"))
HOLDING = {"server": CheckedServer, "kind": "pool", "connector": "HoldingConnector"}


@pytest.mark.parametrize("host", [0, 200])
@pytest.mark.parametrize("model", ["attention", "window", "hybrid", "hybrid-inside"])
def test_held_blocks_keep_their_contents_through_ends_preemptions_and_windows(start, model, host):
    small = {"blocks": SHAPES[model][0], "budget": 96, "scheduler_reserve_full_isl": False}
    for overlap in False, True:
        server = start(model, overlap=overlap, host=host, **small, **HOLDING)
        run(server, geometries.traffic(1, 40, server))
        assert server.preemptions
        assert server.aborts
        assert server.connector.seen["store"] > 40
        assert bool(server.connector.seen["checkpoint"]) == model.startswith("hybrid")


def test_and_in_random_geometries(start):
    served = 0
    for seed in range(GEOMETRIES):
        options = geometries.settings(seed) | HOLDING
        host = options["blocks"] * random.Random(seed).choice([0, 0, 1, 4])
        print("seed", seed)
        try:
            server = start(**options, host=host)
        except ValueError:
            with pytest.raises(ValueError):
                start(**options | {"kind": "stock"})
            continue
        run(server, geometries.traffic(seed, 30, server))
        served += 1
    assert served > 0.8 * GEOMETRIES


@pytest.mark.parametrize("model", ["attention", "window", "hybrid"])
def test_without_the_pins_they_do_not(start, model, monkeypatch):
    monkeypatch.setattr(BlockPool, "touch", lambda *_: None)
    monkeypatch.setattr(BlockPool, "free_blocks", lambda *_: None)
    server = start(model, blocks=SHAPES[model][0], budget=96, **HOLDING)
    with pytest.raises(AssertionError, match="changed while a connector held it"):
        run(server, geometries.traffic(1, 40, server))


@pytest.fixture
def quiet(start):
    """Its connector does nothing by itself, so that the test can hold and free in its place."""

    def quiet(*args, **options):
        server = start(*args, **HOLDING | {"connector": "IdsConnector"} | options)
        server.connector.loads, server.connector.ways = 0, ["neither"]
        server.submit("req-A", [1] * 40)
        server.step()
        return server, server.blocks("req-A")

    return quiet


def draining(server):
    return server.manager.groups.blocks.usage().draining


def store(server, blocks):
    server.pool.touch(blocks)


def end_store(server, blocks):
    server.pool.free_blocks(blocks)


def test_blocks_come_back_with_the_last_of_their_holds(quiet):
    server, blocks = quiet()
    store(server, blocks)
    server.abort("req-A")
    store(server, blocks[-1:])  # which only the first hold has kept
    end_store(server, blocks)
    assert draining(server) == 3
    assert not server.scheduler.reset_prefix_cache()
    end_store(server, blocks[-1:])
    assert server.scheduler.ledger.holders() == []


def test_stores_that_overlap_on_a_shared_prefix_do_not_keep_the_first_request(quiet):
    server, before = quiet()
    store(server, before)
    server.abort("req-A")
    for number in range(4):
        server.submit(f"req-{number}", [1] * 32 + [2 + number] * 8)
        server.step()
        blocks = server.blocks(f"req-{number}")
        store(server, blocks)
        server.abort(f"req-{number}")
        end_store(server, before)
        before = blocks
        (pin,) = server.scheduler.ledger.holders()
        assert pin.id == f"a connector's hold on blocks of req-{number}"


def test_a_second_free_is_named_with_its_story(quiet):
    server, blocks = quiet()
    store(server, blocks)
    end_store(server, blocks)
    headline = f"freed block {min(blocks).block_id} and 2 more, which it did not hold"
    with pytest.raises(kvpool.DoubleReleaseError, match=headline) as caught:
        server.pool.free_blocks(blocks)
    assert [(site.role, site.function) for site in caught.value.sites] == [
        ("held", "store"),
        ("first released", "end_store"),
        ("released again", "test_a_second_free_is_named_with_its_story"),
    ]


def test_in_log_mode_it_changes_nothing(quiet, monkeypatch, caplog):
    monkeypatch.setenv("KVPOOL_WATCH", "log")
    server, blocks = quiet()
    store(server, blocks)
    with caplog.at_level(logging.ERROR, "kvpool"):
        end_store(server, blocks)
        end_store(server, blocks)
    (record,) = caplog.records
    assert "DoubleReleaseError" in record.message
    assert "first released" in record.message
    server.drain()
    assert server.requests[0].status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert (server.wrong_answers(), server.scheduler.ledger.holders()) == ([], [])


def test_a_free_of_what_it_never_held_is_named(quiet):
    server, blocks = quiet()
    with pytest.raises(kvpool.DoubleReleaseError, match="which it did not hold"):
        end_store(server, blocks)
    assert server.blocks("req-A") == blocks


@pytest.mark.parametrize("mode", ["1", "log"])
def test_a_hold_that_comes_too_late_is_named(quiet, monkeypatch, mode):
    monkeypatch.setenv("KVPOOL_WATCH", mode)
    server, blocks = quiet()
    server.abort("req-A")
    if mode == "log":
        store(server, blocks)
        end_store(server, blocks)
    else:
        with pytest.raises(kvpool.UseAfterReleaseError, match="2 more, which no request has"):
            store(server, blocks)
    assert (server.scheduler.ledger.violations, server.scheduler.ledger.holders()) == (1, [])


def test_a_hold_that_is_never_given_back_is_named_and_keeps_its_blocks(quiet, monkeypatch):
    monkeypatch.setenv("KVPOOL_WATCH_TIMEOUT", "0")
    server, blocks = quiet()
    store(server, blocks)
    server.abort("req-A")
    with pytest.warns(kvpool.StalledPinWarning, match="a connector's hold on blocks of req-A"):
        server.step()
    (pin,) = server.scheduler.ledger.holders()
    assert (pin.site.function, draining(server)) == ("store", 3)
    server.scheduler.shutdown()
    assert server.scheduler.ledger.holders() == []
