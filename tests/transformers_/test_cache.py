"""`PagedCache` under `generate()` and in a loop, and `PagedModel.forward`."""

import copy
import runpy
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from transformers_.zoo import TINY, stock, tokens

import kvpool
from kvpool.integrations.transformers import PagedCache, PagedModel, _version

PROMPT = tokens(0, 11)


@pytest.fixture
def start(load):
    """Gives a model, its pools and a cache, and checks at the end that all came back."""
    ledger = kvpool.Ledger()
    made = []
    with ledger.owner("request") as owner:

        def start(name, pages=48):
            made.append(PagedModel(ledger, load(name), pages=pages, page_size=4, slots=8))
            return made[-1].model, made[-1], PagedCache(made[-1], owner)

        start.ledger, start.owner = ledger, owner
        yield start
    ledger.check(live=[])
    ledger.audit()
    assert all(pool.available == pool.usage().capacity for each in made for pool in each.pools)


def tensor(model, *rows):
    return torch.tensor(rows, device=model.device)


@pytest.mark.parametrize("name", ["smollm2", *TINY])
def test_a_left_padded_batch_has_the_stock_logits(start, name):
    model, _, cache = start(name)
    ids = tensor(model, PROMPT, [0] * 4 + tokens(1, 7))
    new = 3 if name == "smollm2" else 10
    options = {"attention_mask": (ids > 0).long(), "max_new_tokens": new, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(ids, past_key_values=cache, **options)
    theirs = model.generate(ids, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    assert {lease.committed for row in cache.rows for lease in row} == {len(PROMPT) + new - 1}


@pytest.mark.parametrize("name", ["llama", "gemma2", "falcon_h1", "qwen3_next"])
def test_beam_search_finds_the_stock_beams(start, name):
    model, paged, cache = start(name)
    ids = tensor(model, PROMPT)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 9}
    ours = model.generate(ids, past_key_values=cache, **options)
    assert torch.equal(ours, model.generate(ids, **options))
    assert len(start.owner.leases) == 3 * len(paged.pools)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_assisted_decoding_drops_the_rejected_drafts(start, load, name):
    model, _, cache = start(name)
    options = {"assistant_model": load("mistral"), "max_new_tokens": 10}
    ours = model.generate(tensor(model, PROMPT), past_key_values=cache, **options)
    assert ours[0, len(PROMPT) :].tolist() == stock(model, PROMPT, 10)
    assert cache.get_seq_length() == len(PROMPT) + 9


def test_a_window_gives_its_old_pages_back(start):
    model, _, cache = start("mistral", pages=4)
    ours = model.generate(tensor(model, PROMPT), past_key_values=cache, max_new_tokens=20)
    assert ours[0, len(PROMPT) :].tolist() == stock(model, PROMPT, 20)


def test_generation_goes_on_from_a_prefix_hit_and_from_a_copy(start):
    model, paged, cache = start("nemotron_h")
    prefixes = kvpool.PrefixCache(*paged.pools)
    model(tensor(model, PROMPT[:8]), past_key_values=cache)
    [(seq, state)] = cache.rows
    prefixes.insert(seq, PROMPT[:8], checkpoint=state.fork(start.owner))
    hit = PagedCache(paged, start.owner, [prefixes.match(start.owner, PROMPT)])
    for each in (hit, copy.deepcopy(cache), cache):
        assert each.get_seq_length() == 8
        ours = model.generate(tensor(model, PROMPT), past_key_values=each, max_new_tokens=6)
        assert ours[0, len(PROMPT) :].tolist() == stock(model, PROMPT, 6)
        each.reset()
    assert not start.owner.leases


def test_a_pass_that_fails_commits_nothing_and_can_be_repeated(start):
    model, _, cache = start("falcon_h1")
    model(tensor(model, PROMPT[:-1]), past_key_values=cache)
    last = tensor(model, PROMPT[-1:])
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(last, past_key_values=cache)
    assert [lease.committed for lease in cache.rows[0]] == [10, 10]
    assert cache.rows[0][1].tokens == 10
    ours = model(last, past_key_values=cache).logits[0, -1]
    theirs = model(tensor(model, PROMPT)).logits[0, -1]
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-2)


