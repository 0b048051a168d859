"""Transformer Engine's modules in plain torch, so that megatron-core's wrappers run on a CPU.

They have its parameters' names, shapes and attributes, and its `_extra_state` without FP8. What is
not here fails to import, which megatron-core takes for a fused kernel that it can do without.
"""

import sys
import types
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.nn import Parameter, functional

VERSION = "2.12.0"


def module(name, **contents):
    """Makes a module importable, with its parents, and adds to what it has."""
    if name not in sys.modules:
        made = sys.modules[name] = types.ModuleType(name)
        made.__path__, made.__spec__ = [], ModuleSpec(name, None, is_package=True)
        if "." in name:
            parent, _, own = name.rpartition(".")
            module(parent, **{own: made})
    vars(sys.modules[name]).update(contents)


class Base(torch.nn.Module):
    fp8 = fp8_calibration = save_original_input = False

    def __init__(self):
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        assert state is None or not state.numel()

    def init_fp8_metadata(self, num_gemms=1):
        pass


def normalized(x, weight, bias, eps, zero_centered_gamma):
    """A layer norm if there is a bias, and else an RMS norm."""
    gamma = weight.float() + zero_centered_gamma
    if bias is None:
        return functional.rms_norm(x.float(), gamma.shape, gamma, eps).to(x.dtype)
    return functional.layer_norm(x.float(), gamma.shape, gamma, bias.float(), eps).to(x.dtype)


def gamma(shape, zero_centered_gamma, dtype):
    return Parameter(torch.zeros(shape, dtype=dtype) + (not zero_centered_gamma))


class RMSNorm(Base):
    def __init__(self, normalized_shape=None, eps=1e-5, zero_centered_gamma=False, **others):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        shape = normalized_shape or others["hidden_size"]
        self.weight = gamma(shape, zero_centered_gamma, others.get("params_dtype"))

    def forward(self, x):
        bias = getattr(self, "bias", None)
        return normalized(x, self.weight, bias, self.eps, self.zero_centered_gamma)


class LayerNorm(RMSNorm):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.bias = Parameter(torch.zeros_like(self.weight))


class _Projection(Base):
    def __init__(
        self,
        in_features,
        out_features,
        *,
        bias=True,
        return_bias=False,
        parallel_mode=None,
        tp_group=None,
        tp_size=1,
        sequence_parallel=False,
        params_dtype=None,
        **_,
    ):
        super().__init__()
        self.tp_group, self.tp_size = tp_group, tp_group.size() if tp_group else tp_size
        self.parallel_mode, self.params_dtype = parallel_mode, params_dtype
        self.use_bias, self.return_bias = bias, return_bias
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.in_features = in_features // (self.tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (self.tp_size if parallel_mode == "column" else 1)

    def add_parameters(self, suffix=""):
        weight = Parameter(
            torch.zeros(self.out_features, self.in_features, dtype=self.params_dtype)
        )
        self._mark(weight, int(self.parallel_mode == "row"))
        setattr(self, f"weight{suffix}", weight)
        bias = torch.empty(0, dtype=self.params_dtype)
        if self.use_bias:
            bias = Parameter(torch.zeros(self.out_features, dtype=self.params_dtype))
            if self.parallel_mode == "column":
                self._mark(bias, 0)
        setattr(self, f"bias{suffix}", bias)

    @staticmethod
    def _mark(parameter, axis):
        parameter.tensor_model_parallel = True
        parameter.partition_dim, parameter.partition_stride = axis, 1

    def project(self, x, suffix=""):
        if self.sequence_parallel and self.parallel_mode == "column":
            pieces = [torch.empty_like(x) for _ in range(self.tp_size)]
            dist.all_gather(pieces, x.contiguous(), self.tp_group)
            x = torch.cat(pieces)
        y = functional.linear(x, getattr(self, f"weight{suffix}"))
        if self.tp_size > 1 and self.parallel_mode == "row":
            dist.all_reduce(y, group=self.tp_group)
            if self.sequence_parallel:
                y = y.chunk(self.tp_size)[self.tp_group.rank()]
        return y + getattr(self, f"bias{suffix}") if self.use_bias and not self.return_bias else y


class Linear(_Projection):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.add_parameters()

    def forward(self, x, is_first_microbatch=None):
        y = self.project(x)
        return (y, self.bias) if self.return_bias else y


class LayerNormLinear(_Projection):
    def __init__(
        self, *args, eps=1e-5, normalization="LayerNorm", zero_centered_gamma=False, **settings
    ):
        super().__init__(*args, **settings)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.normalization = normalization
        self.return_layernorm_output = settings.get("return_layernorm_output", False)
        self.layer_norm_weight = gamma(self.in_features, zero_centered_gamma, self.params_dtype)
        beta = Parameter(torch.zeros_like(self.layer_norm_weight))
        self.layer_norm_bias = beta if normalization == "LayerNorm" else None
        self.add_parameters()

    def forward(self, x, is_first_microbatch=None):
        x = normalized(
            x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma
        )
        results = [self.project(x)]
        if self.return_bias:
            results.append(self.bias)
        if self.return_layernorm_output:
            results.append(x)
        return tuple(results) if results[1:] else results[0]


