"""The files around a checkpoint's tensors: config, tokenizer, and what a trainer saved."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import some_of
from reshard._core.output import OutputFile
from reshard._edits.quantization import quantized_weights, stated_method
from reshard._formats.common.libraries import library_of
from reshard._formats.common.model_files import MANIFESTS, is_model_name, listed_folders, lone_files
from reshard._formats.contract import AdapterRecord, Source, Target, Written
from reshard._formats.folders.config_files import (
    QUANTIZER_FILES,
    WITH_CONFIG,
    config_files,
    goes_with_config,
    has_tokenizer,
    module_files,
)
from reshard._formats.folders.configs import CONFIG
from reshard._formats.folders.copying import copy_folder, copy_of, folders_of
from reshard._formats.registry import all_formats, format_of
from reshard._storage import files
from reshard._storage.reader import Reader

_TRAINER_FILES = (
    r"trainer_state\.(json|bin)|training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin|pdparams)",
    r"rng_state(_\d+)?\.pth|run_config\.yaml|params\.json|adapter_config\.json",
    r"(latest_)?train_state\.pt|lora_train_meta\.json|pytorch_model_fsdp\.bin",
)
_OF_OTHER_WEIGHTS = "a file of other weights"


class SideFiles(NamedTuple):
    files: list[OutputFile]
    left_out: dict[str, str]


def side_files(written: Written, source: Checkpoint, target: Target) -> SideFiles:
    """Choose what to copy: the model's own files and, within one format, all in its folder."""
    checkpoint, own = written.checkpoint, {file.name for file in written.files}
    left_out = dict.fromkeys(checkpoint.source.trainer_files, "only its own trainer reads it")
    copies = {} if target.file else _model_copies(written, target, left_out)
    if checkpoint.source.owns_folder and format_of(source).is_plain and source.source.ranks == 1:
        _add_belongings(copies, written, source, target, left_out)
    elif target.file is None:
        _add_trainers_folder(copies, written, target, left_out)
    if target.file is None and checkpoint.model.tuned_files is not None:
        from reshard._formats.folders.tuned_files import put_tuned_files  # Few jobs need it.

        put_tuned_files(copies, checkpoint.model.tuned_files, left_out)
    for name in _false_quantizer_files(copies, checkpoint, source):
        del copies[name]
        left_out[name] = "a quantizer's settings, but the weights are plain"
    beside = [replace(file, name=name) for name, file in copies.items() if name not in own]
    return SideFiles(beside, _really_lost(left_out, copies, written, target))


def _really_lost(
    left_out: dict[str, str], copies: Collection[str], written: Written, target: Target
) -> dict[str, str]:
    """Add the weights that the job did not use, and take out what the result has after all."""
    own = {file.name for file in written.files}
    carried = {name.removeprefix(f"{written.inner}/") for name in (*own, *copies)}
    unused = _unused_weights(written.checkpoint, target)
    lost = {name: why for name, why in unused.items() if name not in carried} | left_out
    there = {*own, *(f"{folder}/" for folder in folders_of(copies))}
    return {name: why for name, why in lost.items() if files.join(written.inner, name) not in there}


def _false_quantizer_files(
    names: Iterable[str], result: Checkpoint, source: Checkpoint
) -> list[str]:
    """Find the files by which a loader would take plain weights for quantized ones."""
    found = [name for name in names if "/" not in name and re.fullmatch(QUANTIZER_FILES, name)]
    if not found or quantized_weights(result) or stated_method(result) is not None:
        return []
    was_quantized = quantized_weights(source) or stated_method(source) is not None
    return found if was_quantized or source.model.tuned_files is not None else []


def _model_copies(
    written: Written, target: Target, left_out: dict[str, str]
) -> dict[str, OutputFile]:
    """Return the config and what goes with it, each by its path in the destination."""
    checkpoint, copies = written.checkpoint, dict[str, OutputFile]()
    if checkpoint.config is not None:
        own = target.format.config_folder
        folder = written.config_folder or (own and files.join(written.inner, own))
        found = list(config_files(checkpoint.config, checkpoint.model, target, left_out))
        if checkpoint.config.path is not None:
            beside = Source(files.parent(checkpoint.config.path), target.reader)
            found += module_files(
                beside, beside.folder in checkpoint.source.config_folders, left_out
            )
        copies |= {files.join(folder, file.name): file for file in found}
    if target.format.holds_live_model and checkpoint.source.owns_folder:
        for path, record in adapter_records(checkpoint).items():
            copies[files.join(written.inner, record.file)] = copy_of(record.file, path)
    library = library_of(_entry_point(written))
    for name in library.settings if library and checkpoint.source.model_file else ():
        if files.file_size(path := files.join(checkpoint.folder, name)) is not None:
            copies[name] = copy_of(name, path)
    return copies


def _entry_point(written: Written) -> str:
    return next((files.basename(file.name) for file in written.files if file.commits), "")


