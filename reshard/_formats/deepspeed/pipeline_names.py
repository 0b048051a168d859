"""The names in a `PipelineModule`, and those that transformers has for the same weights.

A pipeline names a weight by its layer's position, as in `3.mlp.up_proj.weight`. Nothing says which
model that is, so this goes by the usual shape: embedding, the layers in order, norm and head.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product

from reshard._architectures.architecture import (
    Architecture,
    architecture_of,
    classes_for,
    stated_class,
)
from reshard._architectures.checks import missing_weights
from reshard._architectures.reading import read_names
from reshard._core.box import Shape
from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError, some_of
from reshard._core.facts import ModelConfig

TIED = "tied_modules."
_MODULE = Regex(r"([0-9]{1,9}|tied_modules\.[^.]+)\.(.+)")
_IN_LAYER = Regex(r"(.+?\.)([0-9]+)\.(.+)")


class _Unusual(Exception):
    """How a pipeline differs from the config's model."""


def module_of(name: str) -> tuple[str, str]:
    """Split a name into its layer's number or its tied module, and the name within that."""
    found = _MODULE.fullmatch(name)
    return (found[1], found[2]) if found else ("", name)


def is_pipeline(names: Collection[str]) -> bool:
    return bool(names) and all(map(_MODULE.fullmatch, names))


def in_layer_order(names: Iterable[str], within: Iterable[str] = ()) -> list[str]:
    """Sort as the live module does, tied modules first. `within` has the order in each layer."""
    places = {name: at for at, name in enumerate(within)}

    def place(name: str) -> tuple[int, str, int]:
        module = module_of(name)[0]
        return int(module) if module.isdigit() else -1, module, places.get(name, len(places))

    return sorted(names, key=place)


def model_names(
    shapes: Mapping[str, Shape], config: ModelConfig, folder: str, needed: Collection[str]
) -> dict[str, str]:
    """Give the weights transformers' names. Each of `needed` must get one.

    `shapes` may be those of a tensor rank's slices, so the caller checks them.
    """
    classes = classes_for(config)
    usual = (name for name in classes if name.endswith(("CausalLM", "LMHeadModel")))
    if (chosen := stated_class(config, classes) or next(usual, None)) is None:
        raise ConversionError(
            f"{folder} is a pipeline, whose layers have numbers for names, and reshard does not "
            f"know the model of {config.path}.",
            hint="Rename the weights with --rules, or pass --names keep.",
        )
    model = architecture_of(chosen, config)
    try:
        names = _match({name: shapes[name] for name in in_layer_order(shapes)}, model, needed)
        if missing := missing_weights(read_names(model, dict.fromkeys(names.values()), False)):
            raise _Unusual(f"nothing in it would be {some_of(missing)}")
        if strangers := [name for name in needed if name not in names]:
            raise _Unusual(f"that model has no place for {some_of(strangers)}")
    except _Unusual as how:
        raise unusual(folder, model, str(how)) from None
    return names


def unusual(folder: str, model: Architecture, how: str) -> ConversionError:
    return ConversionError(
        f"{folder} is a pipeline, but not the embedding, layers, norm and head of the {model}: "
        f"{how}.",
        hint="Pass the right --config, rename the weights with --rules, or pass --names keep.",
    )


def _match(
    shapes: Mapping[str, Shape], model: Architecture, needed: Collection[str]
) -> dict[str, str]:
    layered = list(filter(None, map(_IN_LAYER.fullmatch, model.weights)))
    if not layered:
        raise _Unusual("that config gives no layers, or has sizes that are no whole numbers")
    if len({found[1] for found in layered}) > 1:
        raise _Unusual("that model is not one list of layers")
    root, count = layered[0][1], len({found[2] for found in layered})
    layers = _layers(shapes, {found[3] for found in layered})
    if len(layers) != count:
        raise _Unusual(f"it has {len(layers)} layers with that model's names, and not {count}")
    names = dict(_within_layers(shapes, layers, root))
    held, wanted = _ends(list(shapes), names), _ends(list(model.weights), {n[0] for n in layered})
    names |= _pair(_doubts(held[0], wanted[0], shapes, model), needed)
    # Some models register their last norm before their layers.
    early = [name for name in wanted[0] if name not in names.values() and "norm" in name]
    names |= _pair(_doubts(held[1], [*early, *wanted[1]], shapes, model), needed)
    return {name: names[name] for name in shapes if name in names}


def _layers(names: Iterable[str], inner: Collection[str]) -> dict[str, int]:
    """Number the decoder layers, by what precedes their own names: `3.`, or `3.block.`."""
    modules: dict[str, set[str]] = {}
    for name in names:
        starts = (at + 1 for at, letter in enumerate(name) if letter == ".")
        if (start := next((at for at in starts if name[at:] in inner), None)) is not None:
            modules.setdefault(name[:start], set()).add(name[start:].rpartition(".")[0])
    found = [start for start, own in modules.items() if len(own) > 1]
    if tied := [start for start in found if start.startswith(TIED)]:
        raise _Unusual(f"{tied[0][:-1]} is a layer that may be used several times")
    return {start: number for number, start in enumerate(found)}


def _within_layers(
    names: Iterable[str], layers: Mapping[str, int], root: str
) -> Iterator[tuple[str, str]]:
    for name in names:
        starts = (name[: at + 1] for at, letter in enumerate(name) if letter == ".")
        if start := next(filter(layers.__contains__, starts), None):
            yield name, f"{root}{layers[start]}.{name.removeprefix(start)}"


def _ends(names: Sequence[str], in_layers: Collection[str]) -> tuple[list[str], list[str]]:
    """Give the names before the first layer, and those after the last."""
    places = [at for at, name in enumerate(names) if name in in_layers]
    return list(names[: places[0]]), list(names[places[-1] + 1 :])


def _doubts(
    held: Iterable[str], wanted: Iterable[str], shapes: Mapping[str, Shape], model: Architecture
) -> dict[tuple[str, str], tuple[bool, int]]:
    """List the pairs that may be one weight, with how far their modules and shapes differ."""
    doubts = {}
    for name, own in product(held, wanted):
        *modules, kind = name.split(".")
        if own.endswith(f".{kind}") and (gap := _gap(shapes[name], model.shape(own))) < 2:
            doubts[name, own] = own.split(".")[-2] not in modules, gap
    return doubts


def _pair(
    doubts: Mapping[tuple[str, str], tuple[bool, int]], needed: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Take the surest pairs first. Between weights that fit alike, the selection decides."""
    ranked = {pair: (*doubt, pair[0] not in needed) for pair, doubt in doubts.items()}
    while ranked:
        name, own = best = min(ranked, key=ranked.__getitem__)
        alike = [pair for pair in ranked if ranked[pair] == ranked[best]]
        if len(places := [new for old, new in alike if old == name]) > 1:
            raise _Unusual(f"{name} could be {' or '.join(places)}")
        if len(rivals := [old for old, new in alike if new == own and old in needed]) > 1:
            raise _Unusual(f"{' or '.join(rivals)} could be {own}, so --exclude all but one")
        yield best
        ranked = {pair: rank for pair, rank in ranked.items() if name != pair[0] and own != pair[1]}


def _gap(shape: Shape, expected: Sequence[int | None] | None) -> int:
    """Count the axes that differ. One may, for a slice or a vocabulary of another size."""
    if expected is None or len(expected) != len(shape):
        return 2
    return sum(size not in (None, own) for own, size in zip(shape, expected, strict=True))
