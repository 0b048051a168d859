"""Finding the base's weight for each name that an adapter has, however that is spelled."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from reshard._architectures.places import Place, Places
from reshard._architectures.reading import Reading
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError
from reshard._core.grouping import group_by
from reshard._core.ties import EMBEDDING, HEAD
from reshard._models.foreign_names import without_wrappers
from reshard._pipeline.bases.targets import Targets

_USUAL_ROOTS = (
    "model.",
    "transformer.",
    "model.model.",
    "model.language_model.",
    "language_model.",
    "language_model.model.",
)
_USUAL_HEAD = "lm_head.weight"


class Base:
    """A base's weights by their live names. A model of no table has only its stored ones."""

    def __init__(self, checkpoint: Checkpoint, reading: Reading | None) -> None:
        self.checkpoint, self.reading = checkpoint, reading
        whole = _stored_names(checkpoint, reading)
        self.aliases = _tied(reading, whole) if reading else _usual_tie(checkpoint, whole)
        """The names of tied weights that are stored under another, each with that."""
        self.stored = whole | self.aliases
        """The stored name of each weight that needs no repacking."""
        self.live = dict.fromkeys([*(reading.live if reading else ()), *self.stored])

    @cached_property
    def by_module(self) -> dict[str, list[str]]:
        return group_by(self.live, lambda name: name.rpartition(".")[0])

    def could_have(self, name: str) -> bool:
        return name in self.live or bool(self.reading and name in self.reading.architecture.weights)


def _stored_names(checkpoint: Checkpoint, reading: Reading | None) -> dict[str, str]:
    if reading is None:
        bare = without_wrappers(checkpoint).weight_shapes()
        return dict(zip(bare, checkpoint.weight_shapes(), strict=True))
    names = {live: name for name, live in reading.foreign.items()}
    return names | {own.live[0]: own.names[0] for own in reading.packings if own.rule is None}


def _tied(reading: Reading, names: Mapping[str, str]) -> dict[str, str]:
    ties = reading.architecture.ties.items()
    absent = ((name, tie) for name, tie in ties if name not in reading.live)
    return {name: names[own] for name, tie in absent for own in tie.names if own in names}


def _usual_tie(checkpoint: Checkpoint, names: Mapping[str, str]) -> dict[str, str]:
    """Give the head that a model of no table does not store, if its config ties that."""
    values = checkpoint.config.values if checkpoint.config else {}
    if not values.get("tie_word_embeddings") or any(map(HEAD.search, names)):
        return {}
    rows, shapes = (values.get("vocab_size"),), checkpoint.weight_shapes()
    found = [own for own in names.values() if EMBEDDING.search(own) and shapes[own][:1] == rows]
    return {_USUAL_HEAD: found[0]} if len(found) == 1 else {}


class Match(NamedTuple):
    places: dict[str, Place]
    """By the adapter's spelling: each of its whole weights, and each weight of its modules."""
    unmatched: list[str]
    """The stored names of the adapter's weights that have no place."""
    root: str = ""
    """The part of the base that the adapter was made on, if its names start from there."""


def match_names(targets: Targets, base: Base, wrapped_class: str | None) -> Match:
    """Read all of the adapter's names in the one way that places most of them."""
    best: list[Match] = []
    for old, new in _roots(targets, base):
        for converts in (False, True) if base.reading else (False,):
            match = _match(targets, base, old, new, converts)
            if not match.unmatched and not new:
                return match
            if not best or len(match.unmatched) < len(best[0].unmatched):
                best = [match]
            elif len(match.unmatched) == len(best[0].unmatched):
                best.append(match)
    return best[0] if best[0].unmatched else _likeliest(best, base, wrapped_class)


def _roots(targets: Targets, base: Base) -> Iterator[tuple[str, str]]:
    """Yield what the adapter's names may start with, and what the base has in the place of that."""
    names = [*targets.modules, *targets.weights]
    if base.reading is None:
        inner = [name.partition(".")[0] + "." for name in base.live]
        own = [name.partition(".")[0] + "." for name in list(targets.modules)[:1]]
    else:
        inner = [part.prefix for part in base.reading.architecture.parts]
        own = [f"{base.reading.architecture.base_prefix}."]
    outer = [root for root in (*own, *_USUAL_ROOTS) if any(n.startswith(root) for n in names)]
    for new in dict.fromkeys(["", *inner]):
        yield from ((old, new) for old in dict.fromkeys(["", *outer]) if old != new or not old)


