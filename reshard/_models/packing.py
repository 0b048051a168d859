"""Between a stored tensor and the roles that it holds."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from reshard._core import ops
from reshard._core.arithmetic.joining import in_one_dtype
from reshard._core.errors import DEQUANTIZE, ConversionError
from reshard._core.graph import Node
from reshard._edits.quantization import SCALES
from reshard._models.model import Model
from reshard._models.name_maps import Match
from reshard._models.name_rules import Order
from reshard._models.roles import Role


class Packing(NamedTuple):
    """All that decides the order of a stored tensor's elements."""

    match: Match
    ranks: int = 1
    """The ranks of `Order.BY_RANK`."""
    reorders_rotary: bool = False
    """Whether rotary pairs lie otherwise than in the family's own order."""
    rows: int | None = None
    """The rows of a vocabulary, with its padding."""

    def is_like(self, other: "Packing") -> bool:
        return self[1:] == other[1:] and self.match.rule.packing == other.match.rule.packing


def unpack(tensor: Node, packing: Packing, model: Model) -> list[tuple[Role, Node]]:
    match = packing.match
    if not match.rule.stacked:
        return list(zip(match.roles(), _split(tensor, packing, model), strict=True))
    pairs: list[tuple[Role, Node]] = []
    for expert in range(tensor.shape[0]):
        parts = _split(ops.select(tensor, expert), packing, model)
        pairs += zip(match.roles(expert), parts, strict=True)
    return pairs


def pack(parts: Sequence[Node], packing: Packing, model: Model) -> Node:
    """Make the stored tensor from each module in turn, and that for each expert if stacked."""
    if not packing.match.rule.stacked:
        return _fuse(parts, packing, model)
    step = len(packing.match.rule.modules)
    return ops.stack(
        [_fuse(parts[at : at + step], packing, model) for at in range(0, len(parts), step)]
    )


