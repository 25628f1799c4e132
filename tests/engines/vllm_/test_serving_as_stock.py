"""vLLM on kvpool beside stock vLLM, on the same requests."""

import pytest

from kvpool._replay import traces
from tools.engines.vllm.rig.server import chats, traced
from tools.engines.vllm.rig.shapes import full, state

AZURE, MOONCAKE = "azure_conversation.csv", "mooncake_conversation.jsonl"


def steps(server, work, load):
    """Each step's plan but for its block ids, its results, and vLLM's own figures."""
    schedule, plans = server.scheduler.schedule, []
    server.scheduler.schedule = lambda *args: plans.append(schedule(*args)) or plans[-1]
    for _, _, outputs in server.serve(work, load=load, aborts=0.01):
        plan, stats = plans.pop(), server.manager.make_prefix_cache_stats()
        starts = {new.req_id: new.num_computed_tokens for new in plan.scheduled_new_reqs}
        cached = plan.scheduled_cached_reqs
        yield {
            "tokens": plan.num_scheduled_tokens,
            "hits": starts,
            "computed": dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True)),
            "preempted": plan.preempted_req_ids,
            "outputs": outputs,
            "usage": round(server.manager.usage, 9),
            "stats": stats,
        }


def both(start, work, load, **options):
    work = list(work)
    return [list(steps(start(kind=kind, **options), work, load)) for kind in ("stock", "pool")]


def hits(run):
    return sum(sum(step["hits"].values()) for step in run)


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("trace", "blocks", "tight"),
    [(AZURE, 8000, False), (AZURE, 700, True), (MOONCAKE, 40_000, False), (MOONCAKE, 4000, True)],
)
def test_with_full_attention_every_plan_equals_stocks(
    start, public_data, trace, blocks, tight, overlap
):
    work = traced(traces.read(public_data / "traces" / trace, 500)[0], shrink=4)
    stock, pool = both(start, work, 64, overlap=overlap, blocks=blocks, budget=2048)
    for number, (expected, got) in enumerate(zip(stock, pool, strict=True)):
        assert got == expected, f"step {number}"
    assert any(step["preempted"] for step in pool) == tight
    assert bool(hits(pool)) == (trace == MOONCAKE or tight)  # a preempted request hits its own


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
def test_equal_prompts_in_one_step_share_their_blocks(start, overlap):
    server = start(kind="pool", overlap=overlap, budget=1024)
    for number in range(8):
        server.submit(f"sample-{number}", list(range(100)))
    plan = server.scheduler.schedule()
    assert [new.num_computed_tokens for new in plan.scheduled_new_reqs] == [0] + [96] * 7


@pytest.mark.parametrize(
    "options",
    [{}, {"interval": None}, {"drafts": 2, "drafter": "eagle"}],
    ids=["where needed", "every page", "eagle"],
)
@pytest.mark.parametrize(
    "model",
    [
        "window",
        "window-only",
        "wide-and-window",
        "hybrid",
        "hybrid-inside",
        "states-and-window",
        "Llama 4",
        "Step5",
    ],
)
def test_with_windows_and_states_it_hits_as_much_as_stock(start, model, options):
    stock, pool = both(start, chats(120), 16, model=model, overlap=True, blocks=400, **options)
    assert hits(pool) >= 0.97 * hits(stock) > 0


@pytest.mark.parametrize(("model", "interval"), [("window", 64), ("states-only", 0)])
def test_also_at_an_interval_and_with_states_alone(start, model, interval):
    stock, pool = both(start, chats(120), 16, model=model, blocks=400, interval=interval)
    assert hits(pool) >= 0.97 * hits(stock) > 0


def test_a_hybrid_that_is_short_of_memory_computes_no_more_prefill_than_stock(start, public_data):
    trace = traces.read(public_data / "traces" / MOONCAKE, 120)[0]
    work = [(prompt[:7000], 8 * outputs) for prompt, outputs in traced(trace, shrink=8)]
    options = {"model": [full(64), *[state(64)] * 3], "blocks": 600, "budget": 1024}
    stock, pool = both(start, work, 32, overlap=True, **options)
    assert sum(len(step["preempted"]) for step in pool) > 50
    prefills = [
        sum(n - 1 for step in run for n in step["tokens"].values()) for run in (stock, pool)
    ]
    assert prefills[1] <= 1.02 * prefills[0]


@pytest.mark.parametrize("blocks", [60_000, 12_000], ids=["roomy", "tight"])
@pytest.mark.parametrize("model", ["5 windows", "3 states"])
def test_on_a_real_trace_too(start, public_data, model, blocks):
    work = traced(traces.read(public_data / "traces" / MOONCAKE, 700)[0], shrink=2)
    work = ((prompt, min(outputs, 20)) for prompt, outputs in work)
    blocks //= 4 if model == "3 states" else 1
    stock, pool = both(start, work, 16, model=model, overlap=True, blocks=blocks, budget=8192)
    assert hits(pool) >= 0.97 * hits(stock) > 0


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("caching", [False, True], ids=["uncached", "cached"])
def test_a_window_gives_up_a_long_prompt_as_soon_as_stocks(start, caching, overlap):
    usage = []
    for kind in "stock", "pool":
        server = start("window-only", kind=kind, caching=caching, overlap=overlap)
        server.submit("req", list(range(193)))
        for _ in range(2 + overlap):
            server.step()
        usage.append(server.manager.usage)
    assert usage == [pytest.approx(4 / 63)] * 2
