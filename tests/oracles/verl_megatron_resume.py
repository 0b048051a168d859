"""python verl_megatron_resume.py JOBS.json

verl's own MegatronCheckpointManager. trainer_jobs.py describes the jobs. A job's `folder` is the
run's, in which verl's own code finds the step. `sharded` is verl's `use_dist_checkpointing`, and
`contents` its `save_contents` and `load_contents`. With `own_schedule` it loads no schedule.
`Exporter` stands in for mbridge, which moves weights between Megatron and safetensors.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import trainer_jobs as jobs
from safetensors.torch import load_file, save_file

jobs.prepare("transformer_engine", "ray", "tensordict", "codetiming", "pandas", "datasets")
jobs.skip_init("verl", "verl.utils", "verl.utils.checkpoint", "verl.models", "verl.models.mcore")
sys.modules["verl.workers.config"] = MagicMock()

from megatron.core import mpu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import TransformerConfig
from omegaconf import OmegaConf
from transformers import AutoConfig
from verl.utils.checkpoint import megatron_checkpoint_manager
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

megatron_checkpoint_manager.get_weight_saver = MagicMock()
torch.serialization.add_safe_globals = MagicMock()  # verl adds a class of a stand-in.


class Exporter:
    def __init__(self, job):
        self.job = job

    def save_weights(self, models, weights_path):
        weights = jobs.whole_weights(self.job, models)
        if torch.distributed.get_rank() == 0:
            save_file(weights, Path(weights_path, "model.safetensors"), {"format": "pt"})

    def load_weights(self, models, weights_path):
        """Number the elements of all ranks, and see where an export would put each."""
        own, stride = list(jobs.cpu.local_tensors(models)), 1 << 20
        names = sorted(set(jobs.cpu.gather([(name, rank) for name, rank, _, _ in own])))

        def numbers(name, rank, tensor):
            first = names.index((name, rank)) * stride
            return torch.arange(first, first + tensor.numel()).view(tensor.shape)

        pieces = jobs.cpu.gather([(n, r, axis, numbers(n, r, t)) for n, r, axis, t in own])
        saved = {
            k: v for f in Path(weights_path).glob("*.safetensors") for k, v in load_file(f).items()
        }
        values = torch.zeros(len(names) * stride, dtype=torch.bfloat16)
        for name, places in jobs.cpu.to_hf(self.job["config"], pieces).items():
            values[places] = saved[name]
        for name, rank, _, tensor in own:
            tensor.data.copy_(values[numbers(name, rank, tensor)])


def build(job, settings):
    c = job["config"]
    model = GPTModel(
        settings,
        get_gpt_decoder_block_spec(settings, False, normalization="RMSNorm"),
        c["vocab_size"],
        c["max_position_embeddings"],
        mpu.is_pipeline_first_stage(),
        mpu.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=c["tie_word_embeddings"],
        position_embedding_type="rope",
    ).bfloat16()
    sharing = DistributedDataParallelConfig(use_distributed_optimizer=True)
    return [DistributedDataParallel(settings, sharing, model)]


def run(job):
    settings = TransformerConfig(**jobs.model_settings(job))
    model = build(job, settings)
    optimizer = get_megatron_optimizer(OptimizerConfig(**jobs.OPTIMIZER), model)
    rate, decay = jobs.RATE, jobs.DECAY
    schedule = OptimizerParamScheduler(
        optimizer, 0.0, rate, 0.0, 0, 400, "constant", decay, decay, 400, "constant"
    )
    engine = {
        "dist_ckpt_optim_fully_reshardable": True,
        "distrib_optim_fully_reshardable_mem_efficient": False,
    }
    contents = job.get("contents", ["model", "optimizer", "extra"])
    saving = {"save_contents": contents, "load_contents": contents, "async_save": False}
    manager = megatron_checkpoint_manager.MegatronCheckpointManager(
        config=OmegaConf.create({"model": {"path": ""}, "megatron": engine}),
        checkpoint_config=OmegaConf.create(saving),
        model_config=None,
        transformer_config=settings,
        role="actor",
        model=model,
        arch=job["config"]["architectures"][0],
        hf_config=AutoConfig.for_model(**job["config"]),
        param_dtype=torch.bfloat16,
        share_embeddings_and_output_weights=job["config"]["tie_word_embeddings"],
        processing_class=SimpleNamespace(save_pretrained=lambda folder: None),
        optimizer=optimizer,
        optimizer_scheduler=schedule,
        use_distributed_optimizer=True,
        use_checkpoint_opt_param_scheduler=not job.get("own_schedule"),
        use_dist_checkpointing=job["sharded"],
        bridge=None if job["sharded"] else Exporter(job),
    )
    if job["do"] == "train":
        jobs.first_step(model, optimizer, schedule)
        manager.save_checkpoint(f"{job['folder']}/global_step_1/actor", global_step=1)
        Path(job["folder"], "latest_checkpointed_iteration.txt").write_text("1")  # As its trainer.
    else:
        # From 0.9 on, one call cannot load both sharded weights and named state, even its own.
        is_apart = job["sharded"] and hasattr(manager, "MANIFEST_SCHEMA_VERSION")
        for loaded in (contents[:1], contents[1:]) if is_apart else [contents]:
            manager.checkpoint_config.load_contents = manager.checkpoint_load_contents = loaded
            manager.load_checkpoint(f"{find_latest_ckpt_path(job['folder'])}/actor")
    if "optimizer" not in contents:
        optimizer = None
    jobs.report(job, model, optimizer, samples=schedule.num_steps)


if __name__ == "__main__":
    jobs.run_jobs(run)
