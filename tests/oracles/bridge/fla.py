"""The three kernels of flash-linear-attention that the gated delta net calls, in plain torch."""

import torch
from torch.nn import functional

from tests.oracles.bridge.transformer_engine import module


def causal_conv1d(x, weight, bias, activation, **_):
    """`x` is [batch, tokens, channels], and `weight` is [channels, width]."""
    assert activation in ("silu", "swish")
    padded = functional.pad(x.transpose(1, 2), (weight.shape[1] - 1, 0))
    mixed = functional.conv1d(padded, weight[:, None], bias, groups=len(weight))
    return functional.silu(mixed).transpose(1, 2), None


def l2norm(x, eps=1e-6):
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, **_):
    """Token by token: the state decays by exp(g), then moves by beta towards giving v for k."""
    assert not use_qk_l2norm_in_kernel
    state, outputs = q.new_zeros(len(q), *q.shape[2:], v.shape[-1]), []
    tokens = zip(*(tensor.unbind(1) for tensor in (q, k, v, g, beta)), strict=True)
    for query, key, value, decay, rate in tokens:
        state = state * decay.exp()[..., None, None]
        error = value - torch.einsum("bhk,bhkv->bhv", key, state)
        state = state + torch.einsum("bhk,bhv->bhkv", key, error * rate[..., None])
        outputs.append(torch.einsum("bhk,bhkv->bhv", query, state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, 1), None


def install():
    module("fla.modules.convolution", causal_conv1d=causal_conv1d)
    module("fla.modules.l2norm", l2norm=l2norm)
    module("fla.ops.gated_delta_rule", chunk_gated_delta_rule=chunk_gated_delta_rule)
