"""mamba_ssm's two kernels that Megatron trains with, as the recurrence that defines them."""

import torch
from torch.nn import functional

from tests.oracles.bridge.transformer_engine import module


class RMSNorm(torch.nn.Module):
    """Normalizes each group of channels apart."""

    def __init__(self, hidden_size, eps, group_size, norm_before_gate, device=None, dtype=None):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=dtype))

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.group_size))
        return (
            functional.rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight
        )


def convolve_and_scan(projected, kernel, bias, dt_bias, decay, *, headdim, ngroups, **options):
    """`projected` is [batch, time, z x B C dt]."""
    heads, (channels, taps) = len(decay), kernel.shape
    width = heads * headdim
    gate, mixed, dt = projected.split([width, channels, heads], -1)
    padded = functional.pad(mixed.mT, (taps - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, kernel[:, None], bias, groups=channels)).mT
    x = mixed[..., :width].unflatten(-1, (heads, headdim))
    by_group = mixed[..., width:].unflatten(-1, (2, ngroups, -1))
    write, read = by_group.repeat_interleave(heads // ngroups, -2).unbind(-3)
    state, outputs = 0, []
    for time, step in enumerate(functional.softplus(dt + dt_bias).unbind(1)):
        new = torch.einsum("bh,bhp,bhn->bhpn", step, x[:, time], write[:, time])
        state = state * (step * decay).exp()[..., None, None] + new
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, read[:, time]))
    return (torch.stack(outputs, 1) + x * options["D"][:, None]).flatten(-2) * functional.silu(gate)


def install():
    module("mamba_ssm", __version__="2.2.6")
    module("mamba_ssm.ops.triton.layernorm_gated", RMSNorm=RMSNorm)
    module(
        "mamba_ssm.ops.triton.ssd_combined",
        mamba_split_conv1d_scan_combined=convolve_and_scan,
        mamba_chunk_scan_combined=None,
    )


def mend():
    from megatron.core import mpu
    from megatron.core.transformer import utils

    def with_group(
        *arguments, tp_group=None, real=utils.make_sharded_tensors_for_checkpoint, **rest
    ):
        """Bridge's Falcon-H1 names no TP group for its norms, and so cannot save them under TP."""
        return real(*arguments, tp_group=tp_group or mpu.get_tensor_model_parallel_group(), **rest)

    utils.make_sharded_tensors_for_checkpoint = with_group
