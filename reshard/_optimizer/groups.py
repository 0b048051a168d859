"""Hyperparameter groups, as the weights in them are renamed, fused, split and left out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, some_of
from reshard._core.optimizer import MOMENTS, Group, OptimizerInfo
from reshard._optimizer.checks import refusal
from reshard._optimizer.slots import MAXIMUM, slots_of

_COMMON = {"maximize": False, "foreach": None, "differentiable": False, "fused": None}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
_ADAM_SWITCHES = {"amsgrad": False, "capturable": False, "decoupled_weight_decay": True, **_COMMON}
_SGD = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.0}
_SGD_SWITCHES = {"dampening": 0, "nesterov": False, **_COMMON}


def follow_edits(info: OptimizerInfo, before: Checkpoint, after: Checkpoint) -> OptimizerInfo:
    """Restate `info`, which names the weights of the source `before`, for those of `after`."""
    had_state, has_state = slots_of(before), slots_of(after)
    numbers = _group_numbers(info)
    members: list[list[str]] = [[] for _ in info.groups]
    lagging: dict[str, int] = {}
    for name, parts in _sources(before, after).items():
        if name not in has_state and any(part in had_state for part in parts):
            continue  # The second name of a tied weight, or its state was left out.
        if found := _groups_of(parts, numbers):
            if differing := _differences([info.groups[number] for number in found]):
                raise _mixed(name, parts, f"whose optimizer groups differ in {some_of(differing)}")
            members[found[0]].append(name)
        counts = {info.lagging.get(part, info.step) for part in parts if part in had_state}
        if len(counts) > 1:
            raise _mixed(name, parts, "which have had different numbers of optimizer steps")
        if (count := next(iter(counts), None)) is not None and count != info.step:
            lagging[name] = count
    return info._replace(groups=tuple(map(_with_members, info.groups, members)), lagging=lagging)


def _group_numbers(info: OptimizerInfo) -> dict[str, int]:
    return {name: n for n, group in enumerate(info.groups) for name in group.parameters or ()}


def _groups_of(names: Sequence[str], numbers: Mapping[str, int]) -> list[int]:
    return sorted({numbers[name] for name in names if name in numbers})


def _sources(before: Checkpoint, after: Checkpoint) -> dict[str, tuple[str, ...]]:
    """Find the source's weights that each is made of. Its state knows best: it may have moved."""
    sources = {w.name: after.log.origins.get(w.name, (w.name,)) for w in after.of_kind(Kind.WEIGHT)}
    for name, slots in slots_of(after).items():
        parts = [part for state in slots.values() for part in after.log.origins.get(state.name, ())]
        owners = (before.entries[part].parameter for part in parts if part in before.entries)
        moved = tuple(dict.fromkeys(filter(None, owners)))
        sources[name] = sources.get(name, (name,)) if moved in ((), (name,)) else moved
    if not after.of_kind(Kind.WEIGHT):  # With --state optimizer, frozen members stay members.
        frozen = {w.name for w in before.of_kind(Kind.WEIGHT)} - slots_of(before).keys()
        sources |= {name: (name,) for name in sorted(frozen) if not after.log.origins}
    return sources


def _with_members(group: Group, names: Sequence[str]) -> Group:
    """Give a group new members: in the old order if no name is new, else in the model's."""
    if group.parameters is None:
        return group
    if (present := set(names)) <= set(group.parameters):
        names = [name for name in group.parameters if name in present]
    return Group(group.settings, tuple(names))


def _mixed(name: str, parts: Sequence[str], fault: str) -> ConversionError:
    return refusal(f"{name} is made of {some_of(parts)}, {fault}.")


def _differences(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups[1:] for key in group.settings)
    return [k for k in keys if len({repr(group.settings.get(k)) for group in groups}) > 1]


def sort_members(info: OptimizerInfo, names: Sequence[str]) -> OptimizerInfo:
    """Put the members of each group in the order of `names`, and any others after them."""
    positions = {name: position for position, name in enumerate(names)}

    def sort(members: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(members, key=lambda name: positions.get(name, len(names))))

    groups = (Group(settings, members and sort(members)) for settings, members in info.groups)
    return info._replace(groups=tuple(groups))


def merge_alike(groups: Iterable[Group]) -> tuple[Group, ...]:
    """Join the groups that have the same settings."""
    alike: dict[str, tuple[Mapping[str, Any], list[str]]] = {}
    for settings, members in groups:
        alike.setdefault(repr(sorted(settings.items())), (settings, []))[1].extend(members or ())
    return tuple(Group(settings, tuple(names)) for settings, names in alike.values())


def group_the_rest(info: OptimizerInfo, checkpoint: Checkpoint) -> OptimizerInfo:
    """Put each trained weight in a group, and leave out the groups that name no members."""
    groups = [group for group in info.groups if group.parameters is not None]
    unnamed = [group for group in info.groups if group.parameters is None]
    rest, doubts = _ungrouped(info, checkpoint), info.doubts
    if not rest:
        return info._replace(groups=tuple(groups))
    candidates = unnamed or groups
    if differing := [key for key in _differences(candidates) if key in _ADAM]:
        doubts += (
            f"The source does not say which of its {len(candidates)} optimizer groups has "
            f"{some_of(rest)}, so they get the first one's {some_of(differing)}.",
        )
    if groups and not unnamed:
        groups[0] = Group(groups[0].settings, (groups[0].parameters or ()) + rest)
    else:
        groups.append(Group(unnamed[0].settings if unnamed else {}, rest))
    return info._replace(groups=tuple(groups), doubts=doubts)


