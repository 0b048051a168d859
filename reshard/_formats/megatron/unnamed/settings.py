"""Turning the groups that each rank has saved into those of the common state."""

from collections.abc import Iterable, Mapping
from typing import Any

from reshard._containers.pickles.inert import Tensor
from reshard._core.optimizer import STEP
from reshard._formats.megatron.training import RESHARDABLE, SHARDING_TYPE, groups_of, with_groups
from reshard._formats.megatron.unnamed.flats import RankState, Stored


def common_optimizer(stored: Stored) -> dict[Any, Any]:
    """Give the `optimizer` of the common state, as a job saves it beside named state."""
    optimizers = [_joined(own.values()) for own in (stored.dense, stored.experts) if own]
    return optimizers[0] if len(optimizers) == 1 else dict(enumerate(optimizers))


def _joined(states: Iterable[RankState]) -> dict[Any, Any]:
    """Take each group once. Before 0.16, a stage has only those in which it has parameters."""
    ordered = sorted(states, key=lambda state: -len(groups_of(state.settings)))
    groups: dict[str, Mapping[Any, Any]] = {}
    for state in ordered:
        for group in groups_of(state.settings):
            marks = _marks_of(group)
            # Transformer Engine's Adam counts no steps in a group that is empty on its rank.
            if marks not in groups or (STEP in group and STEP not in groups[marks]):
                groups[marks] = group
    joined = with_groups(ordered[0].settings, [dict(group) for group in groups.values()])
    return joined | {SHARDING_TYPE: RESHARDABLE} if ordered[0].buffers else joined


def _marks_of(group: Mapping[Any, Any]) -> str:
    """Spell all that a group has alike on every rank. Releases tell groups apart by other keys."""
    plain = (pair for pair in group.items() if pair[0] != STEP and not isinstance(pair[1], Tensor))
    return repr(sorted(map(repr, plain)))
