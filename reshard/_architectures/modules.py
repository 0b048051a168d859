"""Working out a model's weights from its entry and its settings.

An entry is a tree of modules. A dict is a module, with its children by name. Its key "." holds
what a model's class declares, "#" its children by position, and "@" those with computed names.
A list is one of:

    ["parameter" or "buffer", shape, facts]
    ["if", condition, then, otherwise]
    ["model", class, config]            another entry
    ["auto", auto class, config]        the entry that this config's type has
    ["activation", name]
    ["fp32", module]                    all its weights are float32
    ["open"]                            any weights
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard._architectures.expressions import LONGEST, UNKNOWN, Scope, evaluate, rounds_of
from reshard._architectures.settings import Settings
from reshard._architectures.table import Json, common, entry

Lengths = tuple[int | None, ...]
"""A shape, with None for a length that the config does not settle."""


class Weight(NamedTuple):
    """A tensor of the live model's state dict."""

    shape: Lengths | None
    is_buffer: bool
    is_fp32: bool
    """Whether the model makes it in float32, whatever its own dtype."""
    values: str | None
    """What the model fills it with, if that is known and no file need hold it."""
    is_certain: bool = True
    """False if the config does not settle whether the model has it."""
    shared: tuple[Any, ...] = ()
    """Equal for the names of one tensor that a model's code uses in several places."""
    layer: str | None = None
    """The kind of its module, "linear" or "experts", if a quantizer can replace that."""


class Part(NamedTuple):
    """The model, or a model within it."""

    prefix: str
    """The start of its weights' names: empty, or with a dot at the end."""
    declared: Json
    settings: Any
    scope: Scope
    is_joined: bool
    """Whether only models lie between it and the top, which then has its lists and plans."""

    def value(self, key: str, kind: type) -> Any:
        """Give a list or dict that the class declares, which may depend on the config."""
        found = evaluate(self.declared.get(key), self.scope)
        return found if isinstance(found, kind) else kind()


class TooLarge(Exception):
    """A config asks for more weights than any model has."""


_MOST_WEIGHTS = 10 * LONGEST
_OPEN = ["open"]