def _ungrouped(info: OptimizerInfo, checkpoint: Checkpoint) -> tuple[str, ...]:
    trained, placed = slots_of(checkpoint), _group_numbers(info)
    names = dict.fromkeys([*checkpoint.entries, *trained])
    return tuple(name for name in names if name in trained and name not in placed)


def group_like(info: OptimizerInfo, template: Sequence[Group], folder: str) -> OptimizerInfo:
    """Take the template's groups and order, and any of its settings that the source lacks."""
    numbers = _group_numbers(info)
    groups, borrowed = [], set()
    for position, (settings, parameters) in enumerate(template):
        own = [info.groups[number] for number in _groups_of(parameters or (), numbers)]
        if differing := [key for key in _differences(own) if key in settings]:
            raise ConversionError(
                f"Optimizer group {position} of {folder} has weights that differ in "
                f"{some_of(differing)} in the source. Leave out --like, or pass --state model."
            )
        known = own[0].settings if own else {}
        borrowed |= (settings.keys() & _ADAM.keys()) - known.keys() if own else set()
        groups.append(Group({**settings, **known}, parameters))
    doubts = info.doubts
    if borrowed:
        doubts += (f"The source records no {', '.join(sorted(borrowed))}. Taking {folder}'s.",)
    return info._replace(groups=tuple(groups), doubts=doubts)


def as_one_group(info: OptimizerInfo, checkpoint: Checkpoint, trainer: str) -> OptimizerInfo:
    """Join all groups, under the settings that most of the weights' elements had."""
    sizes = {weight.name: weight.tensor.box.volume for weight in checkpoint.of_kind(Kind.WEIGHT)}
    found = info.groups
    largest = max(found, key=lambda group: sum(sizes.get(n, 0) for n in group.parameters or ()))
    members = tuple(name for group in found for name in group.parameters or ())
    taken = [
        f"{key}={value}"
        for key, value in largest.settings.items()
        if any(repr(g.settings.get(key)) != repr(value) for g in found if g.parameters)
    ]
    doubt = (
        f"{trainer}'s optimizer has one group, so all weights get {some_of(taken)}, as most had."
    )
    doubts = (*info.doubts, doubt) if taken else info.doubts
    return info._replace(groups=(Group(largest.settings, members),), doubts=doubts)


def with_defaults(info: OptimizerInfo, checkpoint: Checkpoint) -> OptimizerInfo:
    """Add the hyperparameters that every loader asks for."""
    slots, groups = slots_of(checkpoint), []
    invented: dict[str, Any] = {}
    for number, group in enumerate(info.groups):
        defaults = _ADAM if _is_adam(group, slots) else _SGD
        invented |= {key: value for key, value in defaults.items() if key not in group.settings}
        groups.append(group._replace(settings={**defaults, **group.settings}))
        for key, default in defaults.items():
            _require_number(groups[-1].settings[key], default, f"{key} of optimizer group {number}")
    doubts = info.doubts
    if invented:
        listed = ", ".join(f"{key}={value}" for key, value in invented.items())
        doubts += (
            f"The source does not record all hyperparameters, so the result has the defaults "
            f"{listed}. Set your own after loading it.",
        )
    return info._replace(groups=tuple(groups), doubts=doubts)


def with_torch_settings(info: OptimizerInfo, checkpoint: Checkpoint, is_own: bool) -> OptimizerInfo:
    """Add every key that torch's loader asks for, and drop another framework's own keys."""
    slots, groups = slots_of(checkpoint), []
    for group in info.groups:
        is_adam, settings = _is_adam(group, slots), dict(group.settings)
        numbers, switches = (_ADAM, _ADAM_SWITCHES) if is_adam else (_SGD, _SGD_SWITCHES)
        if not is_own:
            settings = {**numbers, **switches}
            settings |= {k: v for k, v in group.settings.items() if k in (*settings, "initial_lr")}
            if any(MAXIMUM in slots.get(name, ()) for name in group.parameters or ()):
                settings["amsgrad"] = True
        elif numbers.keys() <= settings.keys():
            # Before torch 2.7 the class decided on the decay, and AdamW still does on loading.
            older = {"decoupled_weight_decay": False} if is_adam else {}
            for key, value in {**switches, **older}.items():
                settings.setdefault(key, value)
        groups.append(group._replace(settings=settings))
    return info._replace(groups=tuple(groups))


def _is_adam(group: Group, slots: Mapping[str, Mapping[str, Any]]) -> bool:
    first = next((slots[name] for name in group.parameters or () if name in slots), None)
    return MOMENTS[1] in first if first is not None else "momentum" not in group.settings


def _require_number(value: Any, model: Any, what: str) -> None:
    if isinstance(model, tuple):
        is_sound = isinstance(value, tuple | list) and len(value) == len(model)
        is_sound = is_sound and all(type(beta) in (int, float) and 0 <= beta < 1 for beta in value)
    else:
        is_sound = type(value) in (int, float)
    if not is_sound:
        raise refusal(f"The {what} is {value!r:.60}, which is no such setting.")
