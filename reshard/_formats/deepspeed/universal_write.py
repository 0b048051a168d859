"""Writing a Universal Checkpoint, which DeepSpeed resumes at any stage and world size."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reshard._containers.pickles.inert import Ordered, Size, Tensor
from reshard._containers.torch_save import torch_file
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind, Tree
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._core.optimizer import STEP, Group, OptimizerInfo
from reshard._core.output import OutputFile, copied_file
from reshard._core.sizes import MIB
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.remarks import append_remarks
from reshard._formats.contract import Source, Target, Written
from reshard._formats.deepspeed.model_states import WHOLE_STATES, Origin, rank_states
from reshard._optimizer.masters import widen
from reshard._optimizer.slots import slots_of
from reshard._storage import files

MARKER, GLOBAL_STATE, MASTER_SLOT = "latest_universal", "zero/optimizer_state.pt", "fp32"
_FORMAT_OF_VERSION = "0.20.3"
_LARGEST_BUFFER = 16 * MIB
_FILE_NAME = re.compile(r"(?!\.)[^/\x00]{1,250}")
_TRAINERS_FILES = (
    r"trainer_state\.json|training_args\.bin|(scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
)


def write(checkpoint: Checkpoint, target: Target) -> Written:
    origin = checkpoint.native(Origin)
    if origin is None:
        others = checkpoint.of_kind(Kind.OTHER)
        checkpoint = checkpoint.without({e.name: "DeepSpeed has no place for it" for e in others})
    weights = _Weights(checkpoint)
    info = checkpoint.optimizer or OptimizerInfo(None, (Group({}, tuple(weights.trained)),))
    others = checkpoint.of_kind(Kind.OTHER)
    values = {e.name: e.content.root for e in others if isinstance(e.content, Tree)}
    values.pop(STEP, None)
    steps = values.get("global_steps")
    steps = steps if type(steps) is int else info.step or 0
    folder, step = f"global_step{steps}_universal", Tensor(ops.filled(info.step or 0))
    states = {
        "lr_scheduler": None,
        "global_steps": steps,
        "skipped_steps": 0,
        "dp_world_size": 1,
        "ds_version": _FORMAT_OF_VERSION,
        **values,
        "mp_world_size": 1,
        **weights.describe(info.groups),
    }
    shared = _global_state(info.groups, {0: {STEP: step}} if weights.slots else {}, origin)
    index = torch_file(f"{folder}/{GLOBAL_STATE}", shared, commits=True)
    outputs = [
        *weights.parameter_files(folder, step),
        *weights.model_files(folder, states),
        *(_trainers_files(checkpoint, target) if origin else ()),
        append_remarks(index, target.remarks),
        OutputFile(MARKER, folder.encode(), commits=True),
    ]
    return Written(outputs, _add_advice(checkpoint, weights, states["lr_scheduler"]), folder)


class _Weights:
    """The weights, sorted by the files from which DeepSpeed loads them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        weights = checkpoint.of_kind(Kind.WEIGHT)
        self.tensors = {weight.name: weight.tensor for weight in weights}
        self.slots, self.buffers = slots_of(checkpoint), buffer_names(checkpoint)
        if lacking := sorted(self.slots.keys() - self.tensors.keys()):
            raise ConversionError(
                f"A Universal Checkpoint needs {lacking[0]} beside its state. Pass --state all."
            )
        is_own = checkpoint.native(Origin) is not None
        self.keys = {w.name: w.place.key if is_own and w.place else w.name for w in weights}
        firsts: dict[Node, str] = {}
        self.trained: dict[str, Node] = {}
        self.tied: dict[str, str] = {}
        self.stateless: list[str] = []
        state_first = sorted(self.tensors.items(), key=lambda item: item[0] not in self.slots)
        for name, tensor in state_first:
            first = firsts.setdefault(tensor, name)
            if name in self.slots:
                self.trained[name] = tensor
            elif name != first:
                self.tied[name] = first
            else:
                self.stateless.append(name)
                if not self.slots and name not in self.buffers:
                    self.trained[name] = tensor

    def may_be_buffer(self, name: str) -> bool:
        is_small = self.tensors[name].nbytes <= _LARGEST_BUFFER
        return name in self.buffers or (is_small and not name.endswith(("weight", "bias")))

    def describe(self, groups: Sequence[Group]) -> dict[str, Any]:
        keys, trained = self.keys, self.trained
        members = ([name for name in group.parameters or () if name in trained] for group in groups)
        return {
            "buffer_names": [keys[name] for name in self.tensors if name in self.buffers],
            "shared_params": {keys[name]: keys[first] for name, first in self.tied.items()},
            "param_shapes": [
                Ordered((keys[n], Size(trained[n].shape)) for n in m) for m in members
            ],
        }

    def parameter_files(self, folder: str, step: Tensor) -> Iterator[OutputFile]:
        for name, tensor in self.trained.items():
            key, slots = self.keys[name], self.slots.get(name, {})
            for part in (key, *slots):
                if not _FILE_NAME.fullmatch(part):
                    raise ConversionError(
                        f"A Universal Checkpoint has a file for each name, and {part!r:.300} "
                        "cannot be one. Rename it with --rules."
                    )
            contents: dict[str, Any] = {MASTER_SLOT: {"param": Tensor(widen(tensor), name=name)}}
            for slot, entry in slots.items():
                if entry.is_tensor:
                    contents[slot] = {"param": Tensor(entry.tensor, name=entry.name)}
            if slots:
                contents[STEP] = step
            for slot, root in contents.items():
                yield torch_file(f"{folder}/zero/{key}/{slot}.pt", root)

    def model_files(self, folder: str, states: Mapping[str, Any]) -> Iterator[OutputFile]:
        untrained = [name for name in self.stateless if name not in self.trained]
        buffers = list(filter(self.may_be_buffer, self.stateless))
        # Stage 3 opens a file of another name, and takes only the model's buffers from it.
        for file, names in ((WHOLE_STATES, untrained + buffers), (rank_states(0), buffers)):
            module = Ordered((self.keys[n], Tensor(self.tensors[n], name=n)) for n in names)
            yield torch_file(f"{folder}/{file}", {**states, "module": module})


