"""Rows that are used again after padding, images or other inputs that their ids do not tell."""

import copy

import pytest
import torch
from transformers_.zoo import advance, alone, tokens, transformers

import kvpool
from kvpool.integrations.transformers import PagedCache, PagedModel

PROMPT = tokens(0, 12)
PADDED = [0] * 4 + PROMPT
OPTIONS = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


class Bench:
    def __init__(self, model):
        self.model, self.ledger = model, kvpool.Ledger()
        self.paged = PagedModel(self.ledger, model, pages=64, page_size=4)
        self.prefixes = kvpool.PrefixCache(*self.paged.pools)
        self.owner = self.ledger.owner("request")

    def ids(self, *rows):
        return torch.tensor(rows, device=self.model.device)

    def cache(self, *rows, **options):
        return PagedCache(self.paged, self.owner, rows, **options)

    def row(self, text):
        row = self.prefixes.match(self.owner, [3])
        advance(self.paged, [row], [text])
        return row

    def prefill(self, text, **inputs):
        """As `generate()` computes a prompt."""
        cache = self.cache()
        self.model.generate(self.ids(text), past_key_values=cache, max_new_tokens=1, **inputs)
        return cache

    def padded(self):
        return self.prefill(PADDED, attention_mask=(self.ids(PADDED) > 0).long())

    def share(self, row, key):
        seqs, states = row[: len(self.paged.kv)], row[len(self.paged.kv) :]
        self.prefixes.insert(seqs, key, checkpoint=states[0].fork(self.owner) if states else None)

    def hit(self, key):
        row = self.prefixes.match(self.owner, [*key, 9])
        assert row[0].committed == len(key)
        return row

    def generates_as_stock(self, cache, text, cached=None, **inputs):
        """`cached` are the inputs of what the cache holds, which only the reference needs."""
        ours = self.model.generate(self.ids(text), past_key_values=cache, **inputs, **OPTIONS)
        theirs = self.model.generate(self.ids(text), **inputs | (cached or {}), **OPTIONS)
        assert_close(ours.logits, theirs.logits)
        assert cache.get_seq_length() == len(text) + 1


@pytest.fixture
def start(build):
    made = []

    def start(name, **settings):
        made.append(Bench(build(name, **settings)))
        return made[-1]

    yield start
    for bench in made:
        bench.owner.retire()
        bench.ledger.audit()


@pytest.mark.parametrize("name", ["llama", "mistral", "falcon_h1"])
def test_a_padded_row_goes_on_only_under_its_own_mask(start, name):
    bench, text = start(name, num_hidden_layers=2), [*PADDED, 9]
    cache, mask = bench.padded(), (bench.ids(text) > 0).long()
    bench.share(cache.rows[0], PADDED)
    for row in (cache.rows[0], bench.hit(PADDED)):
        with pytest.raises(ValueError, match="row 0 holds padding"):
            advance(bench.paged, [[lease.fork(bench.owner) for lease in row]], [[9]])
    for each in (bench.cache(bench.hit(PADDED)), copy.deepcopy(cache), cache):
        with pytest.raises(ValueError, match="tokens as padding, got .* hides 0"):
            bench.generates_as_stock(each, text, attention_mask=torch.ones_like(mask))
        with pytest.raises(ValueError, match="tokens as padding, got .* hides 0"):
            bench.model(bench.ids([9]), past_key_values=each)
        bench.generates_as_stock(each, text, attention_mask=mask)


def test_a_padded_row_that_was_cached_under_its_unpadded_ids_serves_nobody(start):
    bench = start("llama")
    bench.share(bench.padded().rows[0], PROMPT)
    with pytest.raises(ValueError, match="tokens as padding"):
        bench.generates_as_stock(bench.cache(bench.hit(PROMPT)), [*PROMPT, 9])


def test_tokens_that_were_attended_to_do_not_serve_as_padding(start):
    bench, text = start("llama"), [*PADDED, 9]
    cache = bench.cache(bench.row(PADDED))
    with pytest.raises(ValueError, match="with 0 of its first 1 tokens as padding"):
        bench.generates_as_stock(cache, text, attention_mask=(bench.ids(text) > 0).long())


