"""python paddleformers_resume.py JOBS.json

Runs PaddleFormers' Trainer.train up to step 3 (CPU, one process), once for each job in a list:

    model      a Hugging Face folder
    resume     a checkpoint to resume from, in a model with random weights. Without it, the run
               starts from the weights of `model`, and saves `output`/checkpoint-2
    output     the Trainer's folder. `output`.safetensors gets the weights, as of `stop`
    arguments  more TrainingArguments
    stop       the step after which to stop, or 0 to take none

The weights are the float32 masters where there are any, under Paddle's names. A run that starts
also writes its state after step 2 to `output`/truth.safetensors.
Prints `ok` or `FAIL` for each job. It needs what paddleformers_load.py needs.
"""

import json
import shutil
import sys
from pathlib import Path

from judging import holds
from paddleformers_load import (
    AutoConfig,
    AutoModelForCausalLM,
    Trainer,
    TrainingArguments,
    numpy,
    paddle,
    save_file,
)

# isort: split
from paddleformers.trainer import TrainerCallback

USUAL = {
    "device": "cpu",
    "max_steps": 3,
    "save_steps": 2,
    "learning_rate": 0.01,
    "lr_scheduler_type": "linear",
    "max_grad_norm": 0,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "per_device_train_batch_size": 1,
    "amp_master_grad": False,
    "report_to": "none",
    "logging_dir": "logs",
    "disable_tqdm": True,
}


class Tokens(paddle.io.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"input_ids": numpy.arange(3, 19), "labels": numpy.arange(4, 20)}


def state_of(run):
    weights = run.model.sharded_state_dict()
    tensors = {**weights, **run.optimizer.sharded_state_dict(weights)}
    return {key: value.local_tensor.astype("float32").numpy() for key, value in tensors.items()}


class Watch(TrainerCallback):
    def __init__(self, run, job):
        self.run, self.job = run, job

    def on_train_begin(self, args, state, control, **_):
        self.save_at(0)

    def on_step_end(self, args, state, control, **_):
        self.save_at(state.global_step)
        if state.global_step == 2 and "resume" not in self.job:
            save_file(state_of(self.run), f"{args.output_dir}/truth.safetensors")
        control.should_save = state.global_step == 2

    def save_at(self, step):
        if step == self.job.get("stop", 3):
            state = state_of(self.run)
            weights = {k: state.get(f"{k}.w_0", state[k]) for k in self.run.model.state_dict()}
            save_file(weights, f"{self.job['output']}.safetensors")


def stand_in_for_bf16_kernels(run):
    """The CPU has no bfloat16 matmul or AdamW. The float32 AdamW steps the master in its place."""
    adamw = paddle._C_ops.adamw_

    def step(weight, gradient, *rest):
        state, master, settings = rest[:6], rest[6], rest[7:]
        results = adamw(master, gradient.astype("float32"), *state, None, *settings)
        paddle.assign(master.astype(weight.dtype), weight)
        return results

    def loss(model, *_, **__):
        wide = (weight.astype("float32") for weight in model.parameters())
        return sum((weight * paddle.sin(7 * weight).detach()).sum() for weight in wide)

    paddle._C_ops.adamw_, run.compute_loss = step, loss


def train(rank, ranks, store, job):
    arguments = TrainingArguments(job["output"], **USUAL | job.get("arguments", {}))
    arguments.flex_ckpt_comm_method = "broadcast"  # Not every release takes it as an argument.
    config = AutoConfig.from_pretrained(job["model"])
    config.fuse_rms_norm = False  # A GPU kernel.
    dtype = "bfloat16" if arguments.bf16 else "float32"
    if "resume" in job:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        copy = shutil.copytree(job["model"], store.removeprefix("file://"))  # It writes there.
        model = AutoModelForCausalLM.from_pretrained(copy, config=config, dtype=dtype)
    run = Trainer(model=model, args=arguments, train_dataset=Tokens())
    run.add_callback(Watch(run, job))
    if arguments.bf16:
        stand_in_for_bf16_kernels(run)
    # The loader asks for the process groups, of which one process has none.
    paddle.distributed.fleet.get_hybrid_communicate_group = lambda: None
    run.train(resume_from_checkpoint=job.get("resume"))


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    results = [holds(Path(job["output"]).name, 1, train, job) for job in jobs]
    sys.exit(not all(results))
