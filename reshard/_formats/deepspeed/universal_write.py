"""Writing a Universal Checkpoint, which DeepSpeed resumes at any world size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reshard._containers.pickles.inert import Ordered, Size, Tensor
from reshard._containers.torch_save import torch_file
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind, Tree
from reshard._core.deferring import Regex
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._core.optimizer import MOMENTS, STEP, Group, OptimizerInfo
from reshard._core.output import OutputFile
from reshard._core.sizes import MIB
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.remarks import append_remarks
from reshard._formats.contract import Target, Written
from reshard._formats.deepspeed.experts import EXPERT
from reshard._formats.deepspeed.files import GLOBAL_STATE, MARKER, MASTER_SLOT, WHOLE_STATES
from reshard._formats.deepspeed.framework import NO_EXPERT_RANKS
from reshard._formats.deepspeed.model_states import SIZES_KEY, Origin, rank_states
from reshard._formats.deepspeed.universal_forms import Form, choose_form
from reshard._formats.deepspeed.universal_slicing import hints_for, slicings_of
from reshard._optimizer.masters import widen
from reshard._optimizer.slots import slots_of

_FORMAT_OF_VERSION = "0.20.3"
_LARGEST_BUFFER = 16 * MIB
_FILE_NAME = Regex(r"(?!\.)[^/\x00]{1,250}")


def write(checkpoint: Checkpoint, target: Target) -> Written:
    origin, form = checkpoint.native(Origin), choose_form(checkpoint, target)
    if origin is None:
        others = checkpoint.of_kind(Kind.OTHER)
        checkpoint = checkpoint.without({e.name: "DeepSpeed has no place for it" for e in others})
    _require_keys(checkpoint)
    weights = _Weights(checkpoint, form, target)
    info = checkpoint.optimizer or OptimizerInfo(None, (Group({}, tuple(weights.trained)),))
    others = checkpoint.of_kind(Kind.OTHER)
    values = {e.name: e.content.root for e in others if isinstance(e.content, Tree)}
    if values.pop(STEP, None) is not None and origin:
        values |= origin.hidden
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
    if SIZES_KEY in states:
        states[SIZES_KEY] = {"pp_degree": 1, "tp_degree": 1}
    if not form.serves_whole:
        states["dp_world_size"] = form.rank_files
    shared = {**(origin.scaler if origin else {}), **_global_state(info.groups, weights, step)}
    index = torch_file(f"{folder}/{GLOBAL_STATE}", shared, commits=True)
    outputs = [
        *weights.parameter_files(folder, step),
        *weights.model_files(folder, states),
        append_remarks(index, target.remarks),
        OutputFile(MARKER, folder.encode(), commits=True),
    ]
    checkpoint = checkpoint.with_traits(scheduler="saved" if states["lr_scheduler"] else "none")
    checkpoint = _describe_parallelism(checkpoint, weights)
    return Written(outputs, _describe_loading(checkpoint, weights, info.groups), folder)


def _require_keys(checkpoint: Checkpoint) -> None:
    origin = checkpoint.native(Origin)
    for name in filter(checkpoint.entries.__contains__, origin.keyless if origin else ()):
        rule = f'"{name}" -> tied_modules.KEY.{name.partition(".")[2]}'
        raise ConversionError(
            f"{name} is of a tied module, which DeepSpeed loads by a key that ZeRO 0 does not "
            f"save. Pass --rules with `{rule}`."
        )


class _Weights:
    """The weights, sorted by the files from which DeepSpeed loads them."""

    def __init__(self, checkpoint: Checkpoint, form: Form, target: Target) -> None:
        weights, self.form = checkpoint.of_kind(Kind.WEIGHT), form
        self.tensors = {weight.name: weight.tensor for weight in weights}
        self.slots, self.buffers = slots_of(checkpoint), buffer_names(checkpoint)
        if lacking := sorted(self.slots.keys() - self.tensors.keys()):
            raise ConversionError(
                f"A Universal Checkpoint needs {lacking[0]} beside its state. Pass --state all."
            )
        self.slicings = slicings_of(checkpoint)
        self.moments = "saved" if self.slots else "none"
        if not self.slots and not form.serves_whole:
            # Zero moments at step 0 are a new optimizer, for a loader that cannot do without.
            is_needed = target.consumers.choose("moments", "none") == "zeros"
            self.moments = "zeros" if is_needed else "none"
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

    def unpadded(self, name: str, tensor: Node) -> Node:
        """Cut a vocabulary's padding off: the loader pads for its own ranks, and never cuts."""
        rows = self.slicings[name].vocabulary if name in self.slicings else None
        is_padded = self.form.serves_whole and tensor.shape == self.tensors[name].shape
        return ops.with_rows(tensor, rows) if rows and is_padded else tensor

    def members(self, group: Group) -> list[str]:
        return [name for name in group.parameters or () if name in self.trained]

    def describe(self, groups: Sequence[Group]) -> dict[str, Any]:
        keys, trained, members = self.keys, self.trained, map(self.members, groups)
        return {
            "buffer_names": [keys[name] for name in self.tensors if name in self.buffers],
            "shared_params": {keys[name]: keys[first] for name, first in self.tied.items()},
            "param_shapes": [
                Ordered((keys[n], Size(self.unpadded(n, trained[n]).shape)) for n in m)
                for m in members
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
            contents = {MASTER_SLOT: self._stored(widen(tensor), name, name)}
            for slot, entry in slots.items():
                if entry.is_tensor:
                    contents[slot] = self._stored(entry.tensor, entry.name, name)
            if self.moments == "zeros":
                zeros = self._stored(ops.zeros(FLOAT32, tensor.shape), name, name)
                contents |= dict.fromkeys(MOMENTS, zeros)
            if slots and self.form.serves_whole:
                contents[STEP] = step
            for slot, root in contents.items():
                yield torch_file(f"{folder}/zero/{key}/{slot}.pt", root)

    def _stored(self, tensor: Node, name: str, weight: str) -> Any:
        if self.form.serves_whole:
            is_cut = weight in self.slicings and tensor.shape == self.tensors[weight].shape
            hints = hints_for(self.slicings[weight], tensor.shape) if is_cut else {}
            return {"param": Tensor(self.unpadded(weight, tensor), name=name), **hints}
        return Tensor(ops.reshape(tensor, (tensor.box.volume,)), name=name)

    def model_files(self, folder: str, states: Mapping[str, Any]) -> Iterator[OutputFile]:
        untrained = [name for name in self.stateless if name not in self.trained]
        buffers = list(filter(self.may_be_buffer, self.stateless))
        # Stage 3 opens files of other names. Any stage takes only the model's buffers from them.
        own = [WHOLE_STATES] if self.form.serves_whole else []
        own += map(rank_states, range(self.form.rank_files))
        for file in own:
            names = untrained + buffers if file == own[0] else buffers
            module = Ordered((self.keys[n], Tensor(self.tensors[n], name=n)) for n in names)
            yield torch_file(f"{folder}/{file}", {**states, "module": module})


def _global_state(groups: Sequence[Group], weights: _Weights, step: Tensor) -> dict[str, Any]:
    form = weights.form
    saved = [{**group.settings, "params": [number]} for number, group in enumerate(groups)]
    if form.rank_files > 1:  # These loaders replace the job's groups, and FusedAdam reads this.
        saved = [{"bias_correction": True, **group} for group in saved]
    shared: dict[str, Any] = {"ds_version": _FORMAT_OF_VERSION, "param_groups": saved}
    if form.rank_files:
        state = {} if weights.moments == "none" else {0: {STEP: step}}
        shared["optimizer_state_dict"] = {"state": state, "param_groups": saved}
    is_for_one_stage = form.serves_whole != bool(form.rank_files)
    if is_for_one_stage and weights.slots:  # The newest releases match the groups by these.
        names = [[weights.keys[name] for name in weights.members(group)] for group in groups]
        shared["param_group_param_names"] = names
    return shared


def _describe_parallelism(checkpoint: Checkpoint, weights: _Weights) -> Checkpoint:
    """Say which layouts would load wrong values, since DeepSpeed reports nothing there."""
    if any(map(EXPERT.fullmatch, weights.trained)):
        checkpoint = checkpoint.warn(NO_EXPERT_RANKS)
    if checkpoint.model.has_numbered_layers and not weights.slicings:
        option = "A file for --family" if checkpoint.config else "--config"
        checkpoint = checkpoint.note(
            "Layers that cut themselves load it rightly only at TP 1, since no cuts are known. "
            f"{option} gives those of a model family"
        )
    padded = (n for n, own in weights.trained.items() if weights.unpadded(n, own) is not own)
    if names := some_of(padded):
        checkpoint = checkpoint.note(f"Cut the padding off {names}. DeepSpeed adds zeros for it")
    fused = [name for name, slicing in weights.slicings.items() if slicing.parts]
    return checkpoint.with_traits(fused_weight=fused[0]) if fused else checkpoint


def _describe_loading(
    checkpoint: Checkpoint, weights: _Weights, groups: Sequence[Group]
) -> Checkpoint:
    """Record the traits that deepspeed.toml asks for, and warn of what no release restores."""
    traits: dict[str, object] = {"form": weights.form.name}
    if not weights.form.serves_whole:
        traits |= {"moments": weights.moments, "groups": len(groups)}
    if len(groups) > 1:
        members = (some_of(weights.members(group), 1) or "none" for group in groups)
        traits |= {"group_count": len(groups), "group_members": "; ".join(members)}
    if any(group.settings != groups[0].settings for group in groups):
        traits["group_settings"] = "different"
    if buffers := [name for name in weights.stateless if name in weights.buffers]:
        traits["buffers"] = some_of(buffers)
    untrained = (name for name in weights.stateless if name not in weights.trained)
    if frozen := [name for name in untrained if not weights.may_be_buffer(name)]:
        checkpoint = checkpoint.warn(
            f"DeepSpeed does not restore frozen weights from a Universal Checkpoint. Build the "
            f"model with its own {some_of(frozen)}."
        )
    return checkpoint.with_traits(**traits)
