"""The steps that go by transformers' own knowledge of a model: see `_architectures`."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from reshard._architectures.architecture import classes_for, stated_class
from reshard._architectures.checks import doubts_of, faults_of, misfits
from reshard._architectures.quantized_configs import with_true_quantization
from reshard._architectures.reading import Reading, owners_in
from reshard._architectures.table import common
from reshard._architectures.true_configs import fit_config, read_as_stated
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, NamingError, Problem
from reshard._edits.attached import weights_with_state
from reshard._edits.quantization import packed_weights, quantized_weights
from reshard._edits.renaming import rename_weights
from reshard._formats.common.scalars import scalar_of
from reshard._formats.registry import format_of
from reshard._models.foreign_names import is_peft_name
from reshard._models.matching import model_for, try_matching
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
    reading = _read_by_table(checkpoint, source)
    return None if reading is None or _yields_to_family(reading, checkpoint) else reading


def _yields_to_family(reading: Reading, checkpoint: Checkpoint) -> bool:
    """Whether a user's family describes the model, and the weights are not those of the class."""
    config = checkpoint.config
    model = model_of(config) if config and config.families else None
    if model is None or not model.family.is_users:
        return False
    with suppress(ConversionError):
        reading = fit_config(reading, model.config).reading
    return bool(reading.foreign or any(faults_of(reading, checkpoint.path, True)))


def _read_by_table(checkpoint: Checkpoint, source: Checkpoint | None) -> Reading | None:
    if checkpoint.config is None or not _may_have_usual_names(checkpoint):
        return None
    # Optimizer state that is keyed by position says nothing of the model.
    shapes = {n: own for n, own in weights_with_state(checkpoint)[1].items() if not n.isdecimal()}
    is_folder = format_of(checkpoint).is_merged
    is_folder &= checkpoint.model.given_naming is None
    owners = owners_in(checkpoint if source is None or checkpoint.log.origins else source)
    reading = read_as_stated(checkpoint.config, shapes, is_folder, owners) if shapes else None
    if reading is None:
        return None
    if source is not None and not checkpoint.log.origins:
        reading, checkpoint = _with_left_out(reading, checkpoint, source), source
    return reading if _is_best_reading(reading, checkpoint) else None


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
    return is_usual or model_for(checkpoint) is not None


def _is_best_reading(reading: Reading, checkpoint: Checkpoint) -> bool:
    """Whether no other framework's naming explains the weights as well."""
    is_likely = NAMINGS[checkpoint.model.likely_naming].framework == USUAL_NAMING
    if is_likely and not reading.foreign and not misfits(reading):
        return True  # This spares the job its family's files.
    if weights := try_matching(checkpoint):
        is_usual = weights.name_map.naming.framework == USUAL_NAMING
        return is_usual or len(reading.foreign) < len(weights.unknown) > len(weights.matches)
    return is_likely and not any(naming.shows_in(reading.foreign) for naming in NAMINGS.values())


def _with_left_out(reading: Reading, checkpoint: Checkpoint, source: Checkpoint) -> Reading:
    """Add the model's weights that the user has left out."""
    log, stored = checkpoint.log, source.weight_shapes()
    chosen = (name for name in log.dropped if name in stored)
    rest = {name: stored[name] for name in chosen if name.startswith(reading.prefix)}
    if not rest:
        return reading
    foreign = reading.of_names({**rest, **reading.shapes}).foreign
    own = {name: shape for name, shape in rest.items() if name not in foreign}
    return reading.of_names({**own, **reading.shapes})


def recognize(checkpoint: Checkpoint, job: Job, source: Checkpoint | None) -> Recognized:
    """Compare the weights with the config, and correct in that what they determine."""
    goal = job.goal
    corrects = goal.target is not None or goal.names.naming is not None
    if checkpoint.config is None or checkpoint.source.problems:
        return Recognized(checkpoint)
    is_whole, has_globs = _shows_whole_model(checkpoint, job, source), goal.selection.has_globs
    try:
        reading = _read_by_table(checkpoint, source)
        if reading is not None and _yields_to_family(reading, checkpoint):
            return Recognized(checkpoint, doubts=_unlike_class(reading, checkpoint, job, is_whole))
        if reading is not None and corrects:
            reading, config, changes = fit_config(reading, checkpoint.config)
            notes = (f"Changed the config: {change}" for change in changes)
            checkpoint = checkpoint.with_model(config=config).note(*notes)
    except ConversionError as error:
        return Recognized(checkpoint, None, (error.problem,))
    said = Testimony(checkpoint)
    if goal.witness is not None and is_whole and (reading or is_in_no_table(checkpoint)):
        said = hear_witness(goal.witness, checkpoint, reading, goal.names.naming is not None)
    if reading is None:
        return Recognized(said.checkpoint, None, (), said.doubts)
    return _with_findings(checkpoint, reading, said, is_whole, has_globs)


def _unlike_class(
    reading: Reading, checkpoint: Checkpoint, job: Job, is_whole: bool
) -> tuple[str, ...]:
    """Warn of a result that transformers would take for its own class, having no other code."""
    naming = job.goal.names.naming
    is_for_transformers = naming is None or naming.framework == USUAL_NAMING
    if job.goal.target is None or not is_for_transformers or _has_auto_map(checkpoint):
        return ()
    faults = (fault.text for fault in faults_of(reading, checkpoint.path, is_whole))
    found = next(faults, None) or next(doubts_of(reading, checkpoint.path, False, ()), None)
    advice = "The weights are as --family describes them, so load them with your own class."
    return (f"{found} {advice}",) if found else ()


