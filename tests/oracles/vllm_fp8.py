"""python vllm_fp8.py PLAIN QUANTIZED [PLAIN QUANTIZED ...]

Builds vLLM's own model from each of the two Hugging Face folders, and fills it with the default
loader. Its FP8 weights times their scales must be near the plain ones, and all else must be equal.
Prints `ok` or `FAIL` for each pair, after `unserved` if vLLM does not load even the plain one here.
"""

import sys
from pathlib import Path

import torch
import vllm_load as served
from judging import holds

torch.ops._C.gelu_quick = None  # Vision towers look it up as they are built.


def weights_of(rank, ranks, store, folder):
    config = served.settings(folder, ranks, "auto")
    with served.set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            served.distributed.init_distributed_environment(ranks, rank, store, rank, "gloo")
            served.distributed.initialize_model_parallel(ranks, 1)
    return dict(served.loaded(config).named_parameters())


def judge(rank, ranks, store, plain, quantized):
    try:
        exact = weights_of(rank, ranks, store, plain)
    except Exception as error:
        print(f"unserved {quantized}: {error!r:.100}", flush=True)
        return
    ours = weights_of(rank, ranks, store, quantized)
    codes = [name for name, tensor in ours.items() if tensor.dtype == torch.float8_e4m3fn]
    assert codes, "no layer is in FP8"
    for name, wanted in exact.items():
        if name not in codes:
            assert torch.equal(ours[name], wanted), f"{name} differs"
            continue
        scales = ours[f"{name}_scale_inv"].repeat_interleave(128, -2).repeat_interleave(128, -1)
        error = (ours[name].float() * scales - wanted).abs().max()
        assert error <= wanted.abs().max() / 25, f"{name} is off by {error}"


if __name__ == "__main__":
    folders = list(map(Path, sys.argv[1:]))
    pairs = list(zip(folders[::2], folders[1::2], strict=True))
    verdicts = [holds(str(pair[1]), 1, judge, *pair) for pair in pairs]
    sys.exit(not all(verdicts))
