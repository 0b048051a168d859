"""--lora: peft's LoRA adapters, folded into their base weights or set apart."""

import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod, sqrt
from pathlib import Path
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.arithmetic.adapters import LowRankSum
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import ConversionError, some_of
from reshard._core.facts import ModelConfig
from reshard._core.globs import GlobSet
from reshard._core.graph import Node
from reshard._core.ties import HEAD
from reshard._edits.casting import Casting
from reshard._edits.companions import or_dequantize
from reshard._edits.quantization import QuantizedWeight, quantized_weights

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"

_ROOT = "base_model.model."
_EMBEDDING = re.compile(r"(embed_tokens|wte|embed_in)\.weight$")
_PART = re.compile(
    r"(?P<module>.+)\.(?:"
    r"lora_(?P<side>[AB])(?:\.(?P<linear>[^.]+))?\.(?P<parameter>weight|bias)"
    r"|lora_embedding_(?P<table>[AB])(?:\.(?P<embedding>[^.]+))?"
    r"|modules_to_save\.(?P<saved>[^.]+)\.(?P<rest>.+))"
)
_MATRICES, _TABLES = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
_ADAPTER_NAME = re.compile(
    r"(\.lora_(?:[AB](?=\.[^.]+\.(?:weight|bias)$)|embedding_[AB](?=\.[^.]+$)))\.[^.]+"
    r"|(\.lora_magnitude_vector)\.[^.]+\.weight$|\.modules_to_save\.[^.]+(?=\.)"
)
_AreEqual = Callable[[Node, Node], bool]


@cache
def _known() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def as_peft_saves(name: str) -> str:
    """Take the adapter's own name, such as `default`, out of the name of one of its weights."""
    return _ADAPTER_NAME.sub(r"\1\2", name)


class Settings(NamedTuple):
    values: Mapping[str, Any]
    path: str
    is_derived: bool = False
    """Whether the file is a trainer's own, and the weights gave the rest of peft's settings."""

    def for_module(self, name: str, patterns: str, module: str) -> float:
        """Read the setting `name`, or the module's own value in the table `patterns`."""
        value, listed = self.values.get(name), self.values.get(patterns)
        if isinstance(listed, dict):
            try:
                keys = (key for key in listed if re.fullmatch(rf"(.*\.)?({key})", module))
                value = next(map(listed.get, keys), value)
            except re.error as cause:
                message = f"{self.path}: {patterns} has a bad pattern: {cause}."
                raise ConversionError(message) from None
        if not isinstance(value, int | float) or not 0 <= value < 1e30:
            raise ConversionError(f"{self.path} must give {name}, a number. It is never guessed.")
        return value


@dataclass
class _Model:
    """A peft model's weights, sorted. Names are those of the base model."""

    base: dict[str, Entry] = field(default_factory=dict)
    adapters: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """The parts by module, under the names that an adapter file has, such as `lora_A.weight`."""
    saved: dict[str, Entry] = field(default_factory=dict)
    """The trained copies of `modules_to_save`."""
    transposed: dict[str, bool] = field(default_factory=dict)
    """What `_is_transposed` has found, by the last part of a module's name."""


def fold_adapters(
    checkpoint: Checkpoint,
    settings: Settings,
    casting: Casting,
    are_equal: _AreEqual,
    base: Mapping[str, Entry] | None = None,
) -> Checkpoint:
    """Fold the adapter into the checkpoint's own weights, or into `base`, under its live names."""
    model, spared = _sort_weights(checkpoint, settings), GlobSet(casting.keep)
    if base is not None:
        model.saved, model.base = model.base | model.saved, dict(base)
    weights = {**model.base, **model.saved}
    made_of = {name: [entry.name] for name, entry in weights.items()}
    contents = {name: entry.tensor for name, entry in weights.items()}
    quantized = quantized_weights(
        checkpoint.with_entries(e._replace(name=n) for n, e in weights.items())
    )
    for module, parts in model.adapters.items():
        is_transposed = _is_transposed(module, model, checkpoint, settings)
        for parameter in ("weight", "bias") if "lora_B.bias" in parts else ("weight",):
            name = f"{module}.{parameter}"
            _require_foldable(name, weights, quantized.get(name), checkpoint.folder)
            total = _add_adapter(name, contents[name], parts, settings, is_transposed)
            dtype = None if spared.match(name) else casting.dtype
            contents[name] = ops.cast(total, dtype or weights[name].tensor.dtype)
            made_of[name] += [entry.name for entry in parts.values()]
    replaced = [model.base[name].name for name in model.saved if name in model.base]
    replaced = replaced if base is None else []
    result = checkpoint.without(dict.fromkeys(replaced, "replaced by modules_to_save"))
    entries = (e._replace(name=n, content=contents[n], place=None) for n, e in weights.items())
    result = result.derived(entries, made_of)
    changed = {*model.saved, *(f"{module}.weight" for module in model.adapters)}
    return _untie(result, model, changed, are_equal)


