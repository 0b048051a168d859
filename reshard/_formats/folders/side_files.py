"""The files around a checkpoint's tensors: config, tokenizer, and what a trainer saved."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from reshard._containers import numpy_pickles, torch_save
from reshard._containers.json_files import json_bytes, nested_items
from reshard._core.checkpoint import Checkpoint
from reshard._core.facts import ModelConfig, ModelInfo
from reshard._core.output import OutputFile, copied_file
from reshard._core.spans import Span
from reshard._formats.common.single_files import WHOLE_TORCH_FILE
from reshard._formats.contract import AdapterRecord, Source, Target, Written
from reshard._formats.folders.configs import CONFIG
from reshard._formats.folders.diagnosis import is_lfs_pointer
from reshard._formats.folders.discovery import detect_format, is_stream, lone_files, markers
from reshard._formats.folders.saves import named_like_any
from reshard._formats.registry import all_formats
from reshard._storage import files
from reshard._storage.reader import Reader

_VOCABULARY_FILES = (
    r"tekken\.json",
    r"(?!\._).*tokenizer.*\.(json|model|txt|tiktoken)(\.v\d\w*)?|(?!\._).*\.(tiktoken|spm)",
    r"vocab.*\.(json|txt|bpe)|merges\.txt|bpe\.codes|(spiece|spm|sentencepiece.*|tiktoken)\.model",
)
_MODEL_FILES = (
    *_VOCABULARY_FILES,
    r"generation_config\.json|(special_tokens_map|added_tokens|normalizer)\.json|(?!\._).*\.jinja",
    r"chat_template\.json|(?!\._).*processor_config\.json|.*quant.*_config\.json",
    r"(configuration|modeling|tokenization|\w*processing|feature_extraction|generation)_\w+\.py",
    r"additional_chat_templates/.*\.jinja",
)
_TRAINER_FILES = (
    r"trainer_state\.(json|bin)|training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin|pdparams)",
    r"rng_state(_\d+)?\.pth|run_config\.yaml|params\.json|adapter_config\.json",
    r"(latest_)?train_state\.pt|lora_train_meta\.json|pytorch_model_fsdp\.bin",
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
    """Choose what to copy: the model's own files and, within one format, all in its folder."""
    checkpoint, own = written.checkpoint, {file.name for file in written.files}
    beside = files_of_other_weights(checkpoint, target.reader)
    left_out = {
        name: "a file of other weights"
        for name in beside
        if files.resolved(files.join(checkpoint.folder, name)) != files.resolved(destination)
    }
    left_out |= dict.fromkeys(checkpoint.source.trainer_files, "only its own trainer reads it")
    if target.file is not None:
        return SideFiles([], left_out)
    copies = _copies(written, target, destination, left_out)
    within = {name.removeprefix(f"{written.inner}/") for name in own}
    kept = within | {files.basename(name) for name in copies}.intersection(beside)
    lost = {name: why for name, why in left_out.items() if name not in kept}
    return SideFiles([replace(f, name=name) for name, f in copies.items() if name not in own], lost)


def _copies(
    written: Written, target: Target, destination: str, left_out: dict[str, str]
) -> dict[str, OutputFile]:
    """Return each file by its path in the destination, and add the rest to `left_out`."""
    checkpoint, copies = written.checkpoint, {}
    if checkpoint.config is not None:
        own = target.format.config_folder
        folder = written.config_folder or (own and files.join(written.inner, own))
        for file in _model_files(checkpoint.config, checkpoint.model, target, left_out):
            copies[files.join(folder, file.name)] = file
    if target.format.holds_live_model and checkpoint.source.owns_folder:
        for path, record in adapter_records(checkpoint).items():
            copies[files.join(written.inner, record.file)] = _copy(record.file, path)
    keeps_folder = target.has_format_of(checkpoint) and not checkpoint.source.trainer_files
    if not target.merging and keeps_folder and checkpoint.source.owns_folder:
        own_folder = Source(checkpoint.folder, target.reader)
        for file in copy_folder(own_folder, checkpoint.source.files, destination, left_out):
            if file.name not in copies:
                copies.setdefault(files.join(written.inner, file.name), file)
    return copies


def adapter_records(checkpoint: Checkpoint) -> dict[str, AdapterRecord]:
    """Find any trainer's record of a LoRA run in a checkpoint's folder, by its path."""
    records = (kind.adapter_record for kind in all_formats() if kind.adapter_record)
    found = {files.join(checkpoint.folder, record.file): record for record in records}
    return {path: record for path, record in found.items() if files.file_size(path) is not None}


def files_of_other_weights(checkpoint: Checkpoint, reader: Reader) -> list[str]:
    """List the weights in a checkpoint's folder that it does not use, like `mm_projector.bin`."""
    if not checkpoint.source.owns_folder or not checkpoint.source.files:
        return []
    names = lone_files(Source(checkpoint.folder, reader))
    return [name for name in names if name not in checkpoint.source.files]