def test_the_longest_row_of_a_padded_batch_is_an_ordinary_row(start):
    bench, text = start("llama"), tokens(1, 16)
    cache, ids = bench.cache(), bench.ids(PADDED, text)
    bench.model(ids, (ids > 0).long(), None, cache)
    bench.share(cache.rows[1], text)
    ours = advance(bench.paged, [bench.hit(text)], [[9]])
    assert_close(ours[0, -1], alone(bench.model, [*text, 9])[-1])
    with pytest.raises(ValueError, match="holds padding"):
        advance(bench.paged, cache.rows, [[9], [9]])


@pytest.mark.parametrize("kind", ["inputs_embeds", "position_ids", "attention_mask"])
def test_a_hit_on_the_callers_own_embeddings_positions_or_mask_is_refused(start, kind):
    bench = start("llama")
    cache, ids = bench.cache(), bench.ids(PROMPT)
    inputs = {
        "inputs_embeds": {"inputs_embeds": bench.model.get_input_embeddings()(ids) * 2},
        "position_ids": {"input_ids": ids, kind: bench.ids([*range(11, 0, -1), 11])},
        "attention_mask": {"input_ids": ids, kind: ids.new_ones(1, 1, 12, 12).bool()},
    }[kind]
    stock = transformers.DynamicCache(config=bench.model.config)
    for each in (cache, stock):
        bench.model(**inputs, past_key_values=each)
    bench.share(cache.rows[0], PROMPT)
    with pytest.raises(ValueError, match="ids do not determine"):
        advance(bench.paged, [bench.hit(PROMPT)], [[9]])
    theirs = bench.model(bench.ids([9]), past_key_values=stock).logits
    assert_close(advance(bench.paged, [bench.hit(PROMPT)], [[9]], same_inputs=True), theirs)
    assert_close(bench.model(bench.ids([9]), past_key_values=cache).logits, theirs)


def test_generate_never_stores_a_token_twice(start):
    bench = start("llama")
    with pytest.raises(ValueError, match="use_cache=False"):
        bench.generates_as_stock(bench.cache(), PROMPT, use_cache=False)
    with pytest.raises(ValueError, match="must (cover|go on)"):
        bench.generates_as_stock(bench.prefill(PROMPT), PROMPT)
    bench.generates_as_stock(bench.cache(), PROMPT, prefill_chunk_size=4)

    # Older releases chunk a prompt from its first token, whatever the cache holds.
    stock, chunked = transformers.DynamicCache(config=bench.model.config), {"prefill_chunk_size": 4}
    bench.model(bench.ids(PROMPT[:4]), past_key_values=stock)
    bench.model.generate(bench.ids(PROMPT), past_key_values=stock, max_new_tokens=1, **chunked)
    for cache in (bench.cache(bench.row(PROMPT[:4])), bench.prefill(PROMPT[:4])):
        if stock.get_seq_length() > len(PROMPT):
            with pytest.raises(ValueError, match="prefill_chunk_size"):
                bench.generates_as_stock(cache, PROMPT, **chunked)
            bench.generates_as_stock(cache, PROMPT)
        else:
            bench.generates_as_stock(cache, PROMPT, **chunked)


def qwen_image(bench, text, side=6):
    pixels = torch.linspace(-1, 1, side * side * 24, device=bench.model.device).view(-1, 24)
    return {
        "pixel_values": pixels,
        "image_grid_thw": bench.ids([1, side, side]),
        "mm_token_type_ids": (bench.ids(text) == 1).int(),
    }


def gemma_image(bench, text):
    bench.model.model.multi_modal_projector.mm_input_projection_weight.copy_(
        torch.arange(16 * 64).view(16, 64).sin()
    )
    pixels = torch.linspace(-1, 1, 192, device=bench.model.device).view(1, 3, 8, 8)
    return {"pixel_values": pixels, "token_type_ids": (bench.ids(text) == 1).long()}


