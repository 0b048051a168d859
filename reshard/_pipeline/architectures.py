"""The steps that go by transformers' own knowledge of a model: see `_architectures`."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from reshard._architectures.checks import doubts_of, faults_of, misfits
from reshard._architectures.quantized_configs import with_true_quantization
from reshard._architectures.reading import Reading, Shapes, read_names
from reshard._architectures.true_configs import fit_config, read_as_stated
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import DType
from reshard._core.errors import ConversionError, Problem, some_of
from reshard._edits.attached import weights_with_state
from reshard._edits.renaming import rename_weights
from reshard._formats.common.scalars import scalar_of
from reshard._formats.registry import format_of
from reshard._models.foreign_names import is_peft_name
from reshard._models.matching import try_matching
from reshard._models.model import model_of
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming
from reshard._pipeline.goal import Job
from reshard._pipeline.witness import Testimony, hear_witness


class Recognized(NamedTuple):
    checkpoint: Checkpoint
    """With a config that is true to its weights."""
    reading: Reading | None = None
    """None if its model is in no table, or its names are another framework's."""
    faults: tuple[Problem, ...] = ()
    """Why transformers would not load it as that model."""
    doubts: tuple[str, ...] = ()


def read_weights(checkpoint: Checkpoint, source: Checkpoint | None = None) -> Reading | None:
    """Read the names as those of the config's model. What a glob left of `source` counts too."""
    if checkpoint.config is None or not _may_have_usual_names(checkpoint):
        return None
    # Optimizer state that is keyed by position says nothing of the model.
    shapes = {n: own for n, own in weights_with_state(checkpoint)[1].items() if not n.isdecimal()}
    is_folder = format_of(checkpoint).is_merged
    is_folder &= checkpoint.model.given_naming is None
    reading = read_as_stated(checkpoint.config, shapes, is_folder) if shapes else None
    if reading is not None and source is not None and (rest := _left_out(checkpoint, source)):
        own = {name: shape for name, shape in rest.items() if name.startswith(reading.prefix)}
        whole = read_names(reading.architecture, {**own, **shapes}, is_folder)
        own = {name: shape for name, shape in own.items() if name not in whole.foreign}
        reading = read_names(reading.architecture, {**own, **shapes}, is_folder)
    voter = source if source is not None and not checkpoint.log.origins else checkpoint
    return reading if reading is not None and _is_best_reading(reading, voter) else None


def try_reading(checkpoint: Checkpoint) -> Reading | None:
    """Read the names for a job that can do without. Most must be the model's."""
    with suppress(ConversionError):
        reading = read_weights(checkpoint)
        if reading is not None and 2 * reading.explained > len(reading.shapes):
            return reading
    return None


def _may_have_usual_names(checkpoint: Checkpoint) -> bool:
    if checkpoint.source.problems or any(map(is_peft_name, checkpoint.entries)):
        return False
    is_usual = NAMINGS[checkpoint.model.likely_naming].framework == USUAL_NAMING
    return is_usual or model_of(checkpoint.config) is not None


def _is_best_reading(reading: Reading, checkpoint: Checkpoint) -> bool:
    """Whether no other framework's naming explains the weights as well."""
    is_likely = NAMINGS[checkpoint.model.likely_naming].framework == USUAL_NAMING
    if is_likely and not reading.foreign and not misfits(reading):
        return True  # This spares the job its family's files.
    if weights := try_matching(checkpoint):
        is_usual = weights.name_map.naming.framework == USUAL_NAMING
        return is_usual or len(reading.foreign) < len(weights.unknown) > len(weights.matches)
    return is_likely and not any(naming.shows_in(reading.foreign) for naming in NAMINGS.values())


def _left_out(checkpoint: Checkpoint, source: Checkpoint) -> Shapes:
    log, stored = checkpoint.log, source.weight_shapes()
    if log.origins:
        return {}
    return {
        name: stored[name] for name in log.dropped if name in stored and name not in log.unlisted
    }


