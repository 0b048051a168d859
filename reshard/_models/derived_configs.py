"""A `config.json` from a trainer's own settings, by the recipes in the families' files."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from reshard._core.facts import FamilyFiles
from reshard._models.catalog import catalog_of
from reshard._models.data_files import look_up, read_shipped
from reshard._models.expressions import ALWAYS, Expression, Scope
from reshard._models.families import Family


class Undetermined(Exception):
    """The settings give no config. The message completes a sentence that starts with them."""


class SharedRecipe(NamedTuple):
    """What args.toml has for all families, of one trainer."""

    functions: tuple[str, ...]
    """Those that a recipe may call."""
    refuse: Mapping[str, Expression] = {}
    config: tuple[str, ...] = ()
    keys: Mapping[str, Mapping[str, Expression | Mapping[str, Expression]]] = {}


def shared_recipes() -> Mapping[str, SharedRecipe]:
    recipes: Mapping[str, SharedRecipe] = read_shipped("args.toml", Mapping[str, SharedRecipe])
    return recipes


def known(value: Any, name: str) -> Any:
    """Return a setting that the config cannot do without."""
    if value is None:
        raise Undetermined(f"do not record {name}")
    return value


def derive_config(
    trainer: str, settings: Mapping[str, Any], families: FamilyFiles, **functions: Any
) -> dict[str, Any]:
    """Recognize the family, and work out its config. The recipes may call `functions`."""

    def refuse(what: str) -> NoReturn:
        raise Undetermined(f"describe a model like {file.model_types[0]}, but with {what}")

    def flag(*names: str) -> bool:
        return any(settings.get(name) is True for name in names)

    scope = Scope(settings.get, {"flag": flag, "known": known, **functions})
    family = _recognize(trainer, scope, families)
    file, own = family.file, family.file.args[trainer]
    shared = shared_recipes()[trainer]
    scope = scope._replace(functions={**scope.functions, "refuse": refuse})
    for name, is_unfitting in {**shared.refuse, **own.refuse}.items():
        if is_unfitting.evaluate(scope):
            refuse(f"another {name}")
    tables, values = {**shared.keys, **own.keys}, dict[str, Any]()
    for name in (*own.config, *shared.config):
        table = look_up(tables, name, "table of keys", f"{family.path}: args.{trainer}.config")
        values |= _evaluate_table({name: table}, scope).get(name, {})
    identity = {"architectures": [file.architecture], "model_type": file.model_types[0]}
    return identity | ({file.settings_in: values} if file.settings_in else values)


def _recognize(trainer: str, scope: Scope, families: FamilyFiles) -> Family:
    """Find the family whose condition holds. A user's comes before any shipped one."""
    recipes = (catalog_of(own).recipes(trainer) for own in (families, ()))
    fitting = ([pair for pair in own if pair[1].when.evaluate(scope)] for own in recipes)
    return max(next(filter(None, fitting)), key=lambda pair: pair[1].priority)[0].family


def _evaluate_table(table: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
    """Work out each value. A table within is left out unless its `when` holds."""
    values = {}
    for key, value in table.items():
        if not isinstance(value, Expression):
            if value.get("when", ALWAYS).evaluate(scope):
                values[key] = _evaluate_table(value, scope)
        elif key != "when":
            values[key] = value.evaluate(scope)
    return values
