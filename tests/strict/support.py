"""A strict ledger with small pools, and the bugs to inject into it."""

import pytest
import torch

import kvpool

SPEC = kvpool.KVSpec(layers=2, heads=2, head_dim=8)
STATE = kvpool.StateSpec(2, {"conv": ((3,), torch.int8), "ssm": ((4, 4), torch.float32)})
PAGE_BYTES = 4 * SPEC.bytes_per_token


class Rig:
    """Pages of four tokens. Without a budget, `check` reports only what other calls came upon."""

    def __init__(self, device, spec=SPEC, *, layout="NHD", pages=8, budget=0):
        self.ledger = ledger = kvpool.Ledger(strict=True, strict_budget=budget)
        self.kv = kvpool.KVPool(
            ledger, spec, pages=pages, page_size=4, device=device, layout=layout
        )
        self.states = kvpool.StatePool(ledger, STATE, slots=2, device=device)
        self.host = kvpool.BackupStore(ledger, capacity_bytes=1 << 16)
        self.a, self.b = ledger.owner("a"), ledger.owner("b")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.a.retire()
        self.b.retire()
        if kind is None:
            self.ledger.audit()  # whatever was injected has been reported, and only once

    def prefill(self, owner, tokens):
        seq = self.kv.alloc(owner, tokens)
        self.write(seq.locations())
        seq.commit()
        return seq

    def write(self, locations):
        spec = self.kv.spec
        shapes = [(len(locations), spec.heads, dim * spec.dtype.itemsize) for dim in spec._dims]
        for layer in range(spec.layers):
            noise = [torch.randint(1, 99, shape, dtype=torch.uint8) for shape in shapes]
            self.kv.write(layer, locations, *(n.to(self.kv.device).view(spec.dtype) for n in noise))

    def flip(self, page, token=0):
        """One bit of the token's very last byte."""
        kv, layer = self.kv, self.kv.spec.layers - 1
        tensor = kv.latent(layer).unsqueeze(2) if kv.spec.is_mla else kv.values(layer)
        if kv.layout == "HND":
            tensor = tensor.transpose(1, 2)
        tensor[page, token, -1].view(torch.uint8)[-1] ^= 1

    def flip_state(self, slot):
        self.states.tensor("conv")[-1, slot, -1] ^= 1

    def check(self):
        """A GPU's results are there for a check only once it has caught up."""
        self.ledger.fence().synchronize()
        self.ledger.check()


def damage(call):
    with pytest.raises(kvpool.CorruptionError) as caught:
        call()
    return caught.value


def headline(error):
    return str(error).splitlines()[0]
