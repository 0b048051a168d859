"""The entries for model classes and for config classes."""

import dataclasses
import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import transformers
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2CLS
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from tools.architectures import configs
from tools.architectures.encoding import UNKNOWN_JSON, Json, Modules, Terms
from tools.architectures.objects import Objects
from tools.architectures.operators import STATED, or_default
from tools.architectures.state import Refused
from tools.architectures.values import UNSET, Config, Instance, Term, frozen, leaves

_CONFIG = Term("config")
_DECLARATIONS = {
    "ties": "_tied_weights_keys",
    "fp32": "_keep_in_fp32_modules_strict",
    "fp32_beside_fp16": "_keep_in_fp32_modules",
    "may_lack": "_keys_to_ignore_on_load_missing",
    "may_have": "_keys_to_ignore_on_load_unexpected",
    "unsaved": "_keys_to_ignore_on_save",
    "tp_plan": "_tp_plan",
    "ep_plan": "_ep_plan",
    "pp_plan": "_pp_plan",
}
_SHARED_BLOCKS = {
    "ZambaModel": {"block": r"layers\.\d+\.shared_transf\.", "count": 1},
    "Zamba2Model": {"block": r"layers\.\d+\.shared_transformer\.", "count": "num_mem_blocks"},
}
"""These list their ties while they build their layers: `count` blocks are used in turn."""


@cache
def model_entry(cls: type[PreTrainedModel]) -> Json:
    """Give a class's entry, or None if it cannot be built from a config alone."""
    if not isinstance(cls.config_class, type):
        return None
    try:
        model = Objects().call(cls, [Config(_CONFIG, cls.config_class)], {})
    except Refused:
        return None
    modules = Modules(model, _declared, _standalone).encode(Terms(_CONFIG))
    return {"config": cls.config_class.__name__, "modules": modules}


def _standalone(cls: type[PreTrainedModel]) -> Json:
    is_public = getattr(transformers, cls.__name__, None) is cls
    needs = inspect.signature(cls.__init__).parameters.values()
    if not is_public or sum(own.default is own.empty and own.kind < 2 for own in needs) > 2:
        return None
    return (model_entry(cls) or {}).get("modules")


def _declared(model: Instance, terms: Terms) -> Json:
    """Collect what a model's class says of its weights."""
    cls = model.cls
    found: dict[str, Json] = {"class": cls.__name__, "base": cls.base_model_prefix}
    if (config := terms(model.fields.get("config"))) != ["config"]:
        found["config"] = config
    for key, attribute in _DECLARATIONS.items():
        value = terms(or_default(model.fields.get(attribute, UNSET), getattr(cls, attribute, None)))
        if value not in (None, ["list"], ["dict"]):
            found[key] = value
    if cls.__name__ in _SHARED_BLOCKS:
        found["shared_blocks"] = _SHARED_BLOCKS[cls.__name__]
        del found["ties"]
    if cls.base_model_prefix not in model.fields:
        embeddings = leaves(model.fields.get("embed_tokens"))
        is_plain = any(
            isinstance(e, Instance) and issubclass(e.cls, nn.Embedding) for e in embeddings
        )
        found["is_base"] = {"has_embedding": is_plain}
    return found


def activations() -> Json:
    """Give the weights of the activations that have any."""
    found = {}
    for name, declared in ACT2CLS.items():
        cls, keywords = declared if isinstance(declared, tuple) else (declared, {})
        module = Objects().call(cls, [], keywords)
        if node := Modules(module, _declared, _standalone).encode(Terms(_CONFIG)):
            found[name] = node
    return found


def config_entry(cls: type[PreTrainedConfig]) -> Json:
    """Give all that a config's class does to its file's values."""
    found = {
        "model_type": cls.model_type,
        "aliases": cls.attribute_map,
        "defaults": dict(_defaults(cls)),
        "derived": _derived(cls),
        "computed": dict(_computed(cls)),
        "parts": {name: _part(cls, name) for name in cls.sub_configs},
        "auto": {auto: name for auto in _auto_classes() if (name := _auto_choice(auto, cls))},
    }
    return {key: value for key, value in found.items() if value}


def _defaults(cls: type[PreTrainedConfig]) -> Iterator[tuple[str, Json]]:
    made = {
        field.name: field.default_factory()
        for field in dataclasses.fields(cls)
        if field.default_factory is not dataclasses.MISSING
    }
    for name in sorted({*dir(cls), *made}):
        if not name.startswith("_") and name not in (*cls.sub_configs, "sub_configs"):
            with suppress(TypeError, ValueError):  # It is a method, or no plain value.
                value = made[name] if name in made else getattr(cls, name)
                yield name, json.loads(json.dumps(value, allow_nan=False))


def _derived(cls: type[PreTrainedConfig]) -> dict[str, Json]:
    objects, config = Objects(), Config(configs.AS_STATED, cls)
    with suppress(Refused):
        objects.call(objects.attribute(config, "__post_init__"), [], {STATED: True})
    terms, changed = Terms(configs.AS_STATED), frozen(config)
    if changed is configs.AS_STATED:
        return {}
    sides = changed.args[1].args
    found = {}
    for name, value in zip(sides[::2], sides[1::2], strict=True):
        stated = Term("key", configs.AS_STATED, name)
        if not hasattr(cls, name) and name not in cls.sub_configs:
            stated = Term("if", Term("has", configs.AS_STATED, name), stated, UNSET)
        found[name] = terms(or_default(value, stated))
    return {name: value for name, value in found.items() if value != name}


def _computed(cls: type[PreTrainedConfig]) -> Iterator[tuple[str, Json]]:
    for name in dir(cls):
        declared = getattr(cls, name, None)
        if isinstance(declared, property) and declared is not getattr(PreTrainedConfig, name, None):
            try:
                value = Objects().call(declared.fget, [Config(_CONFIG, cls)], {})
            except Refused:
                continue
            yield name, Terms(_CONFIG)(value) if value is not UNSET else UNKNOWN_JSON


def _part(cls: type[PreTrainedConfig], name: str) -> Json:
    declared, own = (cls.sub_configs_defaults or {}).get(name), configs.part_class(cls, name)
    found = {"class": own.__name__} if own else {"type": declared and declared.model_type}
    if declared and declared.optional:
        found["optional"] = True
    with suppress(Exception):  # Some classes cannot be made without their parts.
        if getattr(cls(vocab_size=4321), name).vocab_size == 4321:
            found["flat"] = True
    with suppress(Exception):
        made = getattr(cls(**{name: {"model_type": declared.model_type}}), name).to_dict()
        usual = (own or CONFIG_MAPPING[declared.model_type])().to_dict()
        if changed := {key: made[key] for key in declared.init_kwargs if made[key] != usual[key]}:
            found["defaults"] = json.loads(json.dumps(changed))
    return found


@cache
def _auto_classes() -> list[str]:
    names = (name for name in vars(modeling_auto) if name.startswith("AutoModel"))
    return [name for name in names if issubclass(getattr(modeling_auto, name), _BaseAutoModelClass)]


def _auto_choice(auto: str, config: type[PreTrainedConfig]) -> str | None:
    name = getattr(modeling_auto, auto)._model_mapping._model_mapping.get(config.model_type)
    if config_types().get(config.model_type) != config.__name__:
        return None
    return name[0] if isinstance(name, tuple) else name


def config_types() -> dict[str, str]:
    """Give the config class of each `model_type`."""
    return transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES
