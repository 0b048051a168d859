"""A trainer's folder with one model in it resolves to that model."""

import os
import pickle
import sys
import types
from argparse import Namespace
from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import torch

from tests.support import dcp
from tests.support.corpus import REPORTS
from tests.support.tensors import assert_same, tree_of

MODEL = {"fc.weight": torch.arange(6.0).view(2, 3), "fc.bias": torch.ones(2)}
OPTIMIZER = {
    "state": {0: {"step": torch.tensor(1.0), "exp_avg": torch.ones(2, 3)}},
    "param_groups": [{"lr": 0.1, "params": [0]}],
}
STATE = {
    "optim_5.pt": OPTIMIZER,
    "adam.pth": {"optimizer": OPTIMIZER, "epoch": 3},
    "lr.pt": {"last_epoch": 5, "base_lrs": [0.1]},
    "progress.ckpt": {"step": 5, "best": torch.tensor(0.3), "rng": torch.get_rng_state()},
    "args.bin": Namespace(lr=0.1),
    "losses.pt": torch.ones(5),
    "curves.pt": {"train_loss": torch.ones(5)},
    "opt.pt": {"fc.weight.m": torch.ones(2, 3)},
}
RIVALS = {
    "second": MODEL,
    "damaged": MODEL,
    "module": torch.nn.Linear(2, 2),
    "tuple": (MODEL, OPTIMIZER),
    "teacher": {"momentum_encoder.weight": torch.ones(2, 3)},
}


def assert_resolves(cli, source, tmp_path):
    report = cli("merge", source, tmp_path / "out.safetensors", "--json").json
    assert_same(tmp_path / "out.safetensors", MODEL)
    return report


@pytest.mark.parametrize(
    "name",
    ["model_best.pth.tar", "best.th", "net.PT", "final.pkl", "a.pyth", "ckpt", "train_state.pt"],
)
def test_the_suffixes_that_people_use(cli, tmp_path, name):
    (source := tmp_path / "run").mkdir()
    torch.save({"state_dict": MODEL}, source / name)
    torch.save(OPTIMIZER, source / "optim.pt")
    (source / "notes").write_text("x" * 1000)
    (source / "history.pkl").write_bytes(pickle.dumps(list(range(500))))
    assert_resolves(cli, source, tmp_path)


def test_training_state_is_no_rival_and_is_named(cli, tmp_path):
    (source := tmp_path / "run").mkdir()
    for name, value in (STATE | {"net_5.pt": MODEL}).items():
        torch.save(value, source / name)
    (source / "train.bin").write_bytes(b"tokens")
    assert assert_resolves(cli, source, tmp_path)["dropped"].keys() == {*STATE, "train.bin"}
    assert not cli("convert", source, tmp_path / "same", "--json").json["dropped"]
    assert tree_of(tmp_path / "same").keys() >= STATE.keys()


@pytest.mark.parametrize("rival", RIVALS)
def test_another_model_stays_a_rival(cli, tmp_path, rival):
    torch.save(MODEL, tmp_path / "a.pt")
    torch.save(RIVALS[rival], tmp_path / "b.pt")
    torch.save(OPTIMIZER, tmp_path / "opt.pt")
    if rival == "damaged":
        os.truncate(tmp_path / "b.pt", 100)
    refusal = cli("merge", tmp_path, tmp_path / "out", status=1).stderr
    assert "holds 2 checkpoints" in refusal
    assert_resolves(cli, tmp_path / "a.pt", tmp_path)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_the_same_file(cli, tmp_path, link):
    (source := tmp_path / "run").mkdir()
    torch.save({"state_dict": MODEL}, source / "epoch=3.ckpt")
    link(source / "epoch=3.ckpt", source / "last.ckpt")
    assert_resolves(cli, source, tmp_path)
    cli("convert", source, tmp_path / "same")
    assert len(tree_of(tmp_path / "same")) == 1


