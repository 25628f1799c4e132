import random

import pytest
import torch

import kvpool

SPEC = kvpool.KVSpec(layers=32, heads=8, head_dim=128)
TOKENS = 1024


@pytest.fixture
def ledger():
    return kvpool.Ledger(strict=False)


@pytest.fixture
def owner(ledger):
    with ledger.owner("bench") as owner:
        yield owner


def shuffled_pool(ledger, owner, device, layout="NHD"):
    kv = kvpool.KVPool(ledger, SPEC, pages=TOKENS // 8, page_size=16, device=device, layout=layout)
    pages = [kv.alloc(owner, 16) for _ in range(kv.available)]
    random.Random(0).shuffle(pages)
    for page in pages:
        page.release()
    return kv


@pytest.mark.parametrize("how", ["contiguous copies", "kvpool, scattered pages"])
def test_backup_and_restore(measure, ledger, owner, device, how):
    size = TOKENS * SPEC.bytes_per_token
    if how == "contiguous copies":
        near = torch.ones(size, dtype=torch.uint8, device=device)
        far = torch.ones(size, dtype=torch.uint8, pin_memory=device != "cpu")

        def work():
            far.copy_(near, non_blocking=True)
            near.copy_(far, non_blocking=True)
    else:
        shuffled_pool(ledger, owner, device).alloc(owner, TOKENS)
        host = kvpool.BackupStore(ledger, capacity_bytes=size)

        def work():
            host.save(owner).restore()

    measure(f"backup and restore, {device}", how, work, bytes=2 * size, device=device)


@pytest.mark.parametrize("how", ["contiguous copy", "kvpool, scattered pages"])
def test_copy_to_the_host_tier(measure, ledger, owner, device, how):
    size = TOKENS * SPEC.bytes_per_token
    if how == "contiguous copy":
        near = torch.ones(size, dtype=torch.uint8, device=device)
        far = torch.ones(size, dtype=torch.uint8, pin_memory=device != "cpu")

        def work():
            far.copy_(near, non_blocking=True)
    else:
        kv, ids = shuffled_pool(ledger, owner, device), list(range(TOKENS))
        host = kvpool.BackupStore(ledger, capacity_bytes=size)
        cache = kvpool.PrefixCache(kv, host=host)

        def work():
            cache.clear()
            seq = kv.alloc(owner, TOKENS)
            seq.commit()
            cache.insert([seq], ids)
            assert not host.usage().free
            seq.release()

    measure(f"copy to the host tier, {device}", how, work, bytes=size, device=device)


@pytest.mark.parametrize("how", ["torch", "kvpool"])
@pytest.mark.parametrize("direction", ["scatter", "gather"])
def test_scatter_and_gather(measure, ledger, owner, device, direction, how):
    kv = shuffled_pool(ledger, owner, device)
    seq = kv.alloc(owner, TOKENS)
    at = seq.locations()
    k, v = kv.read(0, seq)
    keys, values = kv.keys(0).flatten(0, 1), kv.values(0).flatten(0, 1)
    work = {
        ("scatter", "torch"): lambda: (keys.index_copy_(0, at, k), values.index_copy_(0, at, v)),
        ("scatter", "kvpool"): lambda: kv.write(0, at, k, v),
        ("gather", "torch"): lambda: (keys.index_select(0, at), values.index_select(0, at)),
        ("gather", "kvpool"): lambda: kv.read(0, seq),
    }[direction, how]
    measure(f"{direction} one layer, {device}", how, work, bytes=2 * k.nbytes, device=device)


@pytest.mark.parametrize("how", ["torch", "kvpool"])
def test_state_zeroing(measure, ledger, owner, device, how):
    spec = kvpool.StateSpec(24, {"ssm": ((32, 64, 128), torch.float32)})
    pool = kvpool.StatePool(ledger, spec, slots=2, device=device)
    work = {
        "torch": lambda: pool.tensor("ssm")[:, 1].zero_(),
        "kvpool": lambda: pool.alloc(owner).release(),
    }[how]
    measure(f"zero a state, {device}", how, work, bytes=spec.bytes_per_slot, device=device)
