"""Names in a family's file that parse, but would give wrong weights or none."""

from collections.abc import Collection, Iterable, Iterator

from reshard._core.deferring import Regex
from reshard._models.families import Description, Family, usual_rules
from reshard._models.name_rules import NameRule, Order
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming, related_namings
from reshard._models.roles import ENDS
from reshard._models.towers import roots_in

_LAYER, _EXPERT = "{layer}", "{expert}"
_ROOT = Regex(r"([^{}.]+\.)*")
_RELEASES = Regex(r"([a-z-]+<[0-9]+(\.[0-9]+)*)?")


def name_faults(file: Description, family: Family) -> Iterator[str]:
    """Yield each fault, as the rest of a sentence that starts with the file's path."""
    yield from _table_faults(file, family)
    yield from _idle_roots(file, family)
    for naming in NAMINGS.values():
        stated = family.stated_rules[naming.name]
        if stated and not family.is_for(naming.name):
            yield f"names.{naming.name} has no effect. Add {naming.framework} to only_for."
        for rule in (rule for rule in stated if family.modules.keys() >= set(rule.modules)):
            faults = (
                *_number_faults(rule, family),
                *_neighbour_faults(rule, family),
                *_release_faults(rule, naming, family),
                *_root_faults(rule, naming, family),
                *_fusing_faults(rule, family),
                *_joining_faults(rule, family),
                *_storing_faults(rule, naming, family),
                *_ending_faults(rule, naming, family),
                *_own_module_faults(rule, naming, family),
            )
            yield from (f"names.{naming.name}: {rule.pattern!r} {fault}" for fault in faults)
        yield from (f"names.{naming.name}: {own}" for own in _place_faults(naming, family))
        for blocks in _each_kind(family.file):
            roles = _roles_in(blocks, family)
            yield from (f"names.{naming.name}: {own}" for own in _clashes(roles, naming, family))


def _table_faults(file: Description, family: Family) -> Iterator[str]:
    for key, tables in (("groups", file.groups), ("names", file.names)):
        for name, group in ((name, group) for name, own in tables.items() for group in own):
            if group.under[-1:] not in ("", ".", "_"):
                yield f"{key}.{name}.under must end in a dot, as {group.under + '.'!r} does."
            if not name.split() or not all(group.roles.values()):
                yield f"{key}.{name} has an empty name."
    for name, group in ((name, group) for name, own in file.names.items() for group in own):
        for role in (role for roles in group.roles for role in roles.replace("+", " ").split()):
            if role not in family.modules:
                yield f"names.{name}.{role} has no effect, since no listed block has that role."


def _idle_roots(file: Description, family: Family) -> Iterator[str]:
    for namings, roots in file.roots.items():
        patterns = [rule.pattern for name in namings.split() for rule in family.rules[name]]
        for old, new in roots.items():
            if patterns and not any(pattern.startswith(new) for pattern in patterns):
                yield f"roots.{namings} has no effect, since no name starts with {old!r}."
            if not _ROOT.fullmatch(old) or not _ROOT.fullmatch(new):
                yield f"roots.{namings} has {old!r} = {new!r}, but a root's words end in dots."


def _each_kind(file: Description) -> list[tuple[str, ...]]:
    """List the blocks outside the layers, and those of each kind of layer."""
    return [file.beside_layers, *(file.layer + own for own in file.kinds.values() or [()])]


def _roles_in(blocks: Iterable[str], family: Family) -> dict[str, None]:
    return {role: None for name in blocks for role in family.blocks[name].roles}


def _release_faults(rule: NameRule, naming: Naming, family: Family) -> Iterator[str]:
    if not _RELEASES.fullmatch(rule.written_for):
        yield 'has a written_for that is not of the form "megatron-core<0.17".'
    for own in family.under_roots([rule], naming.name) if rule.written_for else ():
        if _first_name(own, family.rules[naming.name]) == own:
            yield "would be written for every release. Put the name for the others before it."


def _first_name(rule: NameRule, rules: Iterable[NameRule]) -> NameRule | None:
    alike = (own for own in rules if ("{mtp" in own.pattern) == ("{mtp" in rule.pattern))
    return next((own for own in alike if rule.modules[0] in own.modules), None)


