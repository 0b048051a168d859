"""The groups of tensors in a checkpoint, each of which could be the model: an EMA, a teacher."""

import re
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Tensor
from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind, Tree, dotted
from reshard._core.deferring import Regex
from reshard._formats.common.keys import EMA, PARAMETER, strip_wrappers
from reshard._formats.common.side_tensors import container_of, looks_learned, side_tensors

AVERAGE = Regex(rf"{EMA.pattern}|swa(_.*)?|(averaged?|avg)_model(_.*)?", re.IGNORECASE)
_ROLE = Regex(
    r"((\w+_)?teacher|student|generator|discriminator|actor|critic|policy|ref|reference|online|target)"
    r"(_(model|net|network|encoder|\d+))?|net_?[gd]|encoder_[qk]",
    re.IGNORECASE,
)
"""What a model is called that shares one state dict with another."""
_ONLINE = "online_model"
_OUTER = ("module.", "model.", "_forward_module.")
"""What may stand before such a name."""
_COUNTER = Regex(r"n_averaged|initted|(num_)?updates|(optimization_)?steps?|decay")
_PARTS_OF_ONE = ("named_parameters_dict", "named_buffers_dict")
"""The two dicts in which Composer keeps one average."""
_AS_STATE = Regex(r"state\.(.+)\.(ema_params\.[^.]+)")
"""torchtitan saves an average as the state of an optimizer, with a slot for each decay."""
_DECIMALS = Regex(r"\.9\d+$")
"""The end of a decay in a name such as `ema_0.999`."""
_DEEPEST_VALUE = 6

_Steps = tuple[str, ...]
_Members = dict[str, Entry]


class TensorGroup(NamedTuple):
    """Tensors that one module's state dict would hold."""

    steps: _Steps
    """What the names of its entries start with. The model's have nothing before their own."""
    members: Mapping[str, Entry]
    """By the module's own names."""
    counters: tuple[Entry, ...] = ()
    """What a wrapper keeps beside the module, such as the number of updates."""
    why_unnamed: str = ""
    """How its tensors are stored, if their own names are recorded nowhere."""
    slot: str = ""
    """What the names of its entries end with."""

    @property
    def name(self) -> str:
        return ".".join(self.steps)

    @property
    def glob(self) -> str:
        from glob import escape

        return ".".join(filter(None, [escape(self.name), "*", self.slot]))

    @property
    def wrapper_glob(self) -> str:
        """The glob of the outermost average that it lies in, with the counters of that."""
        depths = (at for at, step in enumerate(self.steps, 1) if AVERAGE.fullmatch(step))
        return self._replace(steps=self.steps[: next(depths, None)]).glob

    @property
    def is_among_weights(self) -> bool:
        return next(iter(self.members.values())).kind is Kind.WEIGHT

    @property
    def is_average(self) -> bool:
        return any(map(AVERAGE.fullmatch, self.steps)) and not self.is_online

    @property
    def is_online(self) -> bool:
        """Whether it is the trained model, which ema-pytorch saves once more beside the average."""
        return self.steps[-1:] == (_ONLINE,)


def groups_of(
    checkpoint: Checkpoint, prefixes: Collection[str] = (), takes_any: bool = False
) -> list[TensorGroup]:
    """List the groups, the model first. `prefixes` are known to be groups among the weights.

    With `takes_any`, containers count whose tensors do not look learned, such as statistics.
    """
    found: list[tuple[_Steps, _Members]] = []
    for steps, held in _weights_by_container(checkpoint).items():
        # With a config, the naming finds a model under any prefix, and knows its own submodules.
        found += _split(steps, held, () if steps else prefixes, checkpoint.config is None)
    model = next((held for steps, held in found if not steps and is_learned(held)), {})
    for steps, held in _joined_like(model, _others_by_container(checkpoint)).items():
        found += _split(steps, held, (), has_roles=True)
    groups = [TensorGroup((), model)] if model else []
    for steps, held in found:
        if steps and held and (takes_any or is_learned(held)):
            groups += _by_slot(steps, held) or [_unwrapped(steps, held, model)]
    return groups


def listed_groups(checkpoint: Checkpoint) -> list[TensorGroup]:
    """List also the copies of a config's model, which the naming finds under their prefixes."""
    names = checkpoint.weight_shapes() if checkpoint.config else {}
    roles = {head for head in set(map(_head_of, names)) if _ROLE.fullmatch(head.split(".")[-1])}
    inner = [n.removeprefix(head) for head in roles for n in names if n.startswith(f"{head}.")]
    are_copies = 2 * len(inner) > 3 * len(set(inner))  # Most names are there twice.
    return groups_of(checkpoint, roles if are_copies else ())


