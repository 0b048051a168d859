"""Telling weights, optimizer state and other values apart by the keys that trainers give them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from reshard._containers.special_tensors import special_tensor
from reshard._core.checkpoint import Entry, KeyPath, Kind, Nesting, Place, Saved, Tree, dotted
from reshard._core.deferring import Regex
from reshard._core.graph import Node
from reshard._core.optimizer import MASTER
from reshard._core.shards import Shard
from reshard._formats.common.unreadable import UnreadableWeight

_WRAPPERS = frozenset(("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"))
_MODEL = Regex(r"(model|module|net|network)(_?state(_dict)?|_sd|_?0)?|state_dict|weights|params")
_OPTIMIZER = Regex(r"(.*[._])?(optim\w*|opt(_\w+)?)", re.IGNORECASE)
EMA = Regex(r"(.*_)?ema(_.*)?", re.IGNORECASE)
TRAINER_STATE = Regex(
    r".*(rng|random|sched|loader|train_?state|trainer|loops|callbacks).*"
    r"|.*(?<!re)(?<!up)(?<!down)(?<!geo)(sampler|scaler|metric).*",
    re.IGNORECASE,
)
_NO_MODEL = Regex(f"{TRAINER_STATE.pattern}|{EMA.pattern}", re.IGNORECASE)
PARAMETER = Regex(r"(.*[._])?(weight|bias)")
_SURE_SLOTS = Regex(
    r"(max_)?exp_avg(_sq(_row|_col)?)?|exp_inf|momentum_buffer|square_avg"
    r"|(moment[12]?(_max)?|beta[12]_pow_acc|velocity|inf_norm)_\d+"
)
_INTERNAL_STATE = Regex(
    r"(.+\.[wb]_\d+)(?:_fp32_master_\d+)?_((?:moment[12]?(?:_max)?|beta[12]_pow_acc|velocity)_\d+)"
)
_MASTER_SLOTS = (MASTER, "w_0")
_MASTERS_FOLDER = "master_weight"

_Paths = dict[int, KeyPath]
"""Paths by the position of their items."""


class Item(NamedTuple):
    """Something stored, before it is known what it is."""

    place: Place
    content: Node | Saved | Tree
    shards: Sequence[Shard] = ()


class _State(NamedTuple):
    container: KeyPath
    flat: str | None
    parameter: str
    slot: str


def classify(items: Sequence[Item]) -> tuple[list[Entry], Nesting]:
    """Give each item a kind and a name, and find the containers of the weights and the state."""
    paths = _paths(items)
    tensors = {at: paths[at] for at, item in enumerate(items) if isinstance(item.content, Node)}
    states = _torch_states(paths) | (_internal_states(tensors) | _suffixed_states(items, tensors))
    unreadable = _unreadable(items)
    candidates = _outside_optimizers(tensors | {at: paths[at] for at in unreadable}, states)
    parameters = {state.parameter for state in states.values()}
    container, names = _weights(candidates, parameters, _NO_MODEL)
    if not any(map(PARAMETER.fullmatch, names.values())):  # The model may be in a `train_state`.
        wider = _weights(candidates, parameters, EMA)
        if any(map(PARAMETER.fullmatch, wider[1].values())):
            container, names = wider
    shapes = {name: getattr(items[at].content, "shape", None) for at, name in names.items()}

    entries: dict[str, Entry] = {}
    for at in sorted(range(len(items)), key=lambda at: (at not in names, at not in states)):
        place, content, shards = items[at]
        kind, name, parameter, slot = Kind.OTHER, place.key, None, None
        if at in names:
            name, content = names[at], unreadable.get(at, content)
            kind = Kind.OTHER if at in unreadable else Kind.WEIGHT
        elif at in states:
            parameter, slot = states[at].parameter, states[at].slot
            kind, name = Kind.OPTIMIZER, f"{parameter}.{slot}"
        elif at in candidates and len(paths[at]) > 1:
            copied = strip_wrappers(str(paths[at][-1]))
            if shapes.get(copied) == getattr(content, "shape", ()):
                parameter, slot = copied, dotted(paths[at][:-1])
        name = _unused_name(name, place, entries)
        entries[name] = Entry(name, kind, content, shards, place, parameter, slot)
    return list(entries.values()), _nesting(container, states.values(), entries.values())


def strip_wrappers(name: str) -> str:
    if "_mod" not in name:
        return name
    return ".".join(segment for segment in name.split(".") if segment not in _WRAPPERS)


def _unused_name(name: str, place: Place, taken: Collection[str]) -> str:
    if name not in taken:
        return name
    for choice in (place.key, f"{place.folder}/{place.key}"):
        if choice not in taken:
            return choice
    return _unused_name(f"{name}'", place, taken)


def _outside_optimizers(tensors: _Paths, states: Mapping[int, _State]) -> _Paths:
    """Leave out an optimizer's state and settings, but not a model that its dict also holds."""
    roots = {state.container[:-1] for state in states.values() if state.flat is None} - {()}

    def is_setting(path: KeyPath) -> bool:
        inside = (path[len(root) :] for root in roots if path[: len(root)] == root)
        return any(len(rest) < 2 or rest[0] != "model" for rest in inside)

    others = {at: path for at, path in tensors.items() if at not in states}
    return {at: path for at, path in others.items() if not is_setting(path)} if roots else others


