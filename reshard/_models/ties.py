"""Weights that a model uses twice, and that each framework stores under other names."""

from collections.abc import Callable, Sequence

from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.attached import OWN, Attached
from reshard._models.matching import MatchedWeights
from reshard._models.name_maps import NameMap
from reshard._models.roles import Role

AreEqual = Callable[[Node, Node], bool]
_ENDS = ("embedding", "head")


def with_shared_weights(
    parts: dict[Role, Attached],
    source: MatchedWeights,
    target: NameMap,
    tied_names: Sequence[str],
    are_equal: AreEqual,
) -> dict[str, str]:
    """Change `parts` to the copies that the target stores. Returns what that leaves out."""
    model, dropped = source.name_map.model, dict[str, str]()
    ends = [parts[Role(module)] for module in _ENDS if Role(module) in parts]
    originals = dict(zip(_ENDS, (parts.get(Role(module)) for module in _ENDS), strict=True))
    if model.is_tied and ends and tied_names:
        originals = dict.fromkeys(_ENDS, ends[0])
        modules = source.modules.get(None, {})
        has_head = "head" in modules or (
            model.predicts_tokens is not False
            and source.name_map.root != ""
            and "score" not in modules
        )
        is_left_out = len(ends) == 1 and all(module in modules for module in _ENDS)
        kept = list(tied_names) if has_head else ["embedding"]
        if not is_left_out or len(kept) == 1:
            why = f"tie_word_embeddings is true in the {model}"
            dropped |= _tie(parts, kept, why, are_equal)
    for layer, modules in source.modules.items():
        for module, original in originals.items() if "mtp_projection" in modules else ():
            copy = Role(f"mtp_{module}", "weight", layer)
            has_place = target.spell(copy, modules) is not None
            if copy in parts and not has_place:
                why = f"the {target.naming.name} naming has one for both"
                dropped |= _as_repeat(parts.pop(copy), original, why, are_equal)
            elif has_place and original and source.name_map.spell(copy, modules) is None:
                _put_weight(parts, copy, original)
    return dropped


def _tie(
    parts: dict[Role, Attached], kept: Sequence[str], why: str, are_equal: AreEqual
) -> dict[str, str]:
    """The first name that stays gets the optimizer state."""
    ends = {module: parts.pop(Role(module)) for module in _ENDS if Role(module) in parts}
    first, *rest = sorted(ends.values(), key=lambda bundle: bundle is not ends.get(kept[0]))
    dropped = {}
    for other in rest:
        dropped = _as_repeat(other, first, why, are_equal)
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


def _as_repeat(
    copy: Attached, original: Attached | None, why: str, are_equal: AreEqual
) -> dict[str, str]:
    one, other = copy.elementwise.get(OWN), original and original.elementwise.get(OWN)
    if one and not (other and are_equal(one.tensor, other.tensor)):
        raise ConversionError(
            f"{one.entry.name} differs from {other.entry.name if other else 'the embedding'}, but "
            f"{why}. Correct the config, --exclude one of the two, or pass --names keep."
        )
    reason = f"tied to {other.entry.name}" if other else "the state of a tied weight"
    return {strand.entry.name: reason for strand in copy.members.values()}
