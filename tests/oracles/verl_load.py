"""python verl_load.py HF_FOLDER CKPT [CKPT ...]

verl's FSDPCheckpointManager loads each CKPT into HF_FOLDER's architecture, on as many CPU ranks as
its fsdp_config.json says. AdamW then takes one step whose gradient is sin(7 * weight), and verl's
FSDPModelMerger joins the rank files. CKPT.safetensors gets `loaded.NAME`, `stepped.NAME` and
`merged.NAME` (bf16). Prints `ok` or `FAIL` for each, and exits 1 if any failed.

A CKPT that does not exist is saved instead, from HF_FOLDER's weights after one such step. Then
`started.NAME` is the weight before that step, `loaded.NAME` what was saved, and `stepped.NAME` the
unbroken run's next step.

Words in the folder's name, between dashes, set up the run:
    fsdp1     verl's default strategy, and not FSDP2
    orig      with use_orig_params
    hsdp      on 2 x 2 ranks. A save has 2 ranks otherwise, unless it is told `one` or `three`
    lora      with a peft adapter, which is saved without the base if `only` follows
"""

import inspect
import json
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

from judging import StandIns, holds

warnings.simplefilter("ignore")

import peft  # It looks for optional packages, so it goes before the stand-ins.
import torch
import transformers
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

StandIns(
    *("ray", "pandas", "datasets", "torchdata", "hydra", "dill", "pyarrow", "cachetools"),
    *("requests", "aiohttp"),
)

from verl.model_merger.fsdp_model_merger import FSDPModelMerger
from verl.utils import fsdp_utils
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

RANKS = {"one": 1, "three": 3, "hsdp": 4}


def with_adapter(model, seed):
    torch.manual_seed(seed)
    targets = ["q_proj", "v_proj", "down_proj"]
    settings = {"r": 4, "lora_alpha": 12, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **settings))


def wrapped(model, ranks, words):
    if "hsdp" in words:
        mesh = init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=["ddp", "fsdp"])
    else:
        mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=["fsdp"])
    if "fsdp1" not in words:
        fsdp_utils.apply_fsdp2(model, {"mesh": mesh}, {})
        return model
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp_utils.get_fsdp_wrap_policy(model, is_lora="lora" in words),
        sharding_strategy=ShardingStrategy["HYBRID_SHARD" if "hsdp" in words else "FULL_SHARD"],
        use_orig_params="orig" in words,
        device_mesh=mesh,
        device_id=torch.device("cpu"),
    )


def trainer(model, rate, contents, words):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    options = inspect.signature(FSDPCheckpointManager).parameters
    option = next(name for name in options if name.startswith("checkpoint_con"))
    settings = {"load_contents": contents, "save_contents": contents}
    settings = OmegaConf.create(settings | {"save_lora_only": "only" in words})
    tokenizer = SimpleNamespace(save_pretrained=lambda folder: None)
    return FSDPCheckpointManager(model, optimizer, schedule, tokenizer, **{option: settings})


def step(manager):
    for parameter in manager.model.parameters():
        # With use_orig_params, FSDP1 gives no gradient to a weight of which a rank has nothing.
        if parameter.requires_grad and parameter.numel():
            parameter.grad = torch.sin(7 * parameter.detach())
    manager.optimizer.step()


def whole(tensors, label):
    return {
        f"{label}.{name}": getattr(tensor, "full_tensor", tensor.detach)().clone()
        for name, tensor in tensors.items()
    }


def judge(rank, ranks, store, plain, folder, saves):
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    words, kind = folder.name.split("-"), transformers.AutoModelForCausalLM
    if saves or "only" in words:
        model = kind.from_pretrained(plain).float()
    else:
        model = kind.from_config(transformers.AutoConfig.from_pretrained(plain)).float()
    model = wrapped(with_adapter(model, saves) if "lora" in words else model, ranks, words)
    has_state = saves or any(folder.glob("optim_*"))
    contents = ["model", "optimizer", "extra"] if has_state else ["model"]
    # When loading, the rate is wrong until it is the checkpoint's.
    manager, tensors = trainer(model, 0.01 if saves else 1.0, contents, words), {}
    if saves:
        tensors |= whole(model.state_dict(), "started")
        step(manager)
        manager.save_checkpoint(str(folder))
    else:
        manager.load_checkpoint(str(folder))
    tensors |= whole(model.state_dict(), "loaded")
    step(manager)
    tensors |= whole(model.state_dict(), "stepped")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    if rank == 0:
        save_file(tensors | ({} if saves else merged(folder)), f"{folder}.safetensors")


def merged(folder):
    config = SimpleNamespace(
        operation="merge",
        local_dir=str(folder),
        hf_model_config_path=str(folder / "huggingface"),
        trust_remote_code=False,
        hf_upload=False,
    )
    merger, tensors = FSDPModelMerger(config), {}
    merger.save_hf_model_and_tokenizer = lambda state: tensors.update(whole(state, "merged"))
    merger.merge_and_save()
    return tensors


def ranks_of(folder):
    if folder.exists():
        return json.loads((folder / "fsdp_config.json").read_text())["world_size"]
    words = folder.name.split("-")
    return next((RANKS[word] for word in words if word in RANKS), 2)


def main(plain, *folders):
    # This imports the model's code before the fork.
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(plain))
    verdicts = [
        holds(folder.name, ranks_of(folder), judge, plain, folder, not folder.exists())
        for folder in map(Path, folders)
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
