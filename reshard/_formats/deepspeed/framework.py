"""How DeepSpeed keeps optimizer state."""

from functools import partial

from reshard._core.checkpoint import Checkpoint
from reshard._core.optimizer import OptimizerInfo
from reshard._formats.common.optimizer_export import export_with_one_step
from reshard._formats.contract import Framework
from reshard._formats.deepspeed.model_states import Origin
from reshard._storage.reader import Reader


def _read_optimizer(checkpoint: Checkpoint, reader: Reader) -> OptimizerInfo:
    origin = checkpoint.native(Origin)
    return origin.optimizer if origin else OptimizerInfo(None)


def _name_layers(checkpoint: Checkpoint, whole: Checkpoint) -> Checkpoint:
    from reshard._formats.deepspeed.pipeline_naming import name_layers  # Few jobs need it.

    return name_layers(checkpoint, whole)


DEEPSPEED = Framework(
    "deepspeed",
    _read_optimizer,
    partial(export_with_one_step, widens_weights=True),
    name_layers=_name_layers,
    may_train_weights_as_masters=True,
    widens_weights=True,
    keeps_one_step=True,
    saves_beside_merged=True,
)
