"""A config as transformers sets it up: with defaults, older keys, derived values and parts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from reshard._architectures.expressions import FUNCTIONS, UNKNOWN, UNSET, Scope, evaluate
from reshard._architectures.table import Json, common, entry

_TEXT_PARTS = ("text_encoder", "decoder", "generator", "text_config")


def config_class_of(model_type: object) -> str | None:
    """Name the class that transformers reads a config of this type with."""
    name: str | None = entry("types", model_type) if isinstance(model_type, str) else None
    return name


class Settings:
    """The settings of one model, or of one of its parts."""

    def __init__(
        self,
        class_name: str,
        stated: Mapping[str, Any],
        path: tuple[str, ...] = (),
        changes: Mapping[str, Any] | None = None,
        is_set_up: bool = True,
    ) -> None:
        self.class_name, self.stated = class_name, stated
        self.path = path
        """The keys that lead to `stated` in the file."""
        self.declared: Json = entry("configs", class_name) or {}
        self._changes, self._is_set_up = changes or {}, is_set_up
        self._found: dict[str, Any] = {}

    @property
    def model_type(self) -> str:
        return str(self.declared.get("model_type", ""))

    def own_key(self, key: str) -> str:
        """Give the key that this class has for one of the usual ones."""
        return str(self.declared.get("aliases", {}).get(key, key))

    def get(self, key: str) -> Any:
        """Give a setting, UNSET if the config has none of that name, or UNKNOWN."""
        if key not in self._found:
            self._found[key] = UNKNOWN  # For a value that is derived from itself.
            self._found[key] = self._look_up(self.own_key(key))
        return self._found[key]

    def size(self, key: str) -> int | None:
        value = self.get(key)
        return value if type(value) is int and value > 0 else None

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        """Give these settings as a model's code has overwritten them."""
        merged = {**self._changes, **{self.own_key(key): own for key, own in changes.items()}}
        return Settings(self.class_name, self.stated, self.path, merged, self._is_set_up)

    def of_layer(self, layer: object) -> Any:
        """Give the settings of one layer, by its number or its kind."""
        by_layer, kinds = self.get("per_layer_config"), self.get("layer_types")
        if by_layer is None or by_layer is UNSET:
            return self
        if isinstance(layer, str) and isinstance(kinds, list) and layer in kinds:
            layer = kinds.index(layer)
        if not isinstance(by_layer, dict) or type(layer) is not int:
            return UNKNOWN
        own = (by_layer[key] for key in by_layer if str(key).isdecimal() and int(key) == layer)
        changes: object = next(own, {})
        return self.changed({"skip": [], **changes}) if isinstance(changes, dict) else UNKNOWN

    def of_text(self) -> Any:
        """Give the settings of the language model."""
        parts = (self.get(key) for key in _TEXT_PARTS if key in self.declared.get("parts", ()))
        return next((part for part in parts if part is not None), self)

    def parts(self) -> list[Settings]:
        found = map(self.get, self.declared.get("parts", ()))
        return [part for part in found if isinstance(part, Settings)]

    def new(self, class_name: str, values: Mapping[str, Any]) -> Settings:
        return Settings(class_name, values)

    def _look_up(self, key: str) -> Any:
        if key in self._changes:
            return self._changes[key]
        for alias, own in self.declared.get("aliases", {}).items():
            if own == key != alias and alias in self.stated:
                return self._present(alias, self.stated[alias])
        if key in (computed := self.declared.get("computed", {})):
            return evaluate(computed[key], Scope(self))
        if self._is_set_up and key in (derived := self.declared.get("derived", {})):
            as_stated = Settings(self.class_name, self.stated, self.path, is_set_up=False)
            return self._present(key, evaluate(derived[key], Scope(as_stated)))
        if key in self.declared.get("parts", ()):
            return self._part(key, self.declared["parts"][key])
        if key in self.stated:
            return self._present(key, self.stated[key])
        defaults = self.declared.get("defaults", {})
        if key == "num_labels":
            labels = self.get("id2label")
            return (
                len(labels) if isinstance(labels, dict) else defaults.get(key) or common("labels")
            )
        return defaults.get(key, UNSET)

    def _present(self, key: str, value: Any) -> Any:
        """Give the kinds of layers their present names, and count the labels."""
        if key == "num_labels" and isinstance(labels := self.stated.get("id2label"), dict):
            return len(labels)
        is_kinds = key == self.own_key("layer_types") and isinstance(value, list)
        if is_kinds and self._is_set_up and all(isinstance(kind, str) for kind in value):
            return FUNCTIONS["present names"](value)
        return value

    def _part(self, key: str, declared: Json) -> Any:
        stated, path = self.stated.get(key), (*self.path, key)
        if stated is None and declared.get("optional"):
            return None
        if stated is None and declared.get("flat"):  # Older files have its keys at the top.
            stated, path = {k: v for k, v in self.stated.items() if k != "model_type"}, self.path
        if not isinstance(stated, dict):
            return UNKNOWN
        name = declared.get("class") or config_class_of(stated.get("model_type", declared["type"]))
        return Settings(name, declared.get("defaults", {}) | stated, path) if name else UNKNOWN
