"""The watched scheduler beside the stock one, step by step."""

from collections import Counter

import pytest

from kvpool._replay import traces
from tools.engines.vllm.rig.server import chats, traced

pytestmark = pytest.mark.filterwarnings("error::kvpool.StalledPinWarning")

KINDS = ["delayed free", "no request", "deferred free", "copy-on-write", "checkpoint"]


def run_both(start, work, *, load, **options):
    """Returns the watched server, and the kinds of holder and the copies that it had."""
    stock, watched = start(kind="stock", **options), start(**options)
    ledger, work, seen = watched.scheduler.ledger, list(work), Counter()

    def compare_with_vllms_counts():
        holders = ledger.holders()
        held = {h.id: h.holdings[0].amount for h in holders if h.kind == "owner"}
        assert sum(held.values()) == sum(block.ref_cnt for block in watched.pool.blocks[1:])
        for request in watched.scheduler.running:
            assert held[request.request_id] == len(watched.blocks(request.request_id))
        seen.update(kind for kind in KINDS for holder in holders if kind in holder.id)

    watched.during_forward = compare_with_vllms_counts
    steps = zip(stock.serve(work, load=load), watched.serve(work, load=load), strict=True)
    for number, (expected, got) in enumerate(steps):
        assert got == expected
        assert number < 20_000
        seen["copies"] += bool(got[1])

    ledger.audit()
    assert (ledger.violations, ledger.holders()) == (0, [])
    assert watched.aborts
    assert any(request.num_preemptions for request in watched.requests)
    return watched, seen


@pytest.mark.parametrize("connector", [False, True], ids=["alone", "connector"])
@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("model", ["attention", "window", "hybrid-inside", "hybrid-cow"])
def test_a_full_server_with_aborts_schedules_as_stock_vllm_does(start, model, overlap, connector):
    options = {"model": model, "overlap": overlap, "connector": connector}
    _, seen = run_both(start, chats(80), load=16, blocks=70, **options)

    assert bool(seen["copies"]) == (model == "hybrid-cow")
    assert bool(seen["delayed free"]) == connector
    assert bool(seen["no request"]) == connector
    assert bool(seen["deferred free"]) == (overlap and connector)
    assert bool(seen["copy-on-write"]) == (overlap and connector and model == "hybrid-cow")
    assert bool(seen["checkpoint"]) == (overlap and connector and model == "hybrid-inside")


@pytest.mark.parametrize(
    ("trace", "model", "blocks"),
    [
        ("mooncake_conversation.jsonl", "attention", 1100),
        ("mooncake_conversation.jsonl", "hybrid-cow", 1100),
        ("azure_conversation.csv", "hybrid", 150),
    ],
)
def test_a_real_trace_raises_no_alarm(start, public_data, trace, model, blocks):
    work = traced(traces.read(public_data / "traces" / trace, 200)[0], shrink=8)
    hybrid = model != "attention"
    options = {"model": model, "overlap": hybrid, "connector": hybrid, "budget": 2048}
    server, _ = run_both(start, work, load=32, blocks=blocks, **options)
    assert len(server.requests) == 200


def test_an_id_can_be_used_again_while_its_last_blocks_wait_for_a_step(busy):
    server = busy(overlap=True, connector=True)
    server.abort("req-A")
    assert server.scheduler.deferred_frees
    server.step()
    server.submit("req-A", [3] * 40, 5)
    for _ in server.serve([], load=1, aborts=0):
        pass
    assert server.scheduler.ledger.holders() == []


def test_resetting_the_prefix_cache_preempts_everyone_without_an_alarm(busy):
    server = busy("hybrid")
    assert server.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert server.scheduler.ledger.holders() == []
    server.step()
    assert {holder.id for holder in server.scheduler.ledger.holders()} == {"req-A", "req-B"}


def test_blocks_may_be_popped_and_freed_without_the_queue(busy):
    server = busy()
    request = server.scheduler.requests["req-A"]
    server.pool.free_blocks(reversed(server.manager.pop_blocks_for_free(request)))
    server.abort("req-A")
    server.step()
    assert [holder.id for holder in server.scheduler.ledger.holders()] == ["req-B"]
