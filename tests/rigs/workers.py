"""Workers with real bytes. Each byte of a block follows from one number, so a wrong block shows."""

import pickle

import torch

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
