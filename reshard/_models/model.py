"""A family with the sizes that a config gives it."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from reshard._core.errors import ConversionError, UsageError, some_of
from reshard._core.facts import ModelConfig
from reshard._layout.limits import Shared
from reshard._models.catalog import catalog_of, family_of
from reshard._models.expressions import Expression, Scope
from reshard._models.families import Family
from reshard._models.roles import RotaryRows

Expected = tuple[int | None, ...]
"""A shape, with None for a length that the config does not give."""

CONFIG_FUNCTIONS = ("setting", "required", "flag", "value")
"""The methods of `Model` that a family's expressions may call."""
NEEDS_FILE = "reshard_family"
"""Among a checkpoint's recorded settings: the file without which a job would misread it."""
DESCRIBE_IT = "Describe the model in a file for --family"
"""Advice for a model that has no family."""

_USUAL_KEYS = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head",
    "vocab_size": "vocab",
}
_MOST = 1 << 31
_MOST_LAYERS = 100_000


class Model:
    def __init__(self, family: Family, config: ModelConfig) -> None:
        self.family, self.config, self.modules = family, config, family.modules
        inner = config.values.get(family.file.settings_in)
        self.settings = {**config.values, **inner} if isinstance(inner, dict) else config.values
        self.with_defaults = {**family.file.defaults, **self.settings}
        self._sizes: dict[str, Any] = {}
        self._kinds: dict[int, tuple[str, ...]] = {}
        if family.file.tied is not None:
            tie = {"tie_word_embeddings": bool(self.evaluate(family.file.tied))}
            self.settings, self.with_defaults = {**self.settings, **tie}, self.with_defaults | tie

    def __str__(self) -> str:
        file = f" ({self.family.path})" if self.family.is_users else ""
        return f"{self.family.title}{file} of {self.config.path or 'the derived config'}"

    def or_correct(self, what: str) -> str:
        """Return the end of a sentence of advice, where the fault may be in a user's file."""
        return f", or correct {what} in {self.family.path}" if self.family.is_users else ""

    def evaluate(self, expression: Expression, **functions: Any) -> Any:
        return expression.evaluate(self._scope(**functions))

    def _scope(self, **functions: Any) -> Scope:
        own = {name: getattr(self, name) for name in CONFIG_FUNCTIONS}
        return Scope(self.size, own | functions)

    def _scope_in(self, layer: int | None, **functions: Any) -> Scope:
        """Add the layer's number, and its entries in the config's lists."""

        def item(*keys: str) -> Any:
            items = next((own for own in map(self.value, keys) if type(own) in (str, list)), None)
            if items is None or layer is None:
                return None
            return items[layer] if layer < len(items) else "missing"

        scope = self._scope(item=item, **functions)
        return scope._replace(value_of=lambda name: layer if name == "layer" else self.size(name))

    def size(self, name: str) -> Any:
        """Return one of the family's sizes, or else the config's setting of that name."""
        if name not in self._sizes:
            expression = self.family.sizes.get(name)
            self._sizes[name] = self._length(expression) if expression else self.setting(name)
        return self._sizes[name]

    def known_size(self, name: str) -> int:
        """Return a size without which rows would be put in the wrong order."""
        if not (size := self.size(name)):
            raise ConversionError(f"{self.family.path} needs {name}, which the {self} lacks.")
        return int(size)

    def _length(self, expression: Expression) -> int | None:
        if not isinstance(value := self.evaluate(expression), int | None):
            raise UsageError(f"{expression.where} is {value!r:.60}, not a size.")
        return value

    def setting(self, *names: str) -> int | None:
        """Return a size from the config, by the first of its names that is there."""
        for values in (self.settings, self.family.file.defaults):
            for name in names:
                if (value := self.value(name) if "." in name else values.get(name)) is None:
                    continue
                if type(value) is not int or not 0 <= value < _MOST:
                    raise ConversionError(self._not_a_size(name, value))
                return value
        return None

    def _not_a_size(self, name: str, value: Any) -> str:
        fault = f"{self.config.path}: {name} is {value!r:.60}, not a size."
        if not self.family.is_users:
            return fault
        function = "flag" if isinstance(value, bool) else "value"
        each = f", or item('{name}') for a layer's entry" if type(value) in (str, list) else ""
        return f"{fault} If it is none, write {function}('{name}') in {self.family.path}{each}."

    def required(self, name: str) -> int:
        if not (value := self.setting(name)):
            way = "Add it there"
            if self.family.is_users:
                way += (
                    f", or give its own key in the [sizes] of {self.family.path}, or the table "
                    "that has it in settings_in"
                )
            raise ConversionError(f"{self.config.path} lacks {name}. {way}.")
        return value

    def flag(self, *names: str) -> bool:
        return any(self.value(name) is True for name in names)

    def value(self, name: str, default: Any = None) -> Any:
        """Return any setting. A name with a dot is a path from the top of the config."""
        if isinstance(rope := self.settings.get("rope_parameters"), Mapping) and name in rope:
            return rope[name]  # transformers 5 has moved it there.
        if "." not in name:
            return self.with_defaults.get(name, default)
        found: Any = self.config.values
        for key in filter(None, name.split(".")):
            if not isinstance(found, Mapping) or key not in found:
                return default
            found = found[key]
        return found

    @cached_property
    def layers(self) -> int:
        return min(self.known_size("layers"), _MOST_LAYERS)

    @cached_property
    def mtp_stack_layers(self) -> int:
        """The layers that predict one further token together."""
        return self.size("mtp_stack_layers") or 1

    @cached_property
    def experts(self) -> int:
        return self.size("experts") or 0

    @cached_property
    def vocab(self) -> int:
        return self.known_size("vocab")

    @cached_property
    def rotates_neighbours(self) -> bool:
        """Whether transformers' rotary pairs are neighbouring rows, and not half a head apart."""
        return bool(self.evaluate(self.family.file.rotates_neighbours))

    def rotary_rows(self, module: str) -> tuple[int, int, int]:
        """Return the rows of one head, the first that the rotary embedding turns, and how many."""
        own = self.modules[module].rotary
        if not isinstance(own, RotaryRows):
            own = RotaryRows(self.family.sizes["head"], self.family.sizes["rotary_rows"])
        every, rows, start = (self._length(expression) or 0 for expression in own)
        if not 0 < rows <= every - start or rows % 2:
            raise ConversionError(
                f"{own.rows.where} is {rows} from row {start} for the {self}, which are no pairs "
                f"within a head of {every}."
            )
        return every, start, rows

    @property
    def predicts_tokens(self) -> bool | None:
        """Whether it has a head over the vocabulary, if the config says."""
        if not (named := self.config.values.get("architectures")):
            return None
        return "CausalLM" in str(named) or self.family.file.architecture in str(named)

    @property
    def scale_block(self) -> tuple[int, int] | None:
        settings = self.config.values.get("quantization_config")
        match settings.get("weight_block_size") if isinstance(settings, dict) else None:
            case [rows, columns] if all(type(n) is int and n > 0 for n in (rows, columns)):
                return rows, columns
        return None

    @cached_property
    def shapes(self) -> dict[str, Expected]:
        """The shape of each module's weight. A config with any unsound size is refused."""
        for name in self.family.sizes:
            self.size(name)
        return {name: tuple(map(self._length, m.shape)) for name, m in self.modules.items()}

    def shared(self, size: str, may_repeat: bool = False) -> Shared:
        """Return a size as something that ranks must share evenly."""
        return Shared(self.known_size(size), self.family.nouns.get(size, size), may_repeat)

    def repeated_units(self, module: str) -> int | None:
        """Count a module's heads or groups, if more ranks than that may hold copies of them."""
        own = self.modules[module]
        return self.size(own.units) if own.units and self.evaluate(own.repeats) else None

    def units_of(self, modules: Iterable[str]) -> list[str]:
        """Return the sizes that count the heads or groups in these modules."""
        return list(filter(None, (self.modules[module].units for module in modules)))

    @cached_property
    def counts(self) -> dict[str, int]:
        """How many the towers have of each module that is numbered."""
        return {
            module: min(self._length(block.times) or 0, _MOST_LAYERS)
            for block in self.family.blocks.values()
            if block.times
            for module in block.roles
        }

    def blocks_in(self, layer: int | None) -> tuple[str, ...]:
        """Return the names of a layer's blocks, or of those outside the layers."""
        file = self.family.file
        if layer is None:
            return file.beside_layers
        if file.kind is None or layer >= self.layers:
            return file.layer
        if layer not in self._kinds:
            self._kinds[layer] = self._blocks_of_kind(file.kind, layer)
        return file.layer + self._kinds[layer]

    def _blocks_of_kind(self, expression: Expression, layer: int) -> tuple[str, ...]:
        found, kinds = expression.evaluate(self._scope_in(layer)), self.family.file.kinds
        kind = str(found).lower() if isinstance(found, bool) else str(found)
        for spellings, blocks in kinds.items():
            if kind in spellings.split():
                return blocks
        raise ConversionError(
            f"{self.config.path}: by {expression.text}, the kind of layer {layer} is {kind:.60}, "
            f"but each of the {self.layers} layers must be one of {', '.join(kinds)}."
        )

    def needed_in(self, layer: int | None, held: Collection[str]) -> list[str]:
        """Return the modules that a layer must have, which may depend on those that it has."""
        names, needed = self.blocks_in(layer), list[str]()
        scope = self._scope_in(
            layer,
            has=lambda *modules: any(module in held for module in modules),
            lists=names.__contains__,
            predicts_tokens=lambda: self.predicts_tokens,
        )
        for block in map(self.family.blocks.__getitem__, names):
            if block.needed.evaluate(scope):
                needed += [name for name, own in block.roles.items() if own.needed.evaluate(scope)]
        return needed


