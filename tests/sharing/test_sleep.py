"""Between `sleep` and `wake`, the device memory is somebody else's."""

import pytest
import torch
from rigs.pools import overwrite
from rigs.sharing import holds, ids

import kvpool


def test_sleep_names_whoever_holds_or_pins_device_memory(rig):
    kv = rig.kv()
    held, pinned = rig.prefill(kv, ids(8)), rig.prefill(kv, ids(4))
    with rig.ledger.pin([pinned], "transfer"):
        pinned.release()
        with rig.refuses(kvpool.InFlightError, '0 has 2 pages of "kv0"; pin "transfer" has 1 page'):
            rig.ledger.sleep()
    held.release()
    rig.ledger.sleep()


@pytest.mark.parametrize(("options", "hit"), [({}, 0), ({"keep_host_cache": True}, 8)])
def test_backups_outlive_the_noise_and_the_host_tier_only_if_asked(rig, options, hit):
    kv, states, host = rig.kv(), rig.states(), rig.host()
    cache = kvpool.PrefixCache(kv, states, host=host)
    rig.serve(cache, ids(8))
    backup = host.save(rig.prefill(kv, ids(6, 100)).owner)
    rig.ledger.sleep(**options)
    assert kv.usage().free == 8
    overwrite([kv, states])
    noise = kv.keys(0).clone()
    rig.ledger.audit()
    rig.ledger.check()
    assert torch.equal(kv.keys(0), noise)
    rig.ledger.wake()
    assert not kv.keys(0)[0].any()
    assert rig.serve(cache, ids(9)) == hit
    assert holds(backup.restore()[0], ids(6, 100))


@pytest.mark.parametrize(("options", "hit"), [({}, 0), ({"keep_host_cache": True}, 4)])
def test_a_backup_from_before_a_sleep_is_cached_only_if_the_weights_stayed(rig, options, hit):
    kv, host = rig.kv(), rig.host()
    cache, backup = kvpool.PrefixCache(kv, host=host), host.save(rig.prefill(kv, ids(6)).owner)
    rig.ledger.sleep(**options)
    rig.ledger.wake()
    cache.insert(backup.restore(), ids(6))
    assert cache.probe(ids(6)).tokens == hit


def test_nothing_is_acquired_or_written_while_asleep(rig):
    kv, states, host, req = rig.kv(), rig.states(), rig.host(), rig.owner()
    cache, empty = kvpool.PrefixCache(kv), kv.alloc(req, 0)
    tables = kvpool.PageTables(kv, max_seqs=1, max_len=8, max_new_tokens=8)
    backup, rows = (
        host.save(rig.prefill(kv, ids(4)).owner),
        kvpool.SlotPool(rig.ledger, slots=1, name="rows"),
    )
    rig.ledger.sleep()
    one = torch.ones(1, 1, 1, device=kv.device)
    for call in (
        lambda: kv.alloc(req, 1),
        lambda: rig.ledger.alloc(req, rows, states),
        lambda: empty.extend(1),
        lambda: cache.match(req, ids(4)),
        backup.restore,
        lambda: kv.write(0, torch.tensor([4], device=kv.device), one, one),
        lambda: tables.fill([], 1, pad_to=1),
        rig.kv,
    ):
        with rig.refuses(RuntimeError, "asleep"):
            call()
    rows.alloc(req)
    backup.release()
    rig.ledger.wake()
    empty.extend(1)


@pytest.mark.parametrize("format", ["block_table", "rows", "csr", "tokens"])
def test_tables_are_right_after_their_buffers_were_overwritten(rig, format):
    kv = rig.kv()

    def filled(tables, seq):
        step = tables.fill([seq], 5, pad_to=2)
        return {
            name: value
            for name in dir(step)
            if isinstance(value := getattr(step, name, None), torch.Tensor) and "host" not in name
        }

    def make():
        return kvpool.PageTables(kv, max_seqs=2, max_len=16, max_new_tokens=8, format=format)

    used = make()
    with rig.owner() as req:
        views = filled(used, kv.alloc(req, 5))
    rig.ledger.sleep()
    for view in views.values():
        view.fill_(77)
    rig.ledger.wake()
    seq = kv.alloc(rig.owner(), 5)
    steps = [filled(tables, seq) for tables in (used, make())]
    for step in steps:
        if format == "rows":
            step["table"] = step["table"][step.pop("rows")]
    assert len(steps[0]) >= 4
    assert all(torch.equal(steps[0][name], steps[1][name]) for name in steps[1])
