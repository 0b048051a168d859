"""python -m tests.programs.resuming FOLDER: train, save, convert and resume, on real ranks."""

import os
import sys
from pathlib import Path

import deepspeed  # noqa: F401  Imported once, before the ranks fork.
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reshard
from tests.programs.torch_ranks import on_ranks
from tests.programs.training import Network, adam, engine_for, record, run_engine, run_torch

BEFORE, AFTER = range(3), range(3, 7)


def fsdp(seed):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
    model = fully_shard(Network(seed), mesh=mesh)
    return model, adam(model.parameters())


def rank_file(folder, kind):
    return Path(folder, f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")


def save_zero():
    engine = engine_for(Network(0), {"stage": 3})
    run_engine(engine, BEFORE)
    engine.save_checkpoint("zero3")
    record("zero3", run_engine(engine, AFTER))


def save_fsdp():
    model, optimizer = fsdp(0)
    run_torch(model, optimizer, BEFORE)
    dcp.save(
        dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)),
        checkpoint_id="dcp",
    )
    os.makedirs("verl", exist_ok=True)
    torch.save(model.state_dict(), rank_file("verl", "model"))
    torch.save(optimizer.state_dict(), rank_file("verl", "optim"))
    torch.save(
        {"lr_scheduler": None, "rng": {"cpu": torch.get_rng_state()}},
        rank_file("verl", "extra_state"),
    )
    losses = run_torch(model, optimizer, AFTER)
    record("dcp", losses)
    record("verl", losses)


def without_moments(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].zero_()


def resume_in_deepspeed(stage, *folders):
    for folder in folders:
        settings = {"load_universal": "native" not in folder}
        for control in ("", "-control"):
            engine = engine_for(Network(1), {"stage": stage}, checkpoint=settings)
            engine.load_checkpoint(folder)
            if control:
                without_moments(engine.optimizer.optimizer)
            record(folder + control, run_engine(engine, AFTER))


def resume_in_fsdp(*folders):
    for folder in folders:
        for control in ("", "-control"):
            model, optimizer = fsdp(1)
            if folder.endswith("verl"):
                model.load_state_dict(torch.load(rank_file(folder, "model"), weights_only=False))
                optimizer.load_state_dict(
                    torch.load(rank_file(folder, "optim"), weights_only=False)
                )
                assert torch.load(rank_file(folder, "extra_state"))["lr_scheduler"] is None
            else:
                state = dict(
                    zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)
                )
                dcp.load(state, checkpoint_id=folder)
                set_state_dict(
                    model,
                    optimizer,
                    model_state_dict=state["model"],
                    optim_state_dict=state["optimizer"],
                )
            if control:
                without_moments(optimizer)
            record(folder + control, run_torch(model, optimizer, AFTER))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    on_ranks(4, save_zero)
    on_ranks(3, save_fsdp)
    reshard.convert("zero3", "zero3-to-zero2")
    reshard.convert("dcp", "dcp-to-zero3", to="deepspeed-universal")
    reshard.convert("verl", "verl-to-zero2", to="deepspeed-universal")
    reshard.convert("zero3", "zero3-to-native2", to="deepspeed", fsdp=3, zero=2)
    reshard.convert("dcp", "dcp-to-native3", to="deepspeed", fsdp=2, zero=3)
    on_ranks(3, resume_in_deepspeed, 2, "zero3-to-zero2", "verl-to-zero2", "zero3-to-native2")
    on_ranks(2, resume_in_deepspeed, 3, "dcp-to-zero3", "dcp-to-native3")
    pairs = ["zero3-to-dcp", "verl-to-dcp", "verl-to-verl", "dcp-to-verl", "zero3-to-verl"]
    for pair in pairs:
        reshard.convert(pair.split("-")[0], pair, to=pair.split("-")[2], fsdp=2)
    on_ranks(2, resume_in_fsdp, *pairs)
    reshard.convert("dcp", "dcp-to-one-verl", to="verl")
    on_ranks(1, resume_in_fsdp, "dcp-to-one-verl")
