"""The averages that timm and diffusers keep come out as those libraries would apply them."""

import pytest

import reshard
from tests.libraries.test_model_folders import LIBRARIES
from tests.support.releases import installed, judge
from tests.support.tensors import assert_same


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("averages")
    judge("averages.py", folder, path=[installed(*LIBRARIES)])
    return folder


@pytest.mark.parametrize(
    ("name", "glob"), [("saver", "state_dict_ema.*"), ("v2", "ema.*"), ("v3", "ema.*")]
)
def test_timm(saved, tmp_path, name, glob):
    assert not reshard.merge(saved / f"{name}.pt", tmp_path, include=glob).warnings
    assert_same(tmp_path, saved / f"{name}.safetensors")


def test_the_list_of_diffusers_takes_its_names_from_rules(saved, tmp_path):
    with pytest.raises(reshard.Error, match=r"shadow_params\.0 is\. Name each with --rules"):
        reshard.merge(saved / "diffusers.pt", tmp_path, include="ema.*")
    names = (saved / "order.txt").read_text().split()
    rules = [f"shadow_params.{number} -> {name}" for number, name in enumerate(names)]
    reshard.merge(saved / "diffusers.pt", tmp_path, include="ema.*", rules=rules)
    assert_same(tmp_path, saved / "diffusers.safetensors")
