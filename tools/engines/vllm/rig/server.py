"""vLLM's real scheduler, driven as its engine core does it, with made-up model outputs."""

import dataclasses
import json
import math
import random
import tempfile
from collections import deque
from pathlib import Path

import torch
from vllm.config import (
    CacheConfig,
    KVEventsConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, MAX_LEN = 16, 131072
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "max_position_embeddings": MAX_LEN,
}
HEADS = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}


def mamba(block_size, mode="align", **options):
    shapes = {"shapes": ((1, 1),), "dtypes": (torch.float32,)}
    return specs.MambaSpec(block_size=block_size, mamba_cache_mode=mode, **shapes, **options)


def full(block_size=BLOCK):
    return specs.FullAttentionSpec(**HEADS | {"block_size": block_size})


def window(tokens):
    return specs.SlidingWindowSpec(**HEADS, sliding_window=tokens)


# Each model's cache groups. A state block longer than a hashed one brings copy-on-write.
MODELS = {
    "attention": [full()],
    "latent": [specs.MLAAttentionSpec(**HEADS)],
    "window": [full(), window(64)],
    "window-only": [window(40)],
    "wide-and-window": [window(40), full(2 * BLOCK), window(40)],
    "hybrid": [full(), mamba(BLOCK)],
    "hybrid-cow": [full(), mamba(4 * BLOCK)],
    "hybrid-uncached": [full(), mamba(MAX_LEN, "none")],
    "hybrid-inside": [
        full(),
        mamba(BLOCK, num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1),
    ],
    "states-and-window": [mamba(BLOCK), full(), window(64), mamba(BLOCK)],
    # As Gemma 3 and Qwen 3.5 have them.
    "5 windows": [full(), *[window(1024)] * 5],
    "3 states": [full(544), *[mamba(544)] * 3],
}

init_none_hash(sha256)
_folder = tempfile.TemporaryDirectory()
Path(_folder.name, "config.json").write_text(json.dumps(LLAMA))


def configure(
    model="attention",
    *,
    kind="watched",
    overlap=False,
    blocks=64,
    budget=256,
    caching=True,
    connector=None,
    on_failure="recompute",
    drafts=0,
    eagle=False,
    interval=0,
    events=False,
    **scheduling,
):
    """The arguments of a scheduler. `kind` is "stock", "watched" or "pool"."""
    groups = [
        dataclasses.replace(spec, num_speculative_blocks=drafts)
        if isinstance(spec, specs.MambaSpec)
        else spec
        for spec in (MODELS[model] if isinstance(model, str) else model)
    ]
    sizes = [spec.block_size for spec in groups]
    caching = caching and model != "hybrid-uncached"
    name = f"kvpool.integrations.vllm.{'Async' * overlap}{'Pool' * (kind == 'pool')}Scheduler"
    transfer = KVTransferConfig(
        kv_connector=connector if isinstance(connector, str) else "SlowConnector",
        kv_role="kv_both",
        kv_connector_module_path=f"{__package__}.connector",
        kv_load_failure_policy=on_failure,
    )
    config = VllmConfig(
        model_config=ModelConfig(model=_folder.name, skip_tokenizer_init=True, dtype="float32"),
        scheduler_config=SchedulerConfig(
            max_num_seqs=min(256, budget),
            max_num_batched_tokens=budget,
            max_model_len=MAX_LEN,
            is_encoder_decoder=False,
            **{"scheduler_cls": None if kind == "stock" else name, **scheduling},
        ),
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=caching),
        kv_transfer_config=transfer if connector else None,
        kv_events_config=KVEventsConfig(True, publisher="null") if events else None,
    )
    config.scheduler_config.async_scheduling = overlap  # the CPU platform turns it off
    config.cache_config.num_gpu_blocks, config.cache_config.block_size = blocks, min(sizes)
    if drafts:  # without a draft model to load
        config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=drafts)
        config.speculative_config.method = "eagle" if eagle else "ngram"
    for spec in groups:
        if isinstance(spec, specs.MambaSpec):
            config.cache_config.mamba_cache_mode = spec.mamba_cache_mode
            config.cache_config.mamba_block_size = spec.block_size
            if kind == "pool" or model != "hybrid-cow":
                config.cache_config.block_size = spec.block_size if caching else min(sizes)
    return {
        "vllm_config": config,
        "kv_cache_config": specs.KVCacheConfig(
            num_blocks=blocks,
            kv_cache_tensors=[],
            kv_cache_groups=[specs.KVCacheGroupSpec([str(n)], g) for n, g in enumerate(groups)],
            prefix_cache_retention_interval=interval,
        ),
        "block_size": math.lcm(*sizes),
        "hash_block_size": math.gcd(*sizes) if caching else math.lcm(*sizes),
        "structured_output_manager": StructuredOutputManager(config),
    }


