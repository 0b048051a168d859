"""`load`, from top to bottom."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.arguments import PathLike
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import BFLOAT16, CASTABLE, FLOAT16, FLOAT32
from reshard._core.errors import ConversionError, UsageError, some_of, suggestion
from reshard._core.graph import Node
from reshard._core.reports import LoadReport
from reshard._edits.quantization import quantized_weights
from reshard._edits.rank_order import COLUMNS, order_warning
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.trees import held_tensors, value_of
from reshard._interop.frameworks import dtype_of, module_for
from reshard._interop.load_targets import LoadTarget, framework_of, memory_of
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._pipeline.architectures import try_reading
from reshard._pipeline.goal import Job, Names
from reshard._pipeline.request import Request
from reshard._pipeline.steps import apply_edits, log_warnings
from reshard._storage.reader import Reader


class _Fill(NamedTuple):
    name: str
    local: Any
    node: Node


class _Plan(NamedTuple):
    checkpoint: Checkpoint
    found: dict[str, Entry]
    """By the target's key."""
    fills: list[_Fill]


def fill_target(target: Any, src: PathLike, request: Request) -> LoadReport:
    started, given = time.perf_counter(), LoadTarget(target)
    wanted = given.tensors
    with Reader() as reader:
        source = request.open(src, reader)
        if given.is_nested:
            source = request.with_training_state(source, reader)
        source.require_sound()
        beside = {entry.name for entry in source.of_kind(Kind.OTHER)}.intersection(wanted)
        state = "all" if given.is_nested else "model"
        job = request.decide(source, reader, state).selecting(also=beside)
        _require_room_for_state(given, source)
        checkpoint, found, fills = _plan_in_either_form(wanted, job)
        log_warnings(checkpoint.log.warnings)
        _warn_of_rank_order(checkpoint, fills)
        engine = request.settings.local_engine(reader)
        with reader.objects_checked():
            for name, local, node in fills:
                module_for(framework_of(local)).fill(local, name, node, engine)
        given.hand_back()
        if given.values:
            kept = some_of(given.values, 8)
            log_warnings([f"load fills only tensors, so these keep their values: {kept}."])
        used = {entry.name for entry in found.values()}
        unused = tuple(e.name for e in checkpoint.of_kind(Kind.WEIGHT) if e.name not in used)
        seconds = time.perf_counter() - started
        return LoadReport(len(found), reader.bytes_read, seconds, unused, tuple(given.values))


def _plan(wanted: Mapping[str, Any], job: Job) -> _Plan:
    checkpoint = apply_edits(job)
    found = _match_keys(wanted, checkpoint, _within_values(wanted, job.source, job.reader))
    _require_whole_weights(checkpoint, {e.name: wanted[key] for key, e in found.items()})
    fills = [fill for key, entry in found.items() for fill in _fills(wanted[key], entry)]
    return _Plan(checkpoint, found, fills)


def _require_whole_weights(checkpoint: Checkpoint, targets: Mapping[str, Any]) -> None:
    """Refuse a target that would get a quantized weight without its companions as they are."""
    for weight in quantized_weights(checkpoint).values():
        for name in weight.parts if weight.codes in targets else ():
            stored = checkpoint.entries[name].tensor.dtype
            dtype = dtype_of(targets[name], name) if name in targets else None
            is_widened = dtype == FLOAT32 and stored in (BFLOAT16, FLOAT16) and name != weight.codes
            if dtype != stored and not is_widened:
                fault = f"has {name} as {dtype}, not {stored}" if dtype else f"lacks {name}"
                way = ", or pass dequantize=True" if weight.decoder else ""
                raise ConversionError(
                    f"{weight}, but the target {fault}. Nothing was loaded. Load into a model "
                    f"that is quantized in the same way{way}."
                )


def _plan_in_either_form(wanted: Mapping[str, Any], job: Job) -> _Plan:
    """Take the names that were asked for or, if they do not fit, those of the live model."""
    try:
        return _plan(wanted, job)
    except ConversionError as misfit:
        goal, usual = job.goal, NAMINGS[USUAL_NAMING]
        is_usual = goal.names.naming is usual or try_reading(job.source) is not None
        if goal.has_rules or goal.names.naming not in (None, usual) or not is_usual:
            raise
        names = Names(NAMINGS[usual.in_memory or usual.name], is_asked=True)
        with suppress(ConversionError):
            return _plan(wanted, job._replace(goal=goal._replace(names=names)))
        raise misfit


