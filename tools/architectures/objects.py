"""Attributes and calls: which code is followed, and what stands for the rest."""

import ast
import inspect
from collections.abc import Hashable, Sequence
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType

from torch import nn
from transformers import PreTrainedConfig
from transformers.activations import ClassInstantier

from tools.architectures import configs, modules, natives, operators, tensors
from tools.architectures.interpreter import Interpreter
from tools.architectures.operators import NUMBERED, STATED, or_default
from tools.architectures.state import State
from tools.architectures.values import (
    OPAQUE,
    UNKNOWN,
    UNSET,
    Closure,
    Config,
    Dict,
    Frame,
    Instance,
    List,
    Method,
    Native,
    Super,
    Tensor,
    Value,
    Weight,
    is_data,
    is_plain,
    is_term,
    leaves,
)

_FOLLOWED = (
    "transformers.models.",
    "transformers.activations",
    "transformers.backbone_utils",
    "transformers.modeling_layers",
    "transformers.pytorch_utils",
    "torch.nn.modules.",
    "tools.architectures.stand_ins",
)
_DEEPEST_RECURSION = 2


class Objects:
    def __init__(self) -> None:
        self.state, self._calls = State(), list[ast.AST]()

    def attribute(self, owner: Value, name: str) -> Value:
        """Give an attribute, or UNSET if the owner has none of that name."""
        if is_term(owner, "if") and not is_data(owner):
            return self.state.on_each(owner, partial(self.attribute, name=name))
        if isinstance(owner, Super):
            return self._of_class(owner.receiver, name, owner.after)
        if isinstance(owner, Instance):
            own = owner.fields.get(name, UNSET)
            return or_default(own, self._of_class(owner, name)) if UNSET in leaves(own) else own
        if isinstance(owner, Config):
            return self._of_config(owner, name)
        if isinstance(owner, Tensor):
            return tensors.attribute(owner, name)
        if is_plain(owner) and not isinstance(owner, str | dict | list | tuple):
            try:
                return getattr(owner, name, UNSET)
            except RuntimeError:  # torch looks up a kernel that is not installed.
                return UNKNOWN
        return natives.method(self, owner, name)

    def _of_config(self, config: Config, name: str) -> Value:
        if name == "__class__":
            return config.cls or UNKNOWN
        if name == "__setattr__":  # Each class wraps it, to validate.
            return Method(PreTrainedConfig.__setattr__, config)
        if inspect.isroutine(getattr(config.cls or PreTrainedConfig, name, None)):
            return self._of_class(config, name)
        if config.cls is None and name in ("get", "items"):  # It is a plain dict after all.
            return natives.method(self, config.base, name)
        return configs.setting(config, name)

    def _of_class(self, receiver: Value, name: str, after: type | None = None) -> Value:
        is_class = isinstance(receiver, type)
        cls = receiver if is_class else receiver.cls or PreTrainedConfig
        if name == "__class__":
            return cls
        bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
        found = next((vars(base)[name] for base in bases if name in vars(base)), UNSET)
        if isinstance(found, property):
            return self.call(found.fget, [receiver], {})
        if isinstance(found, staticmethod):
            return found.__func__
        if isinstance(found, classmethod):
            return Method(found.__func__, cls)
        if found is UNSET and issubclass(cls, modules.AnyModel):
            return OPAQUE
        return Method(found, receiver) if isinstance(found, FunctionType) else found

    def set_attribute(self, owner: Value, name: Value, value: Value) -> None:
        if is_term(owner, "if"):
            self.state.on_each(owner, partial(self.set_attribute, name=name, value=value))
        elif is_term(name, "if"):
            self.state.on_each(name, partial(self.set_attribute, owner, value=value))
        elif isinstance(owner, Config) and is_plain(name):
            configs.set_setting(self, owner, name, value)
        elif isinstance(owner, Config) and owner.base is not configs.AS_STATED:
            self.state.write(owner, UNKNOWN, UNKNOWN)  # Any setting may have changed.
        elif isinstance(owner, Instance) and not is_plain(name):
            self.state.append(modules.named_children(owner), ((name, value),))
        elif isinstance(owner, Instance):
            old = owner.fields.get(name)
            if not (isinstance(old, Weight) and type(value) is Tensor):  # It stays a buffer.
                self.state.write(owner, name, modules.removal(owner, value))

    def item(self, owner: Value, key: Value) -> Value:
        if isinstance(owner, ClassInstantier):
            return modules.activation(key)
        if isinstance(owner, Dict) and STATED in owner.fields:
            return configs.keyword(owner, key, UNSET)
        return operators.item(owner, key)

    def set_item(self, owner: Value, key: Value, value: Value) -> None:
        if is_term(owner, "if"):
            self.state.on_each(owner, partial(self.set_item, key=key, value=value))
        elif isinstance(owner, Dict):
            self.state.write(owner, key if is_plain(key) else UNKNOWN, value)
        elif isinstance(owner, Instance) and issubclass(
            owner.cls, nn.ModuleDict | nn.ParameterDict
        ):
            self.set_attribute(owner, key, value)
        elif isinstance(owner, List | Instance):
            natives.set_at(self.state, owner.fields.get(NUMBERED, owner), key, value)

    def call(self, function: Value, args: Sequence[Value], keywords: dict[str, Value]) -> Value:
        if is_term(function, "if"):
            return self.state.on_each(function, partial(self.call, args=args, keywords=keywords))
        if isinstance(function, Method):
            return self.call(function.function, [function.receiver, *args], keywords)
        if isinstance(function, MethodType):
            return self.call(function.__func__, [function.__self__, *args], keywords)
        if isinstance(function, Closure):
            frame = Frame(function.frame.globals, function.frame)
            defaults = _defaults(function.node.args, Interpreter(self, function.frame))
            return self._follow(function.node, frame, defaults, args, keywords)
        if isinstance(function, Native):
            return self._run(function, args, keywords)
        if not is_plain(function) or not callable(function):
            return OPAQUE if function is OPAQUE else UNKNOWN
        if (stand_in := self._stand_in(function)) is not None:
            return self.call(stand_in, args, keywords)
        if isinstance(function, type):
            return self._construct(function, args, keywords)
        if isinstance(function, FunctionType):
            return self._call_function(function, args, keywords)
        return UNKNOWN

    def _stand_in(self, function: Value) -> Value:
        if not isinstance(function, Hashable):
            return None
        if run := tensors.function(function):
            return Native(run)
        if function in modules.REPLACED:
            return modules.REPLACED[function]
        if run := modules.auto_call(function):
            return Native(partial(run, self))
        for table in (natives.FUNCTIONS, modules.FUNCTIONS, configs.FUNCTIONS):
            if function in table:
                return Native(partial(table[function], self))
        return None

    def _run(self, native: Native, args: Sequence[Value], keywords: dict[str, Value]) -> Value:
        known = {name: value for name, value in keywords.items() if name is not UNKNOWN}
        try:
            inspect.signature(native.run).bind(*args, **known)
        except TypeError:
            return UNKNOWN
        return native.run(*args, **known)

    def _construct(self, cls: type, args: Sequence[Value], keywords: dict[str, Value]) -> Value:
        if issubclass(cls, PreTrainedConfig):
            return configs.new(cls, keywords)
        if not issubclass(cls, nn.Module):
            return UNKNOWN
        instance = modules.new(cls)
        self.call(self._of_class(instance, "__init__"), args, keywords)
        return instance

    def _call_function(
        self, function: FunctionType, args: Sequence[Value], keywords: dict[str, Value]
    ) -> Value:
        if (inner := inspect.unwrap(function)) is not function:
            return self.call(inner, args, keywords)
        home = function.__globals__["__name__"]
        if not home.startswith(_FOLLOWED) and (inner := _wrapped_init(function)):
            return self.call(inner, args, keywords)
        if not home.startswith(_FOLLOWED) or modules.is_passed_over(function):
            return modules.passed_over(self.state, function, args, keywords.get("dtype"))
        frame, code = Frame(function.__globals__), function.__code__
        cells = function.__closure__ or ()
        frame.fields |= zip(code.co_freevars, (own.cell_contents for own in cells), strict=True)
        node = _functions_in(code.co_filename).get(code.co_firstlineno)
        if node is None:
            return OPAQUE
        return self._follow(node, frame, _real_defaults(function), args, keywords)

    def _follow(
        self,
        node: ast.FunctionDef | ast.Lambda,
        frame: Frame,
        defaults: dict[str, Value],
        args: Sequence[Value],
        keywords: dict[str, Value],
    ) -> Value:
        if self._calls.count(node) > _DEEPEST_RECURSION:
            return OPAQUE
        frame.fields |= _bound(node.args, defaults, args, keywords)
        self._calls.append(node)
        try:
            return Interpreter(self, frame).run(node)
        finally:
            self._calls.pop()


