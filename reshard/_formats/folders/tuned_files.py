"""The files beside an adapter that take the place of its base's: above all the tokenizer."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from reshard._containers.json_files import read_object
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import Error, some_of
from reshard._core.output import OutputFile
from reshard._core.ties import EMBEDDING
from reshard._formats.common.libraries import is_adapter_name, libraries
from reshard._formats.common.model_files import MODULES, library_models
from reshard._formats.contract import Source
from reshard._formats.folders import tokenizers
from reshard._formats.folders.config_files import MODULE_SETTINGS, goes_with_config, module_files
from reshard._formats.folders.copying import NOT_PART_OF_IT, copy_of
from reshard._storage import files
from reshard._storage.reader import Reader

_GENERATION = "generation_config.json"
_OF_PROCESSOR = r"(?!\._).*processor_config\.json"
_TOKENIZERS_CODE = r"tokenization_\w+\.py"


def with_tuned_files(result: Checkpoint, adapter: Checkpoint, reader: Reader) -> Checkpoint:
    """Record which of the adapter's side files the result gets, and name the others."""
    folders, base = list(_folders(adapter, reader)), Source(result.folder, reader)
    config = result.config.path if result.config else None
    beside = Source(files.parent(config), reader) if config else base
    is_lent = _is_among(beside, folders) and not _is_among(beside, [base])
    bases = _own_folders(result, reader) if is_lent else [beside, base]
    folders = [own for own in folders if not _is_among(own, bases)]
    taken = _with_config(bases) if is_lent else {}
    for folder in folders[::-1]:
        taken |= _other_files(folder, bases)
    if _GENERATION in taken and not is_lent:
        result = result.note(f"Using {taken[_GENERATION]}")
    result = _with_tokenizer(result.with_model(tuned_files=taken), folders, bases)
    return result.without(_unused(adapter, result.model.tuned_files or {}, bases, reader))


def _own_folders(base: Checkpoint, reader: Reader) -> list[Source]:
    inner = (own for own in base.source.config_folders if files.is_within(own, base.folder))
    return [
        Source(own, reader) for own in inner if base.source.owns_folder and files.is_folder(own)
    ]


def _with_config(bases: list[Source]) -> dict[str, str]:
    """List what would go with the base's own config, in whose place the adapter's is."""
    found = {n: own.path(n) for own in bases[::-1] for n in own.listing if goes_with_config(n)}
    apart = "|".join([*tokenizers.TOKENIZER_FILES, re.escape(tokenizers.PROCESSORS_TEMPLATE)])
    return {name: path for name, path in found.items() if not re.fullmatch(apart, name)}


def _with_tokenizer(result: Checkpoint, folders: list[Source], bases: list[Source]) -> Checkpoint:
    theirs = next(filter(tokenizers.has_vocabulary, bases), None)
    own = next(filter(tokenizers.has_vocabulary, folders), None)
    if (folder := own or next(filter(tokenizers.tokenizer_files, folders), None)) is None:
        return result
    paths = {name: folder.path(name) for name in tokenizers.tokenizer_files(folder)}
    if own is None and theirs is not None:
        said = f"{folder.folder} has {some_of(paths)} but no whole vocabulary, so the result has"
        way = "put its tokenizer.json there."
        if not tokenizers.can_borrow(folder, theirs):
            return result.warn(
                f"{said} the base's tokenizer and chat template. To keep the adapter's, {way}"
            )
        paths = tokenizers.completed(folder, theirs)
        result = result.warn(f"{said} these with the base's. If the run changed that, {way}")
    names = folder.matching(rf"{_TOKENIZERS_CODE}|{re.escape(tokenizers.PROCESSORS_TEMPLATE)}")
    taken = {**(result.model.tuned_files or {}), **paths, **{n: folder.path(n) for n in names}}
    result = result.with_model(tuned_files=taken).note(f"Using the tokenizer in {folder.folder}")
    found = (base.path(_GENERATION) for base in bases if _GENERATION in base.listing)
    generation = taken.get(_GENERATION) or next(found, None)
    return result.warn(*_doubts(result, folder, theirs, generation))


def _folders(adapter: Checkpoint, reader: Reader) -> Iterator[Source]:
    """Yield where its run may have saved them, but no folder of another model."""
    places = [adapter.folder, *adapter.source.config_folders]
    if (above := files.parent(adapter.folder)) in places:  # verl has `lora_adapter` beside this.
        places.append(files.join(above, "huggingface"))
    for path in dict.fromkeys(places):
        with suppress(Error):  # The user may have no right to a folder that they did not name.
            folder = Source(path, reader)
            if files.is_within(path, adapter.folder):
                is_its = files.is_folder(path)
            else:
                has_tokenizer = any(files.exists(folder.path(name)) for name in tokenizers.SIGNS)
                is_its = has_tokenizer and all(map(is_adapter_name, library_models(folder)))
            if is_its:
                yield folder


