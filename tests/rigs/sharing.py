"""A stand-in for a model: a token's key is a hash of every id up to it, so a wrong hit shows."""

from itertools import accumulate

import torch
from rigs.pools import Pools

import kvpool

PAGE = 4


def ids(tokens, base=0):
    return list(range(base + 1, base + tokens + 1))


def hashes(token_ids):
    return list(accumulate(token_ids, lambda h, i: (h * 31 + i) % 1_000_003, initial=7))[1:]


def split(pool):
    """`(held, draining, cached, free)`."""
    usage = pool.usage()
    assert pool.available == usage.cached + usage.free
    return usage.held, usage.draining, usage.cached, usage.free


def write(kv, locations, values):
    k = torch.tensor(values, dtype=torch.float32, device=kv.device).view(-1, 1, 1)
    for layer in range(kv.spec.layers):
        kv.write(layer, locations, k + layer, -k)


def read(seq, start=0):
    (k, v), (k1, v1) = (seq.pool.read(layer, seq) for layer in range(2))
    rows = [t[start : seq.committed].flatten().tolist() for t in (k, -v, k1 - 1, -v1)]
    assert rows == rows[:1] * 4
    return rows[0]


def run(leases, token_ids):
    """Computes and commits those of the tokens that the leases lack."""
    for lease in leases:
        start = lease.committed
        lease.extend(len(token_ids) - lease.tokens)
        if isinstance(lease, kvpool.KVLease):
            write(lease.pool, lease.locations(start), hashes(token_ids)[start:])
        else:
            lease.pool.tensor("ssm")[0, lease.slot] = hashes(token_ids)[-1]
        lease.commit(len(token_ids) - start)


def holds(lease, token_ids):
    """Whether it has committed just these tokens, and has the bytes that the next one needs."""
    if lease.committed != len(token_ids):
        return False
    if not isinstance(lease, kvpool.KVLease):
        return lease.pool.tensor("ssm")[0, lease.slot].item() == [0, *hashes(token_ids)][-1]
    start = max(len(token_ids) - (lease.pool.spec.window or len(token_ids)), 0)
    return read(lease, start) == hashes(token_ids)[start:]


def teach(ledger, cache, page=PAGE):
    """Gives a cache the evidence to leave LRU, and then empties it. No byte is written."""
    for number in range(300):
        token_ids = [-number if number % 2 else -1] * page
        with ledger.owner("teacher") as teacher:
            leases = cache.match(teacher, [*token_ids, 0])
            seqs = [lease for lease in leases if isinstance(lease, kvpool.KVLease)]
            ledger.extend(seqs, page - leases[0].tokens)
            ledger.commit(seqs, page - leases[0].committed)
            cache.insert(seqs, token_ids)
    cache.clear()


class Rig(Pools):
    def __init__(self, device):
        self.ledger, self.device, self.pools, self.owners = kvpool.Ledger(), device, [], []

    def kv(self, pages=8, *, window=None, page_size=PAGE, layout="NHD"):
        spec = kvpool.KVSpec(2, 1, 1, dtype=torch.float32, window=window)
        shape = {"pages": pages, "page_size": page_size, "layout": layout}
        name = f"kv{len(self.pools)}"
        return self._add(kvpool.KVPool(self.ledger, spec, **shape, device=self.device, name=name))

    def states(self, slots=4):
        spec = kvpool.StateSpec(1, {"ssm": ((1,), torch.float32)})
        name = f"state{len(self.pools)}"
        pool = kvpool.StatePool(self.ledger, spec, slots=slots, device=self.device, name=name)
        return self._add(pool)

    def host(self, capacity=4096):
        return self._add(kvpool.BackupStore(self.ledger, capacity_bytes=capacity))

    def _add(self, pool):
        self.pools.append(pool)
        return pool

    def owner(self):
        self.owners.append(self.ledger.owner(len(self.owners)))
        return self.owners[-1]

    def prefill(self, kv, token_ids):
        seq = kv.alloc(self.owner(), 0)
        run([seq], token_ids)
        return seq

    def serve(self, cache, token_ids, salt=None):
        """A whole request, with a checkpoint at its end if it can have one. Returns its hit."""
        with self.owner() as req:
            leases = cache.match(req, token_ids, salt=salt)
            hit = leases[0].committed
            assert all(holds(lease, token_ids[:hit]) for lease in leases)
            run(leases, token_ids)
            seqs = [lease for lease in leases if isinstance(lease, kvpool.KVLease)]
            states = [lease for lease in leases if lease not in seqs]
            checkpoint = states[0] if states and len(token_ids) % PAGE == 0 else None
            cache.insert(seqs, token_ids, checkpoint=checkpoint, salt=salt)
        return hit

    def books(self):
        return *super().books(), [owner.leases for owner in self.owners]

    def finish(self):
        self.ledger.audit()
        for owner in self.owners:
            owner.retire("the test is over")
        self.ledger.check(live=[])
        assert self.is_empty()


class Router:
    """What a cache has in each tier, rebuilt from nothing but its events."""

    def __init__(self, cache):
        self.cache, self.pages = cache, {"device": {}, "host": {}}

    def listen(self):
        for event in self.cache.take_events():
            pages = self.pages[event.tier]
            if event.kind == "cleared":
                pages.clear()
            elif event.kind == "removed":
                for page in event.hashes:
                    del pages[page]
            else:
                key = (event.salt,) if event.parent is None else pages[event.parent]
                for i, page in enumerate(event.hashes):
                    assert page not in pages
                    pages[page] = key = (*key, *event.token_ids[i * PAGE : (i + 1) * PAGE])

    def known(self, tier, token_ids, salt=None):
        keys = set(self.pages[tier].values())
        ends = range(PAGE, len(token_ids), PAGE)
        return max((end for end in ends if (salt, *token_ids[:end]) in keys), default=0)
