"""From output files to tasks: bands that are read once and written wherever they belong."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from reshard._core.arithmetic import Tile
from reshard._core.box import Box
from reshard._core.graph import Node, Slice
from reshard._core.output import OutputFile, Payload
from reshard._core.tiling import BoxIndex
from reshard._engine.computed import bands_of_tiles, scales_after_codes
from reshard._engine.memory import Pool, aligned

_MOST_SLOTS_IN_A_TASK = 2048

IsScattered = Callable[[str, Node, Box], bool]


class Slot(NamedTuple):
    """A payload's place in the output."""

    file: int
    start: int
    """Where the tensor's bytes begin, after the payload's head."""
    payload: Payload
    region: Box
    """The payload's tensor as a box of the band's tensor."""


class Band(NamedTuple):
    """A box of a tensor that fits a worker's buffer."""

    tensor: Node
    box: Box
    targets: list[tuple[Slot, Box]]
    """Each slot that the band reaches, and the part of `box` that goes there."""

    @property
    def size(self) -> int:
        return aligned(self.box.volume * self.tensor.dtype.itemsize)


class Mark(NamedTuple):
    """A point in the order of the work, which is the same for any memory and any workers."""

    group: int = 0
    elements: int = 0
    """How many of that group come before it."""


class Task(NamedTuple):
    bands: list[Band]
    end: Mark


def plan_tasks(
    files: Sequence[OutputFile], pool: Pool, is_scattered: IsScattered, start: Mark
) -> Iterator[Task]:
    """Yield the tasks from `start` on. Small bands share one, and with it their system calls."""
    bands: list[Band] = []
    size = slots = 0
    reached = 0, 0
    for number, (tensor, bounds, group) in islice(enumerate(_groups(files)), start.group, None):
        done = start.elements if number == start.group else 0
        for band, end in _bands(tensor, bounds, group, pool, is_scattered, done):
            band_size = band.size
            if bands and (size + band_size > pool.band or slots >= _MOST_SLOTS_IN_A_TASK):
                yield Task(bands, Mark(*reached))
                bands, size, slots = [], 0, 0
            bands.append(band)
            size += band_size
            slots += len(band.targets)
            reached = (number + 1, 0) if end is None else (number, end)
    if bands:
        yield Task(bands, Mark(*reached))


def boxes_from(files: Sequence[OutputFile], start: Mark) -> Iterator[tuple[Node, Box]]:
    """Yield what the tasks from `start` on fill, in their order."""
    done = start.elements
    for tensor, bounds, _ in islice(_groups(files), start.group, None):
        yield from (
            (tensor, box) for box in (bounds.runs(done, bounds.volume) if done else [bounds])
        )
        done = 0


def written_before(files: Sequence[OutputFile], mark: Mark) -> Iterator[tuple[Slot, int]]:
    """Yield each slot that the work up to `mark` has reached, and how many of its elements."""
    for number, (_, bounds, slots) in enumerate(islice(_groups(files), mark.group + 1)):
        boxes = list(bounds.runs(0, mark.elements)) if number == mark.group else None
        for slot in slots:
            if boxes is None:
                yield slot, slot.region.volume
            elif count := sum(part.volume for box in boxes if (part := box.intersect(slot.region))):
                yield slot, count


def band_boxes(
    name: str, tensor: Node, box: Box, pool: Pool, is_scattered: IsScattered
) -> Iterator[Box]:
    """Cut `box` into row-major bands.

    Each band of a transposed tensor touches all of its source, so those are as few as can be.
    """
    itemsize = tensor.dtype.itemsize
    narrow = pool.band // itemsize
    if box.volume > narrow and is_scattered(name, tensor, first := next(box.bands(narrow))):
        is_computed = any(isinstance(copy.leaf, Tile) for copy in tensor.copies(first))
        # Tiles hold their inputs beside the band, and their arithmetic hides a few more passes.
        wide = pool.wide_band // 4 if is_computed else pool.wide_band
        return box.bands(max(wide // itemsize, narrow))
    return bands_of_tiles(tensor, box, narrow, pool.wide_band // 2 // itemsize) or box.bands(narrow)


def _slots_of(number: int, file: OutputFile) -> Iterator[Slot]:
    position = len(file.header)
    for payload in file.payloads:
        tensor = payload.tensor
        region = tensor.region if isinstance(tensor, Slice) else tensor.box
        yield Slot(number, position + len(payload.head), payload, region)
        position += payload.size


def _groups(files: Sequence[OutputFile]) -> Iterator[tuple[Node, Box, list[Slot]]]:
    """Group the slots that are slices of one tensor, so that a cut by columns reads it once."""
    groups: dict[Node, list[Slot]] = {}
    for number, file in enumerate(files):
        for slot in _slots_of(number, file):
            tensor = slot.payload.tensor
            if 0 in tensor.shape:
                yield tensor, slot.region, [slot]
            else:
                whole = tensor.inner if isinstance(tensor, Slice) else tensor
                groups.setdefault(whole, []).append(slot)
    for tensor, slots in scales_after_codes(groups):
        wanted = sum(slot.region.volume for slot in slots)
        bounds = tensor.box if wanted >= tensor.box.volume else Box.around(s.region for s in slots)
        if wanted >= bounds.volume:
            yield tensor, bounds, slots
        else:
            yield from ((tensor, slot.region, [slot]) for slot in slots)


def _bands(
    tensor: Node, bounds: Box, slots: list[Slot], pool: Pool, is_scattered: IsScattered, done: int
) -> Iterator[tuple[Band, int | None]]:
    """Yield each band with the number of elements up to its end, or None for the last."""
    total = bounds.volume
    if not done and total * tensor.dtype.itemsize <= pool.band:
        yield Band(tensor, bounds, [(slot, slot.region) for slot in slots]), None
        return
    index = BoxIndex(tuple(slot.region for slot in slots))
    for run in bounds.runs(done, total):
        for box in band_boxes(slots[0].payload.name, tensor, run, pool, is_scattered):
            done += box.volume
            if targets := [(slots[position], overlap) for position, overlap in index.meeting(box)]:
                yield Band(tensor, box, targets), done if done < total else None
