"""Reading per-rank state dicts. There is no index: each file says what its own rank holds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Record, Tensor
from reshard._containers.torch_load import load_torch
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind, Place, Tree, dotted
from reshard._core.dtypes import DType
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.graph import Damaged, Node
from reshard._core.shards import Shard
from reshard._formats.common.keys import Item, classify
from reshard._formats.common.rank_files import look_alike
from reshard._formats.common.scalars import plain
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import flatten
from reshard._formats.contract import Source
from reshard._formats.verl.naming import name_state
from reshard._formats.verl.wrapped import kind_of, mesh_shape, unwrap
from reshard._optimizer.slots import swap_entries
from reshard._storage.reader import Reader

MODEL_FILES = r"model_world_size_\d{1,5}_rank_\d{1,5}\.pt"
STATE_FILES = r"(optim|extra_state)_world_size_\d{1,5}_rank_\d{1,5}\.pt"
SETTINGS = "fsdp_config.json"
_OTHER_FILES = r"(?!\.|rank_\d{5}\.pt|rng_|random_)(.*rank[_-]?)(\d{1,5})(\D*\.(?:pt|pth|bin))"
_CONTAINERS = {"model": ("model",), "optim": ("optimizer",), "extra_state": ()}


@dataclass
class Origin:
    """How the ranks held their tensors.

    Each rank's file describes all ranks, so keeping every spec would take quadratic memory.
    """

    any_spec: Record | None = None
    dtensors: dict[KeyPath, Sequence[str]] = field(default_factory=dict)
    """The paths of each DTensor's files, by rank."""
    sharded_tensors: set[KeyPath] = field(default_factory=set)
    by_rank: dict[KeyPath, list[Any]] = field(default_factory=dict)
    """The values of the extra state, which has each rank's RNG."""
    weights: Sequence[str] = ()
    """The names of the weights, sorted."""

    @property
    def wrapped(self) -> set[KeyPath]:
        return self.dtensors.keys() | self.sharded_tensors


def specs_in(path: str, reader: Reader) -> dict[KeyPath, Record | None]:
    """Read the specs of the DTensors in one rank's model file, by their paths within it."""
    items = _items_of(load_torch(reader.open(path)), path)
    values = ((item.place.path or (), _value(item)) for item in items)
    return {key: unwrap(value).spec for key, value in values if kind_of(value)}


def detect(source: Source) -> bool:
    if source.file is not None or source.layout_file is not None:
        return False
    is_verl = source.names(f"{MODEL_FILES}|{STATE_FILES}")
    return is_verl or any(len(names) > 1 for names in _other_series(source).values())


def read(source: Source) -> Checkpoint:
    source_files, origin = SourceFiles(source), Origin()
    series = _verl_series(source) or _plain_series(source)
    items: list[Item] = []
    for root, names in series:
        items += _Series(source_files, origin, root, names).items()
    ranks = len(series[0][1])
    layout = _layout(origin, ranks)
    checkpoint = source_files.checkpoint(
        *classify(items), ranks=ranks, layout=layout, native=origin
    )
    paths = {w.name: w.place.path for w in checkpoint.of_kind(Kind.WEIGHT) if w.place}
    origin.weights = sorted(paths)
    if wrapped := origin.wrapped:
        checkpoint = checkpoint.with_model(buffers={n for n in paths if paths[n] not in wrapped})
        if _has_flat_state(checkpoint, wrapped):
            return _mark_state_unreadable(checkpoint)
    elif ranks > 1 and not checkpoint.source.problems and not _is_uncut(checkpoint, source):
        raise CheckpointError(
            f"The rank files in {source.folder} hold plain tensors, which do not record how they "
            "were cut. Describe that with --from-layout, or pass one file if they are all alike."
        )
    return name_state(checkpoint, source.reader)


def _state_tensors(checkpoint: Checkpoint) -> list[Entry]:
    return [entry for entry in checkpoint.of_kind(Kind.OPTIMIZER) if entry.is_tensor]


def _has_flat_state(checkpoint: Checkpoint, wrapped: set[KeyPath]) -> bool:
    states = (entry for entry in _state_tensors(checkpoint) if entry.tensor.box.volume > 1)
    return any(entry.place and entry.place.path not in wrapped for entry in states)


