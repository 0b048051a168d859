"""Whether the files of --family suit a job: its config, and the namings that it goes between."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import partial

from reshard._consumers.releases import parse_consumers
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError, UsageError
from reshard._core.facts import FamilyFiles
from reshard._models.catalog import Listed, catalog_of
from reshard._models.matching import MatchedWeights
from reshard._models.model import NEEDS_FILE, Model
from reshard._models.name_maps import NameMap
from reshard._models.namings import related_namings
from reshard._models.roles import Role
from reshard._models.towers import roots_in
from reshard._pipeline.goal import Goal

_NEAR = 0.9
_ROTARY_PARTS = ("partial_rotary_factor", "rotary_pct", "rotary_percent")


def with_own_families(source: Checkpoint, own: FamilyFiles, goal: Goal) -> Checkpoint:
    """Say which file describes the model, and warn of those that have no effect."""
    catalog, config = catalog_of(own), source.config
    model_type = config.values.get("model_type") if config else None
    found = catalog.find(model_type) if isinstance(model_type, str) else None
    if config and found and found.family.is_users:
        _work_out(Model(found.family, config))
        source = source.note(f"Using the family {found.path}")
    elif isinstance(name := source.model.trained_with.get(NEEDS_FILE), str):
        source = _without_its_file(source, name, goal)
    why = f"{source.path} has no config.json. Pass --config"
    if config is not None:
        why = f"{config.path or 'the derived config'} has the model_type {model_type!r:.60}"
    for listed in catalog.listed if own else ():
        _require_known_programs(listed)
        if not found or listed not in found.lineage:
            types = ", ".join(listed.model_types)
            source = source.warn(
                f"--family {listed.path} has no effect: it is for {types}, and {why}."
            )
    return source


def _without_its_file(source: Checkpoint, name: str, goal: Goal) -> Checkpoint:
    risk = (
        f"{source.folder} was written with --family {name:.200}, and without it the weights may be "
        "cut or ordered wrongly. Pass that file"
    )
    if goal.target is None or (goal.names.is_asked and goal.names.naming is None):
        return source.warn(f"{risk}.")
    raise ConversionError(f"{risk}, or --names keep to go on with a warning.")


def _require_known_programs(listed: Listed) -> None:
    for naming, rules in listed.family.stated_rules.items():
        for program in {rule.written_for.partition("<")[0] for rule in rules} - {""}:
            parse_consumers(program, f"{listed.path}: names.{naming}.written_for")


def _work_out(model: Model) -> None:
    """Find the expressions that fail with this config, whether or not the job needs them."""
    with suppress(ConversionError):  # That is the config's fault, and only some jobs mind it.
        for module, shape in model.shapes.items():
            if (units := model.modules[module].units) and None not in shape:
                _require_whole_units(model, module, model.known_size(units))
        for layer in (None, *range(model.layers)):
            for module in model.needed_in(layer, ()):
                _refuse_misspelled_sizes(model, module)


def _refuse_misspelled_sizes(model: Model, name: str) -> None:
    """An axis may have no length, but not for want of a letter."""
    known = {*model.family.sizes, *model.with_defaults}
    for axis, length in zip(model.modules[name].shape, model.shapes[name], strict=True):
        for word in axis.names - known if length is None else ():
            for meant in get_close_matches(word, known, 1, _NEAR):
                raise UsageError(
                    f"{axis.where}: {word} is no size, and no key of {model.config.path}. Did you "
                    f"mean {meant}?"
                )


def _require_whole_units(model: Model, name: str, units: int) -> None:
    module = model.modules[name]
    length = model.shapes[name][module.tp or 0] or 0
    if length % units:
        raise UsageError(
            f"{module.shape[module.tp or 0].where} is {length} with {model.config.path}, which its "
            f"units do not divide: {module.units} is {units}."
        )


def check_names(weights: MatchedWeights, target: NameMap) -> list[str]:
    """Refuse a role that has no name in the source's naming or the target's. Returns warnings."""
    model, source = target.model, weights.name_map
    if source.naming.framework != target.naming.framework:
        _require_rotary_rows(model)
        for layer in (None, *range(model.layers)):
            for module in model.needed_in(layer, weights.modules.get(layer, ())):
                _require_name(Role(module, layer=layer), source, weights)
    for role in _roles_in(weights):
        _require_name(role, target, weights)
    return list(_unshared_names(target))[:1]


def _require_rotary_rows(model: Model) -> None:
    """Refuse to reorder whole heads, where the config says that only a part of each is turned."""
    turns_heads = any(module.rotary is True for module in model.modules.values())
    if not (turns_heads and model.rotates_neighbours):
        return
    for key in _ROTARY_PARTS:
        is_partial = type(part := model.value(key)) is float and 0 < part < 1
        if is_partial and model.size("rotary_rows") == model.size("head"):
            raise UsageError(
                f"{model.family.path}: rotates_neighbours would reorder whole heads, but {key} is "
                f"{part} in {model.config.path}. Add rotary_rows = \"int(head * value('{key}'))\" "
                "to [sizes]."
            )


def _roles_in(weights: MatchedWeights) -> Iterator[Role]:
    """Yield what the result must have. Other steps see to multi-token layers and spare buffers."""
    model = weights.name_map.model
    for rule, layer in dict.fromkeys((m.rule, m.layer) for m in weights.matches.values()):
        if (layer or 0) < model.layers:
            own = (name for name in rule.modules if not model.modules[name].trainers_own)
            yield from (Role(name, layer=layer) for name in own)


def _require_name(role: Role, name_map: NameMap, weights: MatchedWeights) -> None:
    if name_map.rule_for(role, weights.modules.get(role.layer, ())) is None:
        raise UsageError(
            f"{name_map.model.family.path}: names.{name_map.naming.name} has no name for the role "
            f"{role.module}, and this job needs that naming. Add one."
        )


def _unshared_names(target: NameMap) -> Iterator[str]:
    """Warn where a user renamed a role for one naming of a framework, and not for the other."""
    family, naming = target.model.family, target.naming
    roots = partial(roots_in, roots=family.file.roots, where=family.path)
    if family.users_rules(naming.name):
        return
    for other in (own for own in related_namings(naming) if roots(own) == roots(naming.name)):
        for rule in family.under_roots(family.users_rules(other), other):
            found = target.rule_for(Role(rule.modules[0], layer=0), family.modules)
            if found and "{mtp" not in rule.pattern and (written := found.rule) != rule:
                yield (
                    f"{family.path} has {rule.pattern!r} in names.{other}, but this job "
                    f"writes {naming.name}, where that is {written.pattern!r}. If both have your "
                    f'names, write [[names."{other} {naming.name}"]].'
                )
