"""The list of plain modules in the `quantization_config` of a model that is partly dequantized."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from reshard._architectures.true_configs import read_as_stated
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import ConversionError, some_of
from reshard._edits.quantization import (
    SETTINGS_KEYS,
    known,
    quantized_parts,
    quantized_weights,
    stated_method,
)


def with_plain_modules(checkpoint: Checkpoint) -> Checkpoint:
    """List every plain module, since a list takes the place of the loader's own exceptions."""
    config, method = checkpoint.config, stated_method(checkpoint)
    if config is None or method is None:
        return checkpoint
    free, held = _plain_and_quantized_modules(checkpoint)
    key = known()["plain_modules"].get(method)
    if key is None or free & held:
        which = some_of(sorted(free & held)) if key else "the model"
        return checkpoint.warn(
            f"--keep-dtype spares only some quantized weights of {which}, which its "
            "quantization_config cannot say, so a loader will want scales for the others. Spare "
            "all of them, or none."
        )
    # A listed module's own modules count as listed.
    around = {own[:at] for own in held for at, letter in enumerate(own) if letter == "."}
    listed = sorted(free - around - {""})
    values = _with_listed(config.values, key, listed)
    return checkpoint.with_model(config=config._replace(values=values, edited=True)).note(
        f"Changed the config: `{key}` of its quantization_config lists the plain modules"
    )


def _plain_and_quantized_modules(checkpoint: Checkpoint) -> tuple[set[str], set[str]]:
    parts, quantized = quantized_parts(checkpoint), quantized_weights(checkpoint)
    plain = [
        entry.name
        for entry in checkpoint.of_kind(Kind.WEIGHT)
        if entry.tensor.dtype in CASTABLE and len(entry.tensor.shape) > 1
        if entry.name not in parts and not entry.name.endswith("bias")
    ]
    modules = _modules_by_name(checkpoint, [*plain, *quantized])
    held = set[str]().union(*(modules.pop(name) for name in quantized))
    return set[str]().union(*modules.values()), held


def _modules_by_name(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, set[str]]:
    """Name each weight's module as it is stored, for servers, and as transformers builds it."""
    found = {name: {name} for name in names}
    reading = None
    with suppress(ConversionError):
        reading = read_as_stated(checkpoint.config, dict.fromkeys(names), True)
    if reading is None:
        found.setdefault("lm_head.weight", {"lm_head.weight"})  # A folder lacks a tied head.
    else:
        ties = reading.architecture.ties
        for packing in reading.packings:
            tied = (name for live in packing.live if live in ties for name in ties[live].names)
            live = {*packing.live, *tied}
            found |= {name: {reading.bare(name), *live} for name in packing.names}
    return {name: {own.rpartition(".")[0] for own in every} for name, every in found.items()}


def _with_listed(values: Mapping[str, Any], key: str, modules: list[str]) -> dict[str, Any]:
    result = dict(values)
    for name, own in values.items():
        if name in SETTINGS_KEYS and isinstance(own, dict) and own:
            # vLLM reads this key in the place of transformers', if it is there.
            for listing in (key, *(own.keys() & {"ignored_layers"})):
                old = own[listing] if isinstance(own.get(listing), list) else []
                result[name] = result[name] | {
                    listing: [*dict.fromkeys([*map(str, old), *modules])]
                }
        elif isinstance(own, dict):
            result[name] = _with_listed(own, key, modules)
    return result
