"""Workers with real bytes. Each byte of a block follows from one number, so a wrong block shows."""

import pickle
import re

import torch
from rigs.pools import Pools
from rigs.sharing import hashes

import kvpool


def tensors_of(kind, count, device="cpu"):
    """Three layouts that share nothing but the count: by layer, block-major, and odd sizes."""
    blocks = count + 1
    if kind % 3 == 0:
        return [torch.empty(blocks, 2, 4, dtype=torch.float16, device=device) for _ in range(2)]
    if kind % 3 == 1:
        return list(torch.empty(blocks, 3, 8, dtype=torch.int32, device=device).unbind(1))[:2]
    odd = torch.empty(blocks, 16, dtype=torch.uint8, device=device)[:, 1:14]
    return [odd, torch.empty(blocks, dtype=torch.float64, device=device)]


class Worker:
    def __init__(self, kind, count, host_blocks=0, device="cpu", strict=None):
        tensors = tensors_of(kind, count, device)
        self.copier = kvpool.BlockCopier(tensors, host_blocks=host_blocks, strict=strict)
        self.rows = [t.view(count + 1, -1).view(torch.uint8) for t in tensors]
        self.scribble()

    def scribble(self):
        for rows in self.rows:
            rows.fill_(0xEE)

    def all_bytes(self):
        return [rows.tolist() for rows in self.rows]

    def bytes_of(self, value, layer):
        """The number 0 is all zeros."""
        size = self.rows[layer].shape[1]
        return [(value >> 8 * (i % 4)) * (2 * (i // 4 + layer) + 1) % 256 for i in range(size)]

    def write(self, block, value):
        for layer, rows in enumerate(self.rows):
            rows[block] = torch.tensor(self.bytes_of(value, layer), dtype=torch.uint8)

    def holds(self, block, value):
        return all(
            rows[block].tolist() == self.bytes_of(value, layer)
            for layer, rows in enumerate(self.rows)
        )


class Workers:
    """All the workers of one Blocks, in this process."""

    def __init__(self, blocks, host=None, *, count=3, device="cpu", strict=None):
        sizes = blocks.usage().capacity, host.usage().capacity if host else 0
        self.blocks = blocks
        self.all = [Worker(kind, *sizes, device, strict) for kind in range(count)]

    def run(self):
        """Sends the next plan as another process would get it."""
        if plan := self.blocks.take_plan():
            for worker in self.all:
                worker.copier.run(pickle.loads(pickle.dumps(plan)))
        return plan

    def write(self, block, value):
        for worker in self.all:
            worker.write(block, value)

    def hold(self, block, value):
        return all(worker.holds(block, value) for worker in self.all)

    def lend_their_memory(self):
        for worker in self.all:
            worker.copier.synchronize()
            worker.scribble()


def work_in(plan):
    """How many blocks it has "zeroed", "copied", "saved" and "loaded", without the noughts."""
    return {what: int(n) for n, what in re.findall(r"(\d+) (\w+ed)", repr(plan)) if int(n)}


class Cluster(Pools):
    """A scheduler's books and its workers. Eight tokens are 1, 2, 4 and 1 blocks of its pools.

    Two computations of the same tokens differ, as on a GPU, if they are given another `noise`.
    """

    def __init__(
        self, device, names="full fine window states", count=32, on_host=64, ledger=None, **options
    ):
        self.ledger, self.owners = ledger or kvpool.Ledger(), []
        self.blocks = blocks = kvpool.Blocks(self.ledger, count)
        self.full = blocks.kv_pool("full", page_size=8)
        self.fine = blocks.kv_pool("fine", page_size=4)
        self.window = blocks.kv_pool("window", page_size=2, window=5)
        self.states = blocks.state_pool("states")
        self.host = blocks.host_store(on_host)
        self.pools = blocks, self.host
        self.workers = Workers(
            blocks, self.host, device=device, strict=options.pop("strict", self.ledger.strict)
        )
        cached = [getattr(self, name) for name in names.split()]
        self.cache = kvpool.PrefixCache(*cached, host=self.host, **options)

    def owner(self):
        self.owners.append(self.ledger.owner(len(self.owners)))
        return self.owners[-1]

    def step(self):
        return work_in(self.workers.run())

    def contents(self, lease, token_ids, start, noise):
        """Its blocks from the token `start` on, and what these tokens leave in each."""
        values = [0, *(h * 31 + sum(lease.pool.name.encode()) + noise for h in hashes(token_ids))]
        if isinstance(lease, kvpool.StateLease):
            return [(lease.slot, values[-1])]
        size, end = lease.pool.page_size, len(token_ids)
        pages = range(start // size, -(-end // size))
        return [(lease.pages[i], values[min((i + 1) * size, end)]) for i in pages]

    def forward(self, leases, token_ids, start=0, noise=0):
        for lease in leases:
            for block, value in self.contents(lease, token_ids, start, noise):
                self.workers.write(block, value)

    def compute(self, leases, token_ids, noise=0):
        """A whole step, for those of the tokens that the leases lack."""
        start = leases[0].committed
        self.ledger.extend(leases, len(token_ids) - start)
        self.step()
        assert all(self.has(lease, token_ids[:start], noise) for lease in leases)
        self.forward(leases, token_ids, start, noise)
        self.ledger.commit(leases, len(token_ids) - start)
        return leases

    def has(self, lease, token_ids, noise=0):
        """Whether every worker has the bytes that the token after these needs."""
        start = max(len(token_ids) - 5, 0) if lease.pool is self.window else 0
        contents = self.contents(lease, token_ids, start, noise)
        return all(self.workers.hold(block, value) for block, value in contents)

    def have(self, leases, token_ids, noise=0):
        return all(
            lease.committed == len(token_ids) and self.has(lease, token_ids, noise)
            for lease in leases
        )

    def insert(self, leases, token_ids, **options):
        seqs = [lease for lease in leases if isinstance(lease, kvpool.KVLease)]
        self.cache.insert(seqs, token_ids, checkpoint=leases[len(seqs) :], **options)

    def prefill(self, token_ids, noise=0, salt=None):
        leases = self.cache.match(self.owner(), token_ids, salt=salt)
        return self.compute(leases, token_ids, noise)

    def serve(self, token_ids, noise=0):
        """A whole request, which is cached. Returns its hit."""
        with self.owner() as req:
            leases = self.cache.match(req, token_ids)
            hit = leases[0].committed
            self.insert(self.compute(leases, token_ids, noise), token_ids)
        return hit

    def evict_device(self):
        """Another request takes all the blocks that it can get, and its pass writes to them."""
        with self.owner() as crowd:
            seq = self.full.alloc(crowd, 8 * self.blocks.available)
            self.step()
            for block in seq.pages:
                self.workers.write(block, 0xBAD)

    def finish(self):
        self.ledger.audit()
        for owner in self.owners:
            owner.retire("the test is over")
        self.ledger.check(live=[])
        self.step()
        for worker in self.workers.all:
            worker.copier.synchronize()
        assert self.is_empty()
