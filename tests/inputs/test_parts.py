"""A complete set of parts opens, whatever has become of its index."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support.corpus import REPORTS, copy_of, truth
from tests.support.tensors import assert_same, stored, tree_of

PARTS = [{f"layers.{at}.weight": torch.full((2, 3), at + 1.0)} for at in range(3)]
WHOLE = {name: tensor for part in PARTS for name, tensor in part.items()}
INDEX = "model.safetensors.index.json"


def save_parts(folder, pattern, parts=PARTS, first=1):
    folder.mkdir(exist_ok=True)
    weight_map = {}
    for number, part in enumerate(parts, first):
        name = pattern.format(number)
        (save_file if name.endswith(".safetensors") else torch.save)(part, folder / name)
        weight_map |= dict.fromkeys(part, name)
    return weight_map


def save_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def test_a_variants_index(cli, tmp_path):
    cli("merge", REPORTS / "variant-parts/ckpt", tmp_path / "out.safetensors")
    assert_same(tmp_path / "out.safetensors", REPORTS / "variant-parts/weights.safetensors")


@pytest.mark.parametrize(
    ("pattern", "first", "name"),
    [
        ("model-{:05d}-of-00003.safetensors", 1, "model"),
        ("model-{:05d}-of-00002.safetensors", 0, "model"),
        ("model-{}-of-3.safetensors", 0, "model"),
        ("model.safetensors-{:05d}-of-00003.safetensors", 1, "model"),
        ("model.fp16-{:05d}-of-00003.safetensors", 1, "model"),
        ("model_{:05d}-of-00003.safetensors", 1, "model"),
        ("pytorch_model-{:05d}-of-00003.bin", 1, "model"),
        ("ft-model-{:05d}-of-00003.safetensors", 1, "model"),
        ("hf_model_{:04d}_0.pt", 1, "model"),
        ("model-{:05d}-of-00003_2.safetensors", 1, "model"),
        ("consolidated-{:05d}-of-00003.safetensors", 1, "consolidated"),
        ("diffusion_pytorch_model-{:05d}-of-00003.bin", 1, "diffusion_pytorch_model"),
        (
            "diffusion_pytorch_model-{:05d}-of-00003.ema.safetensors",
            1,
            "diffusion_pytorch_model.ema",
        ),
    ],
)
def test_without_an_index(cli, tmp_path, pattern, first, name):
    source = tmp_path / "in"
    save_parts(source, pattern, first=first)
    cli("merge", source, tmp_path / "out")
    assert tree_of(tmp_path / "out").keys() == {f"{name}.safetensors"}
    assert_same(tmp_path / f"out/{name}.safetensors", WHOLE)
    warning = cli("merge", source / pattern.format(first), tmp_path / "part").stderr
    assert f"only a part of a model. Pass {source} for all" in warning
    (source / pattern.format(first + 1)).unlink()
    refusal = cli("merge", source, tmp_path / "none", status=1).stderr
    assert f"{pattern.format(first + 1)} is missing" in refusal


STALE = {
    "of another count": lambda listed: {
        k: f.replace("of-00003", "of-00004") for k, f in listed.items()
    },
    "of bin files": lambda listed: {k: f"pytorch_{f[:-12]}.bin" for k, f in listed.items()},
    "of another stem": lambda listed: {k: f"old-{f}" for k, f in listed.items()},
    "of one file": lambda listed: dict.fromkeys(listed, "model.safetensors"),
    "empty": lambda listed: {},
    "of another order": lambda listed: dict(zip(listed, reversed(listed.values()), strict=True)),
    "of other names": lambda listed: {f"base.{key}": file for key, file in listed.items()},
    "without a part": lambda listed: dict(list(listed.items())[:-1]),
    "with a tied head": lambda listed: listed | {"lm_head.weight": listed["layers.0.weight"]},
}


@pytest.mark.parametrize("index", STALE)
def test_with_a_stale_index(cli, tmp_path, index):
    source = tmp_path / "in"
    save_index(
        source / INDEX, STALE[index](save_parts(source, "model-{:05d}-of-00003.safetensors"))
    )
    assert "is stale" in cli("convert", source, tmp_path / "out").stderr
    assert tree_of(tmp_path / "out").keys() == {"model.safetensors"}
    assert_same(tmp_path / "out", WHOLE)


def test_a_stale_index_that_also_names_a_file_which_is_there(cli, tmp_path):
    source = tmp_path / "in"
    listed = save_parts(source, "model-{:05d}-of-00002.safetensors", PARTS[:2])
    listed = {key: file.replace("of-00002", "of-00013") for key, file in listed.items()}
    save_index(source / INDEX, listed | save_parts(source, "vision.safetensors", PARTS[2:]))
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", WHOLE)


def test_parts_that_were_renamed_must_have_the_tensors_of_the_index(cli, tmp_path):
    source = tmp_path / "in"
    listed = save_parts(source, "ft-model-{:05d}-of-00003.safetensors")
    listed = {key: file.removeprefix("ft-") for key, file in listed.items()}
    save_index(source / INDEX, listed)
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", WHOLE)
    save_index(source / INDEX, {f"text.{key}": file for key, file in listed.items()})
    assert "is missing" in cli("merge", source, tmp_path / "none", status=1).stderr


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_a_variant_that_came_with_the_index_of_the_default(cli, tmp_path, stem):
    (source := tmp_path / "in").mkdir()
    save_file(WHOLE, source / f"{stem}.fp16.safetensors")
    listed = dict.fromkeys(WHOLE, f"{stem}-00001-of-00002.safetensors")
    save_index(source / f"{stem}.safetensors.index.json", listed)
    cli("convert", source, tmp_path / "out")
    assert tree_of(tmp_path / "out").keys() == {f"{stem}.fp16.safetensors"}


def test_torchtunes_parts_beside_the_model_that_it_started_from(cli, tmp_path):
    save_parts(source := tmp_path / "in", "hf_model_{:04d}_0.pt")
    save_file({name: -tensor for name, tensor in WHOLE.items()}, source / "model.safetensors")
    warning = cli("merge", source, tmp_path / "base").stderr
    cli("merge", re.search(r"first part: (.*)\.", warning)[1], tmp_path / "out")
    assert_same(tmp_path / "out", WHOLE)


def test_diffusers_takes_an_index_before_a_whole_file(cli, tmp_path):
    source, stem = tmp_path / "in", "diffusion_pytorch_model"
    listed = save_parts(source, stem + "-{:05d}-of-00003.safetensors")
    save_index(source / f"{stem}.safetensors.index.json", listed)
    save_file(PARTS[0], source / f"{stem}.safetensors")
    cli("merge", source, tmp_path / "parts.safetensors")
    assert_same(tmp_path / "parts.safetensors", WHOLE)
    for name in listed.values():
        (source / name).unlink()
    assert "is stale" in cli("merge", source, tmp_path / "whole.safetensors").stderr
    assert_same(tmp_path / "whole.safetensors", PARTS[0])


def test_a_tensor_that_the_index_lacks_is_taken(cli, tmp_path):
    source = copy_of("hf-safetensors", tmp_path)
    listed = json.loads((source / INDEX).read_text())["weight_map"]
    del listed["model.layers.1.mlp.up_proj.weight"]
    save_index(source / INDEX, listed)
    assert (
        "does not list model.layers.1.mlp.up_proj" in cli("merge", source, tmp_path / "out").stderr
    )
    assert_same(tmp_path / "out", truth("hf-safetensors"))


def test_a_tensor_that_only_the_index_has_may_be_lost(cli, tmp_path):
    source = tmp_path / "in"
    listed = save_parts(source, "model-{:05d}-of-00003.safetensors")
    save_index(source / INDEX, listed | {"layers.3.weight": listed["layers.2.weight"]})
    assert "index is old, remove it" in cli("merge", source, tmp_path / "out", status=1).stderr
    (source / INDEX).unlink()
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", WHOLE)


def test_an_unfinished_download_does_not_give_way_to_an_older_set(cli, tmp_path):
    save_parts(tmp_path, "model-{:05d}-of-00002.safetensors", PARTS[:2])
    save_index(tmp_path / INDEX, save_parts(tmp_path, "model-{:05d}-of-00003.safetensors"))
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    assert "00003-of-00003.safetensors" in cli("verify", tmp_path, status=1).stdout


@pytest.mark.parametrize("name", ["model.pt", "pytorch_model.bin"])
def test_another_file_does_not_stand_in_for_lost_parts(cli, tmp_path, name):
    save_index(tmp_path / INDEX, dict.fromkeys(WHOLE, "model-00001-of-00002.safetensors"))
    torch.save(WHOLE, tmp_path / name)
    assert "00001-of-00002.safetensors" in cli("verify", tmp_path, status=1).stdout


def test_parts_that_repeat_a_tensor(cli, tmp_path):
    save_parts(tmp_path, "model-{:05d}-of-00002.safetensors", [PARTS[0], WHOLE])
    assert "no parts of one save" in cli("merge", tmp_path, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("hf_model_{:04d}_0.pt", "hf_model_{:04d}_1.pt"),
        ("model-{:05d}-of-00002.safetensors", "model-{:05d}-of-00003.safetensors"),
    ],
)
def test_of_two_sets_the_first_part_chooses(cli, tmp_path, old, new):
    source = tmp_path / "in"
    save_parts(source, old, [{name: -t for name, t in part.items()} for part in PARTS[:2]])
    save_parts(source, new)
    refusal = cli("merge", source, tmp_path / "out", status=1).stderr
    offered = re.findall(rf"{source}/\S+\w", refusal)
    assert offered == [str(source / name.format(1)) for name in (old, new)]
    cli("merge", offered[1], tmp_path / "out")
    assert tree_of(tmp_path / "out").keys() == {"model.safetensors"}
    assert_same(tmp_path / "out", WHOLE)


def test_torchtunes_folder_gives_the_merged_model_without_its_adapter(cli, tmp_path):
    source, config = tmp_path / "in", (copy_of("hf-safetensors", tmp_path) / "config.json")
    weights = list(stored(truth("hf-safetensors")).items())
    save_parts(source, "hf_model_{:04d}_0.pt", [dict(weights[:5]), dict(weights[5:])])
    config.rename(source / "config.json")
    for name in ("adapter_0.pt", "adapter_model.bin"):
        torch.save({"q_proj.lora_a.weight": torch.ones(2, 2)}, source / name)
    (source / "adapter_config.json").write_text("{}")
    torch.save({"seed": 1}, source / "recipe_state.pt")
    for command in ("merge", "convert"):
        cli(command, source, tmp_path / command)
        assert_same(tmp_path / command, truth("hf-safetensors"))
        assert not list((tmp_path / command).glob("adapter_[cm]*"))
    (source / "hf_model_0002_0.pt").unlink()
    assert "lacks" in cli("merge", source, tmp_path / "half", status=1).stderr
