"""The whole of vLLM in too little memory, with `host_memory`, judged by its tokens."""

import pytest
import torch
from engines.vllm_.test_whole_engine import DRAFTERS, TIGHT, conversation, transformers_texts
from engines.vllm_.test_whole_engine_features import PROMPT, transformers_answer
from vllm.lora.request import LoRARequest

from tools.engines.vllm.rig import drafts, extensible, kernels, models, vision

HOST = {"additional_config": {"kvpool": {"host_memory": "64MiB"}}}


def figures(server):
    books = server.scheduler.ledger.snapshot()
    return books["host_hit_tokens"], books["pools"][1]["saves"]


def push_out(server, seed=90):
    """Other prompts take the whole device."""
    server.answer([models.text(seed + n, 200) for n in range(2)], 1)


@pytest.mark.parametrize(
    ("model", "drafter", "overlap", "caching"),
    [
        ("attention", "no drafts", False, True),
        ("attention", "eagle", True, True),
        ("latent", "no drafts", True, True),
        ("latent", "n-gram", False, False),
        ("window", "no drafts", True, False),
        ("window", "n-gram", True, True),
        ("chunks", "no drafts", False, True),
        ("convolution", "no drafts", False, False),
        ("mamba2", "no drafts", True, True),
        ("mamba2", "eagle", True, True),
        ("states only", "no drafts", False, True),
    ],
)
def test_it_gives_transformers_tokens(engine, model, drafter, overlap, caching):
    texts, drafting = transformers_texts(model), drafter != "no drafts"
    server = engine(
        model,
        overlap=overlap,
        blocks=TIGHT[model][drafting],
        speculative_config=DRAFTERS[drafter](),
        enable_prefix_caching=caching,
        **HOST,
    )
    if drafting:
        drafts.foresee(server, texts[::-1])
    assert conversation(server.answer) == texts
    hits, saves = figures(server)
    assert server.counts["preemptions"]
    assert bool(hits) == caching
    assert saves == server.counts["preemptions"] * (not drafting or model != "mamba2")


@pytest.mark.parametrize("model", ["attention", "window", "mamba2"])
def test_without_the_copies_it_does_not(engine, model):
    server = engine(model, overlap=True, blocks=TIGHT[model][0], **HOST)
    schedule = server.scheduler.schedule

    def without_copies(*args, **kwargs):
        vars(step := schedule(*args, **kwargs)).pop("kvpool_copies", None)
        return step

    server.scheduler.schedule = without_copies
    assert conversation(server.answer) != transformers_texts(model)


@pytest.mark.parametrize(
    ("ranks", "model", "overlap"),
    [
        ("tensor_parallel_size", "mamba2", True),
        ("tensor_parallel_size", "latent", False),
        ("pipeline_parallel_size", "window", True),
        ("pipeline_parallel_size", "mamba2 twice", False),
    ],
)
def test_two_workers_each_copy_their_share(engine, ranks, model, overlap):
    blocks = 16 if model == "latent" else 30
    alone = engine(model, blocks=blocks, **HOST).scheduler._host if model == "latent" else None
    server = engine(model, overlap=overlap, blocks=blocks, **{ranks: 2}, **HOST)
    assert conversation(server.answer) == transformers_texts(model)
    assert all(figures(server))
    assert alone in (None, server.scheduler._host), "ranks with the same bytes keep one copy"


def test_blocks_of_unequal_sizes_come_back_together(engine, monkeypatch):
    def fixed_for_the_head(spec=None, own=kernels.block_sizes):
        return [16] if spec and (spec.num_kv_heads, spec.head_size) == (1, 96) else own(spec)

    monkeypatch.setattr(kernels, "block_sizes", fixed_for_the_head)
    head = drafts.eagle() | {"model": models.windowed_eagle_head(1, 96)}
    server = engine("mamba2 wide", block_size=32, blocks=36, speculative_config=head, **HOST)
    assert {group.block_size for group in server.scheduler.kv_cache_config.kv_cache_groups} == {
        16,
        32,
    }
    for _ in range(2):
        push_out(server, 90 + 2 * _)
        push_out(server, 80 + 2 * _)
        assert models.is_greedy("mamba2 wide", PROMPT, *server.answer([PROMPT], 8))
    assert server.cached == [64] == [figures(server)[0]]


def test_adapters_and_salts_keep_their_own_kv_on_the_host(engine):
    plain, tokens = models.reference("attention"), {"prompt_token_ids": PROMPT}
    rows = plain.get_input_embeddings()(torch.tensor(PROMPT))
    asks = [
        (tokens, None, plain),
        (tokens | {"cache_salt": "tenant"}, None, plain),
        (tokens, LoRARequest("adapter", 1, models.adapter(1)), models.adapted(1)),
    ]
    server = engine(enable_lora=True, max_lora_rank=8, blocks=16, **HOST)
    for hit in 0, 64:
        for ask, lora, model in asks:
            assert server.answer([ask], 8, lora_request=lora) == [transformers_answer(model, rows)]
            assert server.cached == [hit]
        push_out(server)
    assert figures(server)[0] >= 3 * 64


@pytest.mark.parametrize("model", ["attention", "mamba2"])
def test_every_layer_of_a_gpus_extensible_cache_comes_back(engine, monkeypatch, model):
    extensible.turn_on(monkeypatch)
    server, prompt = engine(model, blocks=TIGHT[model][0], **HOST), models.text(1, 70)
    for _ in range(2):
        assert models.is_greedy(model, prompt, server.answer([prompt], 8)[0])
        push_out(server), push_out(server, 80)
    assert figures(server)[0]


def test_a_turn_may_end_while_its_request_is_on_the_host(engine):
    server, first, more = engine(overlap=True, blocks=16, **HOST), models.text(58, 100), [5] * 9
    server.submit("other", models.text(8, 120), 30)
    server.submit("session", first, 8, resumable=True)
    answer = server.finish("session")[0]
    assert figures(server)[1] == 1
    assert not server.scheduler.requests["session"].num_computed_tokens
    server.step(5)
    server.submit("session", more, 6, resumable=True)
    assert models.is_greedy("attention", [*first, *answer[:-1], *more], server.finish("session")[0])
    server.core.abort_requests(["session"])


def test_a_picture_comes_back_from_the_host_and_outlasts_a_preemption(engine):
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1}}
    server = engine(vision.path(), overlap=True, blocks=16, **options, **HOST)
    prompts = [vision.prompt(5, seed, 9) for seed in range(4)] + [vision.prompt(20, 1, 30)]
    for _ in range(2):
        assert server.answer(prompts, 45) == [vision.answer(prompt, 45) for prompt in prompts]
    assert all(figures(server))


def test_a_sleep_leaves_nothing_stale_on_the_host(engine):
    server = engine("mamba2", overlap=True, blocks=TIGHT["mamba2"][0], **HOST)
    prompts = [models.text(n, 60) for n in range(4)]
    for n, prompt in enumerate(prompts):
        server.submit(str(n), prompt, 70)
    while not server.scheduler.kv_cache_manager.backups.saved:
        server.step()
    server.sleep(level=1, mode="keep")
    host = server.scheduler.kv_cache_manager.groups.host.usage()
    assert host.free == host.capacity
    server.erase_kv()
    server.wake_up()
    for n, prompt in enumerate(prompts):
        assert models.is_greedy("mamba2", prompt, server.finish(str(n))[0])
