import pytest
import torch
from memory.contents import holds, state_holds, write_all, write_state

from kvpool import (
    BackupStore,
    KVPool,
    KVSpec,
    PoolExhaustedError,
    StatePool,
    StateSpec,
    UseAfterReleaseError,
)

STATE = StateSpec(3, {"conv": ((3, 7), torch.float8_e4m3fn), "ssm": ((2, 4, 4), torch.float32)})
SPEC = KVSpec(2, 3, 8, v_head_dim=5)


def test_a_new_state_is_zero_and_its_neighbour_untouched(ledger, req, device):
    pool = StatePool(ledger, STATE, slots=2, device=device)
    first, neighbour = pool.alloc(req), pool.alloc(req)
    dirt, kept = write_state(first), write_state(neighbour)
    first.release()
    heir = pool.alloc(req)
    assert pool.tensor("ssm").shape == (3, 3, 2, 4, 4)
    assert not any(pool.tensor(name).view(torch.uint8)[:, heir.slot].any() for name in dirt)
    assert state_holds(neighbour, kept)


def test_indices_are_the_slots_of_live_states_of_this_pool(ledger, req, device):
    pool, second = (StatePool(ledger, STATE, slots=3, device=device, name=n) for n in "ab")
    states = [pool.alloc(req) for _ in range(3)]
    indices = pool.indices(reversed(states))
    assert (indices.dtype, indices.device) == (torch.int32, torch.device(device))
    assert indices.tolist() == [state.slot for state in reversed(states)]
    assert pool.indices([]).tolist() == []
    with pytest.raises(ValueError, match="another pool"):
        second.indices(states)
    with pytest.raises(ValueError, match="one of .'conv', 'ssm'."):
        pool.tensor("cnv")
    states[1].release()
    with pytest.raises(UseAfterReleaseError):
        pool.indices(states)


@pytest.mark.parametrize(
    ("spec", "layout", "tokens"),
    [
        (SPEC, "NHD", 37),
        (SPEC, "HND", 37),
        (KVSpec.mla(3, 9, dtype=torch.float8_e5m2), "NHD", 37),
        (KVSpec(2, 8, 129), "NHD", 600),  # enough for threads
        (KVSpec(2, 8, 129), "HND", 1100),  # and for streaming stores
        (KVSpec(1, 8, 4100), "NHD", 17),  # pieces for a GPU's copy engine
    ],
)
def test_a_request_comes_back_after_another_overwrote_its_memory(
    ledger, req, other, device, spec, layout, tokens
):
    pages = -(-tokens // 16)
    kv = KVPool(ledger, spec, pages=pages, page_size=16, device=device, layout=layout)
    states = StatePool(ledger, STATE, slots=1, device=device)
    host = BackupStore(
        ledger, capacity_bytes=pages * 16 * spec.bytes_per_token + STATE.bytes_per_slot
    )
    state, seq = ledger.alloc(req, states, (kv, tokens))
    written, remembered = write_all(seq), write_state(state)
    state.extend(tokens - 2)
    ledger.commit([seq, state], tokens - 2)

    backup = host.save(req)
    assert host.available == 0
    write_all(kv.alloc(other, pages * 16))
    write_state(states.alloc(other))
    with pytest.raises(PoolExhaustedError):
        backup.restore()
    other.retire("done")
    state, seq = backup.restore()

    assert (seq.tokens, seq.committed, state.committed) == (tokens, tokens - 2, tokens - 2)
    assert holds(seq, written)
    assert state_holds(state, remembered)


def test_a_backup_fits_in_scattered_gaps_and_spares_its_neighbours(ledger, req, device):
    kv = KVPool(ledger, SPEC, pages=4, page_size=4, device=device)
    states = StatePool(ledger, STATE, slots=1, device=device)
    host = BackupStore(ledger, capacity_bytes=12 * STATE.bytes_per_slot)
    saved = []
    for index in range(12):
        owner = ledger.owner(index)
        saved.append((write_state(states.alloc(owner)), host.save(owner)))
    for _, backup in saved[::2]:
        backup.owner.retire("aborted")
    written = write_all(kv.alloc(req, 16))
    backup = host.save(req)
    scribbler = kv.alloc(req, 16)
    write_all(scribbler)
    scribbler.release()

    assert holds(backup.restore()[0], written)
    for remembered, neighbour in saved[1::2]:
        with neighbour.owner:
            assert state_holds(neighbour.restore()[0], remembered)


def test_a_full_store_leaves_the_request_its_bytes(ledger, req, device):
    kv = KVPool(ledger, SPEC, pages=2, page_size=4, device=device)
    host = BackupStore(ledger, capacity_bytes=8 * SPEC.bytes_per_token - 1)
    seq = kv.alloc(req, 5)
    written = write_all(seq)
    with pytest.raises(PoolExhaustedError):
        host.save(req)
    assert holds(seq, written)


def test_a_store_made_first_serves_pools_on_any_devices(ledger, req, other, device):
    host = BackupStore(ledger, capacity_bytes=1 << 16)
    places = ["meta", "cpu", device]
    pools = [
        KVPool(ledger, SPEC, pages=2, page_size=4, device=on, name=f"kv{i}")
        for i, on in enumerate(places)
    ]
    seqs = [kv.alloc(req, 7) for kv in pools]
    written = [write_all(seq) for seq in seqs[1:]]
    backup = host.save(req)
    for kv in pools[1:]:
        write_all(kv.alloc(other, 8))
    other.retire("done")
    seqs = backup.restore()
    assert [seq.pool for seq in seqs] == pools
    assert all(map(holds, seqs[1:], written))
