"""An open `Weights` gives the values that were opened, or says that its files have changed."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

import reshard
from tests.support import dcp
from tests.support.processes import python
from tests.support.tensors import assert_same

OLD = {"a": torch.zeros(4), "b": torch.ones(4)}
NEW = {"a": torch.full((4,), 2.0), "b": torch.full((4,), 3.0)}


def old_or_an_error(weights):
    try:
        found = dict(weights.full())
    except reshard.Error as error:
        assert "changed while" in str(error)
    else:
        assert_same(found, OLD)


@pytest.fixture(params=["open", "closed"])
def opened(request, tmp_path):
    """A file of the old values, its status, and its `Weights`."""
    path = tmp_path / "model.safetensors"
    save_file(OLD, path)
    weights, status = reshard.open(path), path.stat()
    if request.param == "closed":
        weights.close()
    return path, status, weights


@pytest.mark.parametrize("how", ["longer", "same size and mtime", "renamed over"])
def test_a_file_that_is_saved_again(tmp_path, opened, how):
    path, status, weights = opened
    if how == "renamed over":
        save_file(NEW, tmp_path / "next")
        (tmp_path / "next").replace(path)
    else:
        path.write_bytes(save({"0": torch.rand(9), **NEW} if how == "longer" else NEW))
    if how != "longer":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    old_or_an_error(weights)


@pytest.mark.parametrize("touch", [lambda p: os.link(p, f"{p}.bak"), lambda p: p.chmod(0o640)])
def test_a_hard_link_or_a_new_mode_is_no_change(opened, touch):
    path, status, weights = opened
    touch(path)
    assert_same(dict(weights.full()), OLD)
    touched = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == touched:  # The clock of files moves in ticks.
        path.write_bytes(save(NEW))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    old_or_an_error(weights)


@pytest.fixture
def two_runs(tmp_path):
    for run, weights in (("old", OLD), ("new", NEW)):
        reshard.convert(dcp.save(weights, tmp_path / f"{run}-in"), tmp_path / run / "ckpt", fsdp=2)
    return tmp_path


def test_another_working_folder(two_runs, monkeypatch):
    monkeypatch.chdir(two_runs / "old")
    weights = reshard.open("ckpt")
    monkeypatch.chdir(two_runs / "new")
    assert_same(dict(weights.full()), OLD)
    assert_same(dict(pickle.loads(pickle.dumps(weights)).full()), OLD)


def test_a_link_that_is_pointed_elsewhere(two_runs):
    link = two_runs / "latest"
    link.symlink_to("old/ckpt")
    weights = reshard.open(link)
    link.unlink()
    link.symlink_to("new/ckpt")
    assert_same(dict(weights.full()), OLD)
    with pytest.raises(reshard.Error, match="changed while"):
        copy.deepcopy(weights)


def test_weights_go_to_another_process_without_their_data(tmp_path):
    big = torch.rand(100_000)
    save_file({"a": big, "b": torch.ones(1)}, tmp_path / "in.safetensors")
    weights = reshard.open(tmp_path, rules=iter(["a -> c"]), framework="numpy", exclude="b")
    (tmp_path / "sent").write_bytes(sent := pickle.dumps((weights, weights["c"])))
    assert len(sent) < 2000
    program = "import pickle, sys; w, c = pickle.load(open(sys.argv[1], 'rb')); print(*w, c[7])"
    assert python("-c", program, tmp_path / "sent").stdout.split() == ["c", str(big.numpy()[7])]


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_numpy_reads_a_lazy_tensor(tmp_path, framework):
    save_file({"w": torch.arange(6.0).view(2, 3)}, tmp_path / "in.safetensors")
    lazy = reshard.open(tmp_path, framework=framework)["w"]
    np.testing.assert_array_equal(np.asarray(lazy), np.float32([[0, 1, 2], [3, 4, 5]]), strict=True)
    assert np.asarray(lazy, dtype=np.float64).dtype == np.float64
