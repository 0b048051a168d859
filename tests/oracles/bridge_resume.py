"""python bridge_resume.py JOBS.json

Megatron-Bridge's own save_checkpoint and load_checkpoint. trainer_jobs.py describes the jobs.
`resume` is `checkpoint.load`, and `pretrained` is `checkpoint.pretrained_checkpoint`. `rebuild`
makes the model from the folder's run_config.yaml alone, as an export does, at the sizes there.
A job's `model`, `checkpoint` and `scheduler` change those parts of Bridge's configuration.
"""

import dataclasses
import importlib
import sys
from unittest.mock import MagicMock

import trainer_jobs as jobs

jobs.prepare("modelopt", "transformer_engine", "datasets")
jobs.skip_init("megatron.bridge", "megatron.bridge.models")
sys.modules["torch.utils.tensorboard.writer"] = MagicMock()
for module, name in (("gpt_provider", "GPTModelProvider"), ("t5_provider", "T5ModelProvider")):
    provider = getattr(importlib.import_module(f"megatron.bridge.models.{module}"), name)
    setattr(sys.modules["megatron.bridge.models"], name, provider)

from megatron.bridge.models import gpt_provider
from megatron.bridge.training import checkpointing, config, model_load_save, optim
from megatron.bridge.training.state import GlobalState
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator


def model_config(job):
    settings = jobs.gpt_settings(job) | job.get("model", {})
    settings["virtual_pipeline_model_parallel_size"] = job.get("vpp")
    if not job.get("builder"):
        spec = gpt_provider.local_layer_spec
        return gpt_provider.GPTModelProvider(**settings, transformer_layer_spec=spec)
    from megatron.bridge.models.gpt.model_config import BridgeGPTModelConfig as Outer

    inner = Outer.transformer_config_class
    own = {f.name: settings.pop(f.name) for f in dataclasses.fields(inner) if f.name in settings}
    return Outer(transformer=inner(**own, transformer_impl="local"), **settings)


def whole_config(job):
    folder = {"train": "save", "resume": "load", "pretrained": "pretrained_checkpoint"}[job["do"]]
    saving = {folder: job["folder"], "async_save": False, "dist_ckpt_optim_fully_reshardable": True}
    schedule = config.SchedulerConfig(
        lr_decay_style="constant",
        start_weight_decay=jobs.DECAY,
        end_weight_decay=jobs.DECAY,
        **job.get("scheduler", {}),
    )
    schedule.lr_warmup_steps, schedule.lr_decay_steps, schedule.wd_incr_steps = 0, 400, 400
    return config.ConfigContainer(
        model=model_config(job),
        train=config.TrainingConfig(micro_batch_size=1, global_batch_size=jobs.BATCH),
        optimizer=config.OptimizerConfig(**jobs.OPTIMIZER),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=True),
        scheduler=schedule,
        dataset=None,
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(),
        checkpoint=config.CheckpointConfig(**saving | job.get("checkpoint", {})),
    )


def rebuild(job):
    settings, _ = model_load_save.load_model_config(job["folder"])
    sizes = [getattr(settings, f"{axis}_model_parallel_size") for axis in ("tensor", "pipeline")]
    assert sizes == [job.get("tp", 1), job.get("pp", 1)], f"run_config.yaml says {sizes}"
    model = model_load_save.build_and_load_model(job["folder"], settings, use_cpu_init=True)
    jobs.report(job, model)


def build(whole):
    if isinstance(whole.model, gpt_provider.GPTModelProvider):
        return whole.model.provide_distributed_model(whole.ddp, use_cpu_initialization=True)
    groups = model_load_save._get_or_initialize_pg_collection(whole.model)
    return model_load_save.build_distributed_models(whole.model, groups, ddp_config=whole.ddp)


def run(job):
    if job["do"] == "rebuild":
        return rebuild(job)
    state = GlobalState()
    state.cfg = whole = whole_config(job)
    for part in (whole.model, whole.ddp, whole.optimizer):
        part.finalize()
    init_num_microbatches_calculator(
        rank=0,
        rampup_batch_size=None,
        global_batch_size=jobs.BATCH,
        micro_batch_size=1,
        data_parallel_size=job.get("ep", 1),
    )
    model = build(whole)
    optimizer, schedule = optim.setup_optimizer(whole.optimizer, whole.scheduler, model, True)
    if job["do"] == "train":
        jobs.first_step(model, optimizer, schedule)
        state.train_state.step, state.train_state.consumed_train_samples = 1, jobs.BATCH
        checkpointing.save_checkpoint(state, model, optimizer, schedule, 0)
    else:
        checkpointing.load_checkpoint(state, model, optimizer, schedule)
    counters = state.train_state
    return jobs.report(
        job, model, optimizer, step=counters.step, samples=counters.consumed_train_samples
    )


if __name__ == "__main__":
    jobs.run_jobs(run)
