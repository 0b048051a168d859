"""Tied weights: one tensor, which each form stores under other names."""

from collections.abc import Callable, Sequence

from reshard._architectures.reading import Reading
from reshard._core.errors import NamingError
from reshard._core.graph import Node
from reshard._edits.attached import OWN, Attached

AreEqual = Callable[[Node, Node], bool]


def retie(
    live: dict[str, Attached],
    reading: Reading,
    choose: Callable[[Sequence[str], str], Sequence[str]],
    are_equal: AreEqual,
) -> dict[str, str]:
    """Put each tied weight under the names that `choose` gives, and return what that leaves out."""
    dropped: dict[str, str] = {}
    for tie in dict.fromkeys(reading.architecture.ties.values()):
        held = sorted((name for name in tie.names if name in live), key=lambda n: n != tie.saved)
        apart = [name for name in held if _differs(live[name], live[held[0]], are_equal)]
        if apart and not reading.architecture.ties_regardless:
            raise NamingError(
                f"{_stored(live[apart[0]])} differs from {_stored(live[held[0]])}, but the "
                f"{reading.architecture} ties them. Set its tie_word_embeddings to false, or "
                "--exclude one of the two."
            )
        if parts := {name: live.pop(name) for name in held if name not in apart}:
            wanted = [name for name in choose(tie.names, tie.saved) if name not in apart]
            dropped |= _store(live, parts, _not_left_out(wanted, parts, reading))
    return dropped


def _not_left_out(wanted: list[str], parts: dict[str, Attached], reading: Reading) -> list[str]:
    """Keep out a name that the user has left out, as long as another one stays."""
    return [name for name in wanted if name in parts or name not in reading.live] or wanted


def _store(
    live: dict[str, Attached], parts: dict[str, Attached], names: list[str]
) -> dict[str, str]:
    """Give the weight to all the names, and its optimizer state to the first."""
    ordered = [parts[name] for name in sorted(parts, key=lambda own: [own] != names[:1])]
    whole = ordered[0]
    for part in ordered[1:]:
        whole = whole._replace(
            elementwise={**part.elementwise, **whole.elementwise},
            others={**part.others, **whole.others},
            obstacle=whole.obstacle or part.obstacle,
        )
    live[names[0]] = whole
    if weight := whole.elementwise.get(OWN):
        for name in names[1:]:
            own = parts[name].elementwise.get(OWN, weight) if name in parts else weight
            live[name] = Attached(None, {OWN: own._replace(content=weight.content)}, {})
    used = {own.entry.name for name in names if name in live for own in live[name].members.values()}
    why = f"tied to {weight.entry.name}" if weight else "the state of a tied weight"
    members = (own for part in ordered for own in part.members.values())
    return {own.entry.name: why for own in members if own.entry.name not in used}


def _differs(one: Attached, other: Attached, are_equal: AreEqual) -> bool:
    own, partner = one.elementwise.get(OWN), other.elementwise.get(OWN)
    return own is not None and partner is not None and not are_equal(own.tensor, partner.tensor)


def _stored(part: Attached) -> str:
    return part.elementwise[OWN].entry.name
