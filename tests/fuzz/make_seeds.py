"""Writes the sound inputs that the fuzzer starts from: python -m tests.fuzz.make_seeds."""

import os
from pathlib import Path

import paddle
import torch
from safetensors.torch import save_file

from tests.support import dcp

if __name__ == "__main__":
    os.makedirs(Path(__file__).parent / "seeds/ranks")
    os.chdir(Path(__file__).parent / "seeds")
    weights = {
        "a": torch.ones(4, 6),
        "b": torch.ones(4, 6),
        "l.0.w": torch.ones(2, 2),
        "l.1.w": torch.ones(2, 2),
    }
    state = {"state": {"a": {"exp_avg": torch.ones(4, 6), "step": torch.tensor(1.0)}}}
    tree = {
        "model": {"a": torch.ones(6, 4).T},
        "optim": {**state, "param_groups": [{"params": ["a"]}]},
    }
    save_file(weights, "model.safetensors")
    dcp.save(tree, "dcp")
    torch.save(tree, "zip.pt")
    torch.save(tree, "legacy.pt", _use_new_zipfile_serialization=False)
    for rank in range(4):
        held = {"a": torch.ones(4, 3)} if rank < 2 else {}
        save_file({**held, "b": torch.ones(2)}, f"ranks/{rank}.safetensors")
    arrays = {name: paddle.to_tensor(tensor.numpy()) for name, tensor in weights.items()}
    paddle.save({"a": arrays["a"]}, "model.pdparams")
    paddle.distributed.save_state_dict(arrays, "paddle")
