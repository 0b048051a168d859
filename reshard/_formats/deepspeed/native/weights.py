"""The weights of a model, sorted by what DeepSpeed does with each."""

from collections.abc import Iterable, Iterator, Sequence, Set

from reshard._architectures.live_models import as_live_model
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import CASTABLE, DType
from reshard._core.graph import Node
from reshard._core.grouping import group_by
from reshard._core.optimizer import Group
from reshard._formats.common.buffers import buffer_names
from reshard._formats.common.positions import is_adapter
from reshard._formats.deepspeed.model_states import Origin
from reshard._optimizer.slots import slots_of
from reshard._optimizer.ties import first_registered


class Weights:
    """Each is a buffer, a further name of a tied weight, or one of `parameters`."""

    def __init__(self, checkpoint: Checkpoint, like: Checkpoint | None = None) -> None:
        weights = checkpoint.of_kind(Kind.WEIGHT)
        self.tensors = {weight.name: weight.tensor for weight in weights}
        self.sizes = {name: tensor.box.volume for name, tensor in self.tensors.items()}
        self.slots, self.buffers = slots_of(checkpoint), buffer_names(like or checkpoint)
        has_keys = like is not None or checkpoint.native(Origin) is not None
        self.keys = {w.name: w.place.key if has_keys and w.place else w.name for w in weights}
        """The names in the model's state dict, with any wrappers."""
        grouped = members_of(checkpoint.optimizer.groups if checkpoint.optimizer else ())
        own = [name for name in self.tensors if name not in self.buffers]
        self.tied = dict(_ties(group_by(own, self.tensors.get).values(), {*grouped, *self.slots}))
        """The first name of a tied weight, by each further one."""
        self.parameters = [name for name in own if name not in self.tied]

    def trained(self, groups: Iterable[Group]) -> list[str]:
        """A group of torch's, or of stage 0, also lists the frozen weights that it was given."""
        return [n for n in members_of(groups) if self.sizes[n] and n in (self.slots or self.sizes)]

    def in_dtype(self, name: str, dtype: DType) -> Node:
        tensor = self.tensors[name]
        return ops.cast(tensor, dtype) if tensor.dtype in CASTABLE else tensor


def with_likely_buffers(checkpoint: Checkpoint) -> Checkpoint:
    """Take untrained tensors for buffers by their names, where nothing else tells.

    It matters at stage 3, which cuts frozen weights and no buffer. A mistake fails on loading.
    """
    trained, weights = slots_of(checkpoint), checkpoint.of_kind(Kind.WEIGHT)
    is_told = checkpoint.model.buffers is not None or any(map(is_adapter, trained))
    if is_told or not trained or as_live_model(checkpoint):
        return checkpoint
    grouped = {*trained, *members_of(checkpoint.optimizer.groups if checkpoint.optimizer else ())}
    whole = (w.name for w in weights if w.name not in grouped and len(w.shards) <= 1)
    names = buffer_names(checkpoint) | {n for n in whole if not n.endswith(("weight", "bias"))}
    origins = checkpoint.log.origins
    return checkpoint.with_model(buffers={origins.get(name, (name,))[0] for name in names})


def never_updated(checkpoint: Checkpoint, names: Sequence[str], listed: Set[str]) -> list[str]:
    """Find weights that torch's optimizer had, but made no state for: they never had a gradient."""
    slots, weights = slots_of(checkpoint), Weights(checkpoint)
    idle = (listed & set(weights.parameters)) - slots.keys() if slots else ()
    return [name for name in names if name in idle and weights.sizes[name]]


def members_of(groups: Iterable[Group]) -> list[str]:
    return [name for group in groups for name in group.parameters or ()]


def _ties(alike: Iterable[list[str]], trained: Set[str]) -> Iterator[tuple[str, str]]:
    for names in alike:
        holders = [name for name in names if name in trained] or [first_registered(names)]
        yield from ((name, holders[0]) for name in names if name not in holders)
