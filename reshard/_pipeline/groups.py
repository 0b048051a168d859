"""Making the group of tensors that --include names the model."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from glob import escape
from math import prod
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import some_of
from reshard._core.globs import GlobSet, match_globs
from reshard._edits.selection import Selection, select_names
from reshard._formats.common.group_models import as_model, members_of, with_containers
from reshard._formats.common.side_tensors import side_tensors
from reshard._formats.common.tensor_groups import (
    TensorGroup,
    copied_module,
    groups_of,
)
from reshard._pipeline.architectures import try_reading
from reshard._pipeline.group_advice import require_matches, warn_of_container, warn_of_lacking

_NOT_MATCHED = "not matched by --include"
_WILDCARD = Regex(r"[*?[]")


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


def choose_groups(source: Checkpoint, selection: Selection, spelled: Sequence[str]) -> Choice:
    """Follow --include into the groups. They keep a prefix that other options have `spelled`."""
    selection = replace(
        selection,
        include=_with_optimizers(selection.include, source),
        exclude=_by_own_names(_with_optimizers(selection.exclude, source), source),
    )
    if not selection.include:
        return Choice(source, selection)
    source = _as_globs_spell_it(source, selection.include)
    groups = groups_of(source)
    require_matches(selection.include, source, groups)
    chosen, takes_weights = _named_groups(selection.include, source, groups)
    source = warn_of_container(source, selection, groups)
    if not (chosen or takes_weights) and selection.state == "model":  # Nothing would be left.
        chosen, _ = _named_groups(selection.include, source, groups_of(source, takes_any=True))
        if not chosen:
            named = filter(selection.includes, (entry.name for entry in side_tensors(source)))
            selection = replace(selection, also={*selection.also, *named})
    if not chosen:
        return Choice(source, selection)
    if takes_weights:
        return _beside_weights(source, selection, chosen)
    return _take(source, selection, chosen, groups[:1], spelled)


def _take(
    source: Checkpoint,
    selection: Selection,
    chosen: Sequence[TensorGroup],
    first: Sequence[TensorGroup],
    spelled: Sequence[str],
) -> Choice:
    """Make the chosen groups the model. The `first` group, if there is one, may be the old one."""
    keeps_prefix = any(key.startswith(f"{g.name}.") for key in spelled for g in chosen)
    members = members_of(chosen, keeps_prefix)
    known, source = source, _without_holders(source, members.values())
    names = {entry.name: name for name, entry in members.items()}
    result = as_model(_without_rest(source, members, chosen, selection), members)
    result = _without_others_extra_state(result)
    result = result.note(f"Taking {some_of(g.name for g in chosen)} as the model")
    if len(chosen) == 1 and first and not first[0].steps:
        result = warn_of_lacking(result, chosen[0], first[0])
    return Choice(result, _in_new_names(selection, known, result, names), chosen, names)


def choose_alike(other: Checkpoint, choice: Choice) -> Checkpoint:
    """Take the same groups of the checkpoint that the source is compared with, if it has them."""
    if not choice.groups:
        return other
    views = (other, with_containers(other))
    found = [(view, _same_groups(view, choice)) for view in views]
    view, same = max(found, key=lambda pair: len(pair[1]))
    if not same:
        return other
    members = {choice.names.get(e.name, name): e for name, e in members_of(same).items()}
    result = as_model(_without_rest(view, members, same, Selection("all")), members)
    return result.derived(result.entries.values(), {n: [e.name] for n, e in members.items()})


def with_chosen_copy(choice: Choice, other: Checkpoint) -> Choice:
    """Apply the globs at once, if only what they leave is the model whose names `other` has."""
    source, selection = choice.source, choice.selection
    if not selection.has_globs or source.config is None:
        return choice
    if not source.entries.keys().isdisjoint(other.weight_shapes()) or try_reading(source):
        return choice
    selected = select_names(source, selection)
    if try_reading(selected) is None:
        return choice
    return choice._replace(source=selected, selection=replace(selection, include=(), exclude=()))


def _same_groups(other: Checkpoint, choice: Choice) -> list[TensorGroup]:
    """Find them also in a flat file, where only the source's names show their prefixes."""
    stored = choice.names.keys() - choice.names.values() or choice.names.keys()
    wanted = {(group.name, group.slot) for group in choice.groups}
    prefixes = [name for name, _ in wanted] if stored & other.weight_shapes().keys() else []
    return [
        group
        for group in groups_of(other, prefixes, takes_any=True)
        if (group.name, group.slot) in wanted
    ]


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


def _as_globs_spell_it(source: Checkpoint, globs: Sequence[str]) -> Checkpoint:
    """Put the model's container before its names, if a glob such as `state_dict.*` needs that."""
    patterns, weights = GlobSet(globs), source.of_kind(Kind.WEIGHT)
    by_name = patterns.match(*(weight.name for weight in weights))
    if len(by_name) == len(globs):
        return source
    contained = with_containers(source)
    return contained if patterns.match(*contained.weight_shapes()) - by_name else source


def _by_own_names(globs: Sequence[str], source: Checkpoint) -> tuple[str, ...]:
    """Replace each glob that matches only the whole keys of weights by the names of those."""
    unused = set(range(len(globs))) - GlobSet(globs).match(*source.entries) if globs else set()
    spelled: list[str] = []
    for position, glob in enumerate(globs):
        weights = source.of_kind(Kind.WEIGHT) if position in unused else []
        keys = {source.nesting.place_of(weight).key: weight.name for weight in weights}
        spelled += [escape(keys[key]) for key in fnmatch.filter(keys, glob)] or [glob]
    return tuple(spelled)


def _with_optimizers(globs: Sequence[str], source: Checkpoint) -> tuple[str, ...]:
    """Add the state of each optimizer that a glob names by its container, as `optim.*` does."""
    states: dict[str, list[str]] = {}
    for entry in source.of_kind(Kind.OPTIMIZER) if globs else []:
        container, is_inside, _ = source.nesting.place_of(entry).key.partition(".state.")
        if is_inside:
            states.setdefault(f"{container}.", []).append(entry.name)
    patterns = GlobSet(globs)
    named = [container for container in states if patterns.match(container)]
    weights = source.of_kind(Kind.WEIGHT) if named else []
    wide = patterns.match(*(n for e in weights for n in (e.name, source.nesting.place_of(e).key)))
    added = (states[container] for container in named if patterns.match(container) - wide)
    return (*globs, *(escape(name) for names in added for name in names))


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


def _without_others_extra_state(result: Checkpoint) -> Checkpoint:
    from reshard._formats.common.extra_state import paths_in_model

    own = paths_in_model(result)
    others = (e.name for e in result.entries.values() if e.is_extra_state and e.name not in own)
    return result.without(dict.fromkeys(others, _NOT_MATCHED))


def _without_holders(source: Checkpoint, members: Iterable[Entry]) -> Checkpoint:
    """Leave out the whole values that these tensors were taken out of."""
    inner = tuple(entry.name for entry in members if entry.name not in source.entries)
    values = (entry.name for entry in source.of_kind(Kind.OTHER) if inner)
    holders = (name for name in values if any(own.startswith(f"{name}.") for own in inner))
    return source.without(dict.fromkeys(holders, "what else the chosen group's container holds"))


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
