"""python titan_resume.py JOBS.json

Runs torchtitan's own models, optimizer, schedule, state-dict adapters and CheckpointManager on one
CPU rank. Releases from 0.1.0 to 0.4.0 are known. Each job has a `config` (a Hugging Face one,
with a hidden size of 256 and 2,048 tokens), and a folder `out`.

A job with no `advice` starts from weights that depend only on their Hugging Face names, takes two
steps and saves out/step-2. It leaves the weights in start, saved and next.safetensors: before any
step, as saved, and one step later. They are named by the adapter, which 0.1.0 lacks.

A job with `advice`, the flags or the Python that reshard printed, loads as that says. It leaves
saved.safetensors, next.safetensors and progress.json. With `has_loader` false, its manager is
given no dataloader.

A gradient is a function of its own element, so all releases and frameworks train alike.
Prints `ok` or `FAIL` for each job.
"""

import dataclasses
import importlib
import inspect
import json
import shlex
import sys
import warnings
import zlib
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._dynamo  # It looks for optional packages, so it goes before the stand-ins.
import torch.distributed.pipelining
import torch.utils.flop_counter
from judging import StandIns, holds
from safetensors.torch import save_file

warnings.simplefilter("ignore")
StandIns("datasets", "grain", "triton", "wandb", "renderers", "attn_gym", "pyarrow", "tiktoken")
StandIns("requests", "urllib3")
sys.modules["torch.utils.tensorboard"] = MagicMock()
for newer in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(torch.distributed.pipelining).setdefault(newer, MagicMock)

RELEASE = version("torchtitan")[:3]
PEAK = 0.5
PACKAGES = {"llama": "llama3", "mistral": "llama3", "qwen3_moe": "qwen3"}
ADAPTERS = {"llama3": "Llama3", "qwen3": "Qwen3", "deepseek_v3": "DeepSeekV3"}


def titan(name):
    return importlib.import_module(f"torchtitan.{name}")


class Values:
    """Stands for the trainer or the dataloader, with the keys that they save."""

    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, values):
        self.values = values


def sizes_of(config):
    """The config's sizes, by the names of torchtitan's model arguments."""
    names = {
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "inter_dim": "intermediate_size",
        "dense_hidden_dim": "intermediate_size",
        "moe_inter_dim": "moe_intermediate_size",
        "moe_hidden_dim": "moe_intermediate_size",
        "num_experts": "n_routed_experts",
        "num_shared_experts": "n_shared_experts",
        "n_dense_layers": "first_k_dense_replace",
        "enable_weight_tying": "tie_word_embeddings",
        "top_k": "num_experts_per_tok",
    }
    sizes = config | {own: config[name] for own, name in names.items() if name in config}
    return sizes | {"q_lora_rank": config.get("q_lora_rank") or 0}


def with_sizes(kind, sizes, **more):
    fields = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in sizes.items() if name in fields}, **more)


def model_before_0_3(package, sizes):
    module = titan(f"models.{package}")
    if package == "llama3":
        shape = with_sizes(module.TransformerModelArgs, sizes, max_seq_len=16)
        return shape, module.Transformer(shape)
    experts = with_sizes(titan("models.moe").MoEArgs, {"num_shared_experts": 0} | sizes)
    more = {"moe_enabled": "num_experts" in sizes} if package == "qwen3" else {}
    kind = ADAPTERS[package]
    arguments = getattr(module, f"{kind}ModelArgs")
    shape = with_sizes(arguments, sizes, max_seq_len=16, moe_args=experts, **more)
    shape.moe_impl = "standard"  # The trainer adds this from its own config.
    model = getattr(module, f"{kind}Model")(shape)
    if getattr(shape, "enable_weight_tying", False):  # As its parallelize function does.
        model.output.weight = model.tok_embeddings.weight
    return shape, model


