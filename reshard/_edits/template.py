"""--like: taking on the containers, dtypes and shards of another checkpoint."""

from dataclasses import replace

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE, DType
from reshard._core.errors import (
    WEIGHTS_ALONE,
    CheckpointError,
    ConversionError,
    some_of,
    suggestion,
)
from reshard._core.graph import Damaged, Node
from reshard._core.tiling import coverage_fault
from reshard._edits.casting import with_config_dtype
from reshard._edits.selection import belongs_to
from reshard._layout.blocks import recorded_blocks


def fit_to_template(checkpoint: Checkpoint, template: Checkpoint, state: str) -> Checkpoint:
    """Fill the template's entries with the checkpoint's values. Its data files may be absent."""
    wanted = [e for e in template.entries.values() if belongs_to(state, e, template.nesting)]
    source = {_meaning(entry, checkpoint): entry for entry in checkpoint.entries.values()}
    pairs, lacking = [], []
    for entry in wanted:
        if own := source.pop(_meaning(entry, template), None):
            pairs.append((own, entry))
        elif entry.name not in checkpoint.log.dropped:
            lacking.append(entry)
    _require_present(lacking, checkpoint, template)
    result = checkpoint.without({e.name: "not in the --like checkpoint" for e in source.values()})
    if lacking:
        result = result.warn(
            f"The source lacks these values of {template.folder}, and --like copies none: "
            f"{some_of(entry.name for entry in lacking)}."
        )
    filled = [_fill(own, entry, template) for own, entry in pairs]
    result = replace(result.with_entries(filled), nesting=template.nesting)
    result = result.with_source(ranks=template.source.ranks)
    dtypes = _float_dtypes(result)
    is_recast = len(dtypes) == 1 and dtypes != _float_dtypes(checkpoint)
    return with_config_dtype(result, *dtypes) if is_recast else result


def _float_dtypes(checkpoint: Checkpoint) -> set[DType]:
    weights = (
        w for w in checkpoint.of_kind(Kind.WEIGHT) if w.name not in checkpoint.model.keep_fp32
    )
    return {weight.tensor.dtype for weight in weights} & CASTABLE


def _meaning(entry: Entry, checkpoint: Checkpoint) -> tuple[str, str]:
    """Key an entry without the optimizer's container, which two trainers may name differently."""
    if checkpoint.nesting.is_optimizer_setting(entry):
        root = "".join(f"{key}." for key in checkpoint.nesting.optimizer_root)
        return "setting", entry.name.removeprefix(root)
    return entry.kind, entry.name


def _require_present(lacking: list[Entry], checkpoint: Checkpoint, template: Checkpoint) -> None:
    lacking = [entry for entry in lacking if entry.kind is not Kind.OTHER]
    if not lacking:
        return
    weights = [entry.name for entry in lacking if entry.kind is Kind.WEIGHT]
    advice = f" {WEIGHTS_ALONE}"
    if weights:
        advice = suggestion(weights[0], checkpoint.entries) + " --rules or --names can rename."
    raise ConversionError(
        f"{template.folder} has {some_of(weights or [e.name for e in lacking])}, "
        f"which the source lacks.{advice}"
    )


def _fill(own: Entry, model: Entry, template: Checkpoint) -> Entry:
    if not (own.is_tensor and model.is_tensor):
        return model._replace(content=own.content, shards=())
    tensor, wanted = own.tensor, model.tensor
    is_flat_buffer = own.kind is Kind.OPTIMIZER and own.parameter not in template.entries
    if is_flat_buffer and template.source.why_unnamed and tensor.shape == wanted.shape:
        return own  # It is written from its shards, and the template's have the template's data.
    boxes = tuple(block.box for block in recorded_blocks(model.shards))
    if boxes and (fault := coverage_fault(wanted.shape, boxes)):
        raise CheckpointError(f"--like {template.folder}: {model.name}: {fault}.")
    if tensor.shape != wanted.shape:
        if own.kind is Kind.OTHER:
            return model._replace(content=tensor, shards=())
        if isinstance(wanted, Damaged):  # Its shape may be a slice's.
            raise CheckpointError(f"--like: {wanted.reason}")
        raise ConversionError(
            f"{own.name} has the shape {list(tensor.shape)}, but {list(wanted.shape)} in "
            f"{template.folder}."
        )
    return model._replace(content=_in_dtype(own, wanted.dtype, template))


def _in_dtype(own: Entry, dtype: DType, template: Checkpoint) -> Node:
    tensor = own.tensor
    if tensor.dtype != dtype and (own.kind is Kind.OPTIMIZER or {tensor.dtype, dtype} - CASTABLE):
        raise ConversionError(
            f"{own.name} is {tensor.dtype}, but {dtype} in {template.folder}, and only "
            "floating-point weights are cast."
        )
    return ops.cast(tensor, dtype)
