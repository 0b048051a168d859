"""Opening the training state in the Trainer's folder, for a job that wants more than weights.

Any other job takes such a folder for the Hugging Face model that it also is.
"""

from dataclasses import replace
from typing import Any

from reshard._containers.pickles.inert import Tensor
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._edits.adapters.names import as_peft_saves
from reshard._edits.selection import Selection
from reshard._formats.common.keys import classify, strip_wrappers
from reshard._formats.common.positions import member_lists, names_by_position
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.unreadable import report_unreadable_weights
from reshard._formats.contract import Source, Target
from reshard._formats.dcp.whole_files import (
    WHOLE_MODEL,
    WHOLE_OPTIMIZER,
    items_under,
    load_optimizer,
    read_whole,
)
from reshard._formats.hf_trainer.runs import (
    OPTIMIZERS,
    SIGNS,
    STATE,
    folder_of,
    holds,
    is_resumable,
)
from reshard._formats.registry import all_formats, format_of
from reshard._optimizer.checks import refusal
from reshard._optimizer.slots import slots_of
from reshard._storage.reader import Reader

_DEEPSPEEDS_STEP = r"global_step\d+/.*_states\.pt"


def with_training_state(
    opened: Checkpoint, reader: Reader, keeps_format: bool = False, is_required: bool = False
) -> Checkpoint:
    """Add the optimizer's file to a model, or go over to the weights that belong to it.

    State that cannot be named is an error if it `is_required`, and else a warning.
    """
    folder = folder_of(opened, reader)
    if folder is None or opened.of_kind(Kind.OPTIMIZER) or not format_of(opened).is_plain:
        return opened
    if opened.source.owns_folder and holds(folder, WHOLE_MODEL) and not keeps_format:
        return _with_live_names(_whole_state(opened, folder))
    file = next((name for name in OPTIMIZERS if holds(folder, name)), None)
    if opened.source.problems:
        return opened
    if file is None:
        doubt = None if keeps_format else _unmarked_state(folder)
    elif result := _with_optimizer_file(opened, folder, file):
        return _with_live_names(result)
    else:
        doubt = (
            f"{folder.path(file)} does not say which of the model's weights its state belongs to, "
            "and their order and shapes do not prove it."
        )
    return _without_state(opened, doubt, is_required) if doubt else opened


def _without_state(model: Checkpoint, doubt: str, is_required: bool) -> Checkpoint:
    if is_required:
        raise refusal(doubt)
    return model.warn(f"{doubt} The optimizer's state is left out.")


def is_taken_unasked(opened: Checkpoint, target: Target) -> bool:
    """Whether a job without --state takes the state beside a model.

    The folder of one GPU or of DDP mostly serves as a finished model, unless the Trainer goes on.
    """
    if target.default_state == "model":
        return False
    folder = folder_of(opened, target.reader)
    return is_resumable(target) or (folder is not None and holds(folder, WHOLE_OPTIMIZER))


def with_adapter_names(checkpoint: Checkpoint, reader: Reader) -> Checkpoint:
    """Name an adapter in the Trainer's sharded folders as its optimizer does."""
    is_fsdp = format_of(checkpoint).suits_hf_trainer and folder_of(checkpoint, reader)
    return _with_live_names(checkpoint) if is_fsdp else checkpoint


def _unmarked_state(folder: Source) -> str | None:
    """Tell of DeepSpeed's state beside a model, which is found only through its marker."""
    found = folder.matching(_DEEPSPEEDS_STEP) if holds(folder, *SIGNS) else []
    if not found:
        return None
    step = found[0].partition("/")[0]
    return (
        f"{folder.path('latest')} is missing or does not name {step}. For DeepSpeed's state, "
        f"pass {folder.path(step)}."
    )


def _whole_state(merged: Checkpoint, folder: Source) -> Checkpoint:
    """Read what FSDP resumes from. The model beside it may be rounded, and has the saved names."""
    kind = next(kind for kind in all_formats() if kind.suits_hf_trainer)
    whole, beside = kind.claim(read_whole(SourceFiles(folder))), merged.source
    whole = report_unreadable_weights(whole, Selection("all"))
    whole = whole.with_source(
        problems=(*whole.source.problems, *beside.problems),
        config_folders=beside.config_folders,
        below_src=beside.below_src,
    )
    return whole.with_model(config=merged.config).note(
        *merged.log.notes, f"Taking the weights of {WHOLE_MODEL}, to which the state belongs"
    )


def _with_live_names(checkpoint: Checkpoint) -> Checkpoint:
    """Give weights that peft saved the model's own names, under which the optimizer has them."""
    entries = checkpoint.entries
    live = {as_peft_saves(name): name for name in slots_of(checkpoint) if name not in entries}
    if not live.keys() & entries.keys():
        return checkpoint
    return checkpoint.with_entries(e._replace(name=live.get(n, n)) for n, e in entries.items())


def _with_optimizer_file(model: Checkpoint, folder: Source, file: str) -> Checkpoint | None:
    source_files = SourceFiles(folder)
    root = source_files.parsed(file, load_optimizer)
    if root is None and not holds(folder, *SIGNS):
        return None  # Any other trainer may save what it likes under that name.
    if root is None:
        damage = source_files.checkpoint((), model.nesting).source.problems
        return model.with_source(problems=damage)
    if (named := _named(root, model, folder)) is None:
        return None
    entries, nesting = classify(items_under("optimizer", named, file))
    nesting = model.nesting._replace(optimizer=nesting.optimizer, flat_optimizer=None)
    state = [e if e.kind is Kind.OPTIMIZER else e._replace(kind=Kind.OTHER) for e in entries]
    result = replace(model.with_entries([*model.entries.values(), *state]), nesting=nesting)
    return result.with_source(files={**model.source.files, **source_files.sizes})


def _named(root: dict[str, Any], model: Checkpoint, folder: Source) -> dict[str, Any] | None:
    """Give an optimizer's state dict by name, as FSDP saves it. None if any name is in doubt."""
    state = root["state"]
    if not state or not all(type(key) is str for key in state):
        # Only the Trainer's groups are known to follow the model's order.
        return _named_by_position(root, model) if holds(folder, STATE) else None
    spellings = ({name, as_peft_saves(name)} for name in map(strip_wrappers, state))
    return root if all(own & model.entries.keys() for own in spellings) else None


def _named_by_position(root: dict[str, Any], model: Checkpoint) -> dict[str, Any] | None:
    state, groups = root["state"], root.get("param_groups")
    lists = member_lists(groups)
    if not state or not groups or lists is None:
        return None
    names = _names_of_positions(lists, state, model)
    if names is None or names.keys() != {at for members in lists for at in members}:
        return None
    return {
        "state": {names[at]: slots for at, slots in state.items()},
        "param_groups": [{**g, "params": [names[at] for at in g["params"]]} for g in groups],
    }


def _names_of_positions(
    lists: list[list[int]], state: dict[Any, Any], model: Checkpoint
) -> dict[int, str] | None:
    from reshard._formats.common.buffers import buffer_names
    from reshard._formats.verl.order import parameter_order

    order, is_sure = parameter_order(model)
    if not is_sure or (model.config and "auto_map" in model.config.values):
        return None
    shapes = {}
    for at, slots in state.items():
        values = slots.values() if isinstance(slots, dict) else ()
        own = {v.node.shape for v in values if isinstance(v, Tensor) and v.node.shape}
        if len(own) != 1:
            return None
        [shapes[at]] = own
    buffers = buffer_names(model)
    parameters = {name: model.entries[name].tensor for name in order if name not in buffers}
    return names_by_position(lists, shapes, parameters, lambda one, other: False)
