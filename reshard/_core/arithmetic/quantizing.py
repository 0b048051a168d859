"""The nodes of a matrix in block-scaled FP8: its codes, and their scales."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from reshard._core import ops
from reshard._core.arithmetic import Computed, Tile, first_source
from reshard._core.box import Box, Shape
from reshard._core.copies import Copy
from reshard._core.dtypes import BFLOAT16, DTYPES, FLOAT32
from reshard._core.graph import Leaf, Node, View
from reshard._core.spans import Span

BLOCK = 128
E4M3 = DTYPES["float8_e4m3fn"]
_BLOCKS_IN_A_TILE, _MOST_BLOCKS_ACROSS = 32, 64
_MOST_KEPT_TILES = 1 << 14
_LOCK = threading.Lock()


class RoundingError(NamedTuple):
    """How far a code times its scale is from the weight's value. A larger one compares so."""

    absolute: float
    relative: float
    """As a share of the largest magnitude in the value's block."""
    tensor: str


class Findings:
    """What one process learns on the way, as it computes the codes of a job."""

    def __init__(self) -> None:
        self.largest_error: RoundingError | None = None
        self.scales: OrderedDict[tuple[Node, Box], bytes] = OrderedDict()
        """Those of the latest tiles of codes."""

    def add_error(self, error: RoundingError | None) -> None:
        with _LOCK:
            self.largest_error = max(filter(None, (self.largest_error, error)), default=None)

    def add_scales(self, codes: Node, tile: Box, scales: bytes) -> None:
        with _LOCK:
            self.scales[codes, tile] = scales
            if len(self.scales) > _MOST_KEPT_TILES:
                self.scales.popitem(last=False)


class Fp8Codes(Computed):
    """Each block of `values`, scaled to the range of e4m3. The last blocks may be partial."""

    __slots__ = ("findings", "name", "values")
    kernel = "quantizing:codes"

    def __init__(self, name: str, values: Node, findings: Findings) -> None:
        self.dtype, self.shape, self.name, self.findings = E4M3, values.shape, name, findings
        self.values = values if values.dtype == BFLOAT16 else ops.cast(values, FLOAT32)
        blocks = _in_blocks(values.shape)[1]
        across = -(-blocks // -(-blocks // _MOST_BLOCKS_ACROSS))
        self.tile = max(_BLOCKS_IN_A_TILE // across, 1) * BLOCK, across * BLOCK

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return [(self.values, box)]


class Fp8Scales(Computed):
    """What each block of `codes` must be multiplied by. They cost nothing right after the codes."""

    __slots__ = ("codes",)
    kernel = "quantizing:scales"

    def __init__(self, codes: Fp8Codes) -> None:
        self.dtype, self.shape, self.tile = FLOAT32, _in_blocks(codes.shape), _in_blocks(codes.tile)
        self.codes = codes

    def inputs(self, box: Box) -> list[tuple[Node, Box]]:
        return self.codes.inputs(self._covered_by(box))

    def copies(self, box: Box) -> list[Copy[Leaf]]:
        return [copy._replace(leaf=self._recalled(copy.leaf)) for copy in super().copies(box)]

    def _recalled(self, tile: Leaf) -> Leaf:
        assert isinstance(tile, Tile)
        known = self.codes.findings.scales.get((self.codes, self._covered_by(tile.region)))
        return tile if known is None else View(FLOAT32, tile.shape, Span.of(known))

    def _covered_by(self, box: Box) -> Box:
        stops = (min(n * BLOCK, most) for n, most in zip(box.stop, self.codes.shape, strict=True))
        return Box.between((start * BLOCK for start in box.offset), stops)


def in_fp8(name: str, weight: Node, findings: Findings) -> tuple[Node, Node]:
    """Give the codes and the scales of a matrix, or of a stack of them."""
    if len(weight.shape) == 2:
        codes = Fp8Codes(name, weight, findings)
        return codes, Fp8Scales(codes)
    pairs = [in_fp8(name, ops.select(weight, at), findings) for at in range(weight.shape[0])]
    return ops.stack([pair[0] for pair in pairs]), ops.stack([pair[1] for pair in pairs])


def codes_of(tensor: Node) -> Fp8Codes | None:
    """Give the codes that find a tensor on their way, if it is made of their scales."""
    source = first_source(tensor) if tensor.dtype == FLOAT32 else None
    return source.codes if isinstance(source, Fp8Scales) else None


def _in_blocks(shape: Shape) -> Shape:
    return tuple(-(-length // BLOCK) for length in shape)
