"""A serving node's pools, and a forward pass whose bytes can be checked in any process."""

import zlib

import torch

import kvpool

KV = kvpool.KVSpec(layers=2, heads=2, head_dim=4, dtype=torch.float32)
STATE = kvpool.StateSpec(2, {"conv": ((3,), torch.bfloat16), "ssm": ((2, 2), torch.float32)})


class Node:
    def __init__(
        self, device, *, spec=KV, pages=16, page_size=4, slots=4, layout="NHD", strict=None
    ):
        self.ledger = ledger = kvpool.Ledger(strict=strict)
        self.kv = kvpool.KVPool(
            ledger, spec, pages=pages, page_size=page_size, device=device, layout=layout
        )
        self.mamba = kvpool.StatePool(ledger, STATE, slots=slots, device=device)
        self.rows = kvpool.SlotPool(ledger, slots=4, name="rows")
        self.host = kvpool.BackupStore(ledger, capacity_bytes=8192)
        self.pools = self.kv, self.mamba, self.rows, self.host

    def admit(self, id, tokens):
        owner = self.ledger.owner(id)
        seq, state, _ = self.ledger.alloc(owner, (self.kv, tokens), self.mamba, self.rows)
        return owner, seq, state

    def write(self, seq, state, stop, salt=""):
        """A forward pass over the tokens from `committed` to `stop`."""
        start = seq.committed
        for layer in range(self.kv.spec.layers):
            k = self._keys(seq, salt, layer, start, stop)
            self.kv.write(layer, seq.locations(start, stop), k, -k)
        for name in STATE.tensors:
            self.mamba.tensor(name)[:, state.slot] = _seed(seq, salt) % 100 + stop % 100

    def forward(self, seq, state, stop, salt=""):
        state.extend(max(0, state.committed + stop - seq.committed - state.tokens))
        with self.ledger.pin([seq, state], "forward"):
            self.write(seq, state, stop, salt)
            self.ledger.commit([seq, state], stop - seq.committed)

    def verify(self, seq, state, tokens, salt=""):
        assert (seq.committed, state.committed) == (tokens, tokens)
        for layer in range(self.kv.spec.layers):
            k, v = self.kv.read(layer, seq)
            expected = self._keys(seq, salt, layer, 0, tokens)
            assert torch.equal(k[:tokens], expected)
            assert torch.equal(v[:tokens], -expected)
        value = _seed(seq, salt) % 100 + tokens % 100 if tokens else 0
        for name in STATE.tensors:
            assert (self.mamba.tensor(name)[:, state.slot] == value).all()

    def is_unwritten(self, keys):
        return bool((keys.view(torch.uint8) == (0x0D if self.ledger.strict else 0)).all())

    def draining(self):
        return [pool.usage().draining for pool in self.pools]

    def assert_empty(self):
        self.ledger.check(live=[])
        self.ledger.audit()
        assert self.ledger.holders() == []
        assert all(pool.usage().free == pool.usage().capacity for pool in self.pools)

    def _keys(self, seq, salt, layer, start, stop):
        spec = self.kv.spec
        row = spec.heads * spec.head_dim
        numbers = torch.arange(start * row, stop * row, device=self.kv.device)
        numbers = (numbers + _seed(seq, salt) + 7 * layer) % 1_000_003
        return numbers.to(spec.dtype).view(stop - start, spec.heads, spec.head_dim)


def _seed(seq, salt):
    return zlib.crc32(f"{seq.owner.id}{salt}".encode())
