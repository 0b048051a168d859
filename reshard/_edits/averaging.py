"""The mean of several models that have the same names and shapes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cache
from itertools import compress
from math import gcd, lcm

from reshard._core.arithmetic.means import mean_of
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import CASTABLE, FLOAT32, DType
from reshard._core.errors import ConversionError, UsageError, some_of
from reshard._core.graph import Node
from reshard._edits.companions import or_dequantize
from reshard._edits.quantization import quantized_weights


def parse_shares(weights: str | Sequence[float] | None, count: int) -> list[int]:
    """Give the smallest whole numbers in the ratio of --weights, so that 0.1,0.2 equals 1,2."""
    if weights is None:
        return [1] * count
    listed = weights.split(",") if isinstance(weights, str) else weights
    ratios = list(map(_parse_weight, listed if isinstance(listed, Iterable) else [listed]))
    if len(ratios) != count:
        raise UsageError(
            f"--weights needs one number for each source, but has {len(ratios)} for {count}. The "
            "last path is DST."
        )
    if not any(ratios):
        raise UsageError("--weights are all 0, so there is nothing to average.")
    denominator = lcm(*(ratio.denominator for ratio in ratios))
    whole = [int(ratio * denominator) for ratio in ratios]
    return [share // gcd(*whole) for share in whole]


def _parse_weight(weight: object) -> Fraction:
    try:
        ratio = Fraction(format(weight))  # Unlike str, this spells a tensor as its number.
    except (ValueError, ZeroDivisionError):
        ratio = None
    if ratio is None or ratio < 0:
        raise UsageError(f"--weights takes numbers from 0 up, such as 1,1,2, and not {weight!r}.")
    return ratio


def require_plain(model: Checkpoint) -> None:
    for weight in quantized_weights(model).values():
        raise ConversionError(
            f"In {model.path}, {weight}, and a mean of codes and scales is no mean of weights. "
            f"Average the unquantized checkpoints{or_dequantize(weight)}."
        )


def counted_tensors(model: Checkpoint) -> dict[str, Node]:
    """Give the weights, and the floats beside them that --include took, such as a temperature."""
    return {
        entry.name: entry.tensor
        for entry in model.tensors()
        if entry.kind is Kind.WEIGHT or entry.tensor.dtype in CASTABLE
    }


def require_alike(model: Checkpoint, other: Checkpoint, way_to_same_names: str) -> None:
    """Refuse two models that differ in names, in shapes, or in which tensors are floats."""
    ours, theirs = counted_tensors(model), counted_tensors(other)
    sides = (model, ours, theirs), (other, theirs, ours)
    only = [(one, [_as_stored(n, one) for n in own if n not in rest]) for one, own, rest in sides]
    if found := [f"only {side.path} has {some_of(names)}" for side, names in only if names]:
        raise ConversionError(
            f"The sources differ in names: {', and '.join(found)}.", hint=way_to_same_names
        )
    if misshapen := [name for name in ours if ours[name].shape != theirs[name].shape]:
        name, *more = misshapen
        raise ConversionError(
            f"The sources differ in shapes: {name} is {list(theirs[name].shape)} in {other.path}, "
            f"but {list(ours[name].shape)} in {model.path}."
            + (f" So do {some_of(more)}." if more else "")
        )
    for name in ours:
        one, another = ours[name].dtype, theirs[name].dtype
        if (one in CASTABLE) != (another in CASTABLE):
            raise ConversionError(
                f"The sources differ in dtypes: {name} is {another} in {other.path}, but {one} in "
                f"{model.path}. Leave it out with --exclude."
            )


def _as_stored(name: str, model: Checkpoint) -> str:
    """Add the source's own name, which is the one that a glob must match."""
    stored = model.log.origins.get(name, (name,))
    return name if name in stored or not stored else f"{name} (from {some_of(stored, 1)})"


def average(
    models: Sequence[Checkpoint],
    shares: Sequence[int],
    result: Checkpoint,
    are_equal: Callable[[Node, Node], bool],
    cast_to_goal: Callable[[Checkpoint], Checkpoint],
) -> Checkpoint:
    """Put the means in `result`, one of the models, each rounded once, to its final dtype."""
    mean = cache(mean_of)  # Tied weights stay one node.
    terms: dict[str, tuple[tuple[Node, ...], tuple[int, ...]]] = {}
    contents: dict[str, Node] = {}
    for name, tensor in counted_tensors(result).items():
        parts = [model.entries[name].tensor for model in models]
        if tensor.dtype in CASTABLE:
            counted = tuple(compress(parts, shares))
            terms[name] = counted, tuple(filter(None, shares))
            contents[name] = mean(*terms[name], _widest({part.dtype for part in counted}))
        else:
            _require_no_mean(name, parts, are_equal)
            contents[name] = parts[-1]
    final = cast_to_goal(_with_contents(result, contents)).entries
    contents |= {name: mean(*own, final[name].tensor.dtype) for name, own in terms.items()}
    return _with_contents(result, contents)


def _with_contents(model: Checkpoint, contents: Mapping[str, Node]) -> Checkpoint:
    return model.with_entries(
        entry._replace(content=contents[name], shards=()) if name in contents else entry
        for name, entry in model.entries.items()
    )


def _widest(dtypes: set[DType]) -> DType:
    """Choose a dtype that holds all of them. Neither type of 16 bits holds the other."""
    widest = max(dtypes, key=lambda dtype: dtype.itemsize)
    return FLOAT32 if len(dtypes) > 1 and widest.itemsize == 2 else widest


def _require_no_mean(
    name: str, parts: Sequence[Node], are_equal: Callable[[Node, Node], bool]
) -> None:
    """Let integers pass, and other types only where all sources have the same values."""
    dtype = parts[-1].dtype
    is_integer = dtype.name.startswith(("int", "uint", "bool"))
    if not is_integer and not all(are_equal(part, parts[-1]) for part in parts):
        raise ConversionError(
            f"{name} differs between the sources, but is {dtype}, which reshard does not average. "
            "Leave it out with --exclude."
        )
