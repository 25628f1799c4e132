"""vLLM with `host_memory`, under a worker that follows what every block holds, on both tiers."""

import os
import random

import pytest
from engines.vllm_.test_serving import SETTINGS, SHAPES, random_servers, run
from rigs.sharing import teach
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

import kvpool
from kvpool.integrations.vllm._serve.manager import Manager
from kvpool.integrations.vllm._serve.worker import Copies
from tools.engines.vllm.rig import geometries
from tools.engines.vllm.rig.checker import CheckedServer

GEOMETRIES = int(os.environ.get("KVPOOL_GEOMETRIES", "150"))


def figure(server, name):
    figures = server.scheduler.ledger.snapshot()
    return (figures | figures["pools"][1])[name]


def with_resets(server, work, seed):
    """Each reset stands for new weights, after which whatever either tier held is wrong."""
    draw = random.Random(seed)
    for item in work:
        if draw.random() < 0.04 and not server.connector:
            while server.in_flight:
                server.complete_one()
            assert server.scheduler.reset_prefix_cache(reset_running_requests=True)
            assert server.manager.groups.host.usage().cached == 0
            server.memory.weights += 1
        yield item


def hosted_servers(seeds):
    """From a host far smaller than the device to one that never fills."""
    for seed in seeds:
        blocks = geometries.settings(seed)["blocks"]
        host = max(round(blocks * random.Random(seed).choice([0.1, 0.6, 2, 20])), 1)
        for server, work in random_servers("pool", [seed], host=host):
            groups = server.manager.groups
            if seed % 2 and groups.cache and not server.manager.events:
                teach(groups.ledger, groups.cache, groups.page)
            yield server, with_resets(server, work, seed)


@pytest.mark.parametrize("model", SHAPES)
def test_no_request_reads_a_wrong_block_and_nothing_leaks(start, model):
    (blocks, longer), hits, saves = SHAPES[model], 0, 0
    for number, options in enumerate(SETTINGS):
        small = {"blocks": blocks, "budget": 96, "scheduler_reserve_full_isl": False}
        host = blocks * 8 if number % 3 else blocks // 2
        server = start(model, server=CheckedServer, kind="pool", host=host, **small, **options)
        work = with_resets(server, geometries.traffic(2, 25, server), number)
        run(server, ((sorted(prompt * longer), *rest) for prompt, *rest in work))
        assert server.manager.groups.host.available == host
        hits, saves = hits + figure(server, "host_hit_tokens"), saves + figure(server, "saves")
    assert hits
    assert bool(saves) == (not server.scheduler.prefix_replay_tokens)


@pytest.mark.parametrize("first", range(0, GEOMETRIES, 50))
def test_nor_in_random_geometries(first):
    hits = saves = 0
    for server, work in hosted_servers(range(first, first + 50)):
        run(server, work)
        hits += bool(figure(server, "host_hit_tokens"))
        saves += bool(figure(server, "saves"))
    assert hits > 10
    assert saves > 5


def fails_in_some_geometry(spoil=lambda server: None):
    with pytest.raises(AssertionError, match="read (a )?wrong|null block"):
        [(spoil(server), run(server, work)) for server, work in hosted_servers(range(600))]


def test_the_worker_notices_copies_that_are_left_out():
    fails_in_some_geometry(lambda server: setattr(server, "runs_copies", False))


def test_the_worker_notices_a_connectors_load_that_overtakes_a_copy(monkeypatch):
    monkeypatch.setattr(Copies, "before_a_transfer", False)
    fails_in_some_geometry()


def test_the_worker_notices_a_reset_that_spares_the_backups(monkeypatch):
    monkeypatch.setattr(Manager, "reset_prefix_cache", lambda self: True)
    with pytest.raises(AssertionError):
        [run(*each) for each in hosted_servers(range(50))]


@pytest.fixture
def crowded(start):
    """Four long answers in room for two of them, until one has been preempted."""

    def crowded(model="attention", *, host=400, fields={}, **options):  # noqa: B006
        blocks = {"attention": 24, "window": 40, "hybrid": 30, "GLM5Next, Qwen4Exp": 16}[model]
        server = start(
            model, server=CheckedServer, kind="pool", blocks=blocks, host=host, **options
        )
        for n in range(4):
            server.submit(f"req-{n}", [n] * (46 - 4 * n), 130, **fields)
        while not server.preemptions:
            server.step()
        return server

    return crowded


def finish(server):
    run(server, [])
    assert server.manager.groups.host.usage().held == 0
    return [len(answer) for answer in server.answered.values()]


@pytest.mark.parametrize("model", ["attention", "window", "hybrid", "GLM5Next, Qwen4Exp"])
@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_preempted_request_computes_no_token_twice(crowded, model, caching, overlap):
    server = crowded(model, caching=caching, overlap=overlap, budget=96)
    server.drain()
    assert finish(server) == [130] * 4
    assert server.computed_twice == 0


