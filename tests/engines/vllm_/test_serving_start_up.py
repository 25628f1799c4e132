import pytest
from vllm.v1 import kv_cache_interface as specs

from kvpool.integrations.vllm import AsyncPoolScheduler, PoolScheduler
from tools.engines.vllm.rig.server import HEADS, configure, full, mamba

WATCHER = "name kvpool.integrations.vllm.Scheduler$"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"model": [full(), specs.ChunkedLocalAttentionSpec(**HEADS, attention_chunk_size=64)]},
            "ChunkedLocalAttentionSpec",
        ),
        ({"model": [full(), specs.CrossAttentionSpec(**HEADS)]}, "CrossAttentionSpec"),
        ({"model": [mamba(16)]}, "no attention layer"),
        ({"model": [full(), mamba(16), mamba(32)]}, "state groups differ"),
        ({"connector": True}, "SlowConnector works on vLLM's own block pool"),
    ],
)
def test_what_it_cannot_serve_names_the_watching_class(start, options, reason):
    with pytest.raises(RuntimeError, match=f"kvpool cannot serve this vLLM: .*{reason}.*{WATCHER}"):
        start(kind="pool", **options)


@pytest.mark.parametrize(
    ("part", "setting", "value", "reason"),
    [
        ("cache_config", "prefix_match_unit", 16, "hits inside a block"),
        ("observability_config", "kv_cache_metrics", True, "--kv-cache-metrics"),
        ("parallel_config", "decode_context_parallel_size", 2, "context parallelism"),
    ],
)
def test_so_does_a_setting_that_needs_vllms_own_blocks(part, setting, value, reason):
    given = configure("hybrid-cow", kind="pool")
    setattr(getattr(given["vllm_config"], part), setting, value)
    with pytest.raises(RuntimeError, match=f"{reason}.*{WATCHER}"):
        PoolScheduler(**given)


@pytest.mark.parametrize(
    ("overlap", "named", "wanted"),
    [(True, PoolScheduler, "AsyncPoolScheduler"), (False, AsyncPoolScheduler, "PoolScheduler")],
)
def test_the_wrong_twin_names_the_right_one(overlap, named, wanted):
    with pytest.raises(RuntimeError, match=f"name kvpool.integrations.vllm.{wanted}$"):
        named(**configure(kind="pool", overlap=overlap))


def test_a_stock_scheduler_made_afterwards_has_its_own_manager_and_hashes(start):
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher
    from vllm.v1.engine import core

    start(kind="pool")
    assert type(start(kind="stock").manager).__name__ == "KVCacheManager"
    assert core.get_request_block_hasher is get_request_block_hasher
