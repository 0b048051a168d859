"""The kernels between decay rates and their logarithms."""

import numpy as np

from reshard._core.arithmetic.decays import LogOfMinus, MinusExp
from reshard._core.box import Box
from reshard._core.dtypes import BFLOAT16
from reshard._core.errors import CheckpointError
from reshard._kernels.arrays import Array
from reshard._kernels.casts import float_values, rounded_to_bfloat16

_EXP_ERROR = 2
"""In units of the last place. That is CUDA's bound for expf, and a CPU's is within it."""


def minus_exp(node: MinusExp, box: Box, logs: Array) -> Array:
    return _minus_exp(float_values(logs, node.inner.dtype))


def log_of_minus(node: LogOfMinus, box: Box, bits: Array) -> Array:
    rates = float_values(bits, node.inner.dtype).astype(np.float32).ravel()
    if (rates > 0).any():
        raise CheckpointError(f"within {box}, a value is above 0, so it is no -exp of a weight.")
    logs = np.log(-rates.astype(np.float64)).astype(np.float32)
    half = logs.astype(np.float16).astype(np.float32)
    for short in (half, float_values(rounded_to_bfloat16(logs), BFLOAT16)):
        explains = abs(_minus_exp(short) - rates) <= _EXP_ERROR * np.spacing(-rates)
        logs = np.where(explains, short, logs)
    return logs


def _minus_exp(logs: Array) -> Array:
    return -np.exp(logs.astype(np.float64)).astype(np.float32)
