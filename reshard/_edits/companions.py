"""Keeping a quantized weight and its companions together through the edits of a job."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import DEQUANTIZE, ConversionError, NamingError, some_of
from reshard._core.globs import GlobSet
from reshard._core.ops import uncast
from reshard._edits.quantization import QuantizedWeight, known, quantized_weights
from reshard._edits.selection import Selection


def or_dequantize(weight: QuantizedWeight) -> str:
    """Give the end of a refusal's advice, if that option would help."""
    return ", or pass --dequantize" if weight.decoder else ""


def no_place(weight: QuantizedWeight, why: str) -> NamingError:
    before = "Take the model as it was before it was quantized."
    return NamingError(f"{weight}, {why}.", hint=DEQUANTIZE if weight.decoder else before)


def uncuttable(weight: QuantizedWeight, option: str) -> ConversionError:
    return ConversionError(
        f"{weight}, so {option} cannot cut it. Leave out {option}{or_dequantize(weight)}."
    )


def with_companions(
    selection: Selection, source: Checkpoint, is_dequantized: Callable[[QuantizedWeight], bool]
) -> Selection:
    """Have a glob that takes or leaves a weight's codes do the same with its companions."""
    if not selection.has_globs:
        return selection
    taken, left = list[str](), list[str]()
    for weight in quantized_weights(source).values():
        excluded = [name for name in weight.parts if selection.excludes(name)]
        included = [name for name in weight.parts if selection.includes(name)]
        if weight.codes in excluded:
            left += weight.companions
        elif is_dequantized(weight):
            continue
        elif weight.codes in included and not excluded:
            taken += weight.companions
        elif set(included) - set(excluded):
            option, names = ("--exclude", excluded) if excluded else ("--include", included)
            raise ConversionError(
                f"{weight}, and {option} would part it from {some_of(names)}. A glob that matches "
                f"{weight.codes} takes or leaves all its parts."
            )
    include = [*selection.include, *taken] if selection.include else ()
    return replace(selection, include=include, exclude=[*selection.exclude, *left])


def by_plain_names_too(selection: Selection, source: Checkpoint) -> Selection:
    """Let a glob name a weight as it is called once it is dequantized."""
    if not selection.has_globs:
        return selection
    include, exclude = (_on_stored_names(g, source) for g in (selection.include, selection.exclude))
    return replace(selection, include=include, exclude=exclude)


def _on_stored_names(globs: Sequence[str], source: Checkpoint) -> list[str]:
    """Add the codes of the weights that globs name as plain ones. Drop globs that do no more."""
    patterns, weights = GlobSet(globs), quantized_weights(source).values()
    renamed = (own for own in weights if own.name != own.codes)
    hits = {own.codes: found for own in renamed if (found := patterns.match(own.name))}
    spent = set[int]().union(*hits.values())
    for name in source.entries if spent else ():
        spent -= patterns.match(name)
    return [*(glob for at, glob in enumerate(globs) if at not in spent), *hits]


def require_unchanged(before: Checkpoint, after: Checkpoint, template: Checkpoint) -> None:
    """Refuse a --like checkpoint that lacks a companion, or has one in another dtype."""
    for weight in quantized_weights(before).values():
        held = [name for name in weight.parts if name in after.entries]
        for name in weight.parts if held else ():
            old, new = before.entries[name].tensor, after.entries.get(name)
            if new is None:
                fault = f"has no {name}"
            elif new.tensor.dtype == old.dtype:
                continue
            elif new.tensor.dtype == FLOAT32 and uncast(old).dtype.itemsize < 4 and weight.is_fp8:
                continue  # Servers hold such scales in float32, which has all their values.
            else:
                fault = f"has {name} as {new.tensor.dtype}, not {old.dtype}"
            raise ConversionError(
                f"{weight}, but {template.path} {fault}. Pass --like a checkpoint that is "
                f"quantized in the same way{or_dequantize(weight)}."
            )


def require_true_header(source: Checkpoint, result: Checkpoint, has_header: bool) -> None:
    """Refuse to lose or falsify a safetensors header that says how the weights are quantized."""
    if not any(key in (source.source.header or {}) for key in known()["header_keys"]):
        return
    for weight in quantized_weights(result).values():
        described = f"{weight}, and is described in the safetensors header of {source.path}"
        if not has_header:
            raise ConversionError(
                f"{described}, which this format has no place for. Use `reshard merge`, to a "
                "folder or a .safetensors file."
            )
        if weight.codes not in source.entries:
            raise ConversionError(
                f"{described} under its old name. Pass --names keep, and no rules that rename it."
            )
