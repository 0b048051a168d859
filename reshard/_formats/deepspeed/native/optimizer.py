"""The optimizer's state dict, as each of DeepSpeed's wrappers saves it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from reshard._containers.pickles.emit import new
from reshard._containers.pickles.inert import Global, Ordered, Tensor, stand_in
from reshard._core import ops
from reshard._core.dtypes import FLOAT16, FLOAT32, DType
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._core.optimizer import MOMENTUM, STEP, OptimizerInfo
from reshard._formats.deepspeed.native import run_state
from reshard._formats.deepspeed.native.experts import Experts, ep_of
from reshard._formats.deepspeed.native.flats import Flat, FlatGroup
from reshard._formats.deepspeed.native.jobs import Job
from reshard._formats.deepspeed.native.weights import Weights
from reshard._formats.deepspeed.values import as_dict
from reshard._optimizer.checks import refusal
from reshard._optimizer.masters import widen

_MASTER = ""
_STAGE = stand_in("deepspeed.runtime.zero.config", "ZeroStageEnum")
_ADDRESS = Global("deepspeed.utils.tensor_fragment", "fragment_address")
_SCALER_KEYS = ("last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis")


class Optimizer:
    """The masters and the state of the trained weights, for any rank."""

    def __init__(
        self, weights: Weights, trained: Sequence[str], info: OptimizerInfo, job: Job
    ) -> None:
        self._weights, self._info, self._job = weights, info, job
        self._experts = Experts(weights.tensors)
        self._tensors = {name: self._slots_of(name) for name in trained}
        self._flats = {
            name: {slot: ops.reshape(node, (node.box.volume,)) for slot, node in own.items()}
            for name, own in self._tensors.items()
        }

    def _slots_of(self, name: str) -> dict[str, Node]:
        weights, job = self._weights, self._job
        found = {_MASTER: weights.tensors[name]}
        for slot, entry in weights.slots.get(name, {}).items():
            if not entry.is_tensor or entry.tensor.shape != found[_MASTER].shape:
                raise refusal(f"{entry.name} has no element for each of the weight's.")
            found[slot] = entry.tensor
        # A job that keeps 16-bit masters or moments rounds them back as it loads them.
        keeps_dtypes = (
            job.source is job.template and job.source and job.source.stage and weights.slots
        )
        return found if keeps_dtypes else {slot: widen(node) for slot, node in found.items()}

    def of_rank(self, rank: int, flats: Sequence[FlatGroup], version: Any) -> dict[str, Any]:
        """Give what ZeRO saves on one rank."""
        job, held = self._job, [flat.held_by(rank, self._job) for flat in flats]
        is_elastic = bool(self._weights.slots) and not self._has_settings
        masters, states = [], []
        for group, (flat, part) in zip(flats, held, strict=True):
            lean = flat.length - (0 if job.stage == 3 else flat.padding(part))
            masters.append(self._partition(flat, part, _MASTER, lean))
            length = lean if is_elastic else flat.length
            slots = {s: self._partition(flat, part, s, length) for s in self._slots_in(flat.names)}
            states.append(self._with_step(slots, group.group))
        inner = self._state_dict(states, [flat.group for flat in flats])
        shared = {"zero_stage": _STAGE(job.stage), **run_state.scaler_state(job)}
        if job.stage == 3:
            own = {"partition_count": job.ranks, "optimizer_state_dict": inner}
            return shared | own | {"fp32_flat_groups": masters}
        saved = shared | run_state.clipping(job) | self._layout(flats, held)
        if is_elastic:
            saved["base_optimizer_state_step"] = self._info.step
        return saved | {
            "base_optimizer_state": states if is_elastic else inner,
            "single_partition_of_fp32_groups": masters,
            "ds_version": version,
        }

    def _layout(
        self, flats: Sequence[FlatGroup], held: Sequence[tuple[Flat, int]]
    ) -> dict[str, Any]:
        """Describe one rank's partitions at stage 1 or 2."""
        layout: dict[str, Any] = {
            "group_paddings": [flat.padding(part) for flat, part in held],
            "partition_count": [flat.count for flat, _ in held],
            "param_slice_mappings": [
                self._addresses(flat.pieces[part], len(group.blocks))
                for group, (flat, part) in zip(flats, held, strict=True)
            ],
        }
        gaps, run = [flat.gaps for flat, _ in held], self._job.template
        # Without this key, a job with parameter_alignment adds its own gaps as it loads.
        if any(map(any, gaps)) or (run and run.config):
            layout["param_alignment_paddings"] = gaps
        return layout

    def members(self, block: int) -> list[list[str]]:
        """List the weights of each group at stage 0. The 16-bit wrappers leave frozen ones out."""
        groups, is_bare = self._info.groups, self._job.dtype == FLOAT32
        held = (self._experts.in_block(g.parameters or (), block, ep_of(g) or 1) for g in groups)
        return [[name for name in names if is_bare or name in self._tensors] for names in held]

    def unpartitioned(self, block: int) -> dict[str, Any]:
        """Give what stage 0 saves on the ranks that have one block of experts."""
        job, members = self._job, self.members(block)
        if job.dtype == FLOAT32:
            return self._by_position(members)
        saved = _scaler_of_stage_0(job)
        if not self._is_fused:
            masters = [[self._whole(name, _MASTER) for name in names] for names in members]
            inner = self._by_position(members)
            return saved | {"optimizer_state_dict": inner, "fp32_groups": masters}
        states = [
            self._with_step({s: self._joined(names, s) for s in self._slots_in(names)}, number)
            for number, names in enumerate(members)
        ]
        return saved | {
            "optimizer_state_dict": self._state_dict(states, range(len(states))),
            "fp32_groups_flat": [self._joined(names, _MASTER) for names in members],
            "clip_grad": _required_clipping(job),
        }

    @property
    def _is_fused(self) -> bool:
        """Whether stage 0 flattens each group, as it does for FusedAdam."""
        run = self._job.template
        if run is None or {"fp32_groups", "fp32_groups_flat"} & run.saved.keys():
            return run is not None and "fp32_groups_flat" in run.saved
        settings = [group.settings for group in self._info.groups]
        return all("bias_correction" in own and "foreach" not in own for own in settings)

    @property
    def _has_settings(self) -> bool:
        return all(group.settings for group in self._info.groups)

    def _by_position(self, members: Sequence[Sequence[str]]) -> dict[str, Any]:
        numbers = [number for number, names in enumerate(members) for _ in names]
        states = [
            self._with_step({s: self._whole(name, s) for s in self._slots_in([name])}, number)
            for number, names in enumerate(members)
            for name in names
        ]
        return self._state_dict(states, numbers)

    def _state_dict(self, states: Sequence[Any], numbers: Sequence[int]) -> dict[str, Any]:
        """Give torch's form. With no settings it has no groups, which torch refuses to load."""
        groups = [{**group.settings, "params": []} for group in self._info.groups]
        for position, number in enumerate(numbers):
            groups[number]["params"].append(position)
        state = {position: own for position, own in enumerate(states) if own}
        return {"state": state, "param_groups": groups if self._has_settings else []}

    def _with_step(self, slots: dict[str, Any], number: int) -> dict[str, Any]:
        """DeepSpeed's kernels take only an int. torch turns one into its tensor as it loads."""
        step = self._info.step
        if step is None or slots.keys() <= {MOMENTUM}:
            return slots
        takes_int = "bias_correction" in self._info.groups[number].settings
        if (run := self._job.template) and run.is_elastic and not self._has_settings:
            takes_int = any(
                type(as_dict(s).get(STEP)) is int for s in run.saved["base_optimizer_state"]
            )
        return {STEP: step if takes_int else Tensor(ops.filled(step)), **slots}

    def _slots_in(self, names: Sequence[str]) -> list[str]:
        first = self._tensors.get(names[0], {})
        for name in names[1:]:
            if _dtypes(self._tensors[name]) != _dtypes(first):
                raise refusal(
                    f"DeepSpeed flattens {names[0]} and {name} together, but their optimizer "
                    "state differs in its slots or its dtypes."
                )
        return [slot for slot in first if slot != _MASTER]

    def _flat(self, slot: str, name: str) -> Node:
        return self._flats[name][slot]

    def _partition(self, flat: Flat, part: int, slot: str, length: int) -> Tensor:
        node = flat.partition(part, partial(self._flat, slot), length)
        return Tensor(node, name=_label(next(iter(flat.pieces[part]), flat.names[0]), slot))

    def _joined(self, names: Sequence[str], slot: str) -> Tensor:
        node = ops.concat([self._flat(slot, name) for name in names], 0)
        return Tensor(node, name=_label(names[0], slot))

    def _whole(self, name: str, slot: str) -> Tensor:
        return Tensor(self._tensors[name][slot], name=_label(name, slot))

    def _addresses(self, pieces: Mapping[str, Any], ep: int) -> Ordered:
        """Say where each parameter lies in a partition, which ds_to_universal goes by."""
        return Ordered(
            (
                self._experts.local_key(name, self._weights.keys[name], ep),
                new(_ADDRESS, {"numel": len(piece.elements), "start": piece.start}),
            )
            for name, piece in pieces.items()
        )


def _dtypes(slots: Mapping[str, Node]) -> dict[str, DType]:
    return {slot: node.dtype for slot, node in slots.items()}


def _label(name: str, slot: str) -> str:
    return f"{name}.{slot}" if slot else name


def _scaler_of_stage_0(job: Job) -> dict[str, Any]:
    fields = run_state.scaler_fields(job)
    saved = {"dynamic_loss_scale": fields["dynamic"], "cur_scale": fields["cur_scale"]}
    saved["cur_iter"] = fields.get("cur_iter", 0)
    return saved | {
        key: fields[key] for key in _SCALER_KEYS if job.dtype == FLOAT16 and key in fields
    }


def _required_clipping(job: Job) -> Any:
    limit = run_state.clipping(job).get("clip_grad", job.config.get("gradient_clipping"))
    if limit is None:
        raise ConversionError(
            "At ZeRO 0, FusedAdam loads its gradient_clipping from the checkpoint, and the source "
            "does not record it. Pass --like a checkpoint of that stage."
        )
    return limit
