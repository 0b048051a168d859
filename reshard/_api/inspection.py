"""What `reshard inspect` shows."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from reshard._api.naming import read_names
from reshard._api.options import Options, PathLike
from reshard._api.pipeline import edited, log_warnings, read_source, with_config_checked
from reshard._containers.json_files import read_object
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import needs_scale
from reshard._core.errors import CheckpointError, Error
from reshard._delta.stream import Stream, Version, folder_name
from reshard._formats.contract import Source
from reshard._formats.registry import format_named
from reshard._formats.scalars import count_in
from reshard._layout.inference import inferred_mesh
from reshard._models.model import model_of
from reshard._storage import files
from reshard._storage.reader import Reader

_STEP = re.compile(r"(.*\.)?(iteration|global_steps?|steps?)")


class Overview(NamedTuple):
    checkpoint: Checkpoint
    """With the options applied. Only an unusable index is an error; other damage is in it."""
    opened: Checkpoint
    writer: str | None
    step: int | None
    architecture: str | None
    naming: str | None
    layout: str
    is_layout_recorded: bool
    next_command: str | None


class StreamOverview(NamedTuple):
    folder: str
    versions: list[Version]
    problems: list[str]


def overview_of(src: PathLike, options: Options, reader: Reader) -> Overview:
    opened = read_source(src, options, reader)
    checkpoint = with_config_checked(edited(opened, options, "all", reader), options)
    log_warnings(checkpoint.warnings)
    config = checkpoint.config.values if checkpoint.config else {}
    architecture, naming, is_transposed = _architecture(checkpoint)
    writer = opened.writer
    if opened.format == "hf" and type(config.get("transformers_version")) is str:
        writer = f"transformers {config['transformers_version']:.30}"
    return Overview(
        checkpoint,
        opened,
        writer,
        next(_steps(opened, reader), None),
        architecture,
        naming,
        opened.layout or inferred_mesh(opened, is_transposed or opened.format == "paddle").sizes,
        opened.layout is not None,
        _next_command(opened, files.normalized(src)),
    )


def stream_overview(src: PathLike, reader: Reader) -> StreamOverview | None:
    """None if `src` is no delta stream."""
    path = files.normalized(src)
    stream = Stream(Source(path, reader)) if files.is_folder(path) else None
    if stream is None or not stream.numbers:
        return None
    versions, problems = [], list[str]()
    for before, number in zip([None, *stream.numbers], stream.numbers, strict=False):
        try:
            versions.append(stream.version(number))
            if versions[-1].encoding is None:
                problems += format_named("hf").read(versions[-1].source).problems
        except CheckpointError as error:
            problems.append(str(error))
        if before is not None and before != number - 1 and not stream.is_full(number):
            problems.append(f"{stream.source.path(folder_name(number - 1))} is missing.")
    return StreamOverview(path, versions, problems)


def _architecture(checkpoint: Checkpoint) -> tuple[str | None, str | None, bool]:
    if checkpoint.config is None:
        return None, None, False
    with suppress(Error):
        if model := model_of(checkpoint.config):
            reading = read_names(checkpoint, model)
            naming = reading.lexicon.naming.name.removesuffix("-in-memory") if reading else None
            experts = f", {model.experts} experts" if model.experts else ""
            return (
                f"{model.family.title}, {model.layers} layers{experts}",
                naming,
                naming == "paddle",
            )
    kind = checkpoint.config.values.get("model_type")
    return (f"{kind:.60} (no description)" if type(kind) is str else None), None, False


def _steps(checkpoint: Checkpoint, reader: Reader) -> Iterator[int]:
    """The trainer's own count comes before the optimizer's."""
    counters = [e for e in checkpoint.of_kind(Kind.OTHER) if _STEP.fullmatch(e.name)]
    counters += [e for e in checkpoint.of_kind(Kind.OPTIMIZER) if e.slot == "step"][:1]
    for entry in counters[:4]:
        with suppress(Error):
            yield count_in(entry, reader)
    with suppress(Error):
        step = read_object(files.join(checkpoint.folder, "trainer_state.json"), reader).get(
            "global_step"
        )
        yield from [step] if type(step) is int else []


def _next_command(checkpoint: Checkpoint, src: str) -> str | None:
    weights, quoted = checkpoint.of_kind(Kind.WEIGHT), shlex.quote(src)
    if checkpoint.problems or not weights:
        return None
    if any(".lora_" in weight.name for weight in weights):
        has_base = any(".base_layer." in weight.name for weight in weights)
        return f"reshard merge {quoted} OUT --lora {'fold' if has_base else 'adapter'}"
    if checkpoint.format == "hf":
        if any(needs_scale(weight.tensor.dtype) for weight in weights):
            return f"reshard merge {quoted} OUT --dequantize"
        return f"reshard convert {quoted} OUT --to dcp --fsdp 8"
    needs_config = checkpoint.config is None and format_named(checkpoint.format).naming != "hf"
    return f"reshard merge {quoted} OUT" + " --config HF_MODEL" * needs_config
