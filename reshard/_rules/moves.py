"""One step, carried out on tensors of the slice graph."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from reshard._core import ops
from reshard._core.box import Shape, replaced
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._rules.expansion import Step, Term
from reshard._rules.operations import Operation, Verb


class Weave(NamedTuple):
    """The rounds in which a fused tensor goes through its parts, as it is read and written."""

    read: int = 1
    written: int = 1


def move(step: Step, tensors: Sequence[Node], weave: Weave) -> list[Node]:
    """Carry out all of a step but its cast, which optimizer state does not share."""
    tensors = _transpose_marked(step.inputs, tensors)
    operation, first = step.operation, tensors[0]
    if operation.verb is Verb.REGROUP:
        tensors = _regroup(step, tensors, weave)
    elif operation.verb is Verb.PERMUTE:
        tensors = [ops.permute(first, operation.axes_for(first.shape))]
    elif operation.verb is Verb.RESHAPE:
        tensors = [ops.reshape(first, _new_shape(step, first.shape))]
    return _transpose_marked(step.outputs, tensors)


def _transpose_marked(terms: Sequence[Term], tensors: Sequence[Node]) -> list[Node]:
    pairs = zip(terms, tensors, strict=True)
    return [ops.transpose(tensor) if term.name.transposed else tensor for term, tensor in pairs]


def _check_axis(operation: Operation, shape: Shape) -> int:
    if not -len(shape) <= operation.axis < len(shape):
        is_bias = operation.tag and operation.axis == len(shape) == 1
        hint = " A fused tag works on axis 1 unless told otherwise: add axis=0." if is_bias else ""
        raise ConversionError(f"The shape {list(shape)} has no axis {operation.axis}.{hint}")
    return operation.axis % len(shape)


def _new_shape(step: Step, old: Shape) -> Shape:
    named = step.operation.numbers
    if -1 in named and (known := -prod(named)) and prod(old) % known == 0:
        named = replaced(named, named.index(-1), prod(old) // known)
    if not step.operation.is_reversed:
        return named
    if named != old:
        raise ConversionError(f"In reverse, reshape names the shape that is read: {list(old)}.")
    if step.shapes is None:
        raise ConversionError(
            f"The rules do not say what shape {step.outputs[0].key} had before this reshape. "
            "Pass --like with a checkpoint that has it."
        )
    return step.shapes[0]


def _regroup(step: Step, tensors: Sequence[Node], weave: Weave) -> list[Node]:
    operation = step.operation
    axis = _check_axis(operation, tensors[0].shape)
    if operation.tag == "fused_qkv":
        weave = Weave(operation.groups, operation.groups)
    elif operation.tag == "fused_qkv_old":
        for count in weave:
            if operation.groups % count:
                raise ConversionError(
                    f"{count} shards cannot share {operation.groups} key/value heads evenly."
                )
    if len(tensors) > 1:
        for tensor in tensors:
            _check_axis(operation, tensor.shape)
        _check_parts(operation, [tensor.shape[axis] for tensor in tensors], axis)
        return [ops.weave(tensors, axis, weave.written)]
    lengths = _lengths(step, tensors[0].shape[axis], axis)
    parts = ops.unweave(tensors[0], lengths, axis, weave.read)
    if len(step.outputs) > 1:
        return parts
    return [tensors[0] if weave.read == weave.written else ops.weave(parts, axis, weave.written)]


def _lengths(step: Step, total: int, axis: int) -> list[int]:
    """Work out the lengths of the parts that a tensor comes apart into."""
    operation = step.operation
    if step.shapes and len(step.shapes) > 1 and all(axis < len(shape) for shape in step.shapes):
        lengths = [shape[axis] for shape in step.shapes]
        if sum(lengths) == total:
            return lengths
    shares = [1] * (2 if operation.tag == "fused_ffn" else len(step.outputs))
    what = f"{len(shares)} equal parts"
    if operation.tag in ("fused_qkv", "fused_qkv_old"):
        shares = [operation.heads, operation.groups, operation.groups]
        what = f"{' + '.join(map(str, shares))} heads of one size"
    if total % sum(shares):
        message = f"{total} along axis {axis} does not split into {what}."
        if operation.is_reversed:
            message += " With --like, the parts get the sizes that they have there."
        raise ConversionError(message)
    return [total // sum(shares) * share for share in shares]


def _check_parts(operation: Operation, lengths: Sequence[int], axis: int) -> None:
    if operation.tag == "fused_ffn" and lengths[0] != lengths[1]:
        raise ConversionError(f"fused_ffn needs two halves of one length along axis {axis}.")
    if operation.tag in ("fused_qkv", "fused_qkv_old"):
        (q, k, v), heads, groups = lengths, operation.heads, operation.groups
        if q % heads or v % groups or q * groups != k * heads:
            raise ConversionError(
                f"{q}, {k} and {v} along axis {axis} are not {heads} query heads and {groups} "
                "key heads of one size, and as many value heads. num_key_value_groups is the "
                "number of key/value heads."
            )
