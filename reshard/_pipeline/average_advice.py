"""What `average` tells of its sources, and of how they differ."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import some_of
from reshard._edits.averaging import counted_tensors
from reshard._models.foreign_names import peft_names
from reshard._models.namings import NAMINGS
from reshard._pipeline.goal import Job
from reshard._storage import files

_NO_PART_OF_THE_MODEL = ("_", "transformers_version", "dtype", "torch_dtype", "use_cache")
"""The starts of a config's keys that differ between saves of one model."""


def way_to_same_names(model: Checkpoint, other: Checkpoint) -> str:
    if peft_names(model) and peft_names(other) and not model.model.adapter_config:
        return "Adapters get the same names from --base or --lora."
    way = "--exclude leaves tensors out."
    if model.config is None or _mixed_packings([model, other]):
        return f"If they are one model, {_naming_options(model)} gives the same names. {way}"
    if settings := _other_settings(other, model):
        return f"Unlike the other's, the config of {other.path} has {some_of(settings)}. {way}"
    return way


def _mixed_packings(models: Sequence[Checkpoint]) -> list[str]:
    """List the sources' frameworks if they differ, and were not given one naming."""
    frameworks = dict.fromkeys(NAMINGS[own.model.likely_naming].framework for own in models)
    return list(frameworks) if len(frameworks) > 1 else []


def _naming_options(model: Checkpoint) -> str:
    return "--config" if model.config is None else "--names hf"


def notes_on(models: Sequence[Checkpoint], shares: Sequence[int], job: Job) -> list[str]:
    parts = [Fraction(share, sum(shares)) for share in shares]
    spelled = parts if sum(shares) <= 100 else [f"{float(part):.3g}" for part in parts]
    listed = (f"{part} of {model.path}" for part, model in zip(spelled, models, strict=True))
    notes, last = [f"Averaging {some_of(listed, 8)}"], models[-1]
    tensors = counted_tensors(last)
    if taken := [name for name, tensor in tensors.items() if tensor.dtype not in CASTABLE]:
        notes.append(f"Not averaged, but taken from {last.path}: {some_of(taken)}")
    is_mixed = any(
        model.entries[name].tensor.dtype != tensor.dtype
        for model in models
        for name, tensor in tensors.items()
    )
    if is_mixed and job.goal.casting.dtype is None:
        notes.append("The sources differ in dtypes, so each mean has the widest. --dtype sets one")
    return notes


def doubts_of(models: Sequence[Checkpoint], result: Checkpoint) -> list[str]:
    """Warn of sources whose mean is unlikely to be what the user meant."""
    doubts, places = [], [files.resolved(model.path) for model in models]
    if repeated := [m.path for n, m in enumerate(models) if places[n] in places[:n]]:
        doubts.append(f"{some_of(dict.fromkeys(repeated))} is among the sources more than once.")
    if peft_names(result) or result.model.adapter_config:
        doubts.append(
            "The mean of adapters' matrices is not the mean of their models. For that, fold each "
            "with --base or --lora fold."
        )
    if mixed := _mixed_packings(models):
        doubts.append(
            f"The sources are averaged as {' and '.join(mixed)} stored them, which may be in other "
            f"orders, such as transposed. {_naming_options(result)} gives them one."
        )
    for model in models:
        if settings := _other_settings(model, result):
            doubts.append(
                f"The config of {model.path} has {some_of(settings)}, unlike the one that the "
                "result gets."
            )
    return doubts


def _other_settings(model: Checkpoint, result: Checkpoint) -> list[str]:
    """List the settings that both configs state, and in which they differ."""
    one, other = (side.model.adapter_config or side.config for side in (model, result))
    if one is None or other is None or one.path is None:
        return []
    return list(_differences(one.values, other.values))


def _differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[str]:
    """Pass over lists, since peft saves its sets in any order."""
    for key, value in one.items():
        theirs = other.get(key, value)
        if key.startswith(_NO_PART_OF_THE_MODEL) or isinstance(value, list) or theirs == value:
            continue
        if isinstance(value, dict) and isinstance(theirs, dict):
            yield from (f"{key}.{inner}" for inner in _differences(value, theirs))
        elif not isinstance(value, dict):
            yield f"{key}={value}"
