"""The step of --quantize. It takes the weights that the job would have written without."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from reshard._architectures.linear_layers import layers_in, why_unloadable
from reshard._architectures.reading import Reading
from reshard._core.arithmetic.quantizing import BLOCK
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import CASTABLE, needs_scale
from reshard._core.errors import ConversionError
from reshard._core.facts import Log, options_for_naming
from reshard._edits import quantizing
from reshard._edits.quantization import quantized_weights, stated_method
from reshard._edits.quantizing import Layer
from reshard._formats.contract import Target
from reshard._models.foreign_names import peft_names
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._pipeline.architectures import try_reading
from reshard._pipeline.fine_tunes import refuse_lone_adapter
from reshard._pipeline.goal import Job, Names
from reshard._pipeline.name_tables import fit_to_server, leave_server
from reshard._pipeline.naming import rename

_UNLISTED = "vLLM would take this model's plain layers for FP8 ones, whatever the config lists."


def quantize_weights(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    target = job.goal.target
    assert target is not None
    refuse_lone_adapter(job, "and --quantize takes a whole model")
    _require_place(checkpoint)
    _require_plain_weights(checkpoint)
    spared = job.goal.casting.spared_in(checkpoint)
    if NAMINGS[checkpoint.model.likely_naming].has_name_tables:
        return _quantize_served(checkpoint, spared, job)
    return _quantize(checkpoint, spared, target)


def _require_place(checkpoint: Checkpoint) -> None:
    naming = NAMINGS[checkpoint.model.likely_naming]
    if not naming.takes_scales:
        raise ConversionError(
            f"The {naming} naming has no place for FP8 scales. Leave out --quantize, or pass "
            f"{options_for_naming(USUAL_NAMING, checkpoint.config)}."
        )
    if checkpoint.of_kind(Kind.OPTIMIZER):
        raise ConversionError(
            "--quantize writes weights, which the optimizer state does not fit. Pass --state model."
        )
    if checkpoint.config is not None and not checkpoint.config.is_of_transformers:
        raise ConversionError(
            f"{checkpoint.config.path} is no config of transformers, and its library would not "
            "apply FP8 scales. Leave out --quantize."
        )


def _require_plain_weights(checkpoint: Checkpoint) -> None:
    if adapters := peft_names(checkpoint):
        raise ConversionError(
            f"{adapters[0]} is a weight of a peft model, which --quantize takes only once the "
            "adapter is folded in. Run `reshard merge` with --lora fold."
        )
    narrow = (w for w in checkpoint.of_kind(Kind.WEIGHT) if needs_scale(w.tensor.dtype))
    found = [*quantized_weights(checkpoint).values(), *(f"{w.name} is FP8" for w in narrow)]
    if found:
        raise ConversionError(f"{found[0]} already. Add --dequantize, to quantize its values anew.")
    if (method := stated_method(checkpoint)) is not None:
        raise ConversionError(
            f"The config has a quantization of its own ({method}), and a model can have only one. "
            "Leave out --quantize."
        )


def _quantize_served(checkpoint: Checkpoint, spared: Collection[str], job: Job) -> Checkpoint:
    """Quantize a server's weights under transformers' names, which its config goes by too."""

    def renamed(source: Checkpoint, naming: str, own: Job) -> Checkpoint:
        source = replace(source, log=Log(traits=source.log.traits))
        goal = own.goal._replace(names=Names(NAMINGS[naming], True), has_rules=False, witness=None)
        own = own._replace(source=source, goal=goal)
        return fit_to_server(rename(leave_server(source, own), own), own)

    assert job.goal.target is not None
    unbound = job._replace(goal=job.goal._replace(target=None, reference=None))
    usual = renamed(checkpoint, USUAL_NAMING, unbound)
    sources = {name: usual.log.origins.get(name, (name,)) for name in usual.entries}
    parts = {name for name, own in sources.items() if any(old in spared for old in own)}
    quantized = _quantize(replace(usual, log=Log()), parts, job.goal.target)
    result = renamed(quantized, checkpoint.model.likely_naming, job)
    made_of = {
        name: [
            served
            for part in result.log.origins.get(name, (name,))
            for plain in quantized.log.origins.get(part, (part,))
            for served in sources.get(plain, ())
        ]
        for name in result.entries
        if name not in checkpoint.entries or needs_scale(result.entries[name].tensor.dtype)
    }
    same = checkpoint.entries
    entries = (own if name in made_of else same[name] for name, own in result.entries.items())
    whole = checkpoint.derived(entries, made_of).with_model(config=result.config)
    return whole.note(*quantized.log.notes).warn(*quantized.log.warnings)


def _quantize(checkpoint: Checkpoint, spared: Collection[str], target: Target) -> Checkpoint:
    reading = try_reading(checkpoint)
    model_type = reading.architecture.settings.model_type if reading else ""
    found = _layers(checkpoint, reading, target)
    if checkpoint.config is None:  # No loader's limits hold, since none takes the result as it is.
        layers, warnings = quantizing.decided(found, spared, quantizing.has_values), list[str]()
    else:
        layers, warnings = _for_loaders(found, spared, model_type, target)
    checkpoint = checkpoint.warn(*warnings)
    notes = quantizing.notes_on_plain(layers)
    if not _chosen(layers):
        return checkpoint.note(*notes).warn(
            f"Nothing is quantized, and the weights stay plain: {checkpoint.path} has no linear "
            f"layer left that loaders take in blocks of {BLOCK} x {BLOCK}."
        )
    is_unlisted = model_type in quantizing.known()["unlisted_in_vllm"]
    if is_unlisted and _is_for_server(target):
        raise ConversionError(f"{_UNLISTED} Leave out --quantize.")
    with_config = "" if checkpoint.config else ", with the model's --config"
    doubts = {
        f"{_UNLISTED} transformers loads the result.": is_unlisted,
        "Most of the layers' weights stay plain, since loaders would not take them in FP8. The "
        "summary names them.": quantizing.stays_mostly_plain(layers),
        "The result has no config.json, and without a quantization_config a loader takes FP8 codes "
        f"for plain weights. Write a folder{with_config}.": (
            checkpoint.config is None or target.file is not None
        ),
        "No known model tells which matrices are linear layers, so --quantize went by their names. "
        "--dry-run lists them, and --keep-dtype spares any.": reading is None,
    }
    result = quantizing.quantize(checkpoint, layers).note(*notes)
    return result.warn(*(text for text, holds in doubts.items() if holds))


def _for_loaders(
    found: Sequence[Layer], spared: Collection[str], model_type: str, target: Target
) -> tuple[list[Layer], list[str]]:
    """Choose what all loaders take, or else what one does. Give the warnings too."""
    layers = quantizing.decided(found, spared, quantizing.has_whole_blocks)
    for server, types in quantizing.known()["experts_in"].items():
        if model_type not in types or not target.format.is_merged:
            continue
        more = quantizing.decided(
            quantizing.with_experts(found), spared, quantizing.has_whole_blocks
        )
        if _chosen(more) == _chosen(layers):
            continue
        if _is_for_newest(server, target):
            return more, [f"The FP8 experts are for {server} alone: transformers gets them wrong."]
        return layers, [
            f"The experts stay plain, which the newest {server} alone would load in FP8. For it, "
            f"run `reshard convert` with --to hf --for {server}."
        ]
    if _chosen(layers) or _is_for_server(target):
        return layers, []
    layers = quantizing.decided(found, spared, quantizing.has_even_blocks)
    warning = (
        f"No layer is made of whole blocks of {BLOCK} x {BLOCK}, so the smaller ones are "
        "quantized. transformers loads those, but vLLM does not."
    )
    return layers, [warning] if _chosen(layers) else []


def _layers(checkpoint: Checkpoint, reading: Reading | None, target: Target) -> list[Layer]:
    weights = checkpoint.of_kind(Kind.WEIGHT)
    shapes = {own.name: own.tensor.shape for own in weights if own.tensor.dtype in CASTABLE}
    if reading is None:
        return quantizing.layers_by_name(shapes, checkpoint.config is not None)
    is_live = target.format.holds_live_model
    if not (is_live or _is_for_server(target)) and (why := why_unloadable(reading)):
        raise ConversionError(
            f"transformers would not load an FP8 {reading.architecture.class_name}: {why}. Leave "
            "out --quantize or, for vLLM alone, run `reshard convert` with --to hf --for vllm."
        )
    return layers_in(reading, shapes, is_live)


def _chosen(layers: Sequence[Layer]) -> set[str]:
    return {layer.name for layer in layers if layer.why_plain is None}


def _is_for_newest(server: str, target: Target) -> bool:
    return {
        (release.consumer.name, release.profile == release.consumer.profiles[-1])
        for release in target.consumers.releases
    } == {(server, True)}


def _is_for_server(target: Target) -> bool:
    has_table = target.consumers.choose("name_table", "")
    return NAMINGS[target.format.naming].has_name_tables or bool(has_table)
