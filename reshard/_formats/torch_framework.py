"""torch, the framework of several formats."""

from reshard._core.deferring import deferred
from reshard._formats.contract import Framework
from reshard._optimizer.checks import ADAM_OR_SGD

TORCH = Framework(
    "torch",
    export_optimizer=deferred("reshard._formats.common.torch_optimizer:export_optimizer"),
    regroup=deferred("reshard._formats.common.torch_optimizer:regroup"),
    slot_sets=ADAM_OR_SGD,
    takes_any_state=True,
)
