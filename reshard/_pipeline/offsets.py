"""Weights that one naming stores minus one, and another as they are."""

from collections.abc import Iterator, Mapping, Sequence

from reshard._core import ops
from reshard._core.arithmetic.offsets import Offset
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import BFLOAT16, CASTABLE, FLOAT16, FLOAT32, DType
from reshard._core.errors import ConversionError
from reshard._core.globs import GlobSet
from reshard._core.graph import Node
from reshard._core.optimizer import MASTER
from reshard._edits.attached import OWN, shaped_alike
from reshard._models.matching import MatchedWeights, matched_by
from reshard._models.name_maps import NameMap
from reshard._optimizer.slots import swap_entries, torch_slot
from reshard._pipeline.goal import Job

_NARROW = (BFLOAT16, FLOAT16)


def with_offsets(
    result: Checkpoint, source: MatchedWeights, name_map: NameMap, job: Job
) -> Checkpoint:
    """Add or subtract one where the source's naming and that of the renamed `result` differ."""
    changed: list[Entry] = []
    for amount, entries in _entries_to_offset(source, matched_by(result, name_map)).items():
        dtypes = _weight_dtypes(entries, amount, result, job)
        for entry in entries:
            tensor = _offset(entry, amount, dtypes.get(entry.name, entry.tensor.dtype), job)
            changed.append(entry._replace(content=tensor, shards=()))
    return swap_entries(result, new=changed)


def _entries_to_offset(source: MatchedWeights, result: MatchedWeights) -> dict[int, list[Entry]]:
    lowered = {role for m in source.matches.values() if m.rule.minus_one for role in m.rule.modules}
    found: dict[int, list[Entry]] = {}
    for name, match in result.matches.items():
        amounts = {(role in lowered) - match.rule.minus_one for role in match.rule.modules}
        if match.parameter != "weight" or amounts == {0}:
            continue
        if len(amounts) > 1:
            raise ConversionError(f"{name} would fuse roles of which only some are minus_one.")
        found.setdefault(amounts.pop(), []).extend(_copies_of_weight(result, name))
    return found


def _copies_of_weight(weights: MatchedWeights, name: str) -> Iterator[Entry]:
    """Yield the weight, its master and any average of it. An offset changes no gradient."""
    slots = weights.entries[name]
    alike = shaped_alike(slots)
    for slot, entry in slots.items():
        if entry.kind is Kind.OPTIMIZER and torch_slot(entry.slot) != MASTER:
            continue
        if slot in alike and entry.tensor.dtype in CASTABLE:
            yield entry
        elif slot == OWN or entry.kind is Kind.OPTIMIZER:
            raise ConversionError(
                f"{entry.name} is stored minus one in one of the two namings, but it holds no "
                "plain floating-point values. Leave it out with --exclude."
            )


def _weight_dtypes(
    entries: Sequence[Entry], amount: int, result: Checkpoint, job: Job
) -> Mapping[str, DType]:
    """Choose the dtypes that are not the source's. All layers get the same, to be stacked."""
    weights, casting = [entry for entry in entries if entry.kind is Kind.WEIGHT], job.goal.casting
    spared = GlobSet(casting.keep)
    asked = {w.name: casting.dtype for w in weights if casting.dtype and not spared.match(w.name)}
    free = [weight for weight in weights if weight.name not in asked]
    if len({weight.tensor.dtype for weight in free}) != 1:
        return asked
    stored = ops.concat([ops.reshape(w.tensor, (w.tensor.box.volume,)) for w in free], 0)
    dtype = _lossless_dtype(stored, amount, result, job)
    return asked | {weight.name: dtype for weight in free}


def _lossless_dtype(stored: Node, amount: int, result: Checkpoint, job: Job) -> DType:
    """Widen 16 bits that cannot hold the values minus one, and undo that on the way back."""

    def fits(tensor: Node, dtype: DType) -> bool:
        return job.are_equal(tensor, ops.cast(ops.cast(tensor, dtype), FLOAT32))

    made, own = Offset(stored, amount), stored.dtype
    if amount < 0:
        return FLOAT32 if own in _NARROW and not fits(made, own) else own
    dtypes = (weight.tensor.dtype for weight in result.of_kind(Kind.WEIGHT))
    narrow = next((dtype for dtype in dtypes if dtype in _NARROW), None)
    if own == FLOAT32 and narrow and not fits(stored, narrow) and fits(made, narrow):
        return narrow
    return own


def _offset(entry: Entry, amount: int, dtype: DType, job: Job) -> Node:
    """Compute a tensor, in the dtype of --like. `verify` accepts either side's rounding."""
    own, goal = entry.tensor, job.goal
    other = goal.reference and goal.reference.entries.get(entry.name)
    made = Offset(own, amount)
    if not other or not other.is_tensor or other.tensor.dtype not in CASTABLE:
        return ops.cast(made, dtype)
    if goal.target is not None:
        return ops.cast(made, dtype if goal.casting.dtype else other.tensor.dtype)
    if other.tensor.shape == own.shape and not goal.casting.dtype:
        back = ops.cast(Offset(other.tensor, -amount), own.dtype)
        if job.are_equal(back, own) or job.are_equal(ops.cast(made, own.dtype), other.tensor):
            return other.tensor
    return ops.cast(made, dtype)
