"""What a Universal Checkpoint says beside each tensor, for layers that cut themselves.

Without it the loader cuts axis 0 of whatever is larger than the live slice, and reports nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from reshard._containers.pickles.inert import Ordered, Record
from reshard._core import ops
from reshard._core.box import Shape, is_shape
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError
from reshard._formats.deepspeed.model_states import Origin, Slicing
from reshard._formats.deepspeed.pipeline_names import is_pipeline, model_names
from reshard._formats.deepspeed.values import as_dict
from reshard._models.matching import model_for
from reshard._models.name_maps import NameMap
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._models.parallel import tensor_split

_AXIS, _COUNT, _PARTS = "cat_dim", "param_n_sub_params", "sub_param_shape"
_VOCABULARY = "vocab_tensor"


def slicings_of(checkpoint: Checkpoint) -> dict[str, Slicing]:
    """Give each weight the cut that its source had, or else that of the model's family."""
    found: dict[str, Slicing] = {}
    with suppress(ConversionError):
        found |= _by_family(checkpoint)
    origin = checkpoint.native(Origin)
    for weight in checkpoint.of_kind(Kind.WEIGHT):
        if origin and (saved := origin.slicings.get(ops.uncast(weight.tensor))):
            found[weight.name] = saved
    return found


def _by_family(checkpoint: Checkpoint) -> Iterator[tuple[str, Slicing]]:
    model, shapes = model_for(checkpoint), checkpoint.weight_shapes()
    naming = NAMINGS[checkpoint.model.likely_naming]
    if model is None or naming.framework != USUAL_NAMING:
        return
    names = model_names(shapes, model.config, checkpoint.folder, ()) if is_pipeline(shapes) else {}
    name_map = NameMap(model, naming)
    for name, shape in shapes.items():
        match = name_map.match(names.get(name, name), shape)
        fits = match and name_map.fits(match.rule, match.parameter, shape)
        if match and fits and (split := tensor_split(match, shape, model)):
            yield name, Slicing(split.axis, split.parts)


def hints_for(slicing: Slicing, shape: Shape) -> dict[str, Any]:
    axis, parts, vocabulary = slicing
    hints: dict[str, Any] = {_AXIS: axis}
    if len(set(parts)) > 1:
        sizes = (*shape[:axis], parts, *shape[axis + 1 :])
        fields = {"patterns": [], "shape": sizes, "partition_dim": axis}
        # The loader takes any true object with the attributes of its SubparamShape. An OrderedDict
        # is one that `torch.load(weights_only=True)` builds, as releases before 0.16 need.
        hints[_PARTS] = Ordered(fields.items(), attributes=fields)
    elif parts:
        hints[_COUNT] = len(parts)
    if vocabulary is not None:
        hints[_VOCABULARY] = True
    return hints


def slicing_in(hints: Mapping[str, Any], shape: Shape) -> Slicing | None:
    """Read the hints of a saved tensor. Axis 0 alone says nothing: it is written for any."""
    saved = hints.get(_PARTS)
    fields = saved.fields if isinstance(saved, Record) else as_dict(saved)
    axis, count = fields.get("partition_dim", hints.get(_AXIS, 0)), hints.get(_COUNT)
    if type(axis) is not int or not 0 <= axis < len(shape):
        return None
    sizes, parts = fields.get("shape"), tuple[int, ...]()
    if isinstance(sizes, tuple | list) and axis < len(sizes) and is_shape(sizes[axis]):
        parts = tuple(sizes[axis])
    elif type(count) is int and 1 < count <= min(shape[axis], 64):
        parts = (shape[axis] // count,) * count
    rows = shape[0] if hints.get(_VOCABULARY) is True else None
    slicing = Slicing(axis, parts if sum(parts) == shape[axis] else (), rows)
    return None if slicing == Slicing(0) else slicing
