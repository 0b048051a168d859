"""What becomes of sparse, meta, quantized and other tensors that reshard cannot read.

Each is an other value. It stops only a job that takes it as a weight or as optimizer state.
"""

from collections.abc import Iterator

from reshard._containers.pickles.inert import Record
from reshard._containers.special_tensors import described, is_special, special_tensor, within
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Tree
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, Problem
from reshard._edits.selection import Selection


class UnreadableWeight(Tree):
    """The content of an other value that lies among the weights, and has a weight's name."""

    __slots__ = ()


def report_unreadable_weights(checkpoint: Checkpoint, selection: Selection) -> Checkpoint:
    """Record a problem if the job would take one as a weight, so that none is lost in silence."""
    taken = dict(_taken(checkpoint, selection)) if selection.state != "optimizer" else {}
    if not taken:
        return checkpoint
    name, *others = taken
    kind = described(taken[name])
    way_out = ", or leave it out with --exclude" if name in checkpoint.entries else ""
    problem = Problem(
        f"{checkpoint.path}: {name} is {kind.noun}, {kind.why}. {kind.remedy}{way_out}.",
        affected=tuple(taken) if others else (),
    )
    return checkpoint.with_source(problems=(problem, *checkpoint.source.problems))


def _taken(checkpoint: Checkpoint, selection: Selection) -> Iterator[tuple[str, Record]]:
    for entry in checkpoint.of_kind(Kind.OTHER):
        content, key = entry.content, entry.place and entry.place.key
        if not isinstance(content, Tree) or entry.is_extra_state or selection.excludes(entry.name):
            continue
        if selection.include:  # It may name a group, which then is the model.
            is_weight = isinstance(content, UnreadableWeight)
            for name, tensor in within(content.root, entry.name):
                if selection.includes(name, *([entry.name, key] if is_weight else [])):
                    yield entry.name if is_weight else name, tensor
        elif (found := special_tensor(content.root)) and _is_in_model(entry, checkpoint):
            yield entry.name, found


def _is_in_model(entry: Entry, checkpoint: Checkpoint) -> bool:
    """A checkpoint's only group becomes its model after the entries have been classified."""
    container, path = checkpoint.nesting.weights, (entry.place and entry.place.path) or ()
    is_inside = bool(container) and path[:-1] == container
    return is_inside or isinstance(entry.content, UnreadableWeight)


def settle_unreadable(selected: Checkpoint, source: Checkpoint, selection: Selection) -> Checkpoint:
    """Refuse those that the job would need the values of, and say why the others are left out."""
    reasons = {}
    for entry in source.entries.values():
        if not isinstance(content := entry.content, Tree):
            continue
        is_selected = entry.name in selected.entries
        if isinstance(content, UnreadableWeight):
            if is_selected:  # --include spares all values that are no tensors.
                reasons[entry.name] = "not matched by --include"
        elif is_special(content.root):
            kind = described(content.root)
            if is_selected and (entry.kind is Kind.OPTIMIZER or kind.is_part):
                raise ConversionError(
                    f"{source.path}: {entry.place.key if entry.place else entry.name} is "
                    f"{kind.noun}, {kind.why}. {WEIGHTS_ALONE}"
                )
            if not is_selected and not selection.excludes(entry.name, entry.parameter):
                reasons[entry.name] = f"{kind.noun} outside the model"
    return selected.without(reasons)
