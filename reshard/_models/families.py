"""A family's file, joined with the shipped blocks and names."""

import graphlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

from reshard._core.deferring import Regex
from reshard._core.errors import UsageError
from reshard._models.data_files import SHIPPED, look_up, read_shipped
from reshard._models.expressions import ALWAYS, NEVER, Expression
from reshard._models.name_rules import NameRule, Order
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming
from reshard._models.roles import MULTI_TOKEN, Block, Module
from reshard._models.towers import check_towers, moved, roots_in, with_prefixes

_NUMBERS = "layer|mtp|mtp_as_layer|mtp_stack|mtp_in_stack|expert|number"
_PATTERN = Regex(rf"([^{{}}]|\.\{{({_NUMBERS})\}}(?=\.))+")

Rules = dict[str, list[NameRule]]


class NameGroup(NamedTuple):
    """Names under one prefix. The fields that `NameRule` also has apply to all of them."""

    roles: Mapping[str, str]
    under: str = ""
    use: tuple[str, ...] = ()
    order: Order | None = None
    transposed: bool = False
    stacked: bool = False
    as_row: bool = False
    widened: bool = False
    rotates_neighbours: bool = False
    minus_one: bool = False
    minus_exp: bool = False
    uncut: bool = False
    inside: str | None = None
    beside: str | None = None
    written_for: str = ""
    for_state: bool = False


_PACKING = [field for field in NameGroup._fields if field in NameRule._fields]


class Recipe(NamedTuple):
    """How a trainer's own settings show a family, and give its config."""

    when: Expression = ALWAYS
    priority: int = 0
    refuse: Mapping[str, Expression] = {}
    config: tuple[str, ...] = ()
    keys: Mapping[str, Mapping[str, Expression | Mapping[str, Expression]]] = {}


class Description(NamedTuple):
    """A family's file. docs/families.md explains each key."""

    model_types: tuple[str, ...]
    title: str = ""
    architecture: str = ""
    like: str = ""
    only_for: tuple[str, ...] = ()
    layer: tuple[str, ...] = ()
    kind: Expression | None = None
    kinds: Mapping[str, tuple[str, ...]] = {}
    outside: tuple[str, ...] = ("ends",)
    optional: tuple[str, ...] = ()
    towers: tuple[str, ...] = ()
    roots: Mapping[str, Mapping[str, str]] = {}
    settings_in: str = ""
    tied: Expression | None = None
    saves_tied_head: bool = False
    defaults: Mapping[str, Any] = {}
    stated: Mapping[str, Any] = {}
    stated_sizes: Mapping[str, Expression] = {}
    older_keys: Mapping[str, str] = {}
    rotates_neighbours: Expression = NEVER
    numbered_layers: Expression = NEVER
    lacks: Mapping[str, Mapping[str, Expression]] = {}
    paired_layers: bool = False
    registered_before: Mapping[str, str] = {}
    sizes: Mapping[str, Expression] = {}
    nouns: Mapping[str, str] = {}
    blocks: Mapping[str, Block] = {}
    groups: Mapping[str, tuple[NameGroup, ...]] = {}
    names: Mapping[str, tuple[NameGroup, ...]] = {}
    megatron_settings: Mapping[str, Any] = {}
    args: Mapping[str, Recipe] = {}

    @property
    def beside_layers(self) -> tuple[str, ...]:
        return self.outside + self.towers

    @property
    def in_layers(self) -> tuple[str, ...]:
        """The blocks that some kind of layer has."""
        return self.layer + tuple(name for blocks in self.kinds.values() for name in blocks)


class _Shared(NamedTuple):
    """What blocks.toml and names.toml have for all families."""

    registered: tuple[str, ...] = ()
    sizes: Mapping[str, Expression] = {}
    nouns: Mapping[str, str] = {}
    blocks: Mapping[str, Block] = {}
    groups: Mapping[str, tuple[NameGroup, ...]] = {}
    names: Mapping[str, tuple[NameGroup, ...]] = {}


