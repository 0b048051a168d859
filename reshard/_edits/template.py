"""--like: taking on the containers, dtypes and shards of another checkpoint."""

import re
from dataclasses import replace

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import (
    WEIGHTS_ALONE,
    CheckpointError,
    ConversionError,
    some_of,
    suggestion,
)
from reshard._core.tiling import coverage_fault
from reshard._edits.casting import with_config_dtype
from reshard._edits.selection import belongs_to
from reshard._layout.blocks import recorded_blocks

_ATTENTION_SCALE = re.compile(r".*attn\._(q|k|v|prob)_scale")


def fit_to_template(checkpoint: Checkpoint, template: Checkpoint, state: str) -> Checkpoint:
    """The template's entries with the checkpoint's values. Its data files need not be there."""
    wanted = [e for e in template.entries.values() if belongs_to(state, e, template.nesting)]
    source = {_meaning(entry, checkpoint): entry for entry in checkpoint.entries.values()}
    pairs = [(source.pop(_meaning(entry, template), None), entry) for entry in wanted]
    pairs = [(own or _engine_default(entry), entry) for own, entry in pairs]
    lacking = [e for own, e in pairs if own is None and e.name not in checkpoint.log.dropped]
    _require_present([e for e in lacking if e.kind is not Kind.OTHER], checkpoint, template)
    result = checkpoint.without({e.name: "not in the --like checkpoint" for e in source.values()})
    if lacking:
        result = result.warn(
            f"The source lacks these values of {template.folder}, so the result does too: "
            f"{some_of(entry.name for entry in lacking)}."
        )
    filled = [_filled(own, entry, template) for own, entry in pairs if own is not None]
    result = replace(result.with_entries(filled), nesting=template.nesting)
    result = result.with_source(ranks=template.source.ranks)
    dtypes = {entry.tensor.dtype for entry in result.of_kind(Kind.WEIGHT)} & CASTABLE
    were = {entry.tensor.dtype for entry in checkpoint.of_kind(Kind.WEIGHT)} & CASTABLE
    return with_config_dtype(result, *dtypes) if len(dtypes) == 1 and dtypes != were else result


def _engine_default(model: Entry) -> Entry | None:
    """Newer releases of vLLM want their attention scales in the files. All are 1 by default."""
    if not _ATTENTION_SCALE.fullmatch(model.name) or model.tensor.box.volume != 1:
        return None
    return model._replace(content=ops.filled(1, model.tensor.shape))


def _meaning(entry: Entry, checkpoint: Checkpoint) -> tuple[str, str]:
    """Two trainers may call the optimizer's container by different names."""
    if checkpoint.nesting.is_optimizer_setting(entry):
        root = "".join(f"{key}." for key in checkpoint.nesting.optimizer_root)
        return "setting", entry.name.removeprefix(root)
    return entry.kind, entry.name


def _require_present(lacking: list[Entry], checkpoint: Checkpoint, template: Checkpoint) -> None:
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


def _filled(own: Entry, model: Entry, template: Checkpoint) -> Entry:
    if not (own.is_tensor and model.is_tensor):
        return model._replace(content=own.content, shards=())
    tensor, wanted = own.tensor, model.tensor
    boxes = tuple(block.box for block in recorded_blocks(model.shards))
    if boxes and (fault := coverage_fault(wanted.shape, boxes)):
        raise CheckpointError(f"--like {template.folder}: {model.name}: {fault}.")
    if tensor.shape != wanted.shape:
        if own.kind is Kind.OTHER:
            return model._replace(content=tensor, shards=())
        raise ConversionError(
            f"{own.name} has the shape {list(tensor.shape)}, but {list(wanted.shape)} in "
            f"{template.folder}."
        )
    if tensor.dtype != wanted.dtype:
        if own.kind is Kind.OPTIMIZER or not {tensor.dtype, wanted.dtype} <= CASTABLE:
            raise ConversionError(
                f"{own.name} is {tensor.dtype}, but {wanted.dtype} in {template.folder}, and "
                "only floating-point weights are cast."
            )
        tensor = ops.cast(tensor, wanted.dtype)
    return model._replace(content=tensor)
