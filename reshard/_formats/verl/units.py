"""FSDP1's units: the weights that share one flat parameter, and how the ranks divide it.

No file records the units. They follow from the wrap policy, so those of each usual policy are
tried, and count only if they give every piece of optimizer state its exact length.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from reshard._core.deferring import Regex
from reshard._formats.common.positions import is_adapter
from reshard._layout.flat import Piece, cut_buffer

_BLOCK = Regex(r"((?:[^.]+\.)*?)\d+\.")
_MOST_STACKS = 6
_ALIGNMENTS = (8, 4)
"""The elements in 16 bytes, of half and of single precision."""

Names = tuple[str, ...]
Lengths = Mapping[int, Sequence[int]]
"""For each position that has state, how many elements each part has."""


class Held(NamedTuple):
    """How one position's state is divided."""

    lengths: Sequence[int]
    """The elements in each part, padding included."""
    pieces: Mapping[str, Sequence[Piece]]
    """The pieces of each weight. Their `rank` is the number of the part."""


class Flattening(NamedTuple):
    sizes: Mapping[str, int]
    """The elements of each parameter, in the model's order."""
    units: Sequence[Names]
    positions: Sequence[Names]
    """The weights at each position of the optimizer. There are none where they were not saved."""
    alignment: int | None = None
    """With `use_orig_params`, each weight has a position, and starts at a multiple of this."""

    def divide(self, parts: int) -> dict[Names, Held]:
        held = {}
        for unit in self.units:
            sizes = [self.sizes[name] for name in unit]
            gaps = [-size % (self.alignment or 1) for size in sizes[:-1]]
            length, cuts = cut_buffer(sizes, [*gaps, 0], parts, 1)
            pieces = dict(zip(unit, cuts, strict=True))
            if self.alignment is None:
                held[unit] = Held([length] * parts, pieces)
                continue
            for name, own in pieces.items():
                counts = {piece.rank: len(piece.elements) for piece in own}
                lengths = [counts.get(part, 0) for part in range(parts)]
                held[name,] = Held(lengths, {name: [piece._replace(start=0) for piece in own]})
        return held


def find_flattening(
    readings: Iterable[Mapping[str, int]], positions: int, lengths: Lengths
) -> Flattening | None:
    """Find the one way in which the parameters of any of the `readings` give these lengths."""
    parts = len(next(iter(lengths.values())))
    found = []
    for candidate in _candidates(readings, positions, sorted(lengths)):
        held = candidate.divide(parts)
        if all(held[candidate.positions[at]].lengths == own for at, own in lengths.items()):
            found.append(candidate)
    # The units may stay in doubt where it makes no difference to whose state is where.
    meanings = {tuple(one.positions[at] for at in lengths) for one in found}
    return found[0] if len(meanings) == 1 else None


def _candidates(
    readings: Iterable[Mapping[str, int]], positions: int, trained: Sequence[int]
) -> Iterator[Flattening]:
    for sizes in readings:
        singles = [(name,) for name in sizes]
        for units in _usual_units(list(sizes)):
            if placed := _place(units, positions, trained):
                yield Flattening(sizes, units, placed)
            if placed := _place(singles, positions, trained):
                yield from (Flattening(sizes, units, placed, each) for each in _ALIGNMENTS)


def _place(members: Sequence[Names], positions: int, trained: Sequence[int]) -> Sequence[Names]:
    """Give each position its weights. A save of the adapter alone lacks the frozen ones."""
    if len(members) == positions:
        return members
    adapters = [names for names in members if all(map(is_adapter, names))]
    has_frozen_places = len(adapters) < min(len(members), positions)
    if len(adapters) != len(trained) or has_frozen_places:
        return ()
    placed = dict(zip(trained, adapters, strict=True))
    return [placed.get(at, ()) for at in range(positions)]


def _usual_units(names: Sequence[str]) -> Iterator[list[Names]]:
    """Wrap the blocks of all stacks, such as text layers and vision blocks, then of fewer."""
    stacks = list(dict.fromkeys(found[1] for found in map(_BLOCK.match, names) if found))
    counts = range(len(stacks), -1, -1) if len(stacks) <= _MOST_STACKS else (len(stacks), 0)
    for count in counts:
        for wrapped in combinations(stacks, count):
            yield _units(names, wrapped)


def _units(names: Sequence[str], stacks: Sequence[str]) -> list[Names]:
    """List the units as `parameters()` does: each module before those within it."""
    units: dict[str, list[str]] = {"": []}
    for name in names:
        block = _BLOCK.match(name)
        unit = units.setdefault(block[0] if block and block[1] in stacks else "", [])
        if is_adapter(name):  # A flat parameter is trained or frozen as a whole.
            unit = units.setdefault(name.rpartition(".")[0], [])
        unit.append(name)
    return [tuple(unit) for unit in units.values() if unit]
