"""vLLM on kvpool's books, under a worker that follows what every block holds."""

import itertools
import os

import pytest
from vllm.v1.request import RequestStatus

from kvpool.integrations.vllm._serve.groups import Group
from kvpool.integrations.vllm._serve.states import States
from tools.engines.vllm.rig import geometries, shapes
from tools.engines.vllm.rig.checker import CheckedServer

SETTINGS = [
    {},
    {"overlap": True, "caching": False},
    {"scheduling_policy": "priority", "long_prefill_token_threshold": 48},
    {"drafts": 3},
    {"overlap": True, "drafts": 2, "drafter": "eagle"},
    {"overlap": True, "interval": None, "drafts": 3, "drafter": "modules"},
    {"overlap": True, "connector": "IdsConnector"},
    {"connector": "IdsConnector", "on_failure": "fail"},
    {"overlap": True, "connector": "IdsConnector", "drafts": 2, "drafter": "eagle"},
    {"overlap": True, "pipeline_parallel_size": 3},
]
# For each, so few blocks that requests are preempted, and how much longer its prompts are.
SHAPES = {
    "attention": (40, 1),
    "latent": (40, 1),
    "window": (60, 1),
    "window-only": (20, 1),
    "wide-and-window": (48, 1),
    "hybrid": (50, 1),
    "hybrid-cow": (50, 1),
    "hybrid-inside": (50, 1),
    "states-and-window": (80, 1),
    "states-only": (10, 1),
    "DeepSeek V4": (200, 4),
    "DeepSeek V4 with replay": (200, 4),
    "DeepSeek V4.1": (32, 4),
    "GLM5Next, Qwen4Exp": (32, 2),
    "Step5": (30, 1),
    "Llama 4": (90, 1),
    "Inkling": (110, 1),
}
GEOMETRIES = int(os.environ.get("KVPOOL_GEOMETRIES", "200"))


def run(server, work):
    """The worker asserts that each read finds what it should."""
    ledger = server.scheduler.ledger
    for step, _ in enumerate(server.serve(work, load=8)):
        assert step < 10_000, "it has stalled"
        if step % 32 == 0:
            ledger.audit()
    assert server.wrong_answers() == []
    assert (ledger.holders(), ledger.violations, server.manager.usage) == ([], 0, 0)


@pytest.mark.parametrize("model", SHAPES)
def test_no_request_reads_a_wrong_block_and_nothing_leaks(start, model):
    (blocks, longer), preemptions, transfers = SHAPES[model], 0, set()
    for options in SETTINGS:
        server = start(
            model,
            server=CheckedServer,
            kind="pool",
            blocks=blocks,
            budget=96,
            scheduler_reserve_full_isl=False,
            **options,
        )
        work = geometries.traffic(1, 40, server)
        run(server, ((sorted(prompt * longer), *rest) for prompt, *rest in work))
        finished = [r for r in server.requests if r.status == RequestStatus.FINISHED_LENGTH_CAPPED]
        assert len(finished) > 10, options
        assert server.aborts, options
        assert bool(server.hits) == options.get("caching", True), options
        assert bool(server.accepted) == ("drafts" in options), options
        if server.connector:
            transfers.update(server.connector.seen)
        preemptions += server.preemptions
    assert preemptions > 10
    assert transfers == {"load", "failed load", "send"}


def random_servers(kind, seeds, **options):
    """Those that vLLM's own start-up accepts."""
    for seed in seeds:
        try:
            server = CheckedServer(kind=kind, **geometries.settings(seed), **options)
        except ValueError:
            with pytest.raises(ValueError):
                CheckedServer(kind="stock", **geometries.settings(seed))
            continue
        try:
            print("seed", seed)
            yield server, geometries.traffic(seed, 30, server)
        finally:
            server.scheduler.shutdown()


@pytest.mark.parametrize("first", range(0, GEOMETRIES, 50))
def test_nor_in_random_geometries(first):
    served = []
    for server, work in random_servers("pool", range(first, first + 50)):
        run(server, work)
        served.append(server.preemptions)
    assert len(served) > 40
    assert sum(map(bool, served)) > 10


def test_the_watcher_raises_no_false_alarm_in_them():
    watched = 0
    for server, work in random_servers("watched", range(80)):
        server.checks_reads = False  # they are stock's, whose faults have tests of their own
        run(server, work)
        watched += 1
    assert watched > 70


def fails_in_some_geometry():
    with pytest.raises(AssertionError, match="read (a )?wrong|null block"):
        [run(*each) for each in random_servers("pool", range(400))]


def test_the_worker_notices_a_state_from_inside_a_block(monkeypatch):
    monkeypatch.setattr(States, "_in_table", lambda self, n: self.columns.get(n // self.size - 1))
    fails_in_some_geometry()


def test_the_worker_notices_a_window_that_is_a_token_short(monkeypatch):
    monkeypatch.setattr(Group, "resumes_at", lambda self, request, tokens: tokens)
    fails_in_some_geometry()


def test_a_model_with_no_kv_is_served_and_watched(start):
    for kind, overlap in itertools.product(["pool", "watched"], [False, True]):
        server = start("no KV", server=CheckedServer, kind=kind, overlap=overlap, max_model_len=256)
        run(server, geometries.traffic(1, 20, server))
        assert sum(map(len, server.answered.values())) > 200


def test_the_longest_request_fits_in_the_least_memory_that_vllm_accepts(start):
    for model, (blocks, _) in SHAPES.items():
        if model != "window-only" and model != "states-only":  # which any length fits
            server = start(
                model, server=CheckedServer, kind="pool", blocks=blocks, overlap=True, budget=96
            )
            length = min(server.max_len, 4000)
            server.submit("req", list(range(length - 70)), 70)
            server.drain()
            assert len(server.answered["req"]) == 70, model


def test_a_drafters_window_that_does_not_fit_stops_start_up(start):
    layers = [shapes.full(), shapes.drafters_window(24)]
    with pytest.raises(RuntimeError, match="longest request needs .* lower --max-model-len"):
        start(layers, kind="pool", drafts=2, drafter="eagle")
