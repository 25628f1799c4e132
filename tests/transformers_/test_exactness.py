"""The example engine against the stock cache, and proof that each comparison can fail.

A story returns its requests. It calls `harm` on one of them, when the memory that the story is
about has just arrived.
"""

import pytest
import torch
from transformers_.zoo import HYBRIDS, example, stock, tokens

PROMPT = tokens(0, 10)
SIBLING = PROMPT[:8] + tokens(1, 3)
STRANGER = tokens(2, 4)


def step_until(engine, reached):
    for _ in range(50):
        if reached():
            return
        engine.step()
    pytest.fail("the engine never got there")


def on_admission(engine, request, harm):
    """Between the hit or the restore and the first pass that reads it."""
    admit = engine._admit

    def admit_and_harm(candidate):
        admit(candidate)
        if candidate is request and request.leases:
            harm(engine, request)

    engine._admit = admit_and_harm


def overwrite_all_that_is_free(engine):
    """Another request takes every page and slot that it can get, and fills them."""
    paged = engine.paged
    with engine.ledger.owner("squatter") as squatter:
        pages = set()
        for kv in paged.kv:
            seq = kv.alloc(squatter, kv.available * kv.page_size)
            pages |= set(seq.pages)
            for layer in range(kv.spec.layers):
                kv.keys(layer)[seq.pages] = kv.values(layer)[seq.pages] = torch.nan
        while paged.state and paged.state.available:
            slot = paged.state.alloc(squatter).slot
            for name in paged.state.spec.tensors:
                tensor = paged.state.tensor(name)
                tensor[:, slot] = torch.nan if tensor.is_floating_point() else -1
        return pages


def plainly(engine, new, harm):
    first, second = engine.submit(0, PROMPT, new), engine.submit(1, STRANGER, new)
    engine.step()
    engine.collect()
    harm(engine, first)
    step_until(engine, lambda: engine.flight and len(engine.flight[1]) == 2)
    engine.run()
    return first, second


def after_a_prefix_hit(engine, new, harm):
    first = engine.submit(0, PROMPT, 1)
    engine.run()
    second = engine.submit(1, SIBLING, new)
    on_admission(engine, second, harm)
    engine.run()
    assert second.reused == 8
    return first, second


def after_a_retraction(engine, new, harm):
    request = engine.submit(0, PROMPT, new)
    step_until(engine, lambda: request.output)
    pages = set(request.leases[0].pages) - {0}
    engine.retract(request)
    assert request.backup is not None
    assert pages <= overwrite_all_that_is_free(engine)
    on_admission(engine, request, harm)
    engine.run()
    return (request,)


def with_neighbours_aborted(engine, new, harm):
    inside, after = engine.submit(0, STRANGER, 99), engine.submit(1, STRANGER[:3], 99)
    request = engine.submit(2, PROMPT, new)
    step_until(engine, lambda: request.leases and request.done == 8)

    def abort_inside_the_pass(*_):
        pages = set(inside.leases[0].pages)
        engine.abort(inside)
        assert not (pages - {0}) & overwrite_all_that_is_free(engine)

    with engine.paged.model.get_input_embeddings().register_forward_hook(abort_inside_the_pass):
        engine.step()
    assert engine.flight[1] == [inside, after, request]
    engine.abort(after)
    assert engine.paged.kv[0].usage().draining
    engine.collect()
    overwrite_all_that_is_free(engine)
    harm(engine, request)
    engine.run()
    assert inside.owner.reason == after.owner.reason == "aborted"
    return (request,)


def wipe_the_state(engine, request):
    """All but its count of tokens, without which the next pass would be refused."""
    for name in engine.paged.state.spec.tensors.keys() - {"consumed"}:
        engine.paged.state.tensor(name)[:, request.leases[-1].slot] = 0


def swap_a_page(engine, request):
    """With another text's: attention does not care about the order of a request's own pages."""
    paged, kv = engine.paged, engine.paged.kv[0]
    with engine.ledger.owner("other") as other:
        row = engine.ledger.alloc(other, (kv, 0), *paged.pools[1:])
        engine.ledger.extend(row, 8)
        paged.forward([row], [tokens(3, 8)])
        ours, theirs = request.leases[0].locations(0, 4), row[0].locations(4, 8)
        kv.move(torch.cat([ours, theirs]), torch.cat([theirs, ours]))


def is_exact(model, story, harm=None):
    # Strict mode would catch the harm before the tokens could show it.
    strict = False if harm else None
    engine = example.Engine(
        model, pages=24, page_size=4, slots=8, host_bytes=1 << 22, strict=strict
    )
    new = 5 if model.name_or_path else 12
    requests = story(engine, new, harm or (lambda *_: None))
    engine.ledger.audit()
    assert all(pool.available == pool.usage().capacity for pool in engine.paged.pools)
    assert all(len(r.output) == r.max_new for r in requests)
    return all(r.output == stock(model, r.prompt, new)[: r.max_new] for r in requests)


stories = pytest.mark.parametrize(
    "story", [plainly, after_a_prefix_hit, after_a_retraction, with_neighbours_aborted]
)


@stories
@pytest.mark.parametrize("name", ["smollm2", *HYBRIDS, "gemma2", "lfm2"])
def test_tokens_equal_the_stock_caches(load, name, story):
    assert is_exact(load(name), story)


@stories
@pytest.mark.parametrize("name", HYBRIDS)
def test_tokens_differ_when_the_state_is_wiped(load, name, story):
    assert not is_exact(load(name), story, wipe_the_state)


@stories
@pytest.mark.parametrize("name", ["smollm2", *HYBRIDS])
def test_tokens_differ_when_a_page_is_swapped(load, name, story):
    assert not is_exact(load(name), story, swap_a_page)