def _is_among(folder: Source, others: list[Source]) -> bool:
    return files.resolved(folder.folder) in (files.resolved(own.folder) for own in others)


def _other_files(folder: Source, bases: list[Source]) -> dict[str, str]:
    """Take what a run saves only on purpose, and a processor that the base lacks."""
    names = [file.name for file in module_files(folder, True, {})]
    names += folder.matching(re.escape(_GENERATION))
    if not any(base.matching(_OF_PROCESSOR) for base in bases):
        names += folder.matching(_OF_PROCESSOR)
    return {name: folder.path(name) for name in names}


def _doubts(
    result: Checkpoint, own: Source, theirs: Source | None, generation: str | None
) -> Iterator[str]:
    """Compare the adapter's tokenizer with the model, where it differs from the base's."""
    tokens, known = tokenizers.added_tokens(own), tokenizers.added_tokens(theirs) if theirs else {}
    rows = _rows_of_embedding(result)
    if beyond := [text for text, at in tokens.items() if 0 < rows <= at != known.get(text)]:
        yield (
            f"The tokenizer in {own.folder} has {some_of(beyond)} beyond the {rows:,} rows of the "
            "embedding, and the adapter has no rows for them. Text with them will fail. If the run "
            "resized the embedding, save the adapter with save_embedding_layers=True."
        )
    end = tokenizers.end_token(own)
    if theirs is None or end not in tokens or end == tokenizers.end_token(theirs):
        return
    if (stops := _stops(result, generation, own.reader)) and tokens[end] not in stops:
        yield (
            f"The adapter's tokenizer ends a text with {end} ({tokens[end]}), but the model stops "
            f"only at {stops}. Put a {_GENERATION} with that eos_token_id in {own.folder}."
        )


def _rows_of_embedding(model: Checkpoint) -> int:
    shapes = (shape for name, shape in model.weight_shapes().items() if EMBEDDING.search(name))
    return max((shape[0] for shape in shapes if len(shape) == 2), default=0)


def _stops(model: Checkpoint, generation: str | None, reader: Reader) -> list[object]:
    values = model.config.values if model.config else {}
    stated = (read_object(generation, reader) if generation else values).get("eos_token_id")
    return [own for own in (stated if isinstance(stated, list) else [stated]) if own is not None]


def _unused(
    adapter: Checkpoint, taken: Mapping[str, str], bases: list[Source], reader: Reader
) -> dict[str, str]:
    folder = Source(adapter.folder, reader)
    if not adapter.source.owns_folder or _is_among(folder, bases):
        return {}
    read = [
        *adapter.source.files,
        *(own.removeprefix(f"{folder.folder}/") for own in taken.values()),
    ]
    used = {name.partition("/")[0] for name in read} | _adapter_settings()
    names = (
        name for name in folder.listing if name not in used and not NOT_PART_OF_IT.fullmatch(name)
    )
    return dict.fromkeys(map(folder.path, names), "beside the adapter, and no part of the result")


def _adapter_settings() -> set[str]:
    return {name for library in libraries() if library.is_adapter for name in library.settings}


def put_tuned_files(
    copies: dict[str, OutputFile], tuned: Mapping[str, str], left_out: dict[str, str]
) -> None:
    """Replace the base's side files. transformers would load any adapter that stayed among them."""
    reasons, settings = {}, _adapter_settings()
    adapters = tuple(
        f"{files.parent(name)}/" for name in copies if files.basename(name) in settings
    )
    for name in copies:
        if name in settings or name.startswith(adapters) or is_adapter_name(files.basename(name)):
            reasons[name] = "an adapter beside the model, which the result is loaded without"
        elif name not in tuned and (what := _displaced_by(name, tuned)):
            reasons[name] = f"a file of the base, where the adapter has its own {what}"
    for name in reasons:
        del copies[name]
    left_out |= reasons
    copies |= {name: copy_of(name, path) for name, path in tuned.items()}


def _displaced_by(name: str, tuned: Mapping[str, str]) -> str | None:
    def has(*patterns: str) -> bool:
        return any(re.fullmatch(pattern, own) for pattern in patterns for own in tuned)

    if name == tokenizers.PROCESSORS_TEMPLATE:
        return "chat template" if has(*tokenizers.TEMPLATES) else None
    is_in_place = "/" not in name or name.startswith("additional_chat_templates/")
    if is_in_place and any(re.fullmatch(own, name) for own in tokenizers.TOKENIZER_FILES):
        return "tokenizer" if has(*tokenizers.TOKENIZER_FILES) else None
    is_module = re.fullmatch(rf"{MODULE_SETTINGS}|\d+_\w+/.*", name)
    return "modules" if is_module and MODULES in tuned else None
