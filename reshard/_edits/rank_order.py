"""Paddle fuses some weights rank by rank, so their columns are in the order of one layout.

Shards show that order only until the tensor is cut anew, so it is noted on opening.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._core.ops import uncast
from reshard._layout.blocks import Block, even_count, ranks_gather_parts

COLUMNS = 1
_ORDERS = "rank orders"
"""In `Checkpoint.extras`: a number of ranks by node, which a new name or a cast leaves valid."""
_FUSED = re.compile(r"up_gate_proj|gate_up_|qkv_proj")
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
            blocks = [Block(shard.box, (shard.rank,)) for shard in matrix.shards]
            is_whole = ranks_gather_parts(blocks, COLUMNS)
            count = 1 if is_whole else even_count((box for box, _ in blocks), COLUMNS)
        if count is not None:
            orders |= {member.tensor: count for member in members}
    return with_rank_orders(checkpoint, orders)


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