def test_a_model_in_a_subfolder_goes_before_a_file_of_an_unusual_name(cli, tmp_path):
    (unet := tmp_path / "checkpoint-5/unet").mkdir(parents=True)
    torch.save(MODEL, unet / "diffusion_pytorch_model.bin")
    state = {"optimizer.bin": OPTIMIZER, "average.pkl": {"shadow_params": [torch.ones(2, 3)]}}
    for name, value in state.items():
        torch.save(value, unet.parent / name)
    dropped = assert_resolves(cli, unet.parent, tmp_path)["dropped"]
    assert dropped.keys() == {str(unet.parent / name) for name in state}


def test_folders_are_told_apart_by_what_they_hold(cli, tmp_path):
    source = tmp_path / "step"
    dcp.save({"model": MODEL}, source / "opt")
    dcp.save({"optimizer": {"state": {"fc.weight": OPTIMIZER["state"][0]}}}, source / "adam")
    dcp.save({"step": torch.tensor(5)}, source / "train_state")
    (source / "train").mkdir()
    for rank in range(2):
        torch.save(STATE["progress.ckpt"], source / f"train/rank{rank}.pt")
    dropped = assert_resolves(cli, source, tmp_path)["dropped"]
    assert dropped.keys() == {str(source / name) for name in ("adam", "train_state", "train")}


def test_a_link_to_the_same_folder(cli, tmp_path):
    dcp.save({"model": MODEL}, tmp_path / "run/step-5")
    (tmp_path / "run/best").symlink_to("step-5")
    assert (
        f"Reading {tmp_path}/run/step-5"
        in assert_resolves(cli, tmp_path / "run", tmp_path)["notes"]
    )


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [("model", "optimizer"), ("model/weights", "optim"), ("policy/weights", "policy/optimizer")],
)
def test_an_optimizer_in_a_folder_of_its_own(cli, tmp_path, model, optimizer):
    source = tmp_path / "step"
    dcp.save({"model": MODEL}, source / model)
    dcp.save({"optim": {"state": {"fc.weight": OPTIMIZER["state"][0]}}}, source / optimizer)
    torch.save(STATE["progress.ckpt"], source / "extra.pt")
    dropped = assert_resolves(cli, source, tmp_path)["dropped"]
    assert dropped.keys() == {str(source / optimizer), str(source / "extra.pt")}
    assert "is left out" in cli("convert", source, tmp_path / "cut", "--fsdp", "2").stderr
    refusal = cli("convert", source, tmp_path / "all", "--state", "all", status=1).stderr
    assert "--state model" in refusal
    assert not cli("convert", source, tmp_path / "all", "--state", "model").stderr
    assert "exp_avg" in cli("inspect", source / optimizer).stdout


def test_olmo_core(cli, tmp_path):
    cli("merge", REPORTS / "olmo-core-dcp/ckpt", tmp_path)
    assert_same(tmp_path, REPORTS / "olmo-core-dcp/weights.safetensors")


@pytest.mark.parametrize(
    "make",
    [
        make_dataclass,
        namedtuple,
        lambda name, fields: make_dataclass(name, fields, slots=True, frozen=True),
    ],
    ids=["dataclass", "namedtuple", "slots"],
)
def test_a_dcp_index_of_equivalent_classes(cli, tmp_path, monkeypatch, make):
    dcp.save({"model": MODEL, "step": 5}, source := tmp_path / "in")
    monkeypatch.setitem(sys.modules, "theirs", module := types.ModuleType("theirs"))

    def like(value, *fields):
        name = f"Their{type(value).__name__}"
        if not hasattr(module, name):
            setattr(module, name, make(name, fields))
            getattr(module, name).__module__ = "theirs"
        return getattr(module, name)(*(getattr(value, field) for field in fields))

    index = dcp.index_of(source)
    index.storage_data = {
        key: like(place, "relative_path", "offset", "length")
        for key, place in index.storage_data.items()
    }
    for key in (f"model.{name}" for name in MODEL):
        tensor = index.state_dict_metadata[key]
        tensor.chunks = [like(chunk, "offsets", "sizes") for chunk in tensor.chunks]
        tensor.properties = like(tensor.properties, "dtype")
        index.state_dict_metadata[key] = like(tensor, "properties", "size", "chunks")
    (source / ".metadata").write_bytes(pickle.dumps(index))
    assert_resolves(cli, source, tmp_path)
