import dataclasses
import subprocess
import sys

import pytest
import vllm
from vllm.config import CacheConfig, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched import async_scheduler
from vllm.v1.engine.core import EngineCore

from kvpool.integrations import vllm as adapter
from kvpool.integrations.vllm import AsyncPoolScheduler, PoolScheduler
from kvpool.integrations.vllm._serve import support
from tools.engines.vllm.rig import connector, mooncake, offloading
from tools.engines.vllm.rig.connector import several
from tools.engines.vllm.rig.planning import configure
from tools.engines.vllm.rig.shapes import Layer, chunked, full, state, window

WATCHER = "name kvpool.integrations.vllm.Scheduler$"
UNLISTED = KVTransferConfig(
    "PrefillBenchConnector",
    kv_role="kv_both",
    kv_connector_extra_config={"uncached_prompt_tokens": 1},
)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": [Layer(managers.RSWAManager, 16, {"rswa_window": 32})]}, "RSWAManager"),
        ({"model": [Layer(managers.SinkFullAttentionManager, 16, {"sink_len": 16})]}, "SinkFull"),
        ({"model": [full(), state(), state(inside=1)]}, "state groups differ"),
        ({"model": [full(), chunked(40)]}, "chunks are not whole blocks of 16"),
        ({"model": [full(), state(), window(32, bounded_replay=True)]}, "same tokens twice"),
        ({"model": "hybrid-cow", "prefix_match_unit": 16}, "hits inside a block"),
        (
            {"kv_transfer_config": UNLISTED, "enable_prefix_caching": False},
            "PrefillBenchConnector has not been run",
        ),
        (
            {"kv_transfer_config": offloading.transfer_config(1 << 20, access_mode="read")},
            "OffloadingConnector has not been run .* with access_mode=read",
        ),
        (
            {"kv_transfer_config": mooncake.transfer_config(load_async=False)},
            "MooncakeStoreConnector has not been run .* with load_async=False",
        ),
        (
            {"kv_transfer_config": several(UNLISTED), "enable_prefix_caching": False},
            "PrefillBenchConnector has not been run",
        ),
        (
            {"kv_transfer_config": several(mooncake.transfer_config(store_tp_size=1))},
            "with store_tp_size=1",
        ),
        (
            {"model": "hybrid-cow", "kv_transfer_config": mooncake.transfer_config()},
            "inside this model's state blocks",
        ),
    ],
)
def test_what_it_cannot_serve_names_the_watching_class(start, options, reason):
    refusal = f"kvpool cannot serve this vLLM: .*{reason}.*{WATCHER}"
    with mooncake.closing_lookups(), pytest.raises(RuntimeError, match=refusal):
        start(kind="pool", **options)


def test_so_does_the_simple_offloading_connector(start, monkeypatch):
    monkeypatch.setenv("VLLM_USE_SIMPLE_KV_OFFLOAD", "1")
    with pytest.raises(RuntimeError, match="SimpleCPUOffloadConnector has not been run"):
        start(kind="pool", kv_offloading_size=1 / 64)


def test_a_connector_from_outside_vllm_is_judged_by_what_it_derives_from(start, monkeypatch):
    def serve(*bases, extra=None, **members):
        monkeypatch.setattr(connector, "Mine", type("Mine", bases, members), raising=False)
        config = KVTransferConfig(
            "Mine",
            kv_role="kv_both",
            kv_connector_module_path=connector.__name__,
            kv_connector_extra_config=extra or {},
        )
        return start(kind="pool", kv_transfer_config=config)

    needed = KVConnectorBase_V1.__abstractmethods__ | SupportsHMA.__abstractmethods__
    assert serve(SupportsHMA, KVConnectorBase_V1, **dict.fromkeys(needed, print))
    lmcaches = type("Theirs", (connector.IdsConnector,), {"__module__": "lmcache.integration"})
    for base in lmcaches, OffloadingConnector:
        with pytest.raises(RuntimeError, match="Mine has not been run"):
            serve(base, extra={"cpu_bytes_to_use": 1 << 20}, __module__=__name__)
    with pytest.raises(RuntimeError, match="Mine works on vLLM's own cache manager"):
        serve(connector.IdsConnector, bind_kv_cache_manager=lambda *_: None)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_metrics": True}, "--kv-cache-metrics"),
        ({"enable_mamba_shared_prefix_checkpoint": True}, "hits inside a block"),
    ],
)
def test_a_setting_is_refused_as_the_configuration_is_made(options, reason):
    with pytest.raises(RuntimeError, match=f"{reason}.*{WATCHER}"):
        configure(kind="pool", **options)
    assert configure(kind="watched", **options)


