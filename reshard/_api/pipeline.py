"""From a source and options to the checkpoint that is to be written, compared or shown."""

import logging
from collections.abc import Collection, Iterable

from reshard._api.fine_tunes import apply_fine_tune_options
from reshard._api.naming import Job, apply_naming, read_names
from reshard._api.optimizers import carry_optimizer, prepare_optimizer
from reshard._api.options import Options, PathLike
from reshard._api.ruling import apply_rules
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.collector import collector_paused
from reshard._core.errors import ConversionError
from reshard._core.printing import escaped
from reshard._core.training import UNNAMED
from reshard._edits.casting import cast_weights
from reshard._edits.selection import select_names, select_state
from reshard._edits.slots import has_paddle_slots
from reshard._edits.template import shaped_like
from reshard._formats.contract import Target
from reshard._formats.discovery import read_checkpoint
from reshard._formats.registry import format_named
from reshard._models.model import model_of
from reshard._storage import files
from reshard._storage.reader import Reader

_LOG = logging.getLogger("reshard")


def read_source(path: PathLike, options: Options, reader: Reader) -> Checkpoint:
    source = files.normalized(path)
    return read_checkpoint(source, reader, options.from_, options.config, options.from_layout)


def edited(
    checkpoint: Checkpoint,
    options: Options,
    state: str,
    reader: Reader,
    target: Target | None = None,
    twin: Checkpoint | None = None,
    also: Collection[str] = (),
) -> Checkpoint:
    """Apply the options in the order that the manual gives. With no `target` nothing is written.

    The result takes the naming of `twin`, to be compared with it. The entries in `also` are taken
    whatever `state` says.
    """
    opened, twin = checkpoint, target.like if target else twin
    with collector_paused():
        checkpoint = select_names(checkpoint, options.include, options.exclude)
        checkpoint = select_state(checkpoint, state, also)
        trainer = target or _trainer_of(twin, checkpoint, opened, reader)
        checkpoint = prepare_optimizer(checkpoint, opened, options, reader, trainer)
        checkpoint = apply_fine_tune_options(checkpoint, opened, options, reader)
        checkpoint = apply_rules(checkpoint, options, reader, target, twin)
        checkpoint = apply_naming(checkpoint, Job(options, reader, opened, target, twin))
        checkpoint = carry_optimizer(checkpoint, opened, options, reader, trainer)
        if options.dtype is not None:
            checkpoint = cast_weights(checkpoint, options.dtype, options.keep_dtype)
        if target is not None and target.like is not None:
            checkpoint = shaped_like(checkpoint, target.like, state)
    return checkpoint


def _trainer_of(
    twin: Checkpoint | None, checkpoint: Checkpoint, opened: Checkpoint, reader: Reader
) -> Target | None:
    """To be compared with another framework's optimizer state, the source's takes that form."""
    if (
        twin is None
        or opened.problems
        or UNNAMED in opened.extras
        or not checkpoint.of_kind(Kind.OPTIMIZER)
    ):
        return None
    own, other = format_named(opened.format), format_named(twin.format)
    if twin.format == "paddle" and not has_paddle_slots(twin):
        return None  # A merged file keeps the source's slots.
    is_foreign = other.training is not None and own.framework != other.framework
    return Target(other, reader) if is_foreign and own.training is not None else None


def with_config_checked(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    """For the commands that write nothing: a warning where `merge` would refuse."""
    names = [weight.name for weight in checkpoint.of_kind(Kind.WEIGHT)]
    if checkpoint.problems or options.rules or not names or any(".lora_" in n for n in names):
        return checkpoint
    try:
        if (model := model_of(checkpoint.config)) and (reading := read_names(checkpoint, model)):
            reading.require_fitting_config()
            if not options.include and not options.exclude:
                reading.require_whole_model()
    except ConversionError as misfit:
        return checkpoint.warn(str(misfit).rpartition(" Pass the right")[0] or str(misfit))
    return checkpoint


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _LOG.warning("%s", escaped(warning))


def notes_of(checkpoint: Checkpoint) -> tuple[str, ...]:
    config = checkpoint.config
    used = [f"Using the config {config.path}"] if config and config.path else []
    return (*checkpoint.notes, *used)
