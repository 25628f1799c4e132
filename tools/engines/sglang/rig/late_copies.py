"""Makes kvpool take every tensor for a device's, whose copy to the host arrives late."""

import functools
import os
import sys

import numpy as np
import torch

from kvpool.integrations.sglang._watch import backlog

READS = ("tolist", "item", "numpy", "cpu", "to", "__array__", "__bool__", "__index__", "__int__")
READS += ("__iter__", "__contains__", "nonzero", "unique")


class Copy:
    """Its array is garbage until it has been waited for, or asked about many times."""

    def __init__(self, tensor, delay):
        self._values, self._left = tensor.clone().numpy(), delay
        self.array = np.full_like(self._values, -7)

    def query(self):
        self._left -= 1
        if self._left < 0:
            self.array[:] = self._values
        return self._left < 0

    def synchronize(self):
        hook = sys._getframe(2).f_code.co_name
        assert hook in ("result", "compare_books"), f"kvpool waited in {hook}"
        self.array[:] = self._values


def start_copy(tensor):
    copy = Copy(tensor, float(os.environ.get("RIG_COPY_DELAY", "20")))
    return copy.array, copy


def forbid(read):
    @functools.wraps(read)
    def checked(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        assert not caller.startswith("kvpool"), f"{caller} read a tensor with {read.__name__}"
        return read(*args, **kwargs)

    return checked


def install():
    backlog.on_host, backlog.start_copy = lambda tensor: False, start_copy
    for name in READS:
        setattr(torch.Tensor, name, forbid(getattr(torch.Tensor, name)))
