"""Fitting a checkpoint to the weights, ties and groups of a --like that DeepSpeed saved."""

from collections.abc import Sequence
from dataclasses import replace

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._core.optimizer import STEP, Group, OptimizerInfo
from reshard._edits.template import fit_to_template
from reshard._formats.deepspeed.native import ordering
from reshard._formats.deepspeed.native.runs import Run
from reshard._formats.deepspeed.native.weights import Weights, members_of, never_updated
from reshard._optimizer import groups
from reshard._optimizer.checks import refusal
from reshard._optimizer.slots import slots_of, state_entry, swap_entries

_HYPERPARAMETERS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "momentum")


def fit_to_like(
    checkpoint: Checkpoint, info: OptimizerInfo, like: Checkpoint, run: Run
) -> tuple[Checkpoint, OptimizerInfo]:
    """Take the weights and groups of --like. It may be from before the first step."""
    if run.is_model_parallel:
        raise ConversionError(
            f"{like.folder} was saved with pipeline or tensor parallelism, and reshard writes "
            "DeepSpeed's own files only for data parallelism. Write --to deepspeed-universal."
        )
    template = ordering.script_groups(run, like)
    trained = members_of(template)
    if not trained:
        raise ConversionError(
            f"--like {like.folder} does not say which weights are in which optimizer group. Pass "
            "one with its optimizer files, from after the first step."
        )
    checkpoint = _with_weights_of(like, _with_ties_of(like, checkpoint, run))
    checkpoint = _with_state_for(like, checkpoint, trained, members_of(info.groups))
    if not slots_of(checkpoint):
        return checkpoint, OptimizerInfo(None, template)
    if len(template) == 1 < len(info.groups):
        info = groups.as_one_group(info, checkpoint, like.folder)
    own = [Group(_hyperparameters(group), group.parameters) for group in info.groups]
    template = tuple(Group({k: v for k, v in s.items() if k != STEP}, m) for s, m in template)
    return checkpoint, groups.group_like(info._replace(groups=tuple(own)), template, like.folder)


def _hyperparameters(group: Group) -> dict[str, object]:
    """Leave out the switches, which belong to the class of the script's optimizer."""
    return {key: value for key, value in group.settings.items() if key in _HYPERPARAMETERS}


def _with_weights_of(like: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
    weights = checkpoint.with_entries(checkpoint.of_kind(Kind.WEIGHT))
    shapes = like.with_entries(e._replace(shards=()) for e in like.of_kind(Kind.WEIGHT))
    fitted = fit_to_template(weights, shapes, "model").with_model(config=checkpoint.config)
    rest = [entry for entry in checkpoint.entries.values() if entry.kind is not Kind.WEIGHT]
    casts: dict[Node, Node] = {}  # Tied weights stay one node.
    tied = [
        entry._replace(content=casts.setdefault(weights.entries[name].tensor, entry.tensor))
        for name, entry in fitted.entries.items()
    ]
    return swap_entries(fitted, new=[*tied, *rest])


def _with_ties_of(like: Checkpoint, checkpoint: Checkpoint, run: Run) -> Checkpoint:
    slots, entries = slots_of(checkpoint), checkpoint.entries
    for alias, first in Weights(replace(like, optimizer=run.origin.optimizer)).tied.items():
        if alias in slots and first in slots:
            raise ConversionError(
                f"{like.folder} ties {alias} to {first}, but the source trained them apart."
            )
        if (
            entries.keys() >= {alias, first}
            and entries[alias].content is not entries[first].content
        ):
            tied = entries[alias]._replace(content=entries[first].content)
            checkpoint = swap_entries(checkpoint, new=[tied]).warn(
                f"{like.folder} ties {alias} to {first}, and so it gets that one's values."
            )
    return checkpoint


def _with_state_for(
    like: Checkpoint, checkpoint: Checkpoint, trained: Sequence[str], listed: Sequence[str]
) -> Checkpoint:
    """Give state to what --like has `trained`. `listed` is what the source's optimizer had."""
    expected = list(slots_of(like)) or trained  # At stage 0, a group may list frozen weights.
    checkpoint = _with_zeros_for(checkpoint, never_updated(checkpoint, expected, set(listed)))
    slots = slots_of(checkpoint)
    if lacking := [n for n in expected if n not in (slots or checkpoint.entries)]:
        raise refusal(f"{like.folder} trains {some_of(lacking)}, whose state the source lacks.")
    _require_same_slots(like, checkpoint)
    unwanted = (entry for name in slots.keys() - set(expected) for entry in slots[name].values())
    return checkpoint.without({e.name: "the --like checkpoint does not train it" for e in unwanted})


def _with_zeros_for(checkpoint: Checkpoint, names: Sequence[str]) -> Checkpoint:
    if not names:
        return checkpoint
    shapes, slots = checkpoint.weight_shapes(), next(iter(slots_of(checkpoint).values()))
    zeros = (state_entry(n, slot, ops.zeros(FLOAT32, shapes[n])) for n in names for slot in slots)
    return swap_entries(checkpoint, new=zeros).warn(
        f"The source's optimizer never updated {some_of(names)}, so their state starts at zero."
    )


def _require_same_slots(like: Checkpoint, checkpoint: Checkpoint) -> None:
    theirs, ours = (
        sorted({s for own in slots_of(c).values() for s in own}) for c in (like, checkpoint)
    )
    if theirs and ours and theirs != ours:
        raise refusal(
            f"The optimizer of {like.folder} keeps {', '.join(theirs)}, and the source's "
            f"{', '.join(ours)}."
        )
