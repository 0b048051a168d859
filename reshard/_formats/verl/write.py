"""Writing verl's rank files."""

import shlex
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

from reshard._containers.json_files import json_bytes, read_object
from reshard._containers.pickles.inert import Ordered, Record
from reshard._containers.torch_save import torch_file
from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._core.optimizer import STEP
from reshard._core.output import OutputFile
from reshard._formats.common import param_groups
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.remarks import append_remarks
from reshard._formats.common.role_folders import in_trainer_folders
from reshard._formats.common.trees import nest_like_trainer, rebuild, value_of
from reshard._formats.contract import Target, Written
from reshard._formats.verl.flat_write import FlatState
from reshard._formats.verl.groups import number_groups
from reshard._formats.verl.mesh_forms import Style, choose_style
from reshard._formats.verl.meshes import Specs
from reshard._formats.verl.origin import Origin
from reshard._formats.verl.parallel import Cuts, Parallel, parallel_of
from reshard._formats.verl.read import SETTINGS, specs_in
from reshard._formats.verl.wrapping import dtensor, sharded_tensor
from reshard._storage import files

_MOST_RANKS = 99_999
_CONTENTS = {"model": "model", "optim": "optimizer", "extra": "extra"}
"""What `load_contents` calls the files, by the start of their names."""
_STRATEGIES = ("fsdp", "fsdp2")
_GENERATORS = {"cpu", "numpy", "random"}


def write(checkpoint: Checkpoint, target: Target) -> Written:
    if checkpoint.of_kind(Kind.OPTIMIZER) and checkpoint.source.why_unnamed:
        raise ConversionError(checkpoint.source.why_unnamed)
    if parallel := parallel_of(checkpoint, target.layout.plan):
        target = target._replace(layout=target.layout._replace(ranks=parallel.sizes.ranks))
    if target.layout.ranks > _MOST_RANKS:
        raise ConversionError(f"reshard writes verl's files for at most {_MOST_RANKS:,} ranks.")
    writer = _Writer(checkpoint, target, parallel)
    outputs = [file for rank in reversed(range(writer.ranks)) for file in writer.files(rank)]
    settings = {"FSDP_version": writer.version, "world_size": writer.ranks}
    result = checkpoint.without(writer.left_out).warn(*writer.doubts)
    result = result.with_traits(**writer.traits(outputs))
    written = Written([OutputFile(SETTINGS, json_bytes(settings)), *outputs], result)
    written = in_trainer_folders(written, target, target.has_format_of(written.checkpoint))
    if not writer.is_model_parallel:
        return written
    name = f"model_world_size_{writer.ranks}_rank_RANK.pt"
    path = files.join(target.destination, *filter(None, [written.inner]), name)
    return written._replace(checkpoint=written.checkpoint.with_traits(rank_file=shlex.quote(path)))


