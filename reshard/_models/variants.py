"""Where a framework's own model of a family differs from the family: see `Naming.families`."""

from collections.abc import Collection, Iterator, Mapping

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import ConversionError, some_of
from reshard._models.expressions import Expression
from reshard._models.matching import MatchedWeights, matched_by
from reshard._models.model import model_of
from reshard._models.name_maps import NameMap
from reshard._models.namings import Naming
from reshard._models.roles import ENDS, Role
from reshard._models.ties import AreEqual

_ROTARY_TABLE = "freqs_cis"


def require_family(checkpoint: Checkpoint, naming: Naming) -> None:
    """Refuse a model that the naming's framework does not have, if the config says which it is."""
    if not naming.families or checkpoint.config is None:
        return
    model = model_of(checkpoint.config)
    if model is None or not naming.has_family(model.family.title):
        kind = checkpoint.config.values.get("model_type")
        own = model.family.title if model else f"the model_type {kind!r:.60}"
        titles = [title for titles in naming.families for title in titles.split()]
        raise ConversionError(
            f"Of the models that {naming} has, reshard knows {', '.join(sorted(titles))}, and not "
            f"{own}."
        )


def check_variant(weights: MatchedWeights, naming: Naming) -> list[str]:
    """Refuse weights that the framework's model has no place for. Returns warnings."""
    model = weights.name_map.model
    require_family(weights.checkpoint, naming)
    biases = [name for name, match in weights.matches.items() if match.parameter == "bias"]
    if biases and not naming.has_biases:
        raise ConversionError(
            f"{weights.checkpoint.folder} has {some_of(biases)}, but the models of {naming} have "
            "no biases, and would load without them. If yours has, pass --like its checkpoint."
        )
    variant = naming.variant(model.family.title)
    if variant is None:
        return []
    for feature in _holding(variant.lacks, weights):
        raise ConversionError(f"The {model} has {feature}, which {naming} cannot build.")
    warnings = [
        f"The {model} sets {setting}, which {naming} ignores, so its outputs may differ."
        for setting in _holding(variant.ignores, weights)
    ]
    if variant.unties and model.flag("tie_word_embeddings"):
        warnings.append(
            f"{naming} does not tie this model's head to its embedding. Both get the tied "
            "weight, and will train apart."
        )
    return warnings


def _holding(conditions: Mapping[str, Expression], weights: MatchedWeights) -> Iterator[str]:
    def has(module: str) -> bool:
        return any(module in held for held in weights.modules.values())

    model = weights.name_map.model
    return (name for name, holds in conditions.items() if model.evaluate(holds, has=has))


def without_trainers_own(
    weights: MatchedWeights, target: Naming, like: MatchedWeights | None, are_equal: AreEqual
) -> MatchedWeights:
    """Leave out a trainer's own buffers, if the target has none. Warns unless they are 0."""
    checkpoint, model = weights.checkpoint, weights.name_map.model
    kept = _buffers_of(target, like)
    spare = [
        checkpoint.entries[name]
        for name, match in weights.matches.items()
        if model.modules[match.module].trainers_own and match.module not in kept
        if name in checkpoint.entries
    ]
    if not spare:
        return weights
    learned = [
        entry.name
        for entry in spare
        if not are_equal(entry.tensor, ops.zeros(entry.tensor.dtype, entry.tensor.shape))
    ]
    if learned:
        checkpoint = checkpoint.warn(
            f"The trainer learned {some_of(learned)}, which the result has no place for. Without "
            "that, tokens may go to other experts."
        )
    reason = f"the trainer's own buffer, which {model.family.title} does not have"
    return matched_by(checkpoint.without({e.name: reason for e in spare}), weights.name_map)


def completed(
    result: Checkpoint, source: MatchedWeights, target: NameMap, like: MatchedWeights | None
) -> Checkpoint:
    """Add what the target's model has and the source's has not. `like` shows it, if given."""
    model = target.model
    if not target.naming.families and like is None:
        return result
    added = [e for e in _zero_buffers(source, target, like) if e.name not in result.entries]
    if like and _ROTARY_TABLE in like.shapes and _ROTARY_TABLE not in result.entries:
        added.append(like.checkpoint.entries[_ROTARY_TABLE])  # Its length is that job's own.
    if not result.of_kind(Kind.WEIGHT):
        added = []
    copies = _state_for_head(result, target, like) if model.flag("tie_word_embeddings") else {}
    entries = [*result.entries.values(), *added, *copies.values()]
    return result.derived(entries, {copy.name: [name] for name, copy in copies.items()})


def _buffers_of(target: Naming, like: MatchedWeights | None) -> Collection[str]:
    """List the modules that the target holds even where the source has none."""
    if like is None:
        return target.zero_filled
    held = {module for modules in like.modules.values() for module in modules}
    own = {name for name, module in like.name_map.model.modules.items() if module.trainers_own}
    return held & {*own, *target.zero_filled}


def _zero_buffers(
    source: MatchedWeights, target: NameMap, like: MatchedWeights | None
) -> Iterator[Entry]:
    """Yield the biases of routers that had none. With zeros they choose the same experts."""
    model, modules = target.model, sorted(_buffers_of(target.naming, like))
    for layer in (match.layer for match in source.matches.values() if match.module == "router"):
        if target.naming.drops_multi_token and (layer or 0) >= model.layers:
            continue
        held = source.modules[layer]
        for module in modules:
            if module not in held and (match := target.rule_for(Role(module, layer=layer), held)):
                yield Entry(target.name(match), Kind.WEIGHT, ops.zeros(FLOAT32, (model.experts,)))


def _state_for_head(
    result: Checkpoint, target: NameMap, like: MatchedWeights | None
) -> dict[str, Entry]:
    """Copy a tied weight's optimizer state, for a model whose head is a parameter of its own."""
    embedding, head = (
        target.name(match) if (match := target.rule_for(Role(end), ())) else "" for end in ENDS
    )
    variant = target.naming.variant(target.model.family.title)
    unties = variant is not None and variant.unties
    if like is not None:
        unties = all(_state_of(like.checkpoint, name) for name in (embedding, head))
    if not unties or _state_of(result, head):
        return {}
    return {e.name: e.following(head, e.content) for e in _state_of(result, embedding)}


def _state_of(checkpoint: Checkpoint, weight: str) -> list[Entry]:
    return [entry for entry in checkpoint.of_kind(Kind.OPTIMIZER) if entry.parameter == weight]
