"""The weights that a folder may lack, and that a trainer's checkpoint must have."""

from collections.abc import Callable

from reshard._architectures.checks import absent_weights
from reshard._architectures.modules import Weight
from reshard._architectures.reading import Reading
from reshard._core import ops
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import CASTABLE, FLOAT32, DType
from reshard._core.errors import some_of
from reshard._core.graph import Node, View
from reshard._core.spans import Span


def with_unsaved(checkpoint: Checkpoint, reading: Reading, like: Reading | None) -> Checkpoint:
    """Add what the live model makes for itself, where that is known, and warn of the rest.

    With `like`, only what that checkpoint has is wanted.
    """
    architecture, made, unknown = reading.architecture, [], []
    dtypes = (weight.tensor.dtype for weight in checkpoint.of_kind(Kind.WEIGHT))
    dtype = next((own for own in dtypes if own in CASTABLE), FLOAT32)
    for name in filter(architecture.may_lack, absent_weights(reading)):
        if like is not None and name not in like.live:
            continue
        if tensor := _made(architecture.weights[name], dtype):
            made.append(Entry(like.live[name].names[0] if like else name, Kind.WEIGHT, tensor))
        else:
            unknown.append(name)
    if made:
        checkpoint = checkpoint.with_entries([*checkpoint.entries.values(), *made]).note(
            f"Added {some_of(own.name for own in made)}, as the model makes them"
        )
    if unknown:
        checkpoint = checkpoint.warn(
            f"The live {architecture.class_name} has {some_of(unknown)}, which transformers makes "
            "where a folder lacks them. The result lacks them too, so load it without asking for "
            "them."
        )
    return checkpoint


def _made(weight: Weight, dtype: DType) -> Node | None:
    shape = tuple(length for length in weight.shape or () if length is not None)
    values = "zeros" if 0 in shape else weight.values
    if not values or shape != weight.shape:
        return None
    return ops.cast(_MAKERS[values](shape), FLOAT32 if weight.is_fp32 else dtype)


def _sinusoids(shape: Shape) -> Node:
    """Give each position's sines, and then its cosines."""
    import numpy as np

    positions, width = shape
    angles = np.arange(positions)[:, None] / np.power(10000, 2 * (np.arange(width) // 2) / width)
    table = np.concatenate([np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])], axis=1)
    return View(FLOAT32, shape, Span.of(table.astype("<f4").tobytes()))


_MAKERS: dict[str, Callable[[Shape], Node]] = {
    "zeros": lambda shape: ops.zeros(FLOAT32, shape),
    "sinusoids": _sinusoids,
}
