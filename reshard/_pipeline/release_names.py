"""Names that only a trainer's older releases have: see `written_for` in docs/families.md."""

from collections.abc import Iterator

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError
from reshard._formats.contract import Target
from reshard._models.matching import match_weights
from reshard._models.model import model_of
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_rules import NameRule


def with_release_names(name_map: NameMap, target: Target | None) -> NameMap:
    """Return a map that writes the names which the releases of --for have."""
    if target is None or not target.consumers.releases:
        return name_map
    rules = name_map.model.family.rules[name_map.naming.name]
    older = [Match(rule, "") for rule in rules if rule.written_for and _is_asked(rule, target)]
    return name_map.preferring(older) if older else name_map


def _is_asked(rule: NameRule, target: Target) -> bool:
    from packaging.version import Version

    program, _, bound = rule.written_for.partition("<")
    releases = [own for own in target.consumers.releases if own.consumer.name == program]
    are_older = {release.version < Version(bound) for release in releases}
    if len(are_older) > 1:
        raise ConversionError(
            f"No one result serves {' and '.join(map(str, releases))}: {rule.pattern}* is a name "
            f"only before {bound}. Convert once for each."
        )
    return True in are_older


def warn_of_other_releases_names(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Say if names that are kept are not those that the releases of --for have."""
    for name, wanted in _misnamed(checkpoint, target):
        return checkpoint.warn(
            f"{name} keeps its name, but the trainer of {target.consumers.releases[0]} has "
            f"{wanted}. --names {target.format.naming} gives it those names."
        )
    return checkpoint


def _misnamed(checkpoint: Checkpoint, target: Target) -> Iterator[tuple[str, str]]:
    model = model_of(checkpoint.config) if target.consumers.releases else None
    if model is None or not any(r.written_for for r in model.family.rules[target.format.naming]):
        return
    if weights := match_weights(checkpoint, model):
        name_map = with_release_names(weights.name_map, target)
        for name, match in weights.matches.items():
            wanted = name_map.rule_for(match.roles()[0], weights.modules.get(match.layer, ()))
            if wanted and bool(wanted.rule.written_for) != bool(match.rule.written_for):
                yield name, name_map.name(wanted)
