"""python megatron_resume.py JOBS.json

Runs Megatron jobs on the CPU, and prints `ok NAME` or `FAIL NAME: why` for each. A job is

    {"name": ..., "config": a Hugging Face config, "out": a folder, "flags": [...], "ranks": 1}

With `--load` among its flags, it saves the weights as loaded in `out`/loaded.safetensors. With
`--save`, it trains from random weights, saves a checkpoint, and puts the true weights and optimizer
state beside that. Either way it then takes one more step, and saves `out`/stepped.safetensors.
All have Hugging Face's names. The gradient of a step is sin(7 * weight), which is the same in any
packing. The rest of the command line is that of tests/corpus/make/make_megatron.py, with a learning
rate of 0.5 and Megatron's own vocabulary multiple, so that a result must bring its own.

"keeps_state": true also saves the optimizer's state as loaded, in loaded_optimizer.safetensors.
"te_order": true lists the parameters as Transformer Engine's layers with grouped experts do.

Where `megatron.training` can be imported (wheels from 0.17 on, or a Megatron-LM source tree on
PYTHONPATH), its own parser, load_checkpoint and save_checkpoint are the judges. Older wheels lack
them. There megatron.core loads and saves the model, the optimizer and the schedule, and `Restated`
asks of the common state what that release's trainer asks.
"""

import argparse
import functools
import importlib.util
import inspect
import json
import sys
import warnings
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from tests.corpus.make import make_megatron as cpu
from tests.oracles.judging import FORK, holds
from tests.oracles.megatron_logits import build

OWN_FLAGS = ["--lr", "0.5", "--make-vocab-size-divisible-by", "128"]
STEPS, BATCH, SAMPLES = 2, 4, 400


def parse(flags):
    """The flags that decide what is loaded. Any other is an error."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("load", "save", "transformer-impl"):
        parser.add_argument(f"--{name}")
    for name in ("tensor-model", "pipeline-model", "expert-model"):
        parser.add_argument(f"--{name}-parallel-size", type=int, default=1)
    for name, default in (("lr", None), ("min-lr", 0.0), ("weight-decay", 0.01)):
        parser.add_argument(f"--{name}", type=float, default=default)
    for name in ("no-load-optim", "no-load-rng", "no-save-rng", "use-distributed-optimizer"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--override-opt_param-scheduler", action="store_true")
    parser.add_argument("--dist-ckpt-optim-fully-reshardable", action="store_true")
    parser.add_argument("--singleton-local-shards", action="store_true")  # Only the API has it.
    parser.add_argument("--make-vocab-size-divisible-by", type=int)
    return parser.parse_args(flags)


class Trainer:
    """Megatron-LM's own."""

    def __init__(self, config, flags, rank, ranks, store):
        from megatron.core.enums import ModelType
        from megatron.training import global_vars, training

        real = global_vars.set_global_variables
        if "cfg_container" in inspect.signature(real).parameters:
            from megatron.training.argument_utils import pretrain_cfg_container_from_args

            def set_globals(args, **options):
                args.vocab_size, args.padded_vocab_size = config["vocab_size"], padded(config, args)
                real(args, pretrain_cfg_container_from_args(args), **options)

            global_vars.set_global_variables = set_globals
        scratch = Path(store.removeprefix("file://")).parent
        flags = ["--exit-on-missing-checkpoint" if "--load" in flags else "--no-one-logger", *flags]
        self.args = cpu.start({"config": config, "world": ranks, "flags": ""}, rank, scratch, flags)
        self.model, self.optimizer, self.schedule = training.setup_model_and_optimizer(
            model_provider_func=cpu.provide_model, model_type=ModelType.encoder_or_decoder
        )

    def save(self):
        from megatron.training import checkpointing

        checkpointing.save_checkpoint(STEPS, self.model, self.optimizer, self.schedule, 0)


