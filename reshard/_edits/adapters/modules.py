"""Adapters on `target_modules`: linear layers, embeddings, convolutions and torch's attention."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from reshard._core import ops
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.adapters.base_models import BaseModel
from reshard._edits.adapters.names import BIAS, MAGNITUDES, TABLES, Layer, module_of
from reshard._edits.adapters.products import (
    Product,
    Read,
    as_matrix,
    factors,
    matrices,
    rescaled,
)
from reshard._edits.adapters.settings import Settings, known
from reshard._edits.adapters.ties import Ties
from reshard._edits.adapters.weights import Weights

_WITHIN_ATTENTION = ".base_layer.out_proj"


def fold_modules(
    layers: Sequence[Layer], weights: Weights, settings: Settings, base: BaseModel, read: Read
) -> None:
    transposed = dict(_shown_by_shapes(layers, weights))
    for layer in layers:
        module, key = layer.module, layer.module
        is_attention = f"{module}.in_proj_weight" in weights
        name = f"{module}.in_proj_weight" if is_attention else f"{module}.weight"
        weight = weights.to_fold(name)
        if layer.path.endswith(_WITHIN_ATTENTION):
            key = module.rpartition(".")[0]
        product = factors(layer, key, settings)
        if key != module and _applies_out_proj_twice(settings):
            product = product._replace(factor=2 * product.factor)
        is_transposed = _is_transposed(layer, weight, product, transposed, settings, base)
        total = (product.transposed() if is_transposed else product).added_to(name, weight)
        folded: Node = total
        if magnitudes := _magnitudes(layer, settings):
            folded = rescaled(name, total, magnitudes, int(is_transposed), read)
        weights.change(name, ops.reshape(folded, weight.shape), layer.parts.values())
        if BIAS in layer.parts:
            _fold_bias(
                f"{module}.in_proj_bias" if is_attention else f"{module}.bias",
                layer,
                product,
                weights,
            )


def require_targeted(layers: Iterable[Layer], settings: Settings, ties: Ties) -> None:
    """Refuse matrices that peft would pass over when it loads the adapter."""
    is_tying = settings.values.get("ensure_weight_tying")
    tied = {module_of(name) for tie in ties for name in tie if is_tying}
    own = (layer for layer in layers if not layer.path.endswith(_WITHIN_ATTENTION))
    for module in (layer.module for layer in own):
        if module not in tied and not settings.targets(module):
            raise ConversionError(
                f"The adapter has matrices for {module}, which {settings.path} does not target, so "
                "peft would not load them. Correct its target_modules, or leave them out with "
                f"--exclude '*{module}.lora_*'."
            )


def _fold_bias(name: str, layer: Layer, product: Product, weights: Weights) -> None:
    if name not in weights:
        raise ConversionError(
            f"The adapter of {layer.module} has a bias (lora_bias), and the model has no {name} "
            "to add it to. --lora adapter writes the adapter alone, for peft."
        )
    bias = weights.to_fold(name)
    added = Product(as_matrix(layer.parts[BIAS].tensor), ops.filled(1, (1, 1)), product.factor)
    weights.change(name, ops.reshape(added.added_to(name, bias), bias.shape), [layer.parts[BIAS]])


def _applies_out_proj_twice(settings: Settings) -> bool:
    is_build = ".dev" in settings.release
    return not settings.is_since("single_out_proj_in_builds" if is_build else "single_out_proj")


def _magnitudes(layer: Layer, settings: Settings) -> Node | None:
    entry = layer.parts.get(MAGNITUDES)
    if (entry is not None) != bool(settings.values.get("use_dora")):
        claim = "does not set use_dora, but" if entry else "sets use_dora, but"
        raise ConversionError(
            f"{settings.path} {claim} the adapter of {layer.module} "
            f"{'has' if entry else 'lacks'} DoRA's {MAGNITUDES}. It is the config of another "
            "adapter, or the weights are incomplete."
        )
    return entry.tensor if entry else None


def _shown_by_shapes(layers: Sequence[Layer], weights: Weights) -> Iterator[tuple[str, bool]]:
    """Tell for the last part of a module's name whether its oblong weights are [in, out]."""
    for layer in layers:
        name = f"{layer.module}.weight"
        shape = weights[name].shape if name in weights else ()
        if len(shape) == 2 and shape[0] != shape[1]:
            yield layer.module.rpartition(".")[2], shape[:1] == matrices(layer)[1].shape[1:]


def _is_transposed(
    layer: Layer,
    weight: Node,
    product: Product,
    alike: Mapping[str, bool],
    settings: Settings,
    base: BaseModel,
) -> bool:
    """Whether a weight is [in, out]. `fan_in_fan_out` has only the last layer's answer."""
    last, conv1d = layer.module.rpartition(".")[2], known("conv1d")
    if TABLES[0] in layer.parts:
        return True
    if len(weight.shape) != 2:
        return False
    if base.is_of_known_class or base.model_types & set(conv1d["model_types"]):
        return last in conv1d["modules"] and not base.model_types.isdisjoint(conv1d["model_types"])
    if weight.shape[0] != weight.shape[1]:
        return weight.shape == product.shape[::-1]
    return alike.get(last, bool(settings.values.get("fan_in_fan_out")))
