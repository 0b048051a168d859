"""The files in which trainers save Megatron's settings: YAML, plain JSON, and Fiddle's JSON.

In all three, a dtype, a function or a class reads as its dotted name.
"""

import json
import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, Protocol

from reshard._core.deferring import Regex
from reshard._core.dtypes import DType
from reshard._formats.common.untrusted import list_or_empty

CLASS = "_target_"
"""The key under which a section names its class."""

Changes = Mapping[str, Mapping[str, Any]]
"""The new values in each section."""

_ATTRIBUTE = Regex(r"Attr\(name='(\w+)'\)")


class SettingsFile(Protocol):
    def section(self, path: str) -> dict[str, Any] | None:
        """Return the settings at a dotted path, if the file has that."""

    def changed(self, changes: Changes) -> str:
        """Return the file's text with some settings set or added."""


def parse_settings(name: str, text: str) -> SettingsFile:
    """Raise ValueError if the text is damaged."""
    if not name.endswith(".json"):
        return _Yaml(text)
    try:
        root = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise ValueError("it is not valid JSON") from cause
    is_fiddle = isinstance(root, dict) and isinstance(root.get("objects"), dict)
    return _Fiddle(root, text) if is_fiddle else _Json(root, text)


def _torch_name(dtype: DType) -> str:
    return f"torch.{dtype.name}"


def is_same(old: Any, new: Any) -> bool:
    return bool(old == (_torch_name(new) if isinstance(new, DType) else new))


def _json_like(text: str, root: Any) -> str:
    indent = re.match(r"\s*\{\r?\n([ \t]+)", text)
    return json.dumps(root, indent=indent and indent[1]) + text[len(text.rstrip()) :]


class _Yaml:
    def __init__(self, text: str) -> None:
        from reshard._containers.yaml_files import Document

        self._document = Document(text)

    def section(self, path: str) -> dict[str, Any] | None:
        values = self._document.values_at(_keys(path))
        return values and {
            key: value.get(CLASS, ...) if isinstance(value, dict) else value
            for key, value in values.items()
        }

    def changed(self, changes: Changes) -> str:
        def stored(value: Any) -> Any:
            is_dtype = isinstance(value, DType)
            return {"_call_": False, CLASS: _torch_name(value)} if is_dtype else value

        return self._document.with_values(
            {_keys(path): {k: stored(v) for k, v in own.items()} for path, own in changes.items()}
        )


def _keys(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split(".")))


class _Json:
    def __init__(self, root: Any, text: str) -> None:
        self._root, self._text = root, text

    def section(self, path: str) -> dict[str, Any] | None:
        return _mapping_at(self._root, path)

    def changed(self, changes: Changes) -> str:
        root = deepcopy(self._root)
        for path, own in changes.items():
            new = {k: _torch_name(v) if isinstance(v, DType) else v for k, v in own.items()}
            (_mapping_at(root, path) or {}).update(new)
        return _json_like(self._text, root)


def _mapping_at(value: Any, path: str) -> dict[str, Any] | None:
    for key in _keys(path):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) and value else None


class _Fiddle:
    """A table of objects, each with its paths from the root and its arguments as `items`."""

    def __init__(self, root: dict[str, Any], text: str) -> None:
        self._root, self._text = root, text

    def section(self, path: str) -> dict[str, Any] | None:
        found = _object_at(self._root, path)
        return found and {name: _fiddle_value(item[1]) for name, item in _items(found).items()}

    def changed(self, changes: Changes) -> str:
        root = deepcopy(self._root)
        for path, own in changes.items():
            found = _object_at(root, path) or {}
            items, names = _items(found), _argument_names(root, found)
            for name, value in own.items():
                stored: dict[str, Any] = {"type": "leaf", "value": value}
                if isinstance(value, DType):
                    module, _, own_name = _torch_name(value).partition(".")
                    stored = {"type": "pyref", "module": module, "name": own_name}
                stored["paths"] = [f"<root>.{path}.{name}"]
                if name in items:
                    items[name][1] = stored
                else:  # Fiddle pairs the values with a tuple of their names, by position.
                    found["items"].append([f"Attr(name='{name}')", stored])
                    names.append([f"Index(index={len(names)})", name])
        return _json_like(self._text, root)


def _object_at(root: dict[str, Any], path: str) -> dict[str, Any] | None:
    objects = (found for found in root["objects"].values() if _items(found))
    return next((o for o in objects if f"<root>.{path}" in list_or_empty(o.get("paths"))), None)


def _items(found: Any) -> dict[str, list[Any]]:
    items: Iterable[Any] = list_or_empty(found.get("items")) if isinstance(found, dict) else ()
    pairs = (item for item in items if len(list_or_empty(item)) == 2)
    return {name[1]: item for item in pairs if (name := _ATTRIBUTE.fullmatch(str(item[0])))}


def _argument_names(root: dict[str, Any], found: dict[str, Any]) -> list[Any]:
    def referred(value: Any) -> dict[str, Any]:
        target = root["objects"].get(str(value.get("key"))) if isinstance(value, dict) else None
        return target if isinstance(target, dict) else {}

    _, names = _items(referred(found.get("metadata"))).get("argument_names", (None, None))
    return list_or_empty(referred(names).get("items"))


def _fiddle_value(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.get("type") == "pyref":
        return f"{value.get('module')}.{value.get('name')}"
    return value.get("value", ...)
