"""python paddle_load.py CKPT OUT.safetensors [UNIQUE_ID]

Loads every tensor of a FlexCheckpoint in full with Paddle's own dist.load_state_dict (one CPU process) and writes
them under their stored keys. UNIQUE_ID defaults to the highest. A trainer folder (model_state, optimizer_state,
master_weight) is read as one. Exits non-zero if Paddle refuses the checkpoint or leaves an element unwritten.
CKPT is only read.

Needs paddlepaddle 3.3.1. The output is what Paddle loads, faults included: it misreads some flat ranges and cannot
read a checkpoint saved by 3.0 (see formats/paddle.md).
"""

import os
import re
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from safetensors.paddle import save_file


def raw(tensor):
    return np.ascontiguousarray(tensor.numpy()).tobytes()


def load(folder, unique_id):
    if unique_id is None:
        ids = [
            int(m[1])
            for name in os.listdir(folder)
            if (m := re.fullmatch(r"(\d+)\.metadata", name))
        ]
        if not ids:
            sys.exit(f"no N.metadata in {folder}")
        unique_id = max(ids)
    index = paddle.load(os.path.join(folder, f"{unique_id}.metadata"))
    options = {"unique_id": unique_id}
    if any(name.endswith(".safetensors") for name in index.storage_metadata.values()):
        options["safetensors"] = True
    shapes = {}
    for key, parts in index.state_dict_metadata.items():
        ends = [
            [o + n for o, n in zip(p.global_offset, p.local_shape, strict=False)] for p in parts
        ]
        shapes[key] = (
            [int(n) for n in parts[0].global_shape or map(max, zip(*ends, strict=False))],
            parts[0].dtype,
        )

    # Paddle does not notice gaps, so load over zeros and over ones and compare.
    loads = []
    for fill in (0, 1):
        state = {
            k: paddle.full(shape, fill, "float32").astype(dtype)
            for k, (shape, dtype) in shapes.items()
        }
        dist.load_state_dict(state, folder, **options)
        loads.append(state)
    for key, (shape, dtype) in shapes.items():
        got = loads[0][key]
        if (
            dtype.startswith("float8") and got.dtype == paddle.int8
        ):  # the same-layout shortcut keeps the pickled type
            got = loads[0][key] = got.view(dtype)
        if list(got.shape) != shape or str(got.dtype) != f"paddle.{dtype}":
            sys.exit(
                f"{key}: the index says {shape} {dtype}, Paddle loaded {list(got.shape)} {got.dtype}"
            )
        if raw(got) != raw(loads[1][key]):
            sys.exit(f"{key}: Paddle left some elements unwritten")
    return {key: tensor.contiguous() for key, tensor in loads[0].items()}


def main(checkpoint, out, unique_id=None):
    parts = [
        os.path.join(checkpoint, name)
        for name in ("model_state", "optimizer_state", "master_weight")
    ]
    tensors = {}
    for folder in [p for p in parts if os.path.isdir(p)] or [checkpoint]:
        tensors |= load(folder, None if unique_id is None else int(unique_id))
    save_file(tensors, out)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