class Modules:
    def __init__(self, class_name: str, settings: Settings) -> None:
        self.weights: dict[str, Weight] = {}
        """In the order of the state dict."""
        self.parts: list[Part] = []
        self.open: list[str] = []
        """The prefixes under which the model may have weights that are not listed."""
        self._fixed: dict[tuple[int, Any], Weight] = {}
        self._steps = 0
        self._add(["model", class_name, ["config"]], "", Scope(settings), True)

    def _add(self, node: Json, prefix: str, scope: Scope, is_certain: bool) -> None:
        self._steps += 1
        if self._steps > _MOST_WEIGHTS:
            raise TooLarge
        if type(node) is dict:
            self._add_module(node, prefix, scope, is_certain)
        elif node is None:
            return
        elif node[0] in ("parameter", "buffer"):
            self._add_weight(prefix[:-1], self._weight(node, scope), is_certain)
        elif node[0] == "if":
            self._add_either(node, prefix, scope, is_certain)
        elif node[0] == "activation":
            name = evaluate(node[1], scope)
            chosen = common("activations").get(name) if type(name) is str else _OPEN
            self._add(chosen, prefix, scope, is_certain)
        elif node[0] == "fp32":
            self._add(node[1], prefix, scope, is_certain)
            own = {name: w for name, w in self.weights.items() if name.startswith(prefix)}
            self.weights |= {name: w._replace(is_fp32=True) for name, w in own.items()}
        elif node[0] == "open":
            self.open.append(prefix)
        else:
            self._add_model(node, prefix, scope, is_certain)

    def _add_module(self, node: Json, prefix: str, scope: Scope, is_certain: bool) -> None:
        for name, child in node.items():
            if name == ".":
                self._add_part(child, prefix, scope)
            elif name not in ("#", "@"):
                self._add(child, f"{prefix}{name}.", scope, is_certain)
            else:
                for at, (item, own) in enumerate(_items(child, scope)):
                    key = at if name == "#" else _computed_name(item, own)
                    if item is _OPEN or key is UNKNOWN:  # The later positions are unknown too.
                        self.open.append(prefix)
                        break
                    inner = item if name == "#" else item and item[2]
                    self._add(inner, f"{prefix}{key}.", own, is_certain)

    def _add_part(self, declared: Json, prefix: str, scope: Scope) -> None:
        outer = prefix[: prefix.rfind(".", 0, -1) + 1]
        is_joined = not prefix or any(own.prefix == outer and own.is_joined for own in self.parts)
        settings = evaluate(declared.get("config", ["config"]), scope)
        self.parts.append(Part(prefix, declared, settings, scope, is_joined))

    def _add_either(self, node: Json, prefix: str, scope: Scope, is_certain: bool) -> None:
        if (holds := evaluate(node[1], scope)) is not UNKNOWN:
            self._add(node[2] if holds else node[3], prefix, scope, is_certain)
            return
        outer, ways = self.weights, list[dict[str, Weight]]()
        for way in node[2:]:
            self.weights = {}
            self._add(way, prefix, scope, True)
            ways.append(self.weights)
        self.weights = outer
        for name, weight in (ways[1] | ways[0]).items():
            other = ways[1].get(name) if name in ways[0] else None
            if other is not None and other.shape != weight.shape:
                weight = weight._replace(shape=None)
            if other is not None and other.layer != weight.layer:
                weight = weight._replace(layer=None)
            self._add_weight(name, weight, is_certain and other is not None and other.is_certain)

    def _add_model(self, node: Json, prefix: str, scope: Scope, is_certain: bool) -> None:
        settings, name = evaluate(node[2], scope), node[1]
        if node[0] == "auto":
            name, settings = _chosen_by(name, settings)
        found = entry("models", name) if isinstance(settings, Settings) and name else None
        self._add(found["modules"] if found else _OPEN, prefix, Scope(settings), is_certain)
        for child, change in (node[3] if len(node) > 3 else {}).items():
            while type(change) is list and change[0] == "if":
                change = change[2 if evaluate(change[1], scope) not in (False, None, 0) else 3]
            if change != ["keep"]:
                start = f"{prefix}{child}."
                self.weights = {
                    n: w for n, w in self.weights.items() if not f"{n}.".startswith(start)
                }
                self._add(change, start, scope, is_certain)

    def _add_weight(self, name: str, weight: Weight, is_certain: bool) -> None:
        self.weights[name] = weight if is_certain else weight._replace(is_certain=False)

    def _weight(self, node: Json, scope: Scope) -> Weight:
        """Work a weight out, and only once if it is the same in each layer."""
        if (known := self._fixed.get((id(node), scope.config))) is not None:
            return known
        facts: Mapping[str, Any] = node[2] if len(node) > 2 else {}
        shared: tuple[Any, ...] = ()
        if "shared" in facts:
            shared = scope.config, facts["shared"][0], scope.rounds[: facts["shared"][1]]
        shape, is_buffer = _shape(node[1], scope), node[0] == "buffer"
        values, layer = facts.get("values"), facts.get("layer")
        weight = Weight(shape, is_buffer, "fp32" in facts, values, shared=shared, layer=layer)
        if not shared and not _reads_loop(node[1]):
            self._fixed[id(node), scope.config] = weight
        return weight


def _chosen_by(auto: str, settings: Any) -> tuple[str | None, Any]:
    """Give the class that an Auto class builds from a config, and the settings that it gets."""
    if not isinstance(settings, Settings):
        return None, settings
    name = settings.declared.get("auto", {}).get(auto)
    found = entry("models", name) if name else None
    text = settings.of_text()
    takes_text = found and isinstance(text, Settings) and found["config"] == text.class_name
    return name, text if takes_text else settings


def _items(sequence: Json, scope: Scope) -> Iterator[tuple[Json, Scope]]:
    """Yield the modules of a list. `_OPEN` stands for an unknown number of them."""
    if sequence[0] == "list":
        for item in sequence[1:]:
            is_spread = type(item) is list and item[0] == "spread"
            yield from _items(item[1], scope) if is_spread else [(item, scope)]
    elif sequence[0] == "if" and (holds := evaluate(sequence[1], scope)) is not UNKNOWN:
        yield from _items(sequence[2 if holds else 3], scope)
    elif sequence[0] == "for" and (rounds := rounds_of(sequence[1], scope)) is not None:
        for own in rounds:
            yield from _items(sequence[2], own)
    else:
        yield _OPEN, scope


def _computed_name(item: Json, scope: Scope) -> Any:
    return item and (evaluate(item[1], scope) if item[0] == "named" else UNKNOWN)


def _shape(lengths: Json, scope: Scope) -> Lengths | None:
    found = None if lengths is None else evaluate(["list", *lengths], scope)
    if type(found) is not list:
        return None
    flat = (length for own in found for length in (own if type(own) is list else [own]))
    return tuple(length if type(length) is int else None for length in flat)


def _reads_loop(node: Json) -> bool:
    return type(node) is list and (node[:1] == ["item"] or any(map(_reads_loop, node)))
