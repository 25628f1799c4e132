import gc

import pytest
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched import scheduler as stock

from kvpool._cli import main
from kvpool.integrations.vllm import Scheduler
from tools.engines.vllm.rig.connector import SlowConnector
from tools.engines.vllm.rig.planning import configure
from tools.engines.vllm.rig.server import Server


def test_with_watching_off_nothing_is_hooked(start, monkeypatch):
    monkeypatch.setenv("KVPOOL_WATCH", "0")
    server = start()
    assert server.scheduler.ledger is None
    assert server.pool.free_blocks.__func__ is BlockPool.free_blocks
    assert server.scheduler.schedule.__func__ is stock.Scheduler.schedule


@pytest.mark.parametrize("name", ["KVPOOL_WATCH", "KVPOOL_WATCH_TIMEOUT"])
def test_a_setting_that_makes_no_sense_stops_start_up(start, monkeypatch, name):
    monkeypatch.setenv(name, "soon")
    with pytest.raises(ValueError, match=f"{name} must be .* got 'soon'"):
        start()


def test_every_hook_that_does_not_apply_is_listed(start, monkeypatch):
    monkeypatch.delattr(BlockPool, "touch")
    monkeypatch.setattr(BlockPool, "free_blocks", lambda self, owner, blocks: None)
    listed = r"BlockPool.touch cannot be hooked.*BlockPool.free_blocks takes \(owner, blocks\)"
    with pytest.raises(RuntimeError, match=listed):
        start()


def test_a_second_block_pool_stops_start_up():
    given = configure().arguments
    given["kv_cache_config"].hisparse_host_num_blocks = 8
    with pytest.raises(RuntimeError, match="more than one block pool"):
        Scheduler(**given)


def test_blocks_that_a_connector_took_at_start_up_are_its_own(start, monkeypatch):
    taken = []
    monkeypatch.setattr(
        SlowConnector, "bind_gpu_block_pool", lambda _, pool: taken.extend(pool.get_new_blocks(2))
    )
    server = start(connector=True)
    server.step()
    server.pool.free_blocks(taken)
    assert server.scheduler.ledger.holders() == []


def test_shutting_down_under_load_is_no_leak(caplog):
    server = Server()
    server.submit("req-A", [1] * 40)
    server.step()
    ledger = server.scheduler.ledger
    server.scheduler.shutdown()
    del server
    gc.collect()
    assert (ledger.violations, ledger.holders()) == (0, [])
    assert "Orphan" not in caplog.text


def test_the_books_and_metrics_can_be_read_from_another_process(
    busy, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("KVPOOL_WATCH_DIR", str(tmp_path / "new"))
    busy().scheduler.shutdown()
    (snapshot,), (metrics,) = tmp_path.glob("new/*.json"), tmp_path.glob("new/*.prom")
    assert 'pool="kv",state="held",unit="block"} 6.0' in metrics.read_text()
    assert main(["report", str(snapshot)]) == 0
    assert '2 owners: 6 blocks of "kv"' in capsys.readouterr().out