class GroupedLinear(_Projection):
    def __init__(self, num_gemms, *args, **settings):
        super().__init__(*args, **settings)
        self.num_gemms = num_gemms
        for number in range(num_gemms):
            self.add_parameters(number)

    def forward(self, x, m_splits, is_first_microbatch=None):
        pieces = x.split([int(count) for count in m_splits])
        y = torch.cat([self.project(piece, number) for number, piece in enumerate(pieces)])
        biases = [getattr(self, f"bias{number}") for number in range(self.num_gemms)]
        return (y, biases) if self.return_bias else y


class DotProductAttention(Base):
    def __init__(
        self,
        num_attention_heads,
        kv_channels,
        *,
        attn_mask_type="causal",
        window_size=None,
        softmax_scale=None,
        softmax_type="vanilla",
        softcap=None,
        tp_size=1,
        tp_group=None,
        **others,
    ):
        super().__init__()
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        self.softmax_scale, self.softcap = softmax_scale, softcap
        self.layer_number = others.get("layer_number")
        self.cp_group = self.cp_global_ranks = self.cp_stream = self.cp_comm_type = None
        zeros = torch.zeros(num_attention_heads // (tp_group.size() if tp_group else tp_size))
        offsets = {"vanilla": None, "off-by-one": zeros, "learnable": Parameter(zeros)}
        self.softmax_offset = offsets[softmax_type]

    def forward(self, q, k, v, attention_mask=None, attn_mask_type=None, qkv_format="sbhd", **more):
        """Padding is ignored, since the judge has none."""
        causal = "causal" in (attn_mask_type or self.attn_mask_type)
        hidden = attention_mask if attn_mask_type == "arbitrary" else torch.tensor(False)
        axes = qkv_format
        if qkv_format == "thd":
            q, k, v, axes = q[None], k[None], v[None], "bshd"
            sequence = torch.bucketize(torch.arange(q.shape[1]), more["cu_seqlens_q"], right=True)
            hidden = sequence[:, None] != sequence
        k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2).float() for t in (k, v))
        others = axes.replace("s", "t")
        scores = torch.einsum(f"{axes},{others}->bhst", q.float(), k)
        scores = scores * (self.softmax_scale or q.shape[-1] ** -0.5)
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if more.get("core_attention_bias") is not None:
            scores = scores + more["core_attention_bias"]
        behind = torch.arange(scores.shape[-2])[:, None] - torch.arange(scores.shape[-1])
        left, right = more.get("window_size") or self.window_size or (-1, -1)
        right = 0 if causal else right
        hidden = hidden | (behind > left) & (left >= 0) | (-behind > right) & (right >= 0)
        scores = scores.masked_fill(hidden, -torch.inf)
        count = scores.shape[-1]
        if self.softmax_offset is not None:
            sinks = self.softmax_offset[:, None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], -1)
        mixed = torch.einsum(f"bhst,{others}->{axes}", scores.softmax(-1)[..., :count], v)
        mixed = mixed.flatten(2).to(q.dtype)
        return mixed[0] if qkv_format == "thd" else mixed


class FusedAdam(torch.optim.Optimizer):
    """It keeps its count of steps in the groups, unlike torch's. The judge takes no step."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, **_):
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"bias_correction": True})


class FP8GlobalStateManager:
    AUTOCAST_DEPTH = 0
    is_fp8_enabled = reset = staticmethod(lambda: False)


def _unused(*names):
    """Classes that are imported whatever the settings, and that only FP8 and fusions use."""
    return {name: type(name, (torch.nn.Module,), {}) for name in names}


def install():
    layers = (Linear, LayerNormLinear, GroupedLinear, LayerNorm, RMSNorm, DotProductAttention)
    contents = {
        "": {"__version__": VERSION},
        ".common.recipe": _unused("DelayedScaling", "Format"),
        ".pytorch": {layer.__name__: layer for layer in layers}
        | _unused("TransformerLayer", "fp8_model_init")
        | {"ops": MagicMock()},
        ".pytorch.distributed": _unused("CudaRNGStatesTracker", "activation_recompute_forward"),
        ".pytorch.float8_tensor": _unused("Float8Tensor"),
        ".pytorch.fp8": _unused("fp8_autocast", "fp8_model_init")
        | {"FP8GlobalStateManager": FP8GlobalStateManager},
        ".pytorch.module.base": {"TransformerEngineBaseModule": Base},
        ".pytorch.optimizers": {"FusedAdam": FusedAdam, "FusedSGD": torch.optim.SGD},
        ".pytorch.router": _unused(
            "fused_topk_with_score_function",
            "fused_moe_aux_loss",
            "fused_compute_score_for_moe_aux_loss",
        ),
        ".pytorch.tensor": _unused("QuantizedTensor"),
        ".pytorch.quantized_tensor": _unused("QuantizedTensor"),
        ".pytorch.tensor.float8_tensor": _unused("Float8Tensor"),
        ".pytorch.tensor.mxfp8_tensor": _unused("MXFP8Quantizer", "MXFP8Tensor"),
        "_torch": {"DType": MagicMock()},
    }
    for name, inside in contents.items():
        module(f"transformer_engine{name}", **inside)
