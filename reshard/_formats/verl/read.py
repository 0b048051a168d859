"""Reading per-rank state dicts. There is no index: each file says what its own rank holds."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Record, Tensor
from reshard._containers.torch_load import load_torch
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind, Place, Tree, dotted
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.shards import Shard
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.keys import Item, classify, strip_wrappers
from reshard._formats.common.rank_files import look_alike
from reshard._formats.common.scalars import plain
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import flatten
from reshard._formats.common.wrapped import kind_of, mesh_names, mesh_shape, unwrap
from reshard._formats.contract import Source
from reshard._formats.ranks.names import is_optimizers
from reshard._formats.ranks.sets import model_sets, only_set, state_beside
from reshard._formats.verl.detection import (
    MODEL_FILES,
    STATE_FILES,
)
from reshard._formats.verl.flat_read import (
    Vectors,
    flattening_of,
    with_state_by_weight,
    with_state_unreadable,
)
from reshard._formats.verl.naming import name_state
from reshard._formats.verl.origin import Origin
from reshard._formats.verl.stages import JoinedOptimizer
from reshard._storage.reader import Reader

SETTINGS = "fsdp_config.json"
_OWN_EXPERTS = "ep_fsdp"
"""The mesh axis over which VeOmni shards the experts that a rank was left with."""
_CONTAINERS = {"model": ("model",), "optim": ("optimizer",), "extra_state": ()}


def specs_in(path: str, reader: Reader) -> dict[KeyPath, Record]:
    """Read the specs of the DTensors in one rank's model file, by their paths within it."""
    items = _items_of(load_torch(reader.open(path)), path)
    values = ((item.place.path or (), _value(item)) for item in items)
    specs = {key: unwrap(value).spec for key, value in values if kind_of(value)}
    return {key: spec for key, spec in specs.items() if spec}


def read(source: Source) -> Checkpoint:
    source_files, origin = SourceFiles(source), Origin()
    series = _verl_series(source) or _plain_series(source)
    items: list[Item] = []
    vectors = Vectors({}, (), 1)
    for root, names in series:
        own = _Series(source_files, origin, root, names)
        if root == _CONTAINERS["optim"] and origin.stages:
            own.join_stages(items)
        items += own.items()
        if root == _CONTAINERS["optim"]:
            vectors = Vectors(own.vectors, names, origin.parts(len(names)))
    _require_all_experts(origin, source.folder)
    ranks = len(series[0][1])
    layout = _layout(origin, ranks)
    checkpoint = source_files.checkpoint(
        *classify(items), ranks=ranks, layout=layout, native=origin
    )
    paths = {w.name: w.place.path for w in checkpoint.of_kind(Kind.WEIGHT) if w.place}
    origin.weights = sorted(paths)
    wrapped, is_suspect = origin.wrapped, ranks > 1 and not checkpoint.source.problems
    if wrapped:
        buffers = {name for name in paths if paths[name] not in wrapped}
        if origin.has_plain_parameters:
            buffers &= buffer_names(checkpoint)
        checkpoint = checkpoint.with_model(buffers=buffers)
    elif is_suspect and not _is_uncut(checkpoint, origin, source):
        raise CheckpointError(
            f"The rank files in {source.folder} hold plain tensors, which do not record how they "
            "were cut. Describe that with --from-layout."
        )
    return _with_named_state(checkpoint, origin, vectors, source.reader)


def _require_all_experts(origin: Origin, folder: str) -> None:
    if _OWN_EXPERTS in origin.axes and "ep" not in origin.axes:
        raise CheckpointError(
            f"The rank files in {folder} are of VeOmni's expert parallelism, whose DTensors each "
            "describe only one rank's experts, and reshard cannot join those. Pass a Hugging Face "
            "folder of that model."
        )


def _with_named_state(
    checkpoint: Checkpoint, origin: Origin, vectors: Vectors, reader: Reader
) -> Checkpoint:
    if origin.has_plain_parameters:
        return name_state(checkpoint, reader)
    if origin.wrapped and _has_flat_state(checkpoint, origin.wrapped):
        otherwise = with_state_unreadable(checkpoint)
    else:
        otherwise = name_state(checkpoint, reader)
        # On one rank, FSDP1 saves plain weights beside the state of its flat parameters.
        if origin.wrapped or checkpoint.source.ranks > 1 or not otherwise.source.why_unnamed:
            return otherwise
    origin.flattening = flattening_of(checkpoint, vectors, reader)
    if origin.flattening is None:
        return otherwise
    return with_state_by_weight(checkpoint, origin.flattening, vectors)


def _state_tensors(checkpoint: Checkpoint) -> list[Entry]:
    return [entry for entry in checkpoint.of_kind(Kind.OPTIMIZER) if entry.is_tensor]


def _has_flat_state(checkpoint: Checkpoint, wrapped: set[KeyPath]) -> bool:
    states = (entry for entry in _state_tensors(checkpoint) if entry.tensor.box.volume > 1)
    return any(entry.place and entry.place.path not in wrapped for entry in states)


