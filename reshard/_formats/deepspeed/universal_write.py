"""Writing a Universal Checkpoint, which DeepSpeed resumes at any stage and world size."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from reshard._containers.pickles.inert import Ordered, Size, Tensor
from reshard._containers.torch_save import torch_file
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Tree
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._core.optimizer import STEP, Group, OptimizerInfo
from reshard._core.output import OutputFile, copied_file
from reshard._core.sizes import MIB
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.remarks import remarked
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
    weights = {weight.name: weight for weight in checkpoint.of_kind(Kind.WEIGHT)}
    slots, buffers = slots_of(checkpoint), buffer_names(checkpoint)
    if lacking := sorted(slots.keys() - weights.keys()):
        raise ConversionError(
            f"A Universal Checkpoint needs {lacking[0]} beside its state. Pass --state all."
        )
    firsts: dict[Node, str] = {}
    for name in sorted(weights, key=lambda name: name not in slots):
        firsts.setdefault(weights[name].tensor, name)
    trained = [name for name in weights if name in slots] or [
        n for n in firsts.values() if n not in buffers
    ]
    training = checkpoint.optimizer or OptimizerInfo(None, (Group({}, tuple(trained)),))
    keys = {name: w.place.key if origin and w.place else name for name, w in weights.items()}
    values = {
        e.name: e.content.root
        for e in checkpoint.of_kind(Kind.OTHER)
        if isinstance(e.content, Tree) and e.name != STEP
    }
    steps = (
        values["global_steps"] if type(values.get("global_steps")) is int else training.step or 0
    )
    folder = f"global_step{steps}_universal"
    step = Tensor(ops.filled(training.step or 0))
    outputs = [
        file
        for name in trained
        for file in _parameter_files(folder, keys[name], weights[name], slots.get(name, {}), step)
    ]
    is_trained = set(trained)
    states = {
        "lr_scheduler": None,
        "global_steps": steps,
        "skipped_steps": 0,
        "dp_world_size": 1,
        "ds_version": _FORMAT_OF_VERSION,
        **values,
        "mp_world_size": 1,
        "buffer_names": [keys[name] for name in weights if name in buffers],
        "shared_params": {
            keys[n]: keys[firsts[w.tensor]]
            for n, w in weights.items()
            if n != firsts[w.tensor] and n not in is_trained
        },
        "param_shapes": [
            Ordered(
                (keys[n], Size(weights[n].tensor.shape))
                for n in group.parameters or ()
                if n in is_trained
            )
            for group in training.groups
        ],
    }
    untrained = [n for n, w in weights.items() if n not in is_trained and n == firsts[w.tensor]]
    possible_buffers = [
        name
        for name, weight in weights.items()
        if name not in slots and name == firsts[weight.tensor]
        if name in buffers
        or (not name.endswith(("weight", "bias")) and weight.tensor.nbytes <= _LARGEST_BUFFER)
    ]
    # Stage 3 opens a file of another name, and takes only the model's buffers from it.
    for file, names in (
        (WHOLE_STATES, list(dict.fromkeys([*untrained, *possible_buffers]))),
        (rank_states(0), possible_buffers),
    ):
        module = Ordered((keys[name], Tensor(weights[name].tensor, name=name)) for name in names)
        outputs.append(torch_file(f"{folder}/{file}", {**states, "module": module}))
    groups = [
        {**group.settings, "params": [number]} for number, group in enumerate(training.groups)
    ]
    shared = {
        **(origin.scaler if origin else {}),
        "ds_version": _FORMAT_OF_VERSION,
        "param_groups": groups,
        "optimizer_state_dict": {
            "state": {0: {STEP: step}} if slots else {},
            "param_groups": groups,
        },
    }
    outputs += [
        *(_trainers_files(checkpoint, target) if origin else ()),
        remarked(torch_file(f"{folder}/{GLOBAL_STATE}", shared, commits=True), target.remarks),
        OutputFile(MARKER, folder.encode(), commits=True),
    ]
    advice = "" if slots else ", and load_module_only=True"
    if slots and states["lr_scheduler"] is None:
        advice = ", and load_lr_scheduler_states=False"
    note = f'Load it in ZeRO 1, 2 or 3 with "checkpoint": {{"load_universal": true}}{advice}'
    if frozen := [name for name in untrained if name not in possible_buffers]:
        checkpoint = checkpoint.warn(
            f"DeepSpeed does not restore frozen weights from a Universal Checkpoint. Build the "
            f"model with its own {some_of(frozen)}."
        )
    return Written(outputs, checkpoint.note(note), folder)


def _parameter_files(
    folder: str, key: str, weight: Entry, slots: Mapping[str, Entry], step: Tensor
) -> Iterator[OutputFile]:
    for name in (key, *slots):
        if not _FILE_NAME.fullmatch(name):
            raise ConversionError(
                f"A Universal Checkpoint has a file for each name, and {name!r:.300} cannot be "
                "one. Rename it with --rules."
            )
    contents: dict[str, Any] = {
        MASTER_SLOT: {"param": Tensor(widen(weight.tensor), name=weight.name)}
    }
    contents |= {
        slot: {"param": Tensor(e.tensor, name=e.name)} for slot, e in slots.items() if e.is_tensor
    }
    contents |= {STEP: step} if slots else {}
    return (torch_file(f"{folder}/zero/{key}/{slot}.pt", root) for slot, root in contents.items())


def _trainers_files(checkpoint: Checkpoint, target: Target) -> Iterator[OutputFile]:
    """The Hugging Face Trainer keeps its own state in the folder above DeepSpeed's."""
    above = Source(files.parent(checkpoint.folder), target.reader)
    if checkpoint.of_kind(Kind.OPTIMIZER) and files.file_size(above.path("trainer_state.json")):
        for name in above.matching(_TRAINERS_FILES):
            yield copied_file(name, above.path(name), above.listing[name].size)
