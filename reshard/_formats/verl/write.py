"""Writing verl's rank files."""

from collections.abc import Iterator, Sequence
from typing import Any

from reshard._containers.json_files import json_bytes, read_object
from reshard._containers.pickles.inert import Ordered, Record
from reshard._containers.torch_save import torch_file
from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._core.optimizer import STEP, Group, OptimizerInfo
from reshard._core.output import OutputFile
from reshard._formats.common import param_groups
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.remarks import append_remarks
from reshard._formats.common.trees import nest_like_trainer, rebuild, value_of
from reshard._formats.contract import Target, Written
from reshard._formats.registry import format_of
from reshard._formats.verl.read import SETTINGS, Origin, specs_in
from reshard._formats.verl.wrapping import RowMesh, dtensor, row_spec, sharded_tensor
from reshard._models.matching import in_registered_order, match_weights
from reshard._models.model import model_of
from reshard._optimizer import groups
from reshard._storage import files

_MOST_RANKS = 99_999


def write(checkpoint: Checkpoint, target: Target) -> Written:
    if checkpoint.of_kind(Kind.OPTIMIZER) and checkpoint.source.why_unnamed:
        raise ConversionError(checkpoint.source.why_unnamed)
    writer = _Writer(checkpoint, target)
    if writer.ranks > _MOST_RANKS:
        raise ConversionError(f"reshard writes verl's files for at most {_MOST_RANKS:,} ranks.")
    outputs = [file for rank in reversed(range(writer.ranks)) for file in writer.files(rank)]
    settings = {"FSDP_version": writer.fsdp_version(), "world_size": writer.ranks}
    checkpoint = checkpoint.warn(*writer.doubts)
    if not writer.follows_verl:
        checkpoint = checkpoint.note(
            f"The DTensors are on a {writer.mesh.device} mesh named fsdp, in the form of torch "
            "2.13. --like takes these from a checkpoint of the run that is to load them"
        )
    return Written([OutputFile(SETTINGS, json_bytes(settings)), *outputs], checkpoint)


