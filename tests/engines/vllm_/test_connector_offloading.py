"""vLLM's OffloadingConnector on kvpool's books, under the checking worker."""

import os
import random

import pytest
from engines.vllm_.test_serving import SHAPES, run

from tools.engines.vllm.rig import geometries, offloading, shapes
from tools.engines.vllm.rig.offloading import Mover, OffloadingServer

GEOMETRIES = int(os.environ.get("KVPOOL_GEOMETRIES", "80"))
OPTIONS = [
    {},
    {"spec_name": "CPUOffloadingSpec", "eviction_policy": "arc"},
    {"offload_prompt_only": False},
    {"offload_prompt_only": False, "blocks_per_chunk": 2},
    {"sync_load_budget_bytes": 1 << 30},
    {"store_trigger": "on_preemption"},
    {"store_threshold": 2, "max_tracker_size": 100},
]


def conversations(count):
    """Ten, which are more than the device holds."""
    draw = random.Random(3)

    def words(least, most):
        return [draw.randrange(20, 999) for _ in range(draw.randint(least, most))]

    histories = [words(40, 120) for _ in range(10)]
    for _ in range(count):
        history = draw.choice(histories)
        history += words(1, 25)
        yield history[:230], draw.randint(1, 40)


def counts(start, model, *, load, **options):
    """Prefill tokens, and blocks stored and loaded: stock's, and then kvpool's."""
    small = {"blocks": SHAPES[model][0], "budget": 96}
    for kind in "stock", "pool":
        server = start(model, server=OffloadingServer, kind=kind, **small, **options)
        for step, _ in enumerate(server.serve(conversations(40), load=load, aborts=0)):
            assert step < 5000, "it has stalled"
        assert server.wrong_answers() == []
        assert server.mover.counts["loaded"] > 10
        yield server.prefilled, server.mover.counts["stored"], server.mover.counts["loaded"]


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("model", ["attention", "window", "hybrid", "states-and-window"])
def test_it_gives_stocks_counts(start, model, overlap):
    answers_too = offloading.transfer_config(1 << 24, offload_prompt_only=False)
    for options in {"kv_offloading_size": 1 / 64}, {"kv_transfer_config": answers_too}:
        stock, pool = counts(start, model, load=1, overlap=overlap, **options)
        assert pool == stock

    stock, pool = counts(start, model, load=6, overlap=overlap, kv_offloading_size=1 / 64)
    if model == "attention":
        assert pool == stock
    else:  # the device evicts in another order, and so preempts and loads others
        assert pool[:2] == pytest.approx(stock[:2], rel=0.03)
        assert pool[2] == pytest.approx(stock[2], rel=0.2)


def test_also_in_chunks_of_several_blocks(start):
    chunks = offloading.transfer_config(1 << 24, block_size=32)
    stock, pool = counts(start, "window", load=1, kv_transfer_config=chunks)
    assert pool == stock


def test_and_when_it_stores_only_what_is_preempted(start):
    spills = offloading.transfer_config(1 << 24, store_trigger="on_preemption")
    options = {"kv_transfer_config": spills, "scheduler_reserve_full_isl": False}
    stock, pool = counts(start, "attention", load=8, **options)
    assert pool == stock


def with_resets(server, work, seed):
    draw = random.Random(seed)
    for item in work:
        if draw.random() < 0.04:
            server.scheduler.reset_prefix_cache(reset_connector=True)
        yield item


def random_server(start, seed, kind="pool"):
    draw, options = random.Random(seed), geometries.settings(seed)
    extra = OPTIONS[seed % len(OPTIONS)]
    options |= {
        "connector": None,
        "kv_transfer_config": offloading.transfer_config(draw.choice([1 << 18, 1 << 24]), **extra),
        "lag": draw.choice([0, 2, 9]),
        "failures": draw.choice([0, 0.2]),
    }
    return start(server=OffloadingServer, kind=kind, **options)


def test_no_request_reads_a_wrong_block_in_random_geometries(start):
    stored, loaded = set(), 0
    for seed in range(GEOMETRIES):
        print("seed", seed)
        try:
            server = random_server(start, seed)
        except (ValueError, AssertionError) as error:
            if "can end a hit inside" not in str(error):
                with pytest.raises(type(error)):
                    random_server(start, seed, "stock")
            continue
        run(server, with_resets(server, geometries.traffic(seed, 30, server), seed))
        if server.mover.counts["stored"]:
            stored.add(seed % len(OPTIONS))
        loaded += bool(server.mover.counts["loaded"])
    assert len(stored) == len(OPTIONS)
    assert loaded > GEOMETRIES / 4


@pytest.mark.parametrize(
    ("layers", "read"),
    [
        ([shapes.full(8), shapes.full(), shapes.state(48)], "state"),
        ([shapes.full(4), shapes.ring(8)], "ring"),
    ],
)
def test_it_is_refused_where_it_gives_stock_a_wrong_state(start, layers, read):
    options = {"server": OffloadingServer, "blocks": 70, "budget": 96}
    options["kv_transfer_config"] = offloading.transfer_config(1 << 18)
    with pytest.raises(ValueError, match="can end a hit inside .* use host_memory"):
        start(layers, kind="pool", **options)
    stock = start(layers, kind="stock", **options)
    with pytest.raises(AssertionError, match=f"read a wrong {read}"):
        list(stock.serve(geometries.traffic(1, 100, stock), load=6))


def test_the_worker_notices_a_store_that_is_not_flushed(start, monkeypatch):
    monkeypatch.setattr(Mover, "make_compute_wait", lambda *_: None)
    options = {"kind": "pool", "blocks": 40, "lag": 30, "kv_offloading_size": 1 / 64}
    with pytest.raises(AssertionError, match="read wrong KV"):
        run(start(server=OffloadingServer, **options), conversations(40))
