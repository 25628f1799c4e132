"""A host store that counts blocks is never shown in bytes."""

import pytest
from rigs.sharing import ids
from rigs.workers import Cluster


@pytest.fixture
def ledger():
    """Six blocks went to the host tier and came back, and a backup added two to them."""
    c = Cluster("cpu", "full fine")
    c.serve(ids(16))
    c.evict_device()
    c.host.save(c.prefill(ids(19))[0].owner)
    yield c.ledger
    c.finish()


def test_a_snapshot_and_its_report_count_blocks(ledger, report):
    snapshot = ledger.snapshot()
    _, host = snapshot["pools"]
    assert (host["unit"], host["use"]) == ("block", [8, 0, 0, 56])
    printed, page = report(snapshot)
    assert '"host" 64 blocks 8 0 0 56' in " ".join(printed.split())
    assert "64 blocks, 1 save, 8 blocks in, 6 blocks out" in page.read_text()
    assert "byte" not in printed


def test_prometheus_counts_blocks(ledger):
    client = pytest.importorskip("prometheus_client")
    from kvpool.integrations.prometheus import LedgerCollector

    registry = client.CollectorRegistry()
    registry.register(LedgerCollector(ledger))

    def sample(name, **labels):
        labels |= {"ledger": "default", "pool": "host"}
        return registry.get_sample_value(f"kvpool_{name}", labels)

    assert [sample("host_blocks_total", direction=way) for way in ("in", "out")] == [8, 6]
    assert sample("host_bytes_total", direction="in") is None
    assert sample("units", state="held", unit="block") == 8
