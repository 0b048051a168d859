"""Fitting a checkpoint to the DeepSpeed script that is to resume from it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from reshard._core.errors import ConversionError, some_of
from reshard._core.optimizer import MOMENTS, Group, OptimizerInfo
from reshard._formats.common.optimizer_export import with_optimizer
from reshard._formats.common.positions import is_adapter
from reshard._formats.contract import Target
from reshard._formats.deepspeed.native import ordering
from reshard._formats.deepspeed.native.experts import Experts, ep_of
from reshard._formats.deepspeed.native.jobs import Job, job_for
from reshard._formats.deepspeed.native.like import fit_to_like
from reshard._formats.deepspeed.native.ordering import LIKE_HELPS
from reshard._formats.deepspeed.native.run_state import with_scheduler_for
from reshard._formats.deepspeed.native.weights import (
    Weights,
    members_of,
    never_updated,
    with_likely_buffers,
)
from reshard._optimizer import groups
from reshard._optimizer.checks import refusal, require_named
from reshard._optimizer.slots import slots_of


def fit_to_script(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    """Settle the groups and their order, and leave them in `Checkpoint.optimizer`."""
    require_named(checkpoint, checkpoint, "be cut anew")
    if lacking := sorted(slots_of(checkpoint).keys() - checkpoint.weight_shapes().keys()):
        way = "Pass --state all." if lacking[0] in source.entries else "The source lacks it."
        raise ConversionError(f"DeepSpeed's own files need {lacking[0]} beside its state. {way}")
    checkpoint = checkpoint.with_traits(precision=_precision(source).name)
    job = job_for(checkpoint, target)
    checkpoint = with_likely_buffers(checkpoint)
    checkpoint, info = _state_of_source(checkpoint, source, job)
    if target.like and job.template:
        checkpoint, fitted = fit_to_like(checkpoint, info, target.like, job.template)
    elif members_of(info.groups):
        fitted = ordering.in_certain_order(info, checkpoint, source, job)
        checkpoint = _note_untrained(checkpoint, fitted, job)
    else:
        fitted = OptimizerInfo(None, tuple(ordering.groups_for_weights(checkpoint, job)))
    if slots_of(checkpoint):
        fitted = _with_all_settings(fitted, checkpoint, job)
    checkpoint, found = _for_experts(checkpoint, fitted.groups, job, target)
    staying = _groups_that_stay(found, Weights(checkpoint, target.like), job)
    fitted = fitted._replace(groups=tuple(staying))
    checkpoint = ordering.note_unseen_round_robin(checkpoint, fitted.groups, job)
    checkpoint = with_scheduler_for(checkpoint, info, fitted, job)
    return with_optimizer(checkpoint, fitted)


def _state_of_source(
    checkpoint: Checkpoint, source: Checkpoint, job: Job
) -> tuple[Checkpoint, OptimizerInfo]:
    """Give the step and the groups, and take back the warnings about them until they are final."""
    info = checkpoint.optimizer or OptimizerInfo(None)
    warnings = tuple(text for text in checkpoint.log.warnings if text not in info.doubts)
    checkpoint = replace(checkpoint, log=checkpoint.log._replace(warnings=warnings))
    if job.source and job.source.stage is not None:
        info = ordering.own_groups(checkpoint, source, job.source)
    is_left_out = slots_of(source) and not slots_of(checkpoint)
    return checkpoint, info._replace(step=None) if is_left_out else info


def _precision(source: Checkpoint) -> DType:
    """Give the dtype that most of the weights' elements have."""
    elements = Counter({FLOAT32: 0})
    for weight in source.of_kind(Kind.WEIGHT):
        if weight.tensor.dtype in (FLOAT32, BFLOAT16, FLOAT16):
            elements[weight.tensor.dtype] += weight.tensor.box.volume
    return elements.most_common(1)[0][0]


def _note_untrained(checkpoint: Checkpoint, info: OptimizerInfo, job: Job) -> Checkpoint:
    """ZeRO flattens a weight that gets no gradient, and no frozen one. To torch they are alike."""
    listed = members_of(info.groups)
    idle = never_updated(checkpoint, listed, set(listed))
    is_unknown = job.template is None or job.template.stage == 0
    if not (idle and is_unknown and job.stage) or any(map(is_adapter, listed)):
        return checkpoint
    return checkpoint.warn(
        f"The result is for a script that freezes {some_of(idle)}, which the source's optimizer "
        "never updated. For one that does not, pass --like a checkpoint that it saved."
    )