class Family:
    """A family's file, with all that it refers to looked up."""

    def __init__(
        self, path: str, file: Description, parent: "Family | None", is_users: bool
    ) -> None:
        """`file` has what it inherits from `parent`, but for groups and names."""
        shared = shared_blocks()
        self.path, self.file, self.title = path, file, file.title
        self.parent, self.is_users = parent, is_users
        self.nouns = {**shared.nouns, **file.nouns}
        self.blocks = self._find_blocks({**shared.blocks, **file.blocks})
        self.modules = _modules_in(self.blocks.values())
        self.own_modules = _modules_in(file.blocks.values())
        self.tower_modules = _modules_in(self.blocks[name] for name in file.towers)
        self.sizes = self._join_sizes(shared.sizes)
        self.registered = self._order_modules(shared.registered)
        known = _modules_in(shared.blocks.values()) | self.own_modules
        groups = dict(parent._groups if parent else _usual_names()[0])
        own = _expand_names(path, file, groups, known, checks=True)
        self._groups: Rules = groups
        self.stated_rules = own
        """The rules that this file itself has, whether or not its blocks have their roles."""
        self._own_rules: Rules = {n: own[n] + (parent._own_rules[n] if parent else []) for n in own}
        self.rules: Rules = {naming: self._rules_of(naming) for naming in NAMINGS}
        check_towers(path, file.towers, self.blocks, chain(*self.rules.values()))
        frameworks = {naming.framework: None for naming in NAMINGS.values()}
        for framework in file.only_for:
            look_up(frameworks, framework, "framework", f"{path}: only_for")
        for framework in file.lacks:
            look_up(frameworks, framework, "framework", f"{path}: lacks")

    def _rules_of(self, name: str) -> list[NameRule]:
        if not self.is_for(name):
            return []
        naming, own, modules = NAMINGS[name], self._own_rules[name], set(self.modules)
        copies = [
            rule._replace(pattern=rule.pattern.replace(start, other))
            for start, others in naming.multi_token_copies.items()
            for other in others
            for rule in own
            if start in rule.pattern
        ]
        if not naming.takes_multi_token and MULTI_TOKEN not in self.file.optional:
            modules -= self.blocks[MULTI_TOKEN].roles.keys()
        rules = (*sorted((*own, *copies), key=_is_for_any_layer), *usual_rules(name))
        fitting = [rule for rule in rules if modules >= set(rule.modules)]
        as_is = [role for role, module in self.modules.items() if module.as_is]
        return self.under_roots(with_prefixes(fitting, as_is, f"{self.path}: names.{name}"), name)

    def under_roots(self, rules: Iterable[NameRule], naming: str) -> list[NameRule]:
        """Move the names as the file's `roots` say, but for those of the towers."""
        roots = roots_in(naming, self.file.roots, f"{self.path}: roots")
        return [r if r.modules[0] in self.tower_modules else moved(r, roots) for r in rules]

    @cached_property
    def has_fixed_numbers(self) -> bool:
        """Whether any name has a number that counts nothing, as those of a Sequential do."""
        return any(
            re.search(r"\.\d+\.", r.pattern) for own in self._own_rules.values() for r in own
        )

    def users_rules(self, naming: str) -> list[NameRule]:
        """Return the rules that the files of --family state, before `roots` move them."""
        inherited = self.parent.users_rules(naming) if self.parent else []
        return self.stated_rules[naming] + inherited if self.is_users else []

    def is_for(self, naming: str) -> bool:
        """Whether the file gives the model's names in a naming."""
        frameworks = self.file.only_for
        return not frameworks or NAMINGS[naming].framework in (USUAL_NAMING, *frameworks)

    def _find_blocks(self, known: Mapping[str, Block]) -> dict[str, Block]:
        file, blocks = self.file, {}
        if bool(file.kinds) != bool(file.kind):
            raise UsageError(f"{self.path}: kind and kinds go together.")
        optional = (*file.optional, MULTI_TOKEN)
        lists = {"outside": file.outside, "layer": file.layer, "optional": optional}
        lists["towers"] = file.towers
        lists |= {f"kinds.{kind}": names for kind, names in file.kinds.items()}
        for key, names in lists.items():
            for name in names:
                block = look_up(known, name, "block", f"{self.path}: {key}")
                blocks[name] = block._replace(roles=_modules_in([block]))
                for role, module in block.roles.items():
                    if not module.as_is and not 0 <= (module.tp or 0) < len(module.shape):
                        lack = "the axis to cut" if module.shape else "a shape of one or more axes"
                        raise UsageError(f"{self.path}: blocks.{name}.{role} lacks {lack}.")
        return blocks

    def _join_sizes(self, shared: Mapping[str, Expression]) -> dict[str, Expression]:
        sizes = dict(shared)
        for block in self.blocks.values():
            sizes |= block.sizes
        sizes |= self.file.sizes
        try:
            graphlib.TopologicalSorter({name: size.names for name, size in sizes.items()}).prepare()
        except graphlib.CycleError as cycle:
            circle = " <- ".join(cycle.args[1])
            raise UsageError(f"{self.path}: sizes depend on themselves: {circle}.") from None
        return sizes

    def _order_modules(self, usual: Iterable[str]) -> list[str]:
        """Return the modules in the order in which transformers creates them."""
        modules, where = list(usual), f"{self.path}: registered_before"
        modules += [module for module in self.own_modules if module not in modules]
        for module, later in self.file.registered_before.items():
            look_up(dict.fromkeys(modules), module, "role", where)
            modules.remove(module)
            look_up(dict.fromkeys(modules), later, "other role", where)
            modules.insert(modules.index(later), module)
        return modules


