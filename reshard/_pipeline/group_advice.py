"""What a job says of groups: how to get one, and why one will not do."""

import shlex
from collections.abc import Iterable, Sequence

from reshard._containers.pickles.inert import Record
from reshard._core.checkpoint import Checkpoint, Tree, dotted
from reshard._core.errors import ConversionError, some_of
from reshard._core.globs import match_globs
from reshard._edits.selection import Selection
from reshard._formats.common.tensor_groups import (
    TensorGroup,
    copied_module,
    groups_of,
)


def option_for(group: TensorGroup) -> str:
    return f"--include {shlex.quote(group.glob)}"


def require_names(source: Checkpoint, chosen: Iterable[TensorGroup]) -> None:
    """Refuse to give a model tensors whose names were never recorded."""
    for group in chosen:
        if group.why_unnamed:
            raise ConversionError(
                f"{source.path} stores {group.name} as {group.why_unnamed}, so nothing says "
                f"which weight {next(iter(group.members))} is. Name each with --rules, or pass "
                "--names keep for the tensors as they are."
            )


def note_other_groups(result: Checkpoint, source: Checkpoint, selection: Selection) -> Checkpoint:
    """Say how to get each group that the result lacks, unless the user has chosen."""
    if selection.has_globs or not result.log.dropped:
        return result
    dropped, left = result.log.dropped, []
    for group in groups_of(source):
        first = next(iter(group.members.values()))
        is_in_value = first.name not in source.entries and group.steps[0] in dropped
        if not group.is_among_weights and (first.name in dropped or is_in_value):
            left.append(group)
    if not left:
        return result
    which = "another group" if len(left) == 1 else f"{len(left):,} other groups"
    return result.note(f"The source has {which} of tensors. {_ways_to(left)}".removesuffix("."))


def ways_to_groups(source: Checkpoint) -> str:
    """Advise a job that found no weights."""
    groups = [group for group in groups_of(source) if not group.is_among_weights]
    if not groups:
        _refuse_pickled(source.entries, source)
    return f"It has {some_of(g.name for g in groups)}. {_ways_to(groups)}" if groups else ""


def _ways_to(groups: Iterable[TensorGroup]) -> str:
    options = [option_for(group) for group in groups if group.steps]
    if len(options) == 1:
        return f"{options[0]} takes it as the model."
    return f"To take one as the model, pass one of {some_of(options, 6)}." if options else ""


def _refuse_pickled(names: Iterable[str], source: Checkpoint) -> None:
    """Refuse a value that is a pickled module, as Ultralytics saves its model and EMA."""
    for entry in filter(None, map(source.entries.get, names)):
        root = entry.content.root if isinstance(entry.content, Tree) else None
        if isinstance(root, Record) and "_modules" in root.fields:
            raise ConversionError(
                f"{source.path} has {entry.name} as a whole {root.origin} object, "
                "not as a state dict. Save its state_dict() instead."
            )


def require_matches(
    globs: Sequence[str], source: Checkpoint, groups: Sequence[TensorGroup]
) -> None:
    held = (entry.name for group in groups for entry in group.members.values())
    parameters = (entry.parameter for entry in source.entries.values() if entry.parameter)
    try:
        match_globs(globs, {*source.entries, *held, *parameters}, "--include")
    except ConversionError as error:
        _refuse_pickled((glob.removesuffix(".*") for glob in globs), source)
        others = [option_for(group) for group in groups if group.steps]
        hint = f"Its groups are taken by {some_of(others, 6)}." if others else ""
        raise ConversionError(str(error), hint=hint) from None


def warn_of_lacking(result: Checkpoint, group: TensorGroup, model: TensorGroup) -> Checkpoint:
    """Warn of an average that has only the trained parameters."""
    copied = copied_module(group.members, model.members) if group.is_average else {}
    held = {model.members[copied[name]].content for name in group.members if name in copied}
    lacking = [own for own, name in copied.items() if model.members[name].content not in held]
    if not lacking:
        return result
    return result.warn(
        f"{group.name} lacks the model's {some_of(lacking)}, as an average may lack buffers and "
        "frozen weights. Load the model first, and then the result with strict=False."
    )


def warn_of_container(
    source: Checkpoint, selection: Selection, groups: Sequence[TensorGroup]
) -> Checkpoint:
    """Warn where `model.*` may mean the container, but is also the start of some names in it."""
    glob = f"{dotted(source.nesting.weights)}.*"
    if len(groups) < 2 or not source.nesting.weights or glob not in selection.include:
        return source
    missed = [name for name in source.weight_shapes() if not selection.includes(name)]
    if not missed:
        return source
    return source.warn(
        f"--include {shlex.quote(glob)} goes by the model's own names, and so leaves out "
        f"{some_of(missed)}. The whole model needs no --include."
    )
