"""Each model type that kvpool can size gives the stock cache's results, or is refused by name."""

import pytest
import torch
from transformers_.every_type import EVERY
from transformers_.zoo import advance, alone, tokens

import kvpool
from kvpool.integrations.transformers import PagedCache, PagedModel

PROMPT, OTHER = tokens(0, 11), tokens(1, 7)


@pytest.fixture
def owner():
    ledger = kvpool.Ledger()
    with ledger.owner("request") as owner:
        yield ledger, owner
    ledger.audit()


def assert_same_generation(model, cache, ids, **inputs):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(ids, past_key_values=cache, **inputs, **options)
    theirs = model.generate(ids, **inputs, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-3, rtol=2e-3)
    assert cache.get_seq_length() == ids.shape[1] + 3


@pytest.mark.parametrize(("name", "settings"), EVERY, ids=[name for name, _ in EVERY])
def test_generate_and_forward_agree_with_transformers(build, owner, name, settings):
    (ledger, owner), model = owner, build(name, **settings)
    if name == "mamba2":
        with pytest.raises(ValueError, match="got a mamba2 with none"):
            PagedModel(ledger, model, pages=32)
        return
    paged = PagedModel(ledger, model, pages=32, page_size=4)
    ids = torch.tensor([PROMPT, [0] * 4 + OTHER], device=model.device)
    assert_same_generation(model, PagedCache(paged, owner), ids, attention_mask=(ids > 0).long())

    prefixes = kvpool.PrefixCache(*paged.pools)
    long, short = prefixes.match(owner, PROMPT), prefixes.match(owner, OTHER)
    advance(paged, [long], [PROMPT[:8]])
    if name == "jamba":
        with pytest.raises(NotImplementedError, match="Jamba"):
            advance(paged, [long], [PROMPT[8:]])
        return
    chunks = advance(paged, [long, short], [PROMPT[8:10], OTHER[:2]])
    steps = advance(paged, [short, long], [OTHER[2:3], PROMPT[10:]])
    ours = torch.cat([chunks[0], steps[1], chunks[1], steps[0]])
    theirs = torch.cat([alone(model, PROMPT)[8:], alone(model, OTHER[:3])])
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", ["deepseek_v32", "llama4_text", "mimo_v2_flash"])
def test_a_type_that_can_only_be_sized_is_refused_by_name(build, name):
    with pytest.raises(ValueError, match=f"can size a {name}, but cannot run it"):
        PagedModel(kvpool.Ledger(), build(name), pages=8)
