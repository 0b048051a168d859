"""What a job must record in its output, so that the next job reads it rightly."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from reshard._api import foreign_names
from reshard._api.naming import NAMING, likely_naming, read_names
from reshard._api.options import Options
from reshard._api.ruling import has_stored_matrices
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError
from reshard._edits.rank_order import orders_to_record
from reshard._formats.contract import Format
from reshard._formats.registry import format_named
from reshard._formats.remarks import RECORDED_NAMING, Remarks
from reshard._formats.side_tensors import side_containers
from reshard._models.lexicon import Lexicon, rival_of
from reshard._models.model import model_of
from reshard._models.namings import NAMINGS


def remarks_on(
    result: Checkpoint,
    opened: Checkpoint,
    options: Options,
    kind: Format,
    boxes: Callable[[Entry], Iterable[Box]],
) -> Remarks:
    """`result` is made from `opened`, and will be stored in the format `kind` with these boxes."""
    if kind.needs_own_names:
        return Remarks()
    has_megatrons_rows = NAMINGS[result.extras.get(NAMING, "megatron")].framework == "megatron"
    return Remarks(
        _hidden_naming(result, opened, options, kind),
        orders_to_record(result, boxes),
        has_megatrons_rows and "rotary_interleaved" in result.extras,
        has_megatrons_rows and "naming_refusal" in result.extras,
        side_containers(result) if kind.is_flat else (),
    )


def _hidden_naming(
    result: Checkpoint, opened: Checkpoint, options: Options, kind: Format
) -> str | None:
    """The result's naming, if this job knows it and a later one could not tell."""
    is_named = NAMING in result.extras
    is_as_clear_as_before = (
        RECORDED_NAMING not in opened.extras
        and format_named(opened.format).naming == kind.naming
        and not (options.include or options.exclude or options.rules)
        and bool(result.of_kind(Kind.WEIGHT)) == bool(opened.of_kind(Kind.WEIGHT))
    )
    if not is_named and is_as_clear_as_before:
        return None
    if not is_named and options.rules is not None and not has_stored_matrices(result, opened):
        return None
    shapes = _shapes(result)
    lexicon = _lexicon_of(result, opened)
    if lexicon is not None and any(map(lexicon.match, shapes)):
        return lexicon.naming.framework if rival_of(lexicon, shapes) else None
    naming = lexicon.naming.framework if lexicon else likely_naming(opened)
    if RECORDED_NAMING in result.extras:
        return naming
    apparent = (foreign_names.apparent_framework(shapes, own) for own in (naming, kind.naming))
    if len(set(apparent)) == 1:
        return None
    # A later job may have a config, and then any matrix that is not square shows the naming.
    matrices = [shape for name, shape in shapes.items() if len(shape) == 2 and "layers." in name]
    is_square = bool(matrices) and all(rows == columns for rows, columns in matrices)
    is_undescribed = lexicon is None and result.config is not None and options.rules is None
    return naming if is_square or is_undescribed else None


def _lexicon_of(result: Checkpoint, opened: Checkpoint) -> Lexicon | None:
    with suppress(ConversionError):  # Keeping the names needs no sound config.
        if model := model_of(result.config):
            if NAMING in result.extras:
                return Lexicon(model, NAMINGS[result.extras[NAMING]])
            if reading := read_names(foreign_names.without_wrappers(opened), model):
                return reading.lexicon
    return None


def _shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    """Of the weights or, in their absence, of their state."""
    return {
        entry.parameter or entry.name: entry.tensor.shape
        for entry in reversed(checkpoint.tensors())
        if entry.kind is Kind.WEIGHT or (entry.parameter and entry.tensor.box.volume > 1)
    }
