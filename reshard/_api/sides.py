"""What `verify` compares of two checkpoints, and what it must say that it did not."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from reshard._api.options import Options
from reshard._api.pipeline import edited
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.globs import GlobSet
from reshard._edits.selection import select_state
from reshard._formats.digests import DIGESTS_ALONE
from reshard._formats.side_files import files_of_other_weights
from reshard._formats.side_tensors import container_of, side_tensors
from reshard._storage.reader import Reader

LABELS = ("SRC", "OTHER")
_SUBJECTS = {Kind.WEIGHT: "weights", Kind.OPTIMIZER: "optimizer state"}


class Sides(NamedTuple):
    checkpoints: list[Checkpoint]
    """The source with the options applied, and the other side filtered alike."""
    not_compared: dict[str, str]


def sides_of(source: Checkpoint, other: Checkpoint, options: Options, reader: Reader) -> Sides:
    source = replace(source, config=source.config or other.config)
    state = options.state or _shared_state(source, other)
    beside = _side_tensors(source, other, options), _side_tensors(other, source, options)

    def source_with(chosen: Options) -> Checkpoint:
        result = edited(source, chosen, state, reader, twin=other, also=beside[0])
        return _without_side_tensors(result, source, beside[0])

    ours = source_with(options)
    theirs = _without_side_tensors(select_state(other, state, beside[1]), other, beside[1])
    included, excluded = GlobSet(options.include), GlobSet(options.exclude)

    def is_selected(entry: Entry) -> bool:
        names = entry.name, entry.parameter
        is_included = not options.include or included.match(*names)
        return bool(is_included) and not excluded.match(*names)

    if options.include or options.exclude:
        everything = source_with(replace(options, include=(), exclude=())).entries
        theirs = theirs.without(
            {
                name: "filtered"
                for name, entry in theirs.entries.items()
                if not (name in ours.entries if name in everything else is_selected(entry))
            }
        )
    not_compared: dict[str, str] = {}
    for label, opened, partner, compared in zip(
        LABELS, (source, other), (other, source), beside, strict=True
    ):
        entries = filter(is_selected, opened.entries.values())
        not_compared |= _passed_over(entries, opened, partner, state, compared, label)
        for name in files_of_other_weights(opened, reader):
            not_compared[name] = f"a file of other weights in {label}"
    return Sides([_with_notes(ours, source, other, options, state), theirs], not_compared)


def _shared_state(source: Checkpoint, other: Checkpoint) -> str:
    if not all(any(e.is_tensor for e in side.of_kind(Kind.OPTIMIZER)) for side in (source, other)):
        return "model"
    return "all" if other.of_kind(Kind.WEIGHT) else "optimizer"


def _side_tensors(side: Checkpoint, partner: Checkpoint, options: Options) -> set[str]:
    """Those to compare: by default, the ones in a container that the partner has too."""
    own = side_tensors(side)
    if options.state == "all" and DIGESTS_ALONE not in partner.extras:
        return {entry.name for entry in own}
    shared = {container_of(entry) for entry in side_tensors(partner)} if not options.state else ()
    # A file from elsewhere may have them among its weights.
    weights = _weight_names(partner) - _weight_names(side)
    return {e.name for e in own if e.name in weights or container_of(e) in shared}


def _weight_names(checkpoint: Checkpoint) -> set[str]:
    return {weight.name for weight in checkpoint.of_kind(Kind.WEIGHT)}


def _without_side_tensors(result: Checkpoint, opened: Checkpoint, kept: set[str]) -> Checkpoint:
    unwanted = {entry.name for entry in side_tensors(opened)} - kept
    return result.without(
        {
            entry.name: "not compared"
            for entry in result.of_kind(Kind.OTHER)
            if unwanted.intersection(result.origins.get(entry.name, (entry.name,)))
        }
    )


def _passed_over(
    entries: Iterable[Entry],
    side: Checkpoint,
    partner: Checkpoint,
    state: str,
    beside: set[str],
    label: str,
) -> dict[str, str]:
    learned = {entry.name for entry in side_tensors(side)}
    skipped = {"model": Kind.OPTIMIZER, "optimizer": Kind.WEIGHT}.get(state)
    reasons = {}
    if skipped is not None:
        why = f"with --state {state}" if partner.of_kind(skipped) else f"which only {label} has"
        reasons[skipped] = f"{_SUBJECTS[skipped]}, {why}"
    found = {}
    for entry in entries:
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


def _with_notes(
    result: Checkpoint, source: Checkpoint, other: Checkpoint, options: Options, state: str
) -> Checkpoint:
    holders = [
        label
        for label, side in zip(LABELS, (source, other), strict=True)
        if side.of_kind(Kind.OPTIMIZER)
    ]
    if options.state is None and state == "model" and len(holders) == 1:
        return result.note(
            f"The optimizer state was not compared, since only {holders[0]} has it. With --state "
            "all, that is a difference"
        )
    return result
