"""Write the cases that need old libraries: python make_torch_old.py OUT

Run it twice, with safetensors installed: under torch 2.1 (CPU) with transformers 4.36, and under torch 2.6 (CPU) with transformers 4.51.
"""

import json
import os
import shutil
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import save_file
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor

TORCH = "torch " + ".".join(torch.__version__.split(".")[:3])
SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def start(folder, model, dtype=torch.float32, **about):
    """Give the model random weights, and write the case's truth and description."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(sum(folder.name.encode()))
    for p in model.parameters():
        p.data.normal_(0, 0.2)
    model.to(dtype)
    save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "weights.safetensors")
    (folder / "case.json").write_text(json.dumps(about, indent=2) + "\n")
    return model


def run_ranks(fn, world, model, folder):
    def run(rank, store):
        os.chdir(folder)
        dist.init_process_group(
            "gloo",
            init_method=f"file://{store}",
            rank=rank,
            world_size=world,
            timeout=timedelta(seconds=120),
        )
        fn(rank, model)
        dist.barrier()

    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            run, (Path(scratch, "store"),), world, start_method="fork"
        )


def save_dcp(rank, model):
    state = {
        k: _create_chunk_sharded_tensor(v, rank, 2, 2, dist.group.WORLD)
        for k, v in model.state_dict().items()
    }
    dcp.save_state_dict(
        {"model": state, "trainer": {"step": 5, "lr": 0.01}}, dcp.FileSystemWriter("ckpt")
    )


def save_per_rank(rank, model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    for module in [*model.model.layers, model]:
        dist.fsdp.fully_shard(module, mesh=mesh)
    torch.save(model.state_dict(), f"ckpt/model_world_size_4_rank_{rank}.pt")


def with_torch_26(out):
    folder = out / "verl-torch26-hsdp"
    model = start(
        folder,
        hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"])),
        torch.bfloat16,
        format="verl",
        written_by=f"{TORCH}, fully_shard + torch.save of each rank's state_dict() under verl's file names (verl itself was not run)",
        layout="replicate=2 fsdp=2",
        about="bf16 Llama; the older DeviceMesh pickle, with a rank tensor; ranks 2 and 3 repeat ranks 0 and 1",
    )
    model.config.save_pretrained(folder / "ckpt" / "huggingface")
    run_ranks(save_per_rank, 4, model, folder)


def with_torch_21(out):
    folder = out / "hf-bin-tied"
    model = start(
        folder,
        hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
        torch.float16,
        format="hf",
        written_by=f"{TORCH}, transformers {hf.__version__}, save_pretrained(safe_serialization=False)",
        layout="whole tensors in several files",
        about="fp16 Llama in .bin files; lm_head.weight and the embedding are two keys on one storage",
    )
    model.save_pretrained(folder / "ckpt", safe_serialization=False, max_shard_size="15KB")

    folder = out / "dcp-torch21"
    model = start(
        folder,
        hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"])),
        format="dcp",
        written_by=f"{TORCH}, save_state_dict of ShardedTensors cut by FSDP1's chunking function",
        layout="fsdp=2",
        about="old .metadata: TensorProperties lives in another module, no storage_meta or version, a dict without tensors is one value",
    )
    model.config.save_pretrained(folder)
    run_ranks(save_dcp, 2, model, folder)


if __name__ == "__main__":
    (with_torch_21 if TORCH.startswith("torch 2.1.") else with_torch_26)(
        Path(sys.argv[1]).resolve()
    )
