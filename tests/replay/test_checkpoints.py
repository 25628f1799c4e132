"""A hybrid's states under overlap: they are extended, and captured without a pause."""

import pytest

import kvpool
from kvpool._replay import builtin, traces
from kvpool._replay.scheduler.request import Ending
from kvpool._replay.traces import Arrival
from kvpool.models import ModelSpec, from_config

ROOMY = {"memory": 1 << 19, "chunk": 16}
PROMPT = Arrival(0, 47, 3, (1, 2), 20)  # Its checkpoint is at 40.
LATER = PROMPT._replace(microseconds=10**7)


def step(replay, times):
    for _ in range(times):
        replay.scheduler.step()


def test_a_prompt_is_in_every_pass_though_it_leaves_a_checkpoint(sized, device):
    replay = sized(builtin.MODEL, [PROMPT], device, **ROOMY)
    request, progress = replay.scheduler.submit(0, PROMPT), []
    for _ in range(6):
        replay.scheduler.step()
        progress.append((request.states[0].tokens, request.states[0].committed))
    assert progress == [(16, 0), (32, 16), (40, 32), (47, 40), (48, 47), (49, 48)]
    assert replay.pools.prefixes.cache.peek(request.token_ids(0, 47)) == 40
    replay.scheduler.step()
    assert request.owner.ended


def test_checkpoints_cost_a_batch_no_steps(sized, device):
    trace = [Arrival(0, 3, 30), Arrival(0, 21, 2), Arrival(0, 24, 40, (1,), 16)]
    cached, plain = (
        sized(builtin.MODEL, trace, device, prefix_cache=on, memory=1 << 19, chunk=8)
        for on in (True, False)
    )
    assert cached.run().steps == plain.run().steps
    assert cached.pools.states[0].usage().cached == 1


def test_a_capture_ahead_of_its_pass_fails_the_run(sized, device):
    replay = sized(builtin.MODEL, [PROMPT, LATER], device, strict=False, **ROOMY)
    replay.model.flush = lambda: None
    summary = replay.run()
    assert summary.prefix_hit_tokens == 40
    assert summary.errors[0].startswith("request 1 has")


def test_the_capture_of_a_pass_that_fails_is_never_cached(sized, device):
    culprit = Arrival(0, 1, 9)
    replay = sized(builtin.MODEL, [culprit, PROMPT], device, **ROOMY)
    scheduler = replay.scheduler
    first, request = scheduler.submit(0, culprit), scheduler.submit(1, PROMPT)
    step(replay, 2)
    replay.faults._failures[first] = 0
    step(replay, 1)
    assert request.captures[0].tokens == 40
    step(replay, 1)
    assert (replay.metrics.restarts, replay.pools.states[0].usage().cached) == (1, 0)
    step(replay, 8)
    scheduler.submit(2, PROMPT)
    step(replay, 5)
    assert not scheduler.live
    assert (replay.metrics.prefix_hit_tokens, replay.model.wrong_bytes) == (40, 0)


def test_an_abort_between_a_capture_and_its_result_frees_it(sized, device):
    replay = sized(builtin.MODEL, [PROMPT], device, **ROOMY)
    request, states = replay.scheduler.submit(0, PROMPT), replay.pools.states[0]
    step(replay, 3)
    assert states.usage().held == 2
    replay.scheduler.end(request, Ending("aborted", "middle_chunk"))
    step(replay, 1)
    assert states.usage().free == states.usage().capacity


def test_a_state_in_flight_cannot_be_forked_as_valid(sized):
    replay = sized(builtin.MODEL, [PROMPT], "meta", **ROOMY)
    request = replay.scheduler.submit(0, PROMPT)
    step(replay, 1)
    replay.scheduler.in_flight.pop().pin.release()  # as if its result were thrown away
    with request.owner, pytest.raises(kvpool.UncommittedError):
        request.states[0].fork(request.owner)


@pytest.mark.parametrize("drafts", [0, 3])
def test_every_committed_token_was_written(sized, device, monkeypatch, drafts):
    monkeypatch.setenv("KVPOOL_STRICT_WRITES", "1")
    trace = [Arrival(n * 100_000, 30 + n, 12, (1, 2 + n % 2), 12) for n in range(12)]
    sizes = {"memory": 1 << 17, "host": 1 << 16, "faults": 0.3, "drafts": drafts}
    summary = sized(builtin.MODEL, trace, device, strict=True, **sizes).run()
    assert summary.ok, summary
    assert summary.prefix_hit_tokens > 0


def test_a_real_hybrid_hits_every_checkpoint_that_an_earlier_prompt_left(sized, public_data):
    trace = traces.read(public_data / "traces" / "mooncake_conversation.jsonl")[0][:1000]
    prompts = [each._replace(output_tokens=1) for each in trace]
    left, seen, hits = set(), set(), 0
    for each in prompts:
        blocks = tuple(each.blocks[: (each.prompt - 1) // 512])
        prefixes = [tuple(each.blocks[:n]) for n in range(each.prompt // 512 + 1)]
        usable = prefixes[: len(blocks) + 1]
        hits += 512 * max((len(prefix) for prefix in usable if prefix in left), default=0)
        left |= {blocks, max((prefix for prefix in usable if prefix in seen), key=len, default=())}
        seen.update(prefixes)
    model = from_config(public_data / "configs" / "Qwen3.5-35B.json")
    sizes = {"memory": 1 << 42, "page_size": 512, "chunk": 8192, "max_running": 1}
    summary = sized(model, prompts, "meta", **sizes).run()
    assert summary.ok
    assert summary.prefix_hit_tokens == hits > 0


@pytest.mark.parametrize("host_cache", [False, True])
def test_long_prompts_do_not_push_each_others_windows_out(sized, host_cache):
    model = ModelSpec((kvpool.KVSpec(1, 1, 8), kvpool.KVSpec(1, 1, 8, window=16)), None)
    prompts = [(1 + 10 * n, 2 + 10 * n) for n in range(8)] * 2
    trace = [Arrival(n * 10**7, 1025, 1, blocks, 512) for n, blocks in enumerate(prompts)]
    sizes = {"memory": 1 << 19, "page_size": 16, "chunk": 128, "host_cache": host_cache}
    assert sized(model, trace, "meta", **sizes).run().prefix_hit_tokens == 8 * 1024