def _is_uncut(checkpoint: Checkpoint, origin: Origin, source: Source) -> bool:
    """Whether each rank has whole weights. FSDP cuts no buffer, and it may have only those."""
    if origin.stages:
        return SETTINGS in source.listing and _are_copies(checkpoint, source.reader)
    return (
        SETTINGS in source.listing
        and source.names(MODEL_FILES)
        and not any(entry.tensor.shape for entry in _state_tensors(checkpoint))
        and all(len(w.shards) == checkpoint.source.ranks for w in checkpoint.of_kind(Kind.WEIGHT))
        and _are_copies(checkpoint, source.reader)
    )


def _are_copies(checkpoint: Checkpoint, reader: Reader) -> bool:
    return all(
        look_alike(weight.shards[0].data, shard.data, reader)
        for weight in checkpoint.of_kind(Kind.WEIGHT)
        for shard in weight.shards
    )


def _layout(origin: Origin, ranks: int) -> str:
    if origin.is_model_parallel and origin.sizes:
        return origin.sizes
    spec = origin.any_spec
    if spec is None or spec.fields["mesh"].fields["_coordinate_on_dim"] is None:
        return f"fsdp={ranks}"
    mesh = spec.fields["mesh"].fields
    shape, names = mesh_shape(mesh), mesh_names(mesh)
    if names is None or len(names) != len(shape):
        return "a mesh of " + " x ".join(map(str, shape))
    return " ".join(f"{name!s:.20}={size}" for name, size in zip(names, shape, strict=True))


def _verl_series(source: Source) -> list[tuple[KeyPath, list[str]]]:
    found = [] if source.file else source.matching(f"{MODEL_FILES}|{STATE_FILES}")
    worlds = sorted({int(re.findall(r"\d+", name)[0]) for name in found})
    if len(worlds) > 1 or worlds == [0]:
        raise CheckpointError(
            f"{source.folder} has files of the world sizes {', '.join(map(str, worlds))}, so of "
            "different saves. Move all but one set away."
        )
    return [
        (root, [f"{kind}_world_size_{world}_rank_{rank}.pt" for rank in range(world)])
        for world in worlds
        for kind, root in _CONTAINERS.items()
        if kind == "model" or any(name.startswith(kind) for name in found)
    ]


def _plain_series(source: Source) -> list[tuple[KeyPath, list[str]]]:
    """List the files of any other trainer that saves its DTensors or ShardedTensors by rank."""
    model = only_set(model_sets(source))
    optimizers = [r for r in state_beside(source, model) if is_optimizers(r.pattern)]
    if len(optimizers) > 1:
        firsts = ", ".join(ranks.names[0] for ranks in (model, *optimizers))
        raise CheckpointError(
            f"{source.folder} must hold one model's rank files, but has {firsts}."
        )
    longest = max((model, *optimizers), key=lambda ranks: len(ranks.expected_names()))
    roots: list[KeyPath] = [("model",), ("optimizer",)] if optimizers else [()]
    return [
        (root, ranks.expected_names(longest))
        for root, ranks in zip(roots, (model, *optimizers), strict=True)
    ]


class _Part(NamedTuple):
    """What one rank holds of a DTensor or ShardedTensor, without the spec."""

    dtype: DType
    shape: Shape
    pieces: Sequence[tuple[Box, Node]]
    is_dtensor: bool


