"""What `verify` compares of two checkpoints, and what it must say that it did not."""

from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._edits.selection import Selection, select_state
from reshard._formats.common.side_tensors import container_of, side_tensors
from reshard._formats.folders.side_files import files_of_other_weights
from reshard._formats.hf_trainer.runs import unread_optimizers
from reshard._pipeline.goal import Job
from reshard._pipeline.steps import apply_edits
from reshard._verify.digests import lists_everything

LABELS = ("SRC", "OTHER")
_SUBJECTS = {Kind.WEIGHT: "weights", Kind.OPTIMIZER: "optimizer state"}


class Sides(NamedTuple):
    checkpoints: list[Checkpoint]
    """The source with the options applied, and the other side filtered alike."""
    not_compared: dict[str, str]


def sides_of(job: Job, other: Checkpoint) -> Sides:
    source, selection = job.source, job.goal.selection
    beside = _side_tensors(source, other, selection), _side_tensors(other, source, selection)

    def edit_source(**changes: Any) -> Checkpoint:
        result = apply_edits(job.selecting(also=beside[0], **changes))
        return _without_side_tensors(result, source, beside[0])

    ours = edit_source()
    theirs = select_state(other, selection.state, beside[1])
    theirs = _without_side_tensors(theirs, other, beside[1])
    if selection.has_globs:  # They match the source's names, which the edits may have changed.
        everything = edit_source(include=(), exclude=()).entries
        passing = {name for name, entry in theirs.entries.items() if selection.passes_globs(entry)}
        kept = (passing - everything.keys()) | (ours.entries.keys() & everything)
        theirs = theirs.without({name: "filtered" for name in theirs.entries if name not in kept})
    not_compared: dict[str, str] = {}
    for label, opened, partner, compared in zip(
        LABELS, (source, other), (other, source), beside, strict=True
    ):
        not_compared |= _passed_over(opened, partner, selection, compared, label)
        for name in files_of_other_weights(opened, job.reader):
            not_compared[name] = f"a file of other weights in {label}"
        for name in unread_optimizers(opened, job.reader):
            not_compared[name] = f"optimizer state in {label}"
    return Sides([_note_lone_state(ours, source, other, selection), theirs], not_compared)


def shared_state(source: Checkpoint, other: Checkpoint) -> str:
    """Give the --state to compare by default: what both sides have."""
    if not all(any(e.is_tensor for e in side.of_kind(Kind.OPTIMIZER)) for side in (source, other)):
        return "model"
    return "all" if other.of_kind(Kind.WEIGHT) else "optimizer"


def _side_tensors(side: Checkpoint, partner: Checkpoint, selection: Selection) -> set[str]:
    """Name the side tensors to compare: by default, those in a container that both have."""
    own = side_tensors(side)
    if selection.is_state_asked and selection.state == "all" and lists_everything(partner):
        return {entry.name for entry in own}
    shared = () if selection.is_state_asked else set(map(container_of, side_tensors(partner)))
    # A file from elsewhere may have them among its weights.
    weights = partner.weight_shapes().keys() - side.weight_shapes().keys()
    return {e.name for e in own if e.name in weights or container_of(e) in shared}


def _without_side_tensors(result: Checkpoint, opened: Checkpoint, kept: set[str]) -> Checkpoint:
    unwanted = {entry.name for entry in side_tensors(opened)} - kept
    return result.without(
        {
            entry.name: "not compared"
            for entry in result.of_kind(Kind.OTHER)
            if unwanted.intersection(result.log.origins.get(entry.name, (entry.name,)))
        }
    )


def _passed_over(
    side: Checkpoint, partner: Checkpoint, selection: Selection, beside: set[str], label: str
) -> dict[str, str]:
    state, learned = selection.state, {entry.name for entry in side_tensors(side)}
    skipped = {"model": Kind.OPTIMIZER, "optimizer": Kind.WEIGHT}.get(state)
    reasons = {}
    if skipped is not None:
        why = f"with --state {state}" if partner.of_kind(skipped) else f"which only {label} has"
        reasons[skipped] = f"{_SUBJECTS[skipped]}, {why}"
    found = {}
    for entry in filter(selection.passes_globs, side.entries.values()):
        if entry.kind in reasons:
            found[entry.name] = reasons[entry.kind]
        elif entry.name in learned:
            if entry.name not in beside:
                found[entry.name] = f"tensors beside the model in {label}"
        elif entry.kind is Kind.OTHER:
            found[entry.name] = "other values, which have no digests"
        elif not entry.is_tensor:
            found[entry.name] = "optimizer state that is no tensor"
    return found


def _note_lone_state(
    result: Checkpoint, source: Checkpoint, other: Checkpoint, selection: Selection
) -> Checkpoint:
    holders = [
        label
        for label, side in zip(LABELS, (source, other), strict=True)
        if side.of_kind(Kind.OPTIMIZER)
    ]
    if not selection.is_state_asked and selection.state == "model" and len(holders) == 1:
        return result.note(
            f"The optimizer state was not compared, since only {holders[0]} has it. With --state "
            "all, that is a difference"
        )
    return result
