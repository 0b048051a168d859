"""Joining the optimizers of pipeline stages, each of which numbers its own weights from 0."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from reshard._containers.pickles.inert import Tensor, checked_shape
from reshard._core.box import Shape
from reshard._core.checkpoint import Entry
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.positions import member_lists, names_by_position
from reshard._formats.common.wrapped import kind_of
from reshard._formats.verl.naming import tie_test
from reshard._storage.reader import Reader

_MEMBERS = ("params", "param_names")


class JoinedOptimizer:
    """One numbering for all stages. A weight that two of them hold has one position."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._has_names = reader, True
        self._numbers: dict[str | tuple[int, int], int] = {}
        """By a weight's name or, where that is not known, by its stage and its position there."""
        self._by_stage: dict[int, dict[int, int]] = {}
        self._groups: list[tuple[int, dict[str, Any], dict[int, str | None]]] = []

    def add(self, stage: int, saved: Any, weights: Sequence[Entry]) -> None:
        """Take in the optimizer's state dict of one rank of a stage."""
        lists = member_lists(saved.get("param_groups")) if _is_optimizer(saved) else None
        if lists is None:
            return
        recorded = _recorded_names(saved["param_groups"])
        self._has_names &= bool(recorded)
        names = recorded or names_by_position(
            lists,
            _shapes(saved["state"]),
            {weight.name: weight.tensor for weight in weights},
            tie_test(weights, self._reader),
        )
        numbers = self._by_stage[stage] = {}
        for index, group in enumerate(saved["param_groups"]):
            members = self._members_of(index, group)
            for at in group["params"]:
                name, count = (names or {}).get(at), len(self._numbers)
                numbers[at] = self._numbers.setdefault(name or (stage, at), count)
                if numbers[at] == count:
                    members[count] = name

    def renumbered(self, stage: int, saved: Any) -> Any:
        """Return a rank's state dict with the groups of all stages."""
        if stage not in self._by_stage or not _is_optimizer(saved):
            return saved
        groups = [
            settings
            | {"params": list(members)}
            | ({"param_names": list(members.values())} if self._has_names else {})
            for _, settings, members in self._groups
        ]
        numbers = self._by_stage[stage]
        state = {numbers.get(at, f"{stage}:{at}"): slots for at, slots in saved["state"].items()}
        joined = {**saved, "state": state, "param_groups": groups}
        if not state:  # An empty dict would be a value beside the other stages' state.
            del joined["state"]
        return joined

    def _members_of(self, index: int, group: Mapping[str, Any]) -> dict[int, str | None]:
        settings = {key: value for key, value in group.items() if key not in _MEMBERS}
        for known in self._groups:
            if known[:2] == (index, settings):
                return known[2]
        self._groups.append((index, settings, {}))
        return self._groups[-1][2]


def _is_optimizer(saved: Any) -> bool:
    return isinstance(saved, dict) and isinstance(saved.get("state"), dict)


def _recorded_names(groups: Sequence[Mapping[str, Any]]) -> dict[int, str]:
    found: dict[int, str] = {}
    for group in groups:
        names = group.get("param_names")
        if not isinstance(names, list) or len(names) != len(group["params"]):
            return {}
        found |= zip(group["params"], (strip_wrappers(str(name)) for name in names), strict=True)
    return found


def _shapes(state: Mapping[Any, Any]) -> dict[int, Shape]:
    return {
        at: max(map(_shape, slots.values()), key=prod, default=())
        for at, slots in state.items()
        if isinstance(slots, dict)
    }


def _shape(value: Any) -> Shape:
    if isinstance(value, Tensor):
        return value.node.shape
    try:
        return checked_shape(value.args[2][2]) if kind_of(value) else ()
    except (LookupError, TypeError, ValueError):
        return ()  # The reader names the fault when it comes to this tensor.
