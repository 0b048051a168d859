"""Whether two tensors have the same bytes."""

from reshard._api.options import Options
from reshard._core import ops
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._storage.reader import Reader


def are_equal(options: Options, reader: Reader, one: Node, other: Node) -> bool:
    if one is other:
        return True
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    from reshard._engine.local import Engine

    engine = Engine(reader, options.max_memory, options.workers)
    has_rows = bool(one.shape) and one.shape[0] > 1
    starts = [[ops.narrow(tensor, 0, 0, 1) for tensor in (one, other)]] if has_rows else []
    try:
        return all(
            len(set(engine.digests([("a tied weight", tensor) for tensor in pair]))) == 1
            for pair in (*starts, [one, other])
        )
    except ConversionError:  # A cast overflowed.
        return False
