"""Whole engines on kvpool's books, which share KV through Mooncake's real store, over TCP."""

import pytest
from engines.vllm_.test_whole_engine import (
    COUNT,
    DRAFTERS,
    PROMPTS,
    TIGHT,
    conversation,
    transformers_texts,
)
from vllm.distributed.kv_transfer import get_kv_transfer_group

from tools.engines.vllm.rig import connector, drafts, mooncake, offloading

HOST = {"additional_config": {"kvpool": {"host_memory": "64MiB"}}}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with mooncake.store(tmp_path_factory.mktemp("mooncake")) as client:
        yield client


@pytest.fixture
def stored(client, engine, request):
    """Starts an engine in too little memory. Each test has a part of the store to itself."""

    def stored(model, *, role="kv_both", extra=None, drafting=False, **options):
        config = mooncake.transfer_config(role, cache_prefix=request.node.name, **extra or {})
        return engine(model, blocks=TIGHT[model][drafting], kv_transfer_config=config, **options)

    return stored


def hit_of_a_prompt(server, model):
    """The engine has computed nothing yet, so whatever it hits is the store's."""
    prompt, text = PROMPTS[3], transformers_texts(model)[3]
    assert server.answer([prompt], COUNT) == [text[len(prompt) :]]
    return server.cached[0]


@pytest.mark.parametrize("host", [{}, HOST], ids=["alone", "with host_memory"])
@pytest.mark.parametrize("model", ["attention", "window", "mamba2"])
def test_a_second_engine_hits_what_the_first_stored(stored, model, host):
    for overlap, hit in (not host, 0), (bool(host), 96):
        server = stored(model, overlap=overlap, **host)
        assert hit_of_a_prompt(server, model) == hit
        assert conversation(server.answer) == transformers_texts(model)
        assert server.counts["preemptions"]
        assert bool(server.scheduler.ledger.snapshot()["host_hit_tokens"]) == bool(host)


@pytest.mark.parametrize(("first", "second"), [("stock", "pool"), ("pool", "stock")])
def test_it_shares_a_store_with_stock(stored, first, second):
    server = stored("mamba2", kind=first)
    assert hit_of_a_prompt(server, "mamba2") == 0
    server.drain()
    assert hit_of_a_prompt(stored("mamba2", kind=second), "mamba2") == 96


@pytest.mark.parametrize("model", ["attention", "mamba2"])
def test_with_drafts(stored, model):
    texts = transformers_texts(model)
    for hit in 0, 80:
        eagle = {"speculative_config": DRAFTERS["eagle"](), "drafting": True}
        server = stored(model, overlap=True, **eagle)
        drafts.foresee(server, texts[::-1])
        assert hit_of_a_prompt(server, model) >= hit
        assert conversation(server.answer) == texts


@pytest.mark.parametrize("model", ["attention", "mamba2"])
def test_a_producer_stores_its_answers_for_a_consumer(stored, model):
    saves = {"save_decode_cache": True, "enable_lookup": False}
    assert hit_of_a_prompt(stored(model, role="kv_producer", extra=saves), model) == 0
    looks = {"lookup_async": True, "lookup_timeout_s": 30, "lookup_rpc_port": 1, "load_async": True}
    consumer = stored(model, role="kv_consumer", extra=looks, overlap=True)
    text = transformers_texts(model)[3]
    assert consumer.answer([text[:-2]], 2) == [text[-2:]]
    assert consumer.cached == [128]


def test_beside_another_connector(client, engine):
    for hit in 0, 96:
        both = offloading.transfer_config(1 << 26), mooncake.transfer_config(cache_prefix="both")
        config = connector.several(*both)
        server = engine(
            "mamba2", overlap=True, blocks=TIGHT["mamba2"][0], kv_transfer_config=config
        )
        assert hit_of_a_prompt(server, "mamba2") == hit
        assert conversation(server.answer) == transformers_texts("mamba2")


@pytest.mark.parametrize("model", ["attention", "mamba2"])
def test_what_the_store_loses_after_a_lookup_is_computed(stored, client, model):
    assert hit_of_a_prompt(stored(model), model) == 0
    server = stored(model, overlap=True)
    look_up, found = server.scheduler.connector.get_num_new_matched_tokens, []

    def and_lose_it(*args):
        found.append(look_up(*args))
        client.remove_all(True)
        return found[-1]

    server.scheduler.connector.get_num_new_matched_tokens = and_lose_it
    hit_of_a_prompt(server, model)
    assert found[0] == (96, True)


def test_wrong_bytes_in_the_store_give_other_tokens(stored):
    """The control: the first engine's KV is erased after each pass, before it is stored."""
    first = stored("attention")
    worker = get_kv_transfer_group()
    save = worker.wait_for_save
    worker.wait_for_save = lambda: (first.erase_kv(), save())
    first.answer([PROMPTS[3]], 1)
    with pytest.raises(AssertionError):
        hit_of_a_prompt(stored("attention"), "attention")
