"""The two steps for optimizer state: before the names change, and after."""

from collections.abc import Sequence

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.collector import collector_paused
from reshard._core.dtypes import FLOAT32
from reshard._core.graph import Node
from reshard._core.optimizer import MASTER, MOMENTS, OptimizerInfo
from reshard._edits.casting import with_config_dtype
from reshard._engine.settings import RunSettings
from reshard._formats.common import param_groups
from reshard._formats.common.side_tensors import side_tensors
from reshard._formats.contract import AreRounded, Export, StateUse, Target
from reshard._formats.lightning import is_lightnings
from reshard._formats.registry import all_formats, format_of
from reshard._optimizer import slots
from reshard._optimizer.checks import refusal, require_known_slots, require_named, unnamed_state
from reshard._optimizer.slots import has_paddle_slots, slots_of
from reshard._pipeline.goal import Job, Route
from reshard._storage.reader import Reader


def name_state(checkpoint: Checkpoint, use: StateUse) -> Checkpoint:
    """Have the framework find the weights that unnamed state belongs to, if it can."""
    if checkpoint.source.why_unnamed is None or checkpoint.source.problems:
        return checkpoint
    find_names = format_of(checkpoint).framework.name_state
    with collector_paused():
        return find_names(checkpoint, use) if find_names else checkpoint


def rounding_check(settings: RunSettings, reader: Reader) -> AreRounded:
    def check(pairs: Sequence[tuple[Node, Node]]) -> list[bool]:
        from reshard._engine.scan import are_rounded  # Brings in numpy.

        return are_rounded(settings.local_engine(reader), pairs)

    return check


def with_named_template(target: Target, source: Checkpoint) -> Target:
    """Let named state fill a --like checkpoint that has its own without names."""
    if target.like is None or source.source.why_unnamed or not source.of_kind(Kind.OPTIMIZER):
        return target
    return target._replace(like=name_state(target.like, StateUse(target.reader, None)))


def take_masters(source: Checkpoint) -> Checkpoint:
    """Give the weights the values of their masters, for --masters."""
    from reshard._optimizer.masters import with_masters_as_weights

    if source.source.problems:
        return source
    may_be_weights = format_of(source).framework.may_train_weights_as_masters
    # transformers loads a folder in the dtype of its config, which would round them again.
    return with_config_dtype(with_masters_as_weights(source, may_be_weights), FLOAT32)


def trainer_to_compare_with(
    reference: Checkpoint | None, source: Checkpoint, state: str, reader: Reader
) -> Target | None:
    """Give the format whose form the source's state must take, to be compared with `reference`."""
    if reference is None or state == "model" or not source.of_kind(Kind.OPTIMIZER):
        return None
    own, other = format_of(source), format_of(reference)
    if source.source.problems or source.source.why_unnamed or own.framework is other.framework:
        return None
    if other.framework.has_own_slot_names and not has_paddle_slots(reference):
        return None  # A merged file keeps the source's slots.
    is_named = own.holds_optimizer or is_lightnings(source)
    return Target(other, reader) if is_named and other.holds_optimizer else None


def route_of(source: Checkpoint, trainer: Target | None) -> Route:
    """Decide whether the source's optimizer state stays as it is stored."""
    if trainer is None or _takes_any_tensors(trainer):
        return Route.AS_STORED
    wanted, is_same = trainer.format, trainer.has_format_of(source)
    if is_same and (not wanted.holds_optimizer or unnamed_state(source, source)):
        return Route.AS_STORED
    if trainer.like is not None and _share_paddle_slots(source, trainer.like):
        return Route.AS_STORED
    if wanted.framework.keeps_one_step:
        is_related = format_of(source).framework is wanted.framework and wanted.holds_optimizer
        return Route.REGROUPED if is_related else Route.TRANSLATED
    return Route.AS_STORED if is_same and trainer.like is None else Route.TRANSLATED


