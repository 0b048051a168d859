"""Paddle fuses some weights rank by rank, so their columns are in the order of one layout.

Shards show that order only until the tensor is cut anew, so it is noted on opening.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import some_of
from reshard._core.facts import RankOrder
from reshard._core.graph import Cast, Node, Permute
from reshard._layout.blocks import Block, even_count, ranks_gather_parts

COLUMNS = 1
_GATE_AND_UP = Regex(r"up_gate_proj|gate_up_")
_FUSED = Regex(f"{_GATE_AND_UP.pattern}|qkv_proj")
_ALSO_TORCHS = Regex(r"gate_up_proj|qkv_proj")
_NUMBER = Regex(r"\d+")


def rank_order(checkpoint: Checkpoint, tensor: Node) -> RankOrder | None:
    """Say for how many ranks a fused tensor is laid out. None if only its shards can tell."""
    orders = checkpoint.model.rank_orders
    base, is_transposed = _base_of(tensor)
    return _turn(orders[base], is_transposed) if base in orders else None


def with_rank_orders(checkpoint: Checkpoint, orders: Mapping[Node, RankOrder]) -> Checkpoint:
    if not orders:
        return checkpoint
    known = dict(checkpoint.model.rank_orders)
    for tensor, order in orders.items():
        base, is_transposed = _base_of(tensor)
        known[base] = _turn(order, is_transposed)
    return checkpoint.with_model(rank_orders=known)


def with_stored_orders(checkpoint: Checkpoint, recorded: Mapping[str, RankOrder]) -> Checkpoint:
    """Note the orders that the shards show, or that `orders_to_record` gave the writing job."""
    orders: dict[Node, RankOrder] = {}
    entries = (e for e in checkpoint.tensors() if recorded or _FUSED.search(e.name))
    for module, members in _by_module(entries).items():
        order = recorded.get(module) or recorded.get(_pattern(module))
        if order is None and (matrix := _matrix_from_paddle(module, members)):
            ranks = order_for([Block(shard.box, (shard.rank,)) for shard in matrix.shards])
            order = RankOrder(ranks) if ranks else None
        if order is not None:
            orders |= {member.tensor: order for member in members}
    return with_rank_orders(checkpoint, orders)


def order_for(blocks: Sequence[Block]) -> int | None:
    """Return the order in which ranks with these blocks of a matrix need its columns."""
    if ranks_gather_parts(blocks, COLUMNS):
        return 1
    return even_count((block.box for block in blocks), COLUMNS)


def order_warning(checkpoint: Checkpoint, needed: Callable[[Entry], int | None]) -> str | None:
    """Return a warning if any weight of gate and up is in another order than its columns need."""
    if not checkpoint.model.rank_orders:
        return None
    wrong = {
        weight.name: order.ranks
        for weight in checkpoint.of_kind(Kind.WEIGHT)
        if len(weight.tensor.shape) == 2 and _GATE_AND_UP.search(weight.name)
        if (order := rank_order(checkpoint, weight.tensor))
        if order.ranks != (needed(weight) if order.axis == COLUMNS else 1)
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
) -> dict[str, RankOrder]:
    """Find the orders that names, and shards with these boxes, would not show.

    A key is a module's name, with `*` for its numbers if all such modules are alike.
    """
    if not checkpoint.model.rank_orders:
        return {}
    alike: dict[str, dict[str, RankOrder]] = {}
    hidden = set()
    fused = (entry for entry in checkpoint.tensors() if rank_order(checkpoint, entry.tensor))
    for module, members in _by_module(fused).items():
        order = rank_order(checkpoint, (_matrix(members) or members[0]).tensor)
        assert order is not None
        alike.setdefault(_pattern(module), {})[module] = order
        matrix = _matrix_from_paddle(module, members)
        if matrix is None or order != (even_count(boxes(matrix), COLUMNS), COLUMNS):
            hidden.add(_pattern(module))
    modules = _by_module(checkpoint.tensors()) if hidden else ()
    counts = Counter(map(_pattern, modules))
    recorded: dict[str, RankOrder] = {}
    for pattern in sorted(hidden):
        orders = alike[pattern]
        is_uniform = len(orders) == counts[pattern] and len(set(orders.values())) == 1
        recorded |= {pattern: next(iter(orders.values()))} if is_uniform else orders
    return recorded


def _by_module(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Group each weight with its bias, and with all that is attached to them."""
    modules: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.tensor.box.volume > 1:
            name = entry.parameter or entry.name
            modules.setdefault(name.removesuffix(".weight").removesuffix(".bias"), []).append(entry)
    return modules


def _matrix(members: Iterable[Entry]) -> Entry | None:
    return next((entry for entry in members if len(entry.tensor.shape) == 2), None)


def _matrix_from_paddle(module: str, members: Iterable[Entry]) -> Entry | None:
    """Return the matrix if Paddle seems to have fused it. Under the same names, torch's is tall."""
    matrix = _matrix(members)
    if matrix is None or not _FUSED.search(module):
        return None
    rows, columns = matrix.tensor.shape
    return None if _ALSO_TORCHS.search(module) and rows >= columns else matrix


def _pattern(module: str) -> str:
    return _NUMBER.sub("*", module)


def _base_of(tensor: Node) -> tuple[Node, bool]:
    """Return the node under any casts and transposes, and whether those leave it transposed."""
    is_transposed = False
    while isinstance(tensor, Cast) or (isinstance(tensor, Permute) and len(tensor.shape) == 2):
        is_transposed ^= isinstance(tensor, Permute)
        tensor = tensor.inner
    return tensor, is_transposed


def _turn(order: RankOrder, is_transposed: bool) -> RankOrder:
    return order._replace(axis=1 - order.axis) if is_transposed else order
