"""The forms in which accelerate, and so the Hugging Face Trainer, saves and loads an FSDP run."""

from typing import NamedTuple

from reshard._core.checkpoint import Checkpoint, Kind, Place, dotted
from reshard._edits.adapters.names import as_peft_saves
from reshard._formats.common.trees import nest_like_trainer
from reshard._formats.contract import Target
from reshard._formats.dcp.read import INDEX
from reshard._formats.dcp.whole_files import WHOLE_MODEL

_MODEL_FOLDER = "pytorch_model_fsdp_0"
_FOLDERS = {"model": _MODEL_FOLDER, "optimizer": "optimizer_0"}


class Forms(NamedTuple):
    """A script loads only the form of its own `state_dict_type`."""

    whole: bool = False
    sharded: bool = False
    joint_index: bool = False
    """Whether an index above the two sharded folders lets `dcp.load` take them as one."""

    @property
    def trait(self) -> str:
        return "both" if self.whole and self.sharded else "whole" if self.whole else "sharded"


_ALL = Forms(whole=True, sharded=True, joint_index=True)


def forms_of(checkpoint: Checkpoint) -> Forms:
    names = checkpoint.source.files
    is_sharded = f"{_MODEL_FOLDER}/{INDEX}" in names
    return Forms(WHOLE_MODEL in names, is_sharded, is_sharded and INDEX in names)


def suits_hf_trainer(target: Target) -> bool:
    return any(forms_of(target.like)) if target.like else not target.consumers.choose("trainer", "")


def forms_to_write(checkpoint: Checkpoint, target: Target) -> Forms:
    """Follow --like or the source, and write all forms where neither says which the script has."""
    if target.like is not None:
        return forms_of(target.like)
    if not suits_hf_trainer(target):
        return Forms()
    own = forms_of(checkpoint) if target.has_format_of(checkpoint) else Forms()
    if own.sharded or (own.whole and not target.is_format_asked):
        return own
    has_state = bool(checkpoint.of_kind(Kind.OPTIMIZER))
    return _ALL if target.is_for_hf_trainer or (own.whole and has_state) else Forms()


def in_containers(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Put the entries under `model` and `optimizer`, and leave out any that belong in neither."""
    placed = checkpoint if target.keeps_containers(checkpoint) else nest_like_trainer(checkpoint)
    paths = {name: placed.nesting.place_of(entry).path for name, entry in placed.entries.items()}
    outside = (name for name, path in paths.items() if not path or path[0] not in _FOLDERS)
    return placed.without(dict.fromkeys(outside, "accelerate loads only a model and an optimizer"))


def in_folders(placed: Checkpoint) -> Checkpoint:
    """Give each entry its sharded folder. There an adapter has peft's names."""
    entries = []
    for entry in placed.entries.values():
        path = placed.nesting.place_of(entry).path or ()
        if entry.kind is Kind.WEIGHT:
            path = (*path[:-1], as_peft_saves(str(path[-1])))
        entries.append(entry._replace(place=Place(dotted(path), path, _FOLDERS[str(path[0])])))
    return placed.with_entries(entries)