class _Writer:
    def __init__(self, checkpoint: Checkpoint, target: Target, parallel: Parallel | None) -> None:
        self._target, self.ranks, self._parallel = target, target.layout.ranks, parallel
        self._model = model = target.like or checkpoint
        self._follows_verl = model.native(Origin) is not None
        self._origin = origin = _origin_to_follow(model, parallel)
        self._own = checkpoint.native(Origin) or Origin()
        self._keeps_meshes = _keeps_meshes(model, target)
        self._keeps_parallel = self._keeps_meshes and origin.is_model_parallel
        self.is_model_parallel = parallel is not None or self._keeps_parallel
        self._parts = origin.parts(self.ranks) if self._keeps_meshes else self.ranks
        self._has_state = bool(checkpoint.of_kind(Kind.OPTIMIZER))
        self.version = self._fsdp_version()
        # On one rank, FSDP1 cuts nothing and loads plain tensors.
        was_plain = self._follows_verl and not origin.wrapped and not origin.stages
        self._is_plain = self.ranks == 1 and (was_plain or self.version == 1)
        self._style = choose_style(origin.any_spec, target.consumers)
        self._specs = Specs(self.ranks, self._style, origin.any_spec)
        self._buffers = buffer_names(model)
        self._paths = _stored_paths(checkpoint)
        nested = nest_like_trainer(checkpoint)
        self._unfit_rng = _unfit_rng(nested, self._style)
        keeps_all = checkpoint.native(Origin) is not None and not target.consumers.releases
        self.left_out = {} if keeps_all else self._unfit_rng
        self._checkpoint = nested.without(self.left_out)
        self._groups, self.doubts, self._suits_verl = number_groups(checkpoint, target)
        self._names_members = parallel is not None or _needs_names(checkpoint)
        self._settings = {entry.name for entry in param_groups.group_entries(checkpoint).values()}
        self._flat = self._flat_state(checkpoint)

    def _flat_state(self, checkpoint: Checkpoint) -> FlatState | None:
        flattening = self._origin.flattening
        if flattening is None or not self._has_state:
            return None
        return FlatState(checkpoint, flattening, self._parts, self._groups, self._target.reader)

    def traits(self, outputs: Sequence[OutputFile]) -> dict[str, object]:
        if self._parallel:
            mesh = self._mesh_traits() if self._parallel.has_dtensors else {}
            if self._parallel.cuts_twice:
                mesh["strided_order"] = self._style.strided_order
            return {"ranks": self.ranks, **mesh, **self._parallel.traits()}
        if self._keeps_parallel:
            mesh = self._mesh_traits() if self._origin.dtensors else {}
            return {"ranks": self.ranks, **mesh, "kept_sizes": self._origin.sizes}
        return {"loader": "checkpoint manager", **self._verl_traits(outputs)}

    def _verl_traits(self, outputs: Sequence[OutputFile]) -> dict[str, object]:
        saved = {file.name.partition("_")[0] for file in outputs}
        if not self._checkpoint.of_kind(Kind.WEIGHT):
            saved.remove("model")
        if self._unfit_rng and not self.left_out:
            saved.remove("extra")
        loaded = saved if self._suits_verl else saved & {"model"}
        contents = [name for start, name in _CONTENTS.items() if start in loaded]
        traits: dict[str, object] = {"ranks": self.ranks, "contents": ",".join(contents)}
        if not self._follows_verl and _has_stacked_experts(self._checkpoint):
            traits["experts"] = "stacked"
        if self._parts != self.ranks:
            traits["fsdp_size"] = self._parts
        if self._flat and self._origin.flattening and self._origin.flattening.alignment:
            traits["original_parameters"] = "yes"
        if self._is_plain or self._origin.sharded_tensors:
            return traits | {"strategy": _STRATEGIES[0]}
        is_chosen = self._origin.any_spec or self._target.consumers.releases
        choice = {"mesh_choice": "given" if is_chosen else "default"}
        return traits | self._strategy_traits() | self._mesh_traits() | choice

    def _mesh_traits(self) -> dict[str, str]:
        return {
            "mesh_form": self._style.name,
            "device": self._style.device,
            "device_origin": self._style.device_origin,
        }

    def _strategy_traits(self) -> dict[str, str]:
        """Say which strategy loads DTensors with this optimizer state."""
        if not self._has_state or not self._suits_verl:
            return {"either_strategy": "yes"} if self.ranks > 1 else {"strategy": _STRATEGIES[1]}
        if self._flat:
            return {"strategy": _STRATEGIES[0]}
        choice = "given" if self._follows_verl else "default"
        return {"strategy": _STRATEGIES[1], "strategy_choice": choice}

    def files(self, rank: int) -> Iterator[OutputFile]:
        self._rank, self._made = rank, dict[tuple[Node, Cuts | None], Any]()
        self._placed: dict[Cuts, Record] = {}
        self._rows = self._specs.rows(rank)
        self._kept: dict[KeyPath, Record] | None = None
        checkpoint, name = self._checkpoint, f"world_size_{self.ranks}_rank_{rank}.pt"
        weights = (w for w in checkpoint.of_kind(Kind.WEIGHT) if self._holds(w.name))
        model = Ordered((self._key(weight), self._local(weight)) for weight in weights)
        extra = []
        for entry in checkpoint.of_kind(Kind.OTHER):
            path = checkpoint.nesting.place_of(entry).path or (entry.name,)
            if path[0] == "model" and len(path) == 2:
                model[path[1]] = value_of(entry, self._target.reader)
            elif entry.name not in self._settings:
                extra.append((path, self._extra_value(entry, path)))
        if self._has_state:
            state = self._flat.of_rank(rank) if self._flat else self._optimizer()
            yield torch_file(f"optim_{name}", state)
        if extra or self._has_state:
            yield torch_file(f"extra_state_{name}", self._extra_state(rebuild(extra, {})))
        yield append_remarks(torch_file(f"model_{name}", model, commits=True), self._target.remarks)

    def _holds(self, weight: str) -> bool:
        """Whether a weight is on the pipeline stage of the rank that is being written."""
        if self._parallel:
            return self._parallel.holds(self._rank, weight)
        return not self._keeps_parallel or self._origin.holds(self._rank, self._paths.get(weight))

    def _extra_state(self, saved: dict[Any, Any]) -> dict[Any, Any]:
        schedule = saved.get("lr_scheduler")
        if isinstance(schedule, dict) and not self._checkpoint.native(Origin):
            # verl's LambdaLR demands this key, which other schedules lack and a DCP save may lose.
            saved["lr_scheduler"] = {**schedule, "lr_lambdas": schedule.get("lr_lambdas", [None])}
        return {"lr_scheduler": None, **saved}

    def _fsdp_version(self) -> int:
        origin, path = self._origin, files.join(self._model.folder, SETTINGS)
        if origin.flattening or origin.sharded_tensors:
            return 1
        # The state of each weight, as a DTensor, is FSDP2's.
        if self.is_model_parallel:
            return 2
        if not self._follows_verl or (self._has_state and (origin.wrapped or self.ranks > 1)):
            return 2
        saved = read_object(path, self._target.reader) if files.file_size(path) else {}
        return 1 if saved.get("FSDP_version") == 1 else 2

    def _key(self, weight: Entry) -> str:
        path = self._paths.get(weight.name)
        return str(path[-1]) if path and self._follows_verl else weight.name

    def _extra_value(self, entry: Entry, path: KeyPath) -> Any:
        if values := self._own.by_rank.get(path):  # A new rank takes the RNG state of an old one.
            return values[self._rank % len(values)]
        return value_of(entry, self._target.reader)

    def _optimizer(self) -> dict[str, Any]:
        slots: dict[str | None, dict[str | None, Any]] = {}
        for entry in self._checkpoint.of_kind(Kind.OPTIMIZER):
            if self._holds(entry.parameter or entry.name):
                slots.setdefault(entry.parameter, {})[entry.slot] = self._local(entry)
        state, saved, position = dict[int, Any](), [], 0
        for settings, parameters in self._groups:
            members = list(filter(self._holds, parameters or ()))
            if parameters and not members:
                continue
            numbers = dict(enumerate(members, position))
            position += len(members)
            state |= {number: slots[name] for number, name in numbers.items() if name in slots}
            named = {"param_names": members} if self._names_members else {}
            saved.append({**settings, "params": list(numbers), **named})
        return {"state": state, "param_groups": saved}

    def _local(self, entry: Entry) -> Any:
        if entry.slot == STEP:  # The parts of a split weight must not add to one tensor.
            return value_of(entry._replace(content=copy(entry.content)), self._target.reader)
        cuts = self._parallel.cuts(entry) if self._parallel else None
        if cuts is None and (self._parallel or self._is_whole(entry)):
            return value_of(entry, self._target.reader)
        key = entry.tensor, cuts
        if key not in self._made:
            if self._origin.sharded_tensors:
                self._made[key] = sharded_tensor(entry, self._rank, self.ranks)
            else:
                self._made[key] = dtensor(entry, self._spec(entry, cuts), self._style.form)
        return self._made[key]

    def _is_whole(self, entry: Entry) -> bool:
        name = entry.parameter or entry.name
        if self._is_plain or name in self._buffers or not entry.is_tensor or not entry.tensor.shape:
            return True
        path = self._paths.get(name)
        return self._keeps_parallel and path is not None and path not in self._origin.dtensors

    def _spec(self, entry: Entry, cuts: Cuts | None) -> Record:
        if self._parallel and cuts:
            if cuts not in self._placed:
                self._placed[cuts] = self._specs.placed(cuts, self._parallel.sizes, self._rank)
            return self._placed[cuts]
        name = entry.parameter or entry.name
        weight = self._checkpoint.entries.get(name, entry)
        spec = self._kept_spec(name) if weight.tensor.shape == entry.tensor.shape else None
        if spec is None and self._keeps_parallel:
            raise ConversionError(
                f"The layout {self._origin.sizes} is to stay, but no rank's model file has "
                f"{entry.name} in this shape. Pass --tp, --ep, --pp or --fsdp to cut all anew."
            )
        return spec or self._rows

    def _kept_spec(self, name: str) -> Record | None:
        path = self._paths.get(name) or ()
        stored = self._origin.dtensors.get(path, ())
        if not self._keeps_meshes or len(stored) != self.ranks:
            return None
        if self._kept is None:
            found = specs_in(stored[self._rank], self._target.reader)
            restyled = self._specs.restyled(list(found.values()), self._rank)
            self._kept = dict(zip(found, restyled, strict=True))
        # The reader puts a file's own paths under "model" where there is an optimizer beside it.
        return self._kept.get(path) or self._kept.get(path[1:])


