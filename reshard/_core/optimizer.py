"""What an optimizer keeps beside its tensors, in one spelling for all frameworks.

On its way between formats, optimizer state has torch's slots (`exp_avg`, `exp_avg_sq`, ...) and
`master` where there is a master copy. The step is no slot then: it is here.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

MASTER, STEP, MOMENTUM = "master", "step", "momentum_buffer"
MOMENTS = ("exp_avg", "exp_avg_sq")


class Group(NamedTuple):
    """Weights that share their hyperparameters."""

    settings: Mapping[str, Any]
    """As in torch's `param_groups`: `lr`, `betas`, `eps`, `weight_decay` and so on."""
    parameters: tuple[str, ...] | None
    """Weights, by their present names. None if the source does not record them."""


class OptimizerInfo(NamedTuple):
    """The step and the groups of an optimizer."""

    step: int | None
    """How many steps the optimizer has taken."""
    groups: tuple[Group, ...] = ()
    lagging: Mapping[str, int] = {}
    """The count of each weight that has had fewer updates, as an expert without tokens has."""
    doubts: tuple[str, ...] = ()
    """Warnings about values that the source does not record and that were inferred."""
    peak_rate: float | None = None
    """The highest learning rate of the schedule, where that is no `initial_lr` in the groups."""


def from_step_counts(counts: Mapping[str, int], groups: tuple[Group, ...] = ()) -> OptimizerInfo:
    """Describe an optimizer that counts the steps of each weight."""
    step = max(counts.values(), default=None)
    return OptimizerInfo(
        step, groups, {name: count for name, count in counts.items() if count != step}
    )
