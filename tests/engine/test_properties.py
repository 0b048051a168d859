"""Random tensors, cuts, operations and memory caps give what numpy gives."""

import io
import itertools
import tempfile
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_save import torch_file
from reshard._core import ops
from reshard._core.box import Box
from reshard._core.dtypes import DTYPES
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import View
from reshard._core.output import OutputFile, Payload
from reshard._core.shards import Shard, assemble
from reshard._core.spans import Span
from reshard._engine.assignments import Assignment
from reshard._engine.local import Engine
from reshard._engine.production import produce
from reshard._engine.settings import RunSettings
from reshard._storage.reader import Reader

FLOATS = {"float32": np.float32, "float64": np.float64, "float16": np.float16}
FLOATS["bfloat16"] = ml_dtypes.bfloat16
NUMPY = {**FLOATS, "uint8": np.uint8, "int64": np.int64, "complex128": np.complex128}

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 12]), max_size=4).map(tuple)
caps = st.sampled_from([128, 300, 1024, 5000, 1 << 16, 1 << 24])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def tiles(draw, box, depth=0):
    """Cuts that need not form a grid."""
    if not box.shape or depth > 3 or not draw(st.integers(0, 3)):
        return [box]
    axis = draw(st.integers(0, len(box.shape) - 1))
    at = draw(st.integers(0, box.shape[axis]))
    halves = box.narrowed(axis, 0, at), box.narrowed(axis, at, box.shape[axis] - at)
    return [tile for half in halves for tile in tiles(draw, half, depth + 1)]


def part(array, box):
    return array[(*map(slice, box.offset, box.stop), ...)]


class Store:
    """A file of shards, each at any alignment and in any order of axes."""

    def __init__(self, draw, path):
        self.draw, self.path, self.content = draw, str(path), bytearray()

    def view(self, array):
        order = self.draw(st.permutations(range(array.ndim)))
        laid = array.transpose(order).copy()
        strides = laid.transpose(np.argsort(order)).strides if array.size else None
        self.content += bytes(self.draw(st.sampled_from([0, 0, 1, 5000])))
        span = Span(self.path, len(self.content), laid.nbytes)
        self.content += laid.tobytes()
        return View(DTYPES[array.dtype.name], array.shape, span, 0, strides)

    def tensor(self, shape, dtype):
        rng = np.random.default_rng(self.draw(st.integers(0, 99)))
        array = np.asarray(rng.uniform(0, 250, shape)).astype(NUMPY[dtype])
        shards = []
        for box in tiles(self.draw, Box.whole(shape)):
            block = part(array, box)
            if box.volume and self.draw(st.booleans()):
                cuts = sorted(
                    {0, box.volume, *self.draw(st.sets(st.integers(0, box.volume), max_size=3))}
                )
                for start, stop in itertools.pairwise(cuts):
                    data = self.view(block.reshape(-1)[start:stop])
                    shards.append(Shard(box, "file", 0, data, range(start, stop)))
            else:
                shards.append(Shard(box, "file", 0, self.view(block)))
        return assemble("t", DTYPES[dtype], shape, self.draw(st.permutations(shards))), array


def factored(draw, volume):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, 50) if volume % n == 0])))
        volume //= shape[-1]
    return (*shape, volume)