def _origin_to_follow(model: Checkpoint, parallel: Parallel | None) -> Origin:
    """New meshes take only their form and device from the old ones."""
    origin = model.native(Origin) or Origin()
    return Origin(origin.any_spec) if parallel else origin


def _keeps_meshes(model: Checkpoint, target: Target) -> bool:
    ranks = target.layout.ranks
    return ranks == model.source.ranks and (target.mesh is None or ranks == 1)


def _needs_names(checkpoint: Checkpoint) -> bool:
    return param_groups.names_members(checkpoint) or not _is_as_read(checkpoint)


def _stored_paths(checkpoint: Checkpoint) -> dict[str, KeyPath | None]:
    return {w.name: w.place.path for w in checkpoint.of_kind(Kind.WEIGHT) if w.place and w.shards}


def _has_stacked_experts(checkpoint: Checkpoint) -> bool:
    shapes = checkpoint.weight_shapes().items()
    return any(".experts." in name and len(shape) == 3 for name, shape in shapes)


def _unfit_rng(checkpoint: Checkpoint, style: Style) -> dict[str, str]:
    """Find RNG state under `rng` that lacks a generator which verl would look up in it."""
    needed = _GENERATORS | {style.device} if style.device_origin == "build" else _GENERATORS
    paths = {e.name: e.place.path for e in checkpoint.of_kind(Kind.OTHER) if e.place}
    found = {name: path for name, path in paths.items() if path and path[0] == "rng"}
    if {path[1] for path in found.values() if len(path) > 1} >= needed:
        return {}
    return dict.fromkeys(found, "RNG state that verl could not load")


def _is_as_read(checkpoint: Checkpoint) -> bool:
    """Whether positions alone will name the optimizer's state, as they did in the source."""
    origin = checkpoint.native(Origin)
    weights = [weight.name for weight in checkpoint.of_kind(Kind.WEIGHT)]
    return origin is not None and not checkpoint.log.origins and sorted(weights) == origin.weights
