"""The shards of an index that was read into columns."""

from collections.abc import Callable

from reshard._core.columns import ChunkColumns, LazyParts
from reshard._core.shards import LazyShards
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.dcp.chunks import ChunkUnpacker
from reshard._formats.dcp.index import Described
from reshard._formats.dcp.index_columns import Rows


class PlainChunks:
    """Checks all chunks against their files at once. Most are plain: zips that lie within them."""

    def __init__(
        self,
        first: Described,
        source_files: SourceFiles,
        prefix: str,
        rank_of: Callable[[str], int],
        unpacker: ChunkUnpacker,
    ) -> None:
        assert isinstance(first.chunks, Rows)
        table = first.chunks.table
        names = [prefix + name for name in table.names]
        found = {number: source_files.find(names[number]) for number in table.used_files()}
        paths, ranks = {n: path for n, (path, _) in found.items()}, list(map(rank_of, names))
        self._columns = ChunkColumns(
            table.files,
            table.offsets,
            table.lengths,
            names,
            paths,
            ranks,
            unpacker.unpack,
            unpacker.framing,
        )
        self._is_plain = table.plain_keys({n: size for n, (_, size) in found.items() if size})
        self._starts, self._longest = table.starts.tolist(), table.longest_chunks()

    def shards(self, key: Described) -> LazyShards | None:
        """Return the shards of a tensor that has several chunks, all plain."""
        rows = key.chunks
        assert isinstance(rows, Rows)
        if key.dtype is None or len(rows.boxes) < 2 or not self._is_plain[rows.number]:
            return None
        start, longest = self._starts[rows.number], self._longest[rows.number]
        return LazyShards(LazyParts(self._columns, start, key.dtype, rows.boxes, longest))
