"""Weights that a model uses twice, and that each framework stores under other names."""

from collections.abc import Callable, Mapping, Sequence

from reshard._core.errors import NamingError
from reshard._core.graph import Node
from reshard._edits.attached import OWN, Attached
from reshard._models.matching import MatchedWeights
from reshard._models.name_maps import NameMap
from reshard._models.roles import ENDS, Role

AreEqual = Callable[[Node, Node], bool]


def share_weights(
    parts: dict[Role, Attached],
    source: MatchedWeights,
    target: NameMap,
    tied_names: Sequence[str],
    are_equal: AreEqual,
) -> dict[str, str]:
    """Change `parts` to the copies that the target stores, and return what that leaves out."""
    model, dropped = source.name_map.model, dict[str, str]()
    originals = {module: parts.get(Role(module)) for module in ENDS}
    ends = list(filter(None, originals.values()))
    if model.flag("tie_word_embeddings") and ends and tied_names:
        originals = dict.fromkeys(ENDS, ends[0])
        is_left_out = len(ends) == 1 and source.modules.get(None, {}).keys() >= set(ENDS)
        kept = tied_names if has_head(source) else ["embedding"]
        if not is_left_out or len(kept) == 1:
            dropped = _tie(parts, kept, f"tie_word_embeddings is true in the {model}", are_equal)
    return dropped | _share_with_multi_token(parts, originals, source, target, are_equal)


def has_head(source: MatchedWeights) -> bool:
    """Whether the model has a head over the vocabulary, stored or not."""
    modules, name_map = source.modules.get(None, {}), source.name_map
    is_other = name_map.model.predicts_tokens is False or name_map.root == "" or "score" in modules
    return "head" in modules or not is_other


def _share_with_multi_token(
    parts: dict[Role, Attached],
    originals: Mapping[str, Attached | None],
    source: MatchedWeights,
    target: NameMap,
    are_equal: AreEqual,
) -> dict[str, str]:
    """Drop or add the multi-token layers' copies of the embedding and the head."""
    dropped: dict[str, str] = {}
    for layer, modules in source.modules.items():
        if "mtp_projection" not in modules:
            continue
        for module, original in originals.items():
            copy = Role(f"mtp_{module}", "weight", layer)
            has_place = target.rule_for(copy, modules) is not None
            if copy in parts and not has_place:
                why = f"the {target.naming.name} naming has one for both"
                dropped |= _drop_repeat(parts.pop(copy), original, why, are_equal)
            elif has_place and original and source.name_map.rule_for(copy, modules) is None:
                _put_weight(parts, copy, original)
    return dropped


def _tie(
    parts: dict[Role, Attached], kept: Sequence[str], why: str, are_equal: AreEqual
) -> dict[str, str]:
    """Store the tied weight under the `kept` modules. The first gets the optimizer state."""
    ends = {module: parts.pop(Role(module)) for module in ENDS if Role(module) in parts}
    first, *rest = sorted(ends.values(), key=lambda end: end is not ends.get(kept[0]))
    dropped = {}
    for other in rest:
        dropped = _drop_repeat(other, first, why, are_equal)
        dropped = {
            s.entry.name: dropped[s.entry.name]
            for slot, s in other.members.items()
            if slot in first.members
        }
        first = first._replace(
            elementwise={**other.elementwise, **first.elementwise},
            others={**other.others, **first.others},
            obstacle=first.obstacle or other.obstacle,
        )
    parts[Role(kept[0])] = first
    for module in kept[1:]:
        _put_weight(parts, Role(module), first)
        if module in ends and OWN in ends[module].elementwise:
            own = ends[module].elementwise[OWN]
            parts[Role(module)] = Attached(
                None, {OWN: own._replace(content=first.elementwise.get(OWN, own).content)}, {}
            )
            dropped.pop(own.entry.name, None)
    return dropped


def _put_weight(parts: dict[Role, Attached], role: Role, original: Attached) -> None:
    if OWN in original.elementwise:
        parts[role] = Attached(None, {OWN: original.elementwise[OWN]}, {})


def _drop_repeat(
    copy: Attached, original: Attached | None, why: str, are_equal: AreEqual
) -> dict[str, str]:
    one, other = copy.elementwise.get(OWN), original and original.elementwise.get(OWN)
    if one and not (other and are_equal(one.tensor, other.tensor)):
        raise NamingError(
            f"{one.entry.name} differs from {other.entry.name if other else 'the embedding'}, but "
            f"{why}. Correct the config, or --exclude one of the two."
        )
    reason = f"tied to {other.entry.name}" if other else "the state of a tied weight"
    return {member.entry.name: reason for member in copy.members.values()}
