"""Write the PyTorch corpus cases: python make_torch.py OUT [CASE ...]

Needs torch 2.13 (CPU), transformers 5, accelerate, peft and safetensors. Ranks are forked and talk over gloo on loopback.
"""

import json
import os
import shutil
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

os.environ.update(
    OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", HF_HUB_OFFLINE="1"
)

import accelerate
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    ShardedOptimStateDictConfig,
    ShardedStateDictConfig,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

TORCH = f"torch {torch.__version__.split('+')[0]}"
SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "tie_word_embeddings": False,
    "use_cache": False,
}
CASES = {}


def case(name, world, format, written_by, layout, about):
    def register(fn):
        CASES[name] = (
            fn,
            world,
            {"format": format, "written_by": written_by, "layout": layout, "about": about},
        )

    return register


def randomize(model):
    for p in model.parameters():
        p.data.copy_(torch.randn(p.shape) * 0.2)
    return model


def build(cls, dtype=torch.float32, config_in=".", **sizes):
    config = cls.config_class(**{**SIZES, **sizes}, architectures=[cls.__name__], dtype=dtype)
    if dist.get_rank() == 0:
        config.save_pretrained(config_in)
    return randomize(cls(config)).to(dtype)


def mesh(**dims):
    return init_device_mesh("cpu", tuple(dims.values()), mesh_dim_names=tuple(dims))


def blocks(model):
    return [m for m in model.modules() if type(m).__name__.endswith(("DecoderLayer", "GPT2Block"))]


def fsdp2(model, on, **options):
    for module in [*blocks(model), model]:
        fully_shard(module, mesh=on, **options)
    return model


def fsdp1(model):
    model = FSDP(
        model,
        auto_wrap_policy=ModuleWrapPolicy({type(blocks(model)[0])}),
        device_id=torch.device("cpu"),
    )
    FSDP.set_state_dict_type(
        model,
        StateDictType.SHARDED_STATE_DICT,
        ShardedStateDictConfig(offload_to_cpu=True),
        ShardedOptimStateDictConfig(offload_to_cpu=True),
    )
    return model


def tensor_parallel(model, on):
    parallelize_module(
        model,
        on,
        {
            "model.embed_tokens": RowwiseParallel(),
            "lm_head": ColwiseParallel(),
            **{
                f"model.layers.*.{n}_proj": ColwiseParallel()
                for n in ("self_attn.[qkv]", "mlp.gate", "mlp.up")
            },
            **{f"model.layers.*.{n}_proj": RowwiseParallel() for n in ("self_attn.o", "mlp.down")},
        },
    )
    return model


def train(model, steps=2):
    """Every token occurs in every batch, so no row of any Adam moment stays zero."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    for _ in range(steps):
        model(
            input_ids=torch.randperm(model.config.vocab_size)[None]
        ).logits.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def write_truth(tensors, file="weights.safetensors"):
    full = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in tensors.items()}
    if dist.get_rank() == 0:
        save_file(
            {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in full.items()},
            file,
        )


def write_optimizer_truth(model, optimizer):
    write_truth(
        {
            f"{name}.{slot}": value
            for name, p in model.named_parameters()
            for slot, value in optimizer.state.get(p, {}).items()
        },
        "optimizer.safetensors",
    )


def write_fsdp1_truth(model):
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        write_truth(model.state_dict())


def save_per_rank(model, optimizer, version):
    """The torch.save calls and file names of verl's FSDP checkpoint manager."""
    rank, world = dist.get_rank(), dist.get_world_size()
    os.makedirs("ckpt", exist_ok=True)
    parts = {
        "model": model.state_dict(),
        "extra_state": {"lr_scheduler": None, "rng": {"cpu": torch.get_rng_state()}},
    }
    if optimizer:
        parts["optim"] = optimizer.state_dict()
    for part, state in parts.items():
        torch.save(state, f"ckpt/{part}_world_size_{world}_rank_{rank}.pt")
    if rank == 0:
        Path("ckpt/fsdp_config.json").write_text(
            json.dumps({"FSDP_version": version, "world_size": world}, indent=4)
        )


