"""merge, convert and inspect."""

from bench.harness import OUT, Job, cp, python, reshard

DCP_TO_TORCH = """
import sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(*sys.argv[1:])
"""
ACCELERATE = """
import sys
from accelerate import PartialState
from accelerate.utils import merge_fsdp_weights
PartialState(cpu=True)
merge_fsdp_weights(*sys.argv[1:])
"""
PADDLE_MERGE = """
import sys
from paddle.distributed.flex_checkpoint.dcp.load_state_dict import merge_sharded_state_dict
merge_sharded_state_dict(*sys.argv[1:])
"""


def dcp_to_torch(source, rounds=2):
    return python("dcp_to_torch", DCP_TO_TORCH, source, OUT, rounds=rounds)


def jobs(inputs):
    yield Job(
        "merge the 2.2 GB DCP",
        lambda: [inputs.dcp()],
        lambda src: [
            reshard("merge", src, OUT),
            cp(src),
            dcp_to_torch(src),
            python("accelerate merge-weights", ACCELERATE, src, OUT, rounds=2),
        ],
        most_ratio=1.15,
        most_mib=128,
    )
    yield Job(
        "merge it from a cold cache",
        lambda: [inputs.dcp()],
        lambda src: [reshard("merge", src, OUT), cp(src)],
        most_mib=128,
        is_cold=True,
    )
    yield Job(
        "convert it to --fsdp 8",
        lambda: [inputs.dcp()],
        lambda src: [reshard("convert", src, OUT, "--fsdp", "8"), cp(src)],
        most_ratio=1.15,
        most_mib=128,
    )
    yield Job(
        "merge the 2.2 GB Paddle checkpoint",
        lambda: [inputs.paddle()],
        lambda src: [
            reshard("merge", src, OUT),
            cp(src),
            python("merge_sharded_state_dict", PADDLE_MERGE, src, OUT, rounds=2),
        ],
        most_ratio=1.15,
        most_mib=128,
    )
    yield Job(
        "merge 2.2 GB of fp32 to bf16",
        lambda: [inputs.made("fp32", "make_dcp.py", "--layers", "10", "--dtype", "float32")],
        lambda src: [reshard("merge", src, OUT, "--dtype", "bf16"), cp(src)],
        most_ratio=1,
        most_mib=400,
    )
    yield Job(
        "merge 99,000 chunks",
        lambda: [inputs.chunks()],
        lambda src: [reshard("merge", src, OUT), dcp_to_torch(src, rounds=1)],
        most_ratio=0.04,
        most_mib=128,
    )
    yield Job(
        "merge one 1 GiB tensor with --max-memory 64MiB",
        lambda: [inputs.made("large-tensor", "make_large_tensor.py")],
        lambda src: [
            reshard("merge", src, OUT, "--max-memory", "64MiB"),
            cp(src),
            dcp_to_torch(src),
        ],
        most_mib=128,
    )
    yield Job(
        "inspect the 2.2 GB DCP",
        lambda: [inputs.dcp()],
        lambda src: [reshard("inspect", src), python("import torch", "import torch")],
        most_ratio=0.25,
        most_mib=80,
    )
