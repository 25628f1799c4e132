"""The whole of vLLM, with real models, serving from kvpool's books."""

import functools
import itertools

import pytest
import transformers

from tools.engines.vllm import rig
from tools.engines.vllm.rig import drafts, kernels, models
from tools.engines.vllm.rig.engine import SCHEDULERS, greedy

COUNT = 36
# Prompts that part on and off a block's end, and two that are equal.
PROMPTS = [models.text(0, 70)[:shared] + models.text(own, own) for shared, own in (
    (70, 3), (70, 3), (64, 16), (70, 27), (32, 1), (48, 33), (0, 17),
)]  # fmt: skip

# Blocks that hold the longest request and little more: without drafts, and with them.
TIGHT = {
    "attention": (16, 16),
    "latent": (16, 16),
    "window": (30, 44),
    "chunks": (30, 44),
    "convolution": (28, 44),
    "mamba2": (26, 42),
    "states only": (6, 16),
}
DRAFTERS = {
    "no drafts": lambda: None,
    "n-gram": drafts.NGRAM.copy,
    "eagle": lambda: drafts.eagle(1),
}
CACHES = {
    "default": {},
    "every page": {"prefix_cache_retention_interval": None},
    "every 64": {"prefix_cache_retention_interval": 64},
    "no cache": {"enable_prefix_caching": False},
}

schedulings = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


def vllm_starts(model, cache, drafter, *_):
    """It takes an interval only for windows, and an EAGLE head only for a model with attention."""
    if cache == "every 64" and model != "window":
        return False
    return (model, drafter) != ("states only", "eagle")


def pairwise(*factors, where):
    """Few combinations, in which any two values of different factors meet."""
    possible = [row for row in itertools.product(*factors) if where(*row)]
    pairs = {row: set(itertools.combinations(row, 2)) for row in possible}
    unmet, rows = set().union(*pairs.values()), []
    while unmet:
        rows.append(max(pairs, key=lambda row: len(pairs[row] & unmet)))
        unmet -= pairs[rows[-1]]
    return sorted(rows)


def conversation(answer):
    """Each prompt with its answer, and then each answer continued."""
    first = [p + a for p, a in zip(PROMPTS, answer(PROMPTS, COUNT), strict=True)]
    again = [[*text, 7, 8, 9] for text in first[::2]]
    return first + [p + a for p, a in zip(again, answer(again, COUNT), strict=True)]


@functools.cache
def transformers_texts(model):
    texts = conversation(lambda prompts, count: [models.answer(model, p, count) for p in prompts])
    assert len({token for text in texts for token in text[-COUNT:]}) > 50, "it only repeats itself"
    return texts


@pytest.mark.parametrize(
    ("model", "cache", "drafter", "scheduling", "memory"),
    pairwise(TIGHT, CACHES, DRAFTERS, ["sync", "async"], ["roomy", "tight"], where=vllm_starts),
)
def test_it_gives_transformers_tokens(engine, model, cache, drafter, scheduling, memory):
    texts, drafting, tight = transformers_texts(model), drafter != "no drafts", memory == "tight"

    def counts(kind):
        server = engine(
            model,
            kind=kind,
            overlap=scheduling == "async",
            blocks=TIGHT[model][drafting] if tight else None,
            speculative_config=DRAFTERS[drafter](),
            **CACHES[cache],
        )
        if drafting:
            drafts.foresee(server, texts[::-1])
        assert conversation(server.answer) == texts
        return server.counts

    pool = counts("pool")
    assert bool(pool["preemptions"]) == tight
    assert bool(pool["hits"]) == (cache != "no cache")
    if drafting:
        assert 0.4 < pool["accepted"] / pool["drafts"] < 1
    if not tight:
        assert pool["hits"] >= counts("stock")["hits"]


@pytest.mark.parametrize(
    ("model", "drafter", "overlap", "tight"),
    [
        ("attention", "eagle", True, True),
        ("latent", "no drafts", False, False),
        ("window", "n-gram", True, True),
        ("chunks", "no drafts", True, True),
        ("convolution", "no drafts", False, True),
        ("mamba2", "eagle", True, True),
        ("mamba2", "n-gram", False, False),
        ("states only", "no drafts", True, False),
    ],
)
def test_the_watcher_lets_stock_answer_with_no_false_alarm(engine, model, drafter, overlap, tight):
    texts, drafting = transformers_texts(model), drafter != "no drafts"
    server = engine(
        model,
        kind="watched",
        overlap=overlap,
        blocks=TIGHT[model][drafting] if tight else None,
        speculative_config=DRAFTERS[drafter](),
    )
    if drafting:
        drafts.foresee(server, texts[::-1])
    assert conversation(server.answer) == texts
    assert bool(server.counts["preemptions"]) == tight


