"""What a family's file says of towers beside the language model, such as a vision encoder."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from reshard._core.errors import UsageError
from reshard._models.data_files import look_up
from reshard._models.name_rules import NameRule
from reshard._models.namings import NAMINGS
from reshard._models.roles import Block


def roots_in(naming: str, roots: Mapping[str, Mapping[str, str]], where: str) -> dict[str, str]:
    """Return the new root for each old one in a naming."""
    moves: dict[str, str] = {}
    for namings, own in roots.items():
        if NAMINGS[naming] in [look_up(NAMINGS, name, "naming", where) for name in namings.split()]:
            moves |= own
    return moves


def moved(rule: NameRule, roots: Mapping[str, str]) -> NameRule:
    """Give a name the new root for the longest old one that it starts with."""
    old = max(filter(rule.pattern.startswith, roots), key=len, default=None)
    return rule if old is None else rule._replace(pattern=roots[old] + rule.pattern[len(old) :])


def with_prefixes(
    rules: Sequence[NameRule], as_is: Collection[str], where: str
) -> Iterator[NameRule]:
    """Repeat each name that is `inside` a role, under each of that role's prefixes."""
    for rule in rules:
        if rule.inside is None:
            yield rule
            continue
        outer = [own for own in rules if own.modules == (rule.inside,)]
        if not outer or rule.inside not in as_is:
            fault = "no role that is as_is and has a name there"
            raise UsageError(f"{where}: inside is {rule.inside!r}, which is {fault}.")
        for own in outer:
            pattern = own.pattern + rule.pattern
            yield rule._replace(pattern=pattern, written_for=own.written_for, inside=None)


def check_towers(
    path: str, towers: Collection[str], blocks: Mapping[str, Block], rules: Iterable[NameRule]
) -> None:
    """Refuse `times` and `as_is` outside the towers, and names that do not suit them."""
    numbered = {role for block in blocks.values() if block.times for role in block.roles}
    as_is = {role for block in blocks.values() for role, own in block.roles.items() if own.as_is}
    _check_other_blocks(path, towers, blocks)
    for rule in rules:
        if fault := _fault_of(rule, numbered, as_is):
            raise UsageError(f"{path}: names: {rule.pattern!r} {fault}.")


def _check_other_blocks(path: str, towers: Collection[str], blocks: Mapping[str, Block]) -> None:
    for name in blocks.keys() - towers:
        if blocks[name].times or any(own.as_is for own in blocks[name].roles.values()):
            raise UsageError(f"{path}: blocks.{name} has times or as_is, so list it in towers.")
        for tower, role in ((own, role) for own in towers for role in blocks[own].roles):
            if role in blocks[name].roles:
                raise UsageError(
                    f"{path}: blocks.{tower}.{role} is also a role of {name}. Give it another name."
                )


def _fault_of(rule: NameRule, numbered: set[str], as_is: set[str]) -> str | None:
    if any((role in numbered) != ("{number}" in rule.pattern) for role in rule.modules):
        return "must have {number} if, and only if, its block has times"
    if as_is.isdisjoint(rule.modules):
        return None
    is_prefix = rule.pattern.endswith(".") and "{" not in rule.pattern
    is_plain = rule.packing == NameRule(modules=rule.modules[:1]).packing
    if not (is_prefix and is_plain):
        return "is for a role that is as_is, so it must end in a dot, and have no number or packing"
    return None
