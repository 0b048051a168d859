"""How each release of a server departs from a naming's usual names: see data/name_tables.

`python -m tools.name_tables` makes these files from the release's own models.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from reshard._core import ops
from reshard._core.dtypes import DTYPES
from reshard._core.graph import Node
from reshard._models.data_files import SHIPPED, read_shipped
from reshard._models.model import Model
from reshard._models.name_rules import NameRule

_LAYER = "{layer}."
FOLDER = SHIPPED / "name_tables"


class Extra(NamedTuple):
    """A tensor that only the server has, with the value that it starts with."""

    value: float
    dtype: str = "float32"
    shape: tuple[int, ...] = ()

    def tensor(self) -> Node:
        return ops.cast(ops.filled(self.value, self.shape), DTYPES[self.dtype])


class Change(NamedTuple):
    """What differs in some layers. A stem is what follows the layer's number in a pattern."""

    model_types: tuple[str, ...] = ()
    """The families that it is for. With none, it is for all of the table's."""
    when: tuple[str, ...] = ()
    """The features that a layer must have, or with `not ` before them must lack."""
    outside: bool = False
    """Whether it is about the tensors outside the layers, whose names are given whole."""
    renames: Mapping[str, str] = {}
    """The server's stem for a usual one."""
    splits: Mapping[str, tuple[str, ...]] = {}
    """For a usual stem of fused modules that the server keeps apart, its stem for each."""
    as_row: tuple[str, ...] = ()
    """The usual stems of vectors that it holds as [1, n]."""
    cut_as_one: tuple[str, ...] = ()
    """The usual stems of fused matrices that its ranks cut by rows, and not part by part."""
    extras: Mapping[str, Extra] = {}
    float32: tuple[str, ...] = ()
    """The usual stems of weights that are float32 in any model."""
    lacks: tuple[str, ...] = ()
    """The usual names that the server has no place for."""
    unties: bool = False
    """Whether the server holds a tied weight twice, and so wants it under both names."""

    def repackings(self, usual: Iterable[NameRule]) -> Iterator[NameRule]:
        """Yield the rules that take the place of usual ones, and pack otherwise."""
        for rule in usual:
            stem = stem_in(rule.pattern)
            if stem in self.as_row:
                yield rule._replace(as_row=True)
            for module, own in zip(rule.modules, self.splits.get(stem, ()), strict=False):
                yield with_stem(rule, own)._replace(modules=(module,), sections=())

    def suits(self, features: Collection[str]) -> bool:
        return are_met(self.when, features)


class Refusal(NamedTuple):
    """A form of a family that the releases cannot build, or whose keys no change describes."""

    model_type: str
    when: tuple[str, ...]
    """The features, in any of its layers."""


class NameTable(NamedTuple):
    model_types: tuple[str, ...]
    """The first model type of each family that the releases can build."""
    quantizations: tuple[str, ...] = ()
    """The values of `quantization_of` for which their keys are known."""
    changes: tuple[Change, ...] = ()
    refusals: tuple[Refusal, ...] = ()

    def changes_for(self, model: Model) -> list[Change]:
        kind = table_type(model)
        return [c for c in self.changes if kind in (c.model_types or self.model_types)]


@cache
def name_tables() -> dict[str, NameTable]:
    """Read all tables. Each file's name is a value of the trait `name_table`."""
    paths = sorted(FOLDER.glob("*.toml"))
    return {path.stem: read_shipped(f"{FOLDER.name}/{path.name}", NameTable) for path in paths}


def all_changes(model: Model) -> Iterator[Change]:
    """Yield what any release changes in a model's family."""
    for table in name_tables().values():
        yield from table.changes_for(model)


def are_met(conditions: Iterable[str], features: Collection[str]) -> bool:
    return all((w.removeprefix("not ") in features) != w.startswith("not ") for w in conditions)


def stem_in(pattern: str) -> str:
    return pattern.rpartition(_LAYER)[2]


def with_stem(rule: NameRule, stem: str) -> NameRule:
    return rule._replace(pattern=rule.pattern.removesuffix(stem_in(rule.pattern)) + stem)


def layer_prefix(rules: Iterable[NameRule], layer: int | None) -> str:
    """Give what the stems follow in a layer's names."""
    prefixes = (with_stem(rule, "").pattern for rule in rules)
    return "" if layer is None else next(filter(None, prefixes), "").format(layer=layer)


def layer_of(name: str) -> int | None:
    """Find a key's layer in the language model. A tower's layers count as none."""
    number = re.search(r"model\.layers\.(\d{1,9})\.", name)
    return int(number[1]) if number else None


def table_type(model: Model) -> str:
    return model.family.file.model_types[0]


def model_features(model: Model) -> set[str]:
    """Give the features that all layers share. A layer's modules are its others."""
    own_class = [model.family.file.architecture]
    features = {
        "tied": model.flag("tie_word_embeddings"),
        "biased": model.size("query_bias"),
        "wide_heads": model.size("head") * model.size("heads") != model.size("hidden"),
        "other_class": (model.config.values.get("architectures") or own_class) != own_class,
        quantization_of(model): True,
    }
    return {feature for feature, holds in features.items() if feature and holds}


def quantization_of(model: Model) -> str | None:
    """Name all of a config's quantization that decides which tensors a server has."""
    match model.config.values.get("quantization_config"):
        case None:
            return None
        case {"quant_method": "fp8", "activation_scheme": "static"}:
            return "fp8-static"
        case {"quant_method": "fp8"}:
            return "fp8-block" if model.scale_block else "fp8-tensor"
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)} as settings:
            is_plain = not settings.get("kv_cache_scheme") and not settings.get("transform_config")
            if is_plain and groups and all(map(_is_fp8_by_channel, groups.values())):
                return "compressed-tensors-channel"
            return "compressed-tensors"
        case {"quant_method": method}:
            return str(method)
    return "unnamed"


def _is_fp8_by_channel(group: object) -> bool:
    match group:
        case {
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
            "input_activations": None | {"dynamic": True},
        }:
            return True
    return False