def _add_belongings(
    copies: dict[str, OutputFile],
    written: Written,
    source: Checkpoint,
    target: Target,
    left_out: dict[str, str],
) -> None:
    """Add the rest of a finished model's folder if the result is one too, and else name it."""
    is_same = target.has_format_of(source) and not target.merging
    found, reasons = _belongings(copies.values(), written, source, target, not is_same)
    found = [file for file in found if file.name not in left_out]
    if target.file is not None:  # Whoever names a file expects no tokenizer, but all the weights.
        left_out |= {f.name: _OF_OTHER_WEIGHTS for f in found if is_model_name(f.name)}
        return
    has_place = (is_same or target.format.is_merged) and not written.checkpoint.model.adapter_config
    has_its_tokenizer = has_tokenizer(copies.values())
    for file in [file for file in found if file.name not in copies]:
        if has_its_tokenizer and goes_with_config(file.name):
            reasons[file.name] = "the folder of the config has a tokenizer of its own"
        elif has_place:
            copies[file.name] = file
        else:
            reasons[file.name] = "a file of the model's folder, for which the result has no place"
    left_out |= reasons


def _belongings(
    copied: Iterable[OutputFile],
    written: Written,
    source: Checkpoint,
    target: Target,
    merging: bool,
) -> tuple[list[OutputFile], dict[str, str]]:
    """List what else belongs to the model, and the reason for each thing that does not."""
    from reshard._formats.folders.belongings import Belongings

    folder, reasons = Source(source.folder, target.reader), dict[str, str]()
    rules = Belongings(source, _entry_point(written), folder, merging)
    paths = [*(file.copy_of for file in copied), source.config and source.config.path]
    used = {path.removeprefix(f"{folder.folder}/") for path in paths if path}
    read = {*source.source.files, *used}
    return list(copy_folder(folder, read, target.destination, reasons, rules.why_left)), reasons


def _add_trainers_folder(
    copies: dict[str, OutputFile], written: Written, target: Target, left_out: dict[str, str]
) -> None:
    checkpoint, source = written.checkpoint, written.checkpoint.source
    keeps_folder = target.has_format_of(checkpoint) and not source.trainer_files
    if not target.merging and keeps_folder and source.owns_folder:
        own_folder = Source(checkpoint.folder, target.reader)
        for file in copy_folder(own_folder, source.files, target.destination, left_out):
            if file.name not in copies:
                copies.setdefault(files.join(written.inner, file.name), file)


def _unused_weights(checkpoint: Checkpoint, target: Target) -> dict[str, str]:
    """Name the other weights in a checkpoint's folder, and the training state beside that."""
    paths = {
        files.join(checkpoint.folder, name): _OF_OTHER_WEIGHTS
        for name in files_of_other_weights(checkpoint, target.reader)
    }
    paths |= dict.fromkeys(checkpoint.source.passed_over, "training state beside the model")
    return {
        path.removeprefix(f"{checkpoint.folder}/"): why
        for path, why in paths.items()
        if files.resolved(path) != files.resolved(target.destination)
    }


def note_copied_weights(
    result: Checkpoint, beside: Iterable[OutputFile], target: Target, is_mean: bool
) -> Checkpoint:
    """Say that the options did not apply to the sub-models that come along."""
    # A trainer's own files may have any name, so in its folder only a library's names count.
    is_weights = is_model_name if target.format.is_plain else library_of
    copied = [f.name for f in beside if is_weights(files.basename(f.name))]
    if not copied:
        return result
    if is_mean:
        return result.warn(
            f"These weights are copied from {result.folder}, not averaged: {some_of(copied, 8)}. "
            "If the run trained one, average that file of each source onto its copy, with "
            "--names keep --overwrite."
        )
    return result.note(f"Copying further weights as they are: {some_of(copied, 8)}")


def adapter_records(checkpoint: Checkpoint) -> dict[str, AdapterRecord]:
    """Find any trainer's record of a LoRA run in a checkpoint's folder, by its path."""
    records = (kind.adapter_record for kind in all_formats() if kind.adapter_record)
    found = {files.join(checkpoint.folder, record.file): record for record in records}
    return {path: record for path, record in found.items() if files.file_size(path) is not None}


def files_of_other_weights(checkpoint: Checkpoint, reader: Reader) -> list[str]:
    """List the weights in a checkpoint's folder that it does not use, like `mm_projector.bin`."""
    if not checkpoint.source.owns_folder or not checkpoint.source.files:
        return []
    folder = Source(checkpoint.folder, reader)
    places = "", *(listed_folders(folder) if checkpoint.source.model_file else ())
    names = (files.join(at, name) for at in places for name in lone_files(folder.child(at)))
    return [name for name in names if name not in checkpoint.source.files]


def stale_side_files(folder: Source, inner: str) -> list[str]:
    """List the files in a destination that a program would take to describe the weights there."""
    patterns = [*WITH_CONFIG, *_TRAINER_FILES, *map(re.escape, (CONFIG, *MANIFESTS))]
    places = dict.fromkeys(["", *(kind.config_folder for kind in all_formats()), inner])
    stale: set[str] = set()
    for place, pattern in product(places, patterns):
        if not place or place in folder.listing:
            stale.update(files.join(place, name) for name in folder.child(place).matching(pattern))
    return sorted(stale)