IMAGES = {"qwen3_vl": (qwen_image, 9), "qwen3_5": (qwen_image, 9), "gemma3": (gemma_image, 4)}


def with_image(count):
    return (PROMPT[:6] + [1] * count + PROMPT[6:])[:16]


@pytest.mark.parametrize("name", IMAGES)
def test_a_hit_with_an_image_is_used_only_when_it_is_vouched_for(start, name):
    bench, (image, count) = start(name), IMAGES[name]
    text = with_image(count)
    longer = [*text, 9, 10]
    cache = bench.prefill(text, **image(bench, text))
    bench.share(cache.rows[0], text)
    with pytest.raises(ValueError, match="an image.*same_inputs=True"):
        bench.model.generate(
            bench.ids(longer), past_key_values=bench.cache(bench.hit(text)), **OPTIONS
        )
    with pytest.raises(ValueError, match="an image.*same_inputs=True"):
        advance(bench.paged, [bench.hit(text)], [[9]])

    vouched = bench.cache(bench.hit(text), same_inputs=True)
    for each in (vouched, copy.deepcopy(cache)):
        bench.generates_as_stock(each, longer, cached=image(bench, longer))
    theirs = bench.model(bench.ids(longer), **image(bench, longer)).logits[:, -2:]
    assert_close(advance(bench.paged, [bench.hit(text)], [[9, 10]], same_inputs=True), theirs)
    assert_close(advance(bench.paged, cache.rows, [[9, 10]]), theirs)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_text_before_an_image_serves_any_request(start, name):
    bench, (image, count) = start(name), IMAGES[name]
    text = with_image(count)
    bench.share(bench.prefill(text, **image(bench, text)).rows[0], text)
    bench.generates_as_stock(bench.cache(bench.hit(text[:4])), PROMPT)
    for cache in (bench.cache(bench.hit(text[:4])), bench.prefill(text[:4])):
        bench.generates_as_stock(cache, text, **image(bench, text))


def test_qwens_rows_keep_their_own_positions_when_requests_take_turns(start):
    bench = start("qwen3_vl")
    texts = {6: with_image(9), 4: with_image(4)}
    caches = {side: bench.cache() for side in texts}
    for side, text in texts.items():
        bench.model(bench.ids(text), past_key_values=caches[side], **qwen_image(bench, text, side))
    plain = bench.prefill(PROMPT)
    for side, text in texts.items():
        ours = bench.model(bench.ids([9]), past_key_values=caches[side]).logits
        theirs = bench.model(bench.ids([*text, 9]), **qwen_image(bench, [*text, 9], side)).logits
        assert_close(ours, theirs[:, -1:])
    ours = bench.model(bench.ids([9]), past_key_values=plain).logits
    assert_close(ours[0, -1], alone(bench.model, [*PROMPT, 9])[-1])

    text, image = bench.ids(texts[6]), qwen_image(bench, texts[6])
    with pytest.raises(ValueError, match="number an image only in a first pass"):
        bench.model(text, past_key_values=plain, **image)
    with pytest.raises(NotImplementedError, match="qwen3_vl .*M-RoPE"):
        advance(bench.paged, plain.rows, text, **image)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_gemmas_image_may_follow_cached_tokens_but_not_be_split(start, name):
    if name == "gemma3":
        bench, key = start(name), "token_type_ids"
    else:
        bench, key = start(name, use_bidirectional_attention="vision"), "mm_token_type_ids"
    ids = bench.ids(PROMPT)
    types = bench.ids([0] * 6 + [1] * 4 + [0] * 2)
    theirs = bench.model(ids, **{key: types}).logits[:, 4:]
    for given in (types, types[:, 4:]):
        ours = advance(bench.paged, [bench.row(PROMPT[:4])], ids[:, 4:], **{key: given})
        assert_close(ours, theirs)
    for given in (types, types[:, 8:]):
        with pytest.raises(NotImplementedError, match="cannot begin inside one"):
            advance(bench.paged, [bench.row(PROMPT[:8])], ids[:, 8:], **{key: given})


