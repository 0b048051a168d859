"""Encoded spans, decoded once into scratch files so that they can be read at any offset."""

import codecs
import io
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress

from reshard._core.errors import CheckpointError
from reshard._core.sizes import KIB, MIB
from reshard._core.spans import Encoded, Span
from reshard._storage.files import explained

_STEP = 256 * KIB
_KEPT_IN_MEMORY = 16 * KIB
_IDLE_BYTES = 256 * MIB
_IDLE_COUNT = 256
_RECENT_ROUNDS = 4

ReadInto = Callable[[Span, int, memoryview], None]


class Decoded:
    """The result of decoding a span. Its scratch file lives as long as this object does."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.content: bytes | str | None = None
        """The bytes themselves, or the path of the file that has them."""
        self.size = self.last_round = 0


class Scratch:
    """The decoded spans that are in use, and a bounded amount of those that were."""

    def __init__(self, read_into: ReadInto) -> None:
        self._read_into = weakref.WeakMethod(read_into)
        self._decoded: dict[Encoded, Decoded] = {}
        self._lock = threading.Lock()
        self._round = 0
        self._threads: set[int] = set()
        self._folder: str | None = None
        self.parent_folder: str | None = None

    def next_round(self) -> None:
        """Mark the start of a unit of work. Spans unused for several of them may go."""
        if self._decoded:
            with self._lock:
                self._round += 1
                self._threads.add(threading.get_ident())
                self._evict()

    def get(self, encoded: Encoded) -> Decoded:
        with self._lock:
            decoded = self._decoded.pop(encoded, None) or Decoded()
            self._decoded[encoded] = decoded
            decoded.last_round = self._round
        with decoded.lock:
            if decoded.content is None:
                self._decode(encoded, decoded)
        return decoded

    def close(self) -> None:
        self._decoded.clear()
        if self._folder is not None:
            import shutil

            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def _evict(self) -> None:
        recent = self._round - _RECENT_ROUNDS * len(self._threads)
        idle = [key for key, decoded in self._decoded.items() if decoded.last_round < recent]
        held = 0
        for count, key in enumerate(reversed(idle)):
            held += self._decoded[key].size
            if held > _IDLE_BYTES or count >= _IDLE_COUNT:
                del self._decoded[key]

    def _decode(self, encoded: Encoded, decoded: Decoded) -> None:
        import tempfile

        read_into = self._read_into()
        assert read_into is not None
        pieces = _decode_checked(encoded, SpanStream(encoded.span, read_into))
        start = b""
        for piece in pieces:
            start += piece
            if len(start) > _KEPT_IN_MEMORY:
                break
        else:
            decoded.content, decoded.size = start, len(start)
            return
        with explained("write scratch data in", self.parent_folder or tempfile.gettempdir()):
            path = self._new_path()
            weakref.finalize(decoded, _discard, path)
            with open(path, "wb") as file:
                file.write(start)
                file.writelines(pieces)
                decoded.content, decoded.size = path, file.tell()

    def _new_path(self) -> str:
        import tempfile

        with self._lock:
            if self._folder is None:
                self._folder = tempfile.mkdtemp(prefix="reshard-scratch-", dir=self.parent_folder)
            return os.path.join(self._folder, os.urandom(8).hex())


def _discard(path: str) -> None:
    if os.path.exists(path):
        # A reader may still have the file open, which would keep its blocks allocated.
        with suppress(OSError):
            os.truncate(path, 0)
        os.unlink(path)


class SpanStream(io.RawIOBase):
    def __init__(self, span: Span, read_into: ReadInto) -> None:
        self._span, self._read_into, self._position = span, read_into, 0

    def read(self, size: int = _STEP) -> bytes:
        buffer = bytearray(min(size, self._span.length - self._position))
        self._read_into(self._span, self._position, memoryview(buffer))
        self._position += len(buffer)
        return bytes(buffer)


def _decode_checked(encoded: Encoded, stream: SpanStream) -> Iterator[bytes]:
    where = f"{encoded.span.file}: the {encoded.codec} data at byte {encoded.span.offset:,}"
    limit = encoded.most if encoded.size is None else encoded.size
    size = 0
    try:
        for piece in _DECODERS[encoded.codec](stream):
            size += len(piece)
            if size > limit:
                raise CheckpointError(f"{where} decodes to more than {limit:,} bytes.")
            yield piece
    except (zlib.error, UnicodeError, ValueError) as cause:
        raise CheckpointError(f"{where} is damaged ({cause}). Copy the file again.") from cause
    if encoded.size is not None and size != encoded.size:
        raise CheckpointError(f"{where} decodes to {size:,} bytes, not {encoded.size:,}.")


def _zstd(stream: SpanStream) -> Iterator[bytes]:
    import zstandard

    try:
        yield from zstandard.ZstdDecompressor().read_to_iter(stream, write_size=_STEP)
    except zstandard.ZstdError as cause:
        raise ValueError(str(cause)) from cause


def _deflate(stream: SpanStream) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (data := inflater.unconsumed_tail or stream.read()):
        yield inflater.decompress(data, _STEP)
    yield inflater.flush()


def _latin1_in_utf8(stream: SpanStream) -> Iterator[bytes]:
    for text in codecs.iterdecode(iter(stream.read, b""), "utf-8"):
        yield text.encode("latin-1")


_DECODERS = {"zstd": _zstd, "deflate": _deflate, "latin1-in-utf8": _latin1_in_utf8}
