"""paddle_engine OUT COUNT: what Paddle's AOAEngine makes of each random program, shard by shard."""

import sys

import ml_dtypes
import torch
from safetensors.numpy import save_file

from tests.corpus.make.aoa import run_paddle
from tests.support.random_rules import Program


def arrays(tensors):
    return {
        name: tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
        if tensor.dtype == torch.bfloat16
        else tensor.numpy()
        for name, tensor in tensors.items()
    }


if __name__ == "__main__":
    for seed in range(int(sys.argv[2])):
        program = Program(seed)
        facts = {
            "reverse": False,
            "src_shards": {name: (1, count) for name, count in program.source_counts.items()},
            "dst_shards": {name: (1, count) for name, count in program.result_counts.items()},
        }
        sides = arrays(program.sources), arrays(program.results)
        save_file(
            run_paddle(program.statements, facts, *sides), f"{sys.argv[1]}/{seed}.safetensors"
        )
