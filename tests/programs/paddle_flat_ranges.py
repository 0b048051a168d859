"""paddle_flat_ranges FOLDER: ranks of Paddle 3.2 or later save flat ranges, as sharding does.

Each tensor counts from 0 in row-major order, and has its shape for a name.
"""

import math
import sys

import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight

CUTS = {
    (7, 5): (0, 12, 23, 35),
    (4, 10): (0, 13, 17, 40),
    (3, 4, 5): (0, 27, 52, 60),  # With some other cuts, 3.2.0 leaves values out.
    (9,): (0, 2, 5, 9),
}

if __name__ == "__main__":
    paddle.base.core.Place.is_cpu_place = lambda self: False  # 3.2 moves values only on a GPU.
    dist.init_parallel_env()
    state = {}
    for shape, cuts in CUTS.items():
        name, own = "x".join(map(str, shape)), slice(*cuts[dist.get_rank() :][:2])
        values = paddle.arange(math.prod(shape), dtype="float32")[own].clone()
        state[name] = ShardedWeight(name, values, shape, shape, (0,) * len(shape), True, own)
    dist.save_state_dict(state, sys.argv[1])
