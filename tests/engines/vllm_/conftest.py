import pytest

from tools.engines.vllm.rig.engine import Engine
from tools.engines.vllm.rig.server import Server


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in "KVPOOL_WATCH", "KVPOOL_WATCH_DIR", "KVPOOL_WATCH_TIMEOUT":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def start():
    servers = []

    def start(*args, server=Server, **options):
        servers.append(server(*args, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.scheduler.shutdown()


@pytest.fixture
def engine():
    """Starts a whole engine, after ending the one before. Each must end with clean books."""
    running = []

    def stop():
        for engine in running:
            try:
                if engine.kind == "pool":
                    engine.drain()
                    engine.scheduler.ledger.audit()
                    assert engine.scheduler.ledger.holders() == []
                    assert engine.scheduler.ledger.violations == 0
            finally:
                running.clear()
                engine.shutdown()

    def engine(*args, **options):
        stop()
        running.append(Engine(*args, **options))
        return running[0]

    yield engine
    stop()


@pytest.fixture
def busy(start):
    """A server in the middle of two requests, which share nothing."""

    def busy(*args, **options):
        server = start(*args, **options)
        if server.connector:
            server.connector.loads, server.connector.ways = 0, ["neither"]
        server.submit("req-A", [1] * 40)
        server.submit("req-B", [2] * 40)
        for _ in range(3):
            server.step()
        return server

    return busy
