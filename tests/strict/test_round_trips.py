"""A strict worker checks that each block comes back from the host as it left."""

import ctypes

import pytest
from rigs.sharing import ids
from rigs.workers import Cluster

import kvpool

pytestmark = pytest.mark.ignores_strict


def damage(worker, *host_blocks):
    """Flips one bit in the last byte of each."""
    copier = worker.copier
    copier.synchronize()
    for block in host_blocks:
        address = copier._copier.host_address + (block + 1) * copier.block_bytes - 1
        ctypes.c_uint8.from_address(address).value ^= 1


def run(worker, plan):
    worker.copier.run(plan)
    worker.copier.synchronize()


@pytest.mark.parametrize("through", ["a backup", "the host tier"])
def test_only_the_worker_whose_host_bytes_changed_raises(device, through):
    c = Cluster(device, "full", ledger=kvpool.Ledger(strict=True))
    if through == "a backup":
        backup = c.host.save(c.prefill(ids(24))[0].owner)
    else:
        c.serve(ids(24))
    c.evict_device()
    *sound, damaged = c.workers.all
    damage(damaged, 1, 2)
    (seq,) = backup.restore() if through == "a backup" else c.cache.match(c.owner(), ids(25))
    plan = c.blocks.take_plan()
    for worker in sound:
        run(worker, plan)
    with pytest.raises(kvpool.CorruptionError) as caught:
        run(damaged, plan)
    assert str(caught.value).splitlines() == [
        f"block {seq.pages[1]} came back from the host with other bytes than were saved;"
        " so did 1 other block",
        "  saved   by plan 0, to host block 1",
        "  loaded  by plan 1",
    ]
    c.finish()  # it is told once, and later plans still run


@pytest.mark.parametrize(
    ("strict", "variable", "raises"), [(None, "1", True), (None, "0", False), (False, "1", False)]
)
def test_the_environment_sets_a_copiers_mode_unless_it_is_given(
    device, monkeypatch, strict, variable, raises
):
    monkeypatch.setenv("KVPOOL_STRICT", variable)
    c = Cluster(device, "full", strict=strict)
    backup = c.host.save(c.prefill(ids(8))[0].owner)
    c.step()
    damage(c.workers.all[0], 0)
    (seq,) = backup.restore()
    plan, errors = c.blocks.take_plan(), []
    for worker in c.workers.all:
        try:
            run(worker, plan)
        except kvpool.CorruptionError as error:
            errors.append(error)
    assert len(errors) == raises
    assert not c.has(seq, ids(8))
    c.finish()
