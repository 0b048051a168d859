"""--lora fold: a plain model that computes what the model with its adapter computed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.dtypes import FLOAT32, DType
from reshard._core.errors import ConversionError, some_of
from reshard._core.globs import GlobSet
from reshard._edits.adapters.base_models import BaseModel
from reshard._edits.adapters.modules import fold_modules, require_targeted
from reshard._edits.adapters.names import (
    BIAS,
    MAGNITUDES,
    MATRICES,
    TABLES,
    Layer,
    PeftModel,
    module_of,
    sort_weights,
)
from reshard._edits.adapters.parameters import fold_parameters, targeted_parameters
from reshard._edits.adapters.products import Read
from reshard._edits.adapters.replacing import lost_biases, replace_weights, require_copies
from reshard._edits.adapters.settings import Settings, known
from reshard._edits.adapters.ties import (
    AreEqual,
    Ties,
    follow_embedding,
    is_any_broken,
    shared_ties,
    untied,
    with_all_names,
)
from reshard._edits.adapters.tokens import resize_vocabulary, set_trained_tokens, with_vocabulary
from reshard._edits.adapters.weights import Weights
from reshard._edits.casting import Casting
from reshard._edits.quantization import quantized_weights


class Means(NamedTuple):
    """What folding needs from the layers above."""

    casting: Casting
    are_equal: AreEqual
    read: Read
    describe: Callable[[Collection[str]], BaseModel]
    """Tells what is known of the model that has these live names."""


def fold_adapters(
    checkpoint: Checkpoint,
    settings: Settings,
    means: Means,
    separate: Mapping[str, Entry] | None = None,
) -> Checkpoint:
    """Fold the adapter into the checkpoint's own weights, or into those of a separate base.

    A separate base has its live names. The checkpoint then has its config, and each weight of the
    checkpoint takes the place of the base's.
    """
    settings.require_foldable()
    model, is_separate = sort_weights(checkpoint, settings), separate is not None
    unused = _unused(model)
    given = model.own | model.copies if separate is None else dict(separate)
    base = means.describe([*given, *model.copies])
    stored = given if is_separate else with_all_names(model.own, base.ties()) | given
    named = checkpoint.with_entries(entry._replace(name=name) for name, entry in stored.items())
    why_absent = partial(_why_absent, checkpoint, settings, is_separate)
    weights = Weights(dict(stored), quantized_weights(named), why_absent)
    ties = _touched_ties(model, base, stored, is_separate, means.are_equal)
    if is_separate and not model.is_whole:
        settings.require_base_unchanged()
    unused |= replace_weights(model, weights, base, ties) if is_separate else _originals(model)
    set_trained_tokens(model.tokens, weights, settings, _without(ties, model.copies))
    on_modules = _fold_layers(model, weights, settings, base, means.read)
    follow_embedding(model, weights, settings, ties)
    if is_separate:
        require_targeted(on_modules, settings, ties)
        require_copies(weights, settings, checkpoint.log.dropped)
        checkpoint = checkpoint.warn(*lost_biases(model, weights, settings))
    result = _resized(checkpoint.without(unused).warn(*_doubts(settings)), weights, base)
    entries = list(weights.rounded(partial(_dtype, means.casting, base)))
    if is_any_broken(ties, entries, means.are_equal):
        result = _untied(result.note(*_unlike_peft(on_modules, _without(ties, model.copies))), base)
    else:
        entries = [entry for entry in entries if entry.name in given or entry.name in model.copies]
    return result.derived(entries, {entry.name: weights.sources(entry.name) for entry in entries})


def _resized(checkpoint: Checkpoint, weights: Weights, base: BaseModel) -> Checkpoint:
    if (sizes := resize_vocabulary(weights, base)) is None or checkpoint.config is None:
        return checkpoint
    result = checkpoint.with_model(config=with_vocabulary(checkpoint.config, *sizes))
    return result.note(f"The adapter's vocabulary has {sizes[1]} tokens, the base's {sizes[0]}")


def _unlike_peft(layers: list[Layer], ties: Ties) -> Iterator[str]:
    tied = {module_of(name) for tie in ties for name in tie if len(tie) > 1}
    if adapted := [layer.module for layer in layers if layer.module in tied]:
        yield (
            f"The LoRA of {some_of(adapted)} stays out of what is tied to it, as it did in "
            "training. peft's merge_and_unload adds it there too, and so gives other outputs"
        )


def _untied(checkpoint: Checkpoint, base: BaseModel) -> Checkpoint:
    if checkpoint.config is None or not base.config_unties():
        return checkpoint
    result = checkpoint.with_model(config=untied(checkpoint.config))
    return result.note("The adapter changed a tied weight, so it is now untied")


def _originals(model: PeftModel) -> dict[str, str]:
    names = (model.own[name].name for name in model.copies if name in model.own)
    return dict.fromkeys(names, "replaced by modules_to_save")


def _unused(model: PeftModel) -> dict[str, str]:
    """Give the reason for each of the adapter's entries that no merged model has."""
    reasons = {entry.name: "peft does not use it" for entry in model.unused.values()}
    for layer in model.layers.values():
        for part, entry in layer.parts.items():
            if part.partition(".")[0] in known("parts")["for_training"]:
                reasons[entry.name] = "only training uses it"
            elif part not in (*MATRICES, *TABLES, BIAS, MAGNITUDES):
                raise ConversionError(
                    f"{entry.name} belongs to another peft method, which reshard does not fold. "
                    "--lora adapter writes the adapter alone, for peft."
                )
    return reasons


