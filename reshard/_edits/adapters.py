"""--lora: peft's LoRA adapters, folded into their base weights or set apart."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod, sqrt
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.arithmetic import LowRankSum
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE, DType
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._core.ties import HEAD

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"

_ROOT = "base_model.model."
_PART = re.compile(
    r"(?P<module>.+)\.(?:"
    r"lora_(?P<side>[AB])(?:\.(?P<linear>[^.]+))?\.(?P<parameter>weight|bias)"
    r"|lora_embedding_(?P<table>[AB])(?:\.(?P<embedding>[^.]+))?"
    r"|modules_to_save\.(?P<saved>[^.]+)\.(?P<rest>.+))"
)
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_OTHER_METHODS = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "layer replication",
    "target_parameters": "LoRA on target_parameters",
    "trainable_token_indices": "trainable tokens",
}


class Settings(NamedTuple):
    values: Mapping[str, Any]
    path: str

    def for_module(self, name: str, patterns: str, module: str) -> float:
        listed = self.values.get(patterns)
        value = self.values.get(name)
        try:
            for pattern, own in listed.items() if isinstance(listed, dict) else ():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    value = own
                    break
        except re.error as cause:
            raise ConversionError(f"{self.path}: {patterns} has a bad pattern: {cause}.") from None
        if not isinstance(value, int | float) or not 0 <= value < 1e30:
            raise ConversionError(f"{self.path} must give {name}, a number. It is never guessed.")
        return value


@dataclass
class _Model:
    """A peft model's weights, sorted. Names are those of the base model."""

    base: dict[str, Entry] = field(default_factory=dict)
    adapters: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """By module, under the names that an adapter file has, such as `lora_A.weight`."""
    saved: dict[str, Entry] = field(default_factory=dict)
    """The trained copies of `modules_to_save`."""
    turned: dict[str, bool] = field(default_factory=dict)
    """What `_is_turned` has found, by the last part of a module's name."""


def fold_adapters(
    checkpoint: Checkpoint,
    settings: Settings,
    dtype_for: Callable[[Entry], DType],
    are_equal: Callable[[Node, Node], bool],
) -> Checkpoint:
    model = _sorted(checkpoint, settings)
    weights = {**model.base, **model.saved}
    made_of = {name: [entry.name] for name, entry in weights.items()}
    contents = {name: entry.tensor for name, entry in weights.items()}
    for module, parts in model.adapters.items():
        for parameter in ("weight", *["bias"] * ("lora_B.bias" in parts)):
            name = f"{module}.{parameter}"
            if name not in weights:
                raise ConversionError(
                    f"{checkpoint.folder} has an adapter for {name}, but not that weight, so there "
                    "is nothing to fold it into. --lora adapter writes it for peft."
                )
            total = _sum(
                name,
                contents[name],
                parts,
                settings,
                _is_turned(module, model, checkpoint, settings),
            )
            contents[name] = ops.cast(total, dtype_for(weights[name]._replace(name=name)))
            made_of[name] += [entry.name for entry in parts.values()]
    replaced = {
        model.base[name].name: "replaced by modules_to_save"
        for name in model.saved
        if name in model.base
    }
    entries = [
        e._replace(name=name, content=contents[name], place=None) for name, e in weights.items()
    ]
    result = checkpoint.without(replaced).derived(entries, made_of)
    changed = {*model.saved, *(f"{module}.weight" for module in model.adapters)}
    return _untied(result, model, changed, are_equal)