def _nesting(weights: KeyPath, states: Iterable[_State], entries: Iterable[Entry]) -> Nesting:
    first = next(iter(states), _State((), "", "", ""))
    folders: dict[str, str] = {}
    for entry in entries:
        if entry.kind is not Kind.OTHER and entry.place is not None:
            folders.setdefault(entry.slot or "", entry.place.folder)
    return Nesting(weights, first.container, first.flat, folders)


def _unreadable(items: Sequence[Item]) -> dict[int, UnreadableWeight]:
    return {
        at: UnreadableWeight(item.content.root)
        for at, item in enumerate(items)
        if isinstance(item.content, Tree) and special_tensor(item.content.root)
        if "._extra_state" not in item.place.key
    }


def _paths(items: Sequence[Item]) -> list[KeyPath]:
    """Return each item's path. One that its format does not record is guessed from sure signs."""
    guessed = _guess_paths([item.place.key for item in items if item.place.path is None])
    return [item.place.path or guessed.get(item.place.key) or (item.place.key,) for item in items]


def _guess_paths(unknown: Sequence[str]) -> dict[str, KeyPath]:
    guessed: dict[str, KeyPath] = {}
    for key in unknown:
        root, found, rest = key.partition(".state.")
        if found and "." in rest and _OPTIMIZER.fullmatch(root):
            guessed[key] = (*root.split("."), "state", *rest.rsplit(".", 1))
    keys = [key for key in unknown if key not in guessed]
    parameters = {strip_wrappers(str(path[-2])) for path in guessed.values()}
    if prefix := _container_prefix(keys, parameters):
        for key in keys:
            if key.startswith(prefix):
                guessed[key] = (*prefix.split(".")[:-1], key[len(prefix) :])
    return guessed


def _container_prefix(keys: Sequence[str], parameters: Collection[str]) -> str:
    """Find the prefix that is a container. `model.` may instead start the weights' own names."""
    if parameters:
        sample = min(parameters)
        found = [name for key in keys if (name := strip_wrappers(key)).endswith(sample)]
        prefix = min(found, key=len, default=sample)[: -len(sample)]
        return prefix if prefix.endswith(".") else ""
    weights = [strip_wrappers(key) for key in keys if PARAMETER.fullmatch(key)]
    for prefix in ("app.model.", "state_dict.", "model."):
        inside = [key[len(prefix) :] for key in weights if key.startswith(prefix)]
        is_sure = prefix != "model." or any(n.startswith(("model.", "lm_head.")) for n in inside)
        if inside and len(inside) == len(weights) and is_sure:
            return prefix
    return ""


def _torch_states(paths: Sequence[KeyPath]) -> dict[int, _State]:
    """Find `<root>.state.<name>.<slot>`, nested or with the last three as one key."""
    roots = {
        path[:depth]
        for path in paths
        for depth, key in enumerate(path)
        if isinstance(key, str) and key.startswith("param_groups")
    }

    def is_root(root: KeyPath) -> bool:
        return root in roots or any(_OPTIMIZER.fullmatch(str(key)) for key in root[-2:])

    states = {}
    for at, path in enumerate(paths):
        last = str(path[-1])
        for depth in range(len(path) - 2):
            if path[depth] == "state" and is_root(path[:depth]):
                parameter, slot = strip_wrappers(str(path[depth + 1])), dotted(path[depth + 2 :])
                states[at] = _State(path[: depth + 1], None, parameter, slot)
                break
        else:
            if last.startswith("state.") and last.count(".") > 1 and is_root(path[:-1]):
                parameter, _, slot = last.removeprefix("state.").rpartition(".")
                states[at] = _State(path[:-1], "state.", strip_wrappers(parameter), slot)
    return states