@case(
    "dcp-fsdp2-adam-uneven",
    3,
    "dcp",
    f"{TORCH}, fully_shard + get_state_dict + dcp.save",
    "fsdp=3",
    "Llama reward model under 'model', AdamW under 'optimizer', non-tensor values; uneven chunks, and empty ones for the 1-row score.weight",
)
def _():
    model = fsdp2(build(hf.LlamaForSequenceClassification, num_labels=1), mesh(dp=3))
    optimizer = train(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save(
        {
            "model": weights,
            "optimizer": moments,
            "scheduler": scheduler.state_dict(),
            "step": 2,
            "tokens_seen": torch.tensor(202),
            "run": {"name": "tiny", "losses": [0.9, 0.7], "best": None},
        },
        checkpoint_id="ckpt",
    )
    write_truth(model.state_dict())
    write_optimizer_truth(model, optimizer)


@case(
    "dcp-fsdp2-tp2",
    4,
    "dcp",
    f"{TORCH}, parallelize_module + fully_shard + dcp.save",
    "tp=2 fsdp=2",
    "Llama with GQA at the top level; strided shards put chunks out of rank order, row-parallel weights are cut on both axes, vocab 101",
)
def _():
    model, on = build(hf.LlamaForCausalLM), mesh(dp=2, tp=2)
    write_truth(model.state_dict())
    dcp.save(
        get_model_state_dict(fsdp2(tensor_parallel(model, on["tp"]), on["dp"])),
        checkpoint_id="ckpt",
    )


@case(
    "dcp-hsdp-moe",
    4,
    "dcp",
    f"{TORCH}, fully_shard on a 2-D mesh + dcp.save",
    "replicate=2 fsdp=2",
    "bf16 Mixtral with the fused 3-D expert tensors of transformers 5; each chunk is stored once, by either replica",
)
def _():
    model = fsdp2(
        build(hf.MixtralForCausalLM, torch.bfloat16, num_local_experts=4),
        mesh(replicate=2, shard=2),
    )
    dcp.save({"model": get_model_state_dict(model)}, checkpoint_id="ckpt")
    write_truth(model.state_dict())


@case(
    "dcp-fsdp2-offload-tied",
    2,
    "dcp",
    f"{TORCH}, fully_shard with CPUOffloadPolicy + dcp.save",
    "fsdp=2",
    "Qwen2 with q/k/v biases; the tied embedding is stored under both names; saved through torch.compile, so keys start with model._orig_mod.",
)
def _():
    model = fsdp2(
        build(hf.Qwen2ForCausalLM, tie_word_embeddings=True),
        mesh(dp=2),
        offload_policy=CPUOffloadPolicy(pin_memory=False),
    )
    train(model)
    dcp.save({"model": torch.compile(model).state_dict()}, checkpoint_id="ckpt")
    write_truth(model.state_dict())


@case(
    "dcp-fsdp1-offload",
    3,
    "dcp",
    f"{TORCH}, FullyShardedDataParallel SHARDED_STATE_DICT with offload_to_cpu + dcp.save",
    "fsdp=3",
    "Llama with GQA, written from ShardedTensors; uneven chunks (only the state dict is offloaded: offload_params needs an accelerator)",
)
def _():
    model = fsdp1(build(hf.LlamaForCausalLM, num_attention_heads=8, num_key_value_heads=4))
    train(model)
    dcp.save({"model": model.state_dict()}, checkpoint_id="ckpt")
    write_fsdp1_truth(model)


@case(
    "dcp-accelerate",
    2,
    "dcp",
    f"{TORCH}, accelerate {accelerate.__version__} save_fsdp_model + save_fsdp_optimizer",
    "fsdp=2",
    "Llama; ckpt/ has no .metadata of its own: weights are in pytorch_model_fsdp_0/ and AdamW state in optimizer_0/",
)
def _():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    accelerator = accelerate.Accelerator(cpu=True)
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
    )
    model = fsdp2(build(hf.LlamaForCausalLM), mesh(dp=2))
    optimizer = train(model)
    accelerate.utils.save_fsdp_model(plugin, accelerator, model, "ckpt")
    accelerate.utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, "ckpt")
    write_truth(model.state_dict())
    write_optimizer_truth(model, optimizer)


@case(
    "dcp-lora",
    2,
    "dcp",
    f"{TORCH}, peft {peft.__version__} + fully_shard + dcp.save",
    "fsdp=2",
    "the whole PeftModel: bf16 frozen Llama and fp32 rank-3 adapters, under peft's names; only the adapters have optimizer state",
)
def _():
    config = peft.LoraConfig(
        r=3, lora_alpha=12, target_modules=r".*\.[qv]_proj", task_type="CAUSAL_LM"
    )
    model = randomize(peft.get_peft_model(build(hf.LlamaForCausalLM, torch.bfloat16), config))
    if dist.get_rank() == 0:
        config.save_pretrained(".")
    optimizer = train(fsdp2(model, mesh(dp=2)))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=False)),
        checkpoint_id="ckpt",
    )
    write_truth(model.state_dict())
    write_optimizer_truth(model, optimizer)


