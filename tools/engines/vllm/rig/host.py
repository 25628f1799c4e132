"""What every block on the host holds. A real copier moves numbers that stand for the contents."""

import copy

import torch

import kvpool


class Host:
    def __init__(self, memory, blocks, host_blocks):
        self._memory, self._contents = memory, [None]
        self._handles = torch.zeros(blocks, dtype=torch.int64)
        self._copier = kvpool.BlockCopier([self._handles], host_blocks=host_blocks, strict=True)

    def run(self, plan):
        blocks, before = self._memory.blocks, [0] * len(self._handles)
        for block, content in blocks.items():
            before[block] = len(self._contents)
            self._contents.append(copy.copy(content))
        self._handles.copy_(torch.tensor(before))
        self._copier.run(plan)
        for block, (old, new) in enumerate(zip(before, self._handles.tolist(), strict=True)):
            if new != old:
                blocks[block] = copy.copy(self._contents[new])
