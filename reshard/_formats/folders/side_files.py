"""The files around a checkpoint's tensors: config, tokenizer, and what a trainer saved."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from reshard._containers import numpy_pickles, torch_save
from reshard._containers.json_files import json_bytes, nested_items
from reshard._core.checkpoint import Checkpoint
from reshard._core.facts import ModelConfig
from reshard._core.output import OutputFile, copied_file
from reshard._core.spans import Span
from reshard._formats.contract import Source, Target, Written
from reshard._formats.folders.configs import CONFIG
from reshard._formats.folders.diagnosis import is_lfs_pointer
from reshard._formats.folders.discovery import detected, is_stream, lone_files
from reshard._formats.folders.saves import named_like_any
from reshard._formats.registry import all_formats
from reshard._formats.torch_files import WHOLE
from reshard._storage import files
from reshard._storage.reader import Reader

_MODEL_FILES = (
    r"generation_config\.json|(special_tokens_map|added_tokens|normalizer|tekken)\.json",
    r"(?!\._).*tokenizer.*\.(json|model|txt|tiktoken)(\.v\d\w*)?|(?!\._).*\.(tiktoken|spm|jinja)",
    r"vocab.*\.(json|txt|bpe)|merges\.txt|bpe\.codes|(spiece|spm|sentencepiece.*|tiktoken)\.model",
    r"chat_template\.json|(?!\._).*processor_config\.json|.*quant.*_config\.json",
    r"(configuration|modeling|tokenization|\w*processing|feature_extraction|generation)_\w+\.py",
    r"additional_chat_templates/.*\.jinja",
)
_TRAINER_FILES = (
    r"trainer_state\.json|training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin)",
    r"rng_state(_\d+)?\.pth|run_config\.yaml|params\.json|adapter_config\.json",
)
NOT_PART_OF_IT = re.compile(
    r"\.git|\.cache|\.DS_Store|\._.*|\..*reshard-staging|__pycache__|.*\.tmp|Thumbs\.db"
)
_OTHER_WEIGHTS = re.compile(r".*\.(safetensors|distcp|metadata|gguf|msgpack|h5|onnx|onnx_data|ot)")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w+)\s+import|^\s*from\s+\.\s+import\s+(\w+)", re.M)
_PLAIN_JSON = re.compile(rb"[\s{][^\0]")
_LONGEST_MODULE, _LONGEST_POINTER = 10_000_000, 200


class SideFiles(NamedTuple):
    files: list[OutputFile]
    left_out: dict[str, str]


def side_files(written: Written, target: Target, destination: str) -> SideFiles:
    """Within one format, all in the checkpoint's folder; else what describes the model."""
    checkpoint, own = written.checkpoint, {file.name for file in written.files}
    beside = files_of_other_weights(checkpoint, target.reader)
    left_out = {
        name: "a file of other weights"
        for name in beside
        if files.resolved(files.join(checkpoint.folder, name)) != files.resolved(destination)
    }
    if target.file is not None:
        return SideFiles([], left_out)
    copies: dict[str, OutputFile] = {}
    if checkpoint.config is not None:
        for file in _model_files(checkpoint.config, target, left_out):
            name = files.join(target.format.config_folder, file.name)
            copies[name] = replace(file, name=name)
    if not target.merging and target.has_format_of(checkpoint) and checkpoint.source.owns_folder:
        walk = _Walk(checkpoint, files.resolved(destination), left_out)
        for file in walk.folder(Source(checkpoint.folder, target.reader)):
            name = files.join(written.inner, file.name)
            if file.name not in copies:
                copies[name] = replace(file, name=name)
    copied = {files.basename(name) for name in copies}.intersection(beside)
    lost = {name: why for name, why in left_out.items() if name not in own and name not in copied}
    return SideFiles([file for name, file in copies.items() if name not in own], lost)


def files_of_other_weights(checkpoint: Checkpoint, reader: Reader) -> list[str]:
    """Those in a checkpoint's own folder that it does not use, such as `mm_projector.bin`."""
    if not checkpoint.source.owns_folder or not checkpoint.source.files:
        return []
    return [
        n for n in lone_files(Source(checkpoint.folder, reader)) if n not in checkpoint.source.files
    ]


def stale_side_files(folder: Source, inner: str) -> list[str]:
    """The files in a destination that a program would take to describe the weights there."""
    patterns = [*_MODEL_FILES, *_TRAINER_FILES, re.escape(CONFIG)]
    places = dict.fromkeys(["", *(kind.config_folder for kind in all_formats()), inner])
    return sorted(
        {
            files.join(place, name)
            for place in places
            if not place or place in folder.listing
            for pattern in patterns
            for name in folder.child(place).matching(pattern)
        }
    )


