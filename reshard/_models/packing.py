"""Between a stored tensor and the roles that it holds."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard._core import ops
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._models.model import Model
from reshard._models.name_maps import Match
from reshard._models.name_rules import Order
from reshard._models.roles import MODULES, ROTATED, SCALES, Role


class Packing(NamedTuple):
    """All that decides the order of a stored tensor's elements."""

    match: Match
    ranks: int = 1
    """For `Order.BY_RANK`."""
    reorders_rotary: bool = False
    """Whether rotary pairs lie otherwise than in the family's own order."""
    rows: int | None = None
    """Of a vocabulary, with its padding."""

    def is_like(self, other: "Packing") -> bool:
        return self[1:] == other[1:] and self.match.spelling.packing == other.match.spelling.packing


def unpacked(tensor: Node, packing: Packing, model: Model) -> list[tuple[Role, Node]]:
    match = packing.match
    if not match.spelling.stacked:
        return list(zip(match.roles(), _parts(tensor, packing, model), strict=True))
    return [
        pair
        for expert in range(tensor.shape[0])
        for pair in zip(
            match.roles(expert), _parts(ops.select(tensor, expert), packing, model), strict=True
        )
    ]


def packed(parts: Sequence[Node], packing: Packing, model: Model) -> Node:
    """`parts` has each module in turn, and that for each expert if they are stacked."""
    if not packing.match.spelling.stacked:
        return _fused(parts, packing, model)
    step = len(packing.match.spelling.modules)
    return ops.stack(
        [_fused(parts[at : at + step], packing, model) for at in range(0, len(parts), step)]
    )


def part_lengths(match: Match, rows: int, model: Model) -> list[int]:
    """Of the modules in a fused tensor. Scales have fewer rows than their weights."""
    modules = match.spelling.modules
    if len({MODULES[module].rows for module in modules}) == 1:
        lengths = [rows // len(modules)] * len(modules)
    else:
        whole = [model.size(module, 0).length or 0 for module in modules]
        block = model.scale_block[0] if model.scale_block and rows != sum(whole) else 1
        lengths = [-(-length // block) for length in whole]
    if sum(lengths) != rows:
        raise ConversionError(
            f"its {rows} rows are not those of {', '.join(modules)} in the {model}."
        )
    return lengths


def _parts(tensor: Node, packing: Packing, model: Model) -> list[Node]:
    match, spelling = packing.match, packing.match.spelling
    if spelling.as_row:
        tensor = ops.select(tensor, 0)
    if spelling.transposed:
        tensor = ops.transpose(tensor)
    if packing.rows is not None:
        tensor = ops.with_rows(tensor, model.vocab)
    parts = [tensor]
    if len(spelling.modules) > 1:
        _require_rows(tensor, match)
        lengths = part_lengths(match, tensor.shape[0], model)
        parts = ops.unweave(tensor, lengths, 0, _rounds(packing, model))
    return _rotated(parts, packing, model, to_neighbours=model.family.rotates_neighbours)


def _fused(parts: Sequence[Node], packing: Packing, model: Model) -> Node:
    match, spelling = packing.match, packing.match.spelling
    parts = _rotated(parts, packing, model, to_neighbours=not model.family.rotates_neighbours)
    tensor = parts[0]
    if len(parts) > 1:
        _require_rows(tensor, match)
        _require_whole_blocks(parts, match, model)
        tensor = ops.weave(parts, 0, _rounds(packing, model))
    if packing.rows is not None:
        tensor = ops.with_rows(tensor, packing.rows)
    if spelling.transposed:
        tensor = ops.transpose(tensor)
    return ops.stack([tensor]) if spelling.as_row else tensor


def _rounds(packing: Packing, model: Model) -> int:
    return model.kv_heads if packing.match.spelling.order is Order.BY_KV_HEAD else packing.ranks


def _rotated(
    parts: Sequence[Node], packing: Packing, model: Model, to_neighbours: bool
) -> list[Node]:
    if not packing.reorders_rotary:
        return list(parts)
    half = (model.sizes["head"].length or 0) // 2
    pairs = (2, half) if to_neighbours else (half, 2)

    def reordered(tensor: Node) -> Node:
        rows, *rest = tensor.shape
        heads = ops.reshape(tensor, (rows // max(2 * half, 1), *pairs, *rest))
        return ops.reshape(ops.permute(heads, (0, 2, 1, *range(3, 3 + len(rest)))), tensor.shape)

    modules = packing.match.spelling.modules
    return [reordered(p) if m in ROTATED else p for p, m in zip(parts, modules, strict=True)]


def _require_rows(tensor: Node, match: Match) -> None:
    if not tensor.shape or (match.parameter in SCALES and len(tensor.shape) < 2):
        raise ConversionError(
            "a scale for a whole tensor cannot be fused or taken apart. Pass --dequantize."
        )


def _require_whole_blocks(parts: Sequence[Node], match: Match, model: Model) -> None:
    if match.parameter in SCALES:
        for part, module in zip(parts[:-1], match.spelling.modules, strict=False):
            rows = model.size(module, 0).length or 0
            block = model.scale_block[0] if model.scale_block else rows // max(part.shape[0], 1)
            if rows not in (part.shape[0], part.shape[0] * block):
                raise ConversionError(
                    f"fusing after row {rows} would cut through an FP8 scale block of {block} "
                    "rows. Pass --dequantize."
                )
