"""python -m tests.programs.paddle_rule_cases OUT CASE...: on four ranks of the real Paddle.

Saves each case's source as OUT/<case>/src, and zeros that are cut like its result as .../like.
"""

import json
import sys
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight
from safetensors.paddle import load_file


def save(tensors, shards, folder):
    state = {}
    for key, whole in tensors.items():
        axis, count = shards.get(key, (0, 1))
        position = dist.get_rank() % count
        local = paddle.split(whole, count, axis)[position].contiguous()
        offset = tuple(position * size * (at == axis) for at, size in enumerate(local.shape))
        state[key] = ShardedWeight(key, local, tuple(local.shape), tuple(whole.shape), offset)
    dist.save_state_dict(state, str(folder))


if __name__ == "__main__":
    dist.init_parallel_env()
    out, *cases = map(Path, sys.argv[1:])
    for case in cases:
        facts = json.loads((case / "case.json").read_text())
        save(load_file(case / "src.safetensors"), facts["src_shards"], out / case.name / "src")
        results = load_file(case / "expected.safetensors")
        zeros = {key: paddle.zeros_like(tensor) for key, tensor in results.items()}
        save(zeros, facts["dst_shards"], out / case.name / "like")
    dist.barrier()
