"""Sources for Megatron to resume from, and the flags that a summary gives."""

import json
import shlex
import shutil

import torch

from tests.support import dcp
from tests.support.corpus import CORPUS, truth
from tests.support.tensors import stored

DENSE, TIED, SPARSE = (
    "megatron-dist-llama-tp2pp2",
    "megatron-legacy-qwen2-vpp-tied",
    "megatron-dist-qwen3moe-ep2",
)


def config_of(case):
    return json.loads((CORPUS / case / "config.json").read_text())


def step_folder(folder):
    [found] = [path for path in folder.iterdir() if path.is_dir()]
    return found


def flags_in(report):
    """The command line that the summary of a conversion ends with."""
    [line] = [line for line in report.loading if line.startswith("Load it in Megatron-LM with ")]
    return shlex.split(line.partition(" with ")[2])


def adam(weights, decay, **settings):
    """torch's optimizer, with the groups that Megatron makes."""
    groups = [
        {"params": [w for w in weights.values() if (w.ndim > 1) == decays], "weight_decay": wd}
        for decays, wd in ((True, decay), (False, 0.0))
    ]
    return torch.optim.AdamW(groups, **settings)


def stepped(weights, optimizer):
    """The weights after the step that the judge takes."""
    for weight in weights.values():
        weight.grad = torch.sin(7 * weight)
    optimizer.step()
    return {name: weight.detach().clone() for name, weight in weights.items()}


def trained_by_torch(case, folder, **settings):
    """Saves a case's model as DCP after three steps, and returns its weights after a fourth."""
    weights = {name: tensor.float() for name, tensor in stored(truth(case)).items()}
    optimizer = adam(weights, 0.1, **{"lr": 0.02, "betas": (0.8, 0.95)} | settings)
    random = torch.Generator().manual_seed(0)
    for _ in range(3):
        for weight in weights.values():
            weight.grad = torch.randn(weight.shape, generator=random)
        optimizer.step()
    names = {id(weight): name for name, weight in weights.items()}
    state = {
        "state": {name: optimizer.state[weight] for name, weight in weights.items()},
        "param_groups": [
            group | {"params": [names[id(weight)] for weight in group["params"]]}
            for group in optimizer.param_groups
        ],
    }
    dcp.save({"model": weights, "optim": state}, folder)
    shutil.copy(CORPUS / case / "config.json", folder)
    return stepped(weights, optimizer)


def unbroken(case):
    """The weights that a case's own run would have had after its second step."""
    state = stored(truth(case, "optimizer"))
    weights = {name: state[f"{name}.master"] for name in stored(truth(case))}
    optimizer = adam(weights, 0.01, lr=0.0099)
    for name, weight in weights.items():
        moments = {slot: state[f"{name}.{slot}"] for slot in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
    return stepped(weights, optimizer)
