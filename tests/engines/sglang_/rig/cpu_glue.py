"""What it takes to run a Mamba hybrid and a disaggregated decode without a GPU or a peer."""

import contextlib
import os

import numpy as np
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def install():
    # Stock SGLang marks a fake transfer by an outside address. This keeps it on loopback.
    target = "sglang.srt.disaggregation.utils._is_fake_transfer"
    HookRegistry.register(target, lambda req: True, HookType.REPLACE)
    if os.environ.get("TRITON_INTERPRET") == "1":
        interpret_mamba_kernels()


def interpret_mamba_kernels():
    from sglang.srt.layers.attention.mamba import causal_conv1d, mamba
    from triton.runtime import interpreter
    from triton.runtime.autotuner import Autotuner

    # The layer imports these only for accelerators.
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        setattr(mamba, name, getattr(causal_conv1d, name))
        setattr(mamba, f"{name}_triton", getattr(causal_conv1d, f"_{name}_triton"))
    torch.cpu.device = lambda index: contextlib.nullcontext()

    tune = Autotuner.run

    def untuned(kernel, *args, **kwargs):
        del kernel.configs[1:]  # timing them needs a GPU
        return tune(kernel, *args, **kwargs)

    Autotuner.run = untuned

    # The kernels build integer masks, and the interpreter takes only booleans.
    memory = interpreter._interpreter
    load, store = memory.load, memory.store
    memory.load = lambda where, mask, *rest: load(where, np.asarray(mask, bool), *rest)
    memory.store = lambda where, values, mask: store(where, values, np.asarray(mask, bool))
