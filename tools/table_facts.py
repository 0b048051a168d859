"""What a server's keys show, layer by layer, beside the usual names of the same model."""

import functools
import sys
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from reshard._models.matching import try_matching
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_rules import Order
from reshard._models.name_tables import Extra, layer_of, quantization_of, table_type
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._models.server_keys import IN_WORDS, ServedWeights, short_name, stem_of
from reshard._pipeline.name_tables import without_empty
from reshard._pipeline.request import Request
from reshard._pipeline.steps import apply_edits
from reshard._storage.reader import Reader

Subject = tuple[str, str]
"""A field of `Change`, and the stem or name in it."""


class Sample(NamedTuple):
    """One layer of one model, or what lies outside its layers."""

    variant: str
    model_type: str
    quantization: str | None
    outside: bool
    features: frozenset[str]
    facts: dict[Subject, Any]
    """A false value says that the server does as usual."""


class Unexplained(Exception):
    """A table cannot say how the server holds a model."""


class Refusal(NamedTuple):
    """The features with which a release cannot hold a family that it otherwise has."""

    model_type: str
    features: tuple[str, ...]


def observe(
    folders: Mapping[str, Path], models: Mapping[str, Any]
) -> tuple[list[Sample], list[Refusal]]:
    """Give the samples of the variants that are explained, and what sets the others apart.

    A family's first variant is its plain one. Without that, the family is unknown.
    """
    samples, failed, plain = [], [], dict[str, ServedWeights]()
    for variant, folder in folders.items():
        usual = usual_weights(folder)
        plain.setdefault(table_type(usual.model), usual)
        try:
            if variant not in models:
                raise Unexplained("the release did not build it")
            samples += _samples(variant, usual, models[variant])
        except Unexplained as reason:
            print(f"{variant}: {reason}.", file=sys.stderr)
            failed.append(usual)
    refusals = {_refusal(usual, plain[table_type(usual.model)]) for usual in failed}
    unknown = {kind for kind, features in refusals if not features}
    samples = [sample for sample in samples if sample.model_type not in unknown]
    unseen = {quantization_of(usual.model) for usual in failed} - {s.quantization for s in samples}
    seen = {(sample.model_type, sample.quantization) for sample in samples}
    refusals |= {
        Refusal(kind, (quantization,))
        for (kind, _), (_, quantization) in product(seen, seen)
        if quantization and (kind, quantization) not in seen
    }
    return samples, [
        r for r in refusals if r.model_type not in unknown and r.features[0] not in unseen
    ]


def _refusal(failed: ServedWeights, plain: ServedWeights) -> Refusal:
    own, usual = failed.all_features, plain.all_features
    added = [word for word in IN_WORDS if word in own - usual][:1] or sorted(own - usual)
    features = added or [f"not {word}" for word in sorted(usual - own)]
    quantization = quantization_of(failed.model)
    return Refusal(table_type(failed.model), (quantization,) if quantization else tuple(features))


@functools.cache
def usual_weights(folder: Path) -> ServedWeights:
    request = Request({"names": "vllm"})
    with Reader() as reader:
        job = request.decide(request.open(folder, reader), reader, "model")
        weights = try_matching(without_empty(apply_edits(job)))
    assert weights is not None
    return ServedWeights(weights)


