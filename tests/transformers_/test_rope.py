"""Models whose keys depend on the length of the pass. Each switches past 16 tokens."""

import copy

import pytest
import torch
from transformers_.zoo import advance, alone, tokens

import kvpool
from kvpool.integrations.transformers import PagedCache, PagedModel

TEXT = tokens(0, 32)
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
DYNAMIC = {**PLAIN, "rope_type": "dynamic", "factor": 8.0}
SCALES = {"short_mscale": 1.0, "long_mscale": 1.5, "original_max_position_embeddings": 16}


def longrope(pairs=12, **more):
    factors = {"short_factor": [1.0] * pairs, "long_factor": [4.0] * pairs, "factor": 4.0}
    rope = {**PLAIN, "rope_type": "longrope", "original_max_position_embeddings": 16}
    return {"rope_parameters": rope | factors | more, "max_position_embeddings": 64}


def by_layer(settings):
    kinds = {"full_attention": settings["rope_parameters"], "sliding_attention": PLAIN}
    return {**settings, "rope_parameters": kinds, "sliding_window_pattern": 2}


PHI3 = {**longrope(8), "head_dim": 16, "original_max_position_embeddings": 16}
NTK = {"rope_parameters": DYNAMIC, "max_position_embeddings": 16}
SWITCHING = {
    "phi3": ("phi3", {**PHI3, "sliding_window": None}),
    "phi3 with a window": ("phi3", PHI3),
    "phimoe": ("phimoe", longrope(**SCALES)),
    "phimoe with yarn": (
        "phimoe",
        {"rope_parameters": {**PLAIN, **SCALES, "rope_type": "yarn", "factor": 4.0}},
    ),
    "llama": ("llama", longrope()),
    "latent": ("deepseek_v3", longrope(4)),
    "hybrid": ("falcon_h1", longrope()),
}
GROWING = {"dynamic": ("llama", NTK), "dynamic by layer": ("gemma3_text", by_layer(NTK))}
MODELS = SWITCHING | GROWING
# transformers itself raises at this one's second pass beyond the switch.
ONCE = {"by layer": ("gemma3_text", by_layer(longrope()))}


class Bench:
    def __init__(self, model):
        self.model, self.ledger = model, kvpool.Ledger()
        self.paged = PagedModel(self.ledger, model, pages=96, page_size=4)
        self.prefixes = kvpool.PrefixCache(*self.paged.pools)
        self.owner = self.ledger.owner("request")
        # Dynamic NTK remembers its passes, so each reference runs on a model that has had none.
        self._unused = copy.deepcopy(model)

    def fresh(self):
        return copy.deepcopy(self._unused)

    def row(self, length=0):
        row = self.prefixes.match(self.owner, [1])
        if length:
            self.is_right([row], length)
        return row

    def is_right(self, rows, new):
        starts = [row[0].committed for row in rows]
        ours = advance(self.paged, rows, [TEXT[start : start + new] for start in starts])
        theirs = [alone(self.fresh(), TEXT[: start + new])[start:] for start in starts]
        torch.testing.assert_close(ours, torch.stack(theirs), atol=2e-3, rtol=2e-3)

    def is_refused(self, rows, new, why):
        before = [lease.committed for row in rows for lease in row]
        with pytest.raises(ValueError, match=f"{self.model.config.model_type}'s .* 16 .*{why}"):
            self.is_right(rows, new)
        assert [lease.committed for row in rows for lease in row] == before

    def share(self, row):
        seqs, states = row[: len(self.paged.kv)], row[len(self.paged.kv) :]
        checkpoint = states[0].fork(self.owner) if states else None
        self.prefixes.insert(seqs, TEXT[: row[0].committed], checkpoint=checkpoint)

    def hit(self, length):
        row = self.prefixes.match(self.owner, TEXT[: length + 1])
        assert row[0].committed == length
        return row

    def generates_as_stock(self, cache, length, **options):
        ids = torch.tensor([TEXT[:length]], device=self.model.device)
        options |= {"max_new_tokens": 8}
        ours = self.model.generate(ids, past_key_values=cache, **options)
        # These compute their text again at the switch, which older stock caches get wrong.
        options["use_cache"] = self.model.config.model_type not in ("phi3", "phimoe")
        assert torch.equal(ours, self.fresh().generate(ids, **options))
        assert cache.get_seq_length() == length + 7


@pytest.fixture
def start(build):
    made = []

    def start(name):
        kind, settings = (MODELS | ONCE)[name]
        made.append(Bench(build(kind, num_hidden_layers=2, **settings)))
        return made[-1]

    yield start
    for bench in made:
        bench.owner.retire()
        bench.ledger.audit()


@pytest.mark.parametrize("name", MODELS)
def test_generate_passes_the_switch_as_the_stock_cache_does(start, name):
    bench = start(name)
    for length, beams in [(12, 1), (12, 2), (20, 1)]:
        cache = PagedCache(bench.paged, bench.owner)
        assert cache
        bench.generates_as_stock(cache, length, num_beams=beams)
        alone(bench.model, TEXT[:1])


