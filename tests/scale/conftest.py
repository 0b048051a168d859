import shutil

import pytest
import torch

import reshard
from tests.support import dcp
from tests.support.tensors import tree_of


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """A DCP of 32 MB, whose tensors are of all sizes."""
    folder, random = tmp_path_factory.mktemp("source"), torch.Generator().manual_seed(0)
    rows = [3000, *range(30, 630, 40), 1]
    weights = {
        f"layers.{n}.weight": torch.rand(r, 1021, generator=random) for n, r in enumerate(rows)
    }
    yield dcp.save({"model": weights, "epoch": 3}, folder / "ckpt", thread_count=2)
    shutil.rmtree(folder)


@pytest.fixture
def expected(source, tmp_path):
    """The files that the local engine writes to a local folder."""

    def files(**options):
        reshard.convert(source, tmp_path / "expected", overwrite=True, **options)
        return tree_of(tmp_path / "expected")

    return files
