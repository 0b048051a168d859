"""The models that lie in a folder, by the names of its files."""

import re
from collections.abc import Iterable
from contextlib import suppress

from reshard._containers.json_files import nested_items, read_json, read_object, weight_map_in
from reshard._core.deferring import Regex
from reshard._core.errors import Error
from reshard._core.grouping import group_by
from reshard._formats.common.libraries import libraries, library_of, model_name, variant_of
from reshard._formats.common.parts import is_index, is_part, parts_among
from reshard._formats.contract import Source
from reshard._storage import files

MODULES = "modules.json"
MANIFESTS = ("model_index.json", "modular_model_index.json", MODULES, "router_config.json")
"""The files in which diffusers and sentence-transformers list a model's subfolders."""
_SETTINGS = r"(?i)(?!\.).*(config|params)[^.]*\.(json|ya?ml)"
"""The names that libraries give to the description of a model."""

WEIGHT_SUFFIXES = (
    r"safetensors?|sft|st|pt|pth|bin|ckpt|pdparams|pdema|(pt|pth|ckpt)\.tar|th|torch|pytorch|pyth"
    r"|chkpt|chk|cpt|checkpoint"
)
_WEIGHT_FILES = rf"(?i)(?!\._).*\.({WEIGHT_SUFFIXES})"
_TRAINER_STATE = Regex(
    r"(training_args|(latest_)?train(er)?_state|recipe_state|scheduler|optimizer|scaler"
    r"|rng_state.*)\.\w+"
)
_DATALOADER = Regex(r"data(_\d+)?\.pt")
"""What verl's trainers save beside the folder of the actor, or beside a model's rank files."""


def lone_files(source: Source) -> list[str]:
    """List the files in a folder that are named like a model, a part of one, or an index."""
    is_step = any(
        name == "actor" or name.startswith("model_world_size_") for name in source.listing
    )
    return [
        name
        for name, found in source.listing.items()
        if not found.is_folder and is_model_name(name)
        if not (is_step and _DATALOADER.fullmatch(name))
    ]


def is_model_name(name: str) -> bool:
    return is_weights_name(name) and not _TRAINER_STATE.fullmatch(name)


def is_weights_name(name: str) -> bool:
    return bool(re.fullmatch(_WEIGHT_FILES, name) or (is_index(name) and name[:2] != "._"))


def one_for_each_model(names: Iterable[str]) -> list[str]:
    """Let an index or the first part stand for a set, and take each model in its best container."""
    names = list(names)
    later = {name for parts in parts_among(names) for name in parts.names[1:]}
    chosen: list[str] = []
    for copies in group_by((name for name in names if name not in later), model_name).values():
        if library_of(copies[0]):
            best = min(map(_preference, copies))
            chosen += (name for name in copies if _preference(name) == best)
        else:
            chosen += list(filter(is_index, copies)) or copies
    return chosen


def library_models(source: Source) -> list[str]:
    """Give the model that a library would load from a folder, or else that library's variants."""
    named = [name for name in one_for_each_model(lone_files(source)) if library_of(name)]
    first = next((own for own in libraries() if own in map(library_of, named)), None)
    named = [name for name in named if library_of(name) is first]
    variants = list(filter(variant_of, named))
    defaults = [name for name in named if name not in variants]
    if variants and all(_is_index_of_nothing(source, name) for name in defaults):
        return variants
    return defaults


def _is_index_of_nothing(source: Source, name: str) -> bool:
    """Whoever downloads one variant and all JSON files gets the index of the default too."""
    copies = [other for other in lone_files(source) if model_name(other) == model_name(name)]
    with suppress(Error):
        if all(map(is_index, copies)):
            listed = weight_map_in(read_object(source.path(name), source.reader), name).values()
            return set(listed).isdisjoint(files.names_in(source.folder))
    return False


def _preference(name: str) -> tuple[bool, bool, bool]:
    library = library_of(name)
    prefers_index = library is not None and library.prefers_index
    return ".safetensors" not in name, is_part(name), is_index(name) != prefers_index


def has_settings(source: Source) -> bool:
    """Whether a folder describes a model, as those do that libraries load."""
    return any(name in source.listing for name in MANIFESTS) or bool(source.matching(_SETTINGS))


def listed_folders(source: Source) -> list[str]:
    """List the subfolders that a manifest names, as a key or as a value."""
    named: set[object] = set()
    for manifest in filter(source.listing.__contains__, MANIFESTS):
        for key, value in nested_items(read_json(source.path(manifest), source.reader)):
            named |= {key, value} if isinstance(value, str) else {key}
    return [name for name, found in source.listing.items() if found.is_folder and name in named]
