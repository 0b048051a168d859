"""What stands for torch's modules, and for the ways in which transformers builds a model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import TYPE_CHECKING

import torch
import transformers
from torch import nn
from torch.nn.modules import conv, utils
from transformers import PreTrainedModel, backbone_utils
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from tools.architectures import stand_ins
from tools.architectures.operators import IN_DOUBT, NAMED, NUMBERED, apply, fields_of, truth
from tools.architectures.state import State
from tools.architectures.values import (
    OPAQUE,
    UNKNOWN,
    UNSET,
    Dict,
    Instance,
    List,
    Native,
    Tensor,
    Term,
    Value,
    Weight,
    frozen,
    items_of,
    on_leaves,
)

if TYPE_CHECKING:
    from tools.architectures.objects import Objects

CHOICE, DTYPE = "<choice>", "<dtype>"
"""The fields for what a config chooses, and for the dtype that a whole module was given."""
_HARMLESS_OPTIONS = {"attn_implementation", "dtype", "torch_dtype", "trust_remote_code"}
_SETTING_VALUES = ("reset_", "_reset_", "_init_weights", "init_weights", "_init_flat_weights")


class AnyModel(nn.Module):
    """The model that an Auto class picks for a part's config."""


class Activation(nn.Module):
    """The activation that a config names. A few have weights."""


def new(cls: type) -> Instance:
    instance = Instance(cls)
    if issubclass(cls, nn.ModuleList | nn.Sequential | nn.ParameterList):
        instance.fields[NUMBERED] = List()
    return instance


def named_children(owner: Instance) -> List:
    """Give the list of a module's children whose names depend on the config."""
    if NAMED not in owner.fields:
        owner.fields[NAMED] = List()
        owner.fields[NAMED].born = owner.born
    return owner.fields[NAMED]


def activation(name: Value) -> Instance:
    instance = Instance(Activation)
    instance.fields[CHOICE] = name
    return instance


@cache
def _any_model_like(usual: str | None) -> type:
    """Give the methods of a part's usual class, which the whole model may call to change it."""
    own = vars(getattr(transformers, usual, object)) if isinstance(usual, str) else {}
    methods = {name: value for name, value in own.items() if isinstance(value, FunctionType)}
    return type(AnyModel.__name__, (AnyModel,), methods)


def _any_model(_: Objects, auto: type, config: Value, **options: Value) -> Instance:
    usual = auto._model_mapping._model_mapping.get(getattr(config, "usual_type", None))
    instance = Instance(_any_model_like(usual))
    instance.fields |= {CHOICE: (auto.__name__, frozen(config)), "config": config}
    if options.keys() - _HARMLESS_OPTIONS:
        instance.fields[IN_DOUBT] = True
    return instance


def removal(owner: Instance, value: Value) -> Value:
    """Give what to store for an assignment. What is deleted from an unknown model must show."""
    return None if value is UNSET and issubclass(owner.cls, AnyModel) else value


def is_passed_over(function: FunctionType) -> bool:
    """Whether a function only gives weights their values, or is a method of every module."""
    is_general = function.__module__ in ("torch.nn.modules.module", "torch.nn.modules.container")
    return is_general or function.__name__.startswith(_SETTING_VALUES)


def passed_over(state: State, function: FunctionType, args: Sequence[Value], dtype: Value) -> Value:
    """Give the result of a function that is not followed."""
    name, receiver = function.__name__, args[0] if args else None
    if not isinstance(receiver, Instance):
        return UNKNOWN
    if name == "float" or (name == "to" and torch.float32 in (*args, dtype)):
        state.write(receiver, DTYPE, torch.float32)
    return receiver if name in ("to", "float", "eval", "train", "requires_grad_") else UNKNOWN


def _weight(objects: Objects, data: Value, is_buffer: bool, is_saved: Value = True) -> Value:
    def made(leaf: Value) -> Value:
        own = leaf if isinstance(leaf, Tensor) else Tensor()
        depth = objects.state.depth
        return leaf and Weight(
            own.shape, own.dtype, is_buffer, is_saved, depth, is_zero=own.is_zero
        )

    return on_leaves(made, data)


