"""Random caches, settings and traffic, for the checking worker."""

import random

from tools.engines.vllm.rig import shapes
from tools.engines.vllm.rig.server import chats


def layers(draw, *, dflash):
    def size():
        return draw.choice([4, 8, 16, 16, 32, 48])

    def reach():
        return draw.choice([1, 2, 17, 24, 33, 64])

    kind = draw.choice(["windows", "states", "states", "both", "chunks", "replay", "plain"])
    found = [shapes.full(size()) for _ in range(draw.choice([0, 1, 1, 1, 2]))]
    if kind in ("windows", "both"):
        for _ in range(draw.randint(1, 2)):
            found.append(shapes.window(reach(), size(), same_step_hits=draw.random() < 0.8))
    if kind in ("states", "both"):
        block, inside = draw.choice([16, 32, 48]), draw.choice([None, 1, 8, 16])
        aligned = draw.choice([1, 1, 1, 8]) if inside else 1
        state = shapes.state(block, inside=inside, prefill_chunk_alignment=aligned)
        found += [state] * draw.randint(1, 2)
    if kind == "chunks":  # vLLM wants one block size here
        block = size()
        return [shapes.full(block)] * bool(found) + [
            shapes.chunked(block * draw.randint(1, 4), block)
        ]
    if kind == "replay":
        found = [shapes.full(32), shapes.window(32, draw.choice([8, 16]), bounded_replay=True)]
        found += [shapes.window(8, 4, rebuilt_by_replay=True)] * draw.randint(0, 1)
    found = found or [shapes.full(size())]
    found += [shapes.ring()] * (draw.random() < 0.2)
    found += [shapes.drafters_window(24, 8)] * dflash
    draw.shuffle(found)
    return found


def settings(seed):
    """A server's arguments. vLLM itself refuses some."""
    draw = random.Random(seed)

    def maybe(share, **options):
        return options if draw.random() < share else {}

    drafting = maybe(
        0.5, drafts=draw.randint(1, 3), drafter=draw.choice(["ngram", "eagle", "modules"])
    )
    has_head = drafting.get("drafter", "ngram") != "ngram"
    overlap = draw.random() < 0.6 and (has_head or not drafting)
    dflash = has_head and draw.random() < 0.2
    model = layers(draw, dflash=dflash)
    options = {
        "model": model,
        "overlap": overlap,
        "budget": draw.choice([40, 96, 96, 300]),
        "blocks": round(sum(_blocks_for(layer) for layer in model) * draw.uniform(1.1, 3)),
        "interval": draw.choice([0, 0, 0, None, None, 96]),
        "caching": draw.random() < 0.9,
        "events": draw.random() < 0.3,
        "max_num_seqs": 16,
    }
    options |= drafting
    if dflash:  # whose whole window must fit
        options |= {"max_model_len": 256, "blocks": options["blocks"] + 20}
    if not any("sliding_window" in layer.params for layer in model):
        options["interval"] = options["interval"] and 0
    if connected := maybe(0.4, connector="IdsConnector"):
        options |= connected | maybe(0.3, on_failure="fail")
        options |= maybe(0.2, max_num_inflight_kv_loads=2) | maybe(
            0.2, max_async_kv_loads_per_step=1
        )
    else:
        options |= maybe(0.05, disable_hybrid_kv_cache_manager=True)
    return (
        options
        | maybe(0.3, scheduling_policy="priority")
        | maybe(0.3, long_prefill_token_threshold=draw.choice([20, 48]))
        | maybe(0.1, long_prefill_token_threshold_adaptive=True)
        | maybe(0.4, scheduler_reserve_full_isl=False)
        | maybe(0.1, watermark=0.05)
        | maybe(0.15, cache_aware_admission_window=4, cache_aware_admission_threshold=0.1)
        | maybe(0.1, max_num_active_seqs=4)
        | maybe(0.1, max_num_scheduled_tokens=37)
        | maybe(0.1, prefill_schedule_interval=3)
        | maybe(0.2, pipeline_parallel_size=draw.randint(2, 3), pp_microbatch_min_tokens=32)
        | maybe(0.2 * overlap, async_scheduling_depth=3)
        | maybe(0.05, enable_chunked_prefill=False, max_model_len=256, budget=300)
    )


def _blocks_for(layer):
    if "num_prefill_checkpoint_blocks" in layer.params:
        return 7
    return 280 // layer.block + 1 if layer.params or layer != shapes.ring() else 2


def traffic(seed, count, server):
    """Chats that share their starts, some of which go on from an earlier answer."""
    draw = random.Random(seed)
    for prompt, outputs in chats(count, seed):
        fields = {"priority": draw.randrange(3), "cache_salt": draw.choice([None, None, "tenant"])}
        if server.requests and draw.random() < 0.3:
            earlier = draw.choice(server.requests)
            prompt = [*earlier.all_token_ids, *prompt[: draw.choice([0, 1, 9])]][:250]
            fields["cache_salt"] = earlier.cache_salt
        yield prompt, 1 if draw.random() < 0.15 else outputs, fields
