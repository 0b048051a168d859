"""Sources for Megatron to resume from, and the flags that a summary gives."""

import io
import json
import shlex
import shutil

import torch

from tests.support import dcp
from tests.support.corpus import CORPUS, truth
from tests.support.tensors import stored
from tests.support.torch_files import LenientUnpickler, load_leniently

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
    optimizer = save_trained(weights, folder, **settings)
    shutil.copy(CORPUS / case / "config.json", folder)
    return stepped(weights, optimizer)


def save_trained(weights, folder, **settings):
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
    return optimizer


def unbroken(case):
    """The weights that a case's own run would have had after its second step."""
    state = stored(truth(case, "optimizer"))
    weights = {name: state[f"{name}.master"] for name in stored(truth(case))}
    optimizer = adam(weights, 0.01, lr=0.0099)
    for name, weight in weights.items():
        moments = {slot: state[f"{name}.{slot}"] for slot in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
    return stepped(weights, optimizer)


def index_of(folder):
    """A checkpoint's `.metadata`."""
    with open(step_folder(folder) / ".metadata", "rb") as file:
        return LenientUnpickler(file).load()


def common_of(folder):
    """A checkpoint's common state, which is in its data files from 0.19 on."""
    if (path := step_folder(folder) / "common.pt").exists():
        return load_leniently(path)
    stored_at = index_of(folder).storage_data
    [at] = [at for key, at in stored_at.items() if key.fqn == "common_state/shard_0_1"]
    content = (step_folder(folder) / at.relative_path).read_bytes()[at.offset :][: at.length]
    return load_leniently(io.BytesIO(content))[0]


def outline(folder):
    """What a job asks of a checkpoint: the shape of each key, and the marks of each group."""
    common, entries = common_of(folder), index_of(folder).state_dict_metadata
    saved = common["optimizer"]
    optimizers = list(saved.values()) if 0 in saved else [saved]
    marks = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr", "max_lr", "min_lr")
    return {
        "keys": {
            key: list(getattr(entries[key], "size", ()))
            for key in sorted(entries)
            if not key.startswith(("rng_", "rerun_", "common_"))
        },
        "layouts": [optimizer["param_state_sharding_type"] for optimizer in optimizers],
        "groups": [
            [{mark: group[mark] for mark in marks} for group in one["optimizer"]["param_groups"]]
            for one in optimizers
        ],
    }


def without_args(source, copy):
    """A copy of a torch_dist checkpoint as Megatron-Bridge or verl would leave it: with no args."""
    shutil.copytree(source, copy)
    common, folder = common_of(source), step_folder(copy)
    kept = (
        "optimizer",
        "opt_param_scheduler",
        "content_metadata",
        "iteration",
        "checkpoint_version",
    )
    torch.save({key: common[key] for key in kept if key in common}, folder / "common.pt")
    return copy
