"""peft's names for the weights of a model with an adapter, in memory and in a saved file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError, some_of
from reshard._core.ties import EMBEDDING, HEAD
from reshard._edits.adapters.settings import Settings, ends_with_any

ROOT = "base_model.model."
MATRICES, TABLES = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
BIAS, MAGNITUDES = "lora_B.bias", "lora_magnitude_vector"
TOKENS = "token_adapter.trainable_tokens_delta"

_PART = Regex(
    r"(?P<layer>.+?)\.(?:"
    r"(?P<matrix>lora_[AB])(?:\.(?P<of_matrix>[^.]+))?(?P<parameter>\.weight|\.bias)"
    r"|(?P<table>lora_embedding_[AB])(?:\.(?P<of_table>[^.]+))?"
    r"|(?P<other>lora_\w+|token_adapter\.trainable_tokens_delta)(?P<rest>\..+)?)"
)
_COPY = Regex(r"(?P<module>.+?)\.modules_to_save\.(?:(?P<adapter>[^.]+)\.)?(?P<rest>.+)")
_COPIED = Regex(r"(.+?)\.(modules_to_save|original_module)\.")
_WRAPPER = Regex(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
_ADAPTER_NAME = Regex(
    r"(\.lora_(?:[AB](?=\.[^.]+\.(?:weight|bias)$)|embedding_[AB](?=\.[^.]+$))"
    r"|\.trainable_tokens_delta(?=\.[^.]+$))\.[^.]+"
    r"|(\.lora_magnitude_vector)\.[^.]+\.weight$|\.modules_to_save\.[^.]+(?=\.)"
)


def as_peft_saves(name: str) -> str:
    """Take the adapter's own name, such as `default`, out of the name of one of its weights."""
    return _ADAPTER_NAME.sub(r"\1\2", name)


def unwrapped(name: str) -> str:
    """Give the base model's name for a module or weight that lies within peft's wrappers."""
    return _WRAPPER.sub("", name)


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def modules_around(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def is_vocabulary(name: str) -> bool:
    """Whether a weight is called like an embedding or a head."""
    return bool(EMBEDDING.search(module_of(name).rpartition(".")[2]) or HEAD.search(name))


class Layer(NamedTuple):
    """One of peft's layers, around a module of the base model."""

    path: str
    """Its name in an adapter's file. A layer within another one has `base_layer` in that."""
    parts: dict[str, Entry]
    """Its weights, under the names that an adapter's file has, such as `lora_A.weight`."""

    @property
    def module(self) -> str:
        return unwrapped(self.path)


@dataclass
class PeftModel:
    """A checkpoint's weights, sorted. Unless a field says otherwise, by the base model's names."""

    layers: dict[str, Layer] = field(default_factory=dict)
    """By path."""
    tokens: dict[str, Entry] = field(default_factory=dict)
    """The trained rows of `trainable_token_indices`, by module."""
    copies: dict[str, Entry] = field(default_factory=dict)
    """The trained copies of `modules_to_save`. No tie reaches them."""
    own: dict[str, Entry] = field(default_factory=dict)
    """The base model's own weights, of which an adapter alone has those that it changed."""
    unused: dict[str, Entry] = field(default_factory=dict)
    """What peft stores and never uses, such as a copy's second name. By the name in its file."""
    is_whole: bool = False
    """Whether the frozen weights are there too."""


def sort_weights(checkpoint: Checkpoint, settings: Settings) -> PeftModel:
    weights = {weight.name: weight for weight in checkpoint.of_kind(Kind.WEIGHT)}
    paths = {name: name.rpartition(ROOT)[2] for name in weights}
    model, plain = PeftModel(), set(paths.values())
    adapters = {p["of_matrix"] or p["of_table"] for p in map(_PART.fullmatch, plain) if p}
    copied = {found[1] for found in map(_COPIED.match, plain) if found}
    for name, weight in weights.items():
        path, copy = paths[name], _COPY.fullmatch(paths[name])
        if copy and _is_second_name(copy, plain):
            model.unused[path] = weight
            continue
        if copy:
            path = f"{copy['module']}.{copy['rest']}"
            adapters.add(copy["adapter"])
        if part := _PART.fullmatch(path):
            _add_part(model, part, weight, adapters)
        elif _is_copy(path, copied, settings):
            model.copies[unwrapped(path)] = weight
        else:
            model.own[unwrapped(path)] = weight
    _require_one_adapter(checkpoint, model, sorted(filter(None, adapters)))
    model.is_whole = _is_whole(model)
    return model


def _is_second_name(copy: re.Match[str], paths: set[str]) -> bool:
    """A saved file has a copy under the module's own name, and may have it under the live one."""
    rests = [copy["rest"], f"{copy['adapter']}.{copy['rest']}"]
    return any(f"{copy['module']}.{rest}" in paths for rest in rests)


def _add_part(model: PeftModel, part: re.Match[str], weight: Entry, adapters: set[str]) -> None:
    layer, rest = part["layer"], (part["rest"] or "").split(".")[1:]
    if part["other"] in (MAGNITUDES, TOKENS):
        name = part["other"]
        adapters.update(own for own in rest[:1] if own != "weight")
    elif part["other"]:
        name = ".".join([part["other"], *(rest[1:] if adapters.intersection(rest[:1]) else rest)])
    else:
        name = part["table"] or part["matrix"] + part["parameter"]
    if ".original_module" in layer:
        model.unused[f"{layer}.{name}"] = weight
    elif name == TOKENS:
        model.tokens[unwrapped(layer)] = weight
    else:
        model.layers.setdefault(layer, Layer(layer, {})).parts[name] = weight


def _is_copy(path: str, copied: set[str], settings: Settings) -> bool:
    """In a saved file, often only the settings tell a copy from the base's own weight."""
    keys = settings.trained_whole
    if not (keys or copied) or ".original_module." in path:
        return False
    return any(module in copied or ends_with_any(module, keys) for module in modules_around(path))


def _require_one_adapter(checkpoint: Checkpoint, model: PeftModel, adapters: list[str]) -> None:
    if not model.layers:
        raise ConversionError(f"{checkpoint.folder} has no LoRA weights. Leave out --lora.")
    if len(adapters) > 1:
        raise ConversionError(
            f"{checkpoint.folder} has the adapters {some_of(adapters)}. Leave out all but one, as "
            f"with --exclude '*.{max(adapters)}*'."
        )


def _is_whole(model: PeftModel) -> bool:
    """An adapter alone may have biases, the vocabulary and what the run unfroze, but not all."""
    frozen, copied = _with_matrices(model.own), _with_matrices(model.copies)
    adapted = {layer.module for layer in model.layers.values()}
    inner = {module for module in adapted if not is_vocabulary(f"{module}.weight")}
    return bool(frozen) and inner <= frozen | copied


def _with_matrices(weights: Mapping[str, Entry]) -> set[str]:
    """Find the modules that hold a matrix, other than the vocabulary's."""
    matrices = (name for name, weight in weights.items() if len(weight.tensor.shape) > 1)
    return {own for name in matrices if not is_vocabulary(name) for own in modules_around(name)}
