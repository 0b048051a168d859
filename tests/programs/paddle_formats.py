"""python -m tests.programs.paddle_formats save|load FOLDER: the real Paddle, in one or more ranks.

`save` writes variants that the corpus lacks. `load` reads each checkpoint in FOLDER.
"""

import os
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight
from safetensors.paddle import save_file

import reshard
from tests.oracles import paddle_load


def save():
    paddle.seed(0)
    layer = paddle.nn.Sequential(paddle.nn.Linear(90, 70), paddle.nn.Linear(70, 3))
    state = {**layer.state_dict(), "half": paddle.randn([5, 3]).astype("bfloat16")}
    state["count"] = paddle.to_tensor(7)
    save_file(dict(state), "truth.safetensors")
    for protocol in (2, 3, 4):
        paddle.save(state, f"protocol{protocol}.pdparams", protocol=protocol)
    paddle.save({"model": state, "epoch": 3}, "nested.pdparams")

    small = {k: paddle.randn([4, 4]).astype(k) for k in ("float8_e4m3fn", "float8_e5m2", "float16")}
    small["mask"] = paddle.randn([3]) > 0
    dist.save_state_dict(small, "dtypes")
    np.savez("dtypes.npz", **{key: value.astype("float32").numpy() for key, value in small.items()})

    weights = {"fc.weight": paddle.randn([6, 4]).astype("bfloat16")}
    moments = {f"fc.weight.moment{n}_0": paddle.randn([6, 4]) for n in (1, 2)}
    masters = {"fc.weight.w_0": paddle.randn([6, 4])}
    parts = {"model_state": weights, "optimizer_state": moments, "master_weight": masters}
    for folder, tensors in parts.items():
        dist.save_state_dict(tensors, f"trainer/{folder}")
    Path("trainer/trainer_state.json").write_text("{}")
    save_file(weights | moments | masters, "trainer.safetensors")

    dist.save_state_dict({"a": paddle.ones([2, 2]), "b": paddle.ones([2])}, "stale")
    dist.save_state_dict({"a": paddle.ones([3, 2])}, "stale")


def load_whole():
    for path in sorted(Path().iterdir()):
        if path.is_dir():
            paddle_load.main(str(path), f"{path}.loaded")
        elif path.suffix == ".pdparams":
            state = paddle.load(str(path))
            save_file(state.get("model", state), f"{path}.loaded")


def load_columns():
    """Each rank asks for its share of the last axis, which is not how the files are cut."""
    dist.init_parallel_env()
    paddle.Tensor.cuda = lambda self, *args, **kwargs: self  # Its loader assumes a GPU.
    rank, world = dist.get_rank(), dist.get_world_size()
    state = {}
    for key, [first, *_] in paddle.load("tp2/0.metadata").state_dict_metadata.items():
        *outer, last = first.global_shape
        local, offset = (*outer, last // world), (*[0] * len(outer), rank * (last // world))
        tensor = paddle.zeros(local, first.dtype)
        state[key] = ShardedWeight(key, tensor, local, first.global_shape, offset)
    for folder in ("tp2", "own"):
        for part in state.values():
            part.local_tensor.zero_()
        dist.load_state_dict(state, folder)
        save_file(
            {key: part.local_tensor for key, part in state.items()}, f"{folder}.{rank}.loaded"
        )
    dist.barrier()


def use_the_api(source):
    tensors = dict(reshard.open(source, framework="paddle").full())
    save_file(tensors, "full.loaded")
    layer = paddle.nn.Sequential(paddle.nn.Linear(90, 70), paddle.nn.Linear(70, 3))
    reshard.load(layer, source)
    save_file(dict(layer.state_dict()), "layer.loaded")


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    if sys.argv[1] == "save":
        save()
        use_the_api("protocol4.pdparams")
    elif "PADDLE_TRAINER_ID" in os.environ:
        load_columns()
    else:
        load_whole()
