"""Making the group of tensors that --include names the model."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from glob import escape
from math import prod
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, dotted
from reshard._core.errors import ConversionError, some_of
from reshard._core.globs import GlobSet, match_globs
from reshard._edits.selection import Selection
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.tensor_groups import (
    TensorGroup,
    as_model,
    common_start,
    copied_module,
    groups_of,
    with_containers,
)

_NOT_MATCHED = "not matched by --include"
_WILDCARD = re.compile(r"[*?[]")


class Choice(NamedTuple):
    """A source and a selection, after the globs have chosen among the groups."""

    source: Checkpoint
    selection: Selection
    """What is left of the globs, in the names that `source` has now."""
    groups: Sequence[TensorGroup] = ()
    """Those that have become the model."""
    names: Mapping[str, str] = {}
    """The name that each of their entries has now."""

    def renamed(self, glob: str) -> str:
        """Let a glob of the result's names start with the group's, as those of the source do."""
        if len(self.groups) != 1 or any(map(GlobSet([glob]).match, self.names.values())):
            return glob
        return glob.removeprefix(f"{self.groups[0].name}.")


def option_for(group: TensorGroup) -> str:
    return f"--include {shlex.quote(group.glob)}"


def choose_groups(source: Checkpoint, selection: Selection, spelled: Sequence[str]) -> Choice:
    """Follow --include into the groups. They keep a prefix that other options have `spelled`."""
    if not selection.include:
        return Choice(source, selection)
    source = _as_globs_spell_it(source, selection.include)
    groups = groups_of(source)
    _require_matches(selection.include, source, groups)
    chosen, takes_weights = _named_groups(selection.include, source, groups)
    source = _warn_of_container(source, selection, groups)
    if not chosen:
        return Choice(source, selection)
    if takes_weights:
        return _beside_weights(source, selection, chosen)
    keeps_prefix = any(key.startswith(f"{g.name}.") for key in spelled for g in chosen)
    members = _members_of(chosen, keeps_prefix)
    names = {entry.name: name for name, entry in members.items()}
    result = as_model(_without_rest(source, members, chosen, selection), members)
    result = result.note(f"Taking {some_of(g.name for g in chosen)} as the model")
    if len(chosen) == 1 and not groups[0].steps:
        result = _warn_of_lacking(result, chosen[0], groups[0])
    return Choice(result, _in_new_names(selection, source, result, names), chosen, names)


def choose_alike(other: Checkpoint, choice: Choice) -> Checkpoint:
    """Take the same groups of the checkpoint that the source is compared with, if it has them."""
    if not choice.groups:
        return other
    views = (other, with_containers(other))
    found = [(view, _same_groups(view, choice)) for view in views]
    view, same = max(found, key=lambda pair: len(pair[1]))
    if not same:
        return other
    members = {choice.names.get(e.name, name): e for name, e in _members_of(same).items()}
    result = as_model(_without_rest(view, members, same, Selection("all")), members)
    return result.derived(result.entries.values(), {n: [e.name] for n, e in members.items()})


def _same_groups(other: Checkpoint, choice: Choice) -> list[TensorGroup]:
    """Find them also in a flat file, where only the source's names show their prefixes."""
    stored = choice.names.keys() - choice.names.values() or choice.names.keys()
    wanted = {(group.name, group.slot) for group in choice.groups}
    prefixes = [name for name, _ in wanted] if stored & other.weight_shapes().keys() else []
    return [group for group in groups_of(other, prefixes) if (group.name, group.slot) in wanted]


def require_names(choice: Choice) -> None:
    """Refuse to give a model tensors whose names were never recorded."""
    for group in choice.groups:
        if group.why_unnamed:
            raise ConversionError(
                f"{choice.source.path} stores {group.name} as {group.why_unnamed}, so nothing says "
                f"which weight {next(iter(group.members))} is. Name each with --rules, or pass "
                "--names keep for the tensors as they are."
            )


