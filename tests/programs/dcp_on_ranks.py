"""python -m tests.programs.dcp_on_ranks FOLDER: real FSDP runs around reshard.

Results go to files in FOLDER, for tests/formats/test_dcp_on_ranks.py to judge.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import reshard
from tests.programs.torch_ranks import on_ranks


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(13, 50), nn.Tanh(), nn.Linear(50, 7), nn.Tanh(), nn.Linear(7, 1))


def write_json(name, value):
    Path(f"{name}.{dist.get_rank()}.json").write_text(json.dumps(value))


def write_whole(name, tensors):
    whole = {key: tensor.full_tensor().contiguous() for key, tensor in tensors.items()}
    if dist.get_rank() == 0:
        save_file(whole, f"{name}.safetensors")


class Run(Stateful):
    def __init__(self, seed):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.model, self.step = fully_shard(network(seed), mesh=mesh), 0
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        schedule = self.schedule.state_dict()
        return {"model": model, "optim": optimizer, "schedule": schedule, "step": self.step}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
        self.schedule.load_state_dict(state["schedule"])
        self.step = state["step"]

    def train(self, steps):
        """Every rank sees the whole batch, so the losses do not depend on the world size."""
        losses = []
        for _ in range(steps):
            batch = torch.randn(16, 13, generator=torch.Generator().manual_seed(self.step))
            loss = (self.model(batch) - batch.sum(1, keepdim=True)).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
            self.step += 1
            losses.append(loss.item())
        return losses


def train_and_save():
    run = Run(seed=0)
    run.train(3)
    dcp.save({"app": run}, checkpoint_id="three")
    dcp.save({"app": run}, checkpoint_id="per-rank", use_collectives=False)
    write_whole("saved", run.model.state_dict())
    write_json("unbroken", run.train(4))


def resume():
    for name in ("two", "per-rank-two", "control"):
        run = Run(seed=1)
        dcp.load({"app": run}, checkpoint_id="two" if name == "control" else name)
        if name == "control":
            for state in run.optimizer.state.values():
                state["exp_avg"].zero_()
        write_json(name, run.train(4))
    run = Run(seed=2)
    state = {key: run.state_dict()[key] for key in ("model", "optim")}
    reshard.load({"app": state}, "three")
    write_whole("nested", state["model"])
    write_whole("moments", {k: v["exp_avg"] for k, v in state["optim"]["state"].items()})


def load_on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for name in ("dcp-load", "reshard-load"):
        model = parallelize_module(
            network(3), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
        fully_shard(model, mesh=mesh["dp"])
        if name == "dcp-load":
            dcp.load({"model": model.state_dict()}, checkpoint_id="from-safetensors")
        else:
            reshard.load(model, "three")
        write_whole(name, model.state_dict())

    whole = torch.arange(512 * 256, dtype=torch.float32).view(512, 256)
    outcomes = {}
    for placements in (
        (Shard(0), Shard(0)),
        (Shard(1), Shard(0)),
        (Replicate(), Shard(0)),
        (_StridedShard(0, split_factor=2), Shard(0)),
        (_StridedShard(0, split_factor=4), Replicate()),
    ):
        expected = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        tensor = torch.zeros_like(expected)
        report = reshard.load({"large": tensor}, "large.safetensors")
        equal = torch.equal(tensor.to_local(), expected.to_local())
        outcomes[str(placements)] = equal, report.bytes_read / whole.nbytes
    rank, rows = dist.get_rank(), torch.zeros(128, 256)
    shard = LocalShard.from_tensor_and_offsets(rows, [128 * rank, 0], rank)
    report = reshard.load({"large": init_from_local_shards([shard], 512, 256)}, "large.safetensors")
    outcomes["ShardedTensor"] = (
        torch.equal(rows, whole.chunk(4)[rank]),
        report.bytes_read / whole.nbytes,
    )
    write_json("placements", outcomes)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    on_ranks(3, train_and_save)
    reshard.convert("three", "two", fsdp=2)
    reshard.convert("per-rank", "per-rank-two", fsdp=2)
    on_ranks(2, resume)
    reshard.convert("saved.safetensors", "from-safetensors", to="dcp", fsdp=5)
    save_file({"large": torch.arange(512 * 256.0).view(512, 256)}, "large.safetensors")
    on_ranks(4, load_on_a_mesh)
