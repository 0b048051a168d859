"""python nemo_restore.py JOBS.json

NeMo 2's own context and checkpoint I/O. trainer_jobs.py describes the jobs. `train` saves a
TrainerContext and the weights. `resume` builds the model from the folder's context alone, which
must give the job's sizes in io.json, for the model and for the strategy, and in model.yaml.
Lightning's loop does not run: the state dicts are put together here, as its strategy does.
"""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import trainer_jobs as jobs
import yaml

jobs.prepare(
    *["transformer_engine", "modelopt", "datasets", "wget", "sklearn", "onnx", "tensorboard"]
)
jobs.skip_init(
    "nemo.core",
    "nemo.collections.llm",
    "nemo.collections.llm.gpt",
    "nemo.collections.llm.gpt.model",
)
sys.modules["nemo.lightning.callback_group"] = MagicMock()  # Telemetry.
jobs.skip_init("nemo_run", "nemo_run.core", "nemo_run.core.serialization")

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from nemo import lightning
from nemo.collections.llm.gpt.model import base
from nemo.lightning import _strategy_lib, io

io.pl._fix_tensors_device = lambda state: state

SIZES = ["tensor_model_parallel_size", "pipeline_model_parallel_size"]
METADATA = {"distrib_optim_sharding_type": "fully_reshardable"}


def new_context(job):
    settings = jobs.gpt_settings(job)
    sizes = {name: settings.pop(name) for name in SIZES}
    strategy = lightning.MegatronStrategy(**sizes, pipeline_dtype=settings["pipeline_dtype"])
    model = base.GPTModel(base.GPTConfig(**settings, transformer_layer_spec=base.local_layer_spec))
    _strategy_lib.set_model_parallel_attributes(model, strategy.parallelism)
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=job.get("tp", 1) * job.get("pp", 1),
        logger=False,
    )
    return io.TrainerContext(model=model, trainer=trainer, extra={})


def saved_model(job, folder):
    context = io.load_context(folder / "context", build=False)
    listed = yaml.safe_load((folder / "context/model.yaml").read_text())["config"]
    wanted = [job.get("tp", 1), job.get("pp", 1)]
    assert [listed[name] for name in SIZES] == wanted
    for part in (context.model.config, context.trainer.strategy):
        assert [getattr(part, name) for name in SIZES] == wanted
    return io.load_context(folder / "context", subpath="model")


def run(job):
    folder, files = Path(job["folder"]), io.pl.MegatronCheckpointIO(parallel_save=False)
    context = new_context(job) if job["do"] == "train" else None
    config = (context.model if context else saved_model(job, folder)).config
    gpt = config.configure_model(None).bfloat16()
    sharing = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = [DistributedDataParallel(config, sharing, gpt)]
    optimizer = get_megatron_optimizer(OptimizerConfig(**jobs.OPTIMIZER), model)
    for group in optimizer.param_groups:  # As Megatron's schedule does, which NeMo lacks.
        group["weight_decay"] = jobs.DECAY * group["wd_mult"]

    def state(**how):
        weights = gpt.sharded_state_dict("module.")
        saved = optimizer.sharded_state_dict(weights, metadata=METADATA, **how)
        return {"state_dict": weights, "optimizer": [saved]}

    if context:
        jobs.first_step(model, optimizer, MagicMock())
        whole = state() | {"global_step": 1, "epoch": 0, "optimizer_states": {}}
        files.save_checkpoint(whole, folder, {"content_metadata": METADATA})
        if jobs.torch.distributed.get_rank() == 0:
            context.io_dump(folder / "context", yaml_attrs=["model"])
    else:
        assert files.load_content_metadata(folder).items() >= METADATA.items()
        whole = files.load_checkpoint(folder, state(is_loading=True))
        weights = {key.removeprefix("module."): value for key, value in whole["state_dict"].items()}
        gpt.load_state_dict(weights, strict=False)  # output_layer._extra_state is never stored.
        optimizer.load_state_dict(whole["optimizer"][0])
    jobs.report(job, model, optimizer, step=whole.get("global_step"))


if __name__ == "__main__":
    jobs.run_jobs(run)
