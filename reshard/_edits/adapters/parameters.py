"""Adapters on `target_parameters`, such as the fused experts of a layer.

peft wraps a module once for each such parameter, the module's first parameter innermost, and
records no parameter's name.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

from reshard._core import ops
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._core.grouping import group_by
from reshard._edits.adapters.base_models import BaseModel
from reshard._edits.adapters.names import Layer, module_of
from reshard._edits.adapters.products import Product, factors, matrices
from reshard._edits.adapters.settings import Settings, ends_with_any, known
from reshard._edits.adapters.unsloth import is_grouped_by_expert
from reshard._edits.adapters.weights import Weights

_MOST_TO_TRY = 6


def targeted_parameters(weights: Weights, settings: Settings) -> dict[str, list[str]]:
    """Group the weights that `target_parameters` names by their module."""
    if not (keys := settings.names("target_parameters")):
        return {}
    names = {**weights, **weights.quantized}
    return group_by((name for name in names if ends_with_any(name, keys)), module_of)


def fold_parameters(
    layers: Sequence[Layer],
    targeted: Mapping[str, list[str]],
    weights: Weights,
    settings: Settings,
    base: BaseModel,
) -> None:
    nests = group_by(sorted(layers, key=lambda own: -len(own.path)), lambda own: own.module)
    places = {name: at for at, name in enumerate(base.order())}
    for module, nest in nests.items():
        tensors = {name: weights.to_fold(name) for name in targeted[module]}
        pairs = _paired(nest, tensors, places, settings)
        for name, layer in pairs.items():
            weight = tensors[name]
            if len(weight.shape) == 2:
                folded: Node = factors(layer, name, settings).added_to(name, weight)
            else:
                is_out_in = _is_out_in(name, pairs, tensors, settings, base)
                product = factors(layer, name, settings, weight.shape[0])
                is_grouped = is_grouped_by_expert(name, settings, base)
                folded = _added_to_experts(name, weight, product, is_out_in, is_grouped)
            weights.change(name, folded, layer.parts.values())


def _paired(
    nest: Sequence[Layer],
    tensors: Mapping[str, Node],
    places: Mapping[str, int],
    settings: Settings,
) -> dict[str, Layer]:
    """Find the parameter of each layer, by the model's order or else by the shapes."""
    orders: Collection[Sequence[str]] = []
    if len(nest) == len(tensors) and tensors.keys() <= places.keys():
        orders = [sorted(tensors, key=places.__getitem__)]
    elif len(nest) == len(tensors) <= _MOST_TO_TRY:
        orders = list(permutations(tensors))
    pairings = [dict(zip(order, nest, strict=True)) for order in orders]
    fitting = [p for p in pairings if all(_fits(p[name], tensors[name]) for name in p)]
    if len(fitting) > 1:
        raise ConversionError(
            f"The adapters of {nest[0].module} fit {some_of(list(tensors))} in more than one "
            "order, and only the model's code knows which is right. Pass the --config of a model "
            "that transformers has, or merge with peft."
        )
    if not fitting:
        made = [str([b.shape[0], a.shape[1]]) for b, a in map(matrices, nest)]
        found = [f"{name} {list(tensor.shape)}" for name, tensor in tensors.items()]
        raise ConversionError(
            f"The target_parameters of {settings.path} name {some_of(found)}, but the adapters of "
            f"{nest[0].module} make {some_of(made)}. Check that the config and the base model are "
            "this adapter's."
        )
    return fitting[0]


def _fits(layer: Layer, weight: Node) -> bool:
    left, right = matrices(layer)
    made = (left.shape[0], right.shape[1])
    return weight.shape == made or weight.shape[1:] in (made, made[::-1])


def _is_out_in(
    name: str,
    pairs: Mapping[str, Layer],
    tensors: Mapping[str, Node],
    settings: Settings,
    base: BaseModel,
) -> bool:
    """Whether B gives the rows of each expert. It is the same for all parameters of a module."""
    for other in (name, *pairs):
        shape = tensors[other].shape
        if len(shape) == 3 and shape[1] != shape[2]:
            return matrices(pairs[other])[0].shape[0] == shape[1]
    if tensors[name].shape[0] == 1:
        return True  # peft takes a single expert for a linear layer.
    if settings.release in known("since")["experts_in_doubt"]:
        raise ConversionError(
            f"The experts of {name} are square, and builds of peft {settings.release} differ in "
            f"which way round they adapt them. Set peft_version in {settings.path} to the release "
            "that loads this adapter correctly."
        )
    if not settings.is_since("transposed_experts_out_in"):
        return False
    if not base.is_of_known_class:
        raise ConversionError(
            f"The experts of {name} are square, and only the model's code knows which way round "
            "peft adapts them. Pass the --config of a model that transformers has, or merge with "
            "peft."
        )
    is_transposed = not base.model_types.isdisjoint(known("transposed_experts")["model_types"])
    return is_transposed != settings.is_since("experts_out_in")


def _added_to_experts(
    name: str, weight: Node, product: Product, is_out_in: bool, is_grouped: bool
) -> Node:
    """The rows of A are one expert's after another's. B's columns take turns, unless grouped."""
    count, (rows, columns) = weight.shape[0], product.shape
    rank = product.right.shape[0] // count
    if is_grouped:
        lefts = ops.permute(ops.reshape(product.left, (rows, count, rank)), (1, 0, 2))
    else:
        lefts = ops.permute(ops.reshape(product.left, (rows, rank, count)), (2, 0, 1))
    rights = ops.reshape(product.right, (count, rank, columns))
    experts = []
    for expert in range(count):
        own = Product(ops.select(lefts, expert), ops.select(rights, expert), product.factor)
        own = own if is_out_in else own.transposed()
        experts.append(own.added_to(name, ops.select(weight, expert)))
    return ops.stack(experts)