def with_averages_aside(source: Checkpoint, reference: Checkpoint | None) -> Checkpoint:
    """Turn an average among the weights into tensors beside the model, unless both have it so."""
    groups = groups_of(source)
    if len(groups) < 2 or groups[0].steps:
        return source
    aside: dict[str, Entry] = {}
    for group in groups[1:]:
        is_copy = group.is_among_weights and copied_module(group.members, groups[0].members)
        if is_copy and any(own.is_average and own.steps[0] == group.steps[0] for own in groups):
            aside |= {e.name: e for e in (*group.members.values(), *group.counters)}
    if not aside or (reference and aside.keys() & reference.weight_shapes().keys()):
        return source
    entries = source.entries.values()
    return source.with_entries(
        e._replace(kind=Kind.OTHER) if e.name in aside else e for e in entries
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
    return f"It has {some_of(g.name for g in groups)}. {_ways_to(groups)}" if groups else ""


def _ways_to(groups: Iterable[TensorGroup]) -> str:
    options = [option_for(group) for group in groups if group.steps]
    if len(options) == 1:
        return f"{options[0]} takes it as the model."
    return f"To take one as the model, pass one of {some_of(options, 6)}." if options else ""


def _as_globs_spell_it(source: Checkpoint, globs: Sequence[str]) -> Checkpoint:
    """Put the model's container before its names, if a glob such as `state_dict.*` needs that."""
    patterns, weights = GlobSet(globs), source.of_kind(Kind.WEIGHT)
    by_name = patterns.match(*(weight.name for weight in weights))
    if len(by_name) == len(globs):
        return source
    contained = with_containers(source)
    return contained if patterns.match(*contained.weight_shapes()) - by_name else source


def _require_matches(
    globs: Sequence[str], source: Checkpoint, groups: Sequence[TensorGroup]
) -> None:
    held = (entry.name for group in groups for entry in group.members.values())
    parameters = (entry.parameter for entry in source.entries.values() if entry.parameter)
    try:
        match_globs(globs, {*source.entries, *held, *parameters}, "--include")
    except ConversionError as error:
        others = [option_for(group) for group in groups if group.steps]
        hint = f"Its groups are taken by {some_of(others, 6)}." if others else ""
        raise ConversionError(str(error), hint=hint) from None


def _named_groups(
    globs: Sequence[str], source: Checkpoint, groups: Sequence[TensorGroup]
) -> tuple[list[TensorGroup], bool]:
    """Give the groups that the globs choose, and whether any glob just picks among the weights."""
    owners = {e.name: at for at, g in enumerate(groups) if g.steps for e in g.members.values()}
    weights, patterns = source.weight_shapes(), GlobSet(globs)
    hits: dict[int, list[str]] = {}
    for name in weights.keys() | owners.keys():
        for position in patterns.match(name):
            hits.setdefault(position, []).append(name)
    chosen, takes_weights = set[int](), False
    for position, names in hits.items():
        reached = {owners[name] for name in names if name in owners}
        if not weights.keys().isdisjoint(names):
            reached = _spelled_in(globs[position], reached, groups, names, weights)
        takes_weights |= not reached
        chosen |= {at for at in reached if not groups[at].is_online} or reached
    return [groups[at] for at in sorted(chosen)], takes_weights


def _spelled_in(
    glob: str,
    reached: set[int],
    groups: Sequence[TensorGroup],
    names: Collection[str],
    weights: Mapping[str, Shape],
) -> set[int]:
    """Give the groups of weights that a glob starts with, if it takes no more than counters too."""
    start = _WILDCARD.split(glob)[0]
    own = {at for at in reached if groups[at].is_among_weights}
    inside = {entry.name for at in own for entry in groups[at].members.values()}
    takes_more = any(prod(weights.get(name, ())) > 1 for name in names if name not in inside)
    is_spelled = all(start.startswith(groups[at].steps[0]) for at in own)
    return own if is_spelled and not takes_more else set()


def _members_of(groups: Sequence[TensorGroup], keeps_prefix: bool = False) -> dict[str, Entry]:
    """Name the tensors of one model. Several groups are its modules, and keep their names."""
    if keeps_prefix or len({group.slot for group in groups}) > 1:
        return {strip_wrappers(e.name): e for group in groups for e in group.members.values()}
    if len(groups) == 1:
        return dict(groups[0].members)
    depth = len(common_start([group.steps for group in groups]))
    return {
        strip_wrappers(entry.name.removeprefix(f"{dotted(group.steps[:depth])}.")): entry
        for group in groups
        for entry in group.members.values()
    }


def _without_rest(
    source: Checkpoint,
    members: Mapping[str, Entry],
    chosen: Sequence[TensorGroup],
    selection: Selection,
) -> Checkpoint:
    """Leave out the tensors that are neither the new model, nor its state, nor in its wrapper."""
    kept = {entry.name for entry in members.values()}
    counters = {entry.name for group in chosen for entry in group.counters}
    entries, reasons = [], {}
    for entry in source.entries.values():
        is_own = entry.name in kept or (entry.kind is Kind.OPTIMIZER and entry.parameter in kept)
        is_matched = selection.includes(entry.name) if selection.include else False
        is_setting = not (entry.is_tensor or entry.parameter)
        if is_own or is_matched or is_setting or entry.name in counters:
            entries.append(entry)
        elif entry.kind is Kind.WEIGHT:  # The new model may have the same names.
            key = source.nesting.place_of(entry).key
            reasons[key] = "replaced by the chosen group's" if key in members else _NOT_MATCHED
        else:
            reasons[entry.name] = _NOT_MATCHED
    return source.without(reasons).with_entries(entries)


def _in_new_names(
    selection: Selection, source: Checkpoint, result: Checkpoint, names: Mapping[str, str]
) -> Selection:
    """Say the same with the new names. A whole group is a whole model, and needs no glob."""
    taken = [new for old, new in names.items() if selection.includes(old)]
    known = {*source.entries, *names, *result.entries}
    excluded = match_globs(selection.exclude, known, "--exclude")
    left = [new for old, new in names.items() if old in excluded or new in excluded]
    left += (name for name in result.entries.keys() & excluded if name not in names.values())
    include = taken if len(taken) < len(names) else ()
    return replace(selection, include=tuple(map(escape, include)), exclude=tuple(map(escape, left)))


def _beside_weights(
    source: Checkpoint, selection: Selection, chosen: Sequence[TensorGroup]
) -> Choice:
    """Take groups along with the model, each under its own prefix."""
    added = [e for group in chosen if not group.is_among_weights for e in group.members.values()]
    if selection.state == "model" and source.config is None:
        added = [entry._replace(kind=Kind.WEIGHT, parameter=None, slot=None) for entry in added]
    source = source.with_entries([*source.entries.values(), *added])
    also = {*selection.also, *(e.name for group in chosen for e in group.members.values())}
    return Choice(source, replace(selection, also=also))


def _warn_of_lacking(result: Checkpoint, group: TensorGroup, model: TensorGroup) -> Checkpoint:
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


def _warn_of_container(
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
