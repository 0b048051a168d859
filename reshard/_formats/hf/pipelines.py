"""A folder with a model in each subfolder: a pipeline of diffusers or of sentence-transformers.

With several models, each weight's name starts with its subfolder, as in `unet.conv_in.weight`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from reshard._containers.json_files import json_bytes
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import CheckpointError, ConversionError, some_of
from reshard._core.facts import Log, ModelInfo, SourceInfo
from reshard._core.output import OutputFile, copied_file
from reshard._edits.casting import with_config_dtype
from reshard._formats.common.headers import carry_header, join_headers
from reshard._formats.common.libraries import library_of
from reshard._formats.common.model_files import MANIFESTS, MODULES, library_models, listed_folders
from reshard._formats.contract import Source, Target, Written
from reshard._formats.folders.configs import CONFIG, find_config
from reshard._formats.hf.read import read_model
from reshard._formats.hf.write import write_model
from reshard._storage import files


class Pipeline(NamedTuple):
    models: Mapping[str, Checkpoint]
    """Each subfolder's model, as it was read."""
    manifests: list[str]

    def prefix(self, folder: str) -> str:
        return f"{folder.replace('/', '.')}." if len(self.models) > 1 else ""


def detect(source: Source) -> bool:
    if not any(name in source.listing for name in MANIFESTS) or _has_model_on_top(source):
        return False
    folders = (name for name, found in source.listing.items() if found.is_folder)
    return any(_model_folders(source, folders))


def _has_model_on_top(source: Source) -> bool:
    """diffusers' scripts put a LoRA or embeddings there, which only add to the pipeline."""
    libraries = filter(None, map(library_of, library_models(source)))
    return any(not own.is_adapter or MODULES in source.listing for own in libraries)


def _model_folders(source: Source, folders: Iterable[str]) -> Iterator[str]:
    """Yield those with weights. A router of sentence-transformers has its models one level down."""
    for name in folders:
        folder = source.child(name)
        if library_models(folder):
            yield name
        elif MODULES in source.listing and name[0].isdigit():
            inner = (own for own, found in folder.listing.items() if found.is_folder)
            yield from (f"{name}/{own}" for own in inner if library_models(folder.child(own)))


def read(source: Source) -> Checkpoint:
    folders = _model_folders(source, listed_folders(source))
    models = {folder: _read_folder(source.child(folder)) for folder in folders}
    pipeline = Pipeline(models, [name for name in MANIFESTS if name in source.listing])
    if not models:
        raise CheckpointError(
            f"No folder that {source.path(pipeline.manifests[0])} lists has any weights. Pass the "
            "folder of the model that you want."
        )
    entries = {
        moved.name: moved
        for folder, model in models.items()
        for moved in (_moved(e, folder, pipeline.prefix(folder)) for e in model.entries.values())
    }
    warnings = tuple(warning for model in models.values() for warning in model.log.warnings)
    log = Log(warnings, notes=(f"Taking the models in {', '.join(models)}",))
    facts = _files_of(pipeline, source)
    return Checkpoint(entries, facts, model=ModelInfo(is_of_other_library=True), log=log)


def _files_of(pipeline: Pipeline, source: Source) -> SourceInfo:
    sizes = {name: source.listing[name].size for name in pipeline.manifests}
    for folder, model in pipeline.models.items():
        sizes |= {f"{folder}/{name}": size for name, size in model.source.files.items()}
    models = [model.source for model in pipeline.models.values()]
    return SourceInfo(
        source.folder,
        sizes,
        header=join_headers(model.header or {} for model in models),
        problems=tuple(problem for model in models for problem in model.problems),
        native=pipeline,
    )


def _read_folder(source: Source) -> Checkpoint:
    names = library_models(source)
    if len(names) > 1:
        paths = [source.path(name) for name in names]
        raise CheckpointError(
            f"{source.folder} has {len(names)} variants, and none is the default: "
            f"{some_of(paths, 20)}. Pass one of them, or keep only one there."
        )
    model = read_model(replace(source, file=names[0], is_whole_model=True))
    config = None
    if CONFIG in source.listing:
        config = find_config(source, source.folder, source.path(CONFIG))
    return model.with_source(model_file=names[0]).with_model(config=config)


def _moved(entry: Entry, folder: str, prefix: str) -> Entry:
    shards = [shard._replace(file=f"{folder}/{shard.file}") for shard in entry.shards]
    parameter = entry.parameter and prefix + entry.parameter
    return entry._replace(name=prefix + entry.name, shards=shards, place=None, parameter=parameter)


def write(checkpoint: Checkpoint, pipeline: Pipeline, target: Target) -> Written:
    outputs: list[OutputFile] = []
    result, left = checkpoint, dict(checkpoint.entries)
    for folder, stored in pipeline.models.items():
        prefix = pipeline.prefix(folder)
        own = [left.pop(name) for name in list(left) if name.startswith(prefix)]
        if not own:
            raise ConversionError(
                f"The result would have no weights for {folder}, so its library would not load it. "
                f"For one model, pass its own folder, such as {stored.folder}."
            )
        model = stored.with_entries(e._replace(name=e.name.removeprefix(prefix)) for e in own)
        written, lost = _write_folder(stored, model, target)
        outputs += (file.within(folder) for file in written.files)
        result = result.without(
            {prefix + n: why for n, why in written.checkpoint.log.dropped.items()}
        )
        result = result.without({f"{folder}/{key}": why for key, why in lost.items()})
        result = result.note(*(f"{folder}: {note}" for note in written.checkpoint.log.notes))
    if left:
        raise ConversionError(
            f"{some_of(left)} would belong to none of {', '.join(pipeline.models)}. Start each "
            "name with one of those, or write a single file."
        )
    for name in pipeline.manifests:
        copy = copied_file(name, files.join(checkpoint.folder, name), checkpoint.source.files[name])
        outputs.append(replace(copy, commits=True))
    return Written(outputs, result, has_own_headers=True)


def _write_folder(
    stored: Checkpoint, model: Checkpoint, target: Target
) -> tuple[Written, dict[str, str]]:
    """Plan one model's files and its config. Also returns the header keys that are dropped."""
    model = replace(model, log=Log())
    if target.dtype is not None:
        model = with_config_dtype(model, target.dtype)
    header, lost = carry_header(stored, model, has_header=True, merging=target.merging)
    # A pipeline loads all its models under one variant, so no model may lose its own.
    written = write_model(
        model, target._replace(header=header, remarks="", like=None, merging=False)
    )
    config = written.checkpoint.config
    if config is not None and config.edited:
        written = written._replace(
            files=[OutputFile(CONFIG, json_bytes(config.values)), *written.files]
        )
    return written, lost
