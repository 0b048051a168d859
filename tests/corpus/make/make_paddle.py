"""Write the paddle-* corpus cases: python make_paddle.py OUT_DIR [PORT]

Needs paddlepaddle 3.3.1 (CPU) and safetensors. Ranks are real processes on gloo. Each builds the same
seeded model, wraps its own part in ShardedWeight and calls dist.save_state_dict.
"""

import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight
from safetensors.paddle import save_file

VOCAB, HIDDEN, KV, FFN = 101, 32, 16, 24
COLUMN = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
ROW = ("o_proj", "down_proj", "embed_tokens", "lm_head")
SLOTS = ("moment1_0", "moment2_0", "beta1_pow_acc_0", "beta2_pow_acc_0", "w_0")


def group(**members):
    layer = nn.Layer()
    for name, member in members.items():
        setattr(layer, name, member)
    return layer


def table(*shape):
    layer = nn.Layer()
    layer.weight = layer.create_parameter(list(shape))
    return layer


def build(seed, tied=False, scalars=False):
    """A Qwen2-shaped model after one AdamW step, and its optimizer state under Paddle's own keys."""

    def block():
        return group(
            input_layernorm=table(HIDDEN),
            self_attn=group(
                q_proj=nn.Linear(HIDDEN, HIDDEN),
                k_proj=nn.Linear(HIDDEN, KV),
                v_proj=nn.Linear(HIDDEN, KV),
                o_proj=nn.Linear(HIDDEN, HIDDEN, bias_attr=False),
            ),
            post_attention_layernorm=table(HIDDEN),
            mlp=group(
                gate_proj=nn.Linear(HIDDEN, FFN, bias_attr=False),
                up_proj=nn.Linear(HIDDEN, FFN, bias_attr=False),
                down_proj=nn.Linear(FFN, HIDDEN),
            ),
        )

    rng = np.random.default_rng(seed)

    def noise(shape):
        return paddle.to_tensor(np.asarray(rng.standard_normal(shape), dtype="float32"))

    with paddle.utils.unique_name.guard():
        model = group(
            qwen2=group(
                embed_tokens=nn.Embedding(VOCAB, HIDDEN),
                layers=nn.LayerList([block(), block()]),
                norm=table(HIDDEN),
            ),
            lm_head=table(VOCAB, HIDDEN),
        )
        if tied:
            model.lm_head.weight = model.qwen2.embed_tokens.weight
        if scalars:
            model.register_buffer("logit_scale", noise(()))
            model.register_buffer("tokens_seen", paddle.to_tensor(int(rng.integers(2**40))))
        for p in model.parameters():
            p.set_value(noise(p.shape))
        adam = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
        sum((p * noise(p.shape)).sum() for p in model.parameters()).backward()
        adam.step()
    state = adam.sharded_state_dict(model.sharded_state_dict())
    return dict(model.state_dict()), {key: part.local_tensor for key, part in state.items()}


def cast(tensors, dtype):
    return {k: t.astype(dtype) if t.ndim else t for k, t in tensors.items()}