@cache
def _real_defaults(function: FunctionType) -> dict[str, Value]:
    parameters = inspect.signature(function).parameters.values()
    return {own.name: own.default for own in parameters if own.default is not own.empty}


def _wrapped_init(function: FunctionType) -> FunctionType | None:
    """Find the `__init__` that a class's decorator has replaced with this function."""
    held = (cell.cell_contents for cell in function.__closure__ or ())
    inner = (own for own in held if isinstance(own, FunctionType))
    return next((own for own in inner if own.__name__.endswith(("__init__", "_init"))), None)


def _defaults(signature: ast.arguments, outer: Interpreter) -> dict[str, Value]:
    last = zip(reversed(signature.args), reversed(signature.defaults), strict=False)
    pairs = [*last, *zip(signature.kwonlyargs, signature.kw_defaults, strict=True)]
    return {own.arg: outer.value(default) for own, default in pairs if default is not None}


def _bound(
    signature: ast.arguments,
    defaults: dict[str, Value],
    args: Sequence[Value],
    keywords: dict[str, Value],
) -> dict[str, Value]:
    """Give each parameter its value. Arguments of unknown number leave the rest unknown."""
    positional = [own.arg for own in (*signature.posonlyargs, *signature.args)]
    names, rest = [*positional, *(own.arg for own in signature.kwonlyargs)], dict(keywords)
    spreads = [at for at, arg in enumerate(args) if is_term(arg, "spread")]
    if spreads or UNKNOWN in keywords:
        defaults = {}
    values = dict(zip(positional, args[: spreads[0]] if spreads else args, strict=False))
    for name in names:
        if name not in values:
            given = rest.pop(name, UNSET)
            values[name] = or_default(given, defaults.get(name, UNKNOWN))
    if signature.vararg:
        more = tuple(args[len(positional) :])
        values[signature.vararg.arg] = List(more) if spreads else more
    if signature.kwarg:
        values[signature.kwarg.arg] = Dict(rest)
    return values | ({"<self>": args[0]} if args else {})


@cache
def _functions_in(path: str) -> dict[int, ast.FunctionDef]:
    """Index a file's functions by the line on which their code objects start."""
    if not Path(path).exists():
        return {}
    nodes = ast.walk(ast.parse(Path(path).read_text("utf-8")))
    return {
        min(own.lineno for own in (node, *node.decorator_list)): node
        for node in nodes
        if isinstance(node, ast.FunctionDef)
    }
