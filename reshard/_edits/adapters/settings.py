"""An adapter's `adapter_config.json`, read as peft reads it."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from math import sqrt
from pathlib import Path
from typing import Any, NamedTuple

from reshard._core import toml
from reshard._core.errors import ConversionError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"


@cache
def known(table: str) -> dict[str, Any]:
    """Give a table of adapters.toml."""
    found: dict[str, Any] = _tables()[table]
    return found


@cache
def _tables() -> dict[str, Any]:
    return toml.loads(Path(__file__).with_name("adapters.toml").read_text("utf-8"))


def ends_with_any(name: str, keys: Iterable[str]) -> bool:
    """Whether a key is the name's last parts, which is how peft's lists name a module."""
    return any(f".{name}".endswith(f".{key}") for key in keys)


class Settings(NamedTuple):
    values: Mapping[str, Any]
    path: str
    is_derived: bool = False
    """Whether the file is a trainer's own, and the weights gave the rest of peft's settings."""

    def rank(self, module: str) -> float:
        return self._for_module("r", "rank_pattern", module)

    def factor(self, module: str) -> float:
        """Give what the product of a module's two matrices is multiplied by."""
        rank, alpha = self.rank(module), self._for_module("lora_alpha", "alpha_pattern", module)
        return alpha / (sqrt(rank) if self.values.get("use_rslora") else rank)

    def _for_module(self, name: str, patterns: str, module: str) -> float:
        """Read the setting `name`, or the value of the first key in `patterns` that matches."""
        value, listed = self.values.get(name), self.values.get(patterns) or {}
        if not isinstance(listed, dict):
            raise ConversionError(f"{self.path}: {patterns} must map patterns to numbers.")
        try:
            keys = (key for key in listed if re.fullmatch(rf"(.*\.)?({key})", module))
            value = listed.get(next(keys, module), value)
        except re.error as cause:
            raise ConversionError(f"{self.path}: {patterns} has a bad pattern: {cause}.") from None
        if not isinstance(value, int | float) or not abs(value) < 1e30:
            raise ConversionError(f"{self.path} must give {name}, a number. It is never guessed.")
        return value

    def names(self, key: str) -> list[str]:
        """Read a list of modules or parameters."""
        listed = self.values.get(key) or []
        if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
            raise ConversionError(f"{self.path}: {key} must be a list of names.")
        return listed

    def targets(self, module: str) -> bool:
        """Whether any release of peft would give this module an adapter."""
        targets, layers = self.values.get("target_modules"), self.values.get("layers_to_transform")
        if self._matches("exclude_modules", module, ends_with_any):
            return False
        if not targets or targets == "all-linear" or (type(targets) is list and module in targets):
            return True
        numbers = {int(part) for part in module.split(".") if part.isdecimal()}
        wanted = [layers] if isinstance(layers, int) else layers
        if numbers and wanted and type(wanted) is list and not any(n in wanted for n in numbers):
            return False
        return self._matches(
            "target_modules", module, lambda name, keys: name.endswith(tuple(keys))
        )

    def _matches(self, key: str, module: str, is_listed: Callable[[str, list[str]], bool]) -> bool:
        """A string is a pattern for the whole name."""
        if not isinstance(pattern := self.values.get(key), str):
            return is_listed(module, self.names(key))
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as cause:
            raise ConversionError(f"{self.path}: {key} is a bad pattern: {cause}.") from None

    @property
    def trained_whole(self) -> list[str]:
        """The modules of which the adapter has a copy. Older releases do not list a task's head."""
        head = known("heads").get(str(self.values.get("task_type")), [])
        return [*self.names("modules_to_save"), *head]

    @property
    def release(self) -> str:
        """The release of peft that saved it, less any commit. Empty before 0.18."""
        return str(self.values.get("peft_version") or "").partition("@")[0]

    def is_since(self, behaviour: str) -> bool:
        """Whether its release of peft has a behaviour of the table `since`."""
        return _numbers(self.release) >= _numbers(known("since")[behaviour])

    def require_lora(self) -> None:
        if (method := self.values.get("peft_type", "LORA")) != "LORA":
            raise ConversionError(
                f"{self.path} describes {method}, and --lora and --base know only LoRA. Pass "
                "--names keep in their place, and go on with peft."
            )

    def require_foldable(self) -> None:
        self.require_lora()
        for key, title in known("settings")["refused"].items():
            if self.values.get(key):
                raise ConversionError(
                    f"{self.path} describes {title} ({key}), which reshard does not fold. "
                    "--lora adapter writes the adapter alone, for peft."
                )
        for key in self.unknown_keys():
            if not isinstance(self.values[key], str) or self.is_since("unknown_keys"):
                raise ConversionError(
                    f"{self.path} sets {key}, which reshard does not know. If that has no effect "
                    "on the merged weights, remove it from the file. Otherwise merge with peft."
                )

    def unknown_keys(self) -> list[str]:
        listed = {key for keys in known("settings").values() for key in keys}
        return [key for key, value in self.values.items() if value and key not in listed]

    def require_base_unchanged(self) -> None:
        """Refuse an adapter that was trained on what its initialisation left of the base."""
        method, kinds = self.values.get("init_lora_weights"), known("initialisations")
        if not isinstance(method, str) or method.lower() in kinds["keep_the_base"]:
            return
        titles = (
            t for start, t in kinds["change_the_base"].items() if method.lower().startswith(start)
        )
        title = next(titles, None)
        effect = f"is {title}, which changes" if title else "is unknown, and may change"
        raise ConversionError(
            f"{self.path}: init_lora_weights {method!r} {effect} the base's weights before "
            "training. Pass the changed model as --base and set init_lora_weights to true, or "
            "have peft save a plain adapter with path_initial_model_for_weight_conversion. A "
            "checkpoint with the frozen weights takes --lora fold, and no --base."
        )


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", release)[:3]]
