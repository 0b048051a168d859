"""How each release of a server departs from a naming's usual names: see data/name_tables.

`python -m tools.name_tables` makes these files from the release's own models.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from reshard._core import ops
from reshard._core.dtypes import DTYPES
from reshard._core.graph import Node
from reshard._models.data_files import SHIPPED, read_shipped
from reshard._models.model import Model

LAYER = "model.layers.{layer}."
FOLDER = SHIPPED / "name_tables"


class Extra(NamedTuple):
    """A tensor that only the server has, with the value that it starts with."""

    value: float
    dtype: str = "float32"
    shape: tuple[int, ...] = ()

    def tensor(self) -> Node:
        return ops.cast(ops.filled(self.value, self.shape), DTYPES[self.dtype])


class Change(NamedTuple):
    """What differs in some layers. A stem is the pattern of a `NameRule`, without `LAYER`."""

    model_types: tuple[str, ...] = ()
    """The families that it is for. With none, it is for all of the table's."""
    when: tuple[str, ...] = ()
    """The features that a layer must have, or with `not ` before them must lack."""
    outside: bool = False
    """Whether it is about the tensors outside the layers, whose names are given whole."""
    renames: Mapping[str, str] = {}
    """The server's stem for a usual one."""
    extras: Mapping[str, Extra] = {}
    float32: tuple[str, ...] = ()
    """The usual stems of weights that are float32 in any model."""
    lacks: tuple[str, ...] = ()
    """The usual names that the server has no place for."""
    unties: bool = False
    """Whether the server holds a tied weight twice, and so wants it under both names."""

    def suits(self, features: Collection[str]) -> bool:
        return all(
            (word.removeprefix("not ") in features) != word.startswith("not ") for word in self.when
        )


class NameTable(NamedTuple):
    model_types: tuple[str, ...]
    """The first model type of each family that the releases can build."""
    quantizations: tuple[str, ...] = ()
    """The values of `quantization_of` for which their keys are known."""
    changes: tuple[Change, ...] = ()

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


def layer_of(name: str) -> int | None:
    number = re.search(r"\.(\d{1,9})\.", name)
    return int(number[1]) if number else None


def table_type(model: Model) -> str:
    return model.family.file.model_types[0]


def model_features(model: Model) -> set[str]:
    """Give the features that all layers share. A layer's modules are its others."""
    tied = "tied" if model.flag("tie_word_embeddings") else None
    return set(filter(None, (tied, quantization_of(model))))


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
