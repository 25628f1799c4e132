"""`host_memory`: its setting, its share of each worker's cache, and what an operator sees."""

import logging
import random
from collections import Counter

import pytest
import torch
from engines.vllm_.test_serving_events import Router
from vllm.distributed import kv_events
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache
from vllm.v1.worker.utils import allocate_kv_cache

from kvpool._util import host_memory
from kvpool.integrations.vllm._serve.regions import regions
from tools.engines.vllm.rig import extensible, planning
from tools.engines.vllm.rig.server import chats


def settings(**given):
    return {"additional_config": {"kvpool": given}}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"kvpool": {"host_mem": "1GiB"}}, "no setting 'host_mem'"),
        ({"kvpool": {"host_memory": "lots"}}, "cannot be 'lots'"),
        ({"kvpool": {"host_memory": -1}}, "cannot be -1"),
        ({"kvpool": {"host_memory": True}}, "cannot be True"),
        ({"kvpool": {"eviction": "arc"}}, "eviction cannot be 'arc'"),
        ({"kvpool": "1GiB"}, "must be an object"),
        ({"host_memory": "1GiB"}, 'belongs inside "kvpool"'),
    ],
)
def test_a_bad_setting_lists_the_right_ones(given, problem):
    with pytest.raises(ValueError, match=f"(?s){problem}.*host_memory: a size"):
        planning.configure(kind="pool", additional_config=given)


@pytest.mark.parametrize("kind", ["stock", "watched"])
def test_the_settings_need_the_class_that_serves(kind):
    with pytest.raises(ValueError, match="PoolScheduler"):
        planning.configure(kind=kind, **settings(host_memory="1GiB"))


def test_more_than_the_machine_allows_stops_with_both_numbers(monkeypatch):
    monkeypatch.setattr(host_memory, "_limits", lambda: [(3 << 30, "this process's cgroup allows")])
    with pytest.raises(MemoryError, match="needs 4.0 GiB .* cgroup allows 3.0 GiB"):
        planning.configure(kind="pool", **settings(host_memory="4GiB"))


def test_less_than_a_block_or_a_model_with_no_cache_is_refused(start):
    with pytest.raises(ValueError, match="host_memory is 20 B, and one block takes"):
        start(kind="pool", **settings(host_memory=20))
    with pytest.raises(ValueError, match="no KV cache to keep"):
        start("no KV", kind="pool", max_model_len=256, **settings(host_memory="1MiB"))


def test_the_memory_is_for_all_workers_together_and_one_line_says_what_it_holds(start, caplog):
    logger = logging.getLogger("vllm.kvpool")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        one = start(kind="pool", **settings(host_memory="64KiB"))
    logger.removeHandler(caplog.handler)
    two = start(kind="pool", pipeline_parallel_size=2, **settings(host_memory="64KiB"))
    blocks = (64 << 10) // one.core.block_bytes()
    assert [s.manager.groups.host.usage().capacity for s in (one, two)] == [blocks, blocks // 2]
    line = f"kvpool: the device holds 1,024 tokens, and the host {16 * blocks:,} in 64.0 KiB"
    assert line in caplog.messages


@pytest.mark.parametrize("layout", list(KVCacheLayout), ids=lambda layout: layout.name)
@pytest.mark.parametrize("model", ["attention", "window", "convolution", "DeepSeek V4"])
@pytest.mark.parametrize("extends", [False, True], ids=["fixed", "extensible"])
def test_a_blocks_regions_are_its_bytes_in_every_layer_and_no_others(
    monkeypatch, layout, model, extends
):
    shapes = planning.shapes
    several = {"attention": [shapes.full()] * 3, "convolution": [shapes.full(), shapes.state()] * 2}
    monkeypatch.setattr(shapes, "HEADS", 2)
    monkeypatch.setattr(planning, "LAYOUT", layout)
    try:
        core = planning.configure(several.get(model, model), kind="stock", max_model_len=64)
    except (ValueError, AssertionError) as error:
        assert not layout.is_block_compact or model == "DeepSeek V4", error  # noqa: PT017
        return
    (config,) = core.model_executor.planned
    caches = allocate_kv_cache(config, torch.device("cpu"), layout)
    if extends:
        extensible.turn_on(monkeypatch)
        memory = ExtensibleKVCache(config, torch.device("cpu"), layout)
        caches = allocate_kv_cache(config, torch.device("cpu"), layout, allocate=memory.allocate)
        config.num_blocks -= 3  # what is left after the warm-up
        memory.commit(config.num_blocks)
        caches |= memory.committed_views(config, layout) or {}
    found = regions(config, caches)
    for region in found:
        region[5] += 1
    for cache in caches.values():
        assert cache[5].view(torch.uint8).eq(1).all()
        assert cache.view(torch.uint8).sum() == cache[5].nbytes


@pytest.mark.parametrize("model", ["attention", "window", "hybrid", "wide-and-window"])
def test_a_router_hears_what_the_host_has(start, model):
    server = start(model, kind="pool", blocks=48, host=120, events=True, budget=96, overlap=True)
    router = Router(server)
    list(server.serve(chats(60), load=3))
    server.step()
    tiers, told = {"GPU": Counter(), "CPU": Counter()}, {}
    for event in router.heard:
        for at, block in enumerate(event.block_hashes):
            key, is_stored = (event.group_idx, block), isinstance(event, kv_events.BlockStored)
            tiers[event.medium][key] += 1 if is_stored else -1
            assert tiers[event.medium][key] >= 0
            if is_stored:
                parent = event.block_hashes[at - 1] if at else event.parent_block_hash
                about = parent, event.token_ids[at * event.block_size :][: event.block_size]
                assert told.setdefault(key, about) == about
    assert tiers["CPU"].total() == server.manager.groups.host.usage().cached > 48
    assert any(isinstance(e, kv_events.BlockRemoved) and e.medium == "CPU" for e in router.heard)


def test_eviction_learns_unless_it_is_told_not_to(start):
    draw = random.Random(0)
    work = [([draw.randrange(8) if n % 4 == 0 else 10 + n] * 100, 1) for n in range(1200)]
    hits = {}
    for name, options in {"default": {}, "lru": settings(eviction="lru")}.items():
        server = start(kind="pool", blocks=80, **options)
        list(server.serve(work, load=1, aborts=0))
        hits[name] = server.scheduler.ledger.snapshot()["prefix_hit_tokens"]
    assert hits["default"] > 1.5 * hits["lru"]
