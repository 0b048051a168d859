"""The mean of several models that have the same names and shapes."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from math import gcd, lcm
from numbers import Real

from reshard._core import ops
from reshard._core.arithmetic.means import Mean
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
    ratios = list(map(_parse_weight, [listed] if isinstance(listed, Real) else listed))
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
        ratio = Fraction(str(weight))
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


def require_alike(model: Checkpoint, other: Checkpoint) -> None:
    """Refuse two models that differ in names, in shapes, or in which tensors are floats."""
    ours, theirs = model.weight_shapes(), other.weight_shapes()
    sides = (model, ours, theirs), (other, theirs, ours)
    only = [(side, [name for name in own if name not in rest]) for side, own, rest in sides]
    if found := [f"only {side.path} has {some_of(names)}" for side, names in only if names]:
        raise ConversionError(
            f"The sources differ in names: {', and '.join(found)}.",
            hint=_how_to_match_names(model),
        )
    if misshapen := [name for name in ours if ours[name] != theirs[name]]:
        name, *more = misshapen
        raise ConversionError(
            f"The sources differ in shapes: {name} is {list(theirs[name])} in {other.path}, but "
            f"{list(ours[name])} in {model.path}." + (f" So do {some_of(more)}." if more else "")
        )
    for name in ours:
        one, another = model.entries[name].tensor.dtype, other.entries[name].tensor.dtype
        if (one in CASTABLE) != (another in CASTABLE):
            raise ConversionError(
                f"The sources differ in dtypes: {name} is {another} in {other.path}, but {one} in "
                f"{model.path}. Leave it out with --exclude."
            )


def _how_to_match_names(model: Checkpoint) -> str:
    if model.config is None:
        return "If they are one model, its --config gives them the same names."
    return "--exclude leaves tensors out."


def average(
    models: Sequence[Checkpoint],
    shares: Sequence[int],
    result: Checkpoint,
    are_equal: Callable[[Node, Node], bool],
) -> Checkpoint:
    """Put the means in `result`, one of the models, each in the widest dtype that it has."""
    entries = dict(result.entries)
    means: dict[tuple[Node, ...], Node] = {}  # Tied weights stay one node.
    for weight in result.of_kind(Kind.WEIGHT):
        parts = tuple(model.entries[weight.name].tensor for model in models)
        if weight.tensor.dtype not in CASTABLE:
            _require_no_mean(weight.name, parts, are_equal)
            means[parts] = parts[-1]
        elif parts not in means:
            means[parts] = _mean(parts, shares)
        entries[weight.name] = weight._replace(content=means[parts], shards=())
    return result.with_entries(entries.values())


def _mean(parts: Sequence[Node], shares: Sequence[int]) -> Node:
    counted = [(part, share) for part, share in zip(parts, shares, strict=True) if share]
    mean = Mean(*zip(*counted, strict=True)) if len(counted) > 1 else counted[0][0]
    return ops.cast(mean, _widest({part.dtype for part, _ in counted}))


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


def rounded_once(model: Checkpoint, cast: Checkpoint) -> Checkpoint:
    """Take each mean straight to the dtype that it has in `cast`."""
    entries = dict(model.entries)
    rounded: dict[tuple[Node, DType], Node] = {}
    for weight in model.of_kind(Kind.WEIGHT):
        if isinstance(mean := ops.uncast(weight.tensor), Mean):
            dtype = cast.entries[weight.name].tensor.dtype
            content = rounded.setdefault((mean, dtype), ops.cast(mean, dtype))
            entries[weight.name] = weight._replace(content=content)
    return model.with_entries(entries.values())
