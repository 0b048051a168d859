"""Deciding whether a job takes unnamed state as it is stored, or under names."""

from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, Problem
from reshard._formats.contract import StateUse, Target
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.trainer_read import usual_dtype
from reshard._formats.megatron.traits import buffer_traits
from reshard._formats.megatron.unnamed.flats import MismatchError, UnnamableError
from reshard._formats.megatron.unnamed.naming import with_named_state
from reshard._formats.megatron.unnamed.stored import count_dense_ranks, layout_name


def name_state(checkpoint: Checkpoint, use: StateUse) -> Checkpoint:
    """Name the state, unless the job that saved it is to load it just as it is."""
    origin = checkpoint.native(Origin)
    if origin is None or origin.why_unnamed is None:
        return checkpoint
    if origin.dist and count_dense_ranks(checkpoint) != origin.mesh.tp * origin.mesh.pp:
        checkpoint = checkpoint.with_source(layout=None)  # Its settings are absent, or wrong.
    is_layout_known = origin.dist is None or checkpoint.source.layout is not None
    if is_layout_known and _stays_as_stored(checkpoint, origin, use):
        return checkpoint
    try:
        named = with_named_state(checkpoint, origin, use.reader, use.are_rounded)
    except UnnamableError as cause:
        return _refused(checkpoint, origin, cause, use)
    proved = named.native(Origin) or origin
    origin = replace(origin, mesh=proved.mesh, expert_tp=proved.expert_tp, stages=proved.stages)
    if _stays_as_stored(checkpoint, origin, use):
        return checkpoint.with_source(native=origin, tp=origin.mesh.tp, layout=origin.mesh.sizes)
    return _for_its_release(named, proved, use)


def _stays_as_stored(checkpoint: Checkpoint, origin: Origin, use: StateUse) -> bool:
    target = use.target
    if target is None or use.wants_masters or not target.has_format_of(checkpoint):
        return False
    if origin.dist is None:  # Rank files take no named state, as their writer will say.
        return True
    if all(use.selection.excludes(entry.name) for entry in checkpoint.of_kind(Kind.OPTIMIZER)):
        return True
    # Buffers are keyed by the weights' dtype, and a template's may have another order.
    is_recast = target.dtype not in (None, usual_dtype(checkpoint.entries.values()))
    return not is_recast and target.like is None and _could_stay(checkpoint, origin, use, target)


def _could_stay(checkpoint: Checkpoint, origin: Origin, use: StateUse, target: Target) -> bool:
    """Whether the result has the same weights and layout, for a release that reads the buffers."""
    weights = checkpoint.of_kind(Kind.WEIGHT)
    has_all = use.selection.state == "all" and all(map(use.selection.passes_globs, weights))
    traits = buffer_traits(origin.common, layout_name(origin))
    is_loadable = all(target.consumers.accept(trait, value) for trait, value in traits.items())
    keeps_padding = target.vocab_multiple in (None, checkpoint.model.vocab_multiple)
    keeps_layout = keeps_padding and target.mesh in (None, origin.mesh)
    return has_all and not use.changes_weights and is_loadable and keeps_layout


def _for_its_release(named: Checkpoint, origin: Origin, use: StateUse) -> Checkpoint:
    """Mind that a release which saves no content_metadata loads named state only flattened."""
    if origin.dist is None or "content_metadata" in origin.common:
        return named
    if use.are_rounded is None:
        style = origin.dist._replace(is_flattened=True, is_chained=True)
        return named.with_source(native=replace(origin, dist=style))
    target = use.target
    if not target or not target.has_format_of(named) or target.like or target.consumers.releases:
        return named
    return named.warn(
        "The source is from a Megatron before 0.15, which does not load this result. To resume "
        "there, pass --for megatron-core==VERSION."
    )


def _refused(
    checkpoint: Checkpoint, origin: Origin, cause: UnnamableError, use: StateUse
) -> Checkpoint:
    """Record why the state has no names, or raise that if the job cannot do without them."""
    reason = f"The optimizer state in {checkpoint.folder} cannot be given names, since {cause}."
    why = f"{reason} It serves only a job like the one that saved it. {WEIGHTS_ALONE}"
    result = checkpoint.with_source(why_unnamed=why, native=replace(origin, why_unnamed=why))
    target = use.target
    if use.wants_masters:
        raise ConversionError(f"{reason} Leave out --masters.") from None
    if target is None:
        problems = (Problem(reason, checkpoint.folder),)
        is_damage = isinstance(cause, MismatchError)
        return result.with_source(problems=problems) if is_damage else result.warn(reason)
    if origin.dist and not _could_serve(checkpoint, origin, target):
        raise ConversionError(why) from None
    return result


def _could_serve(checkpoint: Checkpoint, origin: Origin, target: Target) -> bool:
    """Whether the buffers suit the sizes and the releases that are asked for."""
    mesh, ranks = target.mesh, count_dense_ranks(checkpoint)
    has_as_many_ranks = mesh is None or mesh.tp * mesh.pp == ranks
    return has_as_many_ranks and target.consumers.accept("optimizer_layout", layout_name(origin))
