"""How DeepSpeed keeps optimizer state."""

from functools import partial

from reshard._core.deferring import deferred
from reshard._formats.contract import Framework

NO_EXPERT_RANKS = (
    "A Universal Checkpoint cannot serve experts at EP above 1: DeepSpeed gives every rank the "
    "first rank's experts, and reports nothing. To resume at EP M on N ranks, with no pipeline "
    "stages, convert with --to deepspeed --fsdp N --ep M."
)


DEEPSPEED = Framework(
    "deepspeed",
    deferred("reshard._formats.deepspeed.model_states:read_optimizer"),
    partial(
        deferred("reshard._formats.common.optimizer_export:export_with_one_step"),
        widens_weights=True,
    ),
    name_layers=deferred("reshard._formats.deepspeed.pipeline_naming:name_layers"),
    may_train_weights_as_masters=True,
    widens_weights=True,
    keeps_one_step=True,
    saves_beside_merged=True,
)
