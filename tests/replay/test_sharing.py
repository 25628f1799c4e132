"""Prefix hits, sliding windows and drafts in the reference scheduler."""

import pytest

from kvpool import KVPool, KVSpec
from kvpool._replay import builtin, traces
from kvpool._replay.traces import Arrival
from kvpool.models import ModelSpec

FULL, WINDOW = KVSpec(1, 1, 8), KVSpec(3, 1, 8, window=10)
MODELS = {
    "full": ModelSpec((FULL,), None),
    "window": ModelSpec((FULL, WINDOW), None),
    "hybrid": builtin.MODEL,
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
ROOMY = {"memory": 1 << 19, "chunk": 16}


def turns(*prompts):
    """One after another, each some blocks of 20 tokens and 7 tokens of its own."""
    return [Arrival(n * 10**7, 20 * len(ids) + 7, 5, ids, 20) for n, ids in enumerate(prompts)]


@each_model
def test_a_later_turn_starts_where_the_earlier_one_ended(sized, device, model):
    trace = turns((1, 2), (1, 2, 3), (4, 5), (1, 2, 3))
    cached, plain = (
        sized(model, trace, device, prefix_cache=on, **ROOMY).run() for on in (True, False)
    )
    assert cached.ok, cached
    assert (cached.prefix_hit_tokens, plain.prefix_hit_tokens) == (40 + 60, 0)
    assert cached.steps < plain.steps


def test_cached_pages_are_not_leaks(sized):
    replay = sized(builtin.MODEL, turns((1, 2)), "meta", **ROOMY)
    assert replay.run().leaked == 0
    assert [pool.usage().cached for pool in replay.pools.all] == [47 // 4, 1, 0]


@each_model
def test_a_hit_on_another_prompt_fails_the_run(sized, device, model):
    replay = sized(model, turns((1, 2), (3, 4)), device, **ROOMY)
    prefixes, first = replay.pools.prefixes, [1] * 20 + [2] * 20 + [9] * 7

    def match_the_first_prompt(request):
        request.hold(prefixes.cache.match(request.owner, first))
        request.launched = request.committed
        prefixes.insert = lambda request: None

    def after_the_first(request, honest=prefixes.match):
        (match_the_first_prompt if request.id else honest)(request)

    prefixes.match = after_the_first
    summary = replay.run()
    assert (summary.prefix_hit_tokens, summary.ok) == (40, False)
    assert summary.errors[0].startswith("request 1 has")


def test_one_at_a_time_the_mooncake_trace_hits_all_that_it_shares(sized, public_data):
    trace = traces.read(public_data / "traces" / "mooncake_conversation.jsonl")[0]
    prompts = [each._replace(output_tokens=1) for each in trace]  # Outputs are never shared.
    sizes = {"memory": 1 << 33, "page_size": 512, "chunk": 1 << 20, "max_running": 1}
    summary = sized(MODELS["full"], prompts, "meta", **sizes).run()
    assert summary.ok
    assert summary.prefix_hit_tokens == 54_063_104


def test_a_prompt_far_longer_than_its_window_pool_runs(sized, device):
    trace = [Arrival(0, 1000, 30)] * 3
    replay = sized(MODELS["window"], trace, device, memory=80_000, chunk=16)
    summary = replay.run()
    assert summary.ok, summary
    assert (summary.finished, summary.peak_batch) == (3, 2)
    assert summary.pools["window"].capacity * 4 < 100


@each_model
def test_drafts_save_steps_and_change_no_output(sized, device, model):
    trace = [Arrival(0, 9, 40), Arrival(0, 21, 2), Arrival(0, 3, 33)]
    plain, drafted = (sized(model, trace, device, drafts=k, **ROOMY).run() for k in (0, 4))
    assert drafted.ok, drafted
    assert (drafted.output_tokens, drafted.verified_bytes) == (75, plain.verified_bytes)
    assert 0 < drafted.accepted_tokens < drafted.drafted_tokens
    assert drafted.steps < plain.steps


def test_accepted_drafts_that_are_not_lined_up_fail_the_run(sized, device, monkeypatch):
    monkeypatch.setattr(KVPool, "move", lambda *args: None)
    summary = sized(MODELS["full"], [Arrival(0, 9, 40)], device, drafts=4, **ROOMY).run()
    assert summary.wrong_bytes > 0
