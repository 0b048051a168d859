"""Rank files in which a share of one element looks like a counter, and values that look alike."""

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import dcp
from tests.support.tensors import assert_same, comparable


def round_trip(tmp_path, state, ranks, selection="all"):
    torch.save(state, tmp_path / "in.pt")
    layout = tmp_path / "layout.toml"
    layout.write_text(f'[mesh]\ntp = {ranks}\n[[tensors]]\nmatch = "*"\nsplit = {{tp = 0}}')
    reshard.convert(tmp_path / "in.pt", tmp_path / "ranks", layout=layout, state=selection)
    reshard.convert(tmp_path / "ranks", tmp_path / "out.pt", from_layout=layout)
    return torch.load(tmp_path / "out.pt")


def trained(length, moment):
    slots = {"step": torch.ones(1), "exp_avg": moment, "exp_avg_sq": moment * 2}
    wide = {"step": torch.ones(1), "exp_avg": torch.rand(8), "exp_avg_sq": torch.rand(8)}
    slots["mu_product"], wide["mu_product"] = torch.rand(1), torch.rand(1)
    return {
        "model": {"a.bias": torch.rand(length), "b.bias": torch.rand(8)},
        "optimizer": {"state": {"a.bias": slots, "b.bias": wide}},
    }


@pytest.mark.parametrize("selection", ["all", "optimizer"])
@pytest.mark.parametrize("make", [torch.ones, torch.rand])
@pytest.mark.parametrize(("length", "ranks"), [(2, 2), (4, 4), (3, 4), (1, 2), (3, 2)])
def test_moments_are_cut_like_their_weight(tmp_path, length, ranks, make, selection):
    state = trained(length, make(length))
    found = round_trip(tmp_path, state, ranks, selection)
    assert comparable(found["optimizer"]) == comparable(state["optimizer"])


def test_a_first_rank_that_holds_nothing(tmp_path):
    torch.save(trained(2, torch.ones(2)), tmp_path / "in.pt")
    layout = tmp_path / "layout.toml"
    layout.write_text('[mesh]\npp = 2\n[[tensors]]\nmatch = "*"\nat = {pp = 1}')
    reshard.convert(tmp_path / "in.pt", tmp_path / "ranks", layout=layout)
    reshard.convert(
        tmp_path / "ranks", tmp_path / "out.pt", from_layout=layout, rules=["a.bias -> c"]
    )
    found = torch.load(tmp_path / "out.pt")
    assert found["model"].keys() == found["optimizer"]["state"].keys() == {"c", "b.bias"}


def test_each_ranks_moments_have_the_shape_of_its_weight(tmp_path):
    round_trip(tmp_path, trained(1, torch.ones(1)), 2)
    last = torch.load(tmp_path / "ranks/rank_00001.pt")
    slots = last["optimizer"]["state"]["a.bias"]
    assert last["model"]["a.bias"].shape == slots["exp_avg"].shape == (0,)
    assert slots["step"].shape == slots["mu_product"].shape == (1,)


@pytest.mark.parametrize(
    "tensors",
    [
        {"ids": torch.arange(10), "mask": torch.ones(3, 2).bool()},
        {"bn.running_mean": torch.rand(6)},
    ],
)
def test_a_model_that_fsdp_does_not_cut(tmp_path, tensors):
    save_file(tensors, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "two", to="verl", fsdp=2)
    reshard.convert(tmp_path / "two", tmp_path / "three", fsdp=3)
    assert_same(dict(reshard.open(tmp_path / "three").full()), tensors)
    changed = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    torch.save(changed, tmp_path / "two/model_world_size_2_rank_1.pt")
    with pytest.raises(reshard.Error, match="do not record how they were cut"):
        reshard.open(tmp_path / "two")


@pytest.mark.parametrize("through", ["dcp", "verl", "torch"])
def test_integer_keys_come_back_as_they_were(tmp_path, through):
    values = {
        "labels": {0: "a", 1: "b"},
        "sparse": {5: "a", "6": {0: torch.arange(2)}},
        "list": [{0: 1}, {"0": 2}],
    }
    torch.save({"model": {"a.weight": torch.ones(2)}, **values}, tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "between", to=through)
    reshard.merge(tmp_path / "between", tmp_path / "out.pt", state="all")
    found = torch.load(tmp_path / "out.pt")
    assert comparable({key: found[key] for key in values}) == comparable(values)


def test_torch_reads_integer_keys_as_it_reads_its_own(tmp_path):
    state = {"model": {"a.weight": torch.ones(2)}, "labels": {0: "a", 1: "b"}}
    torch.save(state, tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "ours", to="dcp")
    theirs = dcp.tree_in(dcp.save(state, tmp_path / "theirs"))
    assert comparable(dcp.tree_in(tmp_path / "ours")) == comparable(theirs)
