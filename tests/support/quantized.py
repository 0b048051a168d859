"""The tensors that each quantizer stores in the place of a linear layer's weight."""

import json

import torch
from safetensors.torch import save_file

from tests.support.corpus import CORPUS, truth
from tests.support.tensors import stored

LLAMA, MOE = "megatron-dist-llama-tp2pp2", "megatron-dist-qwen3moe-ep2"
FP8, F16, F32, BF16 = torch.float8_e4m3fn, torch.float16, torch.float32, torch.bfloat16
U8, I8, I16, I32, I64 = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def _bitsandbytes(storage):
    return lambda o, i: {
        "weight": (storage, o * i // 2 // storage.itemsize, 1),
        "weight.absmax": (F32, o * i // 8),
        "weight.quant_map": (F32, 16),
        "weight.quant_state.bitsandbytes__nf4": (U8, 78),
    }


METHODS = {
    "bitsandbytes": _bitsandbytes(U8),
    "bitsandbytes-float32": _bitsandbytes(F32),
    "bitsandbytes-int8": lambda o, i: {
        "weight": (I8, o, i), "SCB": (F32, o), "weight_format": (U8,),
    },
    "gptq": lambda o, i: {
        "qweight": (I32, i // 8, o), "qzeros": (I32, 2, o // 4), "scales": (F16, 2, o),
        "g_idx": (I32, i),
    },
    "marlin": lambda o, i: {"B": (I32, i // 8, o), "s": (F16, 1, o), "workspace": (I32, 4)},
    "compressed-tensors": lambda o, i: {
        "weight_packed": (I32, o, i // 8), "weight_scale": (F32, o, 2), "weight_shape": (I64, 2),
        "weight_zero_point": (I32, o // 4, 2), "weight_g_idx": (I32, i),
    },
    "sparse": lambda o, i: {
        "compressed": (F32, o, i // 2), "bitmask": (U8, o, i // 8), "shape": (I64, 2, 1),
    },
    "int8": lambda o, i: {"weight": (I8, o, i), "weight_scale": (F32, o, 1)},
    "fp8": lambda o, i: {"weight": (FP8, o, i), "weight_scale_inv": (F32, o // 4, i // 4)},
    "fbgemm": lambda o, i: {
        "weight": (FP8, o, i), "weight_scale": (F32, o, 1), "input_scale_ub": (F32, 1),
    },
    "modelopt": lambda o, i: {
        "weight": (U8, o, i // 2), "weight_scale": (FP8, o, 2), "weight_scale_2": (F32,),
        "input_quantizer._amax": (F32,), "pre_quant_scale": (F32, i),
    },
    "torchao": lambda o, i: {"_weight_qdata": (I8, o, i), "_weight_scale": (F32, o, 1)},
    "quanto": lambda o, i: {
        "weight._data._data": (U8, o // 2, i), "weight._scale": (F32, o, 1),
        "weight._shift": (F32, o, 1), "input_scale": (F32,), "output_scale": (F32,),
    },
    "hqq": lambda o, i: {
        "W_q": (U8, o // 2, i), "scale": (F16, o, 1), "zero": (F16, o, 1), "shape": (I64, 2),
        "nbits": (I32,), "axis": (I32,), "compute_dtype": (U8, 13), "view_as_float": (U8,),
    },
    "aqlm": lambda o, i: {
        "codes": (I16, o, i // 8, 1), "codebooks": (F16, 1, 16, 1, 8), "scales": (F16, o, 1, 1, 1),
    },
    "eetq": lambda o, i: {"weight": (I8, i, o), "weight_scales": (F16, o)},
    "mlx": lambda o, i: {
        "weight": (torch.uint32, o, i // 8), "scales": (F16, o, 2), "biases": (F16, o, 2),
    },
    "exl2": lambda o, i: {
        "q_weight": (I32, i // 8, o), "q_scale": (I32, 2, o // 4), "q_scale_max": (F16, 2),
        "q_groups": (I16, 4), "q_invperm": (I32, i),
    },
    "exl3": lambda o, i: {"trellis": (I16, i // 4, o // 4, 8), "suh": (F16, i), "svh": (F16, o)},
    "bitnet": lambda o, i: {"weight": (U8, o // 4, i), "weight_scale": (F32, 1)},
    "comfyui": lambda o, i: {"weight": (FP8, o, i), "scale_weight": (F32,), "scale_input": (F32,)},
    "nvfp4": lambda o, i: {
        "weight_packed": (U8, o, i // 2), "weight_scale": (FP8, o, 2),
        "weight_global_scale": (F32, 1),
    },
    "vptq": lambda o, i: {
        "indices": (I32, 1, o // 4, i // 4), "centroids.weight": (F32, 1, 64), "perm": (I16, i),
        "res_centroids.weight": (F32, 1, 32), "weight_scale": (F32, i), "weight_bias": (F32, i),
    },
    "spqr": lambda o, i: {
        "dense_weights": (I64, o * i // 16), "row_offsets": (I32, o + 1), "col_vals": (I32, 9),
    },
    "quip": lambda o, i: {
        "Qidxs": (I64, o, i // 8), "SU": (F32, i), "SV": (F32, o), "Wscale": (F32,),
    },
    "flat": lambda o, i: {"quant_weight": (U8, o * i // 2), "quant_scale": (F32, o)},
    "binary": lambda o, i: {"weight": (torch.bool, o, i), "scale": (F32, o, 1)},
    "unlisted": lambda o, i: {"w_int": (U8, o, i // 2), "delta": (F32, o, 2), "lut": (F32, 16)},
}  # fmt: skip


def quantized_model(folder, method, case=LLAMA, header=None, **settings):
    """Writes the case's model with its projections quantized, and returns its tensors."""
    torch.manual_seed(0)
    weights = stored(truth(case))
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        for role, (dtype, *shape) in METHODS[method](*weights.pop(name).shape).items():
            values = torch.rand(shape) * (1 if dtype.is_floating_point else 100)
            weights[name.removesuffix("weight") + role] = values.to(dtype)
    stated = {"quant_method": method} | ({"weight_block_size": [4, 4]} if method == "fp8" else {})
    config = json.loads((CORPUS / case / "config.json").read_text())
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", header)
    config |= {"quantization_config": stated} | settings
    (folder / "config.json").write_text(json.dumps(config))
    return weights