def model_since_0_3(package, sizes):
    """The debug flavor, with the layers that its builder makes for our sizes."""
    module = titan(f"models.{package}" + ("" if RELEASE == "0.3" else ".flavors"))

    def resized(build):
        def sized(**given):
            keys = sizes.keys() & {*given, *inspect.signature(build).parameters}
            return build(**given | {key: sizes[key] for key in keys})

        return sized

    for name, build in list(vars(module).items()):
        if name.startswith("_build_") and name.endswith("_layers") and "mtp" not in name:
            setattr(module, name, resized(build))
    flavor = "debugmodel_moe" if sizes["model_type"] == "qwen3_moe" else "debugmodel"
    more = {"attn_backend": "flex"}
    if count := sizes.get("num_nextn_predict_layers"):
        more["num_mtp_layers"] = count
    if RELEASE == "0.3":
        shape = module.model_registry(flavor, **more).model
    else:
        parallelism = titan("config.parallelism").ParallelismConfig()
        shape = module.build_model_config(flavor, parallelism=parallelism, seq_len=16, **more)
    shape.enable_weight_tying = sizes["enable_weight_tying"]
    return shape, shape.build()


def parsed(kind, advice):
    """A section of the trainer's config, from the flags as its own parser takes them."""
    import tyro

    section = dataclasses.make_dataclass(
        "Job", [("checkpoint", kind, dataclasses.field(default_factory=kind))]
    )
    manager = titan("config_manager" if RELEASE == "0.1" else "config.manager")
    manager.ConfigManager()
    registry = manager.custom_registry
    return tyro.cli(section, args=shlex.split(advice), registry=registry).checkpoint


def parts_of_0_1(model, adapter, states, advice, folder):
    config = titan("config_manager").JobConfig()
    config.checkpoint = parsed(type(config.checkpoint), advice or "--checkpoint.enable_checkpoint")
    config.checkpoint.interval, config.checkpoint.keep_latest_k = 1, 0
    config.job.dump_folder, config.checkpoint.folder = "", folder
    config.optimizer.lr, config.optimizer.implementation = PEAK, "for-loop"
    config.training.steps, tolerance = 1000, SimpleNamespace(enabled=False)
    optimizers = titan("components.optimizer").build_optimizers([model], config, tolerance)
    schedules = titan("components.lr_scheduler").build_lr_schedulers(optimizers, config)
    manager = titan("components.checkpoint").CheckpointManager(
        states.pop("dataloader"), [model], optimizers, schedules, states, config, tolerance
    )
    return optimizers, schedules, manager


def parts_of_0_2(model, adapter, states, advice, folder):
    config = titan("config.job_config")
    own = parsed(config.Checkpoint, advice or "--checkpoint.enable")
    own.folder, own.interval, own.keep_latest_k = folder, 1, 0
    adam = config.Optimizer(lr=PEAK, implementation="for-loop")
    optimizers = titan("components.optimizer").build_optimizers([model], adam, None)
    build = titan("components.lr_scheduler").build_lr_schedulers
    schedules = build(optimizers, config.LRScheduler(), 1000)
    manager = titan("components.checkpoint").CheckpointManager(
        states.pop("dataloader"), [model], optimizers, schedules, states, own, adapter
    )
    return optimizers, schedules, manager


def parts_of_0_3(model, adapter, states, advice, folder):
    kind, optim = titan("components.checkpointer").CheckpointManager, titan("components.optimizer")
    own = parsed(kind.Config, advice or "--checkpoint.enable")
    own.folder, own.interval, own.keep_latest_k = folder, 1, 0
    adam = dataclasses.replace(optim.default_adamw(PEAK), implementation="for-loop")
    optimizers = adam.build(model_parts=[model])
    schedule = optim.LRSchedulersContainer.Config()
    schedules = schedule.build(optimizers=optimizers, training_steps=1000)
    manager = own.build(
        dataloader=states.pop("dataloader"),
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedules,
        states=states,
        sd_adapter=adapter,
    )
    return optimizers, schedules, manager