def _with_findings(
    checkpoint: Checkpoint, reading: Reading, said: Testimony, is_whole: bool, has_globs: bool
) -> Recognized:
    if faults := tuple(faults_of(reading, checkpoint.path, is_whole and not has_globs)):
        return Recognized(checkpoint, reading, faults)
    # Who picks from a small part of a model knows that it is one.
    is_excerpt = has_globs and 2 * len(reading.live) < len(reading.architecture.weights)
    doubts = doubts_of(reading, checkpoint.path, is_whole and not is_excerpt, said.names)
    return Recognized(checkpoint, reading, (), (*doubts, *said.doubts))


def _shows_whole_model(checkpoint: Checkpoint, job: Job, source: Checkpoint | None) -> bool:
    """Whether a weight that a reading lacks is missing, and not merely left out by a glob."""
    is_traced = source is not None and not checkpoint.log.origins
    return bool(checkpoint.of_kind(Kind.WEIGHT)) and (is_traced or not job.goal.selection.has_globs)


def is_in_no_table(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return config is not None and not classes_for(config) and model_of(config) is None


def report(result: Checkpoint, found: Recognized, job: Job) -> Checkpoint:
    """Refuse a result that would not load, or warn if the user has asked for it as it is."""
    is_promised = job.goal.names.naming is not None and job.goal.target is not None
    if found.faults and is_promised and not (found.reading and has_own_code(found.checkpoint)):
        raise NamingError(found.faults[0])
    return result.warn(*(fault.text for fault in found.faults), *found.doubts)


def has_own_code(checkpoint: Checkpoint) -> bool:
    """Whether the config names code of its own, whose weights need not be transformers'."""
    config = checkpoint.config
    if config is None or not _has_auto_map(checkpoint):
        return False
    return not (model_for(checkpoint) is not None and stated_class(config, classes_for(config)))


def _has_auto_map(checkpoint: Checkpoint) -> bool:
    stated = checkpoint.config.values.get("auto_map") if checkpoint.config else None
    return isinstance(stated, dict) and any(str(key).startswith("AutoModel") for key in stated)


def warn_unless_live(found: Recognized, job: Job) -> tuple[str, ...]:
    """Warn of a folder's names in a trainer's format, where keeping them was reshard's choice."""
    target, reading = job.goal.target, found.reading
    if target is None or reading is None or reading.is_live or job.goal.names.is_asked:
        return ()
    if not target.format.holds_live_model or target.keeps_containers(job.source) or target.merging:
        return ()
    return (
        f"The names stay as they are, but a live {reading.architecture.class_name} of transformers "
        f"{common('transformers')} has others. --names hf gives those.",
    )


def without_prefix(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    """Take a wrapper's prefix off, for a family. A model without its head stays under its names."""
    base = f"{reading.architecture.base_prefix}."
    if not reading.prefix and all(name.startswith(base) for name in reading.live):
        return checkpoint
    return _note_prefix(rename_weights(checkpoint, reading.rooted_names()), reading)


def _note_prefix(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    notes = [f"Removed the prefix {reading.prefix}"] if reading.prefix else []
    if reading.is_rerooted:
        model = reading.architecture
        notes.append(f"Gave the names the root that a {model.class_name} has")
    return checkpoint.note(*notes)


def without_stale(reference: Checkpoint, source: Checkpoint) -> Checkpoint:
    """Take the old buffers that the source lacks out of a checkpoint that it is to match."""
    described = reference.with_model(config=source.config)
    reading = None if model_for(source) else try_reading(described)
    if reading is None or not reading.stale:
        return reference
    own = try_reading(source)
    held = set(map(own.bare, own.stale)) if own else set()
    lacking = [name for name in reading.stale if reading.bare(name) not in held]
    return reference.without(dict.fromkeys(lacking, "a buffer that the model computes for itself"))


def give_form(
    checkpoint: Checkpoint, reading: Reading, naming: Naming, job: Job, keeps_rest: bool = False
) -> Checkpoint:
    """Give the weights the form of the reference if there is one, or else that of `naming`.

    `keeps_rest` spares what transformers passes over, such as multi-token layers.
    """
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
    if keeps_rest:
        form = form._replace(keeps=reading.passed_over.__contains__)
    result = forms.give_form(
        checkpoint, reading, form, partial(scalar_of, job.reader), job.are_equal
    )
    if _shows_whole_model(checkpoint, job, job.source) and (like is not None or is_live):
        result = with_unsaved(result, reading, like)
    if is_live and like is None and (packed := packed_weights(result)):
        result = result.warn(
            f"{next(iter(packed.values()))}, so the result loads only into a model that was built "
            "with that quantizer."
        )
    result = (result if like else _note_prefix(result, reading)).with_model(
        given_naming=naming.name
    )
    return result.note(f"{reading.architecture.class_name}, with {title}")


def correct_quantization(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Have the config that is written say that the weights are quantized only if they are."""
    if job.goal.target is None or checkpoint.config is None:
        return checkpoint
    is_partly_plain = job.goal.dequantize and job.goal.dequantizing.keep
    if is_partly_plain and len(quantized_weights(checkpoint)) != len(quantized_weights(job.source)):
        from reshard._architectures.plain_modules import with_plain_modules

        checkpoint = with_plain_modules(checkpoint)
    whole = job.source if job.goal.selection.has_globs and not job.goal.dequantize else checkpoint
    return with_true_quantization(checkpoint, whole)
