"""Shard counts: for how many ranks a fused tensor was laid out, and for how many it is to be.

A fused name may be an intermediate, so its axis is followed through the steps to a stored tensor.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, suggestion
from reshard._edits.attached import Attached
from reshard._layout.blocks import Block, even_count, ranks_gather_parts
from reshard._rules.flow import Link, Value
from reshard._rules.operations import Verb


class Stored(NamedTuple):
    """The stored tensors on one side of the rules: the source or the destination."""

    side: str
    keys: Collection[str]
    blocks: Callable[[str], Mapping[str, Sequence[Block]]]
    """The blocks of a key's weight and of its state, by their names."""


class Count(NamedTuple):
    number: int
    key: str = ""
    axis: int | None = None  # With `key`, where the count was found.
    is_borrowed: bool = False
    """Whether the cuts are those of a tensor that holds more along the axis than the fused one."""


class _Stop(NamedTuple):
    value: Value
    axis: int | None  # None once a reshape has merged it into another.
    is_borrowed: bool


def count_read(
    link: Link, weights: Mapping[Value, Attached], source: Stored, woven: Mapping[Value, int]
) -> Count:
    """Find the count of what a step reads. `woven` has those with which earlier steps wrote."""
    stops = [_start(link, weights, forwards=False)]
    while (maker := stops[-1].value.maker) is not None and len(maker.inputs) == 1:
        value, axis, _ = stops[-1]
        if value in woven and axis == _start(maker, weights, forwards=True).axis:
            return Count(woven[value])
        stops.append(_cross(stops[-1], maker, weights, forwards=False))
    return _count_at(link, stops, maker, source)


def count_written(link: Link, weights: Mapping[Value, Attached], destination: Stored) -> Count:
    stops = [_start(link, weights, forwards=True)]
    while True:
        value = stops[-1].value
        if value.is_result and value.key in destination.keys:
            return _count_at(link, stops, None, destination)
        readers = [reader for reader in value.readers if reader.is_needed]
        if not readers:
            return _count_at(link, [], None, destination)
        if len(readers[-1].outputs) > 1:
            return _count_at(link, stops, readers[-1], destination)
        stops.append(_cross(stops[-1], readers[-1], weights, forwards=True))


def _count_at(link: Link, stops: Sequence[_Stop], fork: Link | None, stored: Stored) -> Count:
    if (probe := link.step.probe) is not None:
        if probe not in stored.keys:
            raise ConversionError(
                f"tp_probe_key names {probe}, which the {stored.side} lacks."
                + suggestion(probe, stored.keys)
            )
        if fork is not None or not stops or stops[-1].value.key != probe:
            return Count(_count_key(stored, probe, None))
    if not stops:
        return Count(1)
    stop = stops[-1]
    if fork is not None:
        # A stored name that was taken apart and put together again still has its shards.
        named = [stop for stop in stops if stop.value.key in stored.keys]
        if not named:
            other = "joined from" if stored.side == "source" else "split into"
            raise ConversionError(
                f"The shard count of {stops[0].value.key} is unknown: on "
                f"{fork.step.statement.mark.line}, {stop.value.key} is {other} several tensors. "
                f"Put {link.step.operation.tag} on a tensor that the {stored.side} has."
            )
        stop = named[0]
    key = stop.value.key
    number = _count_key(stored, key, stop.axis)
    if stop.axis is None and number > 1:
        raise ConversionError(
            f"{key} has {number} shards in the {stored.side}, but a reshape on the way merges the "
            "fused axis into another, so its shard count is unknown."
        )
    return Count(number, key, stop.axis, stop.is_borrowed)


def _count_key(stored: Stored, key: str, axis: int | None) -> int:
    numbers = {name: _count_blocks(name, own, axis) for name, own in stored.blocks(key).items()}
    if len(set(numbers.values())) > 1:
        found = ", ".join(f"{name} has {number}" for name, number in numbers.items())
        raise ConversionError(
            f"The shard counts in the {stored.side} disagree: {found}. {WEIGHTS_ALONE}"
        )
    return next(iter(numbers.values()), 1)


def _count_blocks(name: str, blocks: Sequence[Block], axis: int | None) -> int:
    blocks = [block for block in blocks if 0 not in block.box.shape]
    if axis is None or any(axis >= len(block.box.shape) for block in blocks):
        return max(len({block.box for block in blocks}), 1)
    if ranks_gather_parts(blocks, axis):
        return 1
    count = even_count((block.box for block in blocks), axis)
    if count is None:
        raise ConversionError(
            f"{name} is cut into unequal blocks along axis {axis}, which tensor parallelism never "
            "does. Use a plain split or concat, or a checkpoint that is not cut there."
        )
    return count


def _start(link: Link, weights: Mapping[Value, Attached], forwards: bool) -> _Stop:
    value = link.outputs[0] if forwards else link.inputs[0]
    term = link.step.outputs[0] if forwards else link.step.inputs[0]
    axes = len(weights[value].shape or (1,))
    axis = link.step.operation.axis % axes
    return _Stop(value, axes - 1 - axis if term.name.transposed else axis, False)


def _cross(stop: _Stop, link: Link, weights: Mapping[Value, Attached], forwards: bool) -> _Stop:
    """Follow an axis to the other side of a step that has one name there."""
    step, operation = link.step, link.step.operation
    sides = [(link.inputs, step.inputs), (link.outputs, step.outputs)]
    (near, near_terms), ([value], [term]) = sides if forwards else sides[::-1]
    old, new = weights[stop.value].shape or (), weights[value].shape or ()
    axis, is_borrowed = stop.axis, stop.is_borrowed
    if axis is None or not old:
        return _Stop(value, None, is_borrowed)
    if near_terms[near.index(stop.value)].name.transposed:
        axis, old = len(old) - 1 - axis, old[::-1]
    if operation.verb is Verb.PERMUTE:
        axes = operation.axes_for(old)
        axis = axes.index(axis) if forwards else axes[axis]
    elif operation.verb is Verb.RESHAPE:
        axis = _reshaped_axis(axis, old, term.orient(new))
    elif operation.verb is Verb.REGROUP and operation.tag is None:
        is_borrowed |= operation.axis % len(old) == axis
    if axis is not None and term.name.transposed:
        axis = len(new) - 1 - axis
    return _Stop(value, axis, is_borrowed)


def _reshaped_axis(axis: int, old: Shape, new: Shape) -> int | None:
    """Find the new axis that as many elements precede: its equal blocks hold the same elements."""
    before = prod(old[:axis])
    return next((at for at, size in enumerate(new) if prod(new[:at]) == before and size > 1), None)
