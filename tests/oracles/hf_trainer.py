"""Runs the real Hugging Face Trainer on CPU ranks: python hf_trainer.py JOBS.json

It prints `ok NAME` or `FAIL NAME: why` for each job in the list. Paths start from that file's folder.

| Key of a job | Meaning |
|---|---|
| `name` | the folder for its checkpoints and its `result.json`, which has each step's loss and rate |
| `mode` | `plain` (one process, or DDP), `full` or `sharded` (FSDP2), `fsdp1`, or `zero1` to `zero3` |
| `ranks` | they share a global batch of 12 |
| `model` | a key of `MODELS` |
| `base`, `lora` | in its place, a model's folder and the settings of a LoRA for it |
| `resume` | a checkpoint. The trained weights then start from another seed |
| `deepspeed`, `arguments` | more for DeepSpeed's config, and for `TrainingArguments` |

A run has five steps. It saves after the second, or after the last if it resumes.
"""

import json
import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
warnings.simplefilter("ignore")
os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_TORCH_DEVICE="cpu")

from tests.oracles import judging  # isort: skip

import accelerate
import deepspeed
import peft
import torch
import torch.distributed.checkpoint.state_dict
import transformers as tf
from torch.distributed import fsdp
from transformers import Trainer, TrainerCallback, TrainingArguments

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo is enough.
BATCH, STEPS, SAVED_STEP = 12, 5, 2
_SIZES = {
    "vocab_size": 37,
    "hidden_size": 8,
    "intermediate_size": 11,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "use_cache": False,
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 12}
_GPT2 = {"vocab_size": 37, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8}
_NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)


def _frozen():
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**_SIZES))
    model.model.layers[0].requires_grad_(False)
    return model


def _lora():
    base = tf.Qwen2ForCausalLM(tf.Qwen2Config(**_SIZES))
    return peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"]))


MODELS = {
    "tied": lambda: tf.Qwen2ForCausalLM(tf.Qwen2Config(**_SIZES, tie_word_embeddings=True)),
    "untied": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**_SIZES)),
    "experts": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**_SIZES | _EXPERTS)),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**_GPT2, **_NO_DROPOUT, use_cache=False)),
    "frozen": _frozen,
    "lora": _lora,
}


class Recorder(TrainerCallback):
    def __init__(self, saved_step):
        self.saved_step, self.steps = saved_step, {}

    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == self.saved_step

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.steps[state.global_step] = {"loss": logs["loss"], "rate": logs["learning_rate"]}


def pass_for_gpus():
    """accelerate takes FSDP and DeepSpeed only on devices. The tensors stay on the CPU."""
    kinds = accelerate.DistributedType
    accelerate.PartialState._prepare_backend = lambda *a, **k: ("gloo", kinds.MULTI_GPU)
    accelerate.PartialState.set_device = lambda self: None
    accelerate.PartialState.wait_for_everyone = lambda self: torch.distributed.barrier()
    accelerate.accelerator.is_bf16_available = lambda *a: True
    tf.training_args.is_torch_bf16_gpu_available = lambda: True


def mode_arguments(job):
    mode = job["mode"]
    if mode == "plain":
        return {"use_cpu": True}
    pass_for_gpus()
    if mode.startswith("zero"):
        zero = {"stage": int(mode[-1]), "stage3_gather_16bit_weights_on_model_save": True}
        sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        config = dict.fromkeys((*sizes, "gradient_clipping"), "auto")
        config |= {"bf16": {"enabled": "auto"}, "zero_optimization": zero}
        zero |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        return {"deepspeed": config | job.get("deepspeed", {})}
    config = {"state_dict_type": "SHARDED_STATE_DICT"} if mode == "sharded" else {}
    if mode == "fsdp1":
        config = {"version": 1, "sync_module_states": False}
        torch.cpu.current_device = lambda: torch.device("cpu")
        for kind in (fsdp.FullStateDictConfig, fsdp.FullOptimStateDictConfig):
            kind.offload_to_cpu = property(lambda _: False, lambda *_: None)  # It would crash.
    return {"fsdp": True, "fsdp_config": config}


def build(job):
    torch.manual_seed(1)
    if "base" in job:
        base = tf.AutoModelForCausalLM.from_pretrained(job["base"], use_cache=False)
        return peft.get_peft_model(base, peft.LoraConfig(**job["lora"]))
    model = MODELS[job.get("model", "tied")]()
    generator = torch.Generator().manual_seed(2 + ("resume" in job))
    frozen = torch.Generator().manual_seed(4)
    for name, weight in model.named_parameters():
        own = generator if weight.requires_grad else frozen
        weight.data = torch.randn(weight.shape, generator=own) * 0.3 + ("norm" in name)
    return model


def train(rank, ranks, store, job):
    if ranks == 1 and job["mode"] == "plain":
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    else:
        os.environ.update(LOCAL_WORLD_SIZE=str(ranks), MASTER_PORT="1")  # The port is not opened.
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    model = build(job)
    settings = {
        "output_dir": job["name"],
        "per_device_train_batch_size": BATCH // ranks,
        "max_steps": STEPS,
        "learning_rate": 0.03,
        "warmup_steps": 1,
        "weight_decay": 0.3,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
    }
    arguments = TrainingArguments(**settings | mode_arguments(job) | job.get("arguments", {}))
    tokens = torch.randint(37, (BATCH * 4, 8), generator=torch.Generator().manual_seed(5))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    recorder = Recorder(STEPS if "resume" in job else SAVED_STEP)
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[recorder])
    trainer.remove_callback(tf.PrinterCallback)
    trainer.train(resume_from_checkpoint=job.get("resume"))
    if rank == 0:
        Path(job["name"], "result.json").write_text(json.dumps(recorder.steps))


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    os.chdir(Path(sys.argv[1]).parent)
    held = [judging.holds(job["name"], job["ranks"], train, job) for job in jobs]
    sys.exit(not all(held))
