"""Reading FSDP1's optimizer state, which is pieces of flat parameters, as that of each weight."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from math import prod
from typing import NamedTuple

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind, Tree
from reshard._core.errors import WEIGHTS_ALONE
from reshard._core.graph import Damaged, Node
from reshard._core.shards import Shard, assemble
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.positions import distinct_shapes
from reshard._formats.verl.naming import position_lists, position_of, tie_test
from reshard._formats.verl.units import Flattening, Held, find_flattening
from reshard._optimizer.slots import swap_entries
from reshard._storage.reader import Reader


class Vectors(NamedTuple):
    """The optimizer's plain tensors that have one axis."""

    by_path: Mapping[KeyPath, Mapping[int, Node]]
    """The tensor of each rank that has one."""
    files: Sequence[str]
    parts: int
    """Among how many ranks a flat parameter is divided. Any further ranks hold copies."""

    def of(self, entry: Entry) -> Mapping[int, Node]:
        return self.by_path.get((entry.place and entry.place.path) or (), {})


def flattening_of(checkpoint: Checkpoint, vectors: Vectors, reader: Reader) -> Flattening | None:
    groups = list(position_lists(checkpoint).values())
    if len(groups) != 1 or not isinstance(groups[0], list) or checkpoint.source.problems:
        return None
    lengths = _lengths(checkpoint, vectors)
    count = len(groups[0])
    if not lengths or groups[0] != list(range(count)) or max(lengths) >= count:
        return None
    buffers = buffer_names(checkpoint)
    weights = [weight for weight in checkpoint.of_kind(Kind.WEIGHT) if weight.name not in buffers]
    tensors = {weight.name: weight.tensor for weight in weights}
    # Each name of a tied weight is saved as a copy, which an untied one with equal values is too.
    readings = (distinct_shapes(tensors, test) for test in (tie_test(weights, reader), _never))
    sizes = ({name: prod(shape) for name, shape in shapes.items()} for shapes in readings)
    return find_flattening(sizes, count, lengths)


def _never(one: Node, other: Node) -> bool:
    return False


def _lengths(checkpoint: Checkpoint, vectors: Vectors) -> dict[int, list[int]] | None:
    """Measure each position's parts. All its slots must be alike, or else single numbers."""
    lengths: dict[int, list[int]] = {}
    copies, rest = divmod(len(vectors.files), vectors.parts)
    state = checkpoint.of_kind(Kind.OPTIMIZER)
    for entry in state:
        at, held = position_of(entry), vectors.of(entry)
        if at is None or rest or not (held or _is_number(entry)):
            return None
        own = [held[rank].shape[0] if rank in held else 0 for rank in range(len(vectors.files))]
        if held and own != lengths.setdefault(at, own[: vectors.parts]) * copies:
            return None
    return lengths if all(position_of(entry) in lengths for entry in state) else None


def _is_number(entry: Entry) -> bool:
    if isinstance(entry.content, Tree):
        return isinstance(entry.content.root, int | float | None)
    return entry.is_tensor and not entry.tensor.shape


def with_state_by_weight(
    checkpoint: Checkpoint, flattening: Flattening, vectors: Vectors
) -> Checkpoint:
    held, old = flattening.divide(vectors.parts), checkpoint.of_kind(Kind.OPTIMIZER)
    new: list[Entry] = []
    for entry in old:
        names = flattening.positions[int(entry.parameter or "")]
        new += _split(entry, held[names], checkpoint, vectors)
    order = {name: number for number, name in enumerate(flattening.sizes)}
    new.sort(key=lambda entry: order[entry.parameter or ""])
    members = sorted(
        (name for names in flattening.positions for name in names), key=order.__getitem__
    )
    [key] = position_lists(checkpoint)
    group = checkpoint.entries[key]._replace(content=Tree(members))
    return swap_entries(checkpoint, old, [*new, group])


def _split(entry: Entry, held: Held, checkpoint: Checkpoint, vectors: Vectors) -> Iterator[Entry]:
    stored = vectors.of(entry)
    for name, pieces in held.pieces.items():
        # Weights that shared one step's tensor would each add to it.
        own = entry.following(name, copy(entry.content))
        if not stored:
            yield own
            continue
        box = checkpoint.entries[name].tensor.box
        shards = [
            Shard(
                box,
                vectors.files[rank],
                rank,
                ops.narrow(stored[rank], 0, start, len(elements)),
                elements,
                replica=rank != part,
            )
            for part, start, elements in pieces
            for rank in range(part, len(vectors.files), vectors.parts)
        ]
        whole = assemble(own.name, entry.tensor.dtype, box.shape, shards)
        yield own._replace(content=whole, shards=shards)


def with_state_unreadable(checkpoint: Checkpoint) -> Checkpoint:
    reason = (
        f"The optimizer state in {checkpoint.folder} is FSDP1's: pieces of flat parameters, with "
        "neither names nor shapes. They do not fit one group of Adam or SGD on a model that is "
        f"wrapped layer by layer. {WEIGHTS_ALONE}"
    )
    lost = [
        entry._replace(content=Damaged(entry.tensor.dtype, entry.tensor.shape, reason), shards=())
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
        if entry.is_tensor
    ]
    return swap_entries(checkpoint, new=lost).with_source(why_unnamed=reason)