@pytest.mark.parametrize("model", ["attention", "window", "hybrid"])
@pytest.mark.parametrize("caching", [True, False])
def test_it_resumes_in_the_middle_of_a_block(start, model, caching):
    server = start(model, server=CheckedServer, kind="pool", host=400, caching=caching)
    server.submit("req", [1] * 37, 20)
    while server.requests[0].num_computed_tokens < 41:
        server.step()
    server.manager.may_back_up = True
    server.scheduler._preempt_request(server.scheduler.running.pop(), 0.0)
    server.drain()
    assert (server.started["req"], server.computed_twice) == (41, 0)
    assert finish(server) == [20]


@pytest.mark.parametrize(("model", "resumes"), [("attention", True), ("hybrid", False)])
def test_under_drafts_a_state_resumes_from_its_last_hit(crowded, model, resumes):
    server = crowded(model, drafts=2, drafter="eagle", overlap=True, budget=96)
    server.drain()
    assert finish(server) == [130] * 4
    assert (server.computed_twice == 0) == bool(figure(server, "saves")) == resumes


def test_with_a_full_host_it_is_computed_again(crowded):
    server = crowded(host=2)
    server.drain()
    assert finish(server) == [130] * 4
    assert server.computed_twice > 50


def waiting_on_the_host(server):
    (id, *_) = server.manager.backups.saved
    assert server.scheduler.requests[id].status is RequestStatus.PREEMPTED
    assert server.manager.groups.host.usage().held > 0
    return id


def test_an_abort_on_the_host_frees_its_backup(crowded):
    server = crowded()
    server.abort(waiting_on_the_host(server))
    assert server.manager.groups.host.usage().held == 0


@pytest.mark.parametrize(
    "update",
    [
        lambda core: core.collective_rpc("finish_weight_update"),
        lambda core: core.collective_rpc("reload_weights"),
        lambda core: core.set_weight_version("second"),
        lambda core: core.reset_prefix_cache(reset_running_requests=True),
    ],
)
def test_new_weights_leave_nothing_on_the_host(crowded, update):
    server = crowded()
    waiting_on_the_host(server)
    update(server.core)
    assert server.manager.groups.host.usage().free == 400
    server.drain()
    assert finish(server) == [130] * 4


def test_an_adapters_new_weights_drop_its_backups(crowded):
    server = crowded(fields={"lora_request": LoRARequest("tuned", 7, "folder")})
    id = waiting_on_the_host(server)
    server.scheduler.adapter_changed(7)
    server.drain()
    assert server.computed_twice > 50
    assert len(server.answered[id]) == 130


def test_a_shutdown_leaves_nothing_held(crowded):
    server = crowded()
    waiting_on_the_host(server)
    server.scheduler.shutdown()
    assert server.scheduler.ledger.holders() == []


def test_a_request_that_is_lost_on_the_host_is_named(crowded):
    server = crowded()
    del server.scheduler.requests[id := waiting_on_the_host(server)]
    server.scheduler.waiting.remove_requests([r for r in server.requests if r.request_id == id])
    with pytest.raises(kvpool.OrphanError, match=f'(?s)"{id}".*blocks? of "host"'):
        server.step()


def test_pages_that_backups_share_do_not_keep_a_request_waiting(start):
    server = start(
        server=CheckedServer, kind="pool", blocks=24, host=400, scheduling_policy="priority"
    )
    for n in range(2):
        server.submit(f"low-{n}", [1] * 200 + [n], 60, priority=5)
    server.step()
    server.submit("high", [2] * 40, 300, priority=0)
    server.drain()
    assert finish(server) == [60, 60, 300]
    assert figure(server, "saves") >= 2


def test_a_backup_is_copied_before_a_step_with_no_pass_zeroes_its_block(start):
    server = start(
        "hybrid",
        server=CheckedServer,
        kind="pool",
        host=400,
        blocks=31,
        budget=1024,
        caching=False,
        overlap=True,
        scheduling_policy="priority",
        scheduler_reserve_full_isl=False,
        max_model_len=400,
        long_prefill_token_threshold=192,
    )
    server.submit("takes its block", [1] * (server.manager.groups.sizes[0] - 1), 20, priority=5)
    server.submit("is saved", [2] * 5, 20, priority=9)
    server.step()
    server.submit("fills the rest", [3] * 190, 1, priority=0)
    server.submit("preempts the taker and itself", [4] * 390, 2, priority=3)
    server.step()
    plan = server.step()[0]
    assert plan.new_block_ids_to_zero
    assert not plan.total_num_scheduled_tokens
    server.drain()
    assert sorted(finish(server)) == [1, 2, 20, 20]


def test_a_request_that_may_skip_nothing_gets_no_backup(start):
    server = start("attention", server=CheckedServer, kind="pool", blocks=24, host=400)
    for n in range(4):
        server.submit(f"req-{n}", [n] * 40, 130)
        server.requests[-1].prefix_cache_hit_limit = 0  # as for prompt logprobs
    server.drain()
    assert server.preemptions > 0 == figure(server, "saves")


def test_a_step_during_a_sleep_copies_nothing(crowded):
    from vllm.v1.core.sched.interface import PauseState

    server = crowded()
    server.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    assert server.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert not hasattr(server.step()[0], "kvpool_copies")
    server.scheduler.set_pause_state(PauseState.UNPAUSED)
    server.drain()
    assert finish(server) == [130] * 4