def stale_side_files(folder: Source, inner: str) -> list[str]:
    """List the files in a destination that a program would take to describe the weights there."""
    patterns = [*_MODEL_FILES, *_TRAINER_FILES, re.escape(CONFIG)]
    places = dict.fromkeys(["", *(kind.config_folder for kind in all_formats()), inner])
    stale: set[str] = set()
    for place, pattern in product(places, patterns):
        if not place or place in folder.listing:
            stale.update(files.join(place, name) for name in folder.child(place).matching(pattern))
    return sorted(stale)


def is_other_checkpoint(folder: Source) -> bool:
    """Whether a folder within a checkpoint's own is a checkpoint, or a run with its marker."""
    return bool(
        detect_format(folder)
        or any(marker in folder.listing for marker in markers())
        or is_stream(folder)
        or (WHOLE_TORCH_FILE in folder.listing and _is_earlier_result(folder, WHOLE_TORCH_FILE))
    )


def _is_earlier_result(folder: Source, name: str) -> bool:
    """Whether reshard wrote this file. A trainer's own have such names too, and are copied."""
    if not name.endswith((".pt", ".pth", ".bin", ".pdparams")) or not folder.listing[name].size:
        return False
    window = folder.reader.window(Span(folder.path(name), 0, folder.listing[name].size))
    return torch_save.is_own_file(window) or numpy_pickles.is_own_file(window)


def has_tokenizer(beside: Iterable[OutputFile]) -> bool:
    return any(re.fullmatch(own, file.name) for file in beside for own in _VOCABULARY_FILES)


def _model_files(
    config: ModelConfig, model: ModelInfo, target: Target, left_out: dict[str, str]
) -> Iterator[OutputFile]:
    # transformers takes no byte-order mark, and no UTF-16.
    if config.path and not config.edited and _PLAIN_JSON.match(files.small_content(config.path, 2)):
        yield _copy(CONFIG, config.path)
    else:
        yield OutputFile(CONFIG, json_bytes(config.values))
    folder = files.parent(config.path) if config.path else model.tokenizer_folder
    if folder is None:
        return
    beside = Source(folder, target.reader)
    names = {name for pattern in _MODEL_FILES for name in beside.matching(pattern)}
    for name in set(files.names_in(beside.folder)) - beside.listing.keys():
        if any(re.fullmatch(pattern, name) for pattern in _MODEL_FILES):
            left_out[name] = f"{name} is a link to a missing file"
    for name in sorted(names | _model_code(beside, [*names, *_modules_named(config)])):
        copy = _copy(name, beside.path(name))
        if copy.size < _LONGEST_POINTER and is_lfs_pointer(beside.path(name), beside.reader):
            left_out[name] = f"{name} is only a git-lfs pointer"
        else:
            yield copy


def _modules_named(config: ModelConfig) -> list[str]:
    """List the files of the model's own code, which `auto_map` names as `module.Class`."""
    classes = [v for _, v in nested_items(config.values.get("auto_map")) if isinstance(v, str)]
    return [f"{module}.py" for name in classes for module in re.findall(r"(\w+)\.\w+", name)]


def _model_code(folder: Source, names: Iterable[str]) -> set[str]:
    """Find the Python files among `names`, and all that they import from the folder."""
    pending, found = [name for name in names if name.endswith(".py")], set()
    while pending:
        module = pending.pop()
        if module in folder.listing and module not in found:
            found.add(module)
            if 0 < (size := folder.listing[module].size) <= _LONGEST_MODULE:
                code = folder.reader.open(folder.path(module)).read(0, size)
                pending += (f"{(a or b).decode()}.py" for a, b in _RELATIVE_IMPORT.findall(code))
    return found


def _copy(name: str, path: str) -> OutputFile:
    return copied_file(name, path, files.file_size(path) or 0)


def copy_folder(
    folder: Source, read: Collection[str], destination: str, left_out: dict[str, str]
) -> Iterator[OutputFile]:
    """Plan a copy of all but the files that were `read`. Other checkpoints go to `left_out`."""
    return _FolderCopier(read, files.resolved(destination), left_out).copy(folder)


class _FolderCopier:
    """Lists what lies in a checkpoint's folder, apart from its own files and any other's."""

    def __init__(self, own: Collection[str], destination: str, left_out: dict[str, str]) -> None:
        self._own, self._left_out = own, left_out
        self._own_folders = {n[: at.start()] for n in self._own for at in re.finditer("/", n)}
        self._visited = {destination}

    def copy(self, source: Source, prefix: str = "") -> Iterator[OutputFile]:
        self._visited.add(files.resolved(source.folder))
        foreign = {*named_like_any(source), *markers()}
        for name, found in source.listing.items():
            relative = prefix + name
            if relative in self._own or NOT_PART_OF_IT.fullmatch(name):
                continue
            if not found.is_folder:
                is_foreign = name in foreign or _OTHER_WEIGHTS.fullmatch(name)
                if is_foreign or _is_earlier_result(source, name):
                    self._left_out[relative] = "a file of another checkpoint"
                else:
                    yield _copy(relative, source.path(name))
            elif files.resolved(source.path(name)) in self._visited:
                continue
            elif relative not in self._own_folders and is_other_checkpoint(source.child(name)):
                self._left_out[relative + "/"] = "a file of another checkpoint"
            else:
                yield from self.copy(source.child(name), relative + "/")