def is_other_checkpoint(folder: Source) -> bool:
    """Whether a folder within a checkpoint's own is a checkpoint, or a run with its marker."""
    markers = (kind.marker for kind in all_formats())
    return bool(
        detected(folder)
        or any(marker in folder.listing for marker in markers)
        or is_stream(folder)
        or (WHOLE in folder.listing and _is_earlier_result(folder, WHOLE))
    )


def _is_earlier_result(folder: Source, name: str) -> bool:
    """A trainer's own files have such names too, and must come along."""
    if not name.endswith((".pt", ".pth", ".bin", ".pdparams")) or not folder.listing[name].size:
        return False
    window = folder.reader.window(Span(folder.path(name), 0, folder.listing[name].size))
    return torch_save.is_own_file(window) or numpy_pickles.is_own_file(window)


def _model_files(
    config: ModelConfig, target: Target, left_out: dict[str, str]
) -> Iterator[OutputFile]:
    # transformers takes no byte-order mark, and no UTF-16.
    if (
        config.edited
        or config.path is None
        or not _PLAIN_JSON.match(files.small_content(config.path, 2))
    ):
        yield OutputFile(CONFIG, json_bytes(config.values))
    else:
        yield _copy(CONFIG, config.path)
    if config.path is None:
        return
    beside = Source(files.parent(config.path), target.reader)
    names = {name for pattern in _MODEL_FILES for name in beside.matching(pattern)}
    pending = [*(n for n in names if n.endswith(".py")), *_modules_named(config)]
    seen = set()
    while pending:
        module = pending.pop()
        if module in beside.listing and module not in seen:
            seen.add(module)
            pending += _imported_by(beside, module)
    for name in set(files.names_in(beside.folder)) - beside.listing.keys():
        if any(re.fullmatch(pattern, name) for pattern in _MODEL_FILES):
            left_out[name] = f"{name} is a link to a missing file"
    for name in sorted(names | seen):
        copy = _copy(name, beside.path(name))
        if copy.size < _LONGEST_POINTER and is_lfs_pointer(beside.path(name), beside.reader):
            left_out[name] = f"{name} is only a git-lfs pointer"
        else:
            yield copy


def _modules_named(config: ModelConfig) -> list[str]:
    """List the files of the model's own code, which `auto_map` names as `module.Class`."""
    classes = [v for _, v in nested_items(config.values.get("auto_map")) if isinstance(v, str)]
    return [f"{module}.py" for name in classes for module in re.findall(r"(\w+)\.\w+", name)]


def _imported_by(folder: Source, module: str) -> list[str]:
    size = folder.listing[module].size
    if not 0 < size <= _LONGEST_MODULE:
        return []
    code = folder.reader.open(folder.path(module)).read(0, size)
    return [f"{(one or other).decode()}.py" for one, other in _RELATIVE_IMPORT.findall(code)]


def _copy(name: str, path: str) -> OutputFile:
    return copied_file(name, path, files.file_size(path) or 0)


class _Walk:
    def __init__(self, checkpoint: Checkpoint, destination: str, left_out: dict[str, str]) -> None:
        self._own, self._left_out = checkpoint.source.files, left_out
        self._own_folders = {
            name[: slash.start()]
            for name in checkpoint.source.files
            for slash in re.finditer("/", name)
        }
        self._visited = {destination}

    def folder(self, source: Source, prefix: str = "") -> Iterator[OutputFile]:
        self._visited.add(files.resolved(source.folder))
        foreign = named_like_any(source)
        foreign.update(filter(None, (kind.marker for kind in all_formats())))
        for name, found in source.listing.items():
            relative = prefix + name
            if relative in self._own or NOT_PART_OF_IT.fullmatch(name):
                continue
            if not found.is_folder:
                if (
                    name in foreign
                    or _OTHER_WEIGHTS.fullmatch(name)
                    or _is_earlier_result(source, name)
                ):
                    self._left_out[relative] = "a file of another checkpoint"
                else:
                    yield _copy(relative, source.path(name))
            elif files.resolved(source.path(name)) in self._visited:
                continue
            elif relative not in self._own_folders and is_other_checkpoint(source.child(name)):
                self._left_out[relative + "/"] = "a file of another checkpoint"
            else:
                yield from self.folder(source.child(name), relative + "/")