@pytest.mark.parametrize("through", ["cache", "forward"])
@pytest.mark.parametrize("kind", ["is_causal", "types of 0", "types of 1", "unheard of"])
def test_any_other_argument_counts_as_the_callers_own_input(start, kind, through):
    bench = start("gpt2" if "types" in kind else "llama")

    def run(row, text, **options):
        inputs = {"is_causal": {kind: False}, "unheard of": {"adapter": 1}}.get(kind)
        inputs = inputs or {"token_type_ids": bench.ids([int(kind[-1])] * len(text))}
        if through == "forward":
            advance(bench.paged, [row], [text], **inputs, **options)
        else:
            bench.model(bench.ids(text), past_key_values=bench.cache(row, **options), **inputs)

    run(row := bench.hit([]), PROMPT)
    bench.share(row, PROMPT)
    with pytest.raises(ValueError, match="ids do not determine"):
        advance(bench.paged, [bench.hit(PROMPT)], [[9]])
    run(row, [9])
    run(bench.hit(PROMPT), [9], same_inputs=True)

    bench.share(bench.row(plain := tokens(1, 8)), plain)
    with pytest.raises(ValueError, match="computed without (is_causal|token_type_ids|adapter)"):
        run(bench.hit(plain), [9])


def test_a_model_that_is_configured_to_attend_both_ways_serves_no_hit(start):
    bench = start("llama")
    bench.model.config.is_causal = False  # any earlier, and PagedModel refuses it
    bench.share(bench.row(PROMPT), PROMPT)
    with pytest.raises(ValueError, match="ids do not determine"):
        advance(bench.paged, [bench.hit(PROMPT)], [[9]])


def test_harmless_arguments_leave_a_row_that_serves_any_request(start):
    bench = start("llama")
    options = {"is_causal": True, "output_hidden_states": True, "logits_to_keep": 1, "other": None}
    advance(bench.paged, [row := bench.hit([])], [PROMPT], **options)
    bench.share(row, PROMPT)
    bench.generates_as_stock(bench.cache(bench.hit(PROMPT)), [*PROMPT, 9])


@pytest.mark.parametrize("past", [0, 4])
@pytest.mark.parametrize("route", ["move_to", "capture"])
def test_a_discarded_pass_is_known_in_every_lease_of_its_state(start, route, past):
    bench = start("falcon_h1")
    seq, state = bench.row(PROMPT[:past]) if past else bench.hit([])
    bench.ledger.extend([seq, state], 4)
    bench.paged.forward([(seq, state)], [PROMPT[4:8]])
    with bench.ledger.owner("heir") as heir:
        state = state.move_to(heir) if route == "move_to" else state.capture(heir)
        with pytest.raises(ValueError, match="consumed 4 tokens that were not committed"):
            bench.paged.forward([(seq, state)], [PROMPT[4:8]])


@pytest.mark.parametrize("early", [False, True])
def test_a_state_that_was_captured_before_its_pass_serves_nobody(start, early):
    bench = start("falcon_h1")
    bench.ledger.extend(row := bench.hit([]), len(PROMPT))
    before = row[1].capture(bench.owner)
    bench.paged.forward([row], [PROMPT])
    capture = before if early else row[1].capture(bench.owner)
    bench.ledger.commit([*row, capture], len(PROMPT))
    bench.prefixes.insert(row[:1], PROMPT, checkpoint=capture)
    cache = bench.cache(bench.hit(PROMPT))
    if not early:
        return bench.generates_as_stock(cache, [*PROMPT, 9])
    with pytest.raises(ValueError, match="12 tokens committed, but has consumed only 0"):
        bench.generates_as_stock(cache, [*PROMPT, 9])
    with pytest.raises(ValueError, match="captured before its pass"):
        advance(bench.paged, [bench.hit(PROMPT)], [[9]])