def copied_module(names: Collection[str], model: Collection[str]) -> dict[str, str]:
    """Find the part of the model that has all these names. Map its own names to the model's."""
    sample = max(names, key=len)
    ends = (name for name in model if name == sample or name.endswith(f".{sample}"))
    for prefix in sorted((name.removesuffix(sample) for name in ends), key=len):
        inside = {name.removeprefix(prefix): name for name in model if name.startswith(prefix)}
        if all(name in inside for name in names):
            return inside
    return {}


def path_of(entry: Entry) -> KeyPath:
    return (entry.place.path if entry.place else None) or (entry.name,)


def _weights_by_container(checkpoint: Checkpoint) -> dict[_Steps, _Members]:
    depth, found = len(checkpoint.nesting.weights), dict[_Steps, _Members]()
    for weight in checkpoint.of_kind(Kind.WEIGHT):
        path = path_of(weight)[depth:]
        if len(path) > 1 and strip_wrappers(dotted(path)) == weight.name:
            _add(found, path, weight)
        else:
            found.setdefault((), {})[weight.name] = weight
    for steps in [steps for steps, held in found.items() if depth and _is_layer(steps, held)]:
        found.setdefault((), {}).update((e.name, e) for e in found.pop(steps).values())
    return found


def _is_layer(steps: _Steps, held: _Members) -> bool:
    """Whether a dict within the model's is one layer of it, as in a tree of parameters."""
    is_named = any(AVERAGE.fullmatch(step) or _ROLE.fullmatch(step) for step in steps)
    return bool(steps) and not is_named and not any("." in name for name in held)


def _others_by_container(checkpoint: Checkpoint) -> dict[_Steps, _Members]:
    found: dict[_Steps, _Members] = {}
    beside = {entry.name for entry in side_tensors(checkpoint)}
    for entry in checkpoint.of_kind(Kind.OTHER):
        path = path_of(entry)
        is_setting = checkpoint.nesting.is_optimizer_setting(entry) and not _is_in_average(path)
        if is_setting or (entry.is_extra_state and not entry.is_tensor):
            continue
        if isinstance(entry.content, Tree):
            for inner, tensor in _within(entry.content.root, path, set(), _DEEPEST_VALUE):
                _add(found, inner, Entry(dotted(inner), Kind.OTHER, tensor.node))
        elif entry.is_tensor and len(path) > 1:
            _add(found, path, entry)
        elif entry.name in beside and (container := container_of(entry)) != entry.name:
            _add(found, (container, entry.name[len(container) + 1 :]), entry)
    return found


def _is_in_average(path: KeyPath) -> bool:
    return any(AVERAGE.fullmatch(str(step)) for step in path[:-1])


def _joined_like(
    model: Collection[str], containers: Mapping[_Steps, _Members]
) -> dict[_Steps, _Members]:
    """Join the dicts that are layers of a copy of the model, as in a tree of parameters."""
    joined: dict[_Steps, _Members] = {}
    for steps, held in containers.items():
        depths = range(len(steps), 0, -1) if _is_layer(steps[-1:], held) else ()
        fits = (at for at in depths if all(dotted((*steps[at:], n)) in model for n in held))
        depth = next(fits, len(steps))
        own = {dotted((*steps[depth:], name)): entry for name, entry in held.items()}
        joined.setdefault(steps[:depth], {}).update(own)
    return joined


def _within(value: Any, path: KeyPath, seen: set[int], depth: int) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the tensors in a value that a reader keeps whole, like DeepSpeed's client state."""
    if isinstance(value, dict | list | tuple) and depth and id(value) not in seen:
        seen.add(id(value))
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, Tensor):
                yield (*path, key), child
            else:
                yield from _within(child, (*path, key), seen, depth - 1)


def _add(found: dict[_Steps, _Members], path: KeyPath, entry: Entry) -> None:
    steps = tuple(str(step) for step in path[:-1] if step not in _PARTS_OF_ONE)
    found.setdefault(steps, {})[strip_wrappers(str(path[-1]))] = entry


def _split(
    steps: _Steps, held: _Members, prefixes: Collection[str], has_roles: bool
) -> Iterator[tuple[_Steps, _Members]]:
    """Part a state dict that holds several models under prefixes. The rest comes first."""
    starts = {*prefixes, *_prefixes_of_models(held, has_roles)}
    rest = dict(held)
    parts: dict[str, _Members] = {}
    for start in sorted(starts, key=len, reverse=True):
        inside = [name for name in rest if name.startswith(f"{start}.")]
        parts[start] = {name[len(start) + 1 :]: rest.pop(name) for name in inside}
    yield steps, rest
    for start, own in sorted(parts.items()):
        inner = (*steps, *start.split("."))
        yield from _split(inner, own, (), True) if len(inner) < _DEEPEST_VALUE else [(inner, own)]


