"""The DCP folders that torchtitan's CheckpointManager loads.

The weights stand at the top level. Beside them are a flattened optimizer, the schedule, the
trainer's counters and the dataloader.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import CheckpointError, some_of
from reshard._core.optimizer import MOMENTS, STEP, Group, OptimizerInfo
from reshard._formats.common import param_groups
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.param_groups import Form
from reshard._formats.common.scalars import count_in
from reshard._formats.common.trees import FLAT_NESTING, nest_like_trainer, value_entry
from reshard._formats.contract import Target
from reshard._formats.registry import format_of
from reshard._models.name_maps import namings_that_write
from reshard._optimizer import groups
from reshard._optimizer.checks import refusal
from reshard._optimizer.slots import slots_of, swap_entries

NAME = "torchtitan"
_NESTING = FLAT_NESTING._replace(weights=())
_ROTARY_TABLE = "freqs_cis"
_DATA, _STEP_COUNTER = "dataloader", "train_state.step"
_PARTS = (_DATA, "lr_scheduler", "train_state")
_HYPERPARAMETERS = ("lr", "betas", "eps", "weight_decay")


class Shape(NamedTuple):
    """What tells the releases' folders apart. Each field is a trait."""

    naming: list[str]
    nesting: str
    """`weights` alone, a `flat` training state, or one whose weights are `nested` in `model`."""


def is_asked_for(target: Target) -> bool:
    return target.consumers.choose("trainer", "") == NAME


def shape_of(checkpoint: Checkpoint) -> Shape | None:
    """Describe a checkpoint whose entries have their places, if it is one of torchtitan's."""
    nesting, has_state = checkpoint.nesting, bool(checkpoint.of_kind(Kind.OPTIMIZER))
    is_flat = nesting.flat_optimizer == _NESTING.flat_optimizer
    if has_state and not (is_flat and nesting.optimizer == _NESTING.optimizer):
        return None
    if nesting.weights == ():
        kind = "flat" if has_state else "weights"
    elif (
        nesting.weights == FLAT_NESTING.weights
        and has_state
        and _ROTARY_TABLE in checkpoint.entries
    ):
        kind = "nested"
    else:
        return None
    namings = namings_that_write(checkpoint.weight_shapes(), NAME)
    return Shape(namings, kind) if namings else None


def with_traits(checkpoint: Checkpoint, placed: Checkpoint, target: Target) -> Checkpoint:
    """Record which releases load what is `placed`, and what they must not ask it for."""
    shape = shape_of(placed)
    if shape is None:
        return checkpoint.with_traits(naming=[]) if is_asked_for(target) else checkpoint
    checkpoint = checkpoint.with_traits(trainer=NAME, **shape._asdict())
    if shape.nesting == "weights":
        return checkpoint.with_traits(step=0)
    if counter := placed.entries.get(_STEP_COUNTER):
        with suppress(CheckpointError):
            checkpoint = checkpoint.with_traits(step=count_in(counter, target.reader))
    filled = {e.name.partition(".")[0] for e in placed.of_kind(Kind.OTHER) if "." in e.name}
    if lacking := [part for part in _PARTS if part not in filled]:
        checkpoint = checkpoint.with_traits(lacking=",".join(lacking), lacking_list=repr(lacking))
    return checkpoint.with_traits(dataloader="none" if _DATA in lacking else "kept")