def _samples(variant: str, usual: ServedWeights, keys: Mapping[str, Any]) -> list[Sample]:
    model, layers = usual.model, (None, *range(usual.model.layers))
    kept = {alias: name for name, own in keys.items() for alias in (name, *own["aliases"])}
    facts: dict[int | None, dict[Subject, Any]] = {layer: {} for layer in layers}
    unclaimed = dict(keys)
    for name, match in usual.usual.items():
        if len(match.rule.modules) > 1 and not match.rule.stacked:
            parts = _parts(name, match, usual, unclaimed)
            facts[match.layer]["splits", stem_of(match)] = parts
            if parts:
                facts[match.layer]["lacks", short_name(match)] = False
                continue
        own = kept.get(name) or _moved(name, usual, kept)
        if name == usual.tied_end:  # A model may have no head at all, and use its embedding.
            own = own or kept.get(usual.usual_name_of("embedding"))
        facts[match.layer]["lacks", short_name(match)] = own is None
        if own is not None:
            facts[match.layer] |= _facts_of(name, match, own, unclaimed.pop(own), usual)
    if model.flag("tie_word_embeddings"):
        other_end = usual.usual_name_of("embedding")
        facts[None]["unties", ""] = unclaimed.pop(other_end, None) is not None
        # A rule for the embedding of tied classifiers must spare that of a first pipeline stage.
        facts[None].setdefault(("renames", other_end.removesuffix("weight")), False)
    for name, own in unclaimed.items():
        if own["value"] is None or layer_of(name) not in facts:
            raise Unexplained(f"it has {name}, which is no weight and no single number")
        if usual.weights.name_map.match(name):
            raise Unexplained(f"it has the parameter {name}, which the model lacks")
        extra = Extra(own["value"], own["dtype"], tuple(own["shape"]))
        facts[layer_of(name)]["extras", _short(name, usual)] = extra
    kind, quantization = table_type(model), quantization_of(model)
    return [
        Sample(variant, kind, quantization, at is None, frozenset(usual.features(at)), facts[at])
        for at in layers
    ]


def _parts(
    name: str, match: Match, usual: ServedWeights, unclaimed: dict[str, Any]
) -> tuple[str, ...]:
    """Claim the keys of a fused tensor's modules, if they lie apart under transformers' names."""
    plain = NameMap(usual.model, NAMINGS[USUAL_NAMING])
    parts = [part for role in match.roles() if (part := plain.rule_for(role, ()))]
    names = [plain.name(part) for part in parts]
    if name in unclaimed or not all(own in unclaimed for own in names):
        return ()
    dtype = usual.weights.checkpoint.entries[name].tensor.dtype.name
    if (held := {unclaimed.pop(own)["dtype"] for own in names}) != {dtype}:
        raise Unexplained(f"the parts of {name} are {sorted(held)}, and not {dtype}")
    return tuple(map(stem_of, parts))


def _moved(name: str, usual: ServedWeights, kept: Mapping[str, str]) -> str | None:
    """Find the one key that no usual name reaches, and that is this name with more in it."""
    reached = {kept[own] for own in usual.usual if own in kept}

    def extends(key: str) -> bool:
        letters = iter(key)
        is_alike = key.rpartition(".")[2] == name.rpartition(".")[2]
        return is_alike and layer_of(key) == layer_of(name) and all(c in letters for c in name)

    found = {key for alias, key in kept.items() if key not in reached and extends(alias)}
    if len(found) > 1:
        raise Unexplained(f"{name} may be any of {sorted(found)}")
    return next(iter(found), None)


def _facts_of(
    name: str, match: Match, own: str, held: Mapping[str, Any], usual: ServedWeights
) -> dict[Subject, Any]:
    tensor, stem = usual.weights.checkpoint.entries[name].tensor, stem_of(match)
    is_row = len(tensor.shape) == 1 and tuple(held["shape"]) == (1, *tensor.shape)
    if tuple(held["shape"]) != tensor.shape and not is_row:
        raise Unexplained(f"{own} is {held['shape']}, and not {list(tensor.shape)}")
    new = _short(own, usual).removesuffix(short_name(match).removeprefix(stem))
    new = stem if own == name else new  # A tower's names have numbers in them.
    facts: dict[Subject, Any] = {("renames", stem): new != stem and new, ("as_row", stem): is_row}
    module = usual.model.modules[match.module]
    # A convolution has a loader of its own, and interleaved parts are one matrix to every release.
    is_by_part = match.rule.order is Order.WHOLE and len(module.shape) == 2
    if len(match.rule.modules) > 1 and module.tp is not None and is_by_part:
        facts["cut_as_one", stem] = held.get("parts") == 1
    if match.parameter == "weight" and tensor.dtype.name == "bfloat16":
        facts["float32", stem] = held["dtype"] == "float32"
    elif held["dtype"] != tensor.dtype.name and match.parameter == "weight":
        raise Unexplained(f"{own} is {held['dtype']}, and not {tensor.dtype}")
    return facts


def _short(name: str, usual: ServedWeights) -> str:
    return name.removeprefix(usual.prefix_of(layer_of(name)))
