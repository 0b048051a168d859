"""--lora adapter: the adapter alone, with the names that peft's `save_pretrained` gives it."""

from collections import Counter
from collections.abc import Collection, Iterator

from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.facts import ModelConfig
from reshard._core.ties import HEAD
from reshard._edits.adapters.names import (
    BIAS,
    MAGNITUDES,
    MATRICES,
    ROOT,
    TABLES,
    PeftModel,
    as_peft_saves,
    module_of,
    sort_weights,
)
from reshard._edits.adapters.products import factors
from reshard._edits.adapters.settings import Settings, ends_with_any, known
from reshard._edits.adapters.tokens import own_indices


def extract_adapter(
    checkpoint: Checkpoint, settings: Settings, changed: Collection[str] = ()
) -> Checkpoint:
    """Leave out the frozen weights. `changed` names entries that are known to be none of them."""
    settings.require_lora()
    model = sort_weights(checkpoint, settings)
    kept = dict([*_parts(model, settings), *_whole_weights(model, settings, changed)])
    made_of = {name: [entry.name] for name, entry in kept.items()}
    taken = {entry.name for entry in kept.values()}
    left_out = [name for name in checkpoint.entries if name not in taken]
    result = checkpoint.without(dict.fromkeys(left_out, "not part of the adapter"))
    entries = (entry._replace(name=name, place=None) for name, entry in kept.items())
    written = ModelConfig(settings.values, settings.path, edited=settings.is_derived)
    return result.derived(entries, made_of).with_model(config=None, adapter_config=written)


def _parts(model: PeftModel, settings: Settings) -> Iterator[tuple[str, Entry]]:
    for layer in model.layers.values():
        yield from ((f"{ROOT}{layer.path}.{part}", entry) for part, entry in layer.parts.items())
    for module, entry in model.tokens.items():
        is_head = model.is_whole and HEAD.search(f"{module}.weight") and len(model.tokens) > 1
        if not is_head or own_indices(module, settings) is not None:  # Else it is the embedding's.
            yield ROOT + as_peft_saves(entry.name.rpartition(ROOT)[2]), entry


def _whole_weights(
    model: PeftModel, settings: Settings, changed: Collection[str]
) -> Iterator[tuple[str, Entry]]:
    layers = {layer.module: layer.path for layer in model.layers.values()}
    for name, entry in model.copies.items():
        yield _in_its_layer(name, layers), entry
    for name, entry in model.own.items():
        is_changed = entry.name in changed or _is_saved_by_peft(name, model, layers, settings)
        if is_changed or not model.is_whole:
            path = entry.name.rpartition(ROOT)[2]
            yield _in_its_layer(name, layers) if path == name else ROOT + path, entry
    if not model.is_whole:
        yield from ((ROOT + path, entry) for path, entry in model.unused.items())


def _in_its_layer(name: str, layers: dict[str, str]) -> str:
    module, _, parameter = name.rpartition(".")
    return ROOT + (f"{layers[module]}.base_layer.{parameter}" if module in layers else name)


def _is_saved_by_peft(
    name: str, model: PeftModel, adapted: Collection[str], settings: Settings
) -> bool:
    """Whether peft trains this weight of the base model, or saves it for the adapter's sake."""
    module, _, parameter = name.rpartition(".")
    if name in model.copies:
        return False
    is_bias = parameter == "bias" or ("bias" in name and not settings.is_since("exact_biases"))
    if settings.values.get("bias") == "all" and is_bias:
        return True
    if module not in adapted:
        return False
    if settings.values.get("bias") == "lora_only" and parameter == "bias":
        return True
    return ends_with_any(module, known("modules")["vocabulary"]) and not model.tokens


def complete_settings(checkpoint: Checkpoint, record: Settings) -> Settings:
    """Add to a trainer's record of r and alpha what the weights show of peft's other settings."""
    model, config = sort_weights(checkpoint, record), checkpoint.config
    for layer in model.layers.values():
        if any(layer.parts.keys() >= set(pair) for pair in (MATRICES, TABLES)):
            factors(layer, layer.module, record)  # Refuses ranks that the record does not explain.
    depth = config.values.get("num_hidden_layers") if config else None
    parts = {part for layer in model.layers.values() for part in layer.parts}
    shown = {
        "target_modules": _targets(model, depth),
        "modules_to_save": list(dict.fromkeys(map(module_of, model.copies))),
        "lora_bias": BIAS in parts,
        "use_dora": MAGNITUDES in parts,
    }
    values = {"peft_type": "LORA", **record.values} | {k: v for k, v in shown.items() if v}
    return Settings(values, record.path, True)


def _targets(model: PeftModel, depth: object) -> list[str]:
    """Name the adapted modules by their last part, where that means no others."""
    in_base = Counter(module.rpartition(".")[2] for module in set(map(module_of, model.own)))
    lasts = {layer.module: layer.module.rpartition(".")[2] for layer in model.layers.values()}
    adapted = Counter(lasts.values())
    whole = {last for last, count in adapted.items() if count == in_base.get(last, depth)}
    return sorted({last if last in whole else module for module, last in lasts.items()})
