"""Models in plain files, in a folder that no format claims by its names."""

from dataclasses import replace

from reshard._containers import zips
from reshard._containers.torch_load import is_torch_file
from reshard._core.checkpoint import Checkpoint
from reshard._formats.common.headers import has_own_layout
from reshard._formats.common.libraries import library_for, library_of, model_name, variant_of
from reshard._formats.common.model_files import (
    has_settings,
    is_model_name,
    library_models,
    lone_files,
    one_for_each_model,
)
from reshard._formats.common.parts import is_index, is_part, parts_among, parts_with
from reshard._formats.contract import Source
from reshard._formats.folders.rivals import file_may_be_model
from reshard._storage import files

_LESS_LIKELY = (
    r"(?i)(?!\.)([^.]+|.*\.(tar|pkl|pickle|model|weights|params|state|dat|best|\d+))"
    r"|train(er)?_state\.(pth?|bin|ckpt)"
)
"""Some trainers give `torch.save` such names, or no suffix. Only their bytes can tell."""
_SMALLEST_TORCH_FILE, _MOST_SNIFFED = 400, 32


def in_folder(source: Source) -> list[Source]:
    """List the files that may each stand for a model."""
    from reshard._formats.ranks.sets import without_rank_state

    named = library_models(source)
    if _has_default(named):
        return _as_models(source, named)
    names = one_for_each_model(without_rank_state(source, lone_files(source)))
    if named:  # They are variants, and the default may have left an index behind.
        names = [n for n in names if n in named or library_of(n) is not library_of(named[0])]
    likely = _as_models(source, list(filter(is_index, names)) or names)
    others = [name for name in source.matching(_LESS_LIKELY) if not is_model_name(name)]
    others = [name for name in others[:_MOST_SNIFFED] if _may_be_torch_file(source, name)]
    if not others or any(map(file_may_be_model, likely)):
        return likely
    return [*likely, *filter(file_may_be_model, _as_models(source, others))]


def is_last_resort(found: Source) -> bool:
    """Whether a file's name is so unusual for a model that any in a subfolder goes first."""
    return found.file is not None and not is_model_name(found.file)


def _as_models(source: Source, names: list[str]) -> list[Source]:
    return [replace(source, file=name, is_whole_model=True) for name in names]


def has_default(source: Source) -> bool:
    """Whether a library would find a model in the folder without being told a name."""
    return _has_default(library_models(source))


def _has_default(named: list[str]) -> bool:
    return not all(map(variant_of, named))


def _may_be_torch_file(source: Source, name: str) -> bool:
    if source.listing[name].size < _SMALLEST_TORCH_FILE:
        return False
    start = files.small_content(source.path(name), _SMALLEST_TORCH_FILE)
    # A zip archive of anything else starts like a torch file too.
    return is_torch_file(start) and (b"data.pkl" in start or not start.startswith(zips.MAGIC))


def with_further_parts(given: Source) -> Source:
    """Let a first part stand for its set, where neither the folder nor an index does."""
    if given.file is None or not is_part(given.file):
        return given
    return replace(given, is_whole_model=_way_to_all(given, given.file) == given.path(given.file))


def _way_to_all(source: Source, part: str) -> str:
    """Give the path that opens the whole model of a part."""
    names = lone_files(source)
    parts = parts_with(part, names)
    sets = [own for own in parts_among(names) if model_name(own.names[0]) == model_name(part)]
    indexes = [name for name in filter(is_index, names) if model_name(name) == model_name(part)]
    meant = [model.file or "" for model in in_folder(source)]
    is_meant = len(sets) == len(meant) == 1 and (is_index(meant[0]) or meant == sets[0].names[:1])
    if parts is None or is_meant:
        return source.folder
    return source.path(indexes[0] if indexes and len(sets) == 1 else parts.names[0])


def as_its_library_has_it(
    checkpoint: Checkpoint, source: Source, is_config_given: bool
) -> Checkpoint:
    """Record which file a plain model is known by, and whether transformers is what loads it."""
    if checkpoint.model.is_of_other_library:  # A pipeline, whose models have their own configs.
        return checkpoint if is_config_given else checkpoint.with_model(config=None)
    file = next(iter(checkpoint.source.files), "")
    owns_folder = checkpoint.source.owns_folder or source.is_whole_model
    checkpoint = checkpoint.with_source(model_file=file, owns_folder=owns_folder)
    if is_part(file) and not owns_folder:
        return checkpoint.warn(
            f"{file} is only a part of a model. Pass {_way_to_all(source, file)} for all."
        )
    if is_config_given or not _is_of_other_library(checkpoint, source):
        return checkpoint
    config = checkpoint.config
    if config and files.parent(config.path or "") != source.folder:
        config = None  # It is that of a model in the folder above.
    return checkpoint.with_model(is_of_other_library=True, config=config)


def _is_of_other_library(checkpoint: Checkpoint, source: Source) -> bool:
    library, config = library_of(checkpoint.source.model_file), checkpoint.config
    if (library and not library.takes_renamed) or has_own_layout(checkpoint):
        return True
    if (library and library.settings) or (config and config.is_of_transformers):
        return False
    return bool(library_for(config)) or (checkpoint.source.owns_folder and has_settings(source))