def _why_absent(checkpoint: Checkpoint, settings: Settings, has_base: bool, name: str) -> str:
    recorded = settings.values.get("base_model_name_or_path")
    model = "the model that it was trained on" + (f" ({recorded})" if recorded else "")
    if has_base:
        return (
            f"The adapter in {checkpoint.folder} changes {name}, which the base does not have. "
            f"Check that --base is {model}."
        )
    return (
        f"{checkpoint.folder} has an adapter for {name}, but not that weight, so there is nothing "
        f"to fold it into. Pass {model} as --base. --lora adapter writes it for peft."
    )


def _touched_ties(
    model: PeftModel,
    base: BaseModel,
    stored: Mapping[str, Entry],
    is_separate: bool,
    are_equal: AreEqual,
) -> Ties:
    modules = (*(layer.module for layer in model.layers.values()), *model.tokens)
    touched = {*model.copies, *(f"{module}.weight" for module in modules)}
    if is_separate:
        return shared_ties(base.ties(), stored, touched | model.own.keys(), are_equal)
    if base.config_unties():
        held = ([name for name in tie if name in stored] for tie in base.ties())
        return [tie for tie in held if touched.intersection(tie)]
    return shared_ties(base.ties(), {**stored, **model.own}, touched, are_equal)


def _without(ties: Ties, names: Collection[str]) -> Ties:
    return [[name for name in tie if name not in names] for tie in ties]


def _fold_layers(
    model: PeftModel, weights: Weights, settings: Settings, base: BaseModel, read: Read
) -> list[Layer]:
    """Return the layers that adapt a module, and not one of `target_parameters`."""
    targeted, layers = targeted_parameters(weights, settings), model.layers.values()
    on_modules = [layer for layer in layers if layer.module not in targeted]
    on_parameters = [layer for layer in layers if layer.module in targeted]
    fold_modules(on_modules, weights, settings, base, read)
    fold_parameters(on_parameters, targeted, weights, settings, base)
    return on_modules


def _dtype(casting: Casting, base: BaseModel, name: str, stored: DType) -> DType:
    """Choose what a changed weight is rounded to. The step that casts may still narrow float32."""
    is_cast = stored.itemsize < 4 and not GlobSet(casting.keep).match(name)
    dtype = casting.dtype if casting.dtype and is_cast else stored
    return FLOAT32 if dtype.itemsize < 4 and base.keeps_fp32(name, dtype) else dtype


def _doubts(settings: Settings) -> Iterator[str]:
    if settings.values.get("lora_alpha") == 0:
        yield (
            f"{settings.path} gives lora_alpha as 0, so the adapter's matrices change nothing. If "
            "a converter wrote that, put the run's value there."
        )
    if keys := settings.unknown_keys():
        yield f"Passing over {some_of(keys)} in {settings.path}, as peft does."