def recognize(checkpoint: Checkpoint, job: Job, source: Checkpoint | None) -> Recognized:
    """Compare the weights with the config, and correct in that what they determine."""
    goal = job.goal
    corrects = goal.target is not None or goal.names.naming is not None
    if checkpoint.config is None or checkpoint.source.problems:
        return Recognized(checkpoint)
    is_whole = bool(checkpoint.of_kind(Kind.WEIGHT)) and not goal.selection.has_globs
    try:
        reading = read_weights(checkpoint, source)
        if reading is not None and corrects:
            reading, config, changes = fit_config(reading, checkpoint.config)
            notes = (f"Changed the config: {change}" for change in changes)
            checkpoint = checkpoint.with_model(config=config).note(*notes)
    except ConversionError as error:
        return Recognized(checkpoint, None, (error.problem,))
    said = Testimony(checkpoint)
    if goal.witness is not None and is_whole and _may_have_usual_names(checkpoint):
        said = hear_witness(goal.witness, checkpoint, reading, goal.names.naming is not None)
    if reading is None:
        return Recognized(said.checkpoint, None, (), said.doubts)
    faults = tuple(faults_of(reading, checkpoint.path, is_whole))
    doubts = (
        () if faults else (*doubts_of(reading, checkpoint.path, is_whole, said.names), *said.doubts)
    )
    return Recognized(checkpoint, reading, faults, doubts)


def report(result: Checkpoint, found: Recognized, job: Job) -> Checkpoint:
    """Refuse a result that would not load, or warn if the user has asked for it as it is."""
    goal = job.goal
    if found.faults and goal.names.naming is not None and goal.target is not None:
        if not has_own_code(found.checkpoint):
            raise ConversionError(found.faults[0])
        result = result.note("The model has its own code, so its names stay as they are")
    return result.warn(*(fault.text for fault in found.faults), *found.doubts)


def has_own_code(checkpoint: Checkpoint) -> bool:
    """Whether the config names code beside it, whose weights need not be transformers' own."""
    stated = checkpoint.config.values.get("auto_map") if checkpoint.config else None
    is_stated = isinstance(stated, dict) and any(key.startswith("AutoModel") for key in stated)
    return is_stated and model_of(checkpoint.config) is None


def without_prefix(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    return _note_prefix(rename_weights(checkpoint, reading.rooted_names()), reading)


def _note_prefix(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    return checkpoint.note(f"Removed the prefix {reading.prefix}") if reading.prefix else checkpoint


def give_form(checkpoint: Checkpoint, reading: Reading, naming: Naming, job: Job) -> Checkpoint:
    """Give the weights the form of the reference if there is one, or else that of `naming`."""
    from reshard._architectures import forms  # Most jobs do without, and start sooner.
    from reshard._architectures.unsaved import with_unsaved

    reference, is_live = job.goal.reference, naming.in_memory is None
    like = try_reading(reference.with_model(config=checkpoint.config)) if reference else None
    if like is not None:
        form, title = forms.form_of(like, reading), f"the names of {reference and reference.path}"
    elif is_live:
        form, title = forms.live_form(reading), "the live model's names"
    else:
        form, title = forms.saved_form(reading), "the names that transformers saves"
    result = forms.give_form(
        checkpoint, reading, form, partial(scalar_of, job.reader), job.are_equal
    )
    is_whole = bool(result.of_kind(Kind.WEIGHT)) and not job.goal.selection.has_globs
    if is_whole and (like is not None or is_live):
        result = with_unsaved(result, reading, like)
    result = (result if like else _note_prefix(result, reading)).with_model(
        given_naming=naming.name
    )
    return result.note(f"{reading.architecture.class_name}, with {title}")


def correct_quantization(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Have the config that is written say that the weights are quantized only if they are."""
    if job.goal.target is None or checkpoint.config is None:
        return checkpoint
    whole = job.source if job.goal.selection.has_globs and not job.goal.dequantize else checkpoint
    return with_true_quantization(checkpoint, whole)


def spare_fp32(checkpoint: Checkpoint, dtype: DType | None) -> Checkpoint:
    """Mark the weights that transformers keeps in float32 when it loads the model as `dtype`."""
    if dtype is None or dtype.itemsize > 2 or checkpoint.config is None:
        return checkpoint
    if not NAMINGS[checkpoint.model.likely_naming].keeps_fp32:
        return checkpoint
    reading = None
    with suppress(ConversionError):
        reading = read_as_stated(checkpoint.config, checkpoint.weight_shapes(), False)
    if reading is None:
        return checkpoint
    keeps = partial(reading.architecture.keeps_fp32, dtype_name=dtype.name)
    names = [name for own in reading.packings if any(map(keeps, own.live)) for name in own.names]
    names += [name for name in (*reading.foreign, *reading.passed_over) if keeps(name)]
    stored = checkpoint.entries
    names = [name for name in names if name in stored and stored[name].tensor.dtype.itemsize > 2]
    if not names:
        return checkpoint
    result = checkpoint.with_model(keep_fp32={*checkpoint.model.keep_fp32, *names})
    return result.note(f"Not cast, since transformers keeps them in float32: {some_of(names)}")
