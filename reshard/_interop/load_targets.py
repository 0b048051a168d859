"""Finding every tensor in what a caller gives `load`, however it is nested."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from reshard._core.errors import UsageError
from reshard._interop.frameworks import FRAMEWORKS

_DEEPEST_ATTRIBUTE = 4
_PLAIN = frozenset((type(None), bool, int, float, str))
_CODE = (type, ModuleType, FunctionType, MethodType)


class LoadTarget:
    """The tensors of a model or a state dict, by their dotted keys."""

    def __init__(self, target: Any) -> None:
        if not _is_stateful(target) and not isinstance(target, Mapping):
            raise UsageError(f"load fills a model or a state dict, not a {type(target).__name__}.")
        self.tensors: dict[str, Any] = {}
        self.values: list[str] = []
        """The keys of what is no tensor."""
        self.fresh_optimizers: list[str] = []
        self.is_nested = False
        self._detached: list[tuple[Any, Any]] = []
        self._collect(target, (), ())
        if not self.tensors and not _is_module(target):
            raise UsageError(
                "load fills tensors in place, and the target has none. `reshard.open` gives a "
                "checkpoint's tensors by name."
            )

    def hand_back(self) -> None:
        """Give each owner whose `state_dict` made copies the ones that have been filled."""
        for owner, state in self._detached:
            (getattr(owner, "load_state_dict", None) or owner.set_state_dict)(state)

    def _collect(self, value: Any, path: tuple[str, ...], around: tuple[int, ...]) -> None:
        key = ".".join(path)
        if framework_of(value):
            if self.tensors.setdefault(key, value) is not value:
                raise UsageError(f"The target has two tensors under the key {key}.")
            self.is_nested |= len(path) > 1
        elif id(value) in around:
            return
        elif _is_stateful(value):
            self._collect_stateful(value, path, (*around, id(value)))
        elif (isinstance(value, Mapping) and value) or _holds_tensors(value, set()):
            for step, child in _children(value, key):
                self._collect(child, (*path, str(step)), (*around, id(value)))
        elif isinstance(value, Iterator):
            raise _unnamed(value, key)
        else:
            self.values.append(key)

    def _collect_stateful(self, owner: Any, path: tuple[str, ...], around: tuple[int, ...]) -> None:
        state, before = owner.state_dict(), len(self.tensors)
        if state or not _is_module(owner):
            self._collect(state, path, around)
        found = list(self.tensors.values())[before:]
        if hasattr(owner, "param_groups") and not _is_module(owner) and not found:
            self.fresh_optimizers.append(".".join(path))
        if not found or (_is_module(owner) and _are_own(found, owner)):
            return
        if hasattr(owner, "load_state_dict") or hasattr(owner, "set_state_dict"):
            self._detached.append((owner, state))


def framework_of(value: Any) -> str:
    """Name a tensor's framework by its classes, which imports none. Empty for other values."""
    if hasattr(value, "local_tensor") and hasattr(value, "global_offset"):
        return "paddle"
    for kind in type(value).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in FRAMEWORKS and kind.__name__ in ("Tensor", "ndarray"):
            is_numeric = package != "numpy" or value.dtype.kind not in "OSU"
            return package if is_numeric else ""
    return ""


def memory_of(tensor: Any) -> object:
    """Give a key that is equal for tensors that share their elements, as tied weights do."""
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if hasattr(tensor, "local_shards") or not hasattr(local, "data_ptr"):
        return id(tensor)
    strides = tuple(local.stride()) if hasattr(local, "stride") else ()
    return local.data_ptr(), tuple(tensor.shape), strides


def _is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def _is_module(value: Any) -> bool:
    return _is_stateful(value) and hasattr(value, "parameters") and hasattr(value, "buffers")


def _are_own(tensors: Iterable[Any], module: Any) -> bool:
    """Whether these are the module's own memory. A hook, or FSDP1, may hand out copies."""
    held = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    views = [tensor for tensor in tensors if id(tensor) not in held]
    own = set()
    for tensor in held.values() if views else ():
        with suppress(RuntimeError, ValueError):  # A sparse or an uninitialized one has no address.
            own.add(memory_of(tensor))
    return all(memory_of(tensor) in own for tensor in views)


def _holds_tensors(value: Any, seen: set[int], attributes_left: int = _DEEPEST_ATTRIBUTE) -> bool:
    if type(value) in _PLAIN:
        return False
    if framework_of(value) or _is_stateful(value):
        return True
    if id(value) in seen or isinstance(value, (str, bytes, bytearray, range, Iterator, *_CODE)):
        return False
    seen.add(id(value))
    if isinstance(value, Mapping) or _is_collection(value):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds_tensors(item, seen, attributes_left) for item in items)
    children = _attributes(value).values() if attributes_left else ()
    return any(_holds_tensors(child, seen, attributes_left - 1) for child in children)


def _children(value: Any, key: str) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, Sequence):
        return enumerate(value)
    if _is_collection(value):
        raise _unnamed(value, key)
    return _attributes(value).items()


def _is_collection(value: Any) -> bool:
    return isinstance(value, Sequence | Set | ValuesView)


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    held = {
        name: getattr(value, name)
        for name in slots
        if not name.startswith("__") and hasattr(value, name)
    }
    return {**held, **getattr(value, "__dict__", {})}


def _unnamed(value: Any, key: str) -> UsageError:
    return UsageError(
        f"The target's {key} is a {type(value).__name__}, which gives its items no names. Pass a "
        "dict, a list or a module there."
    )