def model_of(config: ModelConfig | None) -> Model | None:
    """Return the model that a config describes, or None if no family's file has its type."""
    kind = config and config.values.get("model_type")
    if config and isinstance(kind, str) and (family := family_of(kind, config.families)):
        return Model(family, config)
    return None


def settings_of(config: ModelConfig | None) -> Mapping[str, Any]:
    """Return a config's values over its family's defaults. A nested language model's come first."""
    model = model_of(config)
    if model is None:
        return config.values if config else {}
    if model.family.is_users:  # Its config may have other keys for the sizes that formats compare.
        with suppress(ConversionError):
            return model.with_defaults | {key: model.size(own) for key, own in _USUAL_KEYS.items()}
    return model.with_defaults


def why_unknown(config: ModelConfig | None) -> str:
    if config is None:
        return "there is no config.json to say what model this is"
    if (model := model_of(config)) and (frameworks := model.family.file.only_for):
        family = model.family
        whose = f"reshard's family for {family.title} is only for"
        if family.is_users:
            whose = f"the only_for of {family.path}, its own or inherited, has only"
        return f"{whose} {' and '.join(frameworks)}"
    own = catalog_of(config.families).listed if config.families else []
    given = some_of(model_type for listed in own for model_type in listed.model_types)
    return (
        f"reshard has no family for the model_type {config.values.get('model_type')!r:.60} "
        f"in {config.path}{given and f' (--family gives {given})'}"
    )
