"""Cache groups as vLLM plans them on a GPU, where a hit could be wrong or lost."""

import pytest

from tools.engines.vllm.rig.checker import CheckedServer
from tools.engines.vllm.rig.shapes import full, state, window

EAGLE = {"drafts": 3, "drafter": "eagle"}
schedulings = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


@pytest.fixture
def checked(start):
    def checked(layers, **options):
        defaults = {"kind": "pool", "blocks": 256, "budget": 8192}
        server = start(layers, server=CheckedServer, **defaults | options)
        if server.connector:
            server.connector.loads, server.connector.ways = 0, ["neither"]
        return server

    return checked


def hit_when_sent_again(server, length):
    """The worker asserts that what was hit is right."""
    for id in "first", "again":
        server.submit(f"{id} {length}", [length] * length, 2)
        server.drain()
    return server.started[f"again {length}"]


def blocks_of(server):
    return sorted(group.block_size for group in server.scheduler.kv_cache_config.kv_cache_groups)


@pytest.mark.parametrize("inside", [1, 576, None], ids=["Mamba-2", "gated delta net", "neither"])
def test_a_hybrid_whose_drafter_has_smaller_blocks_resumes_from_the_right_state(checked, inside):
    drafter = window(2048, 64, width=6144)
    server = checked([full(576, width=2048), state(576, inside=inside), drafter], **EAGLE)
    assert blocks_of(server) == [192, 576, 576]
    for length in range(1200, 2400, 100):
        assert hit_when_sent_again(server, length) == (length - 1) // 576 * 576


def test_and_one_whose_drafter_doubles_its_attention_blocks(checked):
    layers = [full(576, width=2048), state(576, inside=576), full(576, width=4096)]
    server = checked(layers, **EAGLE)
    assert blocks_of(server) == [576, 576, 1152]
    for length in range(1200, 3500, 100):
        assert hit_when_sent_again(server, length) == length // 1152 * 1152


@schedulings
def test_drafts_and_a_connector_cost_a_hybrid_no_hit(checked, overlap):
    options = EAGLE | {"connector": "IdsConnector", "overlap": overlap}
    stock, pool = (
        hit_when_sent_again(
            checked([full(576), state(576, inside=576)], kind=kind, **options), 5000
        )
        for kind in ("stock", "pool")
    )
    assert pool == stock == 4608


@schedulings
@pytest.mark.parametrize("options", [{}, EAGLE, {"connector": "IdsConnector"}], ids=str)
def test_a_hybrids_next_turn_resumes_inside_the_answer(checked, options, overlap):
    server = checked("hybrid", overlap=overlap, **options)
    if server.connector:
        server.connector.ways = ["send"]
    server.submit("first", list(range(40)), 70)
    server.drain()
    server.submit("next", [*server.requests[0].all_token_ids, 1, 2, 3], 5)
    server.drain()
    assert server.started["next"] == 96


def test_a_hybrid_without_prefix_caching_starts_at_a_real_block_size(checked):
    server = checked([full(544), state(544)], caching=False, max_model_len=131072)
    assert server.scheduler.block_size == 2_228_224
    assert hit_when_sent_again(server, 1000) == 0


@pytest.mark.parametrize("layers", [[full(544), state(544)], [full(544), window(64, 544)]])
def test_a_retention_interval_off_the_blocks_stops_start_up(checked, layers):
    with pytest.raises(ValueError, match=r"prefix_cache_retention_interval \(1024\)"):
        checked(layers, interval=1024)


@schedulings
@pytest.mark.parametrize("model", ["window", "window-only", "Llama 4"])
def test_the_last_token_of_a_loaded_prompt_has_its_whole_window(checked, model, overlap):
    server = checked(model, connector="IdsConnector", overlap=overlap, budget=256)
    connector = server.connector
    connector.failures, connector.ways = 0, ["send"]

    def whole_prompt(request, computed):
        connector.promised[request.request_id] = computed, False
        return request.num_tokens - computed, True

    connector.get_num_new_matched_tokens = whole_prompt
    for length in range(112, 130):
        server.submit(f"req-{length}", [length] * length, 1)
        server.drain()
        assert server.started[f"req-{length}"] == length - 1
    assert connector.seen == {"load": 18, "send": 18}


def test_chunked_attention_needs_nothing_from_before_its_chunk(checked):
    server = checked("Llama 4", budget=256)
    server.submit("req", list(range(140)), 20)
    for _ in range(3):
        server.step()
    held = [sum(map(bool, table)) for table in server.manager.get_block_ids("req")]
    assert sorted(held) == [1, 1, 1, 9]
    server.drain()
    for length in 129, 100:
        server.submit(f"again {length}", list(range(length)), 1)
        server.drain()
    assert (server.started["again 129"], server.started["again 100"]) == (128, 96)


def test_a_replayed_window_is_rebuilt_and_not_cached(checked):
    server = checked("DeepSeek V4.1")
    assert hit_when_sent_again(server, 700) == 640
    assert server.rows["again 700"].replay_start == 512
    assert server.manager.groups.blocks.usage().cached == 5


def test_a_window_that_one_kernel_writes_and_reads_is_shared_a_step_later(checked):
    server = checked("Inkling")
    for id in "ab":
        server.submit(id, list(range(70)), 2)
    assert list(server.step()[0].num_scheduled_tokens) == ["a"]
    server.drain()
    assert server.started["b"] == 64


def test_a_prefix_that_was_computed_again_keeps_its_checkpoint_when_the_old_copy_goes(checked):
    server = checked("hybrid", blocks=24, max_model_len=256)
    server.submit("old", list(range(150)), 1)
    server.drain()
    prompt = [*range(100), *range(500, 530)]  # whose pages are cached, with no state after them
    server.submit("new", prompt, 60)
    for _ in range(50):  # its answer needs the blocks that were the old copy's
        server.step()
    server.submit("other", [7] * 60, 1)
    server.drain()
    server.submit("again", prompt, 1)
    server.drain()
    assert (server.started["new"], server.started["again"]) == (0, 128)
