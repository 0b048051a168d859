"""The shapes and dtypes that torch's functions give. Values do not matter."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from tools.architectures.values import (
    UNKNOWN,
    Native,
    Tensor,
    Term,
    Value,
    items_of,
    known_items,
    leaves,
    on_leaves,
)

_KEEPING = """abs clamp clamp_min clone contiguous cos cumsum detach exp expm1 flip log log1p log2
    mul div add sub neg pow reciprocal requires_grad_ round rsqrt sigmoid sin softmax sqrt tanh tril
    triu""".split()  # noqa: SIM905
_CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "long": torch.int64,
    "int": torch.int32,
    "bool": torch.bool,
}


def _shape(*sizes: Value) -> tuple[Value, ...] | None:
    """Read sizes that are given one by one, or as one sequence."""
    if len(sizes) == 1 and not isinstance(sizes[0], Term | int):
        return items_of(sizes[0])
    return sizes  # One term may be a length or a list of them. The table's shapes take both.


def _made(*sizes: Value, size: Value = None, dtype: Value = None, **_: Value) -> Tensor:
    return Tensor(_shape(*sizes) if size is None else _shape(size), dtype)


def _full(size: Value, fill_value: Value = 0.0, dtype: Value = None, **_: Value) -> Tensor:
    return Tensor(_shape(size), dtype)


def _from_data(data: Value, dtype: Value = None, **_: Value) -> Tensor:
    if isinstance(data, Tensor):
        return Tensor(data.shape, dtype or data.dtype)
    if isinstance(data, int | float):
        return Tensor((), dtype)
    items = known_items(data)
    is_flat = items is not None and all(isinstance(item, int | float) for item in items)
    return Tensor((len(items),) if is_flat and items else None, dtype)


def _arange(*bounds: Value, dtype: Value = None, **_: Value) -> Tensor:
    length = UNKNOWN
    if len(bounds) == 1:
        length = bounds[0]
    elif len(bounds) == 2 and UNKNOWN not in bounds:
        length = Term("-", bounds[1], bounds[0])
    return Tensor((length,), dtype)


def _linspace(_: Value, __: Value, steps: Value, dtype: Value = None, **___: Value) -> Tensor:
    return Tensor((steps,), dtype)


def _like(model: Value, *_: Value, dtype: Value = None, **__: Value) -> Value:
    def like(leaf: Value) -> Tensor:
        return Tensor(leaf.shape, dtype or leaf.dtype) if isinstance(leaf, Tensor) else Tensor()

    return on_leaves(like, model)


def _unshaped(*args: Value, dtype: Value = None, **_: Value) -> Tensor:
    inputs = [own for arg in args for own in known_items(arg) or [arg]]
    return Tensor(None, dtype or elementwise(*inputs).dtype)


def elementwise(*operands: Value) -> Tensor:
    """Give the result of arithmetic. A tensor with no axes leaves the dtype to the others."""
    tensors = [leaf for own in operands for leaf in leaves(own) if isinstance(leaf, Tensor)]
    shaped = [tensor for tensor in tensors if tensor.shape != ()] or tensors
    shapes = {tensor.shape for tensor in shaped}
    is_wide = any(tensor.dtype is torch.float32 for tensor in shaped)
    shape = shapes.pop() if len(shapes) == 1 and UNKNOWN not in operands else None
    return Tensor(shape, torch.float32 if is_wide else None)


def indexed(tensor: Tensor, key: Value) -> Tensor:
    keys, rest, shape = key if type(key) is tuple else (key,), list(tensor.shape or ()), []
    for own in keys:
        if own is None:
            shape.append(1)
        elif own == slice(None) and rest:
            shape.append(rest.pop(0))
        else:
            return Tensor(None, tensor.dtype)
    return Tensor(None if tensor.shape is None else (*shape, *rest), tensor.dtype)


def _reshaped(tensor: Tensor, *sizes: Value) -> Tensor:
    shape = _shape(*sizes)
    return Tensor(shape and tuple(UNKNOWN if size == -1 else size for size in shape), tensor.dtype)


def _converted(tensor: Tensor, *args: Value, dtype: Value = None, **_: Value) -> Tensor:
    wanted = [own for own in (*args, dtype) if isinstance(own, torch.dtype) or own is DEFAULT_DTYPE]
    return Tensor(tensor.shape, wanted[0] if wanted else tensor.dtype)


def attribute(tensor: Tensor, name: str) -> Value:
    if name in ("shape", "dtype", "data"):
        plain = Tensor(tensor.shape, tensor.dtype)
        found = {"shape": tensor.shape, "dtype": tensor.dtype or DEFAULT_DTYPE, "data": plain}[name]
        return UNKNOWN if found is None else found
    if name in ("item", "tolist", "numel", "size", "dim"):
        return Native(lambda *_, **__: UNKNOWN)
    if name in _CASTS:
        return Native(lambda: Tensor(tensor.shape, _CASTS[name]))
    if name.endswith("_"):
        return Native(lambda *_, **__: tensor)
    methods = dict.fromkeys(_KEEPING, _like) | dict.fromkeys(
        ("view", "reshape", "expand"), _reshaped
    )
    return Native(partial((methods | {"to": _converted}).get(name, _unshaped), tensor))


def function(real: Value) -> Callable[..., Value] | None:
    """Give what stands for one of torch's own functions."""
    if real in _FUNCTIONS:
        return _FUNCTIONS[real]
    name = getattr(real, "__name__", "")
    if getattr(torch, name, None) is not real or isinstance(real, type):
        return None
    if name.startswith(("is_", "get_")):
        return lambda *_, **__: UNKNOWN
    return _like if name in _KEEPING or name.endswith("_like") else _unshaped


DEFAULT_DTYPE = object()
_FUNCTIONS: dict[Value, Callable[..., Value]] = {
    **dict.fromkeys((torch.empty, torch.ones, torch.rand, torch.randn), _made),
    torch.zeros: lambda *sizes, **rest: replace(_made(*sizes, **rest), is_zero=True),
    **dict.fromkeys((torch.tensor, torch.as_tensor), _from_data),
    torch.normal: lambda *_, size=UNKNOWN, **rest: _made(size=size, **rest),
    torch.full: _full,
    torch.arange: _arange,
    torch.linspace: _linspace,
    torch.eye: lambda size, *more, **rest: _made(size, *(more or [size]), **rest),
    torch.get_default_dtype: lambda: DEFAULT_DTYPE,
    torch.Tensor: lambda *sizes: _made(*sizes) if len(sizes) > 1 else Tensor(),
    torch.FloatTensor: lambda *sizes: replace(
        _FUNCTIONS[torch.Tensor](*sizes), dtype=torch.float32
    ),
}