def _number_faults(rule: NameRule, family: Family) -> Iterator[str]:
    numbers = sum(map(rule.pattern.count, (_LAYER, "{mtp}", "{mtp_as_layer}", "{mtp_stack}")))
    if numbers > 1 or rule.pattern.count("{expert}") > 1:
        yield "has a number twice."
    for role in rule.modules:
        blocks = {name for name, block in family.blocks.items() if role in block.roles}
        if not numbers and not blocks.isdisjoint(family.file.in_layers):
            yield f"lacks {_LAYER}, but each layer has its own {role}."
        if numbers and not blocks.isdisjoint(family.file.beside_layers):
            yield f"has a layer's number, but {role} is outside the layers."


def _neighbour_faults(rule: NameRule, family: Family) -> Iterator[str]:
    layers = (_roles_in(own + family.file.optional, family) for own in _each_kind(family.file))
    together = {rule.beside, *rule.modules}
    if rule.beside in family.modules and not any(together <= own.keys() for own in layers):
        yield f"is written only beside {rule.beside}, which its layer never has."


def _root_faults(rule: NameRule, naming: Naming, family: Family) -> Iterator[str]:
    """Find a name that is spelled with its new root, and so would get that twice."""
    [moved] = family.under_roots([rule], naming.name)
    for old, new in roots_in(naming.name, family.file.roots, family.path).items():
        if moved != rule and len(new) > len(old) and rule.pattern.startswith(new):
            yield f"would become {moved.pattern!r} by roots. Start it with {old!r}, not {new!r}."


def _fusing_faults(rule: NameRule, family: Family) -> Iterator[str]:
    modules, listed = [family.modules[role] for role in rule.modules], ", ".join(rule.modules)
    if len(set(rule.modules)) < len(rule.modules):
        yield "has a role twice."
    if len({(len(module.shape), module.tp) for module in modules}) > 1:
        yield f"fuses {listed}, which must then have the same tp and as many axes."
    if rule.order is Order.BY_UNIT and len(modules) > 1 and not any(m.units for m in modules):
        yield f"is fused by_unit, but none of {listed} has units."


def _storing_faults(rule: NameRule, naming: Naming, family: Family) -> Iterator[str]:
    axes, listed = len(family.modules[rule.modules[0]].shape), ", ".join(rule.modules)
    for key in ("as_row", "minus_one", "minus_exp"):
        if getattr(rule, key) and axes != 1:
            yield f"is stored {key}, but {listed} is no vector. That key is for its whole table."
    if rule.transposed and axes > 2:
        yield f"is transposed, but {listed} is no matrix."
    if not NAMINGS[naming.framework].cuts:
        return
    if rule.uncut or rule.sections:
        yield f"has uncut or a +, but the formats of {naming} cut by tp and order alone."
    is_cut = family.modules[rule.modules[0]].tp is not None
    if rule.stacked or (is_cut and (rule.as_row or rule.order is Order.ON_AXIS)):
        yield f"has an axis before its rows, which the formats of {naming} cannot share out."


def _joining_faults(rule: NameRule, family: Family) -> Iterator[str]:
    modules = family.modules
    if rule.sections and rule.order is not Order.WHOLE:
        yield "has roles joined by +, so its order must be whole."
    for section in rule.sections:
        if len(section) > 1 and len({modules[role].units or role for role in section}) > 1:
            yield f"joins {'+'.join(section)}, which must then have the same units."


def _ending_faults(rule: NameRule, naming: Naming, family: Family) -> Iterator[str]:
    """Find a module's name without its dot, which would be written as the name of the weight."""
    if rule.takes_suffix or rule.stacked:
        return
    if any(own.pattern == f"{rule.pattern}." for own in usual_rules(naming.name)):
        yield "is a module, so it must end in a dot."
    usual = next((own for own in family.rules[USUAL_NAMING] if own.modules == rule.modules), rule)
    is_module = naming.framework != USUAL_NAMING and usual.pattern.endswith(".")
    if is_module and not rule.pattern.endswith("weight"):
        yield (
            "would be the tensor's whole name. End it in a dot or, if that is meant, spell its "
            f"{USUAL_NAMING} name {usual.pattern + 'weight'!r}."
        )


