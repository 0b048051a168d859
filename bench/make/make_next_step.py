"""A model with the last bit of 2% of its elements changed: make_next_step.py OUT MODEL."""

import shutil
import sys

import numpy as np

if __name__ == "__main__":
    file = shutil.copytree(sys.argv[2], sys.argv[1]) + "/model.safetensors"
    start = 8 + int(np.fromfile(file, "<u8", 1)[0])
    elements, random = np.memmap(file, "<u2", "r+", start), np.random.default_rng(0)
    for part in np.array_split(elements, 200):
        part ^= random.random(len(part), np.float32) < 0.02
    elements.flush()
