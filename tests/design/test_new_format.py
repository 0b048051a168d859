"""A new format takes one file: this one adds a folder of `.npy` files with a JSON index."""

import io
import json
import re

import numpy
import pytest
import torch

from reshard._core.checkpoint import Place
from reshard._core.dtypes import DTYPES
from reshard._core.errors import CheckpointError
from reshard._core.graph import View
from reshard._core.output import OutputFile, Payload
from reshard._core.shards import sole_shard
from reshard._formats import registry
from reshard._formats.common.keys import Item, classify
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Format, Framework, Written
from tests.support.corpus import checkpoint, truth
from tests.support.tensors import assert_same, stored

INDEX = "arrays.json"


def detect(source):
    return source.names(re.escape(INDEX))


def view_in(window):
    head = io.BytesIO(window.read(0, min(window.span.length, 4096)))
    numpy.lib.format.read_magic(head)
    shape, _, dtype = numpy.lib.format.read_array_header_1_0(head)
    view = View(DTYPES[dtype.name], shape, window.span, head.tell())
    if view.end > window.span.length:
        raise CheckpointError(f"{window.span.file} is cut short.")
    return view


def read(source):
    found, items = SourceFiles(source), []
    index = found.index(INDEX)
    for name, file in json.loads(index.read(0, index.span.length)).items():
        if view := found.parsed(file, view_in, name):
            items.append(Item(Place(name), view, sole_shard(file, view)))
    return found.checkpoint(*classify(items))


def array_file(entry):
    head, tensor = io.BytesIO(), entry.tensor
    about = {"descr": numpy.dtype(tensor.dtype.name).str, "fortran_order": False}
    numpy.lib.format.write_array_header_1_0(head, {**about, "shape": tensor.shape})
    return OutputFile(f"{entry.name}.npy", head.getvalue(), [Payload(entry.name, tensor)])


def write(checkpoint, target):
    index = {entry.name: f"{entry.name}.npy" for entry in checkpoint.tensors()}
    files = [*map(array_file, checkpoint.tensors())]
    return Written(
        [*files, OutputFile(INDEX, json.dumps(index).encode(), commits=True)], checkpoint
    )


NPY = Format(
    "npy",
    Framework("numpy"),
    detect,
    read,
    write,
    index_files=[re.escape(INDEX)],
    data_files=[r".*\.npy"],
    has_index=True,
    default_state="model",
)

CASE, NORM = "dcp-fsdp2-adam-uneven", "model.norm.weight"


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_formats", dict(registry._formats))
    registry.register(NPY)


@pytest.fixture
def saved(tmp_path):
    """The case's true weights, as numpy itself saves them."""
    folder, weights = tmp_path / "saved", stored(truth(CASE))
    folder.mkdir()
    for name, tensor in weights.items():
        numpy.save(folder / f"{name}.npy", tensor.numpy())
    (folder / INDEX).write_text(json.dumps({name: f"{name}.npy" for name in weights}))
    return folder


def loaded(folder):
    return {file.stem: torch.from_numpy(numpy.load(file)) for file in folder.glob("*.npy")}


def test_inspect_shows_it_and_its_damage(cli, saved):
    shown = cli("inspect", saved, "--json").json
    assert shown["format"] == "npy"
    assert shown["tensors"].keys() == stored(truth(CASE)).keys()
    file = saved / f"{NORM}.npy"
    file.write_bytes(file.read_bytes()[:-1])
    [problem] = cli("inspect", saved, "--json", status=1).json["problems"]
    assert f"{NORM}.npy" in problem


def test_it_merges(cli, saved, tmp_path):
    cli("merge", saved, tmp_path / "model")
    assert_same(tmp_path / "model", truth(CASE))


def test_it_converts_both_ways(cli, saved, tmp_path):
    cli("convert", checkpoint(CASE), tmp_path / "arrays", "--to", "npy", "--verify")
    assert_same(loaded(tmp_path / "arrays"), truth(CASE))
    cli("convert", saved, tmp_path / "model.pt")
    assert_same(torch.load(tmp_path / "model.pt"), truth(CASE))


def test_it_takes_the_namings_of_other_frameworks(cli, tmp_path):
    case = "megatron-legacy-llama-tp2pp2"
    cli("convert", checkpoint(case), tmp_path, "--to", "npy", "--dtype", "fp32")
    assert_same(loaded(tmp_path), {n: t.float() for n, t in stored(truth(case)).items()})


def test_verify_compares_it(cli, saved):
    cli("verify", checkpoint(CASE), saved)
    file = saved / f"{NORM}.npy"
    numpy.save(file, numpy.load(file) + 1)
    report = cli("verify", saved, checkpoint(CASE), "--json", status=1).json
    assert list(report["differences"]) == [NORM]


def test_overwrite_replaces_its_files_and_no_others(cli, saved):
    (saved / "notes.txt").write_text("mine")
    assert "--overwrite" in cli("merge", checkpoint(CASE), saved, status=1).stderr
    only_norm = "--to", "npy", "--include", NORM
    cli("convert", checkpoint(CASE), saved, *only_norm, "--overwrite")
    assert list(loaded(saved)) == [NORM]
    cli("merge", checkpoint(CASE), saved, "--overwrite")
    assert not loaded(saved)
    assert not (saved / INDEX).exists()
    assert (saved / "notes.txt").read_text() == "mine"
    assert_same(saved, truth(CASE))


def test_what_it_cannot_hold_is_refused(cli, tmp_path):
    to_npy = "convert", checkpoint(CASE), tmp_path, "--to", "npy"
    assert "takes no optimizer state" in cli(*to_npy, "--state", "all", status=1).stderr
    assert "no parallel layout" in cli(*to_npy, "--fsdp", 2, status=2).stderr