def _is_for_any_layer(rule: NameRule) -> bool:
    """A multi-token layer takes such a name only if it has none of its own."""
    return "{layer}" in rule.pattern


def inheriting(file: Description, stated: Collection[str], parent: Description) -> Description:
    """Fill in the keys that a file does not state, and the entries that its tables lack."""
    fields = {}
    for key, inherited in parent._asdict().items():
        if key in ("groups", "names", "args"):
            continue
        if key not in stated:
            fields[key] = inherited
        elif isinstance(inherited, dict) and key != "kinds":
            fields[key] = inherited | getattr(file, key)
    # A family is recognized in a trainer's settings only by a condition of its own.
    recipes = {
        trainer: own._replace(
            refuse={**usual.refuse, **own.refuse},
            config=own.config or usual.config,
            keys={**usual.keys, **own.keys},
        )
        for trainer, own in file.args.items()
        for usual in [parent.args.get(trainer, Recipe())]
    }
    return file._replace(**fields, args=recipes)


def shared_blocks() -> _Shared:
    shared: _Shared = read_shipped("blocks.toml", _Shared)
    return shared


def usual_rules(naming: str) -> list[NameRule]:
    """Return the rules of a naming that all families share."""
    return _usual_names()[1][naming]


@cache
def _usual_names(checks: bool = False) -> tuple[Rules, Rules]:
    """Return the rules of the shipped groups, and those of each naming. A test `checks` them."""
    groups: Rules = {}
    known = _modules_in(shared_blocks().blocks.values())
    file = read_shipped("names.toml", _Shared)
    return groups, _expand_names(str(SHIPPED / "names.toml"), file, groups, known, checks)


def _modules_in(blocks: Iterable[Block]) -> dict[str, Module]:
    pairs = (pair for block in blocks for pair in block.roles.items())
    return {name: module for names, module in pairs for name in names.split()}


def _expand_names(
    path: str, file: Description | _Shared, groups: Rules, roles: Mapping[str, Module], checks: bool
) -> Rules:
    """Return a file's rules for each naming, and add its own groups to `groups`."""
    for name, listed in file.groups.items():
        groups[name] = list(_expand(listed, groups, roles, f"{path}: groups.{name}"))
    rules: Rules = {naming: [] for naming in NAMINGS}
    for namings, listed in file.names.items():
        where = f"{path}: names.{namings}"
        own = list(_expand(listed, groups, roles, where))
        for name in namings.split():
            look_up(rules, name, "naming", where).extend(own)
            for rule in own if checks else ():
                _check_rule(rule, NAMINGS[name], roles, where)
    return rules


def _check_rule(rule: NameRule, naming: Naming, roles: Mapping[str, Module], where: str) -> None:
    if not _PATTERN.fullmatch(rule.pattern):
        raise UsageError(f"{where}: {rule.pattern!r} is no pattern for a name.")
    if rule.order is Order.BY_RANK and not naming.rank_order_sign:
        raise UsageError(f"{where}: this naming has no order by_rank.")
    rows = {axis.text for role in rule.modules for axis in roles[role].shape[:1]}
    is_even = len(rule.modules) > 1 == len(rows)
    if rule.order is Order.ON_AXIS and (rule.transposed or not is_even):
        raise UsageError(f"{where}: on_axis is for several like roles, not transposed.")
    if rule.order is Order.BY_ROW and not is_even:
        raise UsageError(f"{where}: by_row is for several like roles.")
    if rule.beside is not None:
        look_up(roles, rule.beside, "role", where)
    has_experts = rule.stacked or "{expert}" in rule.pattern
    if any(roles[module].per_expert != has_experts for module in rule.modules):
        fault = "must be stacked or have {expert} if, and only if, its roles are per_expert"
        raise UsageError(f"{where}: {rule.pattern!r} {fault}.")


def _expand(
    listed: Iterable[NameGroup], groups: Rules, roles: Mapping[str, Module], where: str
) -> Iterator[NameRule]:
    for group in listed:
        rules = [rule for name in group.use for rule in look_up(groups, name, "group", where)]
        for names, pattern in group.roles.items():
            sections = tuple(tuple(part.split("+")) for part in names.split() or [names])
            modules = tuple(name for section in sections for name in section)
            for name in modules:
                look_up(roles, name, "role", where)
            rules.append(NameRule(pattern, modules, sections=sections if "+" in names else ()))
        yield from _as_members(group, rules)


def _as_members(group: NameGroup, rules: list[NameRule]) -> list[NameRule]:
    """Give rules the prefix and the packing of a group."""
    if packing := {field: value for field in _PACKING if (value := getattr(group, field))}:
        return [rule._replace(pattern=group.under + rule.pattern, **packing) for rule in rules]
    if not group.under:
        return rules
    return [NameRule._make((group.under + rule.pattern, *rule[1:])) for rule in rules]  # Faster.
