"""python torch_resume.py CKPT [CKPT ...]

torch alone loads each CKPT into two layers of DTensors, and AdamW takes one step whose gradient is
sin(7 * weight). CKPT.result gets the weights after it. Prints `ok` or `FAIL` for each, and exits 1
if any failed. A CKPT that does not exist is saved instead, after one such step, so that its result
is that of an unbroken run.

The words of the name, between dashes, give the form: `dcp`, `file` (one torch file), or else
verl's rank files. There are two ranks, or `one`, `three`, or 2 x 2 for `hsdp`.
"""

import sys
import warnings
from pathlib import Path

from judging import holds

warnings.simplefilter("ignore")

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._tensor import Replicate, Shard, distribute_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

RANKS = {"one": 1, "three": 3, "hsdp": 4}


def trainer(ranks, words, saves):
    torch.manual_seed(saves)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 7, bias=False))
    shape, names = ((2, 2), ("ddp", "fsdp")) if "hsdp" in words else ((ranks,), ("fsdp",))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    placements = [Replicate(), Shard(0)][-len(shape) :]
    for layer in () if "file" in words else model:
        for name, whole in list(layer.named_parameters()):
            setattr(
                layer, name, torch.nn.Parameter(distribute_tensor(whole.data, mesh, placements))
            )
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 if saves else 1.0)


def step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.sin(7 * parameter.detach())
    optimizer.step()
    optimizer.zero_grad()


def by_name(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(model, optimizer, path, ending):
    step(model, optimizer)
    if "dcp" in path.name.split("-"):
        dcp.save(by_name(model, optimizer), checkpoint_id=path)
        return
    path.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), path / f"model_{ending}")
    torch.save(optimizer.state_dict(), path / f"optim_{ending}")


def load(model, optimizer, path, ending, words):
    if "dcp" in words or "file" in words:
        state = by_name(model, optimizer)
        if "dcp" in words:
            dcp.load(state, checkpoint_id=path)
        else:
            state = torch.load(path, weights_only=True)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **parts)
        return
    weights = torch.load(path / f"model_{ending}", weights_only=False)
    for name, live in model.state_dict().items():
        assert weights[name]._spec == live._spec and hash(weights[name]._spec) == hash(live._spec)
        assert weights[name].full_tensor().shape == live.shape  # This uses the mesh's groups.
    model.load_state_dict(weights)
    optimizer.load_state_dict(torch.load(path / f"optim_{ending}", weights_only=False))


def judge(rank, ranks, store, path, saves):
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    words, ending = path.stem.split("-"), f"world_size_{ranks}_rank_{rank}.pt"
    model, optimizer = trainer(ranks, words, saves)
    if saves:
        save(model, optimizer, path, ending)
    else:
        load(model, optimizer, path, ending, words)
    step(model, optimizer)
    result = {n: getattr(t, "full_tensor", t.clone)() for n, t in model.state_dict().items()}
    if rank == 0:
        torch.save(result, f"{path}.result")
    torch.distributed.barrier()


def main(*paths):
    torch.optim.AdamW([torch.zeros(1)])  # This does its slow imports before the fork.
    verdicts = []
    for path in map(Path, paths):
        ranks = next((RANKS[word] for word in path.stem.split("-") if word in RANKS), 2)
        verdicts.append(holds(path.name, ranks, judge, path, not path.exists()))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
