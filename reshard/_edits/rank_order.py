"""Paddle fuses some weights rank by rank, so their columns are in the order of one layout.

Shards show that order only until the tensor is cut anew, so it is noted on opening.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._core.ops import uncast
from reshard._layout.blocks import Block, even_count, ranks_gather_parts

COLUMNS = 1
_ORDERS = "rank orders"
"""In `Checkpoint.extras`: a number of ranks by node, which a new name or a cast leaves valid."""
_GATE_AND_UP = re.compile(r"up_gate_proj|gate_up_")
_FUSED = re.compile(f"{_GATE_AND_UP.pattern}|qkv_proj")
_NUMBER = re.compile(r"\d+")


def rank_order(checkpoint: Checkpoint, tensor: Node) -> int | None:
    """For how many ranks a fused tensor is laid out. None if only its shards can tell."""
    orders: Mapping[Node, int] = checkpoint.extras.get(_ORDERS, {})
    return orders.get(uncast(tensor))


def with_rank_orders(checkpoint: Checkpoint, orders: Mapping[Node, int]) -> Checkpoint:
    if not orders:
        return checkpoint
    added = {uncast(tensor): count for tensor, count in orders.items()}
    known = {**checkpoint.extras.get(_ORDERS, {}), **added}
    return replace(checkpoint, extras={**checkpoint.extras, _ORDERS: known})


def with_stored_orders(checkpoint: Checkpoint, recorded: Mapping[str, int]) -> Checkpoint:
    """`recorded` is what `orders_to_record` gave the job that wrote the checkpoint."""
    orders: dict[Node, int] = {}
    entries = (e for e in checkpoint.tensors() if recorded or _FUSED.search(e.name))
    for module, members in _by_module(entries).items():
        count = recorded.get(_pattern(module))
        if count is None and _FUSED.search(module) and (matrix := _matrix(members)):
            count = order_for([Block(shard.box, (shard.rank,)) for shard in matrix.shards])
        if count is not None:
            orders |= {member.tensor: count for member in members}
    return with_rank_orders(checkpoint, orders)


def order_for(blocks: Sequence[Block]) -> int | None:
    """The order in which ranks with these blocks of a matrix need its columns."""
    if ranks_gather_parts(blocks, COLUMNS):
        return 1
    return even_count((block.box for block in blocks), COLUMNS)


def misordered(checkpoint: Checkpoint, needed: Callable[[Entry], int | None]) -> str | None:
    """A warning, if any weight of gate and up is in another order than the one that is needed."""
    if _ORDERS not in checkpoint.extras:
        return None
    wrong = {
        weight.name: order
        for weight in checkpoint.of_kind(Kind.WEIGHT)
        if len(weight.tensor.shape) == 2 and _GATE_AND_UP.search(weight.name)
        if (order := rank_order(checkpoint, weight.tensor)) and order != needed(weight)
    }
    if not wrong:
        return None
    advice = "--names paddle" if checkpoint.config else "--config with --names paddle"
    return (
        f"The columns of {some_of(wrong, 1)} stay in the order of the source's ranks, which suits "
        f"only a tensor parallelism of {next(iter(wrong.values()))}. {advice}, or a fused_ffn "
        "rule, reorders them."
    )


def orders_to_record(
    checkpoint: Checkpoint, boxes: Callable[[Entry], Iterable[Box]]
) -> dict[str, int]:
    """The orders that would not show in shards with these boxes, by patterns of module names."""
    if _ORDERS not in checkpoint.extras:
        return {}
    orders: dict[str, int] = {}
    hidden = set()
    fused = (e for e in checkpoint.tensors() if rank_order(checkpoint, e.tensor) is not None)
    for module, members in _by_module(fused).items():
        count, matrix = rank_order(checkpoint, members[0].tensor) or 1, _matrix(members)
        if orders.setdefault(_pattern(module), count) != count:
            raise ConversionError(
                f"{module} is fused for {count} ranks, but the same module of another layer for "
                f"{orders[_pattern(module)]}. Pass --config with --names paddle to reorder them."
            )
        if count != (even_count(boxes(matrix), COLUMNS) if matrix else 1):
            hidden.add(_pattern(module))
    return {pattern: orders[pattern] for pattern in sorted(hidden)}


def _by_module(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """A weight and its bias, with all that follows them."""
    modules: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.tensor.box.volume > 1:
            name = entry.parameter or entry.name
            modules.setdefault(name.removesuffix(".weight").removesuffix(".bias"), []).append(entry)
    return modules


def _matrix(members: Iterable[Entry]) -> Entry | None:
    return next((entry for entry in members if len(entry.tensor.shape) == 2), None)


def _pattern(module: str) -> str:
    return _NUMBER.sub("*", module)