def _parameter(objects: Objects, data: Value = UNKNOWN, requires_grad: Value = True) -> Value:
    return _weight(objects, data, False)


def _buffer(objects: Objects, data: Value = UNKNOWN, persistent: Value = True) -> Value:
    return _weight(objects, data, True, truth(persistent))


def _register_buffer(
    objects: Objects, owner: Value, name: Value, tensor: Value, persistent: Value = True
) -> None:
    objects.set_attribute(owner, name, _buffer(objects, tensor, persistent))


def _register(objects: Objects, owner: Value, name: Value, *value: Value, **named: Value) -> None:
    objects.set_attribute(owner, name, next(iter((*value, *named.values()))))


def _extend(objects: Objects, owner: Instance, modules: Value = None) -> Instance:
    if modules is not None:
        objects.state.append(owner.fields[NUMBERED], items_of(objects.call(iter, [modules], {})))
    return owner


def _append(objects: Objects, owner: Instance, module: Value) -> Instance:
    return _extend(objects, owner, (module,))


def _insert(objects: Objects, owner: Instance, *args: Value) -> None:
    objects.call(objects.attribute(owner.fields[NUMBERED], "insert"), args, {})


def _sequential(objects: Objects, owner: Instance, *modules: Value) -> None:
    if len(modules) == 1 and isinstance(modules[0], Dict):
        _update(objects, owner, modules[0])
    else:
        _extend(objects, owner, List(modules))


def _update(objects: Objects, owner: Instance, modules: Value = None) -> None:
    fields = fields_of(objects.call(dict, [() if modules is None else modules], {}))
    for name, module in fields.items():
        if name is UNKNOWN:  # The value is the pairs, if they are known.
            objects.state.append(named_children(owner), (Term("spread", module),))
        else:
            objects.set_attribute(owner, name, module)


def _sides(count: int, size: Value) -> Value:
    sides = apply("sides", size, count)
    return List((Term("spread", sides),)) if isinstance(sides, Term) else sides


def _own(method: Callable[..., Value]) -> Callable[..., Value]:
    return inspect.unwrap(getattr(method, "__func__", method))


REPLACED: dict[Value, Value] = {
    nn.LayerNorm.__init__: stand_ins.layer_norm,
    conv._ConvNd.__init__: stand_ins.convolution,
    nn.RMSNorm.__init__: stand_ins.rms_norm,
    nn.utils.parametrizations.weight_norm: stand_ins.weight_norm,
    _own(PreTrainedModel.__init__): stand_ins.pretrained_model,
    _own(PreTrainedModel._from_config): stand_ins.from_config,
    PreTrainedModel.base_model.fget: stand_ins.base_model,
    **{
        function: Native(partial(_sides, count))
        for count, function in enumerate((utils._single, utils._pair, utils._triple), 1)
    },
}
FUNCTIONS: dict[Value, Callable[..., Value]] = {
    nn.Parameter: _parameter,
    nn.Buffer: _buffer,
    nn.Module.register_buffer: _register_buffer,
    **dict.fromkeys((nn.Module.register_parameter, nn.Module.add_module), _register),
    nn.Module.register_module: _register,
    nn.Sequential.__init__: _sequential,
    **{cls.__init__: _extend for cls in (nn.ModuleList, nn.ParameterList)},
    **{cls.extend: _extend for cls in (nn.ModuleList, nn.Sequential, nn.ParameterList)},
    **{cls.append: _append for cls in (nn.ModuleList, nn.Sequential, nn.ParameterList)},
    **{cls.insert: _insert for cls in (nn.ModuleList, nn.Sequential)},
    **{cls.__init__: _update for cls in (nn.ModuleDict, nn.ParameterDict)},
    **{cls.update: _update for cls in (nn.ModuleDict, nn.ParameterDict)},
    backbone_utils.load_backbone: lambda *_: OPAQUE,
}


def auto_call(function: Value) -> Callable[..., Value] | None:
    """Give what stands for `from_config` of an Auto class. Each has its own copy of it."""
    is_from_config = getattr(function, "__name__", "") == "from_config"
    is_auto = is_from_config and function.__module__ == _BaseAutoModelClass.__module__
    return _any_model if is_auto else None
