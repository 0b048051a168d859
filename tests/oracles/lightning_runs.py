"""Runs the real Lightning on CPU ranks: python lightning_runs.py save|load FOLDER

It prints `ok NAME` or `FAIL NAME: why` for each run.

`save` trains for two of four steps under each strategy, and leaves in FOLDER/NAME the strategy's
own `saved.ckpt`, the `outputs.pt` of the model then and at the end, and `theirs.pt`, which
Lightning's own tool made of the checkpoint. `load` takes the `one.ckpt` and `back.ckpt` beside them.
"""

import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
warnings.simplefilter("ignore")
os.environ.update(DS_ACCELERATOR="cpu")

from tests.oracles import judging  # isort: skip

import deepspeed
import ema_pytorch
import lightning
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabric_strategies
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.utilities.consolidate_checkpoint import _format_checkpoint
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from torch import nn
from torch.distributed import fsdp

SAVED_STEP, STEPS = 2, 4
INPUTS = torch.linspace(-1, 1, 24).reshape(4, 6).sin()

# Lightning allows these strategies only on GPUs, but what they save does not depend on one.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
strategies.deepspeed.CUDAAccelerator = CPUAccelerator
strategies.deepspeed._validate_device_index_selection = lambda devices: None
_initialize = deepspeed.initialize
deepspeed.initialize = lambda args, **options: _initialize(**options)  # A CPU has no index.
torch.cpu.current_device = lambda: torch.device("cpu")
for config in (fsdp.api.StateDictConfig, fsdp.api.OptimStateDictConfig):
    for kind in (config, *config.__subclasses__()):
        kind.offload_to_cpu = property(lambda _: False, lambda *_: None)  # It would crash.
_wrap = fsdp.FullyShardedDataParallel.__init__
fsdp.FullyShardedDataParallel.__init__ = lambda self, *arguments, **options: _wrap(
    self, *arguments, **options | {"device_id": torch.device("cpu")}
)


class CpuFsdp(strategies.FSDPStrategy):
    """The Trainer refuses the class itself without a GPU."""


class CpuFabricFsdp(fabric_strategies.FSDPStrategy):
    """So does Fabric."""


class Forked(LightningEnvironment):
    creates_processes_externally = True

    def __init__(self):
        super().__init__()
        self.set_global_rank(dist.get_rank())
        self.set_world_size(dist.get_world_size())


def network(width):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3))


class Module(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(width)

    def configure_model(self):
        if self._trainer and isinstance(self.trainer.strategy, strategies.ModelParallelStrategy):
            fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return self(INPUTS).sub(1).square().mean()

    def train_dataloader(self):
        return [0]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7)]


class Averaging(Module):
    def __init__(self, width):
        super().__init__(width)
        self.ema = ema_pytorch.EMA(self.net, beta=0.9, update_after_step=0, update_every=1)

    def on_train_batch_end(self, *_):
        self.ema.update()


class Recorder(lightning.Callback):
    """Saves after SAVED_STEP, if it has a path, and keeps the outputs after each step."""

    def __init__(self, path=None):
        self.path, self.outputs = path, {}

    def on_train_epoch_end(self, trainer, module):
        self.outputs[trainer.global_step] = trainer.strategy.model(INPUTS).detach()
        for part in module.modules():
            if isinstance(part, fsdp.FSDPModule):
                part.reshard()


class Saver(callbacks.ModelCheckpoint):
    def __init__(self, folder):
        super().__init__(folder, "saved", every_n_epochs=SAVED_STEP)

    def on_train_epoch_end(self, trainer, module):
        if trainer.global_step == SAVED_STEP:
            super().on_train_epoch_end(trainer, module)


def zero(stage):
    config = {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    return strategies.DeepSpeedStrategy(config=config | {"train_micro_batch_size_per_gpu": 1})


STRATEGIES = {
    "fsdp": lambda: CpuFsdp(state_dict_type="sharded"),
    "model-parallel": lambda: strategies.ModelParallelStrategy(2, 1),
    "zero2": lambda: zero(2),
    "zero3": lambda: zero(3),
}
FABRIC_STRATEGIES = {
    "fabric-fsdp": lambda: CpuFabricFsdp(state_dict_type="sharded"),
    "fabric-model-parallel": lambda: fabric_strategies.ModelParallelStrategy(
        lambda model, mesh: fsdp.fully_shard(model, mesh=mesh["data_parallel"]), 2, 1
    ),
}


def join(rank, ranks, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    os.environ["MASTER_PORT"] = "1"  # Lightning wants one, but the group exists already.
    return {"accelerator": "cpu", "devices": ranks, "plugins": [Forked()]}


def fit(module, where, extra=(), resume=None):
    recorder = Recorder()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, Saver) for callback in extra)
    trainer = lightning.Trainer(
        max_epochs=STEPS, callbacks=[recorder, *extra], enable_checkpointing=saves, **quiet, **where
    )
    trainer.fit(module, ckpt_path=resume)
    return recorder.outputs