def tp_part(key, full, rank, size):
    """This rank's block. Linear weights are [in, out]: column parallel cuts axis 1, row parallel axis 0."""
    words = [w for w in key.split(".") if w not in SLOTS]
    axis = None
    if len(words) > 1 and "pow_acc" not in key:
        if words[-2] in COLUMN:
            axis = full.ndim - 1
        elif words[-2] in ROW and words[-1] == "weight":
            axis = 0
    offset, local = [0] * full.ndim, full
    if axis is not None:
        step = -(-full.shape[axis] // size)
        offset[axis] = rank * step
        local = paddle.slice(
            full, [axis], [rank * step], [min((rank + 1) * step, full.shape[axis])]
        ).contiguous()
        local.name = full.name
    return ShardedWeight(key, local, tuple(local.shape), tuple(full.shape), tuple(offset))


def tp(tensors, rank, size=2):
    return {key: tp_part(key, full, rank, size) for key, full in tensors.items()}


def flat_parts(state, blocks, rank, size, per_bucket):
    """Sharding stage 1 v2: padded parameters lie end to end in buckets, and a rank owns 1/size of each."""
    names, unit, out = [k for k in blocks if k + ".moment1_0" in state], 128 * size, {}
    for first in range(0, len(names), per_bucket):
        bucket = names[first : first + per_bucket]
        counts = [math.prod(blocks[name].local_shape) for name in bucket]
        starts = [
            0,
            *np.cumsum([-(-count // unit) * unit for count in counts]),
        ]  # numpy ints, as in Paddle
        share = starts[-1] // size
        for name, count, start in zip(bucket, counts, starts, strict=False):
            lo, hi = max(rank * share - start, 0), min((rank + 1) * share - start, count)
            for key in [
                f"{name}.{slot}" for slot in SLOTS if lo < hi and f"{name}.{slot}" in state
            ]:
                out[key] = part = state[key]
                if "pow_acc" not in key:
                    out[key] = ShardedWeight(
                        key,
                        part.local_tensor.flatten()[int(lo) : int(hi)].clone(),
                        part.local_shape,
                        part.global_shape,
                        part.global_offset,
                        True,
                        slice(lo, hi),
                    )
    return out


def finish(name, weights, optimizer, layout, about, api="ShardedWeight + dist.save_state_dict"):
    if dist.get_rank():
        return
    for stem, tensors in (("weights", weights), ("optimizer", optimizer)):
        if tensors:
            save_file({k: t.contiguous() for k, t in tensors.items()}, f"{name}/{stem}.safetensors")
    with open(f"{name}/case.json", "w") as f:
        json.dump(
            {
                "format": "paddle",
                "written_by": f"paddlepaddle {paddle.__version__}, {api}",
                "layout": layout,
                "about": about,
            },
            f,
            indent=1,
        )
        f.write("\n")


def single(name, rank):
    weights, _ = build(1, scalars=True)
    rng = np.random.default_rng(1)
    weights["lm_head.weight"] = weights["lm_head.weight"].t().contiguous().t()
    weights["qwen2.inv_freq"] = paddle.to_tensor(rng.random(4).astype("float16"))
    weights["qwen2.keep"] = paddle.to_tensor(rng.random(13) > 0.5)
    weights["qwen2.positions"] = paddle.to_tensor(rng.permutation(20000)[:17000].astype("int32"))
    dist.save_state_dict(weights, f"{name}/ckpt")
    finish(
        name,
        weights,
        None,
        "single card",
        "five dtypes, 0-d tensors, an array over 64 KiB (outside any pickle frame), and lm_head.weight "
        "saved from a transposed view, so its bytes are in Fortran order",
        "dist.save_state_dict of plain tensors",
    )


def tp2_bf16(name, rank):
    weights = cast(build(2)[0], "bfloat16")
    dist.save_state_dict(tp(weights, rank), f"{name}/ckpt")
    finish(
        name,
        weights,
        None,
        "tp=2",
        "bfloat16 pickled as uint16; column and row cuts; vocabulary cut 51 + 50",
    )


def tp2_tied(name, rank):
    weights, state = build(3, tied=True)
    dist.save_state_dict(tp(weights | state, rank), f"{name}/ckpt")
    finish(
        name,
        weights,
        state,
        "tp=2",
        "tied embedding and head are stored twice with no mark; their moments "
        "exist only under lm_head.weight; weights and optimizer share one folder",
    )


def safetensors(name, rank):
    weights = cast(build(4, scalars=True)[0], "bfloat16")
    dist.save_state_dict(tp(weights, rank), f"{name}/ckpt", safetensors=True)
    finish(
        name,
        weights,
        None,
        "tp=2",
        "safetensors=True: R_N.safetensors files hold slices under the same keys, "
        "so this is not a Hugging Face folder",
    )


def nested(name, rank):
    weights, state = build(5)
    dist.save_state_dict({"model": weights, "optimizer": state}, f"{name}/ckpt")
    finish(
        name,
        weights,
        state,
        "dp=2",
        "nested dict: stored keys begin with 'model.' or 'optimizer.' (see "
        "flat_mapping), truth keys do not; whole tensors alternate between the two files",
        "dist.save_state_dict of plain tensors",
    )


def two_ids(name, rank):
    old, new = (cast(build(seed)[0], "float16") for seed in (6, 7))
    dist.save_state_dict(old, f"{name}/ckpt", unique_id=0)
    dist.save_state_dict(tp(new, rank), f"{name}/ckpt", unique_id=1)
    finish(
        name,
        new,
        None,
        "id 0: dp=2; id 1: tp=2",
        "two saves in one folder; the truth is the higher unique_id",
    )


def sharding3(name, rank):
    master, state = build(8, scalars=True)
    weights = cast(master, "bfloat16")
    state |= {f"{k}.w_0": t for k, t in master.items() if t.ndim}
    blocks = tp(weights, 0, 1)
    dist.save_state_dict(blocks | flat_parts(tp(state, 0, 1), blocks, rank, 3, 3), f"{name}/ckpt")
    finish(
        name,
        weights,
        state,
        "sharding=3",
        "bfloat16 weights; float32 moments and .w_0 master weights as flat "
        "ranges (numpy.int64 bounds) that cut through rows; 0-d tensors",
        "ShardedWeight + dist.save_state_dict (the script computes the flat ranges by the bucket rule of "
        "DygraphShardingOptimizerV2, and casts the weights after a float32 step)",
    )


def tp2_pp2(name, rank):
    weights, _ = build(9)
    mine = {
        k: t for k, t in weights.items() if ("embed_tokens" in k or "layers.0." in k) == (rank < 2)
    }
    dist.save_state_dict(tp(mine, rank % 2), f"{name}/ckpt")
    finish(
        name,
        weights,
        None,
        "tp=2 pp=2",
        "each stage's files hold only its keys; nothing records the degrees",
    )


def replicas(name, rank):
    weights = cast(build(10)[0], "bfloat16")
    dist.save_state_dict(tp(weights, rank % 2), f"{name}/ckpt", save_replicas=True)
    finish(
        name,
        weights,
        None,
        "dp=2 tp=2",
        "save_replicas=True: each block is listed 2 or 4 times with a replica_id",
    )


CASES = {
    1: {"paddle-single": single},
    2: {
        "paddle-tp2-bf16": tp2_bf16,
        "paddle-tp2-tied": tp2_tied,
        "paddle-tp2-safetensors": safetensors,
        "paddle-dp2-nested": nested,
        "paddle-two-ids": two_ids,
    },
    3: {"paddle-sharding3-flat": sharding3},
    4: {"paddle-tp2-pp2": tp2_pp2, "paddle-dp2-tp2-replicas": replicas},
}


def launch(script, out, world, port):
    ends = [f"127.0.0.1:{port + 1 + rank}" for rank in range(world)]
    env = dict(
        os.environ,
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        PADDLE_DISTRI_BACKEND="gloo",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        PADDLE_MASTER=f"127.0.0.1:{port}",
        PADDLE_TRAINERS_NUM=str(world),
        PADDLE_TRAINER_ENDPOINTS=",".join(ends),
    )
    ranks = [
        subprocess.Popen(
            [sys.executable, os.path.abspath(script)],
            cwd=out,
            env=dict(env, PADDLE_TRAINER_ID=str(rank), PADDLE_CURRENT_ENDPOINT=ends[rank]),
        )
        for rank in range(world)
    ]
    try:
        assert all(process.wait(150) == 0 for process in ranks)
    finally:
        for process in ranks:
            process.kill()


def main(script, cases, port):
    if "PADDLE_TRAINER_ID" in os.environ:
        if dist.get_world_size() > 1:
            dist.init_parallel_env()
        for name, write in cases[dist.get_world_size()].items():
            write(name, dist.get_rank())
        if dist.get_world_size() > 1:
            dist.barrier()
        return
    out, port = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else port
    for world, names in cases.items():
        for name in names:
            shutil.rmtree(os.path.join(out, name), ignore_errors=True)
            os.makedirs(os.path.join(out, name))
        launch(script, out, world, port + 10 * world)


if __name__ == "__main__":
    main(__file__, CASES, 29730)