def _mark_state_unreadable(checkpoint: Checkpoint) -> Checkpoint:
    reason = (
        f"The optimizer state in {checkpoint.folder} is FSDP1's: pieces of flat parameters, with "
        f"neither names nor shapes. {WEIGHTS_ALONE}"
    )
    lost = [
        entry._replace(content=Damaged(entry.tensor.dtype, entry.tensor.shape, reason), shards=())
        for entry in _state_tensors(checkpoint)
    ]
    return swap_entries(checkpoint, new=lost).with_source(why_unnamed=reason)


def _is_uncut(checkpoint: Checkpoint, source: Source) -> bool:
    """Whether each rank has the whole model. FSDP cuts no buffer, and it may have only those."""
    return (
        SETTINGS in source.listing
        and source.names(MODEL_FILES)
        and not any(entry.tensor.shape for entry in _state_tensors(checkpoint))
        and all(
            len(weight.shards) == checkpoint.source.ranks
            and all(look_alike(weight.shards[0].data, s.data, source.reader) for s in weight.shards)
            for weight in checkpoint.of_kind(Kind.WEIGHT)
        )
    )


def _layout(origin: Origin, ranks: int) -> str:
    spec = origin.any_spec
    if spec is None or spec.fields["mesh"].fields["_coordinate_on_dim"] is None:
        return f"fsdp={ranks}"
    mesh = spec.fields["mesh"].fields
    shape, names = mesh_shape(mesh), mesh.get("_mesh_dim_names") or mesh.get("mesh_dim_names")
    if not isinstance(names, tuple) or len(names) != len(shape):
        return "a mesh of " + " x ".join(map(str, shape))
    return " ".join(f"{name!s:.20}={size}" for name, size in zip(names, shape, strict=True))


def _verl_series(source: Source) -> list[tuple[KeyPath, list[str]]]:
    found = source.matching(f"{MODEL_FILES}|{STATE_FILES}")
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


def _other_series(source: Source) -> dict[tuple[str, str], dict[int, str]]:
    series: dict[tuple[str, str], dict[int, str]] = {}
    for name in source.matching(_OTHER_FILES):
        if found := re.fullmatch(_OTHER_FILES, name):
            series.setdefault((found[1], found[3]), {})[int(found[2])] = name
    return series


def _plain_series(source: Source) -> list[tuple[KeyPath, list[str]]]:
    series = _other_series(source)
    optimizers = [key for key in series if "optim" in "".join(key)]
    models = [key for key in series if key not in optimizers]
    if len(models) != 1 or len(optimizers) > 1:
        firsts = ", ".join(names[min(names)] for names in series.values()) or "no rank files"
        raise CheckpointError(
            f"{source.folder} must hold one model's rank files, but has {firsts}."
        )
    ranks = 1 + max(rank for names in series.values() for rank in names)
    roots: list[KeyPath] = [("model",), ("optimizer",)] if optimizers else [()]
    return [
        (root, [series[key].get(rank, f"{key[0]}{rank}{key[1]}") for rank in range(ranks)])
        for root, key in zip(roots, models + optimizers, strict=True)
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

    def items(self) -> Iterator[Item]:
        by_path: dict[KeyPath, dict[int, Item | _Part]] = {}
        for rank, name in enumerate(self._names):
            saved = self._files.parsed_once(name, load_torch)
            if saved is None:
                self._is_whole = False
                continue
            for item in _items_of(saved, name):
                path = (*self._root, *(item.place.path or ()))
                is_wrapped = kind_of(_value(item)) is not None
                by_path.setdefault(path, {})[rank] = self._part(item, rank) if is_wrapped else item
        self._compare_steps(by_path)
        for path, held in by_path.items():
            yield self._join(Place(dotted(path), path), held)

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
        except (AttributeError, LookupError, TypeError, ValueError) as cause:
            path = self._paths[rank]
            raise CheckpointError(f"{path}: cannot read {item.place.key}: {cause}.") from cause
        self._origin.any_spec = self._origin.any_spec or spec
        return _Part(dtype, shape, pieces, spec is not None)


def _items_of(saved: Any, file: str) -> list[Item]:
    return flatten(saved if isinstance(saved, dict) else {"value": saved}, file)[0]


def _value(item: Item) -> Any:
    if isinstance(item.content, Tree):
        return item.content.root
    return Tensor(item.content) if isinstance(item.content, Node) else None
