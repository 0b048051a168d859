"""The order of a model's parameters, and the parts of it that no pipeline stage divides."""

import sys
from collections.abc import Collection, Iterable
from enum import IntEnum
from functools import cache
from itertools import product, starmap
from pathlib import Path
from typing import Any, NamedTuple

from reshard._core import toml
from reshard._formats.megatron.hybrids import INNER_LAYER
from reshard._formats.megatron.keys import Key
from reshard._formats.megatron.mixers import SPELLINGS
from reshard._formats.megatron.towers import USUAL_ROOT, USUAL_TOWERS

_FUSED_NORM = "layer_norm_"


class Section(IntEnum):
    EMBEDDING = 0
    DECODER = 1
    FINAL_NORM = 2
    MULTI_TOKEN = 3
    HEAD = 4


class Order(NamedTuple):
    """One of the ways in which a job may have built its layers."""

    spec: str
    """The --transformer-impl."""
    groups_experts: bool
    """Whether every expert's first projection comes before any second one."""
    convolution: str = SPELLINGS[0]
    """How its release has Mamba's convolution, which torch_dist's keys do not show."""

    def position(self, key: Key) -> tuple[int, ...]:
        """Give a weight's place in the model, which is empty for a module that the table lacks."""
        return _position_in_tower(key) if is_in_tower(key) else self._in_language_model(key)

    def _in_language_model(self, key: Key) -> tuple[int, ...]:
        section, rest = section_of(key), key.rest.removeprefix(USUAL_ROOT)
        if key.experts:
            rest = f"{key.experts}.{rest}"
        inner, rest = _within_multi_token(rest)
        layer = key.layer or 0, inner
        places = _places(self.spec, self.convolution, section)
        if rest in places:
            return section, *layer, places[rest], 0, 0, 0
        module = rest.removesuffix(key.parameter)
        if key.parameter.startswith(_FUSED_NORM) and module + _FUSED_NORM in places:
            module += _FUSED_NORM
        if module not in places or key.parameter not in _table()["parameters"]:
            return ()
        place, within = places[module], _table()["parameters"].index(key.parameter)
        if key.expert is None:
            return section, *layer, place, 0, 0, within
        first = places["mlp.experts.linear_fc1."]
        among_experts = (place, key.expert) if self.groups_experts else (key.expert, place)
        return section, *layer, first, *among_experts, within


def _within_multi_token(rest: str) -> tuple[int, str]:
    """Return the number of the layer within a multi-token layer, and what follows that layer."""
    if found := INNER_LAYER.fullmatch(rest):
        return int(found[1]), found[2]
    for inner in _table()["inner_layers"]:
        rest = rest.removeprefix(inner)
    return sys.maxsize if rest.startswith("final_layernorm.") else 0, rest


def orders_for(keys: Collection[Key]) -> list[Order]:
    groupings = (True, False) if any(key.experts for key in keys) else (False,)
    has_mamba = any("mixer." in key.rest for key in keys)
    choices = _table()["attention"], groupings, SPELLINGS if has_mamba else SPELLINGS[:1]
    return list(starmap(Order, product(*choices)))


def is_in_table(key: Key) -> bool:
    return bool(Order("local", groups_experts=False).position(key))


def is_trained(key: Key) -> bool:
    return key.parameter not in _table()["buffers"] and key.module not in tower_words("fixed")


def is_in_tower(key: Key) -> bool:
    return (key.block or key.rest).startswith(USUAL_TOWERS)


def tower_words(kind: str) -> list[str]:
    return list(_table()["towers"][kind])


def _position_in_tower(key: Key) -> tuple[int, ...]:
    known, words = tower_words("words"), key.to_name().split(".")
    if not all(word in known or word.isdecimal() for word in words):
        return ()
    return -1, *(int(word) if word.isdecimal() else known.index(word) for word in words)


def section_of(key: Key) -> Section:
    """A tower counts with the embedding, whose model chunk it is in."""
    rest = key.rest.removeprefix(USUAL_ROOT)
    if is_in_tower(key):
        return Section.EMBEDDING
    if key.block:
        return Section.MULTI_TOKEN if key.block.endswith("mtp") else Section.DECODER
    if rest.startswith("embedding."):
        return Section.EMBEDDING
    return Section.FINAL_NORM if rest.startswith("decoder.") else Section.HEAD


def indivisible_parts(keys: Iterable[Key]) -> list[list[Key]]:
    """Group the weights that are always in one model chunk, in the model's order."""
    parts: dict[tuple[Section, int], list[Key]] = {}
    for key in keys:
        parts.setdefault((section_of(key), key.layer or 0), []).append(key)
    # The last norm is with the head, unless multi-token layers need it before that.
    norm = parts.pop((Section.FINAL_NORM, 0), [])
    layers = [part for part in parts if part[0] is Section.DECODER]
    is_needed_early = layers and (Section.MULTI_TOKEN, 0) in parts
    parts.setdefault(max(layers) if is_needed_early else (Section.HEAD, 0), []).extend(norm)
    parts.setdefault((Section.HEAD, 0), [])
    return [parts[part] for part in sorted(parts)]


@cache
def _places(spec: str, convolution: str, section: Section) -> dict[str, int]:
    table = _table()
    attention = (f"self_attention.{module}" for module in table["attention"][spec])
    mamba = table["mamba"][convolution]
    mixers = [f"mixer.{name}" for name in mamba] + table["after_mamba"][spec]
    mixers += (f"mamba_mixer.{name}" for name in mamba)
    layer = [*table["before_attention"], *mixers, *attention, *table["after_attention"]]
    outside = {
        Section.EMBEDDING: table["embedding"],
        Section.FINAL_NORM: table["final_norm"],
        Section.HEAD: table["heads"],
    }
    return {module: place for place, module in enumerate(outside.get(section, layer))}


@cache
def _table() -> dict[str, Any]:
    return toml.loads(Path(__file__).with_name("order.toml").read_text("utf-8"))
