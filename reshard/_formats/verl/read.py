"""Reading per-rank state dicts. There is no index: each file says what its own rank holds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reshard._containers.pickles.inert import Record, Tensor
from reshard._containers.torch_load import load_torch
from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, KeyPath, Kind, Place, Tree, dotted
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.graph import Damaged, Node
from reshard._core.shards import Shard
from reshard._core.training import UNNAMED
from reshard._formats.buffers import BUFFERS
from reshard._formats.contract import Source
from reshard._formats.inventory import Inventory
from reshard._formats.keys import Item, classify
from reshard._formats.scalars import plain
from reshard._formats.trees import flatten
from reshard._formats.verl.naming import with_named_state
from reshard._formats.verl.wrapped import Wrapped, kind_of, mesh_shape, unwrap

MODEL_FILES = r"model_world_size_\d{1,5}_rank_\d{1,5}\.pt"
STATE_FILES = r"(optim|extra_state)_world_size_\d{1,5}_rank_\d{1,5}\.pt"
ORIGIN = "verl"
_OTHER_FILES = r"(?!\.|rank_\d{5}\.pt|rng_|random_)(.*rank[_-]?)(\d{1,5})(\D*\.(?:pt|pth|bin))"
_CONTAINERS = {"model": ("model",), "optim": ("optimizer",), "extra_state": ()}


@dataclass
class Origin:
    """How the ranks held their tensors."""

    specs: dict[KeyPath, list[Record | None]] = field(default_factory=dict)
    """Of each DTensor, by rank."""
    sharded_tensors: set[KeyPath] = field(default_factory=set)
    by_rank: dict[KeyPath, list[Any]] = field(default_factory=dict)
    """The values of the extra state, which has each rank's RNG."""

    @property
    def any_spec(self) -> Record | None:
        return next((spec for specs in self.specs.values() for spec in specs if spec), None)


def detect(source: Source) -> bool:
    if source.file is not None or source.layout_file is not None:
        return False
    return source.names(f"{MODEL_FILES}|{STATE_FILES}") or any(
        len(names) > 1 for names in _other_series(source).values()
    )


def read(source: Source) -> Checkpoint:
    inventory, origin = Inventory(source), Origin()
    series = _verl_series(source) or _plain_series(source)
    items = [
        item for root, names in series for item in _Series(inventory, origin, root, names).items()
    ]
    entries, nesting = classify(items)
    ranks = len(series[0][1])
    wrapped = origin.specs.keys() | origin.sharded_tensors
    weights = [entry for entry in entries if entry.kind is Kind.WEIGHT and entry.place]
    extras: dict[str, Any] = {ORIGIN: origin}
    if wrapped:
        extras[BUFFERS] = {w.name for w in weights if w.place and w.place.path not in wrapped}
    checkpoint = inventory.checkpoint(
        "verl", entries, nesting, ranks=ranks, layout=_layout(origin, ranks), extras=extras
    )
    if ranks > 1 and not wrapped and not checkpoint.problems:
        raise CheckpointError(
            f"The rank files in {source.folder} hold plain tensors, which do not record how they "
            "were cut. Describe that with --from-layout, or pass one file if they are all alike."
        )
    is_flat = wrapped and any(
        entry.is_tensor
        and entry.tensor.box.volume > 1
        and entry.place
        and entry.place.path not in wrapped
        for entry in checkpoint.of_kind(Kind.OPTIMIZER)
    )
    if not is_flat:
        return with_named_state(checkpoint, source.reader)
    reason = (
        f"The optimizer state in {source.folder} is FSDP1's: pieces of flat parameters, with "
        f"neither names nor shapes. {WEIGHTS_ALONE}"
    )
    lost = (
        e._replace(content=Damaged(e.tensor.dtype, e.tensor.shape, reason), shards=())
        if e.kind is Kind.OPTIMIZER and e.is_tensor
        else e
        for e in entries
    )
    return replace(checkpoint.with_entries(lost), extras={**extras, UNNAMED: reason})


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
    for found in filter(
        None, (re.fullmatch(_OTHER_FILES, n) for n in source.matching(_OTHER_FILES))
    ):
        series.setdefault((found[1], found[3]), {})[int(found[2])] = found[0]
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
    return [
        (root, [series[key].get(rank, f"{key[0]}{rank}{key[1]}") for rank in range(ranks)])
        for root, keys in ((("model",) * bool(optimizers), models), (("optimizer",), optimizers))
        for key in keys
    ]


