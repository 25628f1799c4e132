"""The whole of vLLM, with real models, serving from kvpool's books."""

import functools

import pytest
import transformers

from tools.engines.vllm.rig import drafts, models
from tools.engines.vllm.rig.engine import Engine

COUNT = 36
TIGHT = {"attention": 16, "latent": 16, "window": 30, "convolution": 28, "mamba2": 26}

schedulings = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
memories = pytest.mark.parametrize("tight", [False, True], ids=["roomy", "tight"])

# Prompts that part on and off a block's end, and two that are equal.
PROMPTS = [models.text(0, 70)[:shared] + models.text(own, own) for shared, own in (
    (70, 3), (70, 3), (64, 16), (70, 27), (32, 1), (48, 33), (0, 17),
)]  # fmt: skip


def conversation(engine):
    """Each prompt with its answer, and then each answer continued."""
    first = [p + a for p, a in zip(PROMPTS, engine.answer(PROMPTS, COUNT), strict=True)]
    again = [[*text, 7, 8, 9] for text in first[::2]]
    return first + [p + a for p, a in zip(again, engine.answer(again, COUNT), strict=True)]


@functools.cache
def stock(model):
    """Its texts, which are also transformers', and the tokens that it found cached."""
    engine = Engine(model, kind="stock")
    try:
        texts = conversation(engine)
    finally:
        engine.shutdown()
    assert all(models.is_greedy(model, text[:-COUNT], text[-COUNT:]) for text in texts)
    assert len({token for text in texts for token in text[-COUNT:]}) > 50, "it only repeats itself"
    return texts, engine.counts["hits"]


@memories
@schedulings
@pytest.mark.parametrize("model", TIGHT)
def test_it_gives_stocks_tokens(engine, model, overlap, tight):
    texts, hits = stock(model)
    pool = engine(model, overlap=overlap, blocks=TIGHT[model] if tight else None)
    assert conversation(pool) == texts
    assert bool(pool.counts["preemptions"]) == tight
    assert pool.counts["hits"] >= (1 if tight else hits) > 0


@schedulings
@pytest.mark.parametrize("model", ["window", "mamba2"])
def test_also_when_it_caches_every_page_or_none(engine, model, overlap):
    texts, hits = stock(model)
    pool = engine(model, overlap=overlap, prefix_cache_retention_interval=None)
    assert conversation(pool) == texts
    assert pool.counts["hits"] > hits
    pool = engine(model, overlap=overlap, enable_prefix_caching=False)
    assert conversation(pool) == texts
    assert pool.counts["hits"] == 0


@memories
@pytest.mark.parametrize(
    ("drafter", "overlap"),
    [("look-up", False), ("eagle", False), ("eagle", True)],
    ids=["look-up", "eagle-sync", "eagle-async"],
)
@pytest.mark.parametrize(("model", "blocks"), [("attention", 16), ("window", 44), ("mamba2", 42)])
def test_and_with_drafts_of_which_many_are_accepted(engine, model, blocks, drafter, overlap, tight):
    texts, _ = stock(model)
    pool = engine(
        model,
        overlap=overlap,
        blocks=blocks if tight else None,
        speculative_config=drafts.eagle(1) if drafter == "eagle" else dict(drafts.LOOK_UP),
    )
    drafts.foresee(pool, texts[::-1])
    assert conversation(pool) == texts
    assert 0.4 < pool.counts["accepted"] / pool.counts["drafts"] < 1
    assert bool(pool.counts["preemptions"]) == tight
    assert pool.counts["hits"]


@schedulings
def test_an_eagle_head_drafts_from_cached_kv_just_as_in_stock(engine, overlap):
    """Wrong KV in its layers would change no token, but only which drafts are accepted."""
    texts, _ = stock("attention")
    counts = []
    for kind in "stock", "pool":
        server = engine(kind=kind, overlap=overlap, speculative_config=drafts.eagle())
        assert conversation(server) == texts
        counts.append(server.counts)
    assert counts[0] == counts[1]
    assert counts[1]["accepted"] > 0.3 * counts[1]["drafts"]


@pytest.fixture(scope="module")
def smol():
    encode = transformers.AutoTokenizer.from_pretrained(models.SMOL).encode
    facts = "Paris is the capital of France. Berlin is the capital of Germany. " * 2
    prompts = [encode(f"{facts}{city} is the capital of") for city in ("Rome", "Oslo", "Tokyo")]
    engine = Engine(models.SMOL, kind="stock", max_model_len=64)
    try:
        answers = engine.answer(prompts, 20)
    finally:
        engine.shutdown()
    assert answers[0][:1] == encode(" Italy")
    assert all(map(functools.partial(models.is_greedy, models.SMOL), prompts, answers))
    return prompts, answers


@schedulings
def test_smollm2_answers_as_in_stock_with_room_and_without(engine, smol, overlap):
    prompts, answers = smol
    pool = engine(models.SMOL, overlap=overlap, blocks=8, max_model_len=64)
    assert pool.answer(prompts, 4) == [answer[:4] for answer in answers]
    assert (pool.cached, pool.counts["preemptions"]) == ([0, 16, 16], 0)
    assert pool.answer(prompts, 20) == answers
    assert pool.counts["preemptions"]
