"""A router hears the same of vLLM on kvpool as of stock vLLM."""

import msgspec
import pytest
from vllm.distributed import kv_events
from vllm.lora.request import LoRARequest

from tools.engines.vllm.rig.server import chats


class Router:
    """It knows a block by all that leads up to it, from the bytes that would go over the wire."""

    def __init__(self, server):
        self.blocks, self.removed = {}, 0
        server.scheduler.kv_event_publisher.publish = self.hear

    def hear(self, batch):
        wire = msgspec.msgpack.encode(batch)
        for event in msgspec.msgpack.decode(wire, type=kv_events.KVEventBatch).events:
            if isinstance(event, kv_events.AllBlocksCleared):
                self.blocks.clear()
            elif isinstance(event, kv_events.BlockRemoved):
                self.removed += len([self.blocks.pop(block) for block in event.block_hashes])
            else:
                key, size = (
                    self.blocks[event.parent_block_hash] if event.parent_block_hash else (),
                    event.block_size,
                )
                about = (
                    event.lora_id,
                    event.lora_name,
                    event.medium,
                    event.group_idx,
                    event.kv_cache_spec_kind,
                )
                for i, block in enumerate(event.block_hashes):
                    ahead = (
                        tuple(event.lookahead_token_ids[i]) if event.lookahead_token_ids else None
                    )
                    tokens = tuple(event.token_ids[i * size : (i + 1) * size])
                    self.blocks[block] = key = (*key, (tokens, event.extra_keys[i], ahead, about))


@pytest.mark.parametrize("options", [{}, {"drafts": 1, "eagle": True}], ids=["plain", "eagle"])
def test_it_is_told_the_same_tokens_salts_and_adapters(start, options):
    fields = [{}, {"cache_salt": "tenant"}, {"lora_request": LoRARequest("sql", 3, "/sql")}]
    work = [(prompt, 1, fields[n % 3]) for n, (prompt, _) in enumerate(chats(20))]
    known = []
    for kind in "stock", "pool":
        server = start(kind=kind, blocks=999, events=True, **options)
        router = Router(server)
        list(server.serve(work, load=1, aborts=0))
        known.append(set(router.blocks.values()))
    assert len(known[0]) > 50
    assert known[1] == known[0]


@pytest.mark.parametrize("model", ["attention", "window", "hybrid"])
def test_under_eviction_it_knows_just_what_is_cached(start, model):
    server = start(model, kind="pool", overlap=True, blocks=64, events=True)
    router, work = Router(server), list(chats(60))
    list(server.serve(work, load=4))
    assert router.removed
    known = {sum((block[0] for block in key), ()) for key in router.blocks.values()}
    for prompt, _ in work:
        ends = [end for end in range(16, len(prompt), 16) if tuple(prompt[:end]) in known]
        assert server.manager.groups.cache.probe(prompt).known == max(ends, default=0)
    assert server.scheduler.reset_prefix_cache()
    server.step()
    assert not router.blocks