def import_optimizer(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Refuse state that the trainer could not resume from, and settle ties and masters.

    This comes before the names change, so that all edits work on the best copy of each weight.
    """
    source, trainer, route = job.source, job.goal.trainer, job.goal.route
    if trainer is None or not checkpoint.of_kind(Kind.OPTIMIZER):
        return checkpoint
    name, framework = trainer.format.name, trainer.format.framework
    is_other_format = not trainer.has_format_of(source)
    if is_other_format and (route is not Route.AS_STORED or source.source.why_unnamed):
        require_named(checkpoint, source, f"be carried to {name}")
    if route is not Route.TRANSLATED:
        return checkpoint
    if not trainer.format.holds_optimizer:
        raise refusal(f"The format {name} takes no optimizer state from {source.source.format}.")
    from reshard._optimizer.ties import with_ties_found

    if is_other_format:
        takes_any = framework.takes_any_state and not has_paddle_slots(checkpoint)
        require_known_slots(checkpoint, source, None if takes_any else framework.slot_sets, name)
        if not _takes_as_saved(trainer, source):
            checkpoint = with_ties_found(checkpoint, job.are_equal)
    return _settle_masters(checkpoint, source, trainer)


def export_optimizer(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Have the groups follow the new names, and give the state the form that the trainer loads."""
    source, trainer, route = job.source, job.goal.trainer, job.goal.route
    if trainer is not None and trainer.format.drops_foreign_values:
        checkpoint = _drop_foreign_values(checkpoint, trainer)
    if not checkpoint.of_kind(Kind.OPTIMIZER) or source.source.problems:
        return checkpoint
    if unnamed := unnamed_state(source, source):
        if trainer is not None and _weights_changed(source, checkpoint):
            left = checkpoint.with_entries(e for e in unnamed if e.name in checkpoint.entries)
            require_named(left, source, "follow the changes to them")
        if route is not Route.TRANSLATED:
            return checkpoint
    if trainer is None or route is Route.AS_STORED:
        return _with_steps_to_compare(_keep_as_stored(checkpoint, job), job)
    if route is Route.TRANSLATED:
        return _translate(checkpoint, trainer, job)
    from reshard._formats.common.optimizer_export import carry_groups

    info = carry_groups(checkpoint, source, _read_optimizer(job))
    from reshard._formats.common.optimizer_export import with_optimizer
    from reshard._optimizer import groups

    return with_optimizer(checkpoint, groups.with_defaults(info, checkpoint))


def _takes_any_tensors(trainer: Target) -> bool:
    return trainer.merging or trainer.format.is_plain


def _takes_as_saved(trainer: Target, source: Checkpoint) -> bool:
    """Whether the trainer loads the source's ties, masters and steps as they are."""
    framework = trainer.format.framework
    return framework.takes_any_state and format_of(source).framework is framework


def _share_paddle_slots(source: Checkpoint, like: Checkpoint) -> bool:
    """Whether both have the same ones. Then nothing is translated, and no step is needed."""
    own, wanted = ({e.slot for e in side.of_kind(Kind.OPTIMIZER)} for side in (source, like))
    return own == wanted and has_paddle_slots(source)


def _settle_masters(checkpoint: Checkpoint, source: Checkpoint, trainer: Target) -> Checkpoint:
    from reshard._optimizer.masters import promote_masters, with_masters

    if trainer.format.framework.keeps_masters:
        slot = slots.paddle_slot(MASTER) if has_paddle_slots(checkpoint) else MASTER
        return with_masters(checkpoint, source, slot)
    if trainer.like is not None and any(MASTER in own for own in slots_of(trainer.like).values()):
        return checkpoint
    if _takes_as_saved(trainer, source) and param_groups.form_of(source):
        return checkpoint
    return promote_masters(checkpoint, slots_of(checkpoint))


def _read_optimizer(job: Job) -> OptimizerInfo:
    """Read the source's step and groups. Slot names tell their framework in any format."""
    framework = format_of(job.source).framework
    if has_paddle_slots(job.source):
        framework = next(f.framework for f in all_formats() if f.framework.has_own_slot_names)
    return (framework.read_optimizer or param_groups.read_torch_optimizer)(job.source, job.reader)


def _keep_as_stored(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    from reshard._optimizer import groups

    source, trainer = job.source, job.goal.trainer
    if not has_paddle_slots(checkpoint):
        regroup = trainer and trainer.format.framework.regroup
        if regroup and _weights_changed(source, checkpoint):
            return regroup(checkpoint, source, job.reader)
        return checkpoint
    if trainer is not None and trainer.like is not None:
        keeps_slot_names = has_paddle_slots(trainer.like)
    elif (reference := job.goal.reference) and reference.of_kind(Kind.OPTIMIZER):
        keeps_slot_names = has_paddle_slots(reference)
    else:
        keeps_slot_names = not job.goal.names.is_required and not checkpoint.model.given_naming
    if keeps_slot_names or (trainer is not None and not _takes_any_tensors(trainer)):
        return checkpoint
    info = groups.follow_edits(_read_optimizer(job), source, checkpoint)
    checkpoint = slots.rename_slots(checkpoint, slots.torch_slot)
    return slots.with_step_slots(checkpoint, info).warn(*info.doubts)


def _with_steps_to_compare(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Give each weight the source's one step, as the file for Lightning that is made of it has."""
    reference = None if job.goal.target else job.goal.reference
    has_one_step = format_of(job.source).framework.keeps_one_step
    if reference and has_one_step and is_lightnings(reference) and format_of(reference).is_plain:
        return slots.with_step_slots(checkpoint, _read_optimizer(job))
    return checkpoint


def _translate(checkpoint: Checkpoint, trainer: Target, job: Job) -> Checkpoint:
    source, framework, saved = job.source, trainer.format.framework, _read_optimizer(job)
    is_adam = any(MOMENTS[1] in own for own in slots_of(checkpoint).values())
    if saved.step is None and is_adam and not _takes_as_saved(trainer, source):
        raise refusal(f"{source.path} does not record how many steps Adam has taken.")
    if any(group.settings.get("bias_correction") is False for group in saved.groups):
        checkpoint = checkpoint.warn("The source trained without Adam's bias correction.")
    is_own = format_of(source).framework is framework
    export = Export(source, saved, is_own, trainer, job.goal.casting)
    assert framework.export_optimizer is not None
    return framework.export_optimizer(slots.rename_slots(checkpoint, slots.torch_slot), export)


def _weights_changed(source: Checkpoint, checkpoint: Checkpoint) -> bool:
    """Whether any was renamed, rearranged or singled out."""
    entries = checkpoint.entries
    if any(entries[n].kind is not Kind.OTHER for n in checkpoint.log.origins if n in entries):
        return True
    if not checkpoint.of_kind(Kind.WEIGHT):
        return slots_of(source).keys() != slots_of(checkpoint).keys()
    return any(weight.name not in entries for weight in source.of_kind(Kind.WEIGHT))


def _drop_foreign_values(checkpoint: Checkpoint, trainer: Target) -> Checkpoint:
    """Leave out another framework's arguments, loss scaler and RNG state."""
    own = format_of(checkpoint).framework
    if own is trainer.format.framework:
        return checkpoint
    kept = {entry.name for entry in side_tensors(checkpoint)}
    if format_of(checkpoint).is_merged:  # The Trainer's optimizer beside a model is torch's.
        kept |= {entry.name for entry in param_groups.group_entries(checkpoint).values()}
    return checkpoint.without(
        {
            entry.name: f"only {own.name} uses it"
            for entry in checkpoint.of_kind(Kind.OTHER)
            if entry.name not in kept and entry.parameter is None
            if own.has_own_extra_state or "._extra_state" not in entry.name
        }
    )


def without_unread_state(source: Checkpoint, is_required: bool) -> Checkpoint:
    """Go on without the state that each rank kept for itself, unless --state asks for it."""
    if not source.source.unread_state:
        return source
    reason = (
        f"reshard does not join the optimizer state that the ranks of {source.folder} saved "
        f"{source.source.unread_state}."
    )
    if is_required:
        raise refusal(reason)
    return source.warn(f"{reason} It is left out.")