def _prefixes_of_models(names: Collection[str], has_roles: bool) -> set[str]:
    """Find those of averages, and of models with a role if there are several."""
    heads = filter(None, set(map(_head_of, names)))
    last = {head: _DECIMALS.sub("", head).rpartition(".")[2] for head in heads}
    averages = {head for head, own in last.items() if AVERAGE.fullmatch(own) or own == _ONLINE}
    models = averages | {head for head, own in last.items() if _ROLE.fullmatch(own)}
    return models if has_roles and len(models) > 1 else averages


def _head_of(name: str) -> str:
    outer = next((outer for outer in _OUTER if name.startswith(outer)), "")
    head, has_more, rest = name[len(outer) :].partition(".")
    if head.endswith("_0") and (decimals := _DECIMALS.match(f".{rest.partition('.')[0]}")):
        head += decimals[0]
    return outer + head if has_more else ""


def is_learned(held: _Members) -> bool:
    return any(
        PARAMETER.fullmatch(name) or entry.parameter or looks_learned(entry)
        for name, entry in held.items()
    )


def _by_slot(steps: _Steps, held: _Members) -> list[TensorGroup]:
    slots: dict[str, _Members] = {}
    for name, entry in held.items():
        if (found := _AS_STATE.fullmatch(name)) is None:
            return []
        slots.setdefault(found[2], {})[found[1]] = entry
    return [TensorGroup(steps, own, slot=slot) for slot, own in slots.items()]


def _unwrapped(steps: _Steps, held: _Members, model: _Members) -> TensorGroup:
    """Give a group the names of the module that its wrapper holds."""
    counters = {n: entry for n, entry in held.items() if n not in model and _is_counter(n, entry)}
    inside = {name: entry for name, entry in held.items() if name not in counters}
    if not inside:
        return TensorGroup(steps, held)
    group = TensorGroup(steps, inside, tuple(counters.values()))
    if copied_module(inside, model):
        return group
    if named := _from_dotless(group, model, counters.keys()):
        return named
    bare = _without_wrapper(inside, model)
    # Without a wrapper, nothing shows that the counters are not the module's own.
    return TensorGroup(steps, held) if bare is inside else group._replace(members=bare)


def _is_counter(name: str, entry: Entry) -> bool:
    return bool(_COUNTER.fullmatch(name)) and entry.tensor.box.volume == 1


def _from_dotless(group: TensorGroup, model: _Members, counters: Set[str]) -> TensorGroup | None:
    """Recognize a list of tensors, and the names that LitEma took the dots out of."""
    held = dict(group.members)
    if any("." in name for name in held):
        return None
    if all(name.isdecimal() for name in held):
        members = {f"{group.steps[-1]}.{name}": entry for name, entry in held.items()}
        return group._replace(members=members, why_unnamed="a list")
    choices = [own for start in _starts_before(held, model) if (own := _dotted(held, model, start))]
    if len({frozenset(own) for own in choices}) == 1:
        return group._replace(members=choices[0])
    is_lit_ema = counters == {"decay", "num_updates"}
    return group._replace(why_unnamed="names without their dots") if is_lit_ema else None


def _without_wrapper(held: _Members, model: Collection[str]) -> _Members:
    """Take off a prefix that all names have, if it is DDP's or leaves the model's names."""
    while not all(name in model for name in held):
        head = next(iter(held)).partition(".")[0] + "."
        if not all(name.startswith(head) for name in held):
            break
        bare = {name.removeprefix(head): entry for name, entry in held.items()}
        if head != "module." and not all(name in model for name in bare):
            break
        held = bare
    return held


def _starts_before(held: _Members, model: _Members) -> set[str]:
    """List the prefixes of the model's modules that have one of these dotless names."""
    sample = max(held, key=len)
    return {
        name[:start]
        for name in model
        if name.replace(".", "").endswith(sample)
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:].replace(".", "") == sample
    }


def _dotted(held: _Members, model: _Members, start: str) -> _Members:
    """Give each the name that it has in a module, if exactly one has its letters and its shape."""
    inside = {n.removeprefix(start): e for n, e in model.items() if n.startswith(start)}
    own = {name: held[bare] for name in inside if (bare := name.replace(".", "")) in held}
    fits = all(entry.tensor.shape == inside[name].tensor.shape for name, entry in own.items())
    return own if fits and sorted(name.replace(".", "") for name in own) == sorted(held) else {}