def _warn_of_rank_order(checkpoint: Checkpoint, fills: list[_Fill]) -> None:
    parts = {fill.name: fill.node for fill in fills if len(fill.node.shape) == 2}

    loaded = checkpoint.with_entries(e for e in checkpoint.tensors() if e.name in parts)

    def ranks(weight: Entry) -> int:
        return weight.tensor.shape[COLUMNS] // parts[weight.name].shape[COLUMNS]

    if wrong := order_warning(loaded, ranks):
        log_warnings([wrong])


def _by_key(checkpoint: Checkpoint) -> dict[str, Entry]:
    """Index the tensors by the trainer's key, and by that of torch's `get_state_dict`."""
    tensors = checkpoint.tensors()
    containers = {Kind.WEIGHT: "model.", Kind.OPTIMIZER: "optimizer.state.", Kind.OTHER: ""}
    return {
        **{containers[entry.kind] + entry.name: entry for entry in tensors},
        **{strip_wrappers(checkpoint.nesting.place_of(entry).key): entry for entry in tensors},
    }


def _require_room_for_state(given: LoadTarget, source: Checkpoint) -> None:
    if given.fresh_optimizers and source.of_kind(Kind.OPTIMIZER):
        raise UsageError(
            f"The target's {given.fresh_optimizers[0]} is an optimizer that has no state yet, so "
            "it cannot be filled. Pass the result of torch's get_state_dict if the checkpoint was "
            "saved from that, or else let the optimizer take one step first."
        )


def _within_values(
    wanted: Mapping[str, Any], source: Checkpoint, reader: Reader
) -> dict[str, Entry]:
    """Find wanted tensors in a tuple or the like, which the source holds as one value."""
    values = {e.place.key: e for e in source.of_kind(Kind.OTHER) if e.place and not e.is_tensor}
    depths: dict[str, int] = {}
    for steps in (key.split(".") for key in wanted if values):
        for length in range(1, len(steps) + 1):
            if (start := ".".join(steps[:length])) in values:
                depths[start] = max(depths.get(start, 0), len(steps) - length)
    return {
        key: Entry(key, Kind.OTHER, node)
        for start, depth in depths.items()
        for key, node in held_tensors(value_of(values[start], reader), start, depth)
    }


def _match_keys(
    wanted: Mapping[str, Any], checkpoint: Checkpoint, within_values: Mapping[str, Entry]
) -> dict[str, Entry]:
    by_name = {entry.name: entry for entry in checkpoint.tensors()}
    # One spelling serves all keys: `model.x` may be a name, or `x` within the container `model`.
    spelled = max(
        (by_name, _by_key(checkpoint)),
        key=lambda known: sum(strip_wrappers(key) in known for key in wanted),
    )
    lookup = {**within_values, **spelled}
    found = {key: lookup[strip_wrappers(key)] for key in wanted if strip_wrappers(key) in lookup}
    filled = {memory_of(wanted[key]) for key in found}
    if missing := [
        key for key in wanted if key not in found and memory_of(wanted[key]) not in filled
    ]:
        raise ConversionError(
            f"{checkpoint.path} lacks {some_of(missing)}.{suggestion(missing[0], lookup)} "
            "Nothing was loaded. The arguments names and rules can rename."
        )
    return found


def _fills(tensor: Any, entry: Entry) -> Iterator[_Fill]:
    name, node = entry.name, entry.tensor
    shape = tuple(getattr(tensor, "global_shape", None) or tensor.shape)
    if shape != node.shape:
        raise ConversionError(
            f"{name} has the shape {list(node.shape)} in the checkpoint, but {list(shape)} here. "
            "Nothing was loaded."
        )
    for local, part in module_for(framework_of(tensor)).local_parts(tensor, node, name):
        dtype = dtype_of(local, name)
        if getattr(local, "is_meta", False) is True:
            raise ConversionError(f"{name} is on the meta device. Call to_empty() first.")
        if dtype != node.dtype and not {dtype, node.dtype} <= CASTABLE:
            raise ConversionError(f"{name} is {node.dtype} in the checkpoint, but {dtype} here.")
        if part.box.volume:
            if tuple(local.shape) != part.shape:
                raise ConversionError(
                    f"{name}: this rank's shard has the shape {list(local.shape)}, but its "
                    f"placements give {list(part.shape)}."
                )
            yield _Fill(name, local, ops.cast(part, dtype))
