"""What a job must record in its output, so that the next job reads it rightly."""

from collections.abc import Callable, Iterable

from reshard._core.box import Box, Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._edits.rank_order import orders_to_record
from reshard._formats.common.remarks import Remarks
from reshard._models.foreign_names import apparent_framework, without_wrappers
from reshard._models.matching import model_for, try_matching
from reshard._models.name_maps import NameMap, rival_of
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._pipeline.goal import Job
from reshard._pipeline.rules import has_stored_matrices


def remarks_on(
    result: Checkpoint, job: Job, usual_naming: str, boxes: Callable[[Entry], Iterable[Box]]
) -> Remarks:
    """Collect what a format with this usual naming, and shards with these boxes, would not show."""
    model = result.model
    keeps_rows = model.given_naming is None or NAMINGS[model.given_naming].keeps_trained_rows
    settings = {}
    if model.trained_with and keeps_rows and not model.naming_refusal:
        from reshard._models.megatron_settings import settings_to_record

        settings = settings_to_record(result)
    return Remarks(
        _hidden_naming(result, job, usual_naming),
        orders_to_record(result, boxes),
        rotary_interleaved=keeps_rows and model.rotary_interleaved,
        keeps_names=keeps_rows and bool(model.naming_refusal or settings),
        trained_with=settings,
    )


def _hidden_naming(result: Checkpoint, job: Job, usual_naming: str) -> str | None:
    """Give the result's naming, if this job knows it and a later one could not tell."""
    if result.model.given_naming is None and not _loses_naming(result, job, usual_naming):
        return None
    shapes, name_map = _shapes(result), _name_map_of(result, job.source)
    if name_map is not None and any(map(name_map.match, shapes)):
        return name_map.naming.framework if rival_of(name_map, shapes) else None
    known = name_map.naming.name if name_map else result.model.given_naming
    naming = NAMINGS[known].framework if known else job.source.model.likely_naming
    if result.model.recorded_naming:
        return naming
    if apparent_framework(shapes, naming) == apparent_framework(shapes, usual_naming):
        return None
    is_undescribed = name_map is None and result.config is not None and job.goal.rules is None
    return naming if is_undescribed or _are_all_square(shapes) else None


def _loses_naming(result: Checkpoint, job: Job, usual_naming: str) -> bool:
    """Whether a result with the source's packing may show less of that than the source did."""
    source = job.source
    if job.goal.rules is not None and not has_stored_matrices(result, source):
        return False
    return (
        source.model.recorded_naming is not None
        or source.model.usual_naming != usual_naming
        or job.goal.selection.has_globs
        or job.goal.has_rules
        or bool(result.of_kind(Kind.WEIGHT)) != bool(source.of_kind(Kind.WEIGHT))
    )


def _are_all_square(shapes: dict[str, Shape]) -> bool:
    """Whether no matrix of a layer would show a later job, which has a config, the naming."""
    matrices = [shape for name, shape in shapes.items() if len(shape) == 2 and "layers." in name]
    return bool(matrices) and all(rows == columns for rows, columns in matrices)


def _name_map_of(result: Checkpoint, source: Checkpoint) -> NameMap | None:
    model = model_for(result, result.model.given_naming or USUAL_NAMING)
    if model is None:
        return None
    if result.model.given_naming:
        return NameMap(model, NAMINGS[result.model.given_naming])
    weights = try_matching(without_wrappers(source))
    return weights.name_map if weights else None


def _shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    """Give the shapes of the weights or, in their absence, of their state."""
    return {
        entry.parameter or entry.name: entry.tensor.shape
        for entry in reversed(checkpoint.tensors())
        if entry.kind is Kind.WEIGHT or (entry.parameter and entry.tensor.box.volume > 1)
    }