def _place_faults(naming: Naming, family: Family) -> Iterator[str]:
    """Find names, as `roots` leave them, by which a format would not find a weight's rank."""
    if not NAMINGS[naming.framework].cuts:
        return
    usual = usual_rules(naming.name)
    both = next(own.pattern for own in usual if _LAYER in own.pattern and _EXPERT in own.pattern)
    layers, _, within = both.partition(f"{_LAYER}.")
    places = {_LAYER: layers + _LAYER, _EXPERT: within.partition(_EXPERT)[0] + _EXPERT}
    for rule in family.rules[naming.name]:
        for number, place in places.items():
            if number in rule.pattern and f".{place}" not in f".{rule.pattern}":
                yield f"{rule.pattern!r} must be under {place}., which is where {naming} has those."
        if rule.modules[0] in ENDS:
            ends = [f".{own.name('weight')}" for own in usual if own.modules == rule.modules]
            if not f".{rule.name('weight')}".endswith(tuple(ends)):
                yield f"{rule.pattern!r} must be {ends[0][1:]!r}, by which {naming} pads and ties."


def _own_module_faults(rule: NameRule, naming: Naming, family: Family) -> Iterator[str]:
    """Compare a name with what the framework's own module of that name does."""
    if not (cuts := NAMINGS[naming.framework].cuts):
        return
    usual = usual_rules(naming.name)
    name = _module_of(rule)
    axis = 0 if name in cuts["rows"] else 1 if name in cuts["columns"] else None
    stated = family.modules[rule.modules[0]].tp
    is_cut_by_name = stated is None and rule.modules[0] not in family.own_modules
    if axis is not None and (rule.transposed or not (stated == axis or is_cut_by_name)):
        yield f"is cut along axis {axis} by {naming}. It needs tp = {axis}, and is not transposed."
    for own in usual:
        yield from _order_faults(rule, own)


def _order_faults(rule: NameRule, usual: NameRule) -> Iterator[str]:
    name = _module_of(rule)
    if name != _module_of(usual) or min(len(rule.modules), len(usual.modules)) < 2:
        return
    if rule.order is not usual.order:
        yield f'needs order = "{usual.order.name.lower()}", as every {name} has.'
    common = [role for role in rule.modules if role in usual.modules]
    if common != sorted(common, key=usual.modules.index):
        yield f"must have its roles in the order {' '.join(usual.modules)}, as every {name} has."


def _module_of(rule: NameRule) -> str:
    return rule.name("weight").removesuffix(".weight").rpartition(".")[2]


def _clashes(roles: Collection[str], naming: Naming, family: Family) -> Iterator[str]:
    """Find roles of one layer that share a name, and those that would be written twice."""
    related = related_namings(naming)
    stated = {rule for own in related for rule in family.under_roots(family.stated_rules[own], own)}
    rules = _rules_within(roles, naming, family) if stated else []
    usable = [rule for rule in rules if rule.beside in (None, *roles)]
    written = {role: rule for rule in reversed(usable) for role in rule.modules}
    read = {rule.name("weight"): rule for rule in reversed(rules)}
    for role, rule in written.items():
        other = read[rule.name("weight")]
        is_in_heads_place = (other.modules, rule.modules) == (("head",), ("score",))
        if other.modules != rule.modules and stated & {other, rule} and not is_in_heads_place:
            yield (
                f"{other.modules[0]} and {role} are both called {rule.pattern!r}. Give one of them "
                "another name."
            )
        for other in map(written.__getitem__, rule.modules):
            if other != rule and stated & {other, rule}:
                yield (
                    f"{rule.pattern!r} would repeat what is in {other.pattern!r}. Name all of "
                    f"{', '.join(rule.modules)}."
                )


def _rules_within(roles: Collection[str], naming: Naming, family: Family) -> list[NameRule]:
    rules = (rule for own in related_namings(naming) for rule in family.rules[own])
    return [r for r in rules if "{mtp" not in r.pattern and all(m in roles for m in r.modules)]