def _match(targets: Targets, base: Base, old: str, new: str, converts: bool) -> Match:
    asked = [*targets.weights, *(f"{m}.{p}" for m in targets.modules for p in ("weight", "bias"))]
    found = _places({name: _rerooted(name, old, new, base) for name in asked}, base, converts)
    places = {name: found[name] for name in targets.weights if _is_there(found[name], base)}
    if base.reading is None:  # No table says which heads such a model can have.
        places |= {name: Place((name,)) for name in targets.heads if name not in places}
    unmatched = [entry.name for name, entry in targets.weights.items() if name not in places]
    for module, entry in targets.modules.items():
        own = _module_places(module, found, base)
        places |= own
        if not own and f"{module}.weight" not in places:
            unmatched.append(entry.name)
    return Match(places, unmatched, new)


def _rerooted(name: str, old: str, new: str, base: Base) -> str:
    """Move a name under the new root. A head lies beside the old one, and so beside the new."""
    if name.startswith(old):
        return new + name.removeprefix(old)
    return name if base.could_have(name) else new.removesuffix(old) + name


def _places(names: Mapping[str, str], base: Base, converts: bool) -> dict[str, Place]:
    if not converts or base.reading is None:
        return {name: Place((own,)) for name, own in names.items()}
    converted = Places(base.reading.architecture).converted(list(names.values()))
    return {name: converted[own] for name, own in names.items()}


def _is_there(place: Place, base: Base) -> bool:
    """Whether the base has the weight, or its class has, so that the adapter can supply it."""
    if place.rule is None or base.reading is None:
        return base.could_have(place.live[0])
    shape = base.reading.architecture.shape(place.live[0])
    count = shape[0] * len(place.live) if shape and shape[0] else None
    is_beyond = place.number is not None and count is not None and place.number >= count
    return not is_beyond and all(name in base.live for name in place.live)


def _module_places(module: str, found: Mapping[str, Place], base: Base) -> dict[str, Place]:
    """Place a module's weights. One of fused experts has them under names of their own."""
    weight = found[f"{module}.weight"]
    live = base.by_module.get(weight.live[0].rpartition(".")[0], []) if not weight.rule else []
    places = {f"{module}.{name.rpartition('.')[2]}": Place((name,)) for name in live}
    for name in (f"{module}.weight", f"{module}.bias"):
        if found[name].live[0] in base.live and _is_there(found[name], base):
            places = {n: own for n, own in places.items() if own != found[name]}
            places[name] = found[name]
    return places


def _likeliest(matches: list[Match], base: Base, wrapped_class: str | None) -> Match:
    """Choose among the parts that have the adapter's names: by its class, or else for text."""
    distinct = {repr([own.live for own in m.places.values()]): m for m in reversed(matches)}
    matches = list(distinct.values())
    if len(matches) > 1 and base.reading is not None:
        model = base.reading.architecture
        named = {part.prefix for part in model.parts if part.declared["class"] == wrapped_class}
        text = {part.prefix for part in model.parts if part.settings is model.settings.of_text()}
        for roots in (named, text):
            matches = [match for match in matches if match.root in roots] or matches
    if len(matches) > 1:
        raise _ambiguity(sorted(match.root for match in matches), base)
    return matches[0]


def _ambiguity(roots: list[str], base: Base) -> ConversionError:
    parts = base.reading.architecture.parts if base.reading else ()
    classes = {part.declared["class"] for part in parts if part.prefix in roots}
    way = "Pass that part alone as --base."
    if len(classes) == len(roots):
        named = " or ".join(json.dumps({"base_model_class": own}) for own in sorted(classes))
        way = f"Set auto_mapping in its config to {named}."
    return ConversionError(
        f"The adapter's names fit both {roots[0]} and {roots[1]} of {base.checkpoint.path}, and "
        f"nothing says which it was made on. {way}"
    )