def save_trainer(rank, ranks, store, folder):
    where = join(rank, ranks, store) | {"strategy": STRATEGIES[folder.name]()}
    torch.manual_seed(0)
    outputs = fit(Module(5), where, [Saver(folder)])
    if rank:
        return
    torch.save(outputs, folder / "outputs.pt")
    if folder.name.startswith("zero"):
        convert_zero_checkpoint_to_fp32_state_dict(folder / "saved.ckpt", folder / "theirs.pt")
        return
    tree = _load_distributed_checkpoint(folder / "saved.ckpt")
    if "model" not in tree:  # The tool knows only FSDP's key.
        tree["model"] = tree.pop("state_dict")
    torch.save(_format_checkpoint(tree), folder / "theirs.pt")


def resume_trainer(rank, ranks, store, folder, file, strategy):
    where = {"accelerator": "cpu", "devices": 1}
    if strategy:
        where = join(rank, ranks, store) | {"strategy": STRATEGIES[strategy]()}
    expected = torch.load(folder / "outputs.pt")
    if not strategy:
        loaded = Module.load_from_checkpoint(folder / file, weights_only=False)
        torch.testing.assert_close(loaded(INPUTS), expected[SAVED_STEP])
    outputs = fit(Module(5), where, resume=folder / file)
    assert list(outputs) == list(range(SAVED_STEP + 1, STEPS + 1)), list(outputs)
    torch.testing.assert_close(outputs[STEPS], expected[STEPS])


def load_weights(rank, ranks, store, folder):
    loaded = Module.load_from_checkpoint(folder / "weights.ckpt")
    torch.testing.assert_close(loaded(INPUTS), torch.load(folder / "outputs.pt")[SAVED_STEP])


def run_fabric(rank, ranks, store, folder, resume=None):
    fabric = lightning.Fabric(strategy=FABRIC_STRATEGIES[folder.name](), **join(rank, ranks, store))
    fabric.launch()
    torch.manual_seed(bool(resume))
    model = fabric.setup_module(network(5))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.05))
    state = {"net": model, "adam": optimizer, "step": 0, "notes": {"seen": {}, "best": [1.5]}}
    if resume:
        fabric.load(folder / resume, state)
        assert state["step"] == SAVED_STEP
    while state["step"] < STEPS:
        fabric.backward(model(INPUTS).sub(1).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        if state["step"] == SAVED_STEP:
            fabric.save(folder / "saved.ckpt", state)
    outputs = model(INPUTS).detach()
    if resume:
        torch.testing.assert_close(outputs, torch.load(folder / "outputs.pt"))
    elif rank == 0:
        torch.save(outputs, folder / "outputs.pt")
        torch.save(_load_distributed_checkpoint(folder / "saved.ckpt"), folder / "theirs.pt")


def save_averages(rank, ranks, store, folder):
    """One file with ema-pytorch in the module, and one with Lightning's own callback."""
    where = {"accelerator": "cpu", "devices": 1, "enable_checkpointing": False, "logger": False}
    module, trainer = Averaging(5), lightning.Trainer(max_epochs=STEPS, **where)
    trainer.fit(module)
    trainer.save_checkpoint(folder / "in-module.ckpt")
    outputs = {"ema": module.ema(INPUTS), "online": module(INPUTS)}
    average = callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, device="cpu")
    trainer = lightning.Trainer(max_epochs=STEPS, callbacks=[average], **where)
    trainer.fit(Module(5))
    trainer.save_checkpoint(folder / "in-callback.ckpt")
    torch.save(outputs | {"swa": average._average_model(INPUTS)}, folder / "outputs.pt")


def load_averages(rank, ranks, store, folder):
    expected = torch.load(folder / "outputs.pt")
    assert not torch.allclose(expected["ema"], expected["online"])
    for name, model in (("ema", network(5)), ("swa", Module(5))):
        model.load_state_dict(torch.load(folder / f"{name}.pt"))
        assert torch.equal(model(INPUTS), expected[name])


def save(root):
    for name in STRATEGIES:
        judging.holds(name, 2, save_trainer, root / name)
    for name in FABRIC_STRATEGIES:
        judging.holds(name, 2, run_fabric, root / name)
    judging.holds("averages", 1, save_averages, root / "averages")


def load(root):
    for name in STRATEGIES:
        judging.holds(f"{name} alone", 1, resume_trainer, root / name, "one.ckpt", None)
        judging.holds(f"{name} weights", 1, load_weights, root / name)
        if not name.startswith("zero"):
            for file in ("one.ckpt", "back.ckpt"):
                judging.holds(f"{name} {file}", 2, resume_trainer, root / name, file, name)
    for name in FABRIC_STRATEGIES:
        for file in ("one.ckpt", "back.ckpt"):
            judging.holds(f"{name} {file}", 2, run_fabric, root / name, file)
    judging.holds("averages", 1, load_averages, root / "averages")


if __name__ == "__main__":
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
