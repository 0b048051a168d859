"""Writing optimizer state as FSDP1 keeps it: each rank's piece of each flat parameter."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Tensor
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import some_of
from reshard._core.graph import Node
from reshard._core.optimizer import STEP, Group
from reshard._formats.common.scalars import scalar_of
from reshard._formats.common.trees import value_of
from reshard._formats.verl.units import Flattening, Names
from reshard._optimizer.checks import refusal
from reshard._optimizer.groups import merge_alike
from reshard._storage.reader import Reader


class _Joined(NamedTuple):
    """One slot of all the weights at a position."""

    tensor: Node
    name: str


class FlatState:
    """The optimizer of each rank, with the units of the source or of --like."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        flattening: Flattening,
        parts: int,
        groups: Sequence[Group],
        reader: Reader,
    ) -> None:
        self._flattening, self._parts, self._reader = flattening, parts, reader
        slots: dict[str, dict[str, Entry]] = {}
        for entry in checkpoint.of_kind(Kind.OPTIMIZER):
            slots.setdefault(entry.parameter or "", {})[entry.slot or ""] = entry
        if strangers := slots.keys() - {name for names in flattening.positions for name in names}:
            raise refusal(
                f"FSDP1's flat parameters have no place for {some_of(sorted(strangers))}."
            )
        if len(merged := merge_alike(groups)) > 1:
            raise refusal(f"The optimizer has {len(merged)} groups, but FSDP1's here has one.")
        self._group = {**merged[0].settings, "params": list(range(len(flattening.positions)))}
        self._bounds = {
            names: list(accumulate(held.lengths, initial=0))
            for names, held in flattening.divide(parts).items()
        }
        self._state = {
            at: self._join(names, slots)
            for at, names in enumerate(flattening.positions)
            if not slots.keys().isdisjoint(names)
        }

    def of_rank(self, rank: int) -> dict[str, Any]:
        part, state = rank % self._parts, {}
        for at, slots in self._state.items():
            start, stop = self._bounds[self._flattening.positions[at]][part : part + 2]
            # A weight of which a rank holds nothing gets no gradient there, and so has no state.
            if start < stop:
                state[at] = {slot: _piece(own, start, stop) for slot, own in slots.items()}
        return {"state": state, "param_groups": [self._group]}

    def _join(self, names: Names, slots: Mapping[str, Mapping[str, Entry]]) -> dict[str, Any]:
        """Lay the state of one position's weights end to end."""
        first = next(name for name in names if name in slots)
        for name in names:
            if slots.get(name, {}).keys() != slots[first].keys():
                raise refusal(
                    f"FSDP1 trains {first} and {name} as one flat parameter, but only one of them "
                    "has all of the optimizer's state."
                )
        # On one rank, weights that have positions of their own also keep their shapes.
        keeps_shapes = self._flattening.alignment is not None and self._parts == 1
        joined: dict[str, Any] = {}
        for slot, entry in slots[first].items():
            members = [slots[name][slot] for name in names]
            if _is_per_element(entry, self._flattening.sizes[first]) and not keeps_shapes:
                joined[slot] = _Joined(ops.concat(list(map(self._flat, members)), 0), entry.name)
            else:
                self._require_equal(members)
                joined[slot] = value_of(entry, self._reader)
        return joined

    def _flat(self, entry: Entry) -> Node:
        size = self._flattening.sizes[entry.parameter or ""]
        if not entry.is_tensor or entry.tensor.box.volume != size:
            raise refusal(
                f"{entry.name} must have {size:,} elements to fit FSDP1's flat parameter."
            )
        return ops.reshape(entry.tensor, (size,))

    def _require_equal(self, members: Sequence[Entry]) -> None:
        if len({scalar_of(self._reader, entry) for entry in members}) > 1:
            raise refusal(
                f"FSDP1 keeps one value for {some_of(e.name for e in members)}, which differ."
            )


def _piece(value: Any, start: int, stop: int) -> Any:
    if not isinstance(value, _Joined):
        return value
    size = value.tensor.shape[0]
    own = ops.narrow(value.tensor, 0, min(start, size), max(min(stop, size) - start, 0))
    return Tensor(ops.with_rows(own, stop - start), name=value.name)


def _is_per_element(entry: Entry, size: int) -> bool:
    return entry.slot != STEP and entry.is_tensor and (bool(entry.tensor.shape) or size == 1)
