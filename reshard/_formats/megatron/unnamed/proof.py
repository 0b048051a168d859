"""Choosing the proposal in which each master rounds to the weight that it is placed under.

A wrong order has the right lengths, so only values can tell. The first few of every piece are
compared here. The rest are compared as the masters are read, by the nodes that `naming.py` makes.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reshard._core import ops
from reshard._core.box import Box
from reshard._core.graph import Node
from reshard._core.optimizer import MASTER
from reshard._formats.contract import AreRounded
from reshard._formats.megatron.unnamed.flats import MismatchError, RankState, UnnamableError
from reshard._formats.megatron.unnamed.layouts import Proposal
from reshard._formats.megatron.unnamed.offsets import Placed, Placement, placements

_SAMPLE = 256
_FIRST_BATCH = 16
"""How many pieces are compared before the rest. Most wrong proposals fail within one layer."""


class Proved(NamedTuple):
    proposal: Proposal
    placed: Placement


class _Mismatch(NamedTuple):
    proved_before: int
    where: str
    name: str


def prove(proposals: Iterable[Proposal], are_rounded: AreRounded | None) -> Proved:
    """Find the one proposal that holds. With no `are_rounded`, take the first that fits."""
    prover, proved, stated_sizes_hold = _Prover(are_rounded), dict[object, Proved](), False
    for proposal in proposals:
        if stated_sizes_hold and not proposal.has_stated_sizes:
            break
        if (placed := prover.placement(proposal)) is not None:
            if (proposal.has_stated_sizes and proposal.has_stated_order) or are_rounded is None:
                return Proved(proposal, placed)
            stated_sizes_hold = proposal.has_stated_sizes
            proved.setdefault(frozenset(map(_identity, placed)), Proved(proposal, placed))
    if len(proved) > 1:
        raise UnnamableError("several orders fit it, and its values are too alike to tell which")
    if proved:
        return next(iter(proved.values()))
    raise _failure(prover.mismatches)


def _failure(mismatches: Sequence[_Mismatch]) -> UnnamableError:
    """Blame the piece at which the most nearly right proposal failed."""
    if mismatches:
        _, where, name = max(mismatches, key=lambda found: found.proved_before)
        return MismatchError(
            f"the master that {where} has in the place of {name} does not round to that weight. "
            "The files may come from different saves, or the model may have its parameters in an "
            "order of its own"
        )
    return UnnamableError(
        "its lengths fit no layout of these weights. Some may have been frozen, or exported with "
        "another dtype or padding than they were trained with, or a rank's state may be missing"
    )


def _identity(placed: Placed) -> object:
    master = placed.slots.get(MASTER) or next(iter(placed.slots.values()), None)
    return placed.piece.name, placed.piece.boxes, master, placed.start


class _Prover:
    def __init__(self, are_rounded: AreRounded | None) -> None:
        self._are_rounded = are_rounded
        self._known: dict[object, bool] = {}
        self._proved = 0
        self.mismatches: list[_Mismatch] = []

    def placement(self, proposal: Proposal) -> Placement | None:
        fitting: list[tuple[RankState, list[Placement]]] = []
        for state, chunks in proposal.ranks:
            if not all(buffers := placements(state, chunks)):
                return None
            fitting += [(state, choices) for choices in buffers]
        self._proved, placed = 0, []
        for state, choices in fitting:
            holding = [choice for choice in choices if self._holds(choice, state.where)]
            if not holding:
                return None
            if len(holding) > 1 and self._are_rounded:
                raise UnnamableError(f"the values in {state.where} do not tell where buckets end")
            placed += holding[0]
            self._proved += len(holding[0])
        return placed

    def _holds(self, placement: Placement, where: str) -> bool:
        if self._are_rounded is None:
            return True
        checked = [p for p in placement if MASTER in p.slots and p.piece.size]
        for batch in (checked[:_FIRST_BATCH], checked):
            new = [placed for placed in batch if _identity(placed) not in self._known]
            verdicts = self._are_rounded([_sample(placed, where) for placed in new])
            self._known |= zip(map(_identity, new), verdicts, strict=True)
            for count, placed in enumerate(batch):
                if not self._known[_identity(placed)]:
                    found = _Mismatch(self._proved + count, where, placed.piece.name)
                    self.mismatches.append(found)
                    return False
        return True


def _sample(placed: Placed, where: str) -> tuple[Node, Node]:
    """Return the first elements of a piece's master, and those of its weight."""
    box = next(placed.piece.boxes[0].bands(_SAMPLE))
    run = Box.whole((box.volume,))
    parts: Sequence[Node] = [s.data for s in placed.slots[MASTER].shards_of(run, placed.start)]
    if sum(part.shape[0] for part in parts) != box.volume:
        raise UnnamableError(f"{where} has no data in the place of {placed.piece.name}")
    return ops.concat(parts, 0), ops.crop(placed.piece.weight, box)
