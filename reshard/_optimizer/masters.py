"""The float32 copies of 16-bit weights, which some optimizers keep and others do without."""

from collections.abc import Collection, Iterable

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._core.optimizer import MASTER
from reshard._optimizer.slots import slots_of, state_entry, swap_entries


def widen(tensor: Node) -> Node:
    """Cast a 16-bit float to float32, which loses nothing."""
    return ops.cast(tensor, FLOAT32) if tensor.dtype in (BFLOAT16, FLOAT16) else tensor


def with_masters(checkpoint: Checkpoint, source: Checkpoint, slot: str) -> Checkpoint:
    """Give each trained weight that lacks a master its own values as one, in `slot`."""
    lacking = [name for name, slots in slots_of(checkpoint).items() if MASTER not in slots]
    weights = [source.entries[name] for name in lacking if name in source.entries]
    masters = [state_entry(weight.name, slot, widen(weight.tensor)) for weight in weights]
    return swap_entries(checkpoint, new=masters)


def promote_masters(checkpoint: Checkpoint, parameters: Collection[str]) -> Checkpoint:
    """Replace these weights, and the names that are tied to them, by their masters."""
    masters = {
        name: slots[MASTER]
        for name, slots in slots_of(checkpoint).items()
        if MASTER in slots and name in parameters
    }
    weights = {name: checkpoint.entries[name] for name in masters if name in checkpoint.entries}
    better = {
        weight.tensor: masters[name].tensor
        for name, weight in weights.items()
        if weight.tensor.dtype.itemsize < masters[name].tensor.dtype.itemsize
    }
    reason = "the target keeps masters only as its weights, which are not written"
    result = checkpoint.without({m.name: reason for n, m in masters.items() if n not in weights})
    result = swap_entries(result, masters.values(), _with_nodes(result, better))
    if not better:
        return result
    return result.note(f"Taking the float32 masters of {len(better):,} weights as the weights")


def with_masters_as_weights(checkpoint: Checkpoint, may_be_weights: bool) -> Checkpoint:
    """Give each weight its master's values. `may_be_weights`: a float32 one may be its own."""
    weights = {weight.name: weight.tensor for weight in checkpoint.of_kind(Kind.WEIGHT)}
    trained = {name: own for name, own in slots_of(checkpoint).items() if name in weights}
    masters = {weights[name]: own[MASTER].tensor for name, own in trained.items() if MASTER in own}
    best = {name: masters.get(weights[name], weights[name]) for name in trained}
    if not trained:
        cause = "it has no optimizer state that is known to belong to a weight"
    elif narrow := [name for name, tensor in best.items() if tensor.dtype != FLOAT32]:
        cause = f"its optimizer state has none for {some_of(narrow)}"
    elif not masters and not may_be_weights:
        cause = "its optimizer keeps none: the weights are float32 as they are"
    else:
        result = swap_entries(checkpoint, new=_with_nodes(checkpoint, masters))
        return result.note(f"Taking the float32 masters of {len(trained):,} weights as the weights")
    raise ConversionError(
        f"--masters asks for the float32 masters of {checkpoint.path}, but {cause}. Leave it out."
    )


def with_float32_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Widen the trained weights."""
    names = [name for name in slots_of(checkpoint) if name in checkpoint.entries]
    nodes = (checkpoint.entries[name].tensor for name in names)
    return swap_entries(checkpoint, new=_with_nodes(checkpoint, {n: widen(n) for n in nodes}))


def _with_nodes(checkpoint: Checkpoint, nodes: dict[Node, Node]) -> Iterable[Entry]:
    weights = checkpoint.of_kind(Kind.WEIGHT)
    return [w._replace(content=nodes[w.tensor]) for w in weights if w.tensor in nodes]
