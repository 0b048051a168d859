"""Comparing two tensors, and writing their difference as one zstd frame."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import zstandard

from reshard._core.graph import Node
from reshard._core.sizes import KIB
from reshard._delta.checksums import Hashers
from reshard._engine.local import Engine
from reshard._engine.threads import Advance
from reshard._kernels.arrays import Array

_STEP = 256 * KIB
_KEPT_CHANGES = 1 << 18

Emit = Callable[[bytes], object]


class Pair(NamedTuple):
    name: str
    old: Node
    new: Node
    old_hashers: Hashers
    new_hashers: Hashers


def encode(encoding: str, pair: Pair, engine: Engine, emit: Emit, advance: Advance) -> None:
    """Hash both tensors, and emit their difference, or nothing if they are equal."""
    (_xor if encoding == "xor" else _overwrite)(pair, engine, emit, advance)


def _xor(pair: Pair, engine: Engine, emit: Emit, advance: Advance) -> None:
    frame = None
    for start, old, new in _steps(pair, engine, advance):
        old ^= new
        if frame is None and old.any():
            frame = _begin_frame(pair.old.nbytes)
            for skipped in range(0, start, _STEP):
                emit(frame.compress(bytes(min(_STEP, start - skipped))))
        if frame is not None:
            emit(frame.compress(old.data))
    if frame is not None:
        emit(frame.flush())


def _overwrite(pair: Pair, engine: Engine, emit: Emit, advance: Advance) -> None:
    """Emit the count, the positions and then the values, so many changes take three passes."""
    count, kept = 0, []
    for change in _changes(pair, engine, advance):
        if (count := count + len(change[0])) <= _KEPT_CHANGES:
            kept.append(change)
    if not count:
        return
    frame = _begin_frame(4 + 5 * count)
    emit(frame.compress(count.to_bytes(4, "little")))
    for part in (0, 1):
        for change in kept if count <= _KEPT_CHANGES else _changes(pair, engine, None):
            emit(frame.compress(change[part].data))
    emit(frame.flush())


def _changes(pair: Pair, engine: Engine, advance: Advance | None) -> Iterator[tuple[Array, Array]]:
    for start, old, new in _steps(pair, engine, advance):
        if len(places := np.flatnonzero(old != new)):
            yield (places + start).astype("<u4"), new[places]


def _steps(
    pair: Pair, engine: Engine, advance: Advance | None
) -> Iterator[tuple[int, Array, Array]]:
    """Yield both tensors piece by piece. The first pass, which has `advance`, also hashes."""
    position = 0
    for _, (old, new) in engine.stream_together(pair.name, (pair.old, pair.new)):
        for start in range(0, len(old), _STEP):
            before, after = old[start : start + _STEP], new[start : start + _STEP]
            if advance is not None:
                pair.old_hashers.update(before)
                pair.new_hashers.update(after)
            yield position + start, np.frombuffer(before, np.uint8), np.frombuffer(after, np.uint8)
        position += len(old)
        if advance is not None:
            advance(len(old))


def _begin_frame(size: int) -> "zstandard.ZstdCompressionObj":
    """Begin a frame with its size in the header, which receivers need."""
    return zstandard.ZstdCompressor(level=1).compressobj(size=size)