class _Series:
    """The files of all ranks that hold one state dict."""

    def __init__(self, files: SourceFiles, origin: Origin, root: KeyPath, names: list[str]) -> None:
        self._files, self._origin, self._root, self._names = files, origin, root, names
        self._paths = [files.source.path(name) for name in names]
        self._is_whole = True
        self.vectors: dict[KeyPath, dict[int, Node]] = {}
        """Each rank's own tensor, of the optimizer's plain ones with one axis."""
        self._joined: JoinedOptimizer | None = None

    def join_stages(self, model: Sequence[Item]) -> None:
        """Number the optimizer's state through all stages, going by the first rank of each."""
        origin = self._origin
        self._joined = JoinedOptimizer(self._files.source.reader)
        firsts = {stage: rank for rank, stage in reversed(origin.stage_of.items())}
        tensors = {it.place.path or (): it for it in model if isinstance(it.content, Node)}
        for stage, rank in sorted(firsts.items()):
            weights = [
                Entry(strip_wrappers(dotted(path[1:])), Kind.WEIGHT, item.content, item.shards)
                for path, item in tensors.items()
                if path in origin.stages[stage]
            ]
            self._joined.add(stage, self._files.parsed_once(self._names[rank], load_torch), weights)

    def items(self) -> Iterator[Item]:
        by_path: dict[KeyPath, dict[int, Item | _Part]] = {}
        ranks = []
        for rank, name in enumerate(self._names):
            saved = self._saved_by(rank)
            if saved is None:
                self._is_whole = False
                continue
            ranks.append(rank)
            for item in _items_of(saved, name):
                path = (*self._root, *(item.place.path or ()))
                is_wrapped = kind_of(_value(item)) is not None
                by_path.setdefault(path, {})[rank] = self._part(item, rank) if is_wrapped else item
        if self._names[0].startswith("model_world_size"):
            self._find_stages(by_path, ranks)
        self._compare_steps(by_path)
        for path, held in by_path.items():
            yield self._join(Place(dotted(path), path), held)

    def _saved_by(self, rank: int) -> Any:
        """Return None if its file is damaged, or the model file that tells its stage."""
        saved = self._files.parsed_once(self._names[rank], load_torch)
        if self._joined is None:
            return saved
        stage = self._origin.stage_of.get(rank)
        return None if stage is None else self._joined.renumbered(stage, saved)

    def _find_stages(self, by_path: Mapping[KeyPath, Collection[int]], ranks: list[int]) -> None:
        """Take ranks with the same names for a stage, unless one only adds to the others' names."""
        if all(len(held) == len(self._names) for held in by_path.values()):
            return
        paths = {rank: set[KeyPath]() for rank in ranks}
        for path, held in by_path.items():
            for rank in held:
                paths[rank].add(path)
        if not all(paths.values()) or all(len(own) < len(by_path) for own in paths.values()):
            stages: dict[frozenset[KeyPath], int] = {}
            for rank in sorted(paths):
                self._origin.stage_of[rank] = stages.setdefault(frozenset(paths[rank]), len(stages))
            self._origin.stages = list(stages)

    def _compare_steps(self, by_path: Mapping[KeyPath, Mapping[int, Item | _Part]]) -> None:
        counters = (held for path, held in by_path.items() if path[-1] in ("step", "last_epoch"))
        steps = {
            rank: plain(_value(item), self._files.source.reader)
            for rank, item in next(counters, {}).items()
            if isinstance(item, Item)
        }
        numbers = {rank: step for rank, step in steps.items() if type(step) in (int, float)}
        first = min(numbers, default=0)
        for rank, step in numbers.items():
            if step != numbers[first]:
                self._files.mixed_saves(
                    self._names[rank], f"{step:g}", self._names[first], f"{numbers[first]:g}"
                )

    def _join(self, place: Place, held: Mapping[int, Item | _Part]) -> Item:
        parts = {rank: part for rank, part in held.items() if isinstance(part, _Part)}
        items = {rank: item for rank, item in held.items() if isinstance(item, Item)}
        if parts and items:
            raise CheckpointError(
                f"{self._paths[min(parts)]} holds a part of {place.key}, but "
                f"{self._names[min(items)]} a plain value. They come from different saves."
            )
        return self._from_parts(place, parts) if parts else self._from_copies(place, items)

    def _from_copies(self, place: Place, held: Mapping[int, Item]) -> Item:
        assert place.path is not None
        first = next(iter(held.values()))
        if self._names[0].startswith("extra_state"):
            self._origin.by_rank[place.path] = [_value(item) for item in held.values()]
        elif isinstance(first.content, Node) and self._root == ("model",):
            shards = [
                shard._replace(rank=rank, replica=item is not first)
                for rank, item in held.items()
                for shard in item.shards
            ]
            dtype, shape = first.content.dtype, first.content.shape
            return Item(place, self._files.tensor(place.key, dtype, shape, shards), shards)
        elif self._root == _CONTAINERS["optim"]:
            nodes = {rank: it.content for rank, it in held.items() if isinstance(it.content, Node)}
            if nodes and all(len(node.shape) == 1 for node in nodes.values()):
                self.vectors[place.path] = nodes
        return first._replace(place=place)

    def _from_parts(self, place: Place, parts: Mapping[int, _Part]) -> Item:
        assert place.path is not None
        dtype, shape, _, is_dtensor = next(iter(parts.values()))
        if is_dtensor:
            self._origin.dtensors[place.path] = self._paths
        else:
            self._origin.sharded_tensors.add(place.path)
        shards, seen = [], set[Box]()
        for rank, part in parts.items():
            if part.shape != shape:
                self._files.damage(
                    self._names[rank],
                    f"{self._paths[rank]} has other shapes than the first rank's file. They come "
                    "from different saves.",
                    place.key,
                )
                continue
            for box, data in part.pieces:
                if box.volume:
                    shards.append(Shard(box, self._names[rank], rank, data, None, box in seen))
                    seen.add(box)
        if not self._is_whole and sum(box.volume for box in seen) < Box.whole(shape).volume:
            return Item(place, self._files.cost(place.key, dtype, shape), shards)
        return Item(place, self._files.tensor(place.key, dtype, shape, shards), shards)

    def _part(self, item: Item, rank: int) -> _Part:
        try:
            dtype, shape, pieces, spec = unwrap(_value(item))
            if spec is not None:
                self._origin.add_spec(spec)
        except (AttributeError, LookupError, TypeError, ValueError) as cause:
            path = self._paths[rank]
            raise CheckpointError(f"{path}: cannot read {item.place.key}: {cause}.") from cause
        return _Part(dtype, shape, pieces, spec is not None)


def _items_of(saved: Any, file: str) -> list[Item]:
    return flatten(saved if isinstance(saved, dict) else {"value": saved}, file)[0]


def _value(item: Item) -> Any:
    if isinstance(item.content, Tree):
        return item.content.root
    return Tensor(item.content) if isinstance(item.content, Node) else None
