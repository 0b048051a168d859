"""What stands for a config: reading and overwriting its settings, and how it is set up."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig
from transformers.configuration_utils import remap_legacy_layer_types

from tools.architectures.operators import STATED, or_default
from tools.architectures.values import (
    UNKNOWN,
    UNSET,
    Config,
    Dict,
    Term,
    Value,
    choice,
    frozen,
    is_plain,
    on_leaves,
)

if TYPE_CHECKING:
    from tools.architectures.objects import Objects

TAKEN = Term("taken")
"""A keyword that `__post_init__` has removed, so that it becomes no attribute."""
AS_STATED = Term("stated")
"""The config with its file's values and its class's defaults, before `__post_init__`."""
_TEXT_PARTS = ("text_encoder", "decoder", "generator", "text_config")


def _own_name(config: Config, name: str) -> str:
    return config.cls.attribute_map.get(name, name) if config.cls else name


def _is_part(config: Config, name: str) -> bool:
    return (
        name in config.cls.sub_configs if config.cls else name in ("text_config", "vision_config")
    )


def part_class(cls: type, name: str) -> type | None:
    """Give the class of a part's config, or None if its `model_type` chooses one."""
    own = cls.sub_configs[name]
    return own if issubclass(own, PreTrainedConfig) and own is not PreTrainedConfig else None


def setting(config: Config, name: str) -> Value:
    if UNKNOWN in config.fields:
        return UNKNOWN
    name = _own_name(config, name)
    is_computed = isinstance(getattr(config.cls, name, None), property)
    found: Value = Term("key", frozen(config) if is_computed else config.base, name)
    if _is_part(config, name):
        if name not in config.parts:
            config.parts[name] = Config(found, config.cls and part_class(config.cls, name))
            config.parts[name].born = config.born
            declared = (getattr(config.cls, "sub_configs_defaults", None) or {}).get(name)
            config.parts[name].usual_type = declared and declared.model_type
        found = config.parts[name]
    return or_default(config.fields.get(name, UNSET), found)


def set_setting(objects: Objects, config: Config, name: str, value: Value) -> None:
    name = _own_name(config, name)
    declared = getattr(config.cls, name, None)
    if config.base is AS_STATED and _is_part(config, name):
        return  # This turns a part's dict into a config, which the table does for every part.
    if isinstance(declared, property) and declared.fset and not hasattr(PreTrainedConfig, name):
        objects.call(declared.fset, [config, value], {})
    elif not name.startswith("_"):
        objects.state.write(config, name, value)


def copied(config: Config) -> Config:
    twin = Config(config.base, config.cls)
    twin.fields |= config.fields
    twin.parts = {name: copied(part) for name, part in config.parts.items()}
    return twin


def new(cls: type, keywords: dict[str, Value]) -> Config:
    return Config(Term("new", cls.__name__, frozen(Dict(keywords))), cls)


def keyword(keywords: Dict, name: Value, default: Value) -> Value:
    """Read one of the keywords of `__post_init__`."""
    if not is_plain(name):
        return UNKNOWN
    stated = choice(Term("has", AS_STATED, name), Term("key", AS_STATED, name), default)
    own = or_default(keywords.fields.get(name, UNSET), stated)
    return on_leaves(lambda leaf: default if leaf is TAKEN else leaf, own)


def _finish(objects: Objects, config: Config, **keywords: Value) -> None:
    """Have what is left of the file become attributes, as the base class does."""
    declared = {field.name for field in dataclasses.fields(config.cls)}
    for name, value in list(config.fields.items()):
        if name not in declared:
            stated = choice(Term("has", AS_STATED, name), Term("key", AS_STATED, name), value)
            if keywords.get(name) is not TAKEN:
                objects.state.write(config, name, stated)
    for name, value in keywords.items():
        if name != STATED:
            old = config.fields.get(_own_name(config, name), UNSET)
            kept = on_leaves(lambda leaf, old=old: old if leaf is TAKEN else leaf, value)
            set_setting(objects, config, name, kept)


def _text_config(_: Objects, config: Config, decoder: Value = None, encoder: Value = None) -> Value:
    if config.cls is None:
        return Config(Term("text config", frozen(config)), None)
    name = next((name for name in _TEXT_PARTS if name in config.cls.sub_configs), None)
    if name is None and decoder != encoder and getattr(config.cls, "is_encoder_decoder", False):
        return UNKNOWN
    return setting(config, name) if name else config


def _update(objects: Objects, config: Config, changes: Value) -> None:
    for name, value in changes.fields.items() if isinstance(changes, Dict) else ():
        objects.set_attribute(config, name, value)


FUNCTIONS: dict[Value, Callable[..., Value]] = {
    PreTrainedConfig.__post_init__: _finish,
    PreTrainedConfig.get_text_config: _text_config,
    PreTrainedConfig.update: _update,
    PreTrainedConfig.__setattr__: lambda objects, *args: objects.set_attribute(*args),
    remap_legacy_layer_types: lambda _, layer_types: Term("present names", frozen(layer_types)),
}
