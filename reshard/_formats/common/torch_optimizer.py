"""How torch keeps optimizer state: as `get_state_dict` gives it, with `param_groups`."""

from dataclasses import replace

from reshard._architectures.live_models import as_live_model, in_live_order
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.optimizer import OptimizerInfo
from reshard._formats.common import param_groups
from reshard._formats.common.optimizer_export import carry_groups, widen_state
from reshard._formats.common.param_groups import Form
from reshard._formats.common.trees import FLAT_NESTING, TRAINER_NESTING, nest_like_trainer
from reshard._formats.contract import Export, Target
from reshard._formats.registry import format_of
from reshard._models.matching import in_registered_order, try_matching
from reshard._models.namings import USUAL_NAMING
from reshard._optimizer import groups
from reshard._optimizer.slots import with_step_slots
from reshard._optimizer.ties import first_registered, with_tied_state_under
from reshard._storage.reader import Reader


def export_optimizer(checkpoint: Checkpoint, export: Export) -> Checkpoint:
    source, like, form = export.source, export.target.like, Form.NESTED
    has_own_groups = export.is_own and param_groups.form_of(source) is not None
    if not export.is_own:
        checkpoint = with_tied_state_under(checkpoint, first_registered)
    info = carry_groups(checkpoint, source, export.saved)
    if like is None:
        info = _sort_as_registered(info, checkpoint, source)
    else:
        form = param_groups.form_of(like) or form
        info = _take_groups_of(like, info, checkpoint, export.target, has_own_groups)
        checkpoint = widen_state(checkpoint, like)
    if not has_own_groups:
        info = groups.with_defaults(info, checkpoint)
    info = groups.with_torch_settings(info, checkpoint, has_own_groups or like is not None)
    placed = nest_like_trainer(with_step_slots(checkpoint, info))
    placed = replace(placed, nesting=FLAT_NESTING if form is Form.FLATTENED else TRAINER_NESTING)
    return param_groups.with_groups(placed, info.groups, form).warn(*info.doubts)


def regroup(checkpoint: Checkpoint, source: Checkpoint, reader: Reader) -> Checkpoint:
    form = param_groups.form_of(checkpoint)
    if form is None:
        return checkpoint
    old = param_groups.read_groups(source, reader)
    followed = groups.follow_edits(OptimizerInfo(None, old), source, checkpoint)
    new = _sort_as_registered(followed, checkpoint, source).groups
    if new == old or any(group.parameters is None for group in old):
        return checkpoint
    return param_groups.with_groups(checkpoint, new, form)


def _sort_as_registered(
    info: OptimizerInfo, checkpoint: Checkpoint, source: Checkpoint
) -> OptimizerInfo:
    """Order each group as torch numbers its state. Only its own groups are known to be so."""
    is_renamed = checkpoint.model.given_naming and checkpoint.log.origins
    if not is_renamed and param_groups.form_of(source) is not None:
        return info
    weights = try_matching(checkpoint)
    if weights and weights.name_map.naming.framework == USUAL_NAMING:
        return groups.sort_members(info, in_registered_order(weights))
    live = None if weights else as_live_model(checkpoint)
    order = live and in_live_order(live)
    return groups.sort_members(info, order) if order else info


def _take_groups_of(
    like: Checkpoint,
    info: OptimizerInfo,
    checkpoint: Checkpoint,
    target: Target,
    has_own_groups: bool,
) -> OptimizerInfo:
    """Take the template's groups. They are read only where its index cannot say that ours fit."""
    keys, form = param_groups.group_entries(like), param_groups.form_of(like)
    count = len({key.partition(".")[0] for key in keys})
    fits = form is not Form.NESTED or count == len(info.groups)
    if form is None or (has_own_groups and fits and not format_of(like).numbers_state):
        return info
    try:
        template = param_groups.read_groups(like, target.reader)
    except CheckpointError:
        template = ()
    if template and all(group.parameters is not None for group in template):
        if len(template) == 1 < len(info.groups) and (trainer := _trainer_asked_for(target)):
            info = groups.as_one_group(info, checkpoint, trainer)
        return groups.group_like(info, template, like.folder)
    if not fits:
        raise ConversionError(
            f"{like.folder} has {count} optimizer groups and the source {len(info.groups)}, "
            "and it does not say which weights are in them. Leave out --like."
        )
    return info


def _trainer_asked_for(target: Target) -> str:
    """Name the trainer that --for stands for. Plain torch is none."""
    is_implied = target.format.has_one_trainer and target.consumers.releases
    return target.consumers.choose("trainer", target.format.name if is_implied else "")