def _require_foldable(
    name: str, weights: Collection[str], quantized: QuantizedWeight | None, folder: str
) -> None:
    if quantized:
        raise ConversionError(
            f"{quantized}, so nothing can be folded into it. Pass --lora adapter, and load that "
            f"onto the quantized model with peft{or_dequantize(quantized)}."
        )
    if name not in weights:
        raise ConversionError(
            f"{folder} has an adapter for {name}, but not that weight, so there is nothing to fold "
            "it into. --lora adapter writes it for peft."
        )


def extract_adapter(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Keep the adapter alone, with the names and base weights that `save_pretrained` writes."""
    model = _sort_weights(checkpoint, settings)
    kept = {f"{m}.{part}": e for m, parts in model.adapters.items() for part, e in parts.items()}
    kept |= model.saved | _base_weights_to_save(model, settings.values.get("bias"))
    made_of = {_ROOT + name: [entry.name] for name, entry in kept.items()}
    taken = {entry.name for entry in kept.values()}
    left_out = [name for name in checkpoint.entries if name not in taken]
    result = checkpoint.without(dict.fromkeys(left_out, "not part of the adapter"))
    entries = (entry._replace(name=_ROOT + name, place=None) for name, entry in kept.items())
    written = ModelConfig(settings.values, settings.path, edited=settings.is_derived)
    return result.derived(entries, made_of).with_model(config=None, adapter_config=written)


def complete_settings(checkpoint: Checkpoint, known: Settings) -> Settings:
    """Add to a trainer's record of r and alpha what the weights show of peft's other settings."""
    model, config = _sort_weights(checkpoint, known), checkpoint.config
    for module, parts in model.adapters.items():
        if pair := next((p for p in (_MATRICES, _TABLES) if parts.keys() >= set(p)), None):
            right, left = (_as_matrix(parts[part].tensor) for part in pair)
            _factor(module, left, right, known)  # Refuses ranks that the record does not explain.
    layers = config.values.get("num_hidden_layers") if config else None
    saved = dict.fromkeys(name.rpartition(".")[0] for name in model.saved)
    values = {"peft_type": "LORA", **known.values, "target_modules": _targets(model, layers)}
    values |= {"modules_to_save": list(saved)} if saved else {}
    has_bias = any("lora_B.bias" in parts for parts in model.adapters.values())
    return Settings(values | {"lora_bias": True} if has_bias else values, known.path, True)


def _targets(model: _Model, layers: object) -> list[str]:
    """Name the adapted modules by their last part, where that means no others."""
    modules = {name.rpartition(".")[0] for name in model.base}
    in_base = Counter(module.rpartition(".")[2] for module in modules)
    adapted = Counter(module.rpartition(".")[2] for module in model.adapters)
    whole = {last for last, count in adapted.items() if count == in_base.get(last, layers)}
    lasts = {module: module.rpartition(".")[2] for module in model.adapters}
    return sorted({last if last in whole else module for module, last in lasts.items()})


def _base_weights_to_save(model: _Model, biases: object) -> dict[str, Entry]:
    kept = {}
    for name, entry in model.base.items():
        module, _, parameter = name.rpartition(".")
        is_adapted = module in model.adapters
        is_vocabulary = is_adapted and module.endswith(("embed_tokens", "lm_head"))
        trains_bias = biases == "all" or (biases == "lora_only" and is_adapted)
        if (is_vocabulary or (trains_bias and parameter == "bias")) and name not in model.saved:
            kept[f"{module}.base_layer.{parameter}" if is_adapted else name] = entry
    return kept


def _require_plain_lora(settings: Settings) -> None:
    method = settings.values.get("peft_type", "LORA")
    others = [title for key, title in _known()["other_methods"].items() if settings.values.get(key)]
    if method != "LORA" or others:
        raise ConversionError(
            f"{settings.path} describes {others[0] if others else method}, and --lora knows only "
            "plain and rank-stabilized LoRA. Pass --names keep in its place, and go on with peft."
        )


def _sort_weights(checkpoint: Checkpoint, settings: Settings) -> _Model:
    _require_plain_lora(settings)
    model, names = _Model(), set()
    for weight in checkpoint.of_kind(Kind.WEIGHT):
        name = weight.name.rpartition(_ROOT)[2]
        if (found := _PART.fullmatch(name)) is None:
            if ".lora_" in name:
                method = "DoRA" if "magnitude" in name else "another peft method"
                raise ConversionError(
                    f"{weight.name} belongs to {method}, which --lora does not know."
                )
            model.base[re.sub(r"\.(base_layer|original_module)(?=\.)", "", name)] = weight
            continue
        names.add(found["linear"] or found["embedding"] or found["saved"])
        if found["saved"]:
            model.saved[f"{found['module']}.{found['rest']}"] = weight
            continue
        table, side = found["table"], found["side"]
        part = f"lora_{side}.{found['parameter']}" if side else f"lora_embedding_{table}"
        model.adapters.setdefault(found["module"], {})[part] = weight
    if not model.adapters:
        raise ConversionError(f"{checkpoint.folder} has no LoRA weights. Leave out --lora.")
    if len(names) > 1:
        raise ConversionError(
            f"{checkpoint.folder} has the adapters {some_of(sorted(map(str, names)))}. Leave out "
            f"all but one, as with --exclude '*.{max(map(str, names))}*'."
        )
    return model


def _is_transposed(module: str, model: _Model, checkpoint: Checkpoint, settings: Settings) -> bool:
    """Whether a square weight is [in, out]. peft saves only the last layer's answer."""
    last, conv1d = module.rpartition(".")[2], _known()["conv1d"]
    if checkpoint.config and checkpoint.config.values.get("model_type") in conv1d["model_types"]:
        return last in conv1d["modules"]
    if last not in model.transposed:
        model.transposed[last] = bool(settings.values.get("fan_in_fan_out"))
        for other, parts in model.adapters.items():
            base, right = model.base.get(f"{other}.weight"), parts.get("lora_A.weight")
            shape = base.tensor.shape if base else ()
            if other.endswith(f".{last}") and right and len(shape) == 2 and shape[0] != shape[1]:
                model.transposed[last] = shape[:1] == right.tensor.shape[1:]
    return model.transposed[last]


def _add_adapter(
    name: str, base: Node, parts: Mapping[str, Entry], settings: Settings, is_transposed: bool
) -> Node:
    module, is_embedding = name.rpartition(".")[0], "lora_embedding_A" in parts
    names = _TABLES if is_embedding else _MATRICES
    for part in names:
        if part not in parts or len(parts[part].tensor.shape) < 2:
            raise ConversionError(f"The adapter of {module} lacks its matrix {part}.")
    if base.dtype not in CASTABLE:
        raise ConversionError(f"{name} is {base.dtype}, so nothing can be folded into it.")
    right, left = (_as_matrix(parts[part].tensor) for part in names)
    factor = _factor(module, left, right, settings)
    if name.endswith(".bias"):
        left, right = _as_matrix(parts["lora_B.bias"].tensor), ops.filled(1, (1, 1))
    matrix, product = _as_matrix(base), (left.shape[0], right.shape[1])
    # Only a square weight leaves a doubt about which way round it is stored.
    is_transposed |= is_embedding
    if product[0] != product[1]:
        is_transposed = matrix.shape != product
    if is_transposed and len(base.shape) > 1:
        left, right, product = ops.transpose(right), ops.transpose(left), product[::-1]
    if matrix.shape != product:
        made = list(product)
        raise ConversionError(f"{name} is {list(base.shape)}, but its adapter makes {made}.")
    return ops.reshape(LowRankSum(matrix, left, right, factor), base.shape)


def _factor(module: str, left: Node, right: Node, settings: Settings) -> float:
    rank = settings.for_module("r", "rank_pattern", module)
    if not rank == left.shape[1] == right.shape[0] or not rank:
        raise ConversionError(
            f"{settings.path} gives {module} the rank {rank}, but its matrices are "
            f"{list(left.shape)} and {list(right.shape)}. It is the config of another adapter."
        )
    alpha = settings.for_module("lora_alpha", "alpha_pattern", module)
    return alpha / (sqrt(rank) if settings.values.get("use_rslora") else rank)


def _as_matrix(tensor: Node) -> Node:
    return ops.reshape(tensor, (*tensor.shape[:1], prod(tensor.shape[1:])))


def _untie(
    checkpoint: Checkpoint, model: _Model, changed: set[str], are_equal: _AreEqual
) -> Checkpoint:
    """Untie a tied weight if the adapter changed one use, which leaves the other as it was."""
    config, entries = checkpoint.config, checkpoint.entries
    if not config or not config.values.get("tie_word_embeddings"):
        return checkpoint
    embedding = next(filter(_EMBEDDING.search, entries), None)
    head = next((n for n in entries if HEAD.search(n) and n.count(".") == 1), "lm_head.weight")
    if not embedding or not changed & {embedding, head}:
        return checkpoint
    if head not in entries:
        original = model.base[embedding]._replace(name=head, place=None)
        checkpoint = checkpoint.derived([*entries.values(), original], {head: [embedding]})
    elif are_equal(entries[head].tensor, entries[embedding].tensor):
        return checkpoint
    untied = replace(config, values={**config.values, "tie_word_embeddings": False}, edited=True)
    checkpoint = checkpoint.with_model(config=untied)
    return checkpoint.note("The adapter changed a tied weight, so it is now untied")
