"""Whether each rank's own file holds quantized weights with the scales that belong to them."""

from collections.abc import Callable, Sequence
from fractions import Fraction

from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import ConversionError
from reshard._core.graph import is_damaged
from reshard._edits.companions import or_dequantize
from reshard._edits.fp8_blocks import block_length, stated_block
from reshard._edits.quantization import QuantizedWeight, known, quantized_weights
from reshard._layout.blocks import Block

_Blocks = Callable[[Entry], Sequence[Block]]
_Ranges = list[tuple[Fraction, Fraction]]


def require_cut_alike(checkpoint: Checkpoint, blocks: _Blocks) -> None:
    """Refuse cuts after which a rank has codes without their own companions."""
    for weight in quantized_weights(checkpoint).values():
        codes = checkpoint.entries[weight.codes]
        if _is_cut(codes, blocks) and not weight.method.can_be_cut:
            raise ConversionError(
                f"{weight}, so a rank could not use a part of it. Leave it whole in the layout, "
                "or pass --to dcp with --fsdp, which joins the parts on loading."
            )
        for name in weight.companions:
            if not _are_alike(checkpoint, weight, checkpoint.entries[name], blocks):
                raise ConversionError(
                    f"{weight}, and ranks would hold it without their own part of {name}. Cut and "
                    "place the two alike with --layout, between blocks that share a scale, or "
                    f"pass --to dcp with --fsdp{or_dequantize(weight)}."
                )


def require_joined_alike(checkpoint: Checkpoint, blocks: _Blocks) -> None:
    """Refuse rank files whose codes are joined, while a companion is not, or cannot be."""
    for weight in quantized_weights(checkpoint).values():
        codes = checkpoint.entries[weight.codes]
        if not _is_cut(codes, blocks):
            continue
        for entry in (checkpoint.entries[name] for name in weight.companions):
            is_joined, is_single = _is_cut(entry, blocks), entry.tensor.box.volume == 1
            if is_single and not is_damaged(entry.tensor):
                continue
            if is_joined:
                is_own = _is_repeated(entry, codes, blocks)
            else:
                is_own = is_single or not weight.method.can_be_cut
            if is_own:
                raise ConversionError(
                    f"{weight} on each rank, with its own {entry.name}, so the parts cannot be "
                    "joined. Merge the ranks' files from before they were quantized."
                )
            if not (
                _has_same_cuts(codes, entry, blocks)
                if is_joined
                else _are_alike(checkpoint, weight, entry, blocks)
            ):
                raise ConversionError(
                    f"{weight}, and the layout does not join {entry.name} in the same way. Give "
                    "the two the same split there."
                )


def _is_cut(entry: Entry, blocks: _Blocks) -> bool:
    return any(block.box != entry.tensor.box for block in blocks(entry))


def _is_repeated(part: Entry, codes: Entry, blocks: _Blocks) -> bool:
    """Whether a joined companion is each rank's own table, or its one scale for all its codes."""
    shape = part.tensor.shape
    length: int | None = known()["lengths"].get(part.name.rpartition(".")[2])
    if length is not None:
        return part.tensor.box.volume > length
    is_one_each = len(shape) == 1 and all(box.volume == 1 for box, _ in blocks(part))
    return is_one_each and len(codes.tensor.shape) > 1 and shape[0] not in codes.tensor.shape


def _has_same_cuts(codes: Entry, part: Entry, blocks: _Blocks) -> bool:
    """Whether both are joined along the same axes. FSDP's cuts need not follow the blocks."""
    one, other = (
        {axis for box, _ in blocks(own) for axis, start in enumerate(box.offset) if start}
        for own in (codes, part)
    )
    return len(codes.tensor.shape) != len(part.tensor.shape) or other <= one


def _are_alike(
    checkpoint: Checkpoint, weight: QuantizedWeight, part: Entry, blocks: _Blocks
) -> bool:
    codes = checkpoint.entries[weight.codes]
    shape, counts = codes.tensor.shape, part.tensor.shape
    # An index of groups counts from the whole weight's first group.
    is_index = len(counts) == 1 and part.tensor.dtype not in CASTABLE
    if _is_cut(part, blocks) and (is_index or not _is_cut(codes, blocks)):
        return False
    stated = [None] * len(shape) + list(stated_block(checkpoint) if not weight.is_packed else ())
    for axis, length in enumerate(shape):
        count = counts[axis] if axis < len(counts) else 1
        span = _span(weight, length, count, stated[axis - len(shape)])
        own = _ranges(codes, axis, Fraction(1), length, blocks)
        theirs = _ranges(part, axis if count > 1 else None, span, length, blocks)
        if not own.keys() <= theirs.keys() or (count > 1 and any(own[r] != theirs[r] for r in own)):
            return False
    return True


def _span(weight: QuantizedWeight, length: int, count: int, stated: int | None) -> Fraction:
    """Give the number of codes along an axis that share one of a companion's `count` elements."""
    block = block_length(length, count, stated) if weight.is_fp8 and 1 < count < length else None
    return Fraction(block) if block else Fraction(length, count or 1)


def _ranges(
    entry: Entry, axis: int | None, span: Fraction, length: int, blocks: _Blocks
) -> dict[int, _Ranges]:
    """Give what each rank holds along an axis, counted in the `span` codes of each element."""
    found: dict[int, _Ranges] = {}
    for box, ranks in blocks(entry):
        for rank in ranks if box.volume else ():
            held = found.setdefault(rank, [])
            if axis is not None:
                held.append((box.offset[axis] * span, min(box.stop[axis] * span, Fraction(length))))
    return {rank: sorted(set(held)) for rank, held in found.items()}
