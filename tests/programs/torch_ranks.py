"""Running a function on several torch ranks, forked so that torch is imported once."""

import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist


def on_ranks(world, function, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            _rank, (world, f"{scratch}/store", function, arguments), world, start_method="fork"
        )


def _rank(rank, world, store, function, arguments):
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=600), world_size=world, rank=rank
    )
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
