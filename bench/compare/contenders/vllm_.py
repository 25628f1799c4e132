"""vLLM's KVCacheManager. It is host code, and the same on a GPU machine."""

import itertools
import tracemalloc
from time import perf_counter_ns

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request, RequestStatus

from bench.compare.schedule import steps
from bench.compare.work import BATCH, PREFIX, Case, Turns, Work, churn, looped, prompt

init_none_hash(sha256)
_ids = itertools.count()
_SAMPLING = SamplingParams(max_tokens=1 << 20)


def _manager(case: Case, *, caching: bool = False) -> KVCacheManager:
    size = case.page_size
    spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    groups = [KVCacheGroup.from_layers({"attention": FullAttentionManager.layer_config(spec)})]
    # One more for its null block.
    config = KVCacheConfig(num_blocks=case.pages + 1, kv_cache_tensors=[], kv_cache_groups=groups)
    return KVCacheManager(
        config,
        max_model_len=1 << 24,
        scheduler_block_size=size,
        hash_block_size=size,
        enable_caching=caching,
    )


def _request(tokens: list[int], hasher: object = None) -> Request:
    return Request(str(next(_ids)), tokens, _SAMPLING, None, block_hasher=hasher)


def _admit(manager: KVCacheManager, tokens: int) -> Request:
    request = _request([0] * tokens)
    assert manager.allocate_slots(request, tokens)
    return request


def _end_step(manager: KVCacheManager) -> None:
    """What its scheduler does once a step. Never timed."""
    manager.take_new_block_ids()
    manager.new_step_starts()


def alloc_release(case: Case) -> Work:
    manager, tokens = _manager(case), case.tokens
    churn(case, lambda tokens: _admit(manager, tokens), manager.free)
    request = _admit(manager, tokens)
    manager.free(request)

    def loop(turns: Turns) -> None:
        for _ in turns:
            manager.allocate_slots(request, tokens)
            manager.free(request)

    timed = looped(loop)
    return Work(lambda count: (timed.run(count), _end_step(manager))[0])


def request(case: Case) -> Work:
    """Without making the `Request`, which it would need on kvpool too."""
    manager, tokens = _manager(case), case.tokens
    made = _request([0] * tokens)

    def loop(turns: Turns) -> None:
        for _ in turns:
            manager.allocate_slots(made, tokens).get_block_ids()
            manager.free(made)

    timed = looped(loop)
    return Work(lambda count: (timed.run(count), _end_step(manager))[0])


def decode_step(case: Case) -> Work:
    manager = _manager(case)
    requests: list[Request] = []

    def start() -> None:
        for request in requests:
            manager.free(request)
        requests[:] = [_admit(manager, case.tokens + i % case.page_size) for i in range(BATCH)]
        for request in requests:
            request.num_computed_tokens, request.status = request.num_tokens, RequestStatus.RUNNING

    def step() -> int:
        if not requests or requests[0].num_output_tokens == 512:
            start()
        for request in requests:
            request.append_output_token_ids(7)
        began = perf_counter_ns()
        for request in requests:
            blocks = manager.allocate_slots(request, 1)
        took = perf_counter_ns() - began
        assert blocks is not None
        _end_step(manager)
        for request in requests:
            request.num_computed_tokens += 1
        return took

    return Work(lambda count: sum(step() for _ in range(count)))


def hit_from_list(case: Case) -> Work:
    """Hashing and the look-up, without taking and freeing the blocks as kvpool does."""
    manager, ids = _manager(case, caching=True), prompt(1, PREFIX + 1)
    hasher = get_request_block_hasher(case.page_size, sha256)
    first = _request(ids[:PREFIX], hasher)
    manager.allocate_slots(first, PREFIX)
    manager.free(first)
    _end_step(manager)
    request = _request(ids, hasher)
    assert manager.get_computed_blocks(request)[1] == PREFIX - PREFIX % case.page_size

    def loop(turns: Turns) -> None:
        for _ in turns:
            request.block_hashes = []
            request.block_hashes = hasher(request)
            manager.get_computed_blocks(request)

    return looped(loop)


def bookkeeping(case: Case) -> Work:
    def run(_: int) -> int:
        """An empty pool, its best case."""
        tracemalloc.start()
        manager = _manager(case)
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        del manager
        return used

    return Work(run)


def whole_trace(case: Case) -> Work:
    manager = _manager(case)

    def run(_: int) -> int:
        requests: list[Request] = []
        took = 0
        for admitted, new, finished in steps(case):
            requests += (_request([0] * sum(case.trace[id])) for id in admitted)
            began = perf_counter_ns()
            for request, tokens in zip(requests, new, strict=True):
                assert manager.allocate_slots(request, tokens) is not None
            for place in finished:
                manager.free(requests[place])
            took += perf_counter_ns() - began
            for request, tokens in zip(requests, new, strict=True):
                request.num_computed_tokens += tokens
                request.status = RequestStatus.RUNNING
            for place in finished:
                del requests[place]
            _end_step(manager)
        assert manager.block_pool.get_num_free_blocks() == case.pages
        return took

    return Work(run)
