"""What else the whole of vLLM asks of its allocator, judged by the tokens that come out."""

import pytest
import torch
from vllm.lora.request import LoRARequest

import kvpool
from tools.engines.vllm.rig import drafts, models

PROMPT = models.text(1, 70)
schedulings = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


def priority_trap(engine, kind, overlap=False):
    """Whether a request answers rightly after a preemption has taken back its scheduled chunk."""
    options = {"scheduling_policy": "priority", "long_prefill_token_threshold": 32}
    server = engine(kind=kind, overlap=overlap, blocks=15, max_num_batched_tokens=64, **options)
    prompt = models.text(2, 192)
    server.submit("low", prompt, 12, priority=9)
    server.step()
    server.submit("high", models.text(3, 80), 1, priority=0)
    tokens, _ = server.finish("low")
    assert server.counts["preemptions"] == 1
    return models.is_greedy("attention", prompt, tokens)


@schedulings
def test_a_chunk_that_a_preemption_takes_back_misleads_stock_only(engine, overlap):
    assert not priority_trap(engine, "stock", overlap)
    assert priority_trap(engine, "pool", overlap)


@schedulings
def test_the_watcher_names_that_fault_before_a_wrong_token(engine, overlap):
    with pytest.raises(kvpool.UncommittedError, match='hit of "low", but was never computed'):
        priority_trap(engine, "watched", overlap)


@pytest.mark.parametrize(("kind", "hashes"), [("pool", 0), ("stock", 4)])
def test_prompts_are_not_hashed_from_the_second_on(engine, kind, hashes):
    server = engine(kind=kind)
    for id in "first", "second":
        server.submit(id, PROMPT, 4)
    assert len(server.scheduler.requests["second"].block_hashes) == hashes
    assert server.finish("first")[0] == server.finish("second")[0]
    assert server.counts["hits"] == 64


@schedulings
@pytest.mark.parametrize("model", ["attention", "window", "mamba2"])
def test_a_reset_or_a_sleep_forgets_the_cache_and_requests_go_on(engine, model, overlap):
    server = engine(model, overlap=overlap)

    def hit():
        assert models.is_greedy(model, PROMPT, *server.answer([PROMPT], 4))
        return server.cached[0]

    assert (hit(), hit()) == (0, 64)
    assert server.reset_prefix_cache()
    assert (hit(), hit()) == (0, 64)
    server.sleep(level=1)
    server.erase_kv()
    server.wake_up()
    assert (hit(), hit()) == (0, 64)

    server.submit("long", PROMPT, 30)
    server.step(8)
    assert not server.reset_prefix_cache()
    server.sleep(level=1, mode="keep")
    server.erase_kv()
    server.wake_up()
    tokens, _ = server.finish("long")
    assert len(tokens) == 30
    assert models.is_greedy(model, PROMPT, tokens)


@pytest.mark.parametrize(
    ("overlap", "drafting"),
    [(False, False), (True, False), (False, True), (True, True)],
    ids=["sync", "async", "sync-drafts", "async-drafts"],
)
@pytest.mark.parametrize("model", ["attention", "window", "mamba2"])
def test_streaming_input_goes_on_from_where_each_turn_stopped(engine, model, overlap, drafting):
    """A stop token ends each turn, so that drafts and a step in flight have gone past it."""
    drafter = drafts.eagle(1) if drafting else None
    server = engine(model, overlap=overlap, speculative_config=drafter)
    texts = []
    if drafting:
        drafts.foresee(server, texts)
    text = []
    for turn, length in enumerate([45, 9, 1, 36]):
        more = models.text(10 + turn, length)
        text = text[:-1] + more  # vLLM drops a turn's last token
        expected = models.answer(model, text, 14)
        texts[:] = [text + expected]
        server.submit("session", more, 14, resumable=True, stop_token_ids=[expected[9]])
        tokens, _ = server.finish("session")
        assert tokens == expected[: expected.index(expected[9]) + 1]
        text += tokens
    server.core.abort_requests(["session"])
    assert server.answer([text], 4) == [models.answer(model, text, 4)]
    assert server.cached[0] >= 32


def test_adapters_salts_and_embeddings_each_have_their_own_kv(engine):
    rows = models.reference("attention").get_input_embeddings()(torch.tensor(PROMPT))
    other = torch.cat([rows[:40], -rows[40:]])
    tokens = {"prompt_token_ids": PROMPT}
    asks = [
        (tokens, None),
        (tokens | {"cache_salt": "tenant"}, None),
        *[(tokens, LoRARequest(f"adapter-{n}", n, models.adapter(n))) for n in (1, 2)],
        *[({"prompt_embeds": each}, None) for each in (rows, other)],
    ]
    runs = []
    for kind in "stock", "pool":
        server = engine(kind=kind, enable_lora=True, enable_prompt_embeds=True, max_lora_rank=8)
        runs.append(
            [
                (*server.answer([ask], 8, lora_request=lora), *server.cached)
                for ask, lora in asks * 2
            ]
        )
    assert runs[0] == runs[1]
    assert [hit for _, hit in runs[1]] == [0, 0, 0, 0, 0, 32] + [64] * 6
    assert len({tuple(answer) for answer, _ in runs[1]}) == 4
