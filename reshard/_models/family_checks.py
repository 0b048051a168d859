"""Faults in a family's file that loading it does not find, and that a job might never reach.

Each job checks the files of --family, and the tests check the shipped ones.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from reshard._core.errors import UsageError, suggestion
from reshard._models.catalog import Listed
from reshard._models.data_files import TYPE_NAMES, look_up
from reshard._models.derived_configs import shared_recipes
from reshard._models.expressions import EVERYWHERE, Expression
from reshard._models.families import Description, Family, NameGroup, shared_blocks
from reshard._models.megatron_settings import FLAGS, USUAL
from reshard._models.model import CONFIG_FUNCTIONS
from reshard._models.name_checks import name_faults
from reshard._models.roles import Module

_FUNCTIONS = {
    "kind": (*CONFIG_FUNCTIONS, "item"),
    "needed": (*CONFIG_FUNCTIONS, "item", "has", "lists", "predicts_tokens"),
}
_LOOKS_TRUE_OR_FALSE = ("true", "false", "yes", "no", "on", "off")
_NEAR = 0.9

_Keys = tuple[str, ...]


def check_family(listed: Listed, heirs: Sequence[Listed]) -> None:
    """Refuse a faulty file. Its parts may be used by `heirs`: itself, and those like it."""
    file, family = listed.description, listed.family
    _check_recipes(file, family)
    for keys, expression in _expressions(file):
        _check_expression(keys, expression, family)
    checks = (
        _value_faults(file),
        _setting_faults(file),
        _layer_faults(file, family),
        _hidden_roles(file, family),
        _role_faults(file, family),
        _unused_parts(file, [heir.family for heir in heirs]),
        name_faults(file, family),
    )
    if fault := next((fault for faults in checks for fault in faults), None):
        raise UsageError(f"{listed.path}: {fault}")


def _expressions(value: Any, keys: _Keys = ()) -> Iterator[tuple[_Keys, Expression]]:
    """Yield each expression within a value, with the keys that lead to it."""
    if isinstance(value, Expression):
        yield keys, value
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, item in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _expressions(item, (*keys, key))
    elif isinstance(value, tuple):
        for item in value:
            yield from _expressions(item, keys)


def _check_expression(keys: _Keys, expression: Expression, family: Family) -> None:
    where, text = expression.where, expression.text.strip()
    if text in expression.names - {"true", "false"} and text.lower() in _LOOKS_TRUE_OR_FALSE:
        raise UsageError(f"{where} must be true, false or an expression, not {text!r}.")
    if "layer" in expression.names and keys[-1] not in _FUNCTIONS and keys[0] != "args":
        raise UsageError(f"{where} is the same for all layers. Only kind and needed have layer.")
    functions = _FUNCTIONS.get(keys[-1], CONFIG_FUNCTIONS)
    if keys[0] == "args":
        functions = shared_recipes()[keys[1]].functions
    known = [*functions, *EVERYWHERE]
    for name, arguments in expression.calls:
        if name not in known:
            advice = suggestion(name, known) or f" It has {', '.join(known)}."
            raise UsageError(f"{where}: there is no function {name} here.{advice}")
        if name in ("has", "lists"):
            _check_parts(name, arguments, where, family)


def _check_parts(function: str, names: Sequence[str], where: str, family: Family) -> None:
    blocks = {**shared_blocks().blocks, **family.file.blocks}
    roles = {role: block for block in blocks.values() for role in block.names}
    known, what = (roles, "role") if function == "has" else (blocks, "block")
    for name in names:
        look_up(known, name, what, where)


def _check_recipes(file: Description, family: Family) -> None:
    for trainer, own in file.args.items():
        where, recipe = f"{family.path}: args.{trainer}", family.file.args[trainer]
        shared = look_up(shared_recipes(), trainer, "trainer", where)
        if not recipe.config:
            raise UsageError(f"{where}.config is missing. It lists the tables of keys.")
        for name in recipe.config:
            look_up({**shared.keys, **recipe.keys}, name, "table of keys", f"{where}.config")
        for name in own.keys.keys() - {*recipe.config, *shared.config}:
            raise UsageError(
                f"{where}.keys.{name} has no effect. List it in args.{trainer}.config."
            )
        parent = family.parent
        if parent and not file.architecture and file.model_types[0] not in parent.file.model_types:
            raise UsageError(f"{family.path}: architecture is missing. A derived config names it.")


def _value_faults(file: Description) -> Iterator[str]:
    for table in (
        "defaults",
        "stated",
        "stated_sizes",
        "older_keys",
        "sizes",
        "nouns",
        "megatron_settings",
    ):
        for key in getattr(file, table).keys() & Description._fields:
            yield f"{table}.{key} is a key of the file itself. Put it above the first [table]."
    for table in ("defaults", "stated"):
        for key, value in getattr(file, table).items():
            if isinstance(value, str) and (value.lower() in ("true", "false") or value.isdecimal()):
                yield f"{table}.{key} is a value and no expression. Write {value.lower()} unquoted."
            elif json.dumps(value, default=lambda _: None) != json.dumps(value, default=str):
                yield f"{table}.{key} has a date or a time, which a config cannot hold."


def _setting_faults(file: Description) -> Iterator[str]:
    """Check Megatron's settings. Any of its args may be one, so only near misses are unknown."""
    types: dict[str, type] = dict.fromkeys(FLAGS, bool) | dict.fromkeys(USUAL.sizes, int)
    types |= {name: type(values[0]) for name, values in USUAL.choices.items()}
    newer = {old: new for new, old in USUAL.older_names.items()}
    for name, stated in file.megatron_settings.items():
        key, found = f"megatron_settings.{name}", stated if isinstance(stated, list) else [stated]
        wanted = [types[name]] if name in types else [bool, int, float, str]
        if not any({*map(type, found)} == {kind} for kind in wanted):
            words = " or ".join(TYPE_NAMES[kind] for kind in wanted)
            yield f"{key} must be {words}, or a list of such, not {stated!r:.60}."
        for meant in get_close_matches(name, types, 1, _NEAR) if name not in types else ():
            yield f"{key} is no setting of Megatron. Did you mean {meant}?"
        if name in newer:
            yield f"{key} is an older name. Write {newer[name]}, which stands for both."


