"""Applying one tensor's patch to its bytes as they stream by."""

import numpy as np
import zstandard

from reshard._core.sizes import KIB, MIB
from reshard._core.spans import Span
from reshard._delta.stream import Patch, VersionError
from reshard._kernels.arrays import Array
from reshard._storage.decoding import SpanStream
from reshard._storage.reader import Reader

MEMORY_OF_A_PATCH = 2 * MIB
_STEP = 256 * KIB
_LARGEST_WINDOW = 32 * MIB


class Patcher:
    def __init__(self, name: str, patch: Patch, size: int, reader: Reader) -> None:
        self._name, self._patch, self._size, self._reader = name, patch, size, reader
        self._frame = self._open(patch.frame)
        self._position = 0
        if patch.encoding == "overwrite":
            self._unread = int(self._take(self._frame, 4).view("<u4")[0])
            if self._unread > size:
                raise self._damaged(f"changes {self._unread:,} of its {size:,} bytes")
            self._places: Array = np.empty(0, np.int64)
            self._last_place = -1
            self._values = self._open(patch.frame)  # They follow all the positions.
            for skipped in range(0, 4 + 4 * self._unread, _STEP):
                self._take(self._values, min(_STEP, 4 + 4 * self._unread - skipped))

    def apply(self, band: memoryview) -> None:
        """Patch the next bytes of the tensor in place."""
        data = np.frombuffer(band, np.uint8)
        if self._patch.encoding == "xor":
            for start in range(0, len(data), _STEP):
                part = data[start : start + _STEP]
                part ^= self._take(self._frame, len(part))
        else:
            self._overwrite(data)
        self._position += len(data)

    def finish(self) -> None:
        is_xor = self._patch.encoding == "xor"
        if not is_xor and (self._unread or len(self._places)):
            raise self._damaged(f"changes a byte beyond its {self._size:,}")
        if self._read(self._frame if is_xor else self._values, 1):
            raise self._damaged(f"is longer than its {self._size:,} bytes allow")

    def _overwrite(self, data: Array) -> None:
        stop = self._position + len(data)
        while len(self._places) or self._unread:
            if not len(self._places):
                count = min(self._unread, _STEP // 8)
                self._places = self._take(self._frame, 4 * count).view("<u4").astype(np.int64)
                if self._places[0] <= self._last_place or (np.diff(self._places) <= 0).any():
                    raise self._damaged(
                        "has positions that do not ascend, as when they wrap at 4 GiB"
                    )
                self._unread, self._last_place = self._unread - count, int(self._places[-1])
            inside = int(np.searchsorted(self._places, stop))
            data[self._places[:inside] - self._position] = self._take(self._values, inside)
            self._places = self._places[inside:]
            if len(self._places):
                return

    def _open(self, span: Span) -> zstandard.ZstdDecompressionReader:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        return decompressor.stream_reader(SpanStream(span, self._reader.read_into), read_size=_STEP)

    def _take(self, frame: zstandard.ZstdDecompressionReader, count: int) -> Array:
        content = self._read(frame, count) if count else b""
        if len(content) != count:
            raise self._damaged(f"is too short for its {self._size:,} bytes")
        return np.frombuffer(content, np.uint8)

    def _read(self, frame: zstandard.ZstdDecompressionReader, count: int) -> bytes:
        try:
            return frame.read(count)
        except zstandard.ZstdError as cause:
            raise self._damaged(f"cannot be decompressed ({cause})") from cause

    def _damaged(self, what: str) -> VersionError:
        return VersionError(
            self._patch.version,
            f"{self._patch.frame.file}: the patch of {self._name} {what}. The file is damaged, or "
            "the base is another model.",
        )
