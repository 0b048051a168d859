"""Reading tensors to their ends: for digests, for damage, and for how two of them differ."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from math import inf
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError, ConversionError, Problem
from reshard._core.graph import Node
from reshard._core.grouping import groups_within
from reshard._engine.fill import Region
from reshard._engine.local import Engine
from reshard._engine.memory import aligned, new_buffer
from reshard._engine.threads import Advance, run_all
from reshard._kernels.arrays import Array, bits_view, numpy_dtype
from reshard._kernels.casts import HAVE_SPECIAL_VALUES, has_special_values, rounds_to

_COMPARED_AT_ONCE = 1 << 15
_PAIRS_AT_ONCE = 256


class Finding(NamedTuple):
    digest: str | None = None
    problem: Problem | None = None
    has_special_values: bool = False


def scan(
    engine: Engine, tensors: Sequence[tuple[str, Node]], advance: Advance
) -> dict[Node, Finding]:
    """Read and digest each node once. Damage to one does not stop the others."""
    findings: dict[Node, Finding] = {}

    def digest(tensor: Node, bands: Iterable[memoryview]) -> None:
        hasher, is_special, dtype = xxh3_128(), False, tensor.dtype
        for band in bands:
            hasher.update(band)
            if band and not is_special and dtype in HAVE_SPECIAL_VALUES:
                bits = bits_view(band, dtype.itemsize, (len(band) // dtype.itemsize,))
                is_special = has_special_values(bits, dtype)
            advance(len(band))
        findings[tensor] = Finding(hasher.hexdigest(), None, is_special)

    def read(batch: list[Region]) -> None:
        if len(batch) > 1:
            with suppress(CheckpointError, ConversionError), engine.pool.workspace() as workspace:
                buffer = workspace.band(engine.pool.band)
                engine.filler.fill(batch, buffer, workspace)
                for _, tensor, _, at in batch:
                    digest(tensor, [buffer[at : at + tensor.nbytes]])
                return
        for name, tensor, _, _ in batch:  # One by one, so that damage is known by its tensor.
            try:
                digest(tensor, (band for _, band in engine.stream(name, tensor)))
            except (CheckpointError, ConversionError) as error:
                findings[tensor] = Finding(None, error.problem)

    names = dict(reversed({tensor: name for name, tensor in reversed(tensors)}.items()))
    _read_batches(engine, names, read)
    return findings


def _read_batches(
    engine: Engine, names: Mapping[Node, str], read: Callable[[list[Region]], None]
) -> None:
    # A worker keeps to one tensor, so only those of a few bands are read in a known order.
    most = 2 * engine.pool.band if engine.reader.is_remote else inf
    large = {tensor: name for tensor, name in names.items() if tensor.nbytes > most}
    small = {tensor: name for tensor, name in names.items() if tensor not in large}
    engine.filler.fetch_headers(large)
    run_all(_batches(large, engine.pool.band), read, engine.pool.workers)
    with engine.about_to_fill((tensor, tensor.box) for tensor in small):
        run_all(_batches(small, engine.pool.band), read, engine.pool.workers)


def _batches(names: Mapping[Node, str], room: int) -> Iterator[list[Region]]:
    """Pack small tensors into one band, so that they share their reads."""
    for group in groups_within(room, names, lambda tensor: aligned(tensor.nbytes)):
        starts = accumulate((aligned(tensor.nbytes) for tensor in group), initial=0)
        yield [Region(names[t], t, t.box, at) for t, at in zip(group, starts, strict=False)]


def contents(engine: Engine, tensors: Sequence[tuple[str, Node]]) -> list[bytes]:
    """Read small tensors whole. Neighbours share their reads, and a bucket's run side by side."""
    names = {tensor: name for name, tensor in tensors}
    found: dict[Node, bytes] = {}

    def read(batch: list[Region]) -> None:
        buffer = new_buffer(batch[-1].at + batch[-1].tensor.nbytes)
        with engine.pool.workspace() as workspace:
            engine.filler.fill(batch, buffer, workspace)
        found.update({t: bytes(buffer[at : at + t.nbytes]) for _, t, _, at in batch})

    workers = engine.pool.workers if engine.reader.is_remote else 1
    share = sum(aligned(tensor.nbytes) for tensor in names) // workers + 1
    run_all(_batches(names, min(share, engine.pool.band)), read, workers)
    return [found[tensor] for _, tensor in tensors]


def are_rounded(engine: Engine, pairs: Sequence[tuple[Node, Node]]) -> list[bool]:
    """Tell of each small float32 tensor whether it rounds to the weight that it is paired with."""

    def check(batch: Sequence[tuple[Node, Node]]) -> list[bool]:
        tensors = [tensor for pair in batch for tensor in pair]
        *starts, size = accumulate((aligned(tensor.nbytes) for tensor in tensors), initial=0)
        regions = [Region("a master", t, t.box, at) for t, at in zip(tensors, starts, strict=True)]
        buffer = new_buffer(size)
        with engine.pool.workspace() as workspace:
            engine.filler.fill(regions, buffer, workspace)
        bits = [bits_view(buffer[at:], t.dtype.itemsize, box.shape) for _, t, box, at in regions]
        sides = zip(bits[::2], bits[1::2], batch, strict=True)
        return [rounds_to(master, weight, pair[1].dtype) for master, weight, pair in sides]

    step = min(len(pairs) // engine.pool.workers + 1, _PAIRS_AT_ONCE)
    batches = [pairs[start : start + step] for start in range(0, len(pairs), step)]
    return [verdict for verdicts in engine.map(check, batches) for verdict in verdicts]


def check_remaining_crcs(engine: Engine) -> list[str]:
    """Check every stored CRC of which any byte was read, and return the problems."""
    problems = []
    with engine.pool.workspace() as workspace:
        for span in engine.checksums.unfinished(everything=True):
            try:
                engine.checksums.finish(span, engine.reader, workspace.read)
            except CheckpointError as error:
                problems.append(str(error))
    return problems


def measure_difference(engine: Engine, name: str, one: Node, other: Node) -> tuple[int, float]:
    """Count the elements that differ, by their bits within one dtype, and find the largest gap."""
    elements, largest = 0, 0.0
    for box, bands in engine.stream_together(name, (one, other)):
        bits = bits_view(bands[0], one.dtype.itemsize, (box.volume,))
        other_bits = bits_view(bands[1], other.dtype.itemsize, (box.volume,))
        for start in range(0, box.volume, _COMPARED_AT_ONCE):
            parts = [side[start : start + _COMPARED_AT_ONCE] for side in (bits, other_bits)]
            first, second = _as_numbers(parts[0], one.dtype), _as_numbers(parts[1], other.dtype)
            with np.errstate(all="ignore"):
                wide = np.complex128 if "c" in (first.dtype.kind, second.dtype.kind) else np.float64
                gaps = np.abs(first.astype(wide) - second.astype(wide))
                differs = parts[0] != parts[1] if one.dtype == other.dtype else gaps > 0
            if differs.any():
                elements += int(differs.sum())
                largest = float(np.max([largest, gaps[differs].max()]))
    return elements, largest


def _as_numbers(bits: Array, dtype: DType) -> Array:
    is_pair = "x2" in dtype.name or dtype.name == "complex32"  # numpy has no such types.
    return bits if is_pair else bits.view(numpy_dtype(dtype))
