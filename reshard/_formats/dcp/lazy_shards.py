"""The shards of an index that was read into columns."""

from collections.abc import Callable, Iterator

from reshard._core.dtypes import DType
from reshard._core.graph import LazyView, Node, View
from reshard._core.shards import LazyShards, Shard
from reshard._core.spans import Span, Window
from reshard._formats.common.source_files import SourceFiles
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
        unpack: Callable[[LazyView, Window], View],
    ) -> None:
        assert isinstance(first.chunks, Rows)
        table, self.unpack = first.chunks.table, unpack
        self.files = [prefix + name for name in table.names]
        self.ranks = list(map(rank_of, self.files))
        found = {number: source_files.find(self.files[number]) for number in table.used_files()}
        self.paths = {number: path for number, (path, _) in found.items()}
        self._is_plain = table.plain_keys({n: size for n, (_, size) in found.items() if size})

    def shards(self, key: Described) -> LazyShards | None:
        """Return the shards of a tensor whose chunks are all plain."""
        rows = key.chunks
        assert isinstance(rows, Rows)
        is_lazy = len(rows) > 1 and self._is_plain[rows.number]
        return _Shards(self, rows, key.dtype) if is_lazy and key.dtype else None


class _Shards(LazyShards):
    __slots__ = ("_chunks", "_rows")

    def __init__(self, chunks: PlainChunks, rows: Rows, dtype: DType) -> None:
        self._chunks, self._rows, self.dtype, self.boxes = chunks, rows, dtype, rows.boxes

    def made(self) -> Iterator[Shard]:
        files, ranks, rows = self._chunks.files, self._chunks.ranks, self._rows
        for box, file, data in zip(
            self.boxes, rows.column(rows.table.files), self.parts(), strict=True
        ):
            yield Shard(box, files[file], ranks[file], data)

    def ranks(self) -> list[int]:
        return list(map(self._chunks.ranks.__getitem__, self._rows.column(self._rows.table.files)))

    def parts(self) -> Iterator[Node]:
        rows, dtype, paths, unpack = self._rows, self.dtype, self._chunks.paths, self._chunks.unpack
        columns = map(rows.column, rows.table[1:4])
        for (_, shape), file, offset, length in zip(self.boxes, *columns, strict=True):
            yield LazyView(dtype, shape, Span(paths[file], offset, length), unpack)
