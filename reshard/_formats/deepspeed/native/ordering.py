"""The optimizer's groups, each in the order of the script that loads them.

A flat partition has no names, so a wrong order loads with no error. It is never guessed.
"""

from collections.abc import Sequence
from itertools import accumulate

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError
from reshard._core.optimizer import Group, OptimizerInfo
from reshard._formats.common import param_groups
from reshard._formats.common.optimizer_export import carry_groups
from reshard._formats.common.positions import is_adapter
from reshard._formats.deepspeed.native.experts import Experts, ep_of
from reshard._formats.deepspeed.native.jobs import Job, dealt, round_robin_seen, saving_job
from reshard._formats.deepspeed.native.runs import Run
from reshard._formats.deepspeed.native.weights import Weights, members_of
from reshard._formats.verl.order import parameter_order
from reshard._optimizer import groups
from reshard._optimizer.slots import slots_of

LIKE_HELPS = (
    "Pass --like a checkpoint that the DeepSpeed script saved, at any step, or write "
    "--to deepspeed-universal."
)


def script_groups(run: Run, checkpoint: Checkpoint) -> tuple[Group, ...]:
    """Give the groups as the script handed them over, before DeepSpeed reordered them."""
    experts, saver = Experts(checkpoint.weight_shapes()), saving_job(run)
    found = run.origin.optimizer.groups
    if not found and saver.stage != 3 and not experts.counts:  # A flat group is a whole group.
        found = tuple(Group({}, tuple(names)) for names in run.flat_groups)
    if saver.uses("round_robin_gradients"):
        if run.is_universal and run.has_rank_states:
            raise ConversionError(
                f"{run.folder} has the order of round_robin_gradients, and does not say for how "
                f"many ranks. {LIKE_HELPS}"
            )
        return tuple(_undealt(group, run.ranks, experts) for group in found)
    if saver.stage == 3 and has_sub_groups_by_dtype(run):
        info = groups.sort_members(OptimizerInfo(None, found), list(run.module))
        return info.groups
    return found


def has_sub_groups_by_dtype(run: Run) -> bool:
    """Whether weights of another dtype had their own sub-groups, as in the newer releases."""
    dtypes = [{run.module[n].dtype for n in names if n in run.module} for names in run.flat_groups]
    return len(set().union(*dtypes)) > 1 and all(len(own) == 1 for own in dtypes)


