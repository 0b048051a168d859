"""Reading what `paddle.save` wrote."""

from typing import Any, NamedTuple

from reshard._containers.numpy_pickles import ARRAYS, array_view, is_array
from reshard._containers.pickles.inert import Global, Record, Tensor, checked_shape
from reshard._containers.pickles.load import load
from reshard._core import ops
from reshard._core.dtypes import BFLOAT16, DTYPES
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.spans import Window

NAME_TABLE = "StructuredToParameterName@@"
_PIECES_TABLE = "UnpackBigParamInfor@@"
_TUPLE = (Global("builtins", "tuple"), Global("__builtin__", "tuple"))
_DEEPEST = 64
_PLAIN = frozenset((type(None), bool, int, float, str))


class SavedFile(NamedTuple):
    root: Any
    """A tree with `Tensor` leaves. As in Paddle, uint16 arrays are bfloat16."""
    internal_names: dict[str, str]


def load_saved(window: Window) -> SavedFile:
    root, _ = load(window, ARRAYS)
    try:
        root = _decode_arrays(root, {}, 0)
        if not isinstance(root, dict):
            return SavedFile(root, {})
        for key, whole in root.pop(_PIECES_TABLE, {}).items():
            joined = ops.concat([root.pop(piece).node for piece in whole["slices"]], 0)
            root[key] = Tensor(ops.reshape(joined, checked_shape(whole["OriginShape"])))
        names = root.pop(NAME_TABLE, {})
        return SavedFile(root, {key: name for key, name in names.items() if type(name) is str})
    except (AttributeError, LookupError, TypeError, ValueError, ConversionError) as cause:
        raise CheckpointError(f"{window.span.file} is damaged: {cause}.") from cause


def _decode_arrays(value: Any, done: dict[int, Any], depth: int) -> Any:
    """Turn arrays into tensors in place. `done` keeps shared values shared, and ends cycles."""
    if not isinstance(value, dict | list | tuple | Record):
        return value
    if id(value) in done:
        return done[id(value)][1]
    if depth > _DEEPEST:
        raise ValueError(f"its values nest more than {_DEEPEST} deep")
    done[id(value)] = value, value
    result: Any = value
    if isinstance(value, dict):
        value.update({key: _decode_arrays(v, done, depth + 1) for key, v in value.items()})
    elif isinstance(value, list):
        if not _PLAIN.issuperset(map(type, value)):
            value[:] = [
                item if type(item) in _PLAIN else _decode_arrays(item, done, depth + 1)
                for item in value
            ]
    elif array := _named_array(value):
        result = _decode_arrays(array, done, depth + 1)
    elif is_array(value):
        view = array_view(value)
        if view.dtype == DTYPES["uint16"]:
            view.dtype = BFLOAT16
        result = Tensor(view)
    elif type(value) is tuple:
        result = tuple(_decode_arrays(item, done, depth + 1) for item in value)
    done[id(value)] = value, result
    return result


def _named_array(value: Any) -> Any:
    """Return the array of a (name, array) pair, which is a tensor outside a flat state dict."""
    if isinstance(value, Record) and value.origin in _TUPLE and len(value.args) == 1:
        value = value.args[0]
    is_named = type(value) is tuple and len(value) == 2 and type(value[0]) is str
    return value[1] if is_named and is_array(value[1]) else None