class Server:
    def __init__(self, *args, **options):
        given = configure(*args, **options)
        config = given["vllm_config"]
        self.scheduler = config.scheduler_config.get_scheduler_cls()(**given, log_stats=True)
        self.manager = self.scheduler.kv_cache_manager
        self.pool, self.connector = self.manager.block_pool, self.scheduler.connector
        self.groups = self.manager.coordinator.single_type_managers
        self.depth = config.max_concurrent_batches
        self.in_flight, self.requests, self.aborts = deque(), [], 0
        self.answers = {}
        self.network_up = True
        self.hasher = None
        if self.manager.enable_caching and (options.get("kind") != "pool" or self.connector):
            lookahead = self.scheduler.num_hash_lookahead_tokens
            self.hasher = get_request_block_hasher(given["hash_block_size"], sha256, lookahead)
        self.during_forward = lambda: None

    def submit(self, id, prompt, outputs=100, **fields):
        sampling = SamplingParams(max_tokens=outputs, ignore_eos=True)
        self.requests.append(
            Request(id, prompt, sampling, None, block_hasher=self.hasher, **fields)
        )
        self.answers[self.requests[-1]] = 7 + len(self.requests)  # sampled, so no two are alike
        self.scheduler.add_request(self.requests[-1])

    def abort(self, id):
        self.aborts += len(self.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED))

    def blocks(self, id):
        return [b for group in self.manager.get_blocks(id).blocks for b in group if not b.is_null]

    def step(self):
        """Returns the block tables that it scheduled, its copies, and the outputs that came in."""
        plan = self.scheduler.schedule()
        ids = list(plan.num_scheduled_tokens)
        tables = [(id, self.manager.get_block_ids(id)) for id in ids]
        requests = map(self.scheduler.requests.get, ids)
        tokens = [[] if r.is_prefill_chunk else [self.answers[r]] for r in requests]
        self.in_flight.append((plan, ids, tokens))
        self.during_forward()
        outputs = []
        while self.in_flight and (len(self.in_flight) >= self.depth or not ids):
            outputs += self._complete(*self.in_flight.popleft())
        return tables, plan.kv_cache_block_copies, outputs

    def _complete(self, plan, ids, tokens):
        connected = self.connector is not None and self.network_up
        result = ModelRunnerOutput(
            req_ids=ids,
            req_id_to_index={id: index for index, id in enumerate(ids)},
            sampled_token_ids=tokens,
            kv_connector_output=self.connector.progress() if connected else None,
        )
        clients = self.scheduler.update_from_output(plan, result).values()
        return [
            (o.request_id, o.new_token_ids, o.finish_reason) for c in clients for o in c.outputs
        ]

    def serve(self, work, *, load, aborts=0.03):
        """Keeps `load` requests in the scheduler, aborts some, and yields each step's result."""
        draw, work = random.Random(0), deque(work)
        while work or self.scheduler.has_requests() or self.in_flight:
            if work and len(self.scheduler.requests) < load:
                prompt, outputs, *fields = work.popleft()
                self.submit(f"req-{len(self.requests)}", prompt, outputs, **dict(*fields))
            if draw.random() < aborts and self.scheduler.requests:
                self.abort(draw.choice(list(self.scheduler.requests)))
            yield self.step()


def chats(count):
    """Prompts that share their starts, at lengths on and off every block boundary."""
    draw = random.Random(1)
    for _ in range(count):
        start = [draw.randrange(3)] * draw.choice([32, 80, 96, 160])
        yield start + [draw.randrange(10, 999)] * draw.choice([1, 5, 40]), draw.randint(1, 80)


def traced(arrivals, *, shrink=1):
    """A trace's requests, with the prefixes that it says they share, `shrink` times shorter."""
    for number, arrival in enumerate(arrivals):
        prompt = [id for id in arrival.blocks for _ in range(arrival.block_tokens // shrink)]
        length = max(arrival.prompt // shrink, 1)
        prompt = (prompt + [10**6 + number] * length)[:length]
        yield prompt, max(arrival.output_tokens // shrink, 1)