def test_a_state_whose_pass_was_discarded_is_neither_run_nor_forked(start):
    _, paged, _ = start("falcon_h1")
    row = start.ledger.alloc(start.owner, (paged.kv[0], 4), paged.state)
    with pytest.raises(ValueError, match="StateLease.* room for 4 new tokens, got 0"):
        paged.forward([row], [PROMPT[:4]])
    row[1].extend(4)
    paged.forward([row], [PROMPT[:4]])
    assert (row[1].tokens, row[1].committed) == (4, 0)
    with pytest.raises(ValueError, match="consumed 4 tokens that were not committed"):
        paged.forward([row], [PROMPT[:4]])
    with pytest.raises(kvpool.UncommittedError):
        row[1].fork(start.owner)
    start.ledger.commit(row, 4)
    assert row[1].fork(start.owner).tokens == 4


def test_a_full_pool_raises_and_keeps_what_was_generated(start):
    model, _, cache = start("llama", pages=3)
    with pytest.raises(kvpool.PoolExhaustedError):
        model.generate(tensor(model, PROMPT), past_key_values=cache, max_new_tokens=9)
    assert cache.get_seq_length() == 12
    with pytest.raises(kvpool.PoolExhaustedError):
        cache.crop(-1)
    assert cache.get_seq_length() == 12


def test_rows_of_different_lengths_ignore_what_page_zero_holds(start):
    model, paged, _ = start("llama")
    kv = paged.kv[0]
    kv.values(0)[0] = torch.nan
    texts = [PROMPT, tokens(1, 4)]
    rows = [(kv.alloc(start.owner, len(text)),) for text in texts]
    for row, text in zip(rows, texts, strict=True):
        paged.forward([row], [text[:-2]])
        row[0].commit(len(text) - 2)
    ours = paged.forward(rows, [text[-2:] for text in texts])
    theirs = torch.cat([model(tensor(model, text)).logits[:, -2:] for text in texts])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_backward_pass_is_refused_however_it_reaches_the_cache(start):
    model, _, cache = start("llama")
    ids, weight = tensor(model, PROMPT), model.model.embed_tokens.weight
    inner = []
    with model.model.norm.register_forward_hook(lambda *call: inner.append(call[-1])):
        first = model(ids, labels=ids, past_key_values=cache)
    second = model(ids, past_key_values=cache, return_dict=False)
    for result in (first.loss, first.logits, inner[0], second[0]):
        with pytest.raises(NotImplementedError, match="gradients do not flow"):
            torch.autograd.grad(result.sum(), weight, retain_graph=True)
    assert torch.autograd.grad(model(ids, labels=ids).loss, weight)[0].any()


@pytest.mark.parametrize("version", ["5.16.2", "5.28.0.dev0", "6.0.0"])
def test_an_untested_transformers_is_refused_by_name(monkeypatch, version):
    # transformers replaces its own module as it loads, so the one to patch is looked up now.
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ImportError, match=f"needs transformers{_version.TESTED}, got {version}"):
        runpy.run_path(_version.__file__)


def test_the_extra_declares_the_range_that_is_accepted():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["transformers"] == [f"transformers{_version.TESTED}"]


def test_what_cannot_be_done_is_refused_by_name(start, load):
    model, paged, cache = start("jamba")
    ids = tensor(model, PROMPT)
    model(ids, past_key_values=cache)
    [row] = cache.rows
    with pytest.raises(ValueError, match="room for 1 new tokens, got 0"):
        paged.forward([row], [[5]])
    with pytest.raises(ValueError, match="leases of its own"):
        paged.forward([row, row], [[5], [5]])
    with pytest.raises(ValueError, match="a lease of this model's"):
        paged.forward([row[:1]], [[5]])
    with pytest.raises(NotImplementedError, match="recurrent state"):
        cache.crop(-1)
    with pytest.raises(NotImplementedError, match="Jamba"):
        model(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="1 rows, got 2"):
        model(ids.repeat(2, 1), past_key_values=cache)
    with pytest.raises(RuntimeError, match=r"not to model\.forward"):
        model.forward(ids, past_key_values=cache)
    assert cache.get_seq_length() == len(PROMPT)
