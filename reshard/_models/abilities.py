"""The namings and layouts that follow from each family's file, as `reshard families` lists them."""

from typing import NamedTuple

from reshard._core.facts import FamilyFiles
from reshard._models.catalog import Listed, catalog_of
from reshard._models.families import Family
from reshard._models.namings import NAMING_CHOICES, NAMINGS, Naming, related_namings


class Abilities(NamedTuple):
    title: str
    model_types: list[str]
    architecture: str
    namings: list[str]
    layouts: list[str]
    file: str


def known_families(own: FamilyFiles) -> list[Abilities]:
    """List a user's families, and then the shipped ones with the types that are left to them."""
    catalog = catalog_of(own)
    left = {one: [t for t in one.model_types if catalog.find(t) is one] for one in catalog}
    return [_abilities(listed, types) for listed, types in left.items() if types]


def _abilities(listed: Listed, model_types: list[str]) -> Abilities:
    family = listed.family
    able = (naming for naming in NAMINGS.values() if _can_express(naming, family))
    namings = dict.fromkeys(n.name if n.name in NAMING_CHOICES else n.framework for n in able)
    modules = [family.modules[role] for role in _roles_of(family)]
    layouts = {
        "tp": any(module.tp is not None for module in modules),
        "pp": True,
        "ep": any(module.per_expert for module in modules),
    }
    axes = [axis for axis, is_possible in layouts.items() if is_possible]
    architecture = family.file.architecture
    return Abilities(family.title, model_types, architecture, list(namings), axes, listed.path)


def _roles_of(family: Family) -> list[str]:
    """List the roles that a model of the family may need."""
    listed = family.file.beside_layers + family.file.in_layers
    roles = (pair for name in listed for pair in family.blocks[name].roles.items())
    return [role for role, module in roles if not module.is_optional]


def _can_express(naming: Naming, family: Family) -> bool:
    if not naming.has_family(family.title) or family.title not in (
        naming.only_for or [family.title]
    ):
        return False
    rules = (rule for name in related_namings(naming) for rule in family.rules[name])
    named = {role for rule in rules for role in rule.modules}
    return named.issuperset(_roles_of(family))