def _undealt(group: Group, ranks: int, experts: Experts) -> Group:
    ep, members = ep_of(group) or 1, []
    for block in range(ep):
        names = experts.in_block(group.parameters or (), block, ep)
        positions = dealt(range(len(names)), max(ranks // ep, 1))
        members += [name for _, name in sorted(zip(positions, names, strict=True))]
    return Group(group.settings, tuple(members))


def note_unseen_round_robin(checkpoint: Checkpoint, found: Sequence[Group], job: Job) -> Checkpoint:
    """Warn if the option would reorder the result, and the script may have it unseen."""
    run = job.template
    if run is None or run.config or job.stage not in (1, 2) or not slots_of(checkpoint):
        return checkpoint
    is_same = run.stage in (1, 2) and not run.is_universal and run.ranks == job.ranks
    is_moot = not any(1 < job.ranks // (ep_of(g) or 1) < len(g.parameters or ()) for g in found)
    if is_same or is_moot or round_robin_seen(run) is not None:
        return checkpoint
    return checkpoint.warn(
        f"{run.folder} does not record its config, and its layout does not show whether that has "
        "round_robin_gradients. If it has, DeepSpeed loads the result with no error and wrong "
        f"values: then pass --like a checkpoint that {job.ranks} ranks saved at ZeRO {job.stage}."
    )


def own_groups(checkpoint: Checkpoint, source: Checkpoint, run: Run) -> OptimizerInfo:
    """Have a DeepSpeed source's groups follow the edits."""
    saved = run.origin.optimizer._replace(groups=script_groups(run, source))
    if not slots_of(checkpoint):  # The masters stay in their groups without their state.
        frozen = source.weight_shapes().keys() - slots_of(source) if slots_of(source) else set()
        kept = (Group(s, tuple(n for n in m or () if n not in frozen)) for s, m in saved.groups)
        saved = saved._replace(groups=tuple(kept))
        source = source.with_entries(source.of_kind(Kind.WEIGHT))
    info = carry_groups(checkpoint, source, saved)
    origins = checkpoint.log.origins
    places = {name: at for at, name in enumerate(members_of(saved.groups))}
    names = members_of(info.groups)
    names.sort(key=lambda name: places.get(origins.get(name, (name,))[0], len(places)))
    return groups.sort_members(info, names)


def in_certain_order(
    info: OptimizerInfo, checkpoint: Checkpoint, source: Checkpoint, job: Job
) -> OptimizerInfo:
    """Order the groups without --like, or refuse."""
    is_renamed = not checkpoint.log.origins.keys().isdisjoint(members_of(info.groups))
    if job.template is None:
        if param_groups.form_of(source) is None or source.source.has_unordered_groups:
            info = info._replace(groups=groups.merge_alike(info.groups))
            if len(info.groups) > 1:
                what = f"the order of its {len(info.groups)} optimizer groups"
                raise _unknown(source, what, may_config_help=False)
        elif not is_renamed:
            return _as_listed(info, checkpoint, trusts_stored=True)
    elif job.template.is_pipeline:
        if not is_renamed:
            raise ConversionError(
                f"{source.folder} was saved by a pipeline, and reshard writes DeepSpeed's own "
                "files only for data parallelism. For a pipeline, write --to "
                "deepspeed-universal. For a plain model, pass --names hf, or --like with --rules."
            )
    elif job.template.is_universal and not (is_renamed or source.source.is_in_model_order):
        return _as_listed(info, checkpoint, trusts_stored=False)  # reshard may have renamed it.
    elif not is_renamed or checkpoint.model.given_naming is None:
        return info
    order, is_sure = parameter_order(checkpoint)
    if not is_sure:
        raise _unknown(source, "the order of the model's parameters", may_config_help=True)
    return groups.sort_members(info, order)


def _as_listed(info: OptimizerInfo, checkpoint: Checkpoint, trusts_stored: bool) -> OptimizerInfo:
    """Keep the order of the groups, unless the model's speaks against it.

    FSDP1, for one, lists its parameters unit by unit, as no other trainer does.
    """
    order, is_sure = parameter_order(checkpoint)
    # DCP lists what is cut in the model's order, and deals whole tensors out among its ranks.
    is_cut = all(len(checkpoint.entries[name].shards) > 1 for name in slots_of(checkpoint))
    is_other = groups.sort_members(info, order).groups != info.groups
    is_scattered = trusts_stored and not all(map(_keeps_modules_together, info.groups))
    if is_scattered or (is_other and (is_sure or (trusts_stored and is_cut))):
        raise ConversionError(
            f"{checkpoint.path} lists its optimizer's weights in another order than its model's, "
            f"so that of the DeepSpeed script is not known. {LIKE_HELPS}"
        )
    return info


def _keeps_modules_together(group: Group) -> bool:
    """Whether each module's weights follow one another, as they do in `model.parameters()`."""
    last: dict[str, int] = {}
    for at, name in enumerate(group.parameters or ()):
        for module in accumulate(name.split(".")[:-1], "{}.{}".format):
            if last.get(module, at - 1) != at - 1:
                return False
            last[module] = at
    return True


def groups_for_weights(checkpoint: Checkpoint, job: Job) -> Sequence[Group]:
    """Give weights that come with no optimizer one group, if the model's order is known."""
    order, is_sure = parameter_order(checkpoint)
    if not is_sure and job.stage == 3:
        raise _unknown(checkpoint, "the order of the model's parameters", may_config_help=True)
    weights = Weights(checkpoint)
    parameters = set(weights.parameters)
    names = [name for name in order if name in parameters and weights.sizes[name]]
    if not is_sure or job.stage == 0 or Experts(names).counts:
        return ()
    return [Group({}, tuple(list(filter(is_adapter, names)) or names))]


def _unknown(source: Checkpoint, what: str, may_config_help: bool) -> ConversionError:
    wants_config = may_config_help and not source.config
    hint = " The model's --config may also give it." if wants_config else ""
    return ConversionError(
        f"DeepSpeed's own files place each weight by its position, and {source.path} does not "
        f"record {what}. {LIKE_HELPS}{hint}"
    )
