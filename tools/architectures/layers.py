"""Which weights belong to layers that a quantizer of transformers can replace with its own."""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache

from torch import nn

from tools.architectures.values import Instance, leaves

_USUAL_EXPERTS = {
    "has_bias": False,
    "has_post_expert_norm": False,
    "is_transposed": False,
    "is_concatenated": True,
}
"""The options of `use_experts_implementation` that a quantizer's experts take for granted."""
_SAME_IF_QUANTIZED = ("device", "shape", "size")
_NOT_IN_A_FORWARD = ("init", "resize", "tie_", "weight_norm")


def layer_of(around: list[Instance]) -> str | None:
    """Give the kind of the last of some nested modules, if it can be replaced."""
    module = around[-1]
    if module.cls is nn.Linear:
        return None if _is_read_from_outside(module, around[-2]) else "linear"
    init = module.cls.__init__
    options = inspect.getclosurevars(init).nonlocals if inspect.isfunction(init) else {}
    is_usual = all(options.get(key) is value for key, value in _USUAL_EXPERTS.items())
    return "experts" if is_usual else None


def _is_read_from_outside(layer: Instance, owner: Instance) -> bool:
    """Whether other code than the layer's takes its weight's values or dtype."""
    names = {name for name, value in owner.fields.items() if layer in leaves(value)}
    return any(
        name in names and reader in (None, base.__name__)
        for base in owner.cls.__mro__
        if base.__module__.startswith("transformers.")
        for reader, name in _reads_in(base.__module__)
    )


@cache
def _reads_in(module: str) -> set[tuple[str | None, str]]:
    """List each `NAME.weight` of a file, with the class that has NAME, if that is known."""
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {
        (getattr(outer, "name", None) if ast.unparse(layer.value) == "self" else None, layer.attr)
        for outer in tree.body
        for function in (outer.body if isinstance(outer, ast.ClassDef) else [outer])
        if isinstance(function, ast.FunctionDef)
        if not any(word in function.name for word in _NOT_IN_A_FORWARD)
        for layer in _layers_read_by(function)
    }


def _layers_read_by(function: ast.FunctionDef) -> Iterator[ast.Attribute]:
    attributes = [node for node in ast.walk(function) if isinstance(node, ast.Attribute)]
    harmless = {node.value for node in attributes if node.attr in _SAME_IF_QUANTIZED}
    for node in attributes:
        if node.attr == "weight" and node not in harmless and isinstance(node.value, ast.Attribute):
            yield node.value
