"""python -m tests.programs.model_parallel FOLDER [CASE ...]

transformers distributes each case's model as reshard's summary says, and trains it for one step.
What reshard wrote from a model that took that step on one rank must equal its state, and load.
Prints `ok CASE` for each. FOLDER/CASE keeps `source`, `written` and transformers' own `saved`.
"""

import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig, mixin
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

import reshard
from tests.programs.torch_ranks import on_ranks
from tests.support.models import build, logits_of

_EVEN = {"vocab_size": 96, "num_hidden_layers": 2}
_BIASED = {**_EVEN, "attention_bias": True}
CASES = {
    "tp": ("llama", _BIASED, {"tp": 2}),
    "tp-fsdp": ("llama", {**_BIASED, "intermediate_size": 50}, {"tp": 2, "fsdp": 2}),
    "pp-tied": ("qwen2", _EVEN, {"pp": 2}),
    "pp-tp": ("llama", _EVEN, {"pp": 2, "tp": 2}),
    "ep": ("qwen3_moe", _EVEN, {"ep": 2}),
    "ep-fsdp": ("qwen3_moe", _EVEN, {"ep": 2, "fsdp": 4}),
    "ep-tp": ("qwen3_moe", _EVEN, {"ep": 2, "tp": 2}),
}


def step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 3
    optimizer.step()


def rank_file(folder, kind):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return folder / f"{kind}_world_size_{ranks}_rank_{rank}.pt"


def train_and_save(model, folder):
    step(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.01))
    folder.mkdir(exist_ok=True)
    # torch cannot save a DTensor that starts within its storage, as the loaded ones may.
    torch.save(
        {name: own.clone() for name, own in model.state_dict().items()}, rank_file(folder, "model")
    )
    torch.save(optimizer.state_dict(), rank_file(folder, "optim"))
    (folder / "fsdp_config.json").write_text("{}")


def described(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.tolist()
    mesh = tensor.device_mesh
    place = tuple(mesh.get_coordinate()), mesh._dim_group_names, getattr(mesh, "_root_mesh", None)
    return tensor._spec, place, tensor.to_local().tolist()


def tensors_in(folder):
    model, optimizer = (
        torch.load(rank_file(folder, kind), weights_only=False) for kind in ("model", "optim")
    )
    state = {(at, key): own[key] for at, own in optimizer["state"].items() for key in own}
    return model, optimizer, {key: described(tensor) for key, tensor in (model | state).items()}


def cut_own_stage(model, mesh, plan):
    """transformers fails on the names of other stages in its plan."""
    own = {name for name, _ in (*model.named_modules(), *model.named_parameters())}
    own -= {name for name, module in model.named_modules() if isinstance(module, torch.nn.Identity)}
    return apply_tensor_parallelism(model, mesh, {key: plan[key] for key in plan if key in own})


def judge(folder, settings, logits):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    if "pp_size" in settings:
        mixin.apply_tensor_parallelism = cut_own_stage
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "plain", distributed_config=DistributedConfig(**settings)
    )
    train_and_save(model, folder / "saved")
    dist.barrier()
    if dist.get_rank() == 0:
        reshard.convert(folder / "saved", folder / "kept")
        reshard.convert(folder / "source", folder / "alike", like=folder / "saved")
    dist.barrier()
    expected = tensors_in(folder / "saved")[2]
    for name in ("kept", "alike", "written"):
        weights, state, found = tensors_in(folder / name)
        assert found.keys() == expected.keys(), (name, found.keys() ^ expected.keys())
        for key, value in expected.items():
            assert found[key] == value, (name, key, found[key][:2], value[:2])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    model.load_state_dict(weights)
    (optimizer := torch.optim.AdamW(model.parameters(), lr=1.0)).load_state_dict(state)
    step(model, optimizer)
    torch.testing.assert_close(logits_of(model), logits, rtol=0, atol=1e-4)


def run(folder, family, changes, layout):
    model = build(family, **changes)
    model.save_pretrained(folder / "plain")
    train_and_save(model, folder / "source")
    model.config.save_pretrained(folder / "source/huggingface")
    release = f"torch=={torch.__version__.partition('+')[0]}+cpu"
    report = reshard.convert(folder / "source", folder / "written", for_=release, **layout)
    advice = "\n".join((*report.loading, *report.warnings))
    settings = eval("dict" + re.search(r"DistributedConfig(\(.*?\))", advice)[1])
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(torch.load(rank_file(folder / "source", "optim")))
    step(model, optimizer)
    on_ranks(int(re.search(r"(\d+) ranks", advice)[1]), judge, folder, settings, logits_of(model))


if __name__ == "__main__":
    sys.modules["deepspeed"] = None  # Saving a model would import it, which takes seconds.
    transformers.logging.disable_progress_bar()
    for case in sys.argv[2:] or CASES:
        run(Path(sys.argv[1], case), *CASES[case])
        print("ok", case, flush=True)
