"""A router hears the same of vLLM on kvpool as of stock vLLM."""

from collections import Counter

import msgspec
import pytest
from vllm.distributed import kv_events
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from tools.engines.vllm.rig.server import chats
from tools.engines.vllm.rig.shapes import full, window

MODELS = ["attention", "latent", "window", "hybrid", "hybrid-inside", "Llama 4", "DeepSeek V4.1"]


class Router:
    """It hears the bytes that would go over the wire."""

    def __init__(self, server):
        self.blocks, self.about, self.removed, self.heard = Counter(), {}, 0, []
        server.scheduler.kv_event_publisher.publish = self.hear

    def hear(self, batch):
        wire = msgspec.msgpack.encode(batch)
        for event in msgspec.msgpack.decode(wire, type=kv_events.KVEventBatch).events:
            self.heard.append(event)
            if isinstance(event, kv_events.AllBlocksCleared):
                self.blocks.clear()
            elif isinstance(event, kv_events.BlockRemoved):
                self.removed += len(event.block_hashes)
                self.blocks.subtract((event.group_idx, block) for block in event.block_hashes)
                assert min(self.blocks.values()) >= 0
            else:
                self._store(event)

    def _store(self, event):
        fields = msgspec.structs.asdict(event)
        for name in "block_hashes", "parent_block_hash", "token_ids", "session_id":
            del fields[name]
        for i, block in enumerate(event.block_hashes):
            self.blocks[event.group_idx, block] += 1
            own = {
                name: fields[name] and fields[name][i]
                for name in ("extra_keys", "lookahead_token_ids")
            }
            self.about[event.group_idx, block] = fields | own


def listen(start, model, work, **options):
    routers = []
    for kind in "stock", "pool":
        server = start(model, kind=kind, blocks=2000, events=True, max_model_len=1024, **options)
        routers.append(Router(server))
        list(server.serve(work, load=1, aborts=0))
    return routers


@pytest.mark.parametrize("options", [{}, {"drafts": 1, "drafter": "eagle"}], ids=["plain", "eagle"])
@pytest.mark.parametrize("model", [*MODELS, [full(16), window(64, 32)]], ids=str)
def test_it_is_told_of_the_same_blocks_in_every_group(start, model, options):
    fields = [{}, {"cache_salt": "tenant"}, {"lora_request": LoRARequest("sql", 3, "/sql")}]
    work = [(prompt, outputs, fields[n % 3]) for n, (prompt, outputs) in enumerate(chats(20))]
    stock, pool = listen(start, model, work, **options)
    assert len(stock.about) > 5
    assert pool.about == stock.about


def test_with_full_attention_a_prompts_events_are_stocks_to_the_byte(start):
    work = [(prompt, 1, {"session_id": "chat"}) for prompt, _ in chats(6)]
    stock, pool = listen(
        start, "attention", [([n, *p], *rest) for n, (p, *rest) in enumerate(work)]
    )
    assert {event.session_id for event in stock.heard} == {"chat"}
    assert pool.heard == stock.heard


def test_and_so_are_those_of_a_prompt_with_an_image(start):
    image = MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(offset=20, length=30))
    events = []
    for kind in "stock", "pool":
        server = start(kind=kind, events=True)
        fields = {"mm_features": [image], "block_hasher": server.hasher}
        request = Request("req", list(range(70)), SamplingParams(), None, **fields)
        server.manager.allocate_slots(request, 70, has_scheduled_reqs=False)
        server.manager.take_mamba_prefill_checkpoints()  # which ends a step's allocations
        events.append(server.manager.take_events())
    assert any(events[0][0].extra_keys)
    assert events[1] == events[0]


@pytest.mark.parametrize("model", ["attention", "window", "hybrid"])
def test_a_request_that_asks_for_a_full_report_has_its_hit_told_again(start, model):
    again = {"extra_args": {"kv_cache_report_mode": "full"}, "session_id": "chat"}
    routers = listen(start, model, [(list(range(70)), 1), (list(range(75)), 1, again)])
    stock, pool = ([e for e in router.heard if e.session_id == "chat"] for router in routers)
    assert stock[0].token_ids == list(range(64))
    assert pool == stock


@pytest.mark.parametrize("model", MODELS)
def test_under_eviction_it_knows_just_what_is_cached(start, model):
    server = start(model, kind="pool", overlap=True, blocks=100, events=True, budget=96)
    router, blocks = Router(server), server.manager.groups.blocks
    work = [([n % 40, *prompt] * 2, outputs) for n, (prompt, outputs) in enumerate(chats(90))]
    list(server.serve(work, load=4))
    assert router.removed
    assert router.blocks.total() == blocks.usage().cached > 0
    assert server.scheduler.reset_prefix_cache()
    server.step()
    assert not router.blocks