def fit_to_trainer(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    """Place the entries for torchtitan, if it is to load them, and add what it resumes from."""
    like = target.like and shape_of(target.like)
    if not like and (target.like is not None or not is_asked_for(target)):
        return checkpoint
    nesting = "weights"
    if checkpoint.of_kind(Kind.OPTIMIZER):
        nesting = like.nesting if like else target.consumers.choose("nesting", "flat")
    own = shape_of(source) if target.has_format_of(source) else None
    if own == Shape(namings_that_write(checkpoint.weight_shapes(), NAME), nesting):
        return checkpoint
    placed = nest_like_trainer(checkpoint)
    if nesting == "weights":
        return replace(placed, nesting=_NESTING)
    if not like:
        _require_adam_for_all(checkpoint)
    info = param_groups.read_torch_optimizer(placed, target.reader)
    info = _with_all_settings(info, placed, source, target)
    placed = swap_entries(placed, param_groups.group_entries(placed).values())
    placed = replace(placed, nesting=_NESTING)
    placed = param_groups.with_groups(placed, info.groups, Form.FLATTENED)
    return _with_progress(placed, info, target.like, is_own=own is not None).warn(*info.doubts)


def _entries_in(checkpoint: Checkpoint, part: str) -> list[Entry]:
    return [e for e in checkpoint.of_kind(Kind.OTHER) if e.name.partition(".")[0] == part]


def _require_adam_for_all(checkpoint: Checkpoint) -> None:
    """Refuse state that the loader would fail on, or would take only a part of."""
    trained, entries = slots_of(checkpoint), checkpoint.entries
    for name, slots in trained.items():
        if slots.keys() != {*MOMENTS, STEP}:
            raise refusal(
                f"{name} has {some_of(sorted(slots), 6)}, but {NAME} can be given only the two "
                "moments of Adam."
            )
    tied = {entries[name].content for name in trained if name in entries}
    fused = {name.rsplit(".", 2)[0] for name in trained if name not in entries}
    buffers = buffer_names(checkpoint.with_model(buffers=None, may_leave_buffers_whole=False))
    frozen = [
        weight.name
        for weight in checkpoint.of_kind(Kind.WEIGHT)
        if weight.name not in trained and weight.name not in buffers
        if weight.content not in tied and weight.name.rsplit(".", 2)[0] not in fused
    ]
    if frozen:
        raise refusal(
            f"There is no optimizer state for {some_of(frozen)}, and {NAME} loads it for every "
            "parameter. If your run freezes them too, pass --like its checkpoint."
        )


def _with_all_settings(
    info: OptimizerInfo, checkpoint: Checkpoint, source: Checkpoint, target: Target
) -> OptimizerInfo:
    """Give each trained weight a group with all the keys that any release reads."""
    info = groups.with_defaults(groups.group_the_rest(info, checkpoint), checkpoint)
    info = groups.with_torch_settings(info, checkpoint, is_own=True)
    settings, doubts = [group.settings for group in info.groups], info.doubts
    if differing := [k for k in _HYPERPARAMETERS if len({repr(s.get(k)) for s in settings}) > 1]:
        doubts += (
            f"The source's optimizer groups differ in {some_of(differing)}. A group in {NAME} "
            "takes the settings of its first weight, so define the same groups there. Before 0.3 "
            "it has only one.",
        )
    if all("initial_lr" in own for own in settings):
        return info._replace(doubts=doubts)
    read = format_of(source).framework.read_optimizer
    peak = read(source, target.reader).peak_rate if read else None
    if peak is None and target.consumers.choose("schedule", "step") == "whole":
        doubts += (
            f"The source does not record its peak learning rate, and this {NAME} takes that from "
            f"the checkpoint. It will be the last rate, {settings[0]['lr']}.",
        )
    filled = (
        Group({"initial_lr": own["lr"] if peak is None else peak, **own}, members)
        for own, members in info.groups
    )
    return info._replace(groups=tuple(filled), doubts=doubts)


def _with_progress(
    checkpoint: Checkpoint, info: OptimizerInfo, like: Checkpoint | None, is_own: bool
) -> Checkpoint:
    """Set the schedule and the trainer to the optimizer's step, unless they are torchtitan's."""
    reasons = {_DATA: "only the release that saved it can load it"}
    if not is_own:
        reasons = dict.fromkeys(_PARTS, f"{NAME} has its own under that name")
    foreign = {e.name: why for part, why in reasons.items() for e in _entries_in(checkpoint, part)}
    checkpoint = checkpoint.without(foreign)
    values = [
        value_entry((part, key), value)
        for part, own in _progress(info).items()
        for key, value in own.items()
    ]
    values.append(value_entry((_DATA,), None))  # A manager that has no dataloader asks for this.
    added = [entry for entry in values if entry.name not in checkpoint.entries]
    added = [entry for entry in added if like is None or entry.name in like.entries]
    result = swap_entries(checkpoint, new=added)
    dropped = {name: why for name, why in result.log.dropped.items() if name not in result.entries}
    result = replace(result, log=result.log._replace(dropped=dropped))
    if is_own or _STEP_COUNTER not in result.entries:
        return result
    return result.note(f"{NAME} will resume after step {info.step:,}, and count tokens from 0")


def _progress(info: OptimizerInfo) -> Mapping[str, Mapping[str, Any]]:
    """Give the state of torch's LambdaLR, of which releases from 0.3 read only `last_epoch`."""
    step, settings = info.step or 0, info.groups[0].settings
    return {
        "train_state": {"step": step, "ntokens_seen": 0},
        "lr_scheduler": {
            "last_epoch": step,
            "base_lrs": [settings["initial_lr"]],
            "_last_lr": [settings["lr"]],
            "_step_count": step + 1,
            "_is_initial": False,
            "_get_lr_called_within_step": False,
            "verbose": False,
        },
    }
