"""Names that no description explains."""

import re
from collections.abc import Collection

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError, NamingError, some_of
from reshard._edits.quantization import quantized_weights
from reshard._edits.renaming import rename_weights
from reshard._models.matching import MatchedWeights
from reshard._models.model import Model
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming

_WRAPPER = Regex(r"(module|_forward_module|pretrained_model|model(?=\.(model|lm_head)\.))\.")
_HEAD_WITHIN_ROOT = "model.embedding.embed_tokens.weight"
"""Beside this, `model.lm_head` is the head's own name, as in PaddleFleet."""
_BESIDE_WRAPPER = ("v_head.", "value_head.")
_ADAPTER = Regex(r"\.(lora_(embedding_)?[AB]|base_layer|modules_to_save)\.|^base_model\.model\.")


def without_wrappers(checkpoint: Checkpoint) -> Checkpoint:
    """Return a copy without the prefix that DDP, Lightning or trl gave every weight."""
    while True:
        names = [w.name for w in checkpoint.of_kind(Kind.WEIGHT)]
        inside = [name for name in names if not name.startswith(_BESIDE_WRAPPER)]
        found = _WRAPPER.match(inside[0]) if inside and _HEAD_WITHIN_ROOT not in inside else None
        if found is None or not all(name.startswith(found[0]) for name in inside):
            return checkpoint
        checkpoint = rename_weights(checkpoint, {name: name[found.end() :] for name in inside})


def is_peft_name(name: str) -> bool:
    return _ADAPTER.search(name) is not None


def peft_names(checkpoint: Checkpoint) -> list[str]:
    return [w.name for w in checkpoint.of_kind(Kind.WEIGHT) if is_peft_name(w.name)]


def refuse_adapters(checkpoint: Checkpoint, is_merging: bool, way_to_base: str | None) -> None:
    """`is_merging`: whether the command has --lora. `way_to_base`: advice for an adapter alone."""
    if not (found := peft_names(checkpoint)):
        return
    advice = "Pass --lora fold, or --lora adapter for the adapter alone."
    if way_to_base:
        advice = (
            f"It has no base weights. {way_to_base} With --lora adapter, it is written for peft."
        )
    elif quantized := quantized_weights(checkpoint).values():
        advice = "Its base weights are quantized. Run `reshard merge` with --lora adapter"
        known = all(weight.decoder for weight in quantized)
        advice += ", or with --lora fold --dequantize." if known else ", and load that with peft."
        advice += " --base folds the adapter into the model that was quantized."
    elif not is_merging:
        advice = "Run `reshard merge` with --lora fold first, and pass its result."
    raise NamingError(
        f"{checkpoint.folder} is a peft model ({found[0]}), whose names the base model would not "
        f"load. {advice}"
    )


def apparent_framework(names: Collection[str], likely: str) -> str:
    """Tell whose names these are, for a model with no description."""
    return next((naming.name for naming in NAMINGS.values() if naming.shows_in(names)), likely)


def require_known(weights: MatchedWeights, target: Naming) -> None:
    """Refuse unknown tensors, unless no framework would store them in another form."""
    source, checkpoint = weights.name_map.naming, weights.checkpoint
    if source.framework == target.framework:
        return
    turns = source.transposes or target.transposes
    family = weights.name_map.model.family
    in_layer = re.compile(r"\.\d+\." if family.is_users else r"\blayers\.\d")
    unsafe = [
        name
        for name in weights.unknown
        if target.refuses_unknown
        or in_layer.search(name)
        or (turns and len(weights.shapes[name] or ()) > 1)
    ]
    if unsafe:
        way = "Give it a role and a name in that file, leave" if family.is_users else "Leave"
        raise ConversionError(
            f"{checkpoint.folder} has {some_of(unsafe)}, which the {weights.name_map.model} does "
            f"not, so its form in the {target.name} naming is unknown. {way} it out with "
            "--exclude, or convert with --rules."
        )


def require_naming(model: Model, source: Naming, naming: Naming) -> None:
    """Refuse to bring a model from another framework to a naming that cannot express it."""
    if "kv_down" in model.modules and not model.rotates_neighbours:
        for side in (source, naming):
            rules = model.family.rules[side.name]
            if side.framework != USUAL_NAMING and not any(r.rotates_neighbours for r in rules):
                raise NamingError(
                    f"{model.config.path} has rope_interleave off, and reshard does not know that "
                    f"order of the rotary rows in the {side.name} naming."
                )
    for feature, is_there in model.family.file.lacks.get(naming.framework, {}).items():
        if model.evaluate(is_there):
            raise ConversionError(
                f"The {model} has {feature}, which {naming.framework} cannot build, so no job "
                "there would compute this model."
            )
    if naming.only_for and model.family.title not in naming.only_for:
        titles = " and ".join(naming.only_for)
        raise ConversionError(f"The {naming} naming is for {titles}, not {model.family.title}.")
