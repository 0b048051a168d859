"""Write the DeepSpeed corpus cases: python make_deepspeed.py OUT [CASE ...]

Needs torch, deepspeed, transformers, peft and safetensors. Runs on CPU over gloo and compiles nothing.
"""

import datetime
import json
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

os.environ.update(
    DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"
)

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers as tf
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import load_file, save_file

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
    False  # optional C++ all-reduce; gloo is enough
)
BF16 = {"bf16": {"enabled": True}}


def decoder(cls, **kw):
    sizes = {
        "vocab_size": 101,
        "hidden_size": 30,
        "intermediate_size": 47,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    }
    return cls(cls.config_class(**sizes | kw))


def gpt2():
    return tf.GPT2LMHeadModel(
        tf.GPT2Config(
            vocab_size=101,
            n_embd=32,
            n_inner=53,
            n_layer=2,
            n_head=4,
            n_positions=17,
            bos_token_id=1,
            eos_token_id=2,
        )
    )


def lora():
    return peft.get_peft_model(
        decoder(tf.Qwen2ForCausalLM), peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"])
    )


def bart():
    model = tf.BartForConditionalGeneration(
        tf.BartConfig(
            vocab_size=101,
            d_model=30,
            encoder_layers=1,
            decoder_layers=1,
            encoder_attention_heads=3,
            decoder_attention_heads=3,
            encoder_ffn_dim=47,
            decoder_ffn_dim=47,
            max_position_embeddings=17,
        )
    )
    model.model.encoder.embed_positions.requires_grad_(False)
    return model


CASES = {
    "deepspeed-zero2-two-groups": {
        "model": gpt2,
        "world": 3,
        "zero": {"stage": 2},
        "two_groups": True,
        "config": {},
        "about": "fp32 GPT-2, decay and no-decay groups; parameters straddle ranks; the last rank's moments are padded and its fp32 partition is not.",
    },
    "deepspeed-zero3-tied-uneven": {
        "model": lambda: decoder(tf.LlamaForCausalLM, tie_word_embeddings=True),
        "world": 4,
        "config": BF16,
        "zero": {"stage": 3, "sub_group_size": 1500},
        "about": "bf16 Llama; sizes that 4 does not divide; several sub-groups; lm_head.weight has data only through shared_params.",
    },
    "deepspeed-zero3-lora": {
        "model": lora,
        "world": 3,
        "zero": {"stage": 3},
        "config": BF16,
        "about": "Qwen2 with peft LoRA: the frozen base is bf16 fragments in each rank's model_states file (fp32 in the truth); only adapters have optimizer state.",
    },
    "deepspeed-zero1-bf16": {
        "model": bart,
        "world": 2,
        "zero": {"stage": 1},
        "config": BF16,
        "about": "BART: bf16_ file prefix, a buffer, one embedding under four names, and a frozen parameter that exists only in module (zero_to_fp32 drops it).",
    },
    "deepspeed-universal": {
        "model": lambda: decoder(tf.LlamaForCausalLM, tie_word_embeddings=True),
        "world": 2,
        "zero": {"stage": 2},
        "config": BF16,
        "two_groups": True,
        "universal": True,
        "about": "Tied bf16 Llama converted from ZeRO-2; zero/lm_head.weight/fp32.pt is a bf16-rounded copy, and the truth follows shared_params to the master.",
    },
}


def start(case, rank, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case["world"]))
    dist.init_process_group(
        "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=case["world"],
        timeout=datetime.timedelta(minutes=5),
    )
    torch.manual_seed(0)
    model = case["model"]()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(1.0 if tensor.dim() == 1 and name.endswith("weight") else 0.0, 0.1)
    params = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": params}]
    if case.get("two_groups"):
        groups = [
            {"params": [p for p in params if p.dim() > 1]},
            {"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0},
        ]
    config = {
        "train_micro_batch_size_per_gpu": 6,
        "zero_optimization": {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
        | case["zero"],
    }
    return deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups, lr=1e-3), config=config | case["config"]
    )[0]


def train(engine, steps):
    torch.manual_seed(100 + dist.get_rank())
    for _ in range(steps):
        tokens = (torch.randperm(102) % engine.module.config.vocab_size).view(6, 17)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()


def live_state(engine):
    if engine.zero_optimization_stage() < 3 and hasattr(
        engine.optimizer, "_relink_hp_params_optimizer_state"
    ):
        engine.optimizer._relink_hp_params_optimizer_state()  # otherwise only the first group's moments are reachable
    weights, moments = {}, {}
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        with deepspeed.zero.GatheredParameters([tensor]):
            working = tensor.detach().clone()
        if tensor.requires_grad:
            weights[name] = safe_get_full_fp32_param(tensor).detach().clone()
            assert torch.equal(weights[name].to(working.dtype), working), name
        else:
            weights[name] = working.float() if working.is_floating_point() else working
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            for slot in ("exp_avg", "exp_avg_sq"):
                moments[f"{name}.{slot}"] = (
                    safe_get_full_optimizer_state(param, slot).detach().clone()
                )
    return weights, moments


def run_rank(rank, case, store):
    engine = start(case, rank, store)
    train(engine, 2)
    engine.save_checkpoint("ckpt", **case.get("save", {}))
    weights, moments = live_state(engine)
    if rank == 0:
        save_file(weights, "weights.safetensors")
        save_file(moments, "optimizer.safetensors")
    dist.barrier()
    dist.destroy_process_group()


def make(folder, case):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            run_rank, (case, f"{scratch}/store"), case["world"], start_method="fork"
        )
    for script in Path("ckpt").glob(
        "*.py"
    ):  # DeepSpeed's own converters, copied into every checkpoint
        script.unlink()
    truth, merged = (
        load_file("weights.safetensors"),
        get_fp32_state_dict_from_zero_checkpoint("ckpt"),
    )
    assert all(
        torch.equal(tensor.to(truth[name].dtype), truth[name]) for name, tensor in merged.items()
    )
    print(
        "CHECKED",
        folder.name,
        len(merged),
        "tensors; zero_to_fp32 lacks",
        sorted(truth.keys() - merged.keys()),
    )
    api = "engine.save_checkpoint"
    if case.get("universal"):
        source = Path("ckpt", Path("ckpt/latest").read_text())
        ds_to_universal.main(
            Namespace(
                input_folder=str(source),
                output_folder=f"{source}_universal",
                num_extract_workers=1,
                num_merge_workers=1,
                keep_temp_folder=False,
                strict=True,
                inject_missing_state=False,
            )
        )
        shutil.rmtree(source)
        Path("ckpt/latest").unlink()
        api += ", then ds_to_universal"
    Path("case.json").write_text(
        json.dumps(
            {
                "format": "deepspeed-universal" if case.get("universal") else "deepspeed",
                "written_by": f"deepspeed {deepspeed.__version__}, {api}",
                "layout": f"zero={case['zero']['stage']} dp={case['world']}",
                "about": case["about"],
            },
            indent=1,
        )
        + "\n"
    )


def main(cases):
    out = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or cases:
        make(out / name, cases[name])


if __name__ == "__main__":
    main(CASES)
