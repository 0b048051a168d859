"""Optimizer state as each framework keeps it, from state with torch's slots."""

from collections.abc import Collection
from dataclasses import replace

from reshard._api.optimizer_checks import refusal
from reshard._api.options import Options
from reshard._api.ties import first_registered, with_tied_state_under
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE, FLOAT32, DType
from reshard._core.errors import CheckpointError, ConversionError, some_of
from reshard._core.training import MASTER, MOMENTS, STEP, Training
from reshard._edits import groups
from reshard._edits.globs import matched
from reshard._edits.masters import masters_as_weights, widened, with_float32_weights
from reshard._edits.slots import POWERS, exchanged, paddle_slot, respelled, slots_of, state_entry
from reshard._formats import param_groups
from reshard._formats.contract import Target
from reshard._formats.paddle.powers import power_after
from reshard._formats.param_groups import Form
from reshard._formats.trees import TRAINER_NESTING, under_trainer_containers


def for_torch(
    checkpoint: Checkpoint, training: Training, target: Target, is_own: bool
) -> tuple[Checkpoint, Training]:
    """As `get_state_dict` gives it. `is_own`: whether a torch optimizer saved the source."""
    form, like = Form.NESTED, target.like
    if like is not None:
        form = param_groups.form_of(like) or form
        training = _in_groups_of(like, training, target, is_own)
        checkpoint = _widened_like(checkpoint, like)
    if not is_own:
        training = groups.with_defaults(training, checkpoint)
    training = groups.as_torch_keeps_them(training, checkpoint, is_own or like is not None)
    placed = under_trainer_containers(with_step_slots(checkpoint, training))
    placed = replace(placed, nesting=TRAINER_NESTING)
    return param_groups.with_groups(placed, training.groups, form), training


def for_paddle(
    checkpoint: Checkpoint, training: Training, target: Target, options: Options
) -> tuple[Checkpoint, Training]:
    dtypes = _final_dtypes(checkpoint, options)
    wide = {name for name, dtype in dtypes.items() if dtype.itemsize >= FLOAT32.itemsize}
    checkpoint = _with_wide_moments(
        masters_as_weights(checkpoint, _masterless(checkpoint, target, wide)), target
    )
    slots = slots_of(checkpoint)
    powers = []
    for settings, parameters in training.groups:
        for name in parameters or ():
            if MOMENTS[1] in slots.get(name, ()) and POWERS[0] not in slots[name]:
                if "betas" not in settings:
                    raise refusal(
                        "Paddle keeps the powers of Adam's betas, which the source does not record."
                    )
                count = training.lagging.get(name, training.step or 0)
                powers += [
                    state_entry(name, slot, ops.filled(power_after(beta, count), (1,)))
                    for slot, beta in zip(POWERS, settings["betas"], strict=True)
                ]
    checkpoint = exchanged(checkpoint, _in_slots(checkpoint, [STEP]), powers)
    return respelled(with_tied_state_under(checkpoint, min), paddle_slot), training


def for_one_count(
    checkpoint: Checkpoint, training: Training, target: Target
) -> tuple[Checkpoint, Training]:
    """For DeepSpeed and Megatron, whose writers put the step and the groups in their own places."""
    checkpoint = masters_as_weights(checkpoint, _masterless(checkpoint, target, ()))
    if target.format.framework == "deepspeed":
        checkpoint = with_float32_weights(checkpoint)
    checkpoint = exchanged(checkpoint, _in_slots(checkpoint, [STEP, *POWERS]))
    if training.lagging:
        checkpoint = checkpoint.warn(
            f"{some_of(training.lagging)} had fewer than {training.step:,} updates, but "
            f"{target.format.name} keeps one count for all weights, so their bias correction "
            "will differ."
        )
    return _with_wide_moments(checkpoint, target), groups.with_defaults(training, checkpoint)


def with_step_slots(checkpoint: Checkpoint, training: Training) -> Checkpoint:
    steps = [
        state_entry(name, STEP, ops.filled(training.lagging.get(name, training.step)))
        for name, slots in slots_of(checkpoint).items()
        if training.step is not None and MOMENTS[1] in slots
        if STEP not in slots
    ]
    return exchanged(checkpoint, _in_slots(checkpoint, POWERS) if steps else (), steps)


def with_tied_state_first(checkpoint: Checkpoint) -> Checkpoint:
    return with_tied_state_under(checkpoint, first_registered)


def _in_groups_of(like: Checkpoint, training: Training, target: Target, is_own: bool) -> Training:
    """The template's values are read only where its index cannot say that the groups fit."""
    keys, form = param_groups.group_entries(like), param_groups.form_of(like)
    count = len({key.partition(".")[0] for key in keys})
    fits = form is not Form.NESTED or count == len(training.groups)
    if form is None or (is_own and fits and like.format != "verl"):
        return training
    try:
        template = param_groups.read_groups(like, target.reader)
    except CheckpointError:
        template = ()
    if template and all(group.parameters is not None for group in template):
        return groups.grouped_like(training, template, like.folder)
    if not fits:
        raise ConversionError(
            f"{like.folder} has {count} optimizer groups and the source {len(training.groups)}, "
            "and it does not say which weights are in them. Leave out --like."
        )
    return training


def _in_slots(checkpoint: Checkpoint, slots: Collection[str]) -> list[Entry]:
    return [entry for entry in checkpoint.of_kind(Kind.OPTIMIZER) if entry.slot in slots]


def _masterless(checkpoint: Checkpoint, target: Target, usual: Collection[str]) -> Collection[str]:
    """The weights of which the target keeps no second copy."""
    if target.like is None:
        return usual
    kept = {name for name, slots in slots_of(target.like).items() if MASTER in slots}
    tied = {checkpoint.entries[name].content for name in kept if name in checkpoint.entries}
    return {
        name
        for name in slots_of(checkpoint)
        if name not in kept
        and (name not in checkpoint.entries or checkpoint.entries[name].content not in tied)
    }


def _final_dtypes(checkpoint: Checkpoint, options: Options) -> dict[str, DType]:
    spared = matched(options.keep_dtype, checkpoint.entries, "--keep-dtype")
    return {
        w.name: options.dtype if options.dtype and w.name not in spared else w.tensor.dtype
        for w in checkpoint.of_kind(Kind.WEIGHT)
    }


def _with_wide_moments(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    if target.like is not None:
        return _widened_like(checkpoint, target.like)
    states = checkpoint.of_kind(Kind.OPTIMIZER)
    return exchanged(
        checkpoint, new=[e._replace(content=widened(e.tensor)) for e in states if e.is_tensor]
    )


def _widened_like(checkpoint: Checkpoint, like: Checkpoint) -> Checkpoint:
    narrow = {
        slot
        for slots in slots_of(like).values()
        for slot, entry in slots.items()
        if entry.is_tensor and entry.tensor.dtype in CASTABLE and entry.tensor.dtype != FLOAT32
    }
    states = [e for e in checkpoint.of_kind(Kind.OPTIMIZER) if e.is_tensor and e.slot not in narrow]
    return exchanged(checkpoint, new=[e._replace(content=widened(e.tensor)) for e in states])
