"""python -m tests.programs.rank_files FOLDER: per-rank state dicts, saved and loaded by torch."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import reshard
from tests.programs.torch_ranks import on_ranks
from tests.programs.training import Network, adam, run_torch, save_tensors

WHOLE = torch.arange(16 * 7.0).view(16, 7)


def path(folder, kind="model"):
    os.makedirs(folder, exist_ok=True)
    return Path(folder, f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")


def placed():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    kinds = {
        "over_tp": (_StridedShard(0, split_factor=2), Shard(0)),
        "strided": (_StridedShard(0, split_factor=4), Replicate()),
        "both": (Shard(0), Shard(1)),
        "copies": (Replicate(), Replicate()),
    }
    return {
        k: distribute_tensor(WHOLE, mesh, p, src_data_rank=None) for k, p in kinds.items()
    }, mesh


def save_placements():
    state, mesh = placed()
    torch.save(state | {"buffer": WHOLE}, path("placements"))
    torch.save(
        {"w": type(state["both"]).from_local(WHOLE, mesh, (Partial(), Replicate()))},
        path("partial"),
    )


def load_placements():
    state, loaded = placed()[0], torch.load(path("placements-again"), weights_only=False)
    for name, tensor in state.items():
        assert loaded[name].placements == tensor.placements
        assert torch.equal(loaded[name].to_local(), tensor.to_local())


def first_generation(seed):
    model = FullyShardedDataParallel(Network(seed), device_id=torch.device("cpu"))
    model.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    return model


def whole_state(model):
    with model.summon_full_params(model):
        return {name: tensor.clone() for name, tensor in model.module.named_parameters()}


def gathered(sharded):
    whole = torch.zeros(sharded.shape)
    for shard in sharded.local_shards():
        whole[shard.metadata.shard_offsets[0] :][: len(shard.tensor)] = shard.tensor
    dist.all_reduce(whole)
    return whole


def save_models():
    model = first_generation(0)
    run_torch(model, optimizer := adam(model.parameters()), range(2))
    torch.save(model.state_dict(), path("fsdp1"))
    torch.save(optimizer.state_dict(), path("fsdp1", "optim"))
    save_tensors("fsdp1.safetensors", whole_state(model))
    state = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
    moments = {f"{name}.exp_avg": gathered(slots["exp_avg"]) for name, slots in state.items()}
    save_tensors("fsdp1-moments.safetensors", moments)
    for name, frozen in (("frozen", "hidden.weight"), ("ambiguous", "back.bias")):
        model = Network(0)
        model.twin = torch.nn.Parameter(torch.ones(10), requires_grad=name == "frozen")
        model.get_parameter(frozen).requires_grad_(name == "ambiguous")
        fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
        run_torch(
            model, optimizer := adam(p for p in model.parameters() if p.requires_grad), range(2)
        )
        if name == "frozen":
            optimizer.state[model.twin] = optimizer.state[model.back.bias]
        torch.save(model.state_dict(), path(name))
        torch.save(optimizer.state_dict(), path(name, "optim"))
        moments = {
            f"{n}.exp_avg": optimizer.state[p]["exp_avg"].full_tensor()
            for n, p in model.named_parameters()
            if p.requires_grad
        }
        save_tensors(f"{name}.safetensors", moments)
    os.makedirs("accelerate", exist_ok=True)
    torch.save(model.state_dict(), f"accelerate/pytorch_model_fsdp_0_rank{dist.get_rank()}.bin")


def load_first_generation():
    model = first_generation(1)
    model.load_state_dict(torch.load(path("fsdp1-two"), weights_only=False))
    save_tensors("fsdp1-two.safetensors", whole_state(model))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    on_ranks(4, save_placements)
    reshard.convert("placements", "placements-again")
    on_ranks(4, load_placements)
    on_ranks(3, save_models)
    reshard.convert("fsdp1", "fsdp1-two", fsdp=2, state="model")
    on_ranks(2, load_first_generation)