@pytest.mark.parametrize(
    ("ranks", "model", "overlap"),
    [
        ("tensor_parallel_size", "mamba2", True),
        ("tensor_parallel_size", "window", False),
        ("pipeline_parallel_size", "window", True),
        ("pipeline_parallel_size", "mamba2 twice", False),
    ],
)
def test_two_workers_follow_the_one_scheduler_through_preemptions(engine, ranks, model, overlap):
    server = engine(model, overlap=overlap, blocks=30, **{ranks: 2})
    assert len(server.core.model_executor.workers) == 2
    assert conversation(server.answer) == transformers_texts(model)
    assert server.counts["preemptions"]
    assert server.counts["hits"]


@schedulings
def test_an_eagle_head_drafts_from_cached_kv_just_as_in_stock(engine, overlap):
    """Wrong KV in its layers would change no token, but only which drafts are accepted."""
    counts = []
    for kind in "stock", "pool":
        server = engine(kind=kind, overlap=overlap, speculative_config=drafts.eagle())
        assert conversation(server.answer) == transformers_texts("attention")
        counts.append(server.counts)
    assert counts[0] == counts[1]
    assert counts[1]["accepted"] > 0.3 * counts[1]["drafts"]


@pytest.mark.parametrize(
    ("heads", "sizes", "overlap"),
    [
        ((1, 96), {"state": 32, "full": 32, "window": 16}, False),
        ((1, 96), {"state": 32, "full": 32, "window": 16}, True),
        ((8, 32), {"state": 32, "full": 64, "window": 32}, True),
    ],
    ids=["smaller-sync", "smaller-async", "larger-async"],
)
def test_a_resent_prompt_resumes_from_the_right_state_beside_blocks_of_another_size(
    engine, monkeypatch, heads, sizes, overlap
):
    """A windowed EAGLE head makes blocks unequal. A checkpoint must be filed where it was taken."""

    def fixed_for_the_head(spec=None, own=kernels.block_sizes):
        """As on a backend that has one size of block."""
        return [16] if spec and (spec.num_kv_heads, spec.head_size) == heads else own(spec)

    monkeypatch.setattr(kernels, "block_sizes", fixed_for_the_head)
    head = drafts.eagle() | {"model": models.windowed_eagle_head(*heads)}
    options = {"block_size": 32, "max_num_batched_tokens": 224, "speculative_config": head}
    hits = {"stock": [], "pool": []}
    for kind in "stock", "pool":
        server = engine("mamba2 wide", kind=kind, overlap=overlap, **options)
        groups = server.scheduler.kv_cache_config.kv_cache_groups
        assert [group.block_size for group in groups] == list(sizes.values())
        for length in range(35, 200, 5):
            prompt = models.text(length, length)
            server.answer([prompt], 1)
            (answer,) = server.answer([prompt], 4)
            assert models.is_greedy("mamba2 wide", prompt, answer), length
            hits[kind] += server.cached
    assert any(hits["pool"])
    for pools, stocks in zip(hits["pool"], hits["stock"], strict=True):
        assert pools >= stocks - stocks % sizes["state"]  # stock can also resume inside a block


@pytest.fixture(scope="module")
def smol():
    encode = transformers.AutoTokenizer.from_pretrained(models.SMOL).encode
    facts = "Paris is the capital of France. Berlin is the capital of Germany. " * 2
    return [encode(f"{facts}{city} is the capital of") for city in ("Rome", "Oslo", "Tokyo")]


def test_smollm2_answers_as_in_transformers_with_room_and_without(engine, smol):
    pool = engine(models.SMOL, overlap=True, blocks=8, max_model_len=64)
    starts = pool.answer(smol, 4)
    assert (pool.cached, pool.counts["preemptions"]) == ([0, 16, 16], 0)
    for prompt, start, answer in zip(smol, starts, pool.answer(smol, 20), strict=True):
        assert answer[:4] == start
        assert models.is_greedy(models.SMOL, prompt, answer)
    assert pool.counts["preemptions"]


def test_the_rigs_llm_needs_no_option_but_the_scheduler():
    llm = rig.llm(models.SMOL, scheduler_cls=SCHEDULERS["pool"])
    try:
        assert llm.llm_engine.model_config.max_model_len == 8192
        prompt = "Paris is the capital of France. " * 10 + "Rome is the capital of"
        for hit in 0, 64:
            (result,) = llm.generate(prompt, greedy(1), use_tqdm=False)
            assert (result.outputs[0].text, result.num_cached_tokens) == (" Italy", hit)
    finally:
        llm.llm_engine.engine_core.shutdown()
