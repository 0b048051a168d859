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
from reshard._rules.operations import Verb

_Shards = Sequence[Shard]


def present_count(step: Step, member: Member) -> int:
    """The shard count with which a fused tensor is cut like the first of its parts."""
    axis = step.operation.axis % max(len(member.tensor.shape), 1)
    boxes = (shard.box for shard in _seen(step.inputs[0], member.shards))
    count = member.tensor.shape and even_count(boxes, axis)
    if not count or (step.operation.tag == "fused_qkv_old" and step.operation.groups % count):
        return 1
    return count


def carry_cuts(
    step: Step, inputs: Sequence[Member], outputs: Sequence[Node], weave: Weave
) -> list[_Shards]:
    """Each output's shards, or none where nothing corresponds. Their `data` is still the old."""
    operation = step.operation
    parts = [_seen(term, member.shards) for term, member in zip(step.inputs, inputs, strict=True)]
    shapes = [
        tensor.shape[:: -1 if term.name.turned else 1]
        for term, tensor in zip(step.outputs, outputs, strict=True)
    ]
    results = parts
    if operation.verb is Verb.PERMUTE:
        results = [_permuted(parts[0], operation.numbers)]
    elif operation.verb is Verb.RESHAPE:
        is_whole = len({shard.box for shard in parts[0]}) == 1
        results = [[s._replace(box=Box.whole(shapes[0])) for s in parts[0] if is_whole]]
    elif operation.verb is Verb.REGROUP:
        results = _regrouped(step, parts, shapes, weave)
    return [_seen(term, shards) for term, shards in zip(step.outputs, results, strict=True)]


def fill_shards(tensor: Node, shards: _Shards) -> list[Shard]:
    """The shards, each with its part of `tensor` as its data."""
    result = []
    for box, file, rank, _, flat, replica in shards:
        data = ops.crop(tensor, box)
        if flat is not None:
            data = ops.narrow(ops.reshape(data, (box.volume,)), 0, flat.start, len(flat))
        result.append(Shard(box, file, rank, data, flat, replica))
    return result


def _regrouped(
    step: Step, parts: Sequence[_Shards], shapes: Sequence[Shape], weave: Weave
) -> list[_Shards]:
    operation = step.operation
    axis = operation.axis % len(shapes[0])
    count = even_count((shard.box for shard in parts[0]), axis)
    is_fusing = operation.is_by_rank and len(shapes) == 1
    if is_fusing:
        fits = count == weave.written
    elif operation.is_by_rank:
        fits = count == weave.read
    else:
        # A cut through a plain concat would later be taken for a sign of rank order.
        fits = count is not None and operation.groups % count == 0
    if count and fits and all(parts):
        patterns = {frozenset(_stretched(s.box, axis, 1) for s in shards) for shards in parts}
        if len(patterns) == 1 and all(
            even_count((shard.box for shard in shards), axis) == count for shards in parts
        ):
            unflattened = [
                shard._replace(flat=None)
                for shard in parts[0]
                if shard.flat is None or (shard.flat and shard.flat.start == 0)
            ]
            return [
                [s._replace(box=_stretched(s.box, axis, shape[axis] // count)) for s in unflattened]
                for shape in shapes
            ]
    if is_fusing and weave.written == 1 and parts[0]:
        return [[parts[0][0]._replace(box=Box.whole(shapes[0]), flat=None, replica=False)]]
    return [()] * len(shapes)


def _stretched(box: Box, axis: int, length: int) -> Box:
    """The same one of the equal blocks along `axis`, if each had this length."""
    position = box.offset[axis] // max(box.shape[axis], 1)
    return Box(replaced(box.offset, axis, position * length), replaced(box.shape, axis, length))


def _seen(term: Term, shards: _Shards) -> _Shards:
    return _permuted(shards, ()) if term.name.turned else shards


def _permuted(shards: _Shards, axes: Shape) -> _Shards:
    return [Shard(_permuted_box(shard.box, axes), *shard[1:]) for shard in shards]


@lru_cache(maxsize=4096)
def _permuted_box(box: Box, axes: Shape) -> Box:
    order = axes or range(len(box.shape))[::-1]
    return Box(tuple(box.offset[axis] for axis in order), tuple(box.shape[axis] for axis in order))
