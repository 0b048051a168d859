"""What `reshard inspect` shows."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from reshard._architectures.architecture import classes_for
from reshard._containers.json_files import read_object
from reshard._core.arguments import PathLike
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError, Error
from reshard._delta.stream import Stream, Version, folder_name
from reshard._edits.quantization import quantized_weights
from reshard._formats.common.scalars import count_in
from reshard._formats.common.side_state import with_side_state
from reshard._formats.contract import Source
from reshard._formats.registry import format_of, merged_format
from reshard._layout.inference import infer_mesh
from reshard._models.matching import match_weights, model_for
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming
from reshard._pipeline.architectures import try_reading
from reshard._pipeline.bases.advice import base_option, is_adapter_alone
from reshard._pipeline.fine_tunes import recorded_settings
from reshard._pipeline.request import Request
from reshard._pipeline.steps import apply_edits, log_warnings
from reshard._storage import files
from reshard._storage.reader import Reader
from reshard._verify.config_check import check_config

_STEP = Regex(r"(.*\.)?(iteration|global_steps?|steps?)")


class Overview(NamedTuple):
    """The facts that `inspect` shows of a checkpoint."""

    checkpoint: Checkpoint
    """The source with the options applied. Damage is recorded in it, unless to the index."""
    opened: Checkpoint
    step: int | None
    architecture: str | None
    naming: str | None
    layout: str
    next_command: str | None


class StreamOverview(NamedTuple):
    folder: str
    versions: list[Version]
    problems: list[str]


def overview_of(src: PathLike, request: Request, reader: Reader) -> Overview:
    opened = request.with_training_state(request.open(src, reader), reader)
    opened = request.name_state(with_side_state(opened, reader), reader, "all")
    job = request.decide(opened, reader, "all")
    checkpoint = check_config(apply_edits(job), job)
    log_warnings(checkpoint.log.warnings)
    architecture, naming = _architecture(checkpoint)
    namings = filter(None, [naming, NAMINGS[opened.model.usual_naming]])
    return Overview(
        checkpoint,
        opened,
        next(_steps(opened, reader), None),
        architecture,
        str(naming) if naming else None,
        opened.source.layout or infer_mesh(opened, any(own.transposes for own in namings)).sizes,
        _next_command(opened, files.normalized(src), reader),
    )


def stream_overview(src: PathLike, reader: Reader) -> StreamOverview | None:
    """List a delta stream's versions and its damage. None if `src` is no stream."""
    path = files.normalized(src)
    stream = Stream(Source(path, reader)) if files.is_folder(path) else None
    if stream is None or not stream.numbers:
        return None
    versions, problems = [], list[str]()
    for before, number in zip([None, *stream.numbers], stream.numbers, strict=False):
        try:
            versions.append(stream.version(number))
            if versions[-1].encoding is None:
                problems += map(str, merged_format().read(versions[-1].source).source.problems)
        except CheckpointError as error:
            problems.append(str(error))
        if before is not None and before != number - 1 and not stream.is_full(number):
            problems.append(f"{stream.source.path(folder_name(number - 1))} is missing.")
    return StreamOverview(path, versions, problems)


def _architecture(checkpoint: Checkpoint) -> tuple[str | None, Naming | None]:
    """Describe the model in a few words, and find the naming of its weights."""
    with suppress(Error):
        if model := model_for(checkpoint):
            weights = match_weights(checkpoint, model)
            experts = f", {model.experts} experts" if model.experts else ""
            title = f"{model.family.title}, {model.layers} layers{experts}"
            return title, weights.name_map.naming if weights else None
    if reading := try_reading(checkpoint):
        return reading.architecture.class_name, NAMINGS[USUAL_NAMING]
    with suppress(Error):
        if classes := classes_for(checkpoint.config):
            return classes[0], None
    kind = checkpoint.config and checkpoint.config.values.get("model_type")
    return (f"{kind:.60} (no description)" if type(kind) is str else None), None


def _steps(checkpoint: Checkpoint, reader: Reader) -> Iterator[int]:
    """Yield the steps that the checkpoint records, the trainer's before the optimizer's."""
    counters = [e for e in checkpoint.of_kind(Kind.OTHER) if _STEP.fullmatch(e.name)]
    counters += [e for e in checkpoint.of_kind(Kind.OPTIMIZER) if e.slot == "step"][:1]
    for entry in counters[:4]:
        with suppress(Error):
            yield count_in(entry, reader)
    with suppress(Error):
        read_step = format_of(checkpoint).framework.read_step
        if read_step and (recorded := read_step(checkpoint, reader)) is not None:
            yield recorded
    with suppress(Error):
        state = read_object(files.join(checkpoint.folder, "trainer_state.json"), reader)
        if type(step := state.get("global_step")) is int:
            yield step


def _next_command(checkpoint: Checkpoint, src: str, reader: Reader) -> str | None:
    weights, quoted = checkpoint.of_kind(Kind.WEIGHT), shlex.quote(src)
    if checkpoint.source.problems or not weights:
        return None
    if any(".lora_" in weight.name for weight in weights):
        if is_adapter_alone(checkpoint):
            return (
                f"reshard merge {quoted} OUT {base_option(recorded_settings(checkpoint, reader))}"
            )
        return f"reshard merge {quoted} OUT --lora fold"
    if format_of(checkpoint).is_merged:
        if any(weight.decoder for weight in quantized_weights(checkpoint).values()):
            return f"reshard merge {quoted} OUT --dequantize"
        return f"reshard convert {quoted} OUT --to dcp --fsdp 8"
    if checkpoint.config is None and checkpoint.model.usual_naming != USUAL_NAMING:
        return f"reshard merge {quoted} OUT --config HF_MODEL"
    return f"reshard merge {quoted} OUT"
