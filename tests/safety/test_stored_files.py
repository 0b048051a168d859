"""A sample of each version of the files that users keep. Version 1 is from the first release."""

import shutil

import pytest
import torch

import reshard
from tests.support.corpus import TESTS
from tests.support.tensors import assert_same, stored

STORED = TESTS / "stored"
MODEL = STORED / "model"


def weights(path, **options):
    return dict(reshard.open(path, names="hf", config=MODEL, include="*", **options).full())


def part_of_model(is_wanted):
    return {name: tensor for name, tensor in stored(MODEL).items() if is_wanted(name)}


def test_digests_of_version_1():
    assert reshard.verify(MODEL, STORED / "digests-v1.json", state="all").ok
    assert not reshard.verify(MODEL, STORED / "digests-v1.json", dtype="fp32").ok


def test_digests_of_version_2(tmp_path):
    assert reshard.verify(STORED / "integer-keys", STORED / "digests-v2.json", state="all").ok
    state = {"model": {"a.weight": torch.ones(2)}, "projector": {"weight": torch.zeros(3)}}
    torch.save(state, tmp_path / "other.pt")
    report = reshard.verify(tmp_path / "other.pt", STORED / "digests-v2.json")
    assert list(report.differences) == ["projector.weight"]


def test_a_layout_file_of_version_1_with_its_rank_files():
    found = weights(STORED / "layout-v1-ranks", from_layout=STORED / "layout-v1.toml")
    assert_same(found, part_of_model(lambda name: ".0.self_attn." in name))


def test_a_family_file_of_version_1():
    found = weights(STORED / "megatron-entry-v1", family=STORED / "family-v1.toml")
    expected = {name.replace("model.", "net."): own for name, own in stored(MODEL).items()}
    for at in (f"net.layers.{n}." for n in range(4)):
        gate, up = (expected.pop(f"{at}mlp.{part}_proj.weight") for part in ("gate", "up"))
        expected[f"{at}ffn.0.weight"] = torch.cat([up, gate])
        expected[f"{at}ffn.2.weight"] = expected.pop(f"{at}mlp.down_proj.weight").T
        expected[f"{at}ffn.scale"] = expected.pop(f"{at}post_attention_layernorm.weight")
    assert_same(found, expected)


def test_megatrons_entry_of_version_1():
    assert_same(weights(STORED / "megatron-entry-v1"), MODEL)


def test_megatrons_entry_of_version_2():
    found = weights(STORED / "megatron-entry-v2")
    assert_same(found, part_of_model(lambda name: "layers.1." not in name))


def test_megatrons_entry_of_a_later_version(tmp_path):
    for path in shutil.copytree(STORED / "megatron-entry-v2", tmp_path / "in").rglob("*.pt"):
        torch.save(torch.load(path) | {"reshard": {"version": 3}}, path)
    with pytest.raises(reshard.Error, match="Upgrade reshard"):
        reshard.open(tmp_path / "in")


@pytest.mark.parametrize("name", ["fused.safetensors", "fused.pt"])
def test_remarks_of_version_1(name):
    found = weights(STORED / "remarks-v1" / name)
    assert_same(found, part_of_model(lambda name: ".0.mlp." in name))


def test_integer_keys_in_a_dcp_index(tmp_path):
    reshard.convert(STORED / "integer-keys", tmp_path / "out.pt")
    assert torch.load(tmp_path / "out.pt")["labels"] == {0: "a", 1: "b"}
