"""What else the whole of vLLM asks of its allocator, judged by the tokens that come out."""

import shutil

import pytest
import torch
import transformers
from vllm.lora.request import LoRARequest

import kvpool
from tools.engines.vllm.rig import drafts, models, vision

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


@pytest.mark.parametrize(
    ("model", "overlap"),
    [
        ("attention", False),
        ("attention", True),
        ("window", True),
        ("mamba2", False),
        ("mamba2", True),
    ],
)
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


def transformers_answer(model, rows):
    answer = model.generate(inputs_embeds=rows[None], max_new_tokens=8, eos_token_id=None)
    return answer[0].tolist()


def test_adapters_salts_and_embeddings_each_have_their_own_kv(engine):
    plain, tokens = models.reference("attention"), {"prompt_token_ids": PROMPT}
    rows = plain.get_input_embeddings()(torch.tensor(PROMPT))
    other = torch.cat([rows[:40], -rows[40:]])
    asks = [
        (tokens, None, plain, rows),
        (tokens | {"cache_salt": "tenant"}, None, plain, rows),
        *[
            (tokens, LoRARequest(f"adapter-{n}", n, models.adapter(n)), models.adapted(n), rows)
            for n in (1, 2)
        ],
        *[({"prompt_embeds": each}, None, plain, each) for each in (rows, other)],
    ]
    server = engine(enable_lora=True, enable_prompt_embeds=True, max_lora_rank=8)
    answers, hits = [], []
    for ask, lora, model, inputs in asks * 2:
        answers += server.answer([ask], 8, lora_request=lora)
        assert answers[-1] == transformers_answer(model, inputs)
        hits += server.cached
    assert hits == [0, 0, 0, 0, 0, 32] + [64] * 6
    assert len(set(map(tuple, answers))) == 4


@pytest.mark.parametrize(("kind", "right"), [("pool", True), ("stock", False)])
def test_an_adapter_retrained_in_its_folder_misleads_stock_only(engine, tmp_path, kind, right):
    """It has its old name and path, and a new id, by which the worker loads the new weights."""
    server = engine(kind=kind, enable_lora=True, max_lora_rank=8)
    rows = models.reference("attention").get_input_embeddings()(torch.tensor(PROMPT))

    def answers_rightly(version):
        shutil.copytree(models.adapter(version), tmp_path, dirs_exist_ok=True)
        lora = LoRARequest("policy", version, str(tmp_path))
        (answer,) = server.answer([PROMPT], 8, lora_request=lora)
        return answer == transformers_answer(models.adapted(version), rows)

    assert answers_rightly(1)
    assert answers_rightly(2) == right
    assert server.cached == [0 if right else 64]


@pytest.mark.parametrize(("kind", "overlap"), [("pool", False), ("pool", True), ("watched", True)])
def test_prompts_that_differ_only_in_a_picture_share_what_comes_before_it(engine, kind, overlap):
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1}}
    server = engine(vision.path(), kind=kind, overlap=overlap, blocks=16, **options)
    cat, dog = prompts = [vision.prompt(20, seed, 30) for seed in (1, 2)]
    assert vision.answer(cat, 8) != vision.answer(dog, 8)
    for prompt, hit in (cat, 0), (dog, 16), (cat, 80), (dog, 80):
        assert server.answer([prompt], 8) == [vision.answer(prompt, 8)]
        assert server.cached == [hit]
    prompts += [vision.prompt(5, seed, 9) for seed in (1, 3)]
    assert server.answer(prompts, 30) == [vision.answer(prompt, 30) for prompt in prompts]
    assert server.counts["preemptions"]


@pytest.mark.parametrize("kind", ["pool", "watched"])
def test_an_encoder_which_has_no_kv_gives_transformers_embeddings(engine, tmp_path, kind):
    torch.manual_seed(0)
    shape = models.SHAPE | {"num_key_value_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(**shape)).eval().requires_grad_(False)
    bert.save_pretrained(tmp_path)
    models.tokenizer().save_pretrained(tmp_path)
    options = {"max_num_batched_tokens": 224, "enable_prefix_caching": None}
    server = engine(
        str(tmp_path), kind=kind, runner="pooling", skip_tokenizer_init=False, **options
    )
    assert server.scheduler.kv_cache_config.kv_cache_groups == []
    prompts = [PROMPT, PROMPT, PROMPT[:33], models.text(2, 200)]
    for prompt, result in zip(prompts, server.embed(prompts, use_tqdm=False), strict=True):
        first = bert(torch.tensor([prompt])).last_hidden_state[0, 0]
        assert result.outputs.embedding == pytest.approx((first / first.norm()).tolist(), abs=1e-4)
