"""Tensors over 4 GiB, and over the memory cap."""

import json
import mmap
import os
import pickle
import zipfile

import pytest
import torch

import reshard
from tests.support.processes import peak_mib

ROWS, COLUMNS = 4100, 1 << 20
MARKS = {(0, 0): 1, (2048, 5): 2, (4095, COLUMNS - 1): 3, (4096, 0): 4, (ROWS - 1, COLUMNS - 1): 5}


def sparse_safetensors(path):
    size = ROWS * COLUMNS
    header = json.dumps(
        {
            "large": {"dtype": "U8", "shape": [ROWS, COLUMNS], "data_offsets": [0, size]},
            "after": {"dtype": "U8", "shape": [3], "data_offsets": [size, size + 3]},
        }
    ).encode()
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        start = file.tell()
        for (row, column), value in MARKS.items():
            file.seek(start + row * COLUMNS + column)
            file.write(bytes([value]))
        file.seek(start + size)
        file.write(b"\7\10\11")


def assert_marked(large):
    assert tuple(large.shape) == (ROWS, COLUMNS)
    assert {at: int(large[at]) for at in MARKS} == MARKS


@pytest.mark.slow
@pytest.mark.long
def test_a_tensor_and_a_zip_entry_over_4_gib(tmp_path):
    source, saved = tmp_path / "in.safetensors", tmp_path / "out.pt"
    sparse_safetensors(source)
    try:
        assert peak_mib("merge", source, saved, "--max-memory", "64MiB") < 128
        with zipfile.ZipFile(saved) as archive:
            assert max(entry.file_size for entry in archive.infolist()) == ROWS * COLUMNS
            assert archive.testzip() is None
        loaded = torch.load(saved, mmap=True, weights_only=True)
        assert_marked(loaded["large"])
        assert loaded["after"].tolist() == [7, 8, 9]
        with reshard.open(saved) as weights:
            assert_marked(weights["large"])
            assert weights["after"][...].tolist() == [7, 8, 9]
    finally:
        saved.unlink(missing_ok=True)
        source.unlink()


@pytest.mark.slow
def test_reading_torchs_own_zip64_entry(tmp_path):
    """torch leaves the data out as holes, which are then marked in place."""
    source = tmp_path / "in.pt"
    with torch.serialization.skip_data():
        torch.save(
            {"large": torch.empty(ROWS, COLUMNS, dtype=torch.uint8), "after": torch.empty(3)},
            source,
        )
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        mapped = torch.load(source, mmap=True)
    for at, value in MARKS.items():
        mapped["large"][at] = value
    mapped["after"][:] = torch.tensor([7.0, 8, 9])
    with reshard.open(source) as weights:
        assert_marked(weights["large"])
    assert os.path.getsize(source) > 1 << 32
    source.unlink()


@pytest.mark.slow
def test_a_paddle_array_over_4_gib(tmp_path):
    source, saved = tmp_path / "in.safetensors", tmp_path / "out.pdparams"
    sparse_safetensors(source)
    try:
        reshard.merge(source, saved)
        with open(saved, "rb") as file:
            assert pickle.BINBYTES8 + (ROWS * COLUMNS).to_bytes(8, "little") in file.read(300)
        with reshard.open(saved) as weights:
            assert_marked(weights["large"])
            assert weights["after"][...].tolist() == [7, 8, 9]
    finally:
        saved.unlink(missing_ok=True)
        source.unlink()
