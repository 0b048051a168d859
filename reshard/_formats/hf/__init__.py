"""Hugging Face folders and safetensors files: whole tensors, with an index if in several files."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from reshard._containers.safetensors import is_safetensors
from reshard._core.checkpoint import Checkpoint
from reshard._formats.common.libraries import variant_of
from reshard._formats.common.model_files import library_models
from reshard._formats.common.parts import is_index, is_part, is_part_of_epoch, parts_among
from reshard._formats.common.single_files import first_bytes
from reshard._formats.contract import Format, Framework, Source, Target, Written
from reshard._formats.hf.read import ENTRY_POINTS, PARTS, read_model
from reshard._formats.hf.write import write_model


def detect(source: Source) -> bool:
    if source.file is None:
        return _has_model(source) or _has_pipeline(source)
    is_set = is_index(source.file) or (source.is_whole_model and is_part(source.file))
    return is_set or source.file.endswith(".safetensors") or is_safetensors(first_bytes(source))


def _has_model(source: Source) -> bool:
    present = [name for name in ENTRY_POINTS if name in source.listing]
    if source.names(PARTS) or not all(map(is_index, present)):
        return True
    return bool(present) and not any(map(variant_of, library_models(source)))


def _has_pipeline(source: Source) -> bool:
    from reshard._formats.hf import pipelines

    return pipelines.detect(source)


def read(source: Source) -> Checkpoint:
    if source.file is None and not _has_model(source) and _has_pipeline(source):
        from reshard._formats.hf import pipelines

        return pipelines.read(source)
    version = source.config.values.get("transformers_version") if source.config else None
    writer = f"transformers {version:.30}" if type(version) is str else None
    return _warn_of_fine_tune(read_model(source).with_source(writer=writer), source)


def _warn_of_fine_tune(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """torchtune's recipes save into the folder of the model that they start from."""
    tuned = [parts.names[0] for parts in parts_among(filter(is_part_of_epoch, source.listing))]
    if source.file or not tuned or not checkpoint.source.files.keys().isdisjoint(tuned):
        return checkpoint
    return checkpoint.warn(
        f"Taking the model that transformers loads from {source.folder}, and not torchtune's "
        f"fine-tune beside it. For that, pass its first part: {source.path(tuned[-1])}."
    )


def saves(source: Source) -> Iterator[Collection[str]]:
    """Yield a save for each file that transformers would start from, or else a pipeline's."""
    for name in filter(source.listing.__contains__, ENTRY_POINTS):
        yield read_model(replace(source, file=name)).source.files if is_index(name) else [name]
    if not _has_model(source):
        from reshard._formats.hf import pipelines

        yield pipelines.read(source).source.files


def write(checkpoint: Checkpoint, target: Target) -> Written:
    if checkpoint.source.native is not None and target.file is None:
        from reshard._formats.hf import pipelines

        if pipeline := checkpoint.native(pipelines.Pipeline):
            return pipelines.write(checkpoint, pipeline, target)
    return write_model(checkpoint, target)


FORMAT = Format(
    "hf",
    Framework("transformers"),
    detect,
    read,
    write,
    index_files=[re.escape(name) for name in ENTRY_POINTS],
    data_files=[PARTS],
    suffixes=(".safetensors",),
    is_merged=True,
    is_plain=True,
    has_index=True,
    saves=saves,
    default_state="model",
    has_header=True,
    is_flat=True,
)
