"""vLLM's real scheduler, driven as its engine core does it, with made-up model outputs."""

import random
from collections import deque

from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from tools.engines.vllm.rig.planning import configure

init_none_hash(sha256)


class Server:
    def __init__(self, *args, **options):
        self.core = configure(*args, **options)
        self.scheduler, config = self.core.make_scheduler(), self.core.vllm_config
        self.manager = self.scheduler.kv_cache_manager
        self.pool, self.connector = self.manager.block_pool, self.scheduler.connector
        self.groups = self.manager.coordinator.single_type_managers
        self.depth = config.max_concurrent_batches
        self.in_flight, self.requests, self.aborts = deque(), [], 0
        self.answers, self.steps, self.max_len = {}, 0, config.model_config.max_model_len
        self.network_up = True
        self.hasher = None
        if config.cache_config.enable_prefix_caching or self.connector:
            lookahead = config.num_hash_lookahead_tokens
            hashed = self.core.arguments["hash_block_size"]
            self.hasher = get_request_block_hasher(hashed, sha256, lookahead)
        self.during_forward = lambda: None

    def submit(self, id, prompt, outputs=100, extra_args=None, **fields):
        """Cut to the model's length, which the front end would insist on."""
        prompt = prompt[: self.max_len - 1]
        outputs = min(outputs, self.max_len - len(prompt))
        sampling = SamplingParams(max_tokens=outputs, ignore_eos=True, extra_args=extra_args)
        self.requests.append(
            Request(id, prompt, sampling, None, block_hasher=self.hasher, **fields)
        )
        self.answers[self.requests[-1]] = 7 + len(self.requests)  # sampled, so no two are alike
        self.scheduler.add_request(self.requests[-1])

    def abort(self, id):
        self.aborts += len(self.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED))

    def blocks(self, id):
        return [b for group in self.manager.get_blocks(id).blocks for b in group if not b.is_null]

    def schedule(self):
        interval = self.scheduler.scheduler_config.prefill_schedule_interval
        self.steps += 1
        return self.scheduler.schedule(self.steps % interval != 0)

    def update(self, plan, ids, tokens, from_connector):
        result = ModelRunnerOutput(ids, tokens, kv_connector_output=from_connector)
        clients = self.scheduler.update_from_output(plan, result).values()
        return [
            (o.request_id, o.new_token_ids, o.finish_reason) for c in clients for o in c.outputs
        ]

    def step(self):
        """Returns the block tables that it scheduled, its copies, and the outputs that came in."""
        plan = self.schedule()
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
        return self.update(plan, ids, tokens, self.connector.progress() if connected else None)

    def drain(self):
        for step, _ in enumerate(self.serve([], load=1, aborts=0)):
            assert step < 5000, "the scheduler has stalled"

    def serve(self, work, *, load, aborts=0.03):
        """Keeps `load` requests in the scheduler, aborts some, and yields each step's result."""
        draw, work = random.Random(0), iter(work)
        coming = next(work, None)
        while coming or self.scheduler.has_requests() or self.in_flight:
            if coming and len(self.scheduler.requests) < load:
                (prompt, outputs, *fields), coming = coming, next(work, None)
                self.submit(f"req-{len(self.requests)}", prompt, outputs, **dict(*fields))
            if draw.random() < aborts and self.scheduler.requests:
                self.abort(draw.choice(list(self.scheduler.requests)))
            yield self.step()


def chats(count, seed=1):
    """Prompts that share their starts, at lengths on and off every block boundary."""
    draw = random.Random(seed)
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
