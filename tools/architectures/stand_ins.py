"""Short code that the generator follows in the place of torch's and transformers' own."""

import torch
from torch import nn


def layer_norm(self, normalized_shape, eps=0, elementwise_affine=True, bias=True, dtype=None, **_):
    if elementwise_affine:
        self.weight = nn.Parameter(torch.empty(normalized_shape, dtype=dtype))
        if bias:
            self.bias = nn.Parameter(torch.empty(normalized_shape, dtype=dtype))


def rms_norm(self, normalized_shape, eps=0, elementwise_affine=True, dtype=None, **_):
    layer_norm(self, normalized_shape, eps, elementwise_affine, False, dtype)


def convolution(
    self,
    inputs,
    outputs,
    kernel,
    stride,
    padding,
    dilation,
    transposed,
    _,
    groups,
    bias,
    *__,
    **rest,
):
    self.in_channels, self.out_channels, self.kernel_size = inputs, outputs, kernel
    self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    self.weight = nn.Parameter(torch.empty((*channels, *kernel), dtype=rest.get("dtype")))
    self.bias = nn.Parameter(torch.empty(outputs, dtype=rest.get("dtype"))) if bias else None


def weight_norm(module, name="weight", dim=0):
    """Put a weight's length and its direction in its place."""
    parts = nn.Module()
    parts.original0 = nn.Parameter(torch.cat([]))  # Its shape is left open.
    parts.original1 = getattr(module, name)
    delattr(module, name)
    module.parametrizations = nn.ModuleDict({name: parts})
    return module


def pretrained_model(self, config, *inputs, **keywords):
    self.config = config


def base_model(self):
    return getattr(self, self.base_model_prefix, self)


def from_config(cls, config, dtype=None, torch_dtype=None, attn_implementation=None, **keywords):
    return cls(config, **keywords)
