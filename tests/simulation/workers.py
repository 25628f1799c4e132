"""The memory of a Blocks: three workers, which run the plans before anybody touches their bytes."""

import pickle
from collections import deque

import numpy as np
import torch
from simulation.memory import JUNK, MAX_LEN

import kvpool

MOST_TOKENS = 6  # in a block, each with its value and the number of the write that left it


class LateCopier:
    """Reads a plan as a GPU may: a copy to the host tier happens only when it is waited for."""

    def __init__(self, blocks, host_blocks, seen):
        self.blocks, self.host = blocks, np.full((host_blocks, *blocks.shape[1:]), JUNK)
        self.aside, self.seen = deque(), seen

    def run(self, plan):
        _, (_, steps) = plan.__reduce__()
        words = np.frombuffer(steps, np.int32).tolist()
        while words:
            op, other, count = words[:3]
            blocks, words = words[3 : 3 + count], words[3 + count :]
            on_host = slice(other, other + count)
            match ("zero", "copy", "save", "save aside", "load", "wait")[op]:
                case "zero":
                    self.blocks[blocks] = 0
                case "copy":
                    self.blocks[blocks] = self.blocks[other]
                case "save":
                    self.host[on_host] = self.blocks[blocks]
                case "save aside":
                    self.aside.append((on_host, blocks))
                case "load":
                    self.blocks[blocks] = self.host[on_host]
                case "wait":
                    self.synchronize(but=other)

    def synchronize(self, but=0):
        while len(self.aside) > but:
            on_host, blocks = self.aside.popleft()
            self.host[on_host] = self.blocks[blocks]
            self.seen["late copy"] += 1


class Workers:
    """`cells` is `[worker, block, value or write, token]`, which each worker cuts up otherwise."""

    def __init__(self, blocks, host, strict, seen):
        self.blocks, self.writes, self.last = blocks, 0, None
        self.cells = np.full((3, blocks.available + 1, 2, MOST_TOKENS), JUNK)
        first, second, _ = torch.from_numpy(self.cells)
        options = {"host_blocks": host.available, "strict": strict}
        self.copiers = [
            kvpool.BlockCopier([first], **options),
            kvpool.BlockCopier(second.flatten(1).split([1, 7, 4], dim=1), **options),
            LateCopier(self.cells[2], host.available, seen),
        ]

    def current(self):
        if plan := self.blocks.take_plan():
            self.last = pickle.loads(pickle.dumps(plan))
            for copier in self.copiers:
                copier.run(self.last)
        return self.cells

    def write(self, block, token, value):
        self.writes += 1
        self.current()[:, block, :, token] = value, self.writes

    def lend_memory(self):
        self.current()
        for copier in self.copiers:
            copier.synchronize()
        self.cells[:] = JUNK


class Pages:
    def __init__(self, workers, name, page_size, window=None):
        self.pool = workers.blocks.kv_pool(name, page_size=page_size, window=window)
        self.workers, self.page_size, self.window = workers, page_size, window or MAX_LEN

    def write(self, pages, request, start, valid, stop):
        for i in range(start, stop):
            page, token = divmod(i, self.page_size)
            self.workers.write(pages[page], token, self.values(request)[i] if i < valid else JUNK)

    def values(self, request):
        return request.keys if self.window == MAX_LEN else request.values

    def read(self, pages, stop):
        """What attention would read after `stop` tokens, as `[worker, value or write, token]`."""
        cells = self.workers.current()[:, pages, :, : self.page_size]
        return cells.swapaxes(1, 2).reshape(3, 2, -1)[..., max(stop - self.window, 0) : stop]

    def verify(self, pages, request, stop):
        expected = self.values(request)[max(stop - self.window, 0) : stop].tolist()
        found = self.read(pages, stop)[:, 0].tolist()
        assert found == [expected] * 3, f"wrong values in {self.pool.name}"

    def verify_tables(self, seqs, counts):
        """The engine makes its own."""


class States:
    def __init__(self, workers):
        self.workers, self.pool = workers, workers.blocks.state_pool("states")

    def write(self, slot, request, tokens):
        self.workers.write(slot, 0, request.keys[tokens - 1])

    def spoil(self, slot):
        self.workers.write(slot, 0, JUNK)

    def verify(self, slot, request, tokens):
        found = self.workers.current()[:, slot, 0, 0].tolist()
        assert found == [request.keys[tokens - 1] if tokens else 0] * 3, "wrong state"