def parts_of_0_4(model, adapter, states, advice, folder):
    kind, optim = titan("components.checkpointer").CheckpointManager, titan("components.optim")
    recipe = SimpleNamespace(checkpointer=kind.Config())
    exec(advice or "", {"config": recipe, "CheckpointManager": kind})
    own = dataclasses.replace(recipe.checkpointer, folder=folder, interval=1, keep_latest_k=0)
    adam = optim.optimizer.AdamW.Config(pattern=".*", lr=PEAK, fused=False)
    optimizers = optim.OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedule = optim.LRSchedulersContainer.Config()
    schedules = schedule.build(optimizers=optimizers, training_steps=1000)
    manager = own.build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedules,
        ema=None,
        extra_states=states,
        sd_adapter=adapter,
    )
    return optimizers, schedules, manager


class Run:
    def __init__(self, config, out, advice, has_loader):
        package = PACKAGES.get(config["model_type"], config["model_type"])
        build = model_before_0_3 if RELEASE < "0.3" else model_since_0_3
        shape, self.model = build(package, sizes_of(config))
        self.out, self.adapter = out, None
        if RELEASE != "0.1":
            module = titan(f"models.{package}{'.model' * (RELEASE == '0.2')}.state_dict_adapter")
            self.adapter = getattr(module, f"{ADAPTERS[package]}StateDictAdapter")(shape, None)
        self.trainer = Values(step=0, **({} if RELEASE == "0.1" else {"ntokens_seen": 0}))
        self.loader = Values(dp_rank_0=b"", world_size=1)
        states = {"train_state": self.trainer, "dataloader": self.loader if has_loader else None}
        parts = globals()[f"parts_of_{RELEASE.replace('.', '_')}"]
        folder = str(out / "unused" if advice else out)
        self.optimizers, self.schedules, self.manager = parts(
            self.model, self.adapter, states, advice, folder
        )

    def weights(self):
        own = {n: t for n, t in self.model.state_dict().items() if n != "freqs_cis"}
        named = self.adapter.to_hf(own) if self.adapter else own
        return {name: tensor.contiguous().clone() for name, tensor in named.items()}

    def fill(self):
        named = {
            name: tensor.normal_(0, 0.1, generator=torch.manual_seed(zlib.crc32(name.encode())))
            for name, tensor in self.weights().items()
        }
        self.model.load_state_dict(self.adapter.from_hf(named) if self.adapter else named, False)

    def step(self):
        self.trainer.values["step"] += 1
        for parameter in self.model.parameters():
            parameter.grad = (parameter * parameter * 8 - parameter).detach()
        self.optimizers.step()
        self.optimizers.zero_grad()
        self.schedules.step()

    def leave(self, name):
        save_file(self.weights(), self.out / f"{name}.safetensors", {"format": "pt"})


def judge(rank, ranks, store, job):
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    out = Path(job["out"])
    out.mkdir(parents=True)
    run = Run(job["config"], out, job.get("advice"), job.get("has_loader", True))
    if "advice" in job:
        assert run.manager.load(), "nothing was loaded"
    else:
        run.fill()
        run.leave("start")
        run.step()
        run.step()
        run.loader.values["dp_rank_0"] = b"two batches"
        run.manager.save(2)
    run.leave("saved")
    run.step()
    run.leave("next")
    progress = {
        "step": run.trainer.values["step"],
        "lr": next(iter(run.optimizers)).param_groups[0]["lr"],
        "data": run.loader.values["dp_rank_0"].decode(),
    }
    (out / "progress.json").write_text(json.dumps(progress))


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    for kind in {job["config"]["model_type"] for job in jobs}:  # Once, before the forks.
        titan(f"models.{PACKAGES.get(kind, kind)}")
    titan("components.checkpoint" if RELEASE < "0.3" else "components.checkpointer")
    verdicts = [holds(job["out"], 1, judge, job) for job in jobs]
    sys.exit(not all(verdicts))
