"""The weights that --dtype spares, since transformers keeps them in float32."""

from contextlib import suppress
from functools import partial

from reshard._architectures.architecture import architecture_of, classes_for
from reshard._architectures.true_configs import read_as_stated
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import DType
from reshard._core.errors import ConversionError, some_of
from reshard._models.namings import NAMINGS


def spare_fp32(
    checkpoint: Checkpoint, dtype: DType | None, reference: Checkpoint | None = None
) -> Checkpoint:
    """Mark them, but for those that a checkpoint to be matched has in 16 bits."""
    if (
        dtype is None
        or dtype.itemsize > 2
        or not NAMINGS[checkpoint.model.likely_naming].keeps_fp32
    ):
        return checkpoint
    sides = [checkpoint, reference] if reference else [checkpoint]
    narrow = {own.name for side in sides for own in side.tensors() if own.tensor.dtype.itemsize < 4}
    names = [name for name in _kept(checkpoint, dtype) if name not in narrow]
    if not names:
        return checkpoint
    result = checkpoint.with_model(keep_fp32={*checkpoint.model.keep_fp32, *names})
    return result.note(f"Not cast, since transformers keeps them in float32: {some_of(names)}")


def _kept(checkpoint: Checkpoint, dtype: DType) -> list[str]:
    """Go by a weight's live names or, for what is no weight of the model, by its own."""
    config, shapes = checkpoint.config, checkpoint.weight_shapes()
    if config is None or not (classes := classes_for(config)):
        return []
    model, live = architecture_of(classes[0], config), {}
    with suppress(ConversionError):
        if reading := read_as_stated(config, shapes, False):
            model = reading.architecture
            live = {name: own.live for own in reading.packings for name in own.names}
    keeps = partial(model.keeps_fp32, dtype_name=dtype.name)
    return [name for name in shapes if any(map(keeps, live.get(name, [name])))]
