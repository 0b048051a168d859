"""`load`: filling a model or a state dict in place."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard._api import frameworks
from reshard._api.load_targets import LoadTarget, framework_of, memory_of
from reshard._api.options import PathLike, Rules, Size, options_from
from reshard._api.pipeline import edited, log_warnings, read_source
from reshard._api.results import LoadReport
from reshard._core import ops
from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import ConversionError, UsageError, some_of, suggestion
from reshard._core.graph import Node
from reshard._edits.rank_order import COLUMNS, misordered
from reshard._formats.held_tensors import held_tensors
from reshard._formats.keys import unwrapped
from reshard._formats.trees import value_of
from reshard._layout.placements import Cut, held_ranges
from reshard._storage.reader import Reader


class _Fill(NamedTuple):
    name: str
    local: Any
    node: Node


def load(
    target: Any,
    src: PathLike,
    *,
    names: str = "keep",
    rules: Rules | None = None,
    reverse: bool = False,
    dequantize: bool = False,
    from_: str | None = None,
    from_layout: PathLike | None = None,
    config: PathLike | None = None,
    max_memory: Size = "256MiB",
    workers: int | None = None,
) -> LoadReport:
    """Fill every tensor of a torch or Paddle model, or of a state dict, from `src`.

    A state dict may hold modules, lists and other state dicts, as one for `dcp.load` does.
    Of a DTensor or ShardedTensor, this process reads only its own shard, and nothing is
    communicated. Names and shapes are checked before any tensor is changed.
    """
    options, started = options_from(locals()), time.perf_counter()
    from reshard._engine.local import Engine

    given = LoadTarget(target)
    wanted = given.tensors
    with Reader() as reader:
        source = read_source(src, options, reader)
        source.require_sound()
        beside = {entry.name for entry in source.of_kind(Kind.OTHER)}.intersection(wanted)
        state = "all" if given.is_nested else "model"
        checkpoint = edited(source, options, state, reader, also=beside)
        log_warnings(checkpoint.warnings)
        _require_room_for_state(given, source)
        found = _matched(wanted, checkpoint, _within_values(wanted, source, reader))
        fills = [fill for key, entry in found.items() for fill in _fills(wanted[key], entry)]
        _warn_of_rank_order(checkpoint, fills)
        engine = Engine(reader, options.max_memory, options.workers)
        with reader.objects_checked():
            for name, local, node in fills:
                _FILLERS[framework_of(local)](local, name, node, engine)
        given.hand_back()
        if given.values:
            kept = some_of(given.values, 8)
            log_warnings([f"load fills only tensors, so these keep their values: {kept}."])
        used = {entry.name for entry in found.values()}
        unused = tuple(e.name for e in checkpoint.of_kind(Kind.WEIGHT) if e.name not in used)
        seconds = time.perf_counter() - started
        return LoadReport(len(found), reader.bytes_read, seconds, unused, tuple(given.values))


_FILLERS = {
    "torch": frameworks.fill_torch,
    "numpy": frameworks.fill_numpy,
    "paddle": frameworks.fill_paddle,
}


def _warn_of_rank_order(checkpoint: Checkpoint, fills: list[_Fill]) -> None:
    parts = {fill.name: fill.node for fill in fills if len(fill.node.shape) == 2}

    loaded = checkpoint.with_entries(e for e in checkpoint.tensors() if e.name in parts)

    def ranks(weight: Entry) -> int:
        return weight.tensor.shape[COLUMNS] // parts[weight.name].shape[COLUMNS]

    if wrong := misordered(loaded, ranks):
        log_warnings([wrong])


def _by_key(checkpoint: Checkpoint) -> dict[str, Entry]:
    """Each tensor under its name, the trainer's key, and the key of torch's `get_state_dict`."""
    tensors = checkpoint.tensors()
    containers = {Kind.WEIGHT: "model.", Kind.OPTIMIZER: "optimizer.state.", Kind.OTHER: ""}
    return {
        **{containers[entry.kind] + entry.name: entry for entry in tensors},
        **{unwrapped(checkpoint.nesting.place_of(entry).key): entry for entry in tensors},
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
    """The wanted tensors that lie in a tuple or the like, which the source holds as one value."""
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


def _matched(
    wanted: Mapping[str, Any], checkpoint: Checkpoint, within_values: Mapping[str, Entry]
) -> dict[str, Entry]:
    by_name = {entry.name: entry for entry in checkpoint.tensors()}
    # One spelling serves all keys: `model.x` may be a name, or `x` within the container `model`.
    spelled = max(
        (by_name, _by_key(checkpoint)),
        key=lambda known: sum(unwrapped(key) in known for key in wanted),
    )
    lookup = {**within_values, **spelled}
    found = {key: lookup[unwrapped(key)] for key in wanted if unwrapped(key) in lookup}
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
    for local, part in _local_parts(tensor, node, name):
        dtype = frameworks.dtype_of(local, name)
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


def _local_parts(tensor: Any, node: Node, name: str) -> list[tuple[Any, Node]]:
    """The plain tensors that this process holds, each with its part of `node`."""
    if hasattr(tensor, "global_offset"):  # Paddle's ShardedWeight.
        part = ops.crop(node, Box(tuple(tensor.global_offset), tuple(tensor.local_shape)))
        if tensor.is_flattened:
            flat, run = ops.reshape(part, (part.box.volume,)), tensor.flattened_range
            part = ops.narrow(flat, 0, int(run.start), int(run.stop - run.start))
        return [(tensor.local_tensor, part)]
    if framework_of(tensor) == "paddle" and tensor.is_dist():
        raise ConversionError(f"{name} is a Paddle DistTensor. Pass model.sharded_state_dict().")
    if hasattr(tensor, "local_shards"):
        return [
            (s.tensor, ops.crop(node, Box(tuple(s.metadata.shard_offsets), tuple(s.tensor.shape))))
            for s in tensor.local_shards()
        ]
    if hasattr(tensor, "device_mesh") and hasattr(tensor, "to_local"):
        if tensor.device_mesh.get_coordinate() is None:
            return []
        return [(tensor.detach().to_local(), _dtensor_part(tensor, node, name))]
    return [(tensor, node)]


def _dtensor_part(tensor: Any, node: Node, name: str) -> Node:
    mesh, cuts = tensor.device_mesh, []
    for placement, parts, at in zip(
        tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if placement.is_partial():
            raise ConversionError(f"{name} is a partial sum, so this rank holds no slice of it.")
        if not placement.is_replicate():
            factor = int(getattr(placement, "split_factor", 1))
            cuts.append(Cut(placement.dim % len(node.shape), parts, at, factor))
    for axis in {cut.axis for cut in cuts}:
        runs = held_ranges(node.shape[axis], [cut for cut in cuts if cut.axis == axis])
        node = ops.taken(node, axis, runs)
    return node