def _global_state(groups: Sequence[Group], state: Any, origin: Origin | None) -> dict[str, Any]:
    saved = [{**group.settings, "params": [number]} for number, group in enumerate(groups)]
    return {
        **(origin.scaler if origin else {}),
        "ds_version": _FORMAT_OF_VERSION,
        "param_groups": saved,
        "optimizer_state_dict": {"state": state, "param_groups": saved},
    }


def _add_advice(checkpoint: Checkpoint, weights: _Weights, scheduler: Any) -> Checkpoint:
    note = 'Load it in ZeRO 1, 2 or 3 with "checkpoint": {"load_universal": true}'
    if not weights.slots:
        note += ", and load_module_only=True"
    elif scheduler is None:
        note += ", and load_lr_scheduler_states=False"
    untrained = (name for name in weights.stateless if name not in weights.trained)
    if frozen := [name for name in untrained if not weights.may_be_buffer(name)]:
        checkpoint = checkpoint.warn(
            f"DeepSpeed does not restore frozen weights from a Universal Checkpoint. Build the "
            f"model with its own {some_of(frozen)}."
        )
    return checkpoint.note(note)


def _trainers_files(checkpoint: Checkpoint, target: Target) -> Iterator[OutputFile]:
    """Copy the Hugging Face Trainer's own state, which lies in the folder above DeepSpeed's."""
    above = Source(files.parent(checkpoint.folder), target.reader)
    if checkpoint.of_kind(Kind.OPTIMIZER) and files.file_size(above.path("trainer_state.json")):
        for name in above.matching(_TRAINERS_FILES):
            yield copied_file(name, above.path(name), above.listing[name].size)