def test_a_setting_that_it_does_not_know_is_served_only_at_its_default():
    config = configure(kind="pool").vllm_config
    newer = dataclasses.make_dataclass("Newer", [("trick", bool, False)], bases=(CacheConfig,))
    config.cache_config.__class__ = newer
    support.require_settings(config)
    config.cache_config.trick = True
    with pytest.raises(RuntimeError, match="does not know the setting cache_config.trick"):
        support.require_settings(config)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", adapter.__all__)
def test_each_class_follows_the_engines_scheduling_mode(start, name, overlap):
    server = start(overlap=overlap, scheduler_cls=f"kvpool.integrations.vllm.{name}")
    assert type(server.scheduler).__name__ == "Async" * overlap + name.removeprefix("Async")
    server.submit("req", [1] * 40, 5)
    server.drain()
    assert server.requests[0].num_output_tokens == 5


def test_also_when_drafts_turn_async_scheduling_off(start):
    server = start(kind="pool", overlap=None, drafts=2, scheduler_cls=AsyncPoolScheduler)
    asynchronous = isinstance(server.scheduler, async_scheduler.AsyncScheduler)
    assert asynchronous == server.scheduler.scheduler_config.async_scheduling


def test_and_so_does_a_class_derived_from_one(start):
    class Mine(PoolScheduler):
        pass

    scheduler = start(overlap=True, scheduler_cls=Mine).scheduler
    assert isinstance(scheduler, Mine)
    assert isinstance(scheduler, async_scheduler.AsyncScheduler)


@pytest.mark.parametrize("version", ["0.35.0", "0.360.0"])
def test_another_version_stops_before_an_engine_is_made(version, tmp_path):
    program = f"""
import sys, vllm
from vllm.engine.arg_utils import EngineArgs
vllm.__version__ = "{version}"
arguments = EngineArgs(model="{tmp_path}", scheduler_cls="kvpool.integrations.vllm.PoolScheduler")
assert "kvpool" not in sys.modules
arguments.create_engine_config()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    expected = (
        f"supports vLLM 0.36 only, and vLLM {version} is installed: pip install 'vllm==0.36.*'"
    )
    assert ended.stderr.strip().endswith(expected)


def test_a_method_that_has_moved_stops_start_up(start, monkeypatch):
    monkeypatch.delattr(vllm.v1.core.sched.scheduler.Scheduler, "_update_request_as_session")
    with pytest.raises(
        RuntimeError, match=r"Scheduler._update_request_as_session\(session, update"
    ):
        start(kind="pool")


@pytest.mark.parametrize("model", ["window", "3 states"])
def test_the_engine_core_learns_the_same_of_its_groups_as_from_stock(start, model):
    told = []
    for kind in "stock", "pool":
        core = object.__new__(EngineCore)
        core.scheduler = start(model, kind=kind).scheduler
        core.vllm_config = core.scheduler.vllm_config
        core._initialize_effective_attention_block_size()
        size = core.vllm_config.cache_config.effective_attention_block_size
        told.append((size, core.get_kv_cache_group_metadata()))
    assert told[0][0]
    assert told[1] == told[0]


def test_a_stock_scheduler_made_afterwards_has_its_own_manager(start):
    start(kind="pool")
    assert type(start(kind="stock").manager).__name__ == "KVCacheManager"
