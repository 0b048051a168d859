"""The engine runs a computed tensor of any rank and dtype, knowing only its kernel's name."""

import numpy as np
import pytest

from reshard._core import ops
from reshard._core.arithmetic import Computed
from reshard._core.arithmetic.adapters import LowRankSum
from reshard._core.arithmetic.means import Mean
from reshard._core.box import Box
from reshard._core.dtypes import DTYPES, FLOAT32
from reshard._core.graph import View
from reshard._core.output import OutputFile, Payload
from reshard._core.spans import Span
from reshard._engine.assignments import Assignment
from reshard._engine.checksums import StoredChecksums
from reshard._engine.computed import bands_of_tiles
from reshard._engine.fill import Filler
from reshard._engine.local import Engine
from reshard._engine.production import produce
from reshard._engine.settings import RunSettings
from reshard._kernels import arithmetic
from reshard._storage.reader import Reader


class RowSums(Computed):
    """The int16 sums along the last axis of a uint8 tensor."""

    kernel = "arithmetic:row_sums"

    def __init__(self, rows, tile):
        self.dtype, self.shape, self.tile, self.rows = DTYPES["int16"], rows.shape[:-1], tile, rows

    def inputs(self, box):
        return [(self.rows, Box((*box.offset, 0), (*box.shape, self.rows.shape[-1])))]


@pytest.fixture
def computed_boxes(monkeypatch):
    """Register the kernel, and collect the boxes that it is asked for."""
    boxes = set()

    def row_sums(node, box, rows):
        boxes.add(box)
        return np.asarray(rows.sum(-1, dtype=np.int16))

    monkeypatch.setattr(arithmetic, "row_sums", row_sums, raising=False)
    return boxes


def stored_sums(folder, shape, tile):
    rows = np.random.default_rng(0).integers(0, 256, (*shape, 9), np.uint8)
    (folder / "source").write_bytes(rows.tobytes())
    view = View(DTYPES["uint8"], rows.shape, Span(str(folder / "source"), 0, rows.nbytes))
    return RowSums(view, tile), rows.sum(-1, dtype=np.int16)


@pytest.mark.parametrize("max_memory", [128, 1 << 20])
@pytest.mark.parametrize(
    ("shape", "tile", "tiles"), [((), (), 1), ((11,), (4,), 3), ((5, 7, 6), (2, 3, 4), 18)]
)
def test_the_tiles_do_not_depend_on_the_memory(
    tmp_path, computed_boxes, shape, tile, tiles, max_memory
):
    node, expected = stored_sums(tmp_path, shape, tile)
    result = bytearray(node.nbytes)
    with Reader() as reader:
        Engine(reader, max_memory, 2).read_into("t", node, memoryview(result))
    assert result == expected.tobytes()
    assert len(computed_boxes) == tiles
    assert sum(box.volume for box in computed_boxes) == expected.size


@pytest.mark.usefixtures("computed_boxes")
@pytest.mark.parametrize("is_sequential", [False, True])
def test_a_computed_tensor_is_permuted_cut_and_written(tmp_path, is_sequential):
    node, expected = stored_sums(tmp_path, (5, 7, 6), (2, 3, 4))
    part = ops.narrow(ops.permute(node, (2, 0, 1)), 2, 1, 5)
    outputs, paths = {0: OutputFile("out", payloads=[Payload("t", part)])}, {0: f"{tmp_path}/out"}
    assignment = Assignment(outputs, paths, str(tmp_path), RunSettings(1024, 2), is_sequential)
    with Reader() as reader:
        produce(assignment, reader, lambda count: None)
    assert (tmp_path / "out").read_bytes() == expected.transpose(2, 0, 1)[:, :, 1:6].tobytes()


@pytest.mark.parametrize(("width", "tile"), [(100, (2621, 100)), (20_000, (16, 16384))])
def test_the_tiles_on_which_results_depend_stay_fixed(width, tile):
    base, left, right = (ops.zeros(FLOAT32, shape) for shape in [(8, width), (8, 2), (2, width)])
    assert LowRankSum(base, left, right, 1.0).tile == tile


@pytest.mark.parametrize("max_memory", [1 << 20, 1 << 26])
def test_a_transposed_input_is_not_read_again_for_each_tile(tmp_path, max_memory):
    values = np.random.default_rng(0).random((1024, 1024), np.float32)
    values.tofile(tmp_path / "source")
    view = View(FLOAT32, values.shape, Span(str(tmp_path / "source"), 0, values.nbytes))
    node = ops.cast(Mean([ops.transpose(view), view], [1, 1]), FLOAT32)
    result = bytearray(node.nbytes)
    with Reader() as reader:
        Engine(reader, max_memory, 1).read_into("t", node, memoryview(result))
    assert result == ((values.T + values) / 2).tobytes()
    assert (reader.bytes_read == 2 * values.nbytes) == (max_memory > 1 << 20)


@pytest.mark.parametrize("top", [0, 1, 700, 2621])
def test_bands_of_tiles_cover_a_box_that_starts_anywhere(top):
    """A resumed job and a rank's slice start within a tensor."""
    node = LowRankSum(*(ops.zeros(FLOAT32, own) for own in [(9000, 100), (9000, 2), (2, 100)]), 1.0)
    box = node.box.narrowed(0, top, 6000)
    bands = list(bands_of_tiles(node, box, 1000, 1 << 20))
    rows = [row for band in bands for row in range(band.offset[0], band.stop[0])]
    assert rows == list(range(top, top + 6000))
    assert all(band.stop[0] % node.tile[0] == 0 for band in bands[:-1])


def test_the_transposed_factor_of_an_embedding_widens_no_band():
    def stored(*shape):
        return View(FLOAT32, shape, Span("never read", 0, 4 * shape[0] * shape[1]))

    tokens, filler = 1 << 18, Filler(Reader(), StoredChecksums())
    factors = ops.transpose(stored(16, tokens)), ops.transpose(stored(2048, 16))
    band = Box((0, 0), (512, 2048))
    plain, transposed = stored(tokens, 2048), ops.transpose(stored(2048, tokens))
    assert not filler.is_scattered("e", LowRankSum(plain, *factors, 2.0), band)
    assert filler.is_scattered("e", LowRankSum(transposed, *factors, 2.0), band)
