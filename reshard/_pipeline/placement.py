"""The step that places the tensors on ranks."""

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError
from reshard._edits.companions import uncuttable
from reshard._edits.quantization import packed_weights
from reshard._edits.rank_order import order_for, order_warning
from reshard._formats.contract import Format, Target
from reshard._layout.blocks import ONE_RANK, Layout, fsdp_layout, recorded_layout
from reshard._layout.mesh import Mesh
from reshard._models.matching import model_for, try_matching
from reshard._optimizer.slots import counters_in
from reshard._pipeline.architectures import try_reading


def layout_for(checkpoint: Checkpoint, target: Target) -> Layout:
    """Give the boxes of each rank, for entries that have their final names and shapes."""
    layout = _chosen_layout(checkpoint, target)
    if target.format.needs_layout_file and layout.ranks > 1:
        from reshard._edits.quantized_cuts import require_cut_alike

        require_cut_alike(checkpoint, layout.blocks)
    return layout


def _chosen_layout(checkpoint: Checkpoint, target: Target) -> Layout:
    mesh, kind = target.mesh, target.format
    if target.layout_file is not None:
        return target.layout_file.layout(counters_in(checkpoint))
    if kind.place is not None:
        return kind.place(checkpoint, target)
    if mesh is None:
        return recorded_layout(checkpoint) if target.keeps_cuts(checkpoint) else ONE_RANK
    if mesh._replace(fsdp=1) == Mesh():  # Only the other axes need to know the model.
        return fsdp_layout(mesh.fsdp)
    return _model_layout(checkpoint, mesh, kind)


def _has_packed_weights_to_cut(checkpoint: Checkpoint) -> bool:
    """Whether there are any for --tp. Refuse those whose codes lack the weight's axes."""
    packed = packed_weights(checkpoint).values()
    for weight in packed:
        if weight.codes != weight.name or not weight.method.can_be_cut:
            raise uncuttable(weight, "--tp")
    return bool(packed)


def _model_layout(checkpoint: Checkpoint, mesh: Mesh, kind: Format) -> Layout:
    """Follow transformers' plans for a live model, and else the cuts of the model's family."""
    from reshard._architectures.plans import Plans
    from reshard._models.parallel import match_for_layout, model_layout, require_possible

    cuts_packed = mesh.tp > 1 and _has_packed_weights_to_cut(checkpoint)
    asked = mesh._replace(fsdp=1)
    reading = None if kind.needs_layout_file else try_reading(checkpoint)
    plans = Plans(reading) if reading else None
    obstacle = plans and plans.why_not(mesh)
    is_of_family = model_for(checkpoint) is not None
    if plans and obstacle and not is_of_family:
        raise ConversionError(f"{asked} is not possible: {obstacle.text}.", hint=obstacle.hint)
    if plans and not obstacle:
        if (weights := try_matching(checkpoint)) and not cuts_packed:
            require_possible(weights, mesh, is_local=False)
        return plans.layout(mesh)
    weights = match_for_layout(checkpoint, str(asked), kind.naming, takes_any_naming=True)
    return model_layout(weights, mesh, is_local=kind.needs_layout_file)


def warn_of_layout(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Warn of idle entries in a layout file, and of weights that are fused for other ranks."""
    if target.layout_file is not None:
        checkpoint = checkpoint.warn(*target.layout_file.unused(checkpoint.tensors()))
    wrong = order_warning(checkpoint, lambda weight: order_for(target.layout.blocks(weight)))
    return checkpoint.warn(wrong) if wrong else checkpoint
