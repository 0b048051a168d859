"""Tiny tensors for 256 experts in each layer: make_experts.py OUT LAYERS."""

import sys

import numpy as np
from safetensors.numpy import save_file

if __name__ == "__main__":
    experts = [f"layers.{n}.experts.{e}" for n in range(int(sys.argv[2])) for e in range(256)]
    names = (f"{expert}.{part}" for expert in experts for part in ("gate", "up", "down"))
    save_file({name: np.zeros((4, 4), np.float32) for name in names}, sys.argv[1])
