"""Writing one model, under the file names that its library looks for."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard._containers.json_files import json_bytes
from reshard._containers.safetensors import safetensors_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.facts import ModelConfig
from reshard._core.grouping import group_by, groups_within
from reshard._core.output import OutputFile, copied_file
from reshard._edits.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from reshard._edits.quantization import packed_weights
from reshard._formats.common.headers import REMARKS_KEY, USUAL
from reshard._formats.common.libraries import Library, library_for, library_of, variant_of
from reshard._formats.common.parts import bare_name, is_index, is_part
from reshard._formats.common.side_tensors import drop_other_values
from reshard._formats.contract import USUAL_SHARD_SIZE, Target, Written
from reshard._storage import files

_NAMED_IN_CONFIG = "transformers_weights"


class _Name(NamedTuple):
    stem: str = "model"
    variant: str = ""
    whole_for: str = ""
    """The library that needs a single file, if one does."""

    @property
    def whole(self) -> str:
        return f"{self.stem}{self._variant}.safetensors"

    @property
    def index_file(self) -> str:
        return f"{self.stem}.safetensors.index{self._variant}.json"

    def part(self, number: int, total: int) -> str:
        return f"{self.stem}{self._variant}-{number:05d}-of-{total:05d}.safetensors"

    @property
    def _variant(self) -> str:
        return f".{self.variant}" if self.variant else ""


def write_model(checkpoint: Checkpoint, target: Target) -> Written:
    checkpoint = drop_other_values(checkpoint, target.format, "safetensors files")
    entries = checkpoint.tensors()
    header = {**USUAL, **target.header}
    if target.remarks:
        header[REMARKS_KEY] = target.remarks

    def file(name: str, group: Sequence[Entry], commits: bool = False) -> OutputFile:
        return safetensors_file(name, {e.name: e.tensor for e in group}, header, commits)

    if target.file is not None:
        return Written([file(target.file, entries, commits=True)], checkpoint)
    if settings := checkpoint.model.adapter_config:
        return Written([_settings_file(settings), file(ADAPTER_WEIGHTS, entries, True)], checkpoint)
    name, groups = _name_for(checkpoint, target), _groups(entries, checkpoint, target)
    if name.variant:
        checkpoint = checkpoint.note(f"The files keep their variant, {name.variant}")
    checkpoint = _warn_of_lost_name(checkpoint, name)
    if name.whole_for and len(groups) > 1:
        checkpoint = checkpoint.note(f"Writing one file, as {name.whole_for} needs it")
    if name.whole_for or len(groups) <= 1:
        outputs = [file(name.whole, entries, commits=True)]
    else:
        outputs = [file(name.part(n, len(groups)), group) for n, group in enumerate(groups, 1)]
        outputs.append(_index(name.index_file, outputs, checkpoint))
    return Written(outputs, _pointing_to(outputs[-1].name, checkpoint))


def _settings_file(settings: ModelConfig) -> OutputFile:
    if settings.path is None or settings.edited:
        return OutputFile(ADAPTER_CONFIG, json_bytes(settings.values))
    return copied_file(ADAPTER_CONFIG, settings.path, files.file_size(settings.path) or 0)


def _index(name: str, parts: Sequence[OutputFile], checkpoint: Checkpoint) -> OutputFile:
    index = {
        "metadata": {
            "total_parameters": sum(e.tensor.box.volume for e in checkpoint.of_kind(Kind.WEIGHT)),
            "total_size": sum(entry.tensor.nbytes for entry in checkpoint.tensors()),
        },
        "weight_map": dict(sorted((p.name, part.name) for part in parts for p in part.payloads)),
    }
    return OutputFile(name, json_bytes(index), commits=True)


def _name_for(checkpoint: Checkpoint, target: Target) -> _Name:
    """Keep the name that a library knows the model by. Any other model gets transformers'."""
    stored = (target.like or checkpoint).source.model_file
    if library := _library_to_load(checkpoint, stored, target):
        variant = "" if target.merging and library.takes_renamed else variant_of(stored)
        name = _Name(library.saved_as, variant, "" if library.takes_parts else library.name)
    else:
        name = _Name(bare_name(stored)) if _keeps_own_name(checkpoint, target) else _Name()
    if _may_need_one_file(checkpoint) and target.max_shard_size == USUAL_SHARD_SIZE:
        return name._replace(whole_for=name.whole_for or "the source's library")
    return name


def _library_to_load(checkpoint: Checkpoint, stored: str, target: Target) -> Library | None:
    """Go by the file's name, or by the config where that name is a common one or there is none."""
    named, described = library_of(stored), library_for(checkpoint.config)
    if named is None or not named.takes_renamed:
        return named or described
    is_renamed = checkpoint.model.given_naming is not None and target.like is None
    return described or (None if is_renamed else named)


def _may_need_one_file(checkpoint: Checkpoint) -> bool:
    """Whether an unknown library had it whole, and so may know no parts."""
    stored = checkpoint.source.model_file
    is_unknown = checkpoint.model.is_of_other_library and not library_for(checkpoint.config)
    return is_unknown and not (is_index(stored) or is_part(stored))


def _keeps_own_name(checkpoint: Checkpoint, target: Target) -> bool:
    """Whether a folder of no known library is to come out as its own program would load it."""
    source = checkpoint.source
    if not source.owns_folder or ".safetensors" not in source.model_file:
        return False
    if checkpoint.model.is_of_other_library:
        return True
    return not (target.merging or target.is_format_asked or checkpoint.model.given_naming)


def _warn_of_lost_name(checkpoint: Checkpoint, name: _Name) -> Checkpoint:
    stored = checkpoint.source.model_file
    is_known = library_of(stored) or library_for(checkpoint.config) or ".safetensors" in stored
    if is_known or not checkpoint.model.is_of_other_library or not stored:
        return checkpoint
    return checkpoint.warn(
        f"The folder's own library may look for {stored}, and not for {name.whole}. `reshard "
        "convert` with no --to keeps that name and format."
    )


def _groups(entries: Sequence[Entry], checkpoint: Checkpoint, target: Target) -> list[list[Entry]]:
    if target.like is None:
        if sum(entry.tensor.nbytes for entry in entries) <= target.max_shard_size:
            return [list(entries)]
        # A loader that goes file by file needs all the parts of a packed weight at once.
        owners = {
            part: own.codes for own in packed_weights(checkpoint).values() for part in own.parts
        }
        units = group_by(entries, lambda entry: owners.get(entry.name, entry.name)).values()
        groups = groups_within(
            target.max_shard_size, units, lambda own: sum(e.tensor.nbytes for e in own)
        )
        return [[entry for unit in group for entry in unit] for group in groups]
    stored: dict[str, list[Entry]] = {}
    for entry in entries:
        stored.setdefault(entry.shards[0].file, []).append(entry)
    return [stored[file] for file in sorted(stored)]


def _pointing_to(file: str, checkpoint: Checkpoint) -> Checkpoint:
    """Correct a config that tells transformers which file to load."""
    config = checkpoint.config
    if config is None or config.values.get(_NAMED_IN_CONFIG) in (None, file):
        return checkpoint
    values = {**config.values, _NAMED_IN_CONFIG: file}
    return checkpoint.with_model(config=config._replace(values=values, edited=True))