def extract_adapter(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """With the names, and the base weights, that peft's own `save_pretrained` writes."""
    model = _sorted(checkpoint, settings)
    kept = {f"{m}.{part}": e for m, parts in model.adapters.items() for part, e in parts.items()}
    kept |= model.saved
    biases = settings.values.get("bias")
    for name, entry in model.base.items():
        module, _, parameter = name.rpartition(".")
        is_adapted = module in model.adapters
        is_vocabulary = is_adapted and module.endswith(("embed_tokens", "lm_head"))
        is_trained = parameter == "bias" and (
            biases == "all" or (biases == "lora_only" and is_adapted)
        )
        if (is_vocabulary or is_trained) and name not in model.saved:
            kept[f"{module}.base_layer.{parameter}" if is_adapted else name] = entry
    taken = {entry.name for entry in kept.values()}
    result = checkpoint.without(
        {n: "not part of the adapter" for n in checkpoint.entries if n not in taken}
    )
    result = result.derived(
        (entry._replace(name=_ROOT + name, place=None) for name, entry in kept.items()),
        {_ROOT + name: [entry.name] for name, entry in kept.items()},
    )
    return result.with_model(config=None, adapter_config=settings.path)


def _sorted(checkpoint: Checkpoint, settings: Settings) -> _Model:
    method = settings.values.get("peft_type", "LORA")
    others = [title for key, title in _OTHER_METHODS.items() if settings.values.get(key)]
    if method != "LORA" or others:
        raise ConversionError(
            f"{settings.path} describes {others[0] if others else method}, and --lora knows only "
            "plain and rank-stabilized LoRA. Merge with --names keep, and go on with peft."
        )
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
        else:
            part = (
                f"lora_{found['side']}.{found['parameter']}"
                if found["side"]
                else f"lora_embedding_{found['table']}"
            )
            model.adapters.setdefault(found["module"], {})[part] = weight
    if not model.adapters:
        raise ConversionError(f"{checkpoint.folder} has no LoRA weights. Leave out --lora.")
    if len(names) > 1:
        raise ConversionError(
            f"{checkpoint.folder} has the adapters {some_of(sorted(map(str, names)))}. Leave out "
            f"all but one, as with --exclude '*.{max(map(str, names))}*'."
        )
    return model


def _is_turned(module: str, model: _Model, checkpoint: Checkpoint, settings: Settings) -> bool:
    """For a square weight: whether it is [in, out]. peft saves only the last layer's answer."""
    last, kind = (
        module.rpartition(".")[2],
        checkpoint.config and checkpoint.config.values.get("model_type"),
    )
    if kind in _WITH_CONV1D:
        return last in ("c_attn", "q_attn", "c_proj", "c_fc")
    if last not in model.turned:
        model.turned[last] = bool(settings.values.get("fan_in_fan_out"))
        for other, parts in model.adapters.items():
            base, right = model.base.get(f"{other}.weight"), parts.get("lora_A.weight")
            if (
                other.endswith(f".{last}")
                and base
                and right
                and len(set(base.tensor.shape)) == 2 == len(base.tensor.shape)
            ):
                model.turned[last] = base.tensor.shape[:1] == right.tensor.shape[1:]
    return model.turned[last]


def _sum(
    name: str, base: Node, parts: Mapping[str, Entry], settings: Settings, is_turned: bool
) -> Node:
    module, is_embedding = name.rpartition(".")[0], "lora_embedding_A" in parts
    names = (
        ("lora_embedding_A", "lora_embedding_B")
        if is_embedding
        else ("lora_A.weight", "lora_B.weight")
    )
    if lacking := [
        part for part in names if part not in parts or len(parts[part].tensor.shape) < 2
    ]:
        raise ConversionError(f"The adapter of {module} lacks its matrix {lacking[0]}.")
    if base.dtype not in CASTABLE:
        raise ConversionError(f"{name} is {base.dtype}, so nothing can be folded into it.")
    right, left = (_as_matrix(parts[part].tensor) for part in names)
    rank = settings.for_module("r", "rank_pattern", module)
    if not rank == left.shape[1] == right.shape[0] or not rank:
        raise ConversionError(
            f"{settings.path} gives {module} the rank {rank}, but its matrices are "
            f"{list(left.shape)} and {list(right.shape)}. It is the config of another adapter."
        )
    alpha = settings.for_module("lora_alpha", "alpha_pattern", module)
    factor = alpha / (sqrt(rank) if settings.values.get("use_rslora") else rank)
    if name.endswith(".bias"):
        left, right = _as_matrix(parts["lora_B.bias"].tensor), ops.filled(1, (1, 1))
    matrix, product = _as_matrix(base), (left.shape[0], right.shape[1])
    is_turned = is_embedding or is_turned if product[0] == product[1] else matrix.shape != product
    if is_turned and len(base.shape) > 1:
        left, right, product = ops.transpose(right), ops.transpose(left), product[::-1]
    if matrix.shape != product:
        raise ConversionError(
            f"{name} is {list(base.shape)}, but its adapter makes {list(product)}."
        )
    return ops.reshape(LowRankSum(matrix, left, right, factor), base.shape)


def _as_matrix(tensor: Node) -> Node:
    return ops.reshape(tensor, (*tensor.shape[:1], prod(tensor.shape[1:])))


def _untied(
    checkpoint: Checkpoint,
    model: _Model,
    changed: set[str],
    are_equal: Callable[[Node, Node], bool],
) -> Checkpoint:
    """An adapter on one use of a tied weight leaves the other use as it was."""
    config, entries = checkpoint.config, checkpoint.entries
    embedding = next(
        (n for n in entries if re.search(r"(embed_tokens|wte|embed_in)\.weight$", n)), None
    )
    head = next(
        (name for name in entries if HEAD.search(name) and name.count(".") == 1), "lm_head.weight"
    )
    if not (
        config
        and config.values.get("tie_word_embeddings")
        and embedding
        and changed & {embedding, head}
    ):
        return checkpoint
    if head not in entries:
        original = model.base[embedding]._replace(name=head, place=None)
        checkpoint = checkpoint.derived([*entries.values(), original], {head: [embedding]})
    elif are_equal(entries[head].tensor, entries[embedding].tensor):
        return checkpoint
    untied = replace(config, values={**config.values, "tie_word_embeddings": False}, edited=True)
    return checkpoint.with_model(config=untied).note(
        "The adapter changed a tied weight, so it is now untied"
    )
