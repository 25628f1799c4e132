"""Each kernel on one device, against plain torch on the CPU. For `kvpool doctor`."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch

import kvpool

_PAGE = 4
_SPEC = kvpool.KVSpec(layers=3, heads=2, head_dim=24, v_head_dim=5, dtype=torch.float32)
_STATE = kvpool.StateSpec(2, {"conv": ((3, 7), torch.int16), "ssm": ((4, 8, 8), torch.float32)})


def _same(got: torch.Tensor, expected: torch.Tensor | list[int]) -> bool:
    return torch.equal(got.cpu(), torch.as_tensor(expected, dtype=got.dtype))


def _scattered(kv: kvpool.KVPool, owner: kvpool.Owner, *lengths: int) -> list[kvpool.KVLease]:
    """Sequences grown a token at a time, so that their pages interleave."""
    seqs = [kv.alloc(owner, 0) for _ in lengths]
    for token in range(max(lengths)):
        for seq, length in zip(seqs, lengths, strict=True):
            seq.extend(int(token < length))
    return seqs


def _written(kv: kvpool.KVPool, seq: kvpool.KVLease, layer: int) -> list[torch.Tensor]:
    rows = [torch.randn(seq.tokens, _SPEC.heads, dim) for dim in _SPEC._dims]
    kv.write(layer, seq.locations(), *(tensor.to(kv.device) for tensor in rows))
    return rows


def _scatter_and_gather(
    ledger: kvpool.Ledger, owner: kvpool.Owner, device: str, layout: Literal["NHD", "HND"]
) -> bool:
    kv = kvpool.KVPool(ledger, _SPEC, pages=32, page_size=_PAGE, device=device, layout=layout)
    seq, _ = _scattered(kv, owner, 37, 20)
    k, v = _written(kv, seq, 1)
    keys = kv.keys(1).cpu() if layout == "NHD" else kv.keys(1).cpu().transpose(1, 2)
    in_place = keys[seq.pages].flatten(0, 1)[: seq.tokens]
    return _same(in_place, k) and all(map(_same, kv.read(1, seq), (k, v)))


def _tables(
    ledger: kvpool.Ledger, owner: kvpool.Owner, device: str, format: Literal["block_table", "csr"]
) -> bool:
    kv = kvpool.KVPool(ledger, _SPEC, pages=128, page_size=_PAGE, device=device)
    tables = kvpool.PageTables(kv, max_seqs=4, max_len=300, max_new_tokens=300, format=format)
    seqs = _scattered(kv, owner, 290, 9, 17)
    tables.fill(seqs[::-1], 1)  # so that the rows below are rebuilt on the device
    step = tables.fill(seqs, [200, 1, 5])
    locations = [
        seq.pages[i // _PAGE] * _PAGE + i % _PAGE
        for seq, new in zip(seqs, [200, 1, 5], strict=True)
        for i in range(seq.tokens - new, seq.tokens)
    ]
    pages = step.indices if format == "csr" else step.block_table[step.block_table != 0]
    return (
        _same(step.locations, locations)
        and _same(step.lengths, [290, 9, 17])
        and _same(pages, [page for seq in seqs for page in seq.pages])
    )


def _zero(ledger: kvpool.Ledger, owner: kvpool.Owner, device: str) -> bool:
    pool = kvpool.StatePool(ledger, _STATE, slots=3, device=device)
    for name in _STATE.tensors:
        pool.tensor(name).fill_(7)
    is_other = torch.arange(4) != pool.alloc(owner).slot
    return all(
        _same(pool.tensor(name).cpu().flatten(2).amax(2), 7 * is_other.expand(2, 4))
        for name in _STATE.tensors
    )


def _backup(ledger: kvpool.Ledger, owner: kvpool.Owner, device: str) -> bool:
    # A state this large goes by the copy engine on a GPU, and the pages by a kernel.
    spec = kvpool.StateSpec(2, {"ssm": ((1 << 19,), torch.float32)})
    states = kvpool.StatePool(ledger, spec, slots=2, device=device)
    kv = kvpool.KVPool(ledger, _SPEC, pages=32, page_size=_PAGE, device=device)
    host = kvpool.BackupStore(ledger, capacity_bytes=8 << 20)
    seq, other = _scattered(kv, owner, 37, 20)
    other.release()
    rows, ssm = _written(kv, seq, 2), torch.randn(2, 1 << 19)
    states.tensor("ssm")[:, states.alloc(owner).slot] = ssm.to(device)
    backup = host.save(owner)
    for tensor in (kv.keys(2), kv.values(2), states.tensor("ssm")):
        tensor.zero_()
    seq, state = backup.restore()
    return all(map(_same, kv.read(2, seq), rows)) and _same(
        states.tensor("ssm")[:, state.slot], ssm
    )


def _fork(ledger: kvpool.Ledger, owner: kvpool.Owner, device: str) -> bool:
    kv = kvpool.KVPool(ledger, _SPEC, pages=32, page_size=_PAGE, device=device)
    seq, _ = _scattered(kv, owner, 38, 20)
    rows = _written(kv, seq, 2)
    seq.commit()
    child = seq.fork(owner)
    return child.pages[-1] != seq.pages[-1] and all(map(_same, kv.read(2, child), rows))


def _strict(_ledger: kvpool.Ledger, _owner: kvpool.Owner, device: str) -> bool:
    ledger = kvpool.Ledger(strict=True)
    kv = kvpool.KVPool(ledger, _SPEC, pages=8, page_size=_PAGE, device=device)
    host = kvpool.BackupStore(ledger, capacity_bytes=1 << 16)

    def damage() -> str:
        try:
            ledger.audit()
        except kvpool.CorruptionError as error:
            return str(error)
        return ""

    with ledger.owner("doctor") as owner:
        seq = kv.alloc(owner, 6)
        for layer in range(_SPEC.layers):
            _written(kv, seq, layer)
        seq.commit(3)
        seq.commit()
        freed = seq.pages[0]
        (seq,) = host.save(owner).restore()
        if damage() or not kv.keys(0)[freed].isnan().all():
            return False
        last = seq.pages[-1]
        bugs = {"after release": (freed, 0), "committed": (last, 1), "past the end": (last, 2)}
        for name, place in bugs.items():
            kv.values(2)[place][-1, -1] = 1
            if name not in damage():
                return False
        return not damage()


CHECKS: dict[str, Callable[[kvpool.Ledger, kvpool.Owner, str], bool]] = {
    "scatter and gather, NHD": partial(_scatter_and_gather, layout="NHD"),
    "scatter and gather, HND": partial(_scatter_and_gather, layout="HND"),
    "block table": partial(_tables, format="block_table"),
    "CSR table": partial(_tables, format="csr"),
    "state zeroing": _zero,
    "backup and restore": _backup,
    "fork": _fork,
    "poison and checksums": _strict,
}


def passes(name: str, device: str) -> bool:
    ledger = kvpool.Ledger(strict=False)  # the checks overwrite free units on purpose
    with ledger.owner("doctor") as owner:
        return CHECKS[name](ledger, owner, device)