def _internal_states(tensors: _Paths) -> dict[int, _State]:
    """Find Paddle's plain `optimizer.state_dict()`, which names no weight of the model."""
    states = {}
    for at, path in tensors.items():
        if "_0_" in str(path[-1]) and (found := _INTERNAL_STATE.fullmatch(str(path[-1]))):
            states[at] = _State(path[:-1], "", found[1], found[2])
    return states


def _suffixed_states(items: Sequence[Item], tensors: _Paths) -> dict[int, _State]:
    """Find `<name>.<slot>` as one key, as in Paddle's checkpoints and in safetensors files."""
    keys = {at: str(path[-1]) for at, path in tensors.items()}
    split = {at: key.rpartition(".") for at, key in keys.items() if not key.startswith("state.")}
    sure = set(filter(_SURE_SLOTS.fullmatch, {slot for _, _, slot in split.values()}))
    trained = {name for name, _, slot in split.values() if slot in sure and name}
    present, states = set(keys.values()), {}
    for at, (name, _, slot) in split.items():
        # Paddle's internal names also end in .w_0, where it just means weight.
        has_weight = name in present or items[at].place.folder == _MASTERS_FOLDER
        if (name in trained and keys[at] not in trained) or (slot in _MASTER_SLOTS and has_weight):
            states[at] = _State(tensors[at][:-1], "", strip_wrappers(name), slot)
    return states


def _weights(
    candidates: _Paths, parameters: Collection[str], barred: Regex
) -> tuple[KeyPath, dict[int, str]]:
    """Find the model's container and each weight's name, outside containers that are `barred`."""
    parents = {path[:-1] for path in candidates.values()}
    usable = {parent for parent in parents if not any(map(barred.fullmatch, map(str, parent)))}
    container = _model_container(candidates.values(), parameters, parents, usable)
    if container is None:
        inside = {at: path for at, path in candidates.items() if path[:-1] in usable}
    elif depth := len(container):
        inside = {at: path[depth:] for at, path in candidates.items() if path[:depth] == container}
    else:
        inside = {at: path for at, path in candidates.items() if len(path) == 1}
    return container or (), {at: strip_wrappers(dotted(path)) for at, path in inside.items()}


def _model_container(
    paths: Iterable[KeyPath], names: Collection[str], parents: set[KeyPath], usable: set[KeyPath]
) -> KeyPath | None:
    """Return the model's container, or None if several models must keep theirs as prefixes."""
    if parents == {()}:
        return ()
    models = usable & {
        path[:-1]
        for path in paths
        if PARAMETER.fullmatch(str(path[-1])) or strip_wrappers(str(path[-1])) in names
    }
    if named := _named_like_models(usable, is_model_at_top=() in models):
        return _outermost(named, parents)
    if len(models) == 1:
        return models.pop()
    if () in models and all(_MODEL.fullmatch(str(other[-1])) for other in models if other):
        return ()
    return () if () in parents and not models else None


def _named_like_models(parents: set[KeyPath], is_model_at_top: bool) -> set[KeyPath]:
    return {
        parent[: depth + 1]
        for parent in parents
        for depth, key in enumerate(parent)
        if _MODEL.fullmatch(str(key))
        if not (depth and is_model_at_top)  # Such as a teacher's, beside the model itself.
    }


def _outermost(containers: set[KeyPath], parents: set[KeyPath]) -> KeyPath | None:
    """Return the one container that lies highest, or None if several do."""
    depth = min(map(len, containers))
    highest, *others = (container for container in containers if len(container) == depth)
    if others:
        return None
    # A chain such as {"state_dict": {"module": ...}} is one container.
    inner = [parent for parent in parents if parent[:depth] == highest]
    return inner[0] if len(inner) == 1 and inner[0] in containers else highest
