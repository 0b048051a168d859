"""Carrying a tensor's cuts through a step, so that `convert` can keep the source's layout."""

from collections.abc import Sequence
from functools import lru_cache

from reshard._core import ops
from reshard._core.box import Box, Shape, replaced
from reshard._core.graph import Node
from reshard._core.shards import Shard
from reshard._edits.attached import Member
from reshard._layout.blocks import even_count
from reshard._rules.expansion import Step, Term
from reshard._rules.moves import Weave
from reshard._rules.operations import Operation, Verb

_Shards = Sequence[Shard]


def present_count(step: Step, member: Member) -> int:
    """Return the shard count with which a fused tensor is cut like the first of its parts."""
    axis = step.operation.axis % max(len(member.tensor.shape), 1)
    boxes = (shard.box for shard in _orient(step.inputs[0], member.shards))
    count = member.tensor.shape and even_count(boxes, axis)
    if not count or (step.operation.tag == "fused_qkv_old" and step.operation.groups % count):
        return 1
    return count


def carry_cuts(
    step: Step, inputs: Sequence[Member], outputs: Sequence[Node], weave: Weave
) -> list[_Shards]:
    """Return each output's shards, or none where nothing corresponds. Their `data` is the old."""
    operation = step.operation
    parts = [_orient(term, own.shards) for term, own in zip(step.inputs, inputs, strict=True)]
    shapes = [term.orient(tensor.shape) for term, tensor in zip(step.outputs, outputs, strict=True)]
    results = parts
    if operation.verb is Verb.PERMUTE:
        results = [_permute(parts[0], operation.numbers)]
    elif operation.verb is Verb.RESHAPE:
        is_whole = len({shard.box for shard in parts[0]}) == 1
        results = [[s._replace(box=Box.whole(shapes[0])) for s in parts[0] if is_whole]]
    elif operation.verb is Verb.REGROUP:
        results = _regroup(operation, parts, shapes, weave)
    return [_orient(term, shards) for term, shards in zip(step.outputs, results, strict=True)]


def fill_shards(tensor: Node, shards: _Shards) -> list[Shard]:
    """Give each shard its part of `tensor` as its data."""
    result = []
    for box, file, rank, _, flat, replica in shards:
        data = ops.crop(tensor, box)
        if flat is not None:
            data = ops.narrow(ops.reshape(data, (box.volume,)), 0, flat.start, len(flat))
        result.append(Shard(box, file, rank, data, flat, replica))
    return result


def _regroup(
    operation: Operation, parts: Sequence[_Shards], shapes: Sequence[Shape], weave: Weave
) -> list[_Shards]:
    axis = operation.axis % len(shapes[0])
    count = even_count((shard.box for shard in parts[0]), axis)
    is_fusing = operation.is_by_rank and len(shapes) == 1
    if operation.is_by_rank:
        fits = count == (weave.written if is_fusing else weave.read)
    else:
        # A cut through a plain concat would later be taken for a sign of rank order.
        fits = count is not None and operation.groups % count == 0
    if count and fits and _are_cut_alike(parts, axis, count):
        return [_stretch_shards(parts[0], axis, shape[axis] // count) for shape in shapes]
    if is_fusing and weave.written == 1 and parts[0]:
        return [[parts[0][0]._replace(box=Box.whole(shapes[0]), flat=None, replica=False)]]
    return [()] * len(shapes)


def _are_cut_alike(parts: Sequence[_Shards], axis: int, count: int) -> bool:
    if not all(own and even_count((shard.box for shard in own), axis) == count for own in parts):
        return False
    return len({frozenset(_stretch(shard.box, axis, 1) for shard in own) for own in parts}) == 1


def _stretch_shards(shards: _Shards, axis: int, length: int) -> _Shards:
    """Stretch each block to `length`. Of a block in flat ranges, the first holder gets it all."""
    firsts = (shard for shard in shards if shard.flat is None or 0 in shard.flat)
    return [shard._replace(box=_stretch(shard.box, axis, length), flat=None) for shard in firsts]


def _stretch(box: Box, axis: int, length: int) -> Box:
    """Return the same one of the equal blocks along `axis`, if each had this length."""
    position = box.offset[axis] // max(box.shape[axis], 1)
    return Box(replaced(box.offset, axis, position * length), replaced(box.shape, axis, length))


def _orient(term: Term, shards: _Shards) -> _Shards:
    return _permute(shards, ()) if term.name.transposed else shards


def _permute(shards: _Shards, axes: Shape) -> _Shards:
    return [Shard(_permute_box(shard.box, axes), *shard[1:]) for shard in shards]


@lru_cache(maxsize=4096)
def _permute_box(box: Box, axes: Shape) -> Box:
    order = axes or range(len(box.shape))[::-1]
    return Box(tuple(box.offset[axis] for axis in order), tuple(box.shape[axis] for axis in order))
