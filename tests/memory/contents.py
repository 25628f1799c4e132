"""Random bytes in any dtype, compared as bytes, since many of them are NaN."""

import torch


def noise(shape, dtype, device):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return (
        torch.randint(2 if dtype == torch.bool else 256, size, dtype=torch.uint8)
        .to(device)
        .view(dtype)
    )


def raw(tensor):
    return tensor.view(torch.uint8).cpu().clone()


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(raw(a), raw(b))


def rows(kv, tokens):
    """What `kv.write` takes after its locations."""
    spec = kv.spec
    if spec.is_mla:
        return [noise((tokens, spec.head_dim), spec.dtype, kv.device)]
    dims = spec.head_dim, spec.v_head_dim
    return [noise((tokens, spec.heads, dim), spec.dtype, kv.device) for dim in dims]


def write_all(seq):
    kv = seq.pool
    written = [rows(kv, seq.tokens) for _ in range(kv.spec.layers)]
    for layer, tensors in enumerate(written):
        kv.write(layer, seq.locations(), *tensors)
    return written


def holds(seq, written):
    return all(
        same(got, tensor)
        for layer, tensors in enumerate(written)
        for got, tensor in zip(seq.pool.read(layer, seq), tensors, strict=False)
    )


def write_state(state):
    written = {}
    for name, (shape, dtype) in state.pool.spec.tensors.items():
        written[name] = noise((state.pool.spec.layers, *shape), dtype, state.pool.device)
        state.pool.tensor(name).view(torch.uint8)[:, state.slot] = written[name].view(torch.uint8)
    return written


def state_holds(state, written):
    return all(same(state.pool.tensor(name)[:, state.slot], t) for name, t in written.items())