def operate(draw, store, node, array):
    kind = draw(st.sampled_from(["reshape", "permute", "narrow", "concat", "cast", "nth"]))
    if kind == "reshape":
        shape = factored(draw, array.size)
        return ops.reshape(node, shape), array.reshape(shape)
    if kind == "permute":
        axes = draw(st.permutations(range(array.ndim)))
        return ops.permute(node, axes), array.transpose(axes)
    if kind == "cast" and array.dtype.name in FLOATS:
        # ml_dtypes rounds float64 twice; test_casts.py covers that pair.
        name = draw(
            st.sampled_from([n for n in FLOATS if (array.dtype, n) != (np.float64, "bfloat16")])
        )
        return ops.cast(node, DTYPES[name]), array.astype(FLOATS[name])
    if not array.ndim:
        return node, array
    axis = draw(st.integers(0, array.ndim - 1))
    if kind == "concat":
        shape = (*array.shape[:axis], draw(st.integers(0, 3)), *array.shape[axis + 1 :])
        other, values = (
            (node, array) if draw(st.booleans()) else store.tensor(shape, array.dtype.name)
        )
        return ops.concat([node, other], axis), np.concatenate([array, values], axis)
    if kind == "nth":
        step = draw(st.integers(1, 4))
        return ops.every_nth(node, axis, step), array[
            (slice(None),) * axis + (slice(None, None, step),)
        ]
    start = draw(st.integers(0, array.shape[axis] // 2))
    length = array.shape[axis] - start - draw(st.integers(0, array.shape[axis] // 2))
    return ops.narrow(node, axis, start, length), part(
        array, node.box.narrowed(axis, start, length)
    )


def expression(draw, folder):
    store = Store(draw, folder / "source")
    node, array = store.tensor(draw(shapes), draw(st.sampled_from(sorted(NUMPY))))
    for _ in range(draw(st.integers(0, 6))):
        node, array = operate(draw, store, node, array)
    (folder / "source").write_bytes(store.content)
    assert (node.shape, node.dtype.name) == (array.shape, array.dtype.name)
    return node, array


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data(), caps, st.integers(1, 3))
def test_reading_and_streaming(folder, data, cap, workers):
    node, array = expression(data.draw, folder)
    with Reader() as reader:
        engine, result = Engine(reader, cap, workers), bytearray(node.nbytes)
        engine.read_into("t", node, memoryview(result))
        assert result == array.tobytes()
        if array.size:
            assert b"".join(bytes(band) for _, band in engine.stream("t", node)) == array.tobytes()


def write(files, folder, is_sequential, cap, workers):
    """Returns the number of bytes read."""
    for file in files:
        (folder / file.name).unlink(missing_ok=True)
    paths = {number: str(folder / file.name) for number, file in enumerate(files)}
    run = RunSettings(max_memory=cap, workers=workers)
    with Reader() as reader, tempfile.TemporaryDirectory() as journal:
        assignment = Assignment(dict(enumerate(files)), paths, journal, run, is_sequential)
        produce(assignment, reader, lambda count: None)
        return reader.bytes_read


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data(), caps, st.integers(1, 3), st.booleans())
def test_writing_any_other_cut(folder, data, cap, workers, is_sequential):
    node, array = expression(data.draw, folder)
    boxes = tiles(data.draw, node.box)
    plain = OutputFile(
        "plain", b"<", [Payload("t", ops.crop(node, b), b"(", b")") for b in boxes], b">"
    )
    zipped = torch_file("zipped", [Tensor(ops.crop(node, box)) for box in boxes])
    write([plain, zipped], folder, is_sequential, cap, workers)
    parts = [part(array, box).tobytes() for box in boxes]
    assert (folder / "plain").read_bytes() == b"<" + b"".join(b"(%b)" % p for p in parts) + b">"
    archive = (folder / "zipped").read_bytes()
    assert zipfile.ZipFile(io.BytesIO(archive)).testzip() is None
    loaded = torch.load(io.BytesIO(archive), weights_only=True)
    assert [t.reshape(-1).view(torch.uint8).numpy().tobytes() for t in loaded] == parts


@settings(max_examples=300)
@given(st.data(), shapes)
def test_coverage_is_refused_exactly_when_counting_says_so(data, shape):
    boxes = tiles(data.draw, Box.whole(shape))
    for _ in range(data.draw(st.integers(0, 2))):
        if boxes and data.draw(st.booleans()):
            boxes.pop(data.draw(st.integers(0, len(boxes) - 1)))
        else:
            boxes.append(data.draw(st.sampled_from(tiles(data.draw, Box.whole(shape)))))
    counts = np.zeros(shape, int)
    for box in boxes:
        part(counts, box)[...] += 1
    dtype = DTYPES["uint8"]
    shards = [Shard(box, "file", 0, View(dtype, box.shape, Span.of(b""))) for box in boxes]
    if (counts == 1).all():
        assert assemble("t", dtype, shape, shards).shape == shape
    else:
        first = counts.reshape(-1)[counts.reshape(-1) != 1][0]
        with pytest.raises(CheckpointError, match="gap" if first == 0 else "overlap"):
            assemble("t", dtype, shape, shards)


def test_a_rotary_permutation_takes_copies_by_the_shard_not_by_the_row():
    dtype, heads, size, hidden = DTYPES["bfloat16"], 64, 128, 8192
    boxes = Box.whole((heads * size, hidden)).split(0, 3)
    shards = [Shard(box, "file", 0, View(dtype, box.shape, Span.of(b""))) for box in boxes]
    paired = ops.reshape(
        assemble("wq", dtype, (heads * size, hidden), shards), (heads, size // 2, 2, hidden)
    )
    rotated = ops.reshape(ops.permute(paired, (0, 2, 1, 3)), (heads * size, hidden))
    assert len(rotated.copies(rotated.box)) <= 12


def test_cutting_by_columns_reads_each_byte_once(tmp_path):
    array = np.arange(512 * 1024, dtype=np.float32).reshape(512, 1024)
    (tmp_path / "source").write_bytes(array.tobytes())
    node = View(DTYPES["float32"], array.shape, Span(str(tmp_path / "source"), 0, array.nbytes))
    boxes = node.box.split(1, 8)
    files = [
        OutputFile(str(n), payloads=[Payload("t", ops.crop(node, b))]) for n, b in enumerate(boxes)
    ]
    assert write(files, tmp_path, False, 1 << 19, 2) == array.nbytes
    for file, box in zip(files, boxes, strict=True):
        assert (tmp_path / file.name).read_bytes() == part(array, box).tobytes()


@pytest.mark.parametrize(
    "build",
    [
        lambda t: ops.narrow(t, 0, 1, 2),
        lambda t: ops.narrow(t, 2, 0, 1),
        lambda t: ops.reshape(t, (5,)),
        lambda t: ops.permute(t, (0, 0)),
        lambda t: ops.concat([t, ops.permute(t, (1, 0))], 0),
        lambda t: ops.concat([t, ops.cast(t, DTYPES["float16"])], 0),
        lambda t: ops.cast(t, DTYPES["int32"]),
    ],
)
def test_impossible_operations_are_refused(build):
    with pytest.raises(ConversionError):
        build(View(DTYPES["float32"], (2, 3), Span.of(bytes(24))))