def _with_all_settings(info: OptimizerInfo, checkpoint: Checkpoint, job: Job) -> OptimizerInfo:
    """Add what the optimizer asks of each group: loading replaces the script's own settings."""
    if any(group.settings.get("use_muon") for group in info.groups):
        raise refusal("DeepSpeed's Muon lays its state out in a way that reshard does not write.")
    if job.template and job.template.is_elastic:
        if job.stage in (1, 2):
            return info._replace(groups=tuple(Group({}, group.parameters) for group in info.groups))
        raise ConversionError(
            f"{job.template.folder} was saved with elastic_checkpoint, and so without the "
            f"hyperparameters that ZeRO {job.stage} loads. Pass --like a checkpoint of that stage."
        )
    if job.template and all("lr" in group.settings for group in info.groups):
        return info
    info = groups.with_torch_settings(groups.with_defaults(info, checkpoint), checkpoint, False)
    is_adam = any(MOMENTS[1] in own for own in slots_of(checkpoint).values())
    added = {"bias_correction": True} if is_adam else {}  # DeepSpeed's own Adams read it.
    return info._replace(groups=tuple(Group({**added, **s}, m) for s, m in info.groups))


def _for_experts(
    checkpoint: Checkpoint, found: Sequence[Group], job: Job, target: Target
) -> tuple[Checkpoint, Sequence[Group]]:
    """Give the groups of experts the members and the name that they have at the new EP."""
    weights = Weights(checkpoint, target.like)
    experts = Experts(weights.tensors)
    sizes = sorted(set(filter(None, map(ep_of, found)))) or [1]
    ep = _ep_for(target, job, sizes[-1])
    if ep != sizes[-1] or len(sizes) == 1 or job.ranks % ep:
        experts.require_divisible(ep, job.ranks)
    if experts.counts:
        _require_groups_of_experts(checkpoint, found, experts, job)
        experts.require_alike(weights.trained(found), weights.sizes)
    if ep == sizes[-1]:
        return checkpoint, found
    if len(sizes) > 1:
        raise ConversionError(
            f"The layers have different ep_size ({some_of(map(str, sizes))}), and --ep gives one. "
            f"Keep them with --ep {sizes[-1]}, or pass --like a checkpoint with the new ones."
        )
    if ep == 1:
        checkpoint = checkpoint.warn(
            f"The result is for ep_size=1. A script that has ep_size={sizes[-1]}, as before, "
            f"needs --ep {sizes[-1]}."
        )
    return checkpoint, list(experts.regroup(found, ep, weights.sizes))


def _ep_for(target: Target, job: Job, saved: int) -> int:
    if target.mesh and ("ep" in target.given_axes or not target.like):
        return target.mesh.ep
    return 1 if job.ranks % saved else saved


def _require_groups_of_experts(
    checkpoint: Checkpoint, found: Sequence[Group], experts: Experts, job: Job
) -> None:
    if job.stage == 3:
        raise ConversionError("deepspeed.moe does not run at ZeRO 3. Pass --zero 1 or --zero 2.")
    for group in found:
        if {name in experts for name in group.parameters or ()} - {ep_of(group) is not None}:
            raise ConversionError(
                f"{checkpoint.folder} does not keep the experts in optimizer groups of their own, "
                f"as deepspeed.moe does. {LIKE_HELPS}"
            )


def _groups_that_stay(found: Sequence[Group], weights: Weights, job: Job) -> Iterator[Group]:
    """DeepSpeed removes an empty group. One of frozen weights alone stays, where it can run."""
    saved = job.template.origin.optimizer.groups if job.template and job.template.stage == 3 else ()
    takes_frozen = job.stage == 3 or (job.stage == 0 and job.dtype == FLOAT32)
    for number, group in enumerate(found):
        is_frozen = group.parameters or (number < len(saved) and not saved[number].parameters)
        if weights.trained([group]) or (is_frozen and takes_frozen):
            yield group
