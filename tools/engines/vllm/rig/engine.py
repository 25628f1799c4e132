"""The whole of vLLM, in this process and on a CPU."""

import copy
import os
from collections import Counter, defaultdict
from unittest import mock

import vllm
from torch.utils._pytree import tree_leaves
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from tools.engines.vllm.rig import models, worker

os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or each rank needs a NUMA node

ON_A_CPU = {
    "worker_cls": f"{worker.__name__}.Worker",
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 1 << 30,
    "max_model_len": -1,  # the model's own, or as much as fits
}
SMALL = {
    "block_size": 16,
    "kv_cache_memory_bytes": 1 << 25,
    "max_model_len": 224,
    "max_num_seqs": 8,
    "use_tqdm_on_load": False,
    "max_num_batched_tokens": 96,
}
SCHEDULERS = {
    "stock": None,
    "watched": "kvpool.integrations.vllm.Scheduler",
    "pool": "kvpool.integrations.vllm.PoolScheduler",
}
_no_collections = mock.patch("gc.collect", return_value=0)  # they take four fifths of a start


def greedy(count, **fields):
    return vllm.SamplingParams(temperature=0, max_tokens=count, **{"ignore_eos": True} | fields)


class OnCpu(vllm.LLM):
    def __init__(self, model, **options):
        for name, default in copy.deepcopy(ON_A_CPU).items():
            given = options.setdefault(name, default)
            if isinstance(given, dict):
                options[name] = default | given
        with _no_collections:
            super().__init__(str(model), **options)


class Engine(OnCpu):
    """A small engine for one of `models`, which a test can step and look into."""

    def __init__(self, model="attention", *, kind="pool", overlap=False, blocks=None, **options):
        """`kind` is "stock", "watched" or "pool"."""
        super().__init__(
            models.path(model),
            scheduler_cls=SCHEDULERS[kind],
            async_scheduling=overlap,
            num_gpu_blocks_override=blocks,
            disable_log_stats=False,
            **SMALL | {"skip_tokenizer_init": True, "enable_prefix_caching": True} | options,
        )
        self.kind, self.client = kind, self.llm_engine.engine_core
        self.core = self.client.engine_core
        self.scheduler = self.core.scheduler
        assert isinstance(self.scheduler, AsyncScheduler) == overlap
        self.counts, make_stats = Counter(), self.scheduler.make_stats
        self.scheduler.make_stats = lambda *args, **kwargs: self._count(make_stats(*args, **kwargs))
        preempt = self.scheduler._preempt_request

        def counting(*args, **kwargs):
            self.counts.update(preemptions=1)
            return preempt(*args, **kwargs)

        self.scheduler._preempt_request = counting
        self.tokens, self.endings = defaultdict(list), {}

    def _count(self, stats):
        self.counts.update(hits=stats.prefix_cache_stats.hits)
        if drafts := stats.spec_decoding_stats:
            self.counts.update(drafts=drafts.num_draft_tokens, accepted=drafts.num_accepted_tokens)
        return stats

    def answer(self, prompts, count, **options):
        """The tokens for each prompt. `cached` then has their prefix hits."""
        results = self.generate(prompts, greedy(count), use_tqdm=False, **options)
        self.cached = [result.num_cached_tokens for result in results]
        return [list(result.outputs[0].token_ids) for result in results]

    def submit(self, id, prompt, count, *, priority=0, resumable=False, **sampling):
        """Straight to the engine core, for `step` to drive. A session's turns have the same id."""
        request = self.llm_engine.input_processor.process_inputs(
            id,
            {"type": "token", "prompt_token_ids": list(prompt)},
            greedy(count, **sampling),
            supported_tasks=("generate",),
            priority=priority,
            resumable=resumable,
        )
        self.client.add_request(request)

    def step(self, times=1):
        for _ in range(times):
            for output in self.client.get_output().outputs:
                self.tokens[output.request_id] += output.new_token_ids
                if output.finished:
                    self.endings[output.request_id] = output

    def finish(self, id):
        """Steps until that request or turn has ended, and gives its tokens and its last output."""
        for _ in range(2000):
            if id in self.endings:
                return self.tokens.pop(id), self.endings.pop(id)
            self.step()
        raise TimeoutError(f"{id} has stalled")

    def drain(self):
        """Until the scheduler has nothing more to do."""
        for _ in range(2000):
            if not self.scheduler.has_requests() and not self.core.batch_queue:
                return
            self.step()
        raise TimeoutError("the engine has stalled")

    def erase_kv(self):
        """What a sleep does to a GPU."""
        layers = self.core.vllm_config.compilation_config.static_forward_context.values()
        for cache in tree_leaves([getattr(layer, "kv_cache", []) for layer in layers]):
            cache.zero_()

    def shutdown(self):
        with _no_collections:
            self.client.shutdown()
