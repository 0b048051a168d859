"""Optimizer state on its way to another format, or to other names."""

from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from reshard._api import optimizer_forms as forms
from reshard._api.naming import NAMING, read_names
from reshard._api.optimizer_checks import (
    refusal,
    require_known_slots,
    require_named,
    unnamed_state,
)
from reshard._api.options import Options
from reshard._api.ties import with_ties_found
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError
from reshard._core.training import MASTER, MOMENTS, UNNAMED, Training
from reshard._edits import groups
from reshard._edits.masters import masters_as_weights, with_masters
from reshard._edits.slots import (
    exchanged,
    has_paddle_slots,
    paddle_slot,
    respelled,
    slots_of,
    torch_slot,
)
from reshard._formats import param_groups
from reshard._formats.contract import Target
from reshard._formats.paddle.training import paddle_training
from reshard._formats.registry import format_named
from reshard._formats.side_tensors import side_tensors
from reshard._models.model import model_of
from reshard._models.registration import in_registered_order
from reshard._storage.reader import Reader

_PLAIN_FILES = ("hf", "torch")


class _Route(Enum):
    AS_IS = auto()
    """Plain files take any tensors, and a format takes its own."""
    RELATED = auto()
    """DeepSpeed's or Megatron's state stays in its framework. The writer needs the groups."""
    TRANSLATED = auto()


def prepare_optimizer(
    checkpoint: Checkpoint,
    opened: Checkpoint,
    options: Options,
    reader: Reader,
    target: Target | None,
) -> Checkpoint:
    """Before names change: refuse state that the target could not resume from, and settle the
    masters, so that rules and namings work on the best copy of each weight.

    `opened` is the source before anything was left out.
    """
    if target is None or not checkpoint.of_kind(Kind.OPTIMIZER):
        return checkpoint
    name, route = target.format.name, _route(opened, target)
    if name != opened.format and (route is not _Route.AS_IS or UNNAMED in opened.extras):
        require_named(checkpoint, opened, f"be carried to {name}")
    if route is not _Route.TRANSLATED:
        return checkpoint
    if target.format.training is None:
        raise refusal(f"The format {name} takes no optimizer state from {opened.format}.")
    if name != opened.format:
        require_known_slots(checkpoint, opened, target.format)
        checkpoint = (
            checkpoint
            if _is_torch(opened, target)
            else with_ties_found(checkpoint, options, reader)
        )
    if target.format.framework in ("torch", "deepspeed"):
        has_own = target.like is not None and any(
            MASTER in s for s in slots_of(target.like).values()
        )
        if has_own or (_is_torch(opened, target) and param_groups.form_of(opened)):
            return checkpoint
        return masters_as_weights(checkpoint, slots_of(checkpoint))
    slot = paddle_slot(MASTER) if has_paddle_slots(checkpoint) else MASTER
    return with_masters(checkpoint, opened, slot)


def carry_optimizer(
    checkpoint: Checkpoint,
    opened: Checkpoint,
    options: Options,
    reader: Reader,
    target: Target | None,
) -> Checkpoint:
    """After names change: the groups follow, and the state takes the form that the target loads."""
    checkpoint = _without_foreign_values(checkpoint, target)
    if not checkpoint.of_kind(Kind.OPTIMIZER) or checkpoint.problems:
        return checkpoint
    route = _Route.AS_IS if target is None else _route(opened, target)
    if unnamed := unnamed_state(opened, opened):
        if target is not None and _weights_changed(opened, checkpoint):
            left = [e for e in unnamed if e.name in checkpoint.entries]
            require_named(checkpoint.with_entries(left), opened, "follow the changes to them")
        if route is not _Route.TRANSLATED:
            return checkpoint
    if target is None or route is _Route.AS_IS:
        return _as_is(checkpoint, opened, options, reader, target)
    if route is _Route.TRANSLATED:
        checkpoint = respelled(checkpoint, torch_slot)
        if target.format.framework != "paddle" and not _is_torch(opened, target):
            checkpoint = forms.with_tied_state_first(checkpoint)
    training = groups.covering(_training(opened, checkpoint, reader), checkpoint)
    if target.format.framework == "torch" and target.like is None:
        training = _in_registered_order(training, checkpoint, opened)
    if route is _Route.TRANSLATED:
        checkpoint, training = _translated(checkpoint, opened, training, options, target)
    else:
        training = groups.with_defaults(training, checkpoint)
    warnings = (*checkpoint.warnings, *training.doubts)
    return replace(checkpoint, training=training, warnings=warnings)


def _route(opened: Checkpoint, target: Target) -> _Route:
    source, wanted = format_named(opened.format), target.format
    if target.merging or wanted.name in _PLAIN_FILES:
        return _Route.AS_IS
    if source.name == wanted.name and (wanted.training is None or unnamed_state(opened, opened)):
        return _Route.AS_IS
    if target.like is not None and _share_paddle_slots(opened, target.like):
        return _Route.AS_IS
    if wanted.framework in ("torch", "paddle"):
        is_same = source.name == wanted.name and target.like is None
        return _Route.AS_IS if is_same else _Route.TRANSLATED
    is_related = source.framework == wanted.framework and wanted.training is not None
    return _Route.RELATED if is_related else _Route.TRANSLATED