class _Writer:
    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        self._target, self.ranks = target, target.layout.ranks
        self._model = model = target.like or checkpoint
        self.follows_verl = model.native(Origin) is not None
        self._origin = model.native(Origin) or Origin()
        self._own = checkpoint.native(Origin) or Origin()
        self._keeps_meshes = target.mesh is None or self.ranks == model.source.ranks == 1
        self._is_plain = self.follows_verl and self.ranks == 1 and not self._origin.wrapped
        self.mesh = RowMesh.of(self.ranks)
        self._buffers = buffer_names(model)
        weights = checkpoint.of_kind(Kind.WEIGHT)
        self._paths = {w.name: w.place.path for w in weights if w.place and w.shards}
        self._checkpoint = nest_like_trainer(checkpoint)
        self._groups, self.doubts = _number_groups(checkpoint, target)
        self._names_members = param_groups.names_members(checkpoint) or not _is_as_read(checkpoint)
        self._settings = {entry.name for entry in param_groups.group_entries(checkpoint).values()}

    def files(self, rank: int) -> Iterator[OutputFile]:
        self._rank, self._made = rank, dict[Node, Any]()
        self._rows = row_spec(rank, self.mesh, self._origin.any_spec)
        self._specs: dict[KeyPath, Record | None] | None = None
        checkpoint, name = self._checkpoint, f"world_size_{self.ranks}_rank_{rank}.pt"
        model = Ordered((self._key(w), self._local(w)) for w in checkpoint.of_kind(Kind.WEIGHT))
        extra = []
        for entry in checkpoint.of_kind(Kind.OTHER):
            path = checkpoint.nesting.place_of(entry).path or (entry.name,)
            if path[0] == "model" and len(path) == 2:
                model[path[1]] = value_of(entry, self._target.reader)
            elif entry.name not in self._settings:
                extra.append((path, self._extra_value(entry, path)))
        if checkpoint.of_kind(Kind.OPTIMIZER):
            yield torch_file(f"optim_{name}", self._optimizer())
        if extra or checkpoint.of_kind(Kind.OPTIMIZER):
            yield torch_file(f"extra_state_{name}", {"lr_scheduler": None, **rebuild(extra, {})})
        yield append_remarks(torch_file(f"model_{name}", model, commits=True), self._target.remarks)

    def fsdp_version(self) -> int:
        path = files.join(self._model.folder, SETTINGS)
        if self.follows_verl and files.file_size(path):
            return 1 if read_object(path, self._target.reader).get("FSDP_version") == 1 else 2
        return 1 if self._origin.sharded_tensors else 2

    def _key(self, weight: Entry) -> str:
        path = self._paths.get(weight.name)
        return str(path[-1]) if path and self.follows_verl else weight.name

    def _extra_value(self, entry: Entry, path: KeyPath) -> Any:
        if values := self._own.by_rank.get(path):  # A new rank takes the RNG state of an old one.
            return values[self._rank % len(values)]
        return value_of(entry, self._target.reader)

    def _optimizer(self) -> dict[str, Any]:
        slots: dict[str | None, dict[str | None, Any]] = {}
        for entry in self._checkpoint.of_kind(Kind.OPTIMIZER):
            slots.setdefault(entry.parameter, {})[entry.slot] = self._local(entry)
        state, saved, position = dict[int, Any](), [], 0
        for settings, parameters in self._groups:
            members = list(parameters or ())
            numbers = dict(enumerate(members, position))
            position += len(members)
            state |= {number: slots[name] for number, name in numbers.items() if name in slots}
            named = {"param_names": members} if self._names_members else {}
            saved.append({**settings, "params": list(numbers), **named})
        return {"state": state, "param_groups": saved}

    def _local(self, entry: Entry) -> Any:
        name = entry.parameter or entry.name
        weight = self._checkpoint.entries.get(name, entry)
        is_whole = entry.slot == STEP or self._is_plain or name in self._buffers
        if is_whole or not entry.is_tensor or not entry.tensor.shape:
            return value_of(entry, self._target.reader)
        if entry.tensor not in self._made:
            if self._origin.sharded_tensors:
                self._made[entry.tensor] = sharded_tensor(entry, self._rank, self.ranks)
            else:
                spec = self._kept_spec(name) if weight.tensor.shape == entry.tensor.shape else None
                self._made[entry.tensor] = dtensor(entry, spec or self._rows)
        return self._made[entry.tensor]

    def _kept_spec(self, name: str) -> Record | None:
        path = self._paths.get(name) or ()
        stored = self._origin.dtensors.get(path, ())
        if not self._keeps_meshes or len(stored) != self.ranks:
            return None
        if self._specs is None:
            self._specs = specs_in(stored[self._rank], self._target.reader)
        # The reader puts a file's own paths under "model" where there is an optimizer beside it.
        return self._specs.get(path) or self._specs.get(path[1:])


def _is_as_read(checkpoint: Checkpoint) -> bool:
    """Whether positions alone will name the optimizer's state, as they did in the source."""
    origin = checkpoint.native(Origin)
    weights = [weight.name for weight in checkpoint.of_kind(Kind.WEIGHT)]
    return origin is not None and not checkpoint.log.origins and sorted(weights) == origin.weights


def _number_groups(checkpoint: Checkpoint, target: Target) -> tuple[Sequence[Group], list[str]]:
    """Return the groups in the order in which the loader numbers them, and any doubt about it."""
    if not checkpoint.of_kind(Kind.OPTIMIZER):
        return [], []
    saved = param_groups.read_groups(checkpoint, target.reader)
    found = groups.group_the_rest(OptimizerInfo(None, saved), checkpoint).groups
    own = format_of(checkpoint)
    has_torch_groups = own.framework is target.format.framework and own.holds_optimizer
    if target.like is not None or has_torch_groups:
        return found, []
    order = [weight.name for weight in checkpoint.of_kind(Kind.WEIGHT)]
    is_sure = own.framework.keeps_parameter_order
    model = None if is_sure else model_of(checkpoint.config)
    if model and (weights := match_weights(checkpoint, model)):
        order, is_sure = in_registered_order(weights), True
    merged = groups.sort_members(OptimizerInfo(None, groups.merge_alike(found)), order).groups
    if is_sure and len(merged) == 1:
        return merged, []
    how = f"in {len(merged)} groups" if len(merged) > 1 else "in the source's order"
    return merged, [
        f"The optimizer's state is numbered {how}, and the run that loads it must do the same. "
        "--like a checkpoint of that run takes its groups and order."
    ]