@case(
    "dcp-mixed-dtypes",
    2,
    "dcp",
    f"{TORCH}, dcp.save of DTensors and plain tensors",
    "fsdp=2",
    "no real model: 12 dtypes, 0-d and zero-size tensors, a column split, and chunks stored transposed, channels-last or from a view",
)
def _():
    on = mesh(dp=2)
    full = {
        name: torch.randn(7, 6).to(getattr(torch, name))
        for name in ("bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
    }
    full.update(
        int64=torch.randint(-(2**62), 2**62, (9,)),
        int32=torch.randint(-(2**30), 2**30, (5, 3), dtype=torch.int32),
        int8=torch.randint(-128, 128, (5, 4), dtype=torch.int8),
        uint8=torch.randint(256, (5, 4), dtype=torch.uint8),
        bool=torch.rand(9, 5) > 0.5,
        complex64=torch.randn(5, 4, dtype=torch.complex64),
    )
    state = {k: distribute_tensor(v, on, [Shard(0)], src_data_rank=None) for k, v in full.items()}
    plain = {
        "scalar": torch.randn(()),
        "count": torch.tensor(41),
        "empty": torch.randn(0, 4),
        "view": torch.randn(9, 8)[2:7, 1:6:2],
        "transposed": torch.nn.Parameter(torch.randn(5, 8).t()),
        "square_transposed": torch.randn(6, 6).t(),
        "channels_last": torch.randn(4, 3, 2, 5).to(memory_format=torch.channels_last),
    }
    full.update(plain, by_columns=torch.randn(4, 9), sharded_transposed=torch.randn(8, 5))
    local = full["sharded_transposed"].chunk(2)[dist.get_rank()].t().contiguous().t()
    state.update(
        plain,
        by_columns=distribute_tensor(full["by_columns"], on, [Shard(1)], src_data_rank=None),
        sharded_transposed=DTensor.from_local(local, on, [Shard(0)]),
    )
    dcp.save(state, checkpoint_id="ckpt")
    write_truth(full)


@case(
    "dcp-safetensors",
    2,
    "dcp",
    f"{TORCH}, dcp.save with FileSystemWriter(serialization_format=SAFETENSORS)",
    "fsdp=2",
    "Llama and one non-tensor value; tensor offsets in .metadata give the start of a safetensors blob, not of the tensor; dcp.load cannot read it",
)
def _():
    model = fsdp2(build(hf.LlamaForCausalLM), mesh(dp=2))
    writer = dcp.FileSystemWriter("ckpt", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": get_model_state_dict(model), "step": 7}, storage_writer=writer)
    write_truth(model.state_dict())


@case(
    "dcp-hf-writer",
    3,
    "dcp-hf",
    f"{TORCH}, dcp.save with HuggingFaceStorageWriter(save_distributed=True)",
    "fsdp=3",
    "bf16 Qwen2 with biases, two files per rank; no index and no global shapes, only offsets in each safetensors header",
)
def _():
    model = fsdp2(build(hf.Qwen2ForCausalLM, torch.bfloat16), mesh(dp=3))
    state = get_model_state_dict(model)
    files = {key: 2 if ".layers.1." in key or "lm_head" in key else 1 for key in state}
    dcp.save(
        state,
        storage_writer=dcp.HuggingFaceStorageWriter(
            "ckpt", fqn_to_index_mapping=files, save_distributed=True
        ),
    )
    write_truth(state)


@case(
    "verl-fsdp2",
    3,
    "verl",
    f"{TORCH}, torch.save of each rank's state_dict() under verl's file names (verl itself was not run)",
    "fsdp=3",
    "tied Qwen2 as pickled DTensors; local tensors are views of padded storage; optimizer state is keyed by position, not by name",
)
def _():
    model = fsdp2(
        build(hf.Qwen2ForCausalLM, config_in="ckpt/huggingface", tie_word_embeddings=True),
        mesh(fsdp=3),
    )
    optimizer = train(model)
    save_per_rank(model, optimizer, version=2)
    write_truth(model.state_dict())
    write_optimizer_truth(model, optimizer)


@case(
    "hf-safetensors",
    1,
    "hf",
    f"transformers {hf.__version__}, save_pretrained",
    "whole tensors in several files",
    "bf16 Llama with GQA and a head size that is not hidden_size / heads",
)
def _():
    model = build(
        hf.LlamaForCausalLM,
        torch.bfloat16,
        "ckpt",
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=6,
    )
    model.save_pretrained("ckpt", max_shard_size="30KB")
    write_truth(model.state_dict())


@case(
    "hf-safetensors-moe",
    1,
    "hf",
    f"transformers {hf.__version__}, save_pretrained",
    "whole tensors in several files",
    "bf16 Qwen3-MoE, 12 experts; files and weights.safetensors have one tensor per expert, state_dict.safetensors has the fused in-memory form",
)
def _():
    model = build(
        hf.Qwen3MoeForCausalLM,
        torch.bfloat16,
        "ckpt",
        num_experts=12,
        num_experts_per_tok=2,
        moe_intermediate_size=12,
        head_dim=8,
    )
    model.save_pretrained("ckpt", max_shard_size="40KB")
    write_truth(hf.core_model_loading.revert_weight_conversion(model, model.state_dict()))
    write_truth(model.state_dict(), "state_dict.safetensors")


def run_rank(rank, name, folder, store):
    fn, world, _ = CASES[name]
    os.chdir(folder)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=world,
        timeout=timedelta(seconds=120),
    )
    torch.manual_seed(sum(name.encode()))
    fn()
    dist.barrier()
    dist.destroy_process_group()


def main():
    for name in sys.argv[2:] or CASES:
        folder = Path(sys.argv[1], name).resolve()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.start_processes(
                run_rank,
                (name, folder, Path(scratch, "store")),
                CASES[name][1],
                start_method="fork",
            )
        (folder / "case.json").write_text(json.dumps(CASES[name][2], indent=2) + "\n")
        print("wrote", name, flush=True)


if __name__ == "__main__":
    main()