class Restated:
    """What the trainer of a release before 0.17 does with megatron.core."""

    def __init__(self, config, flags, rank, ranks, store):
        from megatron.core import __version__, distributed, mpu, optimizer
        from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
        from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

        self.minor, args = int(__version__.split(".")[1]), parse(flags)
        sizes = {name: n for name, n in vars(args).items() if name.endswith("parallel_size")}
        CudaRNGStatesTracker.fork = lambda *a, **k: torch.no_grad()
        dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
        mpu.initialize_model_parallel(**sizes)
        self.gpt = build({**config, "vocab_size": padded(config, args)}, **sizes)
        kind = {"use_distributed_optimizer": args.use_distributed_optimizer}
        settings = distributed.DistributedDataParallelConfig(**kind)
        self.model = [distributed.DistributedDataParallel(self.gpt.config, settings, self.gpt)]
        rates = {"lr": args.lr, "min_lr": args.min_lr, "weight_decay": args.weight_decay}
        settings = optimizer.OptimizerConfig(**rates, clip_grad=0, **kind)
        self.args, self.optimizer = args, optimizer.get_megatron_optimizer(settings, self.model)
        self.schedule = OptimizerParamScheduler(
            *(self.optimizer, 0.0, args.lr, args.min_lr, 0, SAMPLES, "linear"),
            *(args.weight_decay, args.weight_decay, SAMPLES, "constant"),
            *(False, args.override_opt_param_scheduler),
        )
        if args.load:
            self.load(Path(args.load))

    def load(self, folder):
        from megatron.core import dist_checkpointing

        step = (folder / "latest_checkpointed_iteration.txt").read_text()
        path = str(folder / (step if step == "release" else f"iter_{int(step):07d}"))
        common = dist_checkpointing.load_common_state_dict(path)
        saved = common["args"] if self.minor < 16 else common.get("args")
        if saved is not None:
            self.compare(saved, common)
        resumes = step != "release"
        assert not resumes or self.args.no_load_rng, "this job has no RNG state to load"
        resumes = resumes and not self.args.no_load_optim
        is_parallel = getattr(saved, "ckpt_fully_parallel_save", False)
        layout = "fully_sharded_model_space" if is_parallel else "dp_zero_gather_scatter"
        metadata = common.get("content_metadata") if self.minor >= 13 else None
        if metadata is None:
            metadata = {"distrib_optim_sharding_type": layout}
        state = dist_checkpointing.load(self.state(metadata, resumes, is_loading=True), path)
        self.gpt.load_state_dict(state["model"], strict=False)  # The output layer's extra state.
        if resumes:
            self.optimizer.load_state_dict(state["optimizer"])
            self.schedule.load_state_dict(state["opt_param_scheduler"])

    def compare(self, saved, common):
        for name in ("num_layers", "hidden_size", "num_attention_heads"):
            assert getattr(saved, name) == getattr(self.gpt.config, name), name
        assert getattr(saved, "add_position_embedding", True)
        axes = [f"{axis}_model_parallel_size" for axis in ("tensor", "pipeline")]
        is_same = [getattr(saved, a) for a in axes] == [getattr(self.args, a) for a in axes]
        asks_for_rerun = self.minor < 14 and is_same and "rerun_state_machine" in common
        assert not asks_for_rerun, "the trainer would ask for each rank's rerun state"

    def state(self, metadata, has_optimizer, is_loading):
        from megatron.core import mpu

        if self.minor >= 16:
            metadata = {**metadata, "dp_cp_group": mpu.get_data_parallel_group(True)}
        state = {"model": self.gpt.sharded_state_dict(metadata=metadata)}
        if has_optimizer:
            how = {"metadata": metadata}
            if self.minor < 13:
                how = {"sharding_type": metadata["distrib_optim_sharding_type"]}
            state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading, **how)
        return state

    def save(self):
        from megatron.core import dist_checkpointing

        layout = "fully_reshardable" if self.minor >= 15 else "fully_sharded_model_space"
        metadata = {"distrib_optim_sharding_type": layout}
        if self.minor >= 14:
            metadata["singleton_local_shards"] = self.args.singleton_local_shards
            metadata["chained_optim_avoid_prefix"] = True
        sizes = ("num_layers", "hidden_size", "num_attention_heads")
        fields = vars(self.args) | {name: getattr(self.gpt.config, name) for name in sizes}
        state = self.state(metadata, True, is_loading=False) | {
            "args": argparse.Namespace(**fields, ckpt_fully_parallel_save=True),
            "checkpoint_version": 3.0,
            "iteration": STEPS,
            "opt_param_scheduler": self.schedule.state_dict(),
        }
        folder = Path(self.args.save, f"iter_{STEPS:07d}")
        folder.mkdir(parents=True, exist_ok=True)
        dist.barrier()
        extra = {"content_metadata": metadata} if self.minor >= 13 else {}
        dist_checkpointing.save(state, str(folder), **extra)
        folder.with_name("latest_checkpointed_iteration.txt").write_text(str(STEPS))