def test_phi3_computes_a_hit_again_in_the_pools(start):
    bench = start("phi3")
    bench.share(bench.row(12))
    cache = PagedCache(bench.paged, bench.owner, [bench.hit(12)])
    bench.generates_as_stock(cache, 20)
    cache.crop(-7)
    bench.is_right(cache.rows, 3)


def test_phi3_refuses_to_compute_again_from_a_part_of_its_text(start):
    bench = start("phi3")
    cache = PagedCache(bench.paged, bench.owner, [bench.row(4)])
    ids, mask = (torch.tensor([x], device=bench.model.device) for x in (TEXT[4:24], [1] * 24))
    with pytest.raises(ValueError, match="whole text again"):
        bench.model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=1)
    assert cache.get_seq_length() == 4


def test_phi3_still_takes_embeddings_and_can_be_copied(start):
    bench = start("phi3")
    cache, twin = PagedCache(bench.paged, bench.owner), copy.deepcopy(bench.model)
    embeds = twin.get_input_embeddings()(torch.tensor([TEXT[:8]], device=twin.device))
    options = {"inputs_embeds": embeds, "max_new_tokens": 4}
    ours = bench.model.generate(past_key_values=cache, **options)
    assert torch.equal(ours, twin.generate(**options))


def test_phi3_keeps_its_salt_when_it_computes_again(start):
    bench = start("phi3")
    cache = PagedCache(bench.paged, bench.owner, [bench.prefixes.match(bench.owner, TEXT, salt=7)])
    bench.generates_as_stock(cache, 20)
    bench.prefixes.insert(cache.rows[0], TEXT[:20])
    assert (bench.prefixes.peek(TEXT), bench.prefixes.peek(TEXT, salt=7)) == (0, 20)


@pytest.mark.parametrize("name", MODELS | ONCE)
def test_a_chunk_may_reach_the_switch_but_not_cross_it(start, name):
    bench = start(name)
    row = bench.row(12)
    bench.is_refused([row], 5, "another length than 17")
    bench.is_right([row], 4)
    bench.is_refused([row], 1, "another length than 17")


@pytest.mark.parametrize("name", SWITCHING)
def test_longrope_goes_on_from_a_first_chunk_past_the_switch(start, name):
    bench = start(name)
    first, second = bench.row(17), bench.row(24)
    bench.is_right([first, second], 3)
    bench.share(first)
    bench.is_right([bench.hit(20), second], 1)


@pytest.mark.parametrize("name", MODELS)
def test_a_neighbour_past_the_switch_is_refused(start, name):
    bench = start(name)
    short, long = bench.row(4), bench.row(20)
    bench.is_refused([long, short], 1, "row 1, of 5 tokens.* neighbour of 21")
    bench.is_refused([bench.row(), long], 1, "row 0, of 1 tokens")
    bench.is_right([short, bench.row(12)], 4)


@pytest.mark.parametrize("name", ["phi3", "llama", "latent", "dynamic"])
def test_a_hit_serves_only_the_lengths_that_it_was_computed_for(start, name):
    bench = start(name)
    bench.share(bench.row(20))
    bench.is_refused([bench.hit(8)], 2, "another length than 10")
    with pytest.raises(ValueError, match="another length than 10"):
        bench.generates_as_stock(PagedCache(bench.paged, bench.owner, [bench.hit(8)]), 10)
    bench.is_right([bench.hit(8)], 12)


def test_a_hit_whose_first_pages_are_a_short_requests_is_refused(start):
    bench = start("phi3")
    bench.share(bench.row(8))
    bench.share(bench.row(24))
    bench.is_refused([bench.hit(24)], 1, "another length")


def test_a_short_requests_checkpoint_on_a_long_ones_pages_is_refused(start):
    bench = start("hybrid")
    bench.share(bench.row(20))
    bench.share(bench.row(8))
    bench.is_refused([bench.hit(8)], 12, "another length")


def test_what_generate_built_on_stale_keys_is_refused_after_they_left_the_window(build):
    bench = Bench(build("mistral", num_hidden_layers=2, **longrope()))
    with bench.owner:
        cache = PagedCache(bench.paged, bench.owner)
        bench.generates_as_stock(cache, 16)
        bench.is_refused(cache.rows, 1, "another length")


def test_a_backup_keeps_what_its_keys_were_computed_for(start):
    bench = start("hybrid")
    host = kvpool.BackupStore(bench.ledger, capacity_bytes=1 << 22)
    bench.row(16), bench.row(17)
    leases = host.save(bench.owner).restore()
    bench.is_refused([leases[:2]], 2, "another length")
    bench.is_right([leases[2:]], 1)


@pytest.mark.parametrize("name", GROWING)
def test_dynamic_ntk_takes_whole_prompts_in_any_order_but_cannot_go_on(start, name):
    bench = start(name)
    rows = [bench.row(length) for length in (30, 20, 16)]
    bench.is_refused(rows[:1], 1, "another length than 31")
