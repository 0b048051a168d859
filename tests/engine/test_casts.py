"""Casts give torch's bits."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support.tensors import assert_same, stored

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def cast(tmp_path, tensor, dtype, **options):
    save_file({"w": tensor}, tmp_path / "in.safetensors")
    reshard.merge(tmp_path / "in.safetensors", tmp_path / "out.safetensors", dtype=dtype, **options)
    return stored(tmp_path / "out.safetensors")["w"]


@pytest.mark.parametrize("source", TYPES[:3], ids=str)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_upper_half_with_ties_and_their_neighbours(tmp_path, source, dtype):
    if source == torch.float32:
        lows = np.array(
            [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4"
        )
        patterns = (np.arange(1 << 16, dtype="u4")[:, None] << 16 | lows).view("i4")
    else:
        patterns = np.arange(1 << 16, dtype="u2").view("i2")
    values = torch.from_numpy(patterns).view(source).reshape(-1)
    values = values[values.to(dtype).isfinite()]
    assert_same({"w": cast(tmp_path, values, dtype, max_memory="1MiB")}, {"w": values.to(dtype)})


def test_float64_is_rounded_once(tmp_path):
    just_above_a_tie = torch.tensor([1 + 2**-8 + 2**-40, -1 - 2**-8 - 2**-40], dtype=torch.float64)
    assert cast(tmp_path, just_above_a_tie, "bf16").tolist() == [1 + 2**-7, -1 - 2**-7]


@pytest.mark.parametrize(("dtype", "nan"), [("bf16", 0x7FC0), ("fp16", 0x7E00)])
def test_infinities_stay_and_every_nan_becomes_the_same_one(tmp_path, dtype, nan):
    patterns = np.array([0x7F800000, 0xFF800000, 0x7FFFFFFF, 0xFF800001, 0x7FC00000], "u4")
    result = cast(tmp_path, torch.from_numpy(patterns.view("f4")), dtype)
    assert result[:2].tolist() == [float("inf"), float("-inf")]
    assert result[2:].view(torch.int16).tolist() == [nan] * 3


@pytest.mark.parametrize(("dtype", "value"), [("fp16", 65520.0), ("fp16", -7e4), ("bf16", 3.4e38)])
def test_overflow_is_an_error_that_names_the_tensor(tmp_path, dtype, value):
    with pytest.raises(reshard.Error, match=r"w: the value .* overflows"):
        cast(tmp_path, torch.tensor([1.0, value]), dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]