def padded(config, args):
    unit = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
    return -(-config["vocab_size"] // unit) * unit


def step(job):
    for parameter in (p for chunk in job.model for p in chunk.parameters()):
        parameter.main_grad.copy_(torch.sin(7 * parameter.data))
    assert job.optimizer.step()[0]
    if getattr(job.args, "overlap_param_gather", False):  # The next forward pass would finish it.
        for chunk in job.model:
            chunk.start_param_sync(force_sync=True)
    job.schedule.step(BATCH)


def weights(job, config):
    held = [(*key, tensor.detach().clone()) for *key, tensor in cpu.local_tensors(job.model)]
    return cpu.to_hf(config, cpu.gather(held))


def run(rank, ranks, store, spec):
    def keep(name, tensors):
        if rank == 0:
            save_file(tensors, Path(spec["out"], f"{name}.safetensors"))

    Path(spec["out"]).mkdir(parents=True, exist_ok=True)
    config, flags = spec["config"], OWN_FLAGS + spec["flags"]
    if spec.get("te_order"):
        cpu.transformer_engine_order()
    job = (Trainer if has_trainer() else Restated)(config, flags, rank, ranks, store)
    if "--load" in flags:
        keep("loaded", weights(job, config))
        if spec.get("keeps_state"):
            keep("loaded_optimizer", cpu.live_optimizer(config, job.model, job.optimizer))
    else:
        for name, tp_rank, _, tensor in cpu.local_tensors(job.model):
            seed = torch.Generator().manual_seed(zlib.crc32(f"{name}{tp_rank}".encode()))
            tensor.data.copy_(torch.randn(tensor.shape, generator=seed))
        job.optimizer.reload_model_params()
        for _ in range(STEPS):
            step(job)
        job.save()
        keep("weights", weights(job, config))
        keep("optimizer", cpu.live_optimizer(config, job.model, job.optimizer))
    step(job)
    keep("stepped", weights(job, config))
    dist.barrier()


def has_trainer():
    return importlib.util.find_spec("megatron.training") is not None


def mend_torchs_adam():
    """Megatron is written for Transformer Engine's Adam, which keeps the step in its groups."""
    from megatron.core.optimizer import distrib_optimizer

    kind = distrib_optimizer.DistributedOptimizer
    if real := getattr(kind, "_set_main_param_and_optimizer_states", None):

        def set_states(self, parameter, tensors):
            group, position = self.model_param_group_index_map[parameter]
            state = self.optimizer.state[self.optimizer.param_groups[group]["params"][position]]
            state["step"] = state["step"].clone()
            real(self, parameter, {**tensors, "step": state["step"]})

        kind._set_main_param_and_optimizer_states = set_states
    distrib_optimizer.quantize_param_shard = lambda *a, **k: None
    real_init = kind.__init__

    def init(self, *args, **kwargs):  # One empty step creates the state that a checkpoint fills.
        real_init(self, *args, **kwargs)
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()

    kind.__init__ = init


def mend_old_writers():
    """Older releases predate torch's serialization_format, and spawn a process for a queue."""
    from torch.distributed.checkpoint.filesystem import SerializationFormat, _write_item

    name = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    if importlib.util.find_spec(name) is None:
        return
    filesystem_async = importlib.import_module(name)
    source = inspect.getsource(filesystem_async)
    if "_write_item" in source and "serialization_format" not in source:
        filesystem_async._write_item = functools.partial(
            _write_item, serialization_format=SerializationFormat.TORCH_SAVE
        )
    filesystem_async._get_write_results_queue = functools.cache(lambda *a: FORK.Manager().Queue())
    filesystem_async.get_write_results_queue = filesystem_async._get_write_results_queue


def prepare():
    cpu.cpu_patches()
    stream = type("Stream", (MagicMock,), {"__init__": lambda s, *a, **k: MagicMock.__init__(s)})
    torch.cuda.Stream = torch.cuda.Event = stream  # Annotations use them as classes.
    torch.cuda.is_current_stream_capturing = lambda: False
    warnings.warn = lambda *a, **k: None  # 0.21 passes an argument of Python 3.12.
    numpy.product = numpy.prod  # 0.12 predates NumPy 2.
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.transformer.moe import moe_utils

    on_cpu = {"device": lambda *a: torch.device("cpu")}
    rotary_pos_embedding.torch = SimpleNamespace(**vars(torch) | on_cpu)
    moe_utils.te_general_gemm = None
    mend_torchs_adam()
    mend_old_writers()
    if has_trainer():
        from megatron.training import checkpointing, training  # noqa: F401

        cpu.no_transformer_engine_patches("")
        checkpointing.fix_fp8_params_lose_precision_when_loading_dist_ckpt = lambda *a: None
        checkpointing.get_tokenizer = lambda: None  # 0.20 and later save its files.


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    prepare()
    jobs = json.loads(Path(sys.argv[1]).read_text())
    verdicts = [holds(job["name"], job.get("ranks", 1), run, job) for job in jobs]
    sys.exit(not all(verdicts))
