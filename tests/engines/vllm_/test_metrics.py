"""kvpool's figures, from the scheduler to a front end's registry, by way of vLLM's own messages."""

from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder


@pytest.mark.parametrize(("kind", "pool"), [("pool", "blocks"), ("watched", "kv")])
def test_they_reach_the_front_end_and_no_logger_of_vllms(start, monkeypatch, kind, pool):
    monkeypatch.setenv("KVPOOL_WATCH", "log")
    server, seen = start(kind=kind, served_model_name=kind, host=10 * (kind == "pool")), []
    logger = SimpleNamespace(record=lambda stats, *_, **__: seen.append(stats))
    make_stats = server.scheduler.make_stats

    def over_the_wire(*args, **kwargs):
        wire = MsgpackEncoder().encode(
            EngineCoreOutputs(scheduler_stats=make_stats(*args, **kwargs))
        )
        stats = MsgpackDecoder(EngineCoreOutputs).decode(wire).scheduler_stats
        StatLoggerManager.record(SimpleNamespace(stat_loggers=[logger]), stats, None, engine_idx=1)

    def metric(name, **labels):
        return REGISTRY.get_sample_value(
            f"kvpool_{name}", {"engine": "1", "model_name": kind} | labels
        )

    server.scheduler.make_stats = over_the_wire
    units = {"pool": pool, "unit": "block"}
    server.submit("first", list(range(40)))
    server.step()
    assert metric("units", state="held", **units) == 3
    assert metric("violations_total", kind="OrphanError") == 0
    server.scheduler.running.clear()
    server.submit("again", list(range(40)), 3)
    server.drain()
    assert metric("units", state="held", **units) == 0
    assert metric("violations_total", kind="OrphanError") == 1
    assert metric("prefix_hit_tokens_total") == (32 if kind == "pool" else 0)
    if kind == "pool":
        two_blocks = 2 * server.core.block_bytes()
        assert metric("units", state="cached", pool="host", unit="byte") == two_blocks
        assert metric("host_bytes_total", pool="host", direction="in") == two_blocks
        assert metric("retractions_total", pool="host") == metric("host_hit_tokens_total") == 0
    assert not any("kvpool" in key for stats in seen for key in stats.num_kv_fetch_reqs_by_stage)
