"""The two readers of a DCP index, one against the other."""

from reshard._containers.pickles.inert import Record
from reshard._core.spans import Span
from reshard._formats.dcp.index import read_whole_index
from reshard._formats.dcp.index_columns import read_columns
from reshard._storage.reader import MemoryWindow


def window_of(data):
    return MemoryWindow(Span(".metadata", 0, len(data)), memoryview(data))


def columns_agree(data):
    """Whether the index is read into columns. If so, the general reader must give the same."""
    columns = read_columns(window_of(data))
    if columns is not None:
        assert _spelled(columns) == _spelled(read_whole_index(window_of(data)))
    return columns is not None


def _spelled(index):
    keys, attributes = index
    chunks = [(*key[:4], list(map(type, key.path or ())), list(key.chunks)) for key in keys]
    return chunks, _plain(attributes, 6)


def _plain(value, depth):
    if depth and isinstance(value, Record):
        return value.origin, _plain([value.args, value.state, value.items, value.pairs], depth - 1)
    if depth and isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return type(value).__name__, [_plain(item, depth - 1) for item in items]
    return repr(value) if isinstance(value, str | int | float | bytes) else type(value).__name__