def _share_paddle_slots(source: Checkpoint, like: Checkpoint) -> bool:
    """Then nothing is translated, so the step need not be known."""
    own, wanted = ({e.slot for e in side.of_kind(Kind.OPTIMIZER)} for side in (source, like))
    return own == wanted and has_paddle_slots(source)


def _is_torch(opened: Checkpoint, target: Target) -> bool:
    return format_named(opened.format).framework == target.format.framework == "torch"


def _training(opened: Checkpoint, checkpoint: Checkpoint, reader: Reader) -> Training:
    read = format_named(opened.format).training or param_groups.torch_training
    training = (paddle_training if has_paddle_slots(opened) else read)(opened, reader)
    return groups.followed(training or Training(None), opened, checkpoint)


def _as_is(
    checkpoint: Checkpoint,
    opened: Checkpoint,
    options: Options,
    reader: Reader,
    target: Target | None,
) -> Checkpoint:
    is_plain = target is None or target.merging or target.format.name in _PLAIN_FILES
    if has_paddle_slots(checkpoint):
        if target is not None and target.like is not None:
            keeps = has_paddle_slots(target.like)
        else:
            keeps = options.names in ("auto", "keep") and NAMING not in checkpoint.extras
        if keeps or not is_plain:
            return checkpoint
        training = _training(opened, checkpoint, reader)
        checkpoint = forms.with_step_slots(respelled(checkpoint, torch_slot), training)
        return replace(checkpoint, warnings=(*checkpoint.warnings, *training.doubts))
    form = param_groups.form_of(checkpoint)
    keeps_groups = target is not None and target.format.name in ("dcp", "verl", "torch")
    if not keeps_groups or form is None or not _weights_changed(opened, checkpoint):
        return checkpoint
    old = param_groups.read_groups(opened, reader)
    followed = groups.followed(Training(None, old), opened, checkpoint)
    new = _in_registered_order(followed, checkpoint, opened).groups
    if new == old or any(group.parameters is None for group in old):
        return checkpoint
    return param_groups.with_groups(checkpoint, new, form)


def _in_registered_order(
    training: Training, checkpoint: Checkpoint, opened: Checkpoint
) -> Training:
    """A torch optimizer numbers its state in that order. Only its own groups are known to be so."""
    is_translated = NAMING in checkpoint.extras and bool(checkpoint.origins)
    if not is_translated and param_groups.form_of(opened) is not None:
        return training
    with suppress(ConversionError):  # Keeping the names needs no sound config.
        model = model_of(checkpoint.config)
        reading = model and read_names(checkpoint, model)
        if reading and reading.lexicon.naming.framework == "hf":
            return groups.in_order(training, in_registered_order(reading))
    return training


def _weights_changed(opened: Checkpoint, checkpoint: Checkpoint) -> bool:
    """Whether any was renamed, rearranged or singled out."""
    if any(
        checkpoint.entries[name].kind is not Kind.OTHER
        for name in checkpoint.origins
        if name in checkpoint.entries
    ):
        return True
    if not checkpoint.of_kind(Kind.WEIGHT):
        return slots_of(opened).keys() != slots_of(checkpoint).keys()
    return any(weight.name not in checkpoint.entries for weight in opened.of_kind(Kind.WEIGHT))


def _translated(
    checkpoint: Checkpoint, opened: Checkpoint, training: Training, options: Options, target: Target
) -> tuple[Checkpoint, Training]:
    framework = target.format.framework
    is_adam = any(MOMENTS[1] in slots for slots in slots_of(checkpoint).values())
    if training.step is None and is_adam and not _is_torch(opened, target):
        raise refusal(f"{opened.path} does not record how many steps Adam has taken.")
    if any(group.settings.get("bias_correction") is False for group in training.groups):
        checkpoint = checkpoint.warn("The source trained without Adam's bias correction.")
    if framework == "torch":
        is_own = _is_torch(opened, target) and param_groups.form_of(opened) is not None
        return forms.for_torch(checkpoint, training, target, is_own)
    settings = param_groups.group_entries(checkpoint).values()
    if framework != "paddle":
        return forms.for_one_count(exchanged(checkpoint, settings), training, target)
    checkpoint = checkpoint.without({e.name: "Paddle saves no hyperparameters" for e in settings})
    if all("betas" in group.settings for group in training.groups):
        groups.with_defaults(training, checkpoint)  # Only to refuse betas that are no numbers.
    return forms.for_paddle(checkpoint, training, target, options)


def _without_foreign_values(checkpoint: Checkpoint, target: Target | None) -> Checkpoint:
    """A torch trainer has no use for another framework's arguments, loss scaler or RNG state."""
    source = format_named(checkpoint.format)
    if target is None or target.format.name not in ("dcp", "verl") or source.framework == "torch":
        return checkpoint
    learned = {entry.name for entry in side_tensors(checkpoint)}
    return checkpoint.without(
        {
            entry.name: f"only {source.framework} uses it"
            for entry in checkpoint.of_kind(Kind.OTHER)
            if entry.name not in learned
            and entry.parameter is None
            and ("._extra_state" not in entry.name or source.framework == "megatron")
        }
    )