def part_lengths(match: Match, rows: int, model: Model) -> list[int]:
    """Return the rows of each module in a fused tensor. Scales have fewer than their weights."""
    modules = match.rule.modules
    if len({model.modules[module].shape[0].text for module in modules}) == 1:
        lengths = [rows // len(modules)] * len(modules)
    else:
        whole = [model.shapes[module][0] or 0 for module in modules]
        block = model.scale_block[0] if model.scale_block and rows != sum(whole) else 1
        lengths = [-(-length // block) for length in whole]
    if sum(lengths) != rows:
        raise ConversionError(
            f"its {rows} rows are not those of {', '.join(modules)} in the {model}."
        )
    return lengths


def section_lengths(match: Match, rows: int, model: Model) -> list[int]:
    """Return the rows of each part of a fused tensor, where interleaved modules are one part."""
    lengths = iter(part_lengths(match, rows, model))
    return [sum(islice(lengths, len(section))) for section in match.rule.parts]


def _split(tensor: Node, packing: Packing, model: Model) -> list[Node]:
    match, rule = packing.match, packing.match.rule
    if rule.minus_exp:
        from reshard._core.arithmetic.decays import LogOfMinus

        tensor = LogOfMinus(tensor)
    if rule.as_row:
        tensor = ops.select(tensor, 0)
    if rule.transposed:
        tensor = ops.transpose(tensor)
    if rule.order is Order.ON_AXIS and len(shape := tensor.shape) > 1:
        tensor = ops.reshape(tensor, (shape[0] * shape[1], *shape[2:]))
    if packing.rows is not None:
        tensor = ops.with_rows(tensor, model.vocab)
    parts = [tensor]
    if len(rule.modules) > 1:
        _require_rows(tensor, match)
        parts = _unweave(tensor, packing, model)
    return _rotate(parts, packing, model, to_neighbours=model.rotates_neighbours)


def _fuse(parts: Sequence[Node], packing: Packing, model: Model) -> Node:
    match, rule = packing.match, packing.match.rule
    parts = in_one_dtype(parts)
    parts = _rotate(parts, packing, model, to_neighbours=not model.rotates_neighbours)
    if rule.order is Order.ON_AXIS:
        return ops.stack(parts)
    tensor = parts[0]
    if len(parts) > 1:
        _require_rows(tensor, match)
        _require_whole_blocks(parts, match, model)
        tensor = _weave(parts, packing, model)
    if rule.minus_exp:
        from reshard._core.arithmetic.decays import MinusExp

        tensor = MinusExp(tensor)
    if packing.rows is not None:
        tensor = ops.with_rows(tensor, packing.rows)
    if rule.transposed:
        tensor = ops.transpose(tensor)
    return ops.stack([tensor]) if rule.as_row else tensor


def _weave(parts: Sequence[Node], packing: Packing, model: Model) -> Node:
    rest = iter(parts)
    sections = [
        ops.weave(list(islice(rest, len(section))), 0, _units_in(section, model))
        for section in packing.match.rule.parts
    ]
    return ops.weave(sections, 0, _rounds(packing, sections[0].shape[0], model))


def _unweave(tensor: Node, packing: Packing, model: Model) -> list[Node]:
    match, rows, parts = packing.match, tensor.shape[0], list[Node]()
    lengths = iter(part_lengths(match, rows, model))
    sections = section_lengths(match, rows, model)
    wholes = ops.unweave(tensor, sections, 0, _rounds(packing, sections[0], model))
    for whole, section in zip(wholes, match.rule.parts, strict=True):
        own = list(islice(lengths, len(section)))
        parts += ops.unweave(whole, own, 0, _units_in(section, model))
    return parts


def _units_in(modules: Sequence[str], model: Model) -> int:
    """Count the turns of modules that are interleaved unit by unit."""
    units = model.units_of(modules) if len(modules) > 1 else ()
    return min(map(model.known_size, units), default=1)


def _rounds(packing: Packing, rows: int, model: Model) -> int:
    """Count the turns that the parts of a fused tensor take. The first has `rows`."""
    rule = packing.match.rule
    if rule.order is Order.BY_ROW:
        return rows
    if rule.order is not Order.BY_UNIT:
        return packing.ranks
    return _units_in(rule.modules, model)


def _rotate(
    parts: Sequence[Node], packing: Packing, model: Model, to_neighbours: bool
) -> list[Node]:
    if not packing.reorders_rotary:
        return list(parts)
    return [
        _with_pairs(part, *model.rotary_rows(name), to_neighbours)
        if model.modules[name].rotary
        else part
        for part, name in zip(parts, packing.match.rule.modules, strict=True)
    ]


def _with_pairs(tensor: Node, head: int, start: int, count: int, as_neighbours: bool) -> Node:
    """Reorder `count` rows from `start` in each head."""
    rows, *rest = tensor.shape
    heads = ops.reshape(tensor, (rows // head, head, *rest))
    before, turned, after = (
        ops.narrow(heads, 1, first, stop - first)
        for first, stop in pairwise((0, start, start + count, head))
    )
    pairs = (2, count // 2) if as_neighbours else (count // 2, 2)
    grid = ops.reshape(turned, (rows // head, *pairs, *rest))
    turned = ops.reshape(ops.permute(grid, (0, 2, 1, *range(3, 3 + len(rest)))), turned.shape)
    runs = [run for run in (before, turned, after) if run.shape[1]]
    return ops.reshape(ops.concat(runs, 1), tensor.shape)


def _require_rows(tensor: Node, match: Match) -> None:
    if not tensor.shape or (match.parameter in SCALES and len(tensor.shape) < 2):
        raise ConversionError(
            "a scale for a whole tensor cannot be fused or taken apart.", hint=DEQUANTIZE
        )


def _require_whole_blocks(parts: Sequence[Node], match: Match, model: Model) -> None:
    if match.parameter in SCALES:
        for part, module in zip(parts[:-1], match.rule.modules, strict=False):
            rows = model.shapes[module][0] or 0
            block = model.scale_block[0] if model.scale_block else rows // max(part.shape[0], 1)
            if rows not in (part.shape[0], part.shape[0] * block):
                raise ConversionError(
                    f"fusing after row {rows} would cut through an FP8 scale block of {block} "
                    "rows.",
                    hint=DEQUANTIZE,
                )
