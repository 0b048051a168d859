"""Models whose state dict splits a parameter, while their optimizer keeps its state whole."""

from collections.abc import Iterable
from dataclasses import replace
from operator import is_

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._edits.attached import OWN
from reshard._models.matching import MatchedWeights, matched_by, try_matching
from reshard._models.name_maps import Match, NameMap
from reshard._models.translation import Values, Wanted, translate


def as_parameters(source: Checkpoint) -> Checkpoint:
    """Fuse a source's weights as their optimizer state is, as if it had been saved so."""
    names = source.weight_shapes()
    is_apart = any(entry.parameter not in names for entry in source.of_kind(Kind.OPTIMIZER))
    weights = try_matching(source) if names and is_apart and not source.source.problems else None
    fused = [match for match in weights.matches.values() if match.rule.for_state] if weights else []
    if weights is None or not fused:
        return source
    weights.require_fitting_config()
    return replace(_repack_weights(weights, fused), log=source.log)


def translate_to_state_dict(
    source: MatchedWeights,
    rotates: bool | None,
    wanted: Wanted,
    values: Values,
    like: MatchedWeights | None,
) -> Checkpoint:
    """Translate, with the optimizer state under the parameters that the target's model has."""
    saved, held = wanted.name_map, wanted.name_map.for_state()
    is_apart = like is None or any(match.rule.for_state for match in like.matches.values())
    if held is saved or not is_apart or not source.checkpoint.of_kind(Kind.OPTIMIZER):
        return translate(source, rotates, wanted, values)
    result = translate(source, rotates, wanted._replace(name_map=held), values)
    return _repack_weights(matched_by(result, saved), ())


def _repack_weights(weights: MatchedWeights, like: Iterable[Match]) -> Checkpoint:
    """Pack the weights by the rules of `like`, or else as is usual, and leave their state alone."""
    own = weights.name_map
    alone = {name: {OWN: slots[OWN]} for name, slots in weights.entries.items() if OWN in slots}
    shapes = {name: weights.shapes[name] for name in alone}
    wanted = Wanted(NameMap(own.model, own.naming).preferring(like), (), None, lambda _: 1, None)
    source = MatchedWeights(weights.checkpoint, own, alone, shapes)
    return translate(source, None, wanted, Values(lambda _: None, is_))