class _Series:
    """The files of all ranks that hold one state dict."""

    def __init__(
        self, inventory: Inventory, origin: Origin, root: KeyPath, names: Sequence[str]
    ) -> None:
        self._inventory, self._origin, self._root, self._names = inventory, origin, root, names

    def items(self) -> Iterator[Item]:
        by_path: dict[KeyPath, dict[int, Item]] = {}
        readable = []
        for rank, name in enumerate(self._names):
            saved = self._inventory.parsed(name, load_torch)
            if saved is not None:
                readable.append(rank)
                for item in flatten(saved if isinstance(saved, dict) else {"value": saved}, name)[
                    0
                ]:
                    by_path.setdefault((*self._root, *(item.place.path or ())), {})[rank] = item
        self._is_whole = len(readable) == len(self._names)
        self._compare_steps(by_path)
        for path, held in by_path.items():
            yield self._joined(Place(dotted(path), path), held)

    def _compare_steps(self, by_path: Mapping[KeyPath, Mapping[int, Item]]) -> None:
        counters = (held for path, held in by_path.items() if path[-1] in ("step", "last_epoch"))
        steps = {
            rank: plain(_value(item), self._inventory.source.reader)
            for rank, item in next(counters, {}).items()
        }
        numbers = {rank: step for rank, step in steps.items() if type(step) in (int, float)}
        for rank, step in numbers.items():
            if step != numbers[first := min(numbers)]:
                self._inventory.mixed_saves(
                    self._names[rank], f"{step:g}", self._names[first], f"{numbers[first]:g}"
                )

    def _joined(self, place: Place, held: Mapping[int, Item]) -> Item:
        assert place.path is not None
        first = next(iter(held.values()))
        if kind_of(_value(first)) is None:
            if self._names[0].startswith("extra_state"):
                self._origin.by_rank[place.path] = [_value(item) for item in held.values()]
            elif isinstance(first.content, Node) and self._root == ("model",):
                shards = [
                    s._replace(rank=r, replica=item is not first)
                    for r, item in held.items()
                    for s in item.shards
                ]
                return Item(
                    place,
                    self._inventory.tensor(
                        place.key, first.content.dtype, first.content.shape, shards
                    ),
                    shards,
                )
            return first._replace(place=place)
        parts = {rank: self._unwrapped(item, rank) for rank, item in held.items()}
        dtype, shape, _, spec = next(iter(parts.values()))
        if spec is None:
            self._origin.sharded_tensors.add(place.path)
        else:
            self._origin.specs[place.path] = [
                parts[r].spec if r in parts else None for r in range(len(self._names))
            ]
        shards, seen = [], set[Box]()
        for rank, part in parts.items():
            if part.shape != shape:
                self._inventory.damage(
                    self._names[rank],
                    f"{self._inventory.source.path(self._names[rank])} has other shapes than the "
                    "first rank's file. They come from different saves.",
                    place.key,
                )
            for box, data in part.pieces if part.shape == shape else ():
                if box.volume:
                    shards.append(Shard(box, self._names[rank], rank, data, None, box in seen))
                    seen.add(box)
        if not self._is_whole and sum(box.volume for box in seen) < Box.whole(shape).volume:
            return Item(place, self._inventory.cost(place.key, dtype, shape), shards)
        return Item(place, self._inventory.tensor(place.key, dtype, shape, shards), shards)

    def _unwrapped(self, item: Item, rank: int) -> Wrapped:
        try:
            return unwrap(_value(item))
        except (AttributeError, LookupError, TypeError, ValueError) as cause:
            raise CheckpointError(
                f"{self._inventory.source.path(self._names[rank])}: cannot read {item.place.key}: "
                f"{cause}."
            ) from cause


def _value(item: Item) -> Any:
    if isinstance(item.content, Tree):
        return item.content.root
    return Tensor(item.content) if isinstance(item.content, Node) else None
