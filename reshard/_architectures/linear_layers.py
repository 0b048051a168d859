"""A model's matrices, as the layers that transformers' FP8 quantizer sees."""

from collections.abc import Mapping, Sequence

from reshard._architectures.architecture import Architecture
from reshard._architectures.expressions import UNSET
from reshard._architectures.operations import only_regroups
from reshard._architectures.reading import Packing, Reading
from reshard._architectures.settings import Settings
from reshard._core.box import Shape
from reshard._core.deferring import Regex
from reshard._core.grouping import group_by
from reshard._edits.quantizing import Layer, Plain, known, layer_of, plain_by_name

_OF_WEIGHTS = Regex(r"\.weight(\(\?!\\w\))?$")
"""The end of a conversion's pattern to which the quantizer adds the scales."""
_LIKE_SCALES = Regex(r"\.scale\b")


def layers_in(reading: Reading, shapes: Mapping[str, Shape], is_live: bool) -> list[Layer]:
    """List the stored layers, and the model's others that a loader must not quantize.

    `is_live`: whether the result goes straight into a model that has FP8 layers.
    """
    stored = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    by_layer = group_by(_live_matrices(reading, stored), layer_of)
    layers = [_layer(reading, *own, stored, is_live) for own in by_layer.items()]
    taken = {name for layer in layers for name in layer.weights}
    for layer, names in group_by((n for n in stored if n not in taken), layer_of).items():
        layers.append(Layer(layer, {name: stored[name] for name in names}, Plain.UNKNOWN))
    return [layer for layer in layers if layer.weights or layer.why_plain]


def why_unloadable(reading: Reading) -> str | None:
    """Say why transformers fails on an FP8 folder of this model, whichever layers stay."""
    model = reading.architecture
    has_own_scales = model.settings.model_type.startswith(tuple(known()["has_own_scales"]))
    for packing in reading.packings:
        name, patterns = packing.names[0], packing.rule.patterns if packing.rule else ()
        if len(packing.live) > 1 and patterns and all(map(_OF_WEIGHTS.search, patterns)):
            return f"it cannot take {name} apart in a quantized model"
        if _LIKE_SCALES.search(name) and name not in packing.live and not has_own_scales:
            return f"it would take {name} for FP8 scales"
    return None


def _live_matrices(reading: Reading, stored: Mapping[str, Shape]) -> dict[str, None]:
    weights = reading.architecture.weights
    shaped = (name for name, own in weights.items() if own.shape is None or len(own.shape) > 1)
    held = (name for name, own in reading.live.items() if not stored.keys().isdisjoint(own.names))
    return dict.fromkeys((*shaped, *held))


def _layer(
    reading: Reading, name: str, live: Sequence[str], stored: Mapping[str, Shape], is_live: bool
) -> Layer:
    packings = [reading.live[own] for own in live if own in reading.live]
    weights = {own: stored[own] for packing in packings for own in packing.names if own in stored}
    why = _why_plain(reading.architecture, name, live)
    if why is None and not is_live and not all(map(_takes_scales, packings)):
        why = Plain.PACKING
    unfused = known()["unfused"].get(reading.architecture.settings.model_type)
    return Layer(name, weights, why, may_be_fused=name.rpartition(".")[2] != unfused)


def _why_plain(model: Architecture, layer: str, live: Sequence[str]) -> Plain | None:
    around = [part.settings for part in model.parts if live[0].startswith(part.prefix)]
    settings = around[-1] if around else None
    if not isinstance(settings, Settings) or not _is_of_main_model(model, settings):
        return Plain.TOWER if "." in layer else Plain.USUAL  # The head is at the top.
    if (why := plain_by_name(layer)) is not None:
        return why
    if not model.weights.keys() >= set(live):
        return Plain.UNKNOWN
    return None if _is_replaced(model, layer, live, settings) else Plain.NO_LAYER


def _is_replaced(model: Architecture, layer: str, live: Sequence[str], settings: Settings) -> bool:
    """Whether transformers has an FP8 layer that computes what this one does."""
    if any(name in model.ties or model.keeps_fp32(name, "float16") for name in live):
        return False
    kinds = {model.weights[name].layer for name in live}
    if layer.endswith(".experts"):
        return kinds == {"experts"} and _are_built_alike(model, live, settings)
    return kinds == {"linear"}


def _is_of_main_model(model: Architecture, settings: Settings) -> bool:
    """Whether a part is the language model, or the model has none."""

    def has_words(own: object) -> bool:
        return isinstance(own, Settings) and own.size("vocab_size") is not None

    return has_words(settings) or not any(has_words(part.settings) for part in model.parts)


def _are_built_alike(model: Architecture, live: Sequence[str], settings: Settings) -> bool:
    """Whether FP8 experts, which take their sizes from fixed settings, have the model's shapes."""

    def first(*keys: str) -> object:
        return next((own for own in map(settings.get, keys) if own is not UNSET), None)

    count, hidden = first("num_local_experts", "num_experts"), first("hidden_size")
    inner = first("moe_intermediate_size", "intermediate_size")
    if type(inner) is not int or type(first("hidden_activation", "hidden_act")) is not str:
        return False
    shapes = {
        "gate_up_proj": (count, 2 * inner, hidden),
        "up_proj": (count, inner, hidden),
        "down_proj": (count, hidden, inner),
    }
    return all(model.shape(name) == shapes.get(name.rpartition(".")[2], ()) for name in live)


def _takes_scales(packing: Packing) -> bool:
    """Whether transformers applies a folder's scales, both with FP8 layers and without."""
    if not all(name.endswith(".weight") for name in packing.names):
        return False
    if packing.rule is None:
        return packing.live[0].endswith(".weight")
    return len(packing.live) == 1 and only_regroups(packing.rule.steps)
