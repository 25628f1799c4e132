"""Plain torch for the compiled operators of a mixture of experts."""

import torch
from torch.nn.functional import gelu, linear, relu, silu


def _gated(activate):
    return lambda x: activate(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def _as_in_gpt_oss(x):
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


_ACTIVATIONS = {
    "silu": _gated(silu),
    "gelu": _gated(gelu),
    "gelu_tanh": _gated(lambda x: gelu(x, approximate="tanh")),
    "swigluoai": _as_in_gpt_oss,
    "relu2_no_mul": lambda x: relu(x).square(),
}


def mix(out, x, ups, downs, up_biases, down_biases, shares, chosen, weighted, activation, _):
    mixed = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        up, down = (None if each is None else each[expert] for each in (up_biases, down_biases))
        y = linear(
            _ACTIVATIONS[activation](linear(x[tokens], ups[expert], up)), downs[expert], down
        )
        mixed[tokens] += y if weighted else y * shares[tokens, ranks, None]
    out[:] = mixed


def install():
    torch.ops._C.prepack_moe_weight = lambda weight, out, _: out.copy_(weight)
    torch.ops._C.cpu_fused_moe = mix
