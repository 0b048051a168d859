"""How the tensors of two checkpoints differ."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import Node
from reshard._engine.local import Engine
from reshard._engine.scan import measure_difference
from reshard._formats.registry import format_of
from reshard._models.matching import try_matching
from reshard._optimizer.masters import widen
from reshard._verify.audit import compared_entries
from reshard._verify.digests import SavedDigests, lists_everything
from reshard._verify.quantized import compare_quantized, quantized_pairs
from reshard._verify.sides import LABELS


def find_differences(
    sides: Sequence[Checkpoint], digests: Sequence[Mapping[str, str]], engine: Engine
) -> dict[str, str]:
    """Say what differs for each name. Only tensors whose digests differ are read again."""
    ours, theirs = map(compared_entries, sides)
    found = _take_quantized(ours, theirs, sides[1], engine)
    found |= {name: "only in SRC" for name in ours if name not in theirs}
    found |= {name: "only in OTHER" for name in theirs if name not in ours}
    found |= _lone_values(sides)
    weights = try_matching(sides[0])
    true_rows = weights.padded_vocabularies if weights else {}
    for name in filter(theirs.__contains__, ours):
        one, other = ours[name].tensor, theirs[name].tensor
        own = [side.get(name) for side in digests]
        if (one.dtype, one.shape, own[0]) == (other.dtype, other.shape, own[1]):
            continue
        if None in own or sides[1].native(SavedDigests) is not None:
            why = "one side cannot be read" if None in own else "the digests differ"
            found[name] = "; ".join(_compare_forms(one, other)) or why
            continue
        one, other = _without_padding(one, other, true_rows.get(ours[name].parameter or name))
        one = _as_held_by(sides[1], theirs[name], one)
        if facts := [*_compare_forms(one, other), *_compare_values(name, one, other, engine)]:
            found[name] = "; ".join(facts)
    return found


def _take_quantized(
    ours: dict[str, Entry], theirs: dict[str, Entry], other: Checkpoint, engine: Engine
) -> dict[str, str]:
    """Compare the weights that only OTHER has in FP8 blocks, and take them out of both sides."""
    if other.native(SavedDigests) is not None:
        return {}
    pairs = {
        name: (ours.pop(name).tensor, theirs.pop(name).tensor, theirs.pop(scales).tensor)
        for name, scales in list(quantized_pairs(ours, theirs))
    }
    verdicts = engine.map(lambda name: compare_quantized(name, *pairs[name], engine), list(pairs))
    return {name: f"FP8 in OTHER, {own}" for name, own in zip(pairs, verdicts, strict=True)}


def _as_held_by(side: Checkpoint, entry: Entry, tensor: Node) -> Node:
    """Widen a weight whose counterpart is a master, with no 16-bit form beside it."""
    is_wide_weight = entry.kind is Kind.WEIGHT and entry.tensor.dtype == FLOAT32
    return widen(tensor) if is_wide_weight and format_of(side).framework.widens_weights else tensor


def _lone_values(sides: Sequence[Checkpoint]) -> dict[str, str]:
    """Find state with no digest, which differs only where the other side has no state at all."""
    states = [side.of_kind(Kind.OPTIMIZER) for side in sides]
    if all(states) or not lists_everything(sides[1]):
        return {}
    return {
        entry.name: f"only in {label}"
        for label, own in zip(LABELS, states, strict=True)
        for entry in own
        if not entry.is_tensor
    }


def _without_padding(one: Node, other: Node, rows: int | None) -> tuple[Node, Node]:
    """Cut two vocabularies to their true rows. What the padding holds is no part of the model."""
    if rows and all(tensor.shape and tensor.shape[0] >= rows for tensor in (one, other)):
        return ops.with_rows(one, rows), ops.with_rows(other, rows)
    return one, other


def _compare_forms(one: Node, other: Node) -> Iterator[str]:
    if one.shape != other.shape:
        yield f"shape {list(one.shape)} against {list(other.shape)}"
    if one.dtype != other.dtype:
        yield f"{one.dtype} against {other.dtype}"


def _compare_values(name: str, one: Node, other: Node, engine: Engine) -> Iterator[str]:
    if one.shape == other.shape:
        with suppress(CheckpointError, ConversionError):
            count, largest = measure_difference(engine, name, one, other)
            if count:
                yield f"{count:,} of {one.box.volume:,} elements differ, by at most {largest:.6g}"