def _layer_faults(file: Description, family: Family) -> Iterator[str]:
    whole = family.file
    if not whole.layer and not whole.kinds:
        yield "layer is missing. It lists the blocks of each layer."
    if "embedding" not in family.modules:
        yield 'outside has no block with the role embedding. Add "ends".'
    for name in {*whole.beside_layers}.intersection(whole.in_layers):
        yield f"outside or towers lists {name}, and so does a layer."
    spellings = [spelling for key in file.kinds for spelling in key.split()]
    for spelling in (own for own in spellings if spellings.count(own) > 1):
        yield f"kinds has {spelling} twice."
    for name in {*whole.outside}.intersection(whole.towers):
        yield f"outside lists {name}, and so does towers."


def _hidden_roles(file: Description, family: Family) -> Iterator[str]:
    for name in (own for own in file.blocks if own in family.blocks):
        for role, module in family.blocks[name].roles.items():
            if _meaning(family.modules[role]) != _meaning(module):
                yield (
                    f"blocks.{name}.{role} has no effect, since a block that is listed later has "
                    "that role too. Give it another name, or list this block last."
                )


def _meaning(module: Module) -> object:
    return [length.text for length in module.shape], module.tp, module.units, module.per_expert


def _role_faults(file: Description, family: Family) -> Iterator[str]:
    mentioned = {name for _, own in _expressions(family.file) for name in own.words}
    sizes = [*family.sizes, *mentioned, *family.file.defaults, *family.nouns]
    for name, block in file.blocks.items():
        if len(set(block.names)) < len(block.names) or not block.names:
            yield f"blocks.{name} must have one or more roles, each of them once."
        for role, module in block.roles.items():
            key = f"blocks.{name}.{role}"
            if any("+" in own or own in NameGroup._fields for own in role.split()):
                yield f"{key} could not be given a name, since that means something else in names."
            if module.units is not None and module.units not in sizes:
                advice = suggestion(module.units, sizes) or " Define it in [sizes]."
                yield f"{key}.units: there is no size {module.units}.{advice}"
            if module.repeats.text != str(False) and not module.units:
                yield f"{key}.repeats needs units, which count what is repeated."


def _unused_parts(file: Description, heirs: Sequence[Family]) -> Iterator[str]:
    """Find what nothing refers to, which is most likely misspelled or forgotten."""
    for name in file.blocks.keys() - {name for heir in heirs for name in heir.blocks}:
        yield f"blocks.{name} has no effect. List it in layer, kinds, outside, towers or optional."
    for name in file.groups.keys() - {name for heir in heirs for name in _groups_used_by(heir)}:
        yield f'groups.{name} has no effect. Add use = ["{name}"] to a table of names.'
    sizes = {name for heir in heirs for name in _sizes_used_by(heir)}
    for table in ("sizes", "nouns"):
        for name in getattr(file, table).keys() - sizes:
            yield f"{table}.{name} has no effect, since nothing uses it.{suggestion(name, sizes)}"


def _groups_used_by(family: Family) -> set[str]:
    tables = (*family.file.groups.values(), *family.file.names.values())
    return {name for groups in tables for group in groups for name in group.use}


def _sizes_used_by(family: Family) -> set[str]:
    shared = shared_blocks()
    blocks = [*shared.blocks.values(), *family.blocks.values()]
    used = {*shared.sizes, *(name for block in blocks for name in block.sizes)}
    used.update(filter(None, (module.units for module in family.modules.values())))
    within = _expressions((family.file._replace(args={}), family.sizes, family.blocks))
    return used.union(*(expression.names for _, expression in within))
