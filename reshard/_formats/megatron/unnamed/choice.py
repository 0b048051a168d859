"""Deciding whether a job takes unnamed state as it is stored, or under names."""

from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, Problem
from reshard._formats.contract import StateUse, Target
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.traits import buffer_traits
from reshard._formats.megatron.unnamed.flats import MismatchError, UnnamableError
from reshard._formats.megatron.unnamed.naming import with_named_state
from reshard._formats.megatron.unnamed.stored import count_dense_ranks, layout_name


def name_state(checkpoint: Checkpoint, use: StateUse) -> Checkpoint:
    """Name the state, unless the job that saved it is to load it just as it is."""
    origin, target = checkpoint.native(Origin), use.target
    if origin is None or origin.why_unnamed is None:
        return checkpoint
    ranks = count_dense_ranks(checkpoint)
    is_layout_known = origin.dist is None or (
        ranks == origin.mesh.tp * origin.mesh.pp and bool(checkpoint.source.layout)
    )
    if is_layout_known and _stays_as_stored(checkpoint, origin, use):
        return checkpoint
    try:
        named = with_named_state(checkpoint, origin, use.reader, use.are_rounded)
    except UnnamableError as cause:
        refused = _refused(checkpoint, origin, cause, use)
        if target and target.mesh and origin.dist and ranks != target.mesh.tp * target.mesh.pp:
            raise ConversionError(refused.source.why_unnamed) from None
        return refused
    proved = named.native(Origin) or origin
    origin = replace(origin, mesh=proved.mesh, expert_tp=proved.expert_tp, stages=proved.stages)
    if _stays_as_stored(checkpoint, origin, use):
        return checkpoint.with_source(native=origin, tp=origin.mesh.tp)
    return named


def _stays_as_stored(checkpoint: Checkpoint, origin: Origin, use: StateUse) -> bool:
    target = use.target
    if target is None or use.wants_masters or not target.has_format_of(checkpoint):
        return False
    if origin.dist is None:  # Rank files take no named state, as their writer will say.
        return True
    if all(use.selection.excludes(entry.name) for entry in checkpoint.of_kind(Kind.OPTIMIZER)):
        return True
    weights = checkpoint.of_kind(Kind.WEIGHT)
    if use.changes_weights or not all(map(use.selection.passes_globs, weights)):
        return False
    traits = buffer_traits(origin.common, layout_name(origin))
    is_loadable = all(target.consumers.accept(trait, value) for trait, value in traits.items())
    return is_loadable and _keeps_layout(checkpoint, origin, target)


def _keeps_layout(checkpoint: Checkpoint, origin: Origin, target: Target) -> bool:
    if target.like is not None:
        return _outline(target.like) == _outline(checkpoint)
    keeps_padding = target.vocab_multiple in (None, checkpoint.model.vocab_multiple)
    return keeps_padding and target.mesh in (None, origin.mesh)


def _outline(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {e.name: e.tensor.shape for e in checkpoint.tensors() if e.kind is not Kind.OTHER}


def _refused(
    checkpoint: Checkpoint, origin: Origin, cause: UnnamableError, use: StateUse
) -> Checkpoint:
    """Record why the state has no names. It still serves the layout that saved it."""
    reason = f"The optimizer state in {checkpoint.folder} cannot be given names, since {cause}."
    if use.wants_masters:
        raise ConversionError(f"{reason} Leave out --masters.") from None
    why = f"{reason} It serves only the format and layout that saved it. {WEIGHTS_ALONE}"
    result = checkpoint.with_source(why_unnamed=why, native=replace(origin, why_unnamed=why))
    if use.target is not None:
        return result
    if isinstance(cause, MismatchError):
        return result.with_source(problems=(Problem(reason, checkpoint.folder),))
    return result.warn(reason)
