"""Hugging Face folders and single files."""

import argparse
import json
import shutil
import zipfile
from collections import OrderedDict

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import reshard
from tests.support.corpus import checkpoint, copy_of, truth
from tests.support.tensors import assert_same, comparable, stored, tree_of


@pytest.fixture
def views():
    torch.manual_seed(0)
    storage = torch.randn(40_000)
    return {
        "whole": storage,
        "window": storage[100:160].view(6, 10),
        "transposed": storage[:30_000].view(150, 200).T,
        "stepped": storage[5::7],
        "expanded": storage[:4].expand(9000, 4),
        "scalar": storage[3],
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(torch.randn(3, 2)),
        "channels": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "flags": storage[:9] > 0,
        "complex": torch.randn(3, dtype=torch.complex64),
    }


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated", "protocol 4"])
@pytest.mark.parametrize("memory", ["256MiB", "2KiB"])
def test_views_in_every_form_of_torch_save(tmp_path, views, form, memory):
    path = tmp_path / "in.pt"
    protocol = 4 if form == "protocol 4" else 2
    torch.save(
        views, path, pickle_protocol=protocol, _use_new_zipfile_serialization=form != "legacy"
    )
    if form == "deflated":
        with (
            zipfile.ZipFile(path) as old,
            zipfile.ZipFile(tmp_path / "new", "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
        (tmp_path / "new").replace(path)
    reshard.merge(path, tmp_path / "out.safetensors", max_memory=memory)
    assert_same(tmp_path / "out.safetensors", views)


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".bin"])
def test_torch_loads_a_merged_file_with_weights_only(tmp_path, suffix):
    reshard.merge(checkpoint("dcp-mixed-dtypes"), tmp_path / f"out{suffix}")
    assert_same(torch.load(tmp_path / f"out{suffix}", weights_only=True), truth("dcp-mixed-dtypes"))


def test_a_training_file_comes_back_as_it_was(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    state = {
        "state_dict": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, tags={"a"}, raw=b"\xff\0", big=1 << 70),
        "rng": [torch.get_rng_state(), None],
        "empty": OrderedDict(),
    }
    torch.save(state, tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt")
    back = torch.load(tmp_path / "out.pt", weights_only=False)
    assert comparable(back) == comparable(state)
    assert back["state_dict"]._metadata == state["state_dict"]._metadata
    assert back["state_dict"]["0.weight"].data_ptr() == back["state_dict"]["2.weight"].data_ptr()
    assert list(reshard.open(tmp_path / "in.pt")) == list(model.state_dict())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (torch.nn.Linear(2, 2), "Save its state_dict() instead"),
        (torch.ones(2), "single value"),
        ({"w": torch.ones(2, 2).to_sparse()}, "plain dense tensor"),
        ({"w": torch.ones(2, dtype=torch.complex64).conj()}, "conjugation"),
        ({"epoch": 3}, "no weights"),
    ],
)
def test_what_is_no_state_dict_is_refused(cli, tmp_path, content, words):
    torch.save(content, tmp_path / "in.pt")
    assert words in cli("merge", tmp_path / "in.pt", tmp_path / "out", status=1).stderr


def test_shards_and_their_index(cli, tmp_path):
    case = "hf-safetensors"
    cli("merge", checkpoint(case), tmp_path, "--max-shard-size", "5KB")
    assert_same(tmp_path, truth(case))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in stored(truth(case)).values())
    files = set(index["weight_map"].values())
    assert files == {
        f"model-{n + 1:05d}-of-{len(files):05d}.safetensors" for n in range(len(files))
    }
    for name in files:
        with safe_open(tmp_path / name, "pt") as file:
            assert file.metadata() == {"format": "pt"}
        tensors = stored(tmp_path / name).values()
        assert len(tensors) == 1 or sum(tensor.nbytes for tensor in tensors) <= 5000


def test_merge_copies_what_describes_the_model_and_nothing_else(tmp_path):
    source = copy_of("hf-safetensors", tmp_path)
    config = json.loads((source / "config.json").read_text()) | {
        "auto_map": {"AutoModel": "net.Net"}
    }
    (source / "config.json").write_text(json.dumps(config))
    wanted = {
        "tokenizer.json": b"{}",
        "tokenizer.model": b"\0",
        "merges.txt": b"a b",
        "chat_template.jinja": b"{{ x }}",
        "preprocessor_config.json": b"{}",
        "net.py": b"from .blocks import Block\n",
        "blocks.py": b"class Block: ...\n",
    }
    for name, content in (wanted | {"optimizer.pt": b"x", "train.py": b"x"}).items():
        (source / name).write_bytes(content)
    reshard.merge(source, tmp_path / "out")
    result = tree_of(tmp_path / "out")
    assert result.items() >= wanted.items()
    assert result.keys() - wanted.keys() == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    assert result["config.json"] == (source / "config.json").read_bytes()


def test_the_index_decides_which_files_count(tmp_path):
    source = copy_of("hf-safetensors", tmp_path)
    save_file({"model.norm.weight": torch.zeros(1)}, source / "consolidated.safetensors")
    assert_same(dict(reshard.open(source).full()), truth("hf-safetensors"))


def test_a_hub_cache_of_links(tmp_path):
    cache = tmp_path / "models--org--name"
    shutil.copytree(checkpoint("hf-bin-tied"), cache / "blobs")
    for revision in ("old", "new"):
        (cache / "snapshots" / revision).mkdir(parents=True)
        for number, blob in enumerate(sorted(checkpoint("hf-bin-tied").iterdir())):
            shutil.copy(blob, cache / "blobs" / str(number))
            (cache / "snapshots" / revision / blob.name).symlink_to(f"../../blobs/{number}")
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("new")
    for source in (cache, cache / "snapshots" / "old"):
        reshard.merge(source, tmp_path / source.name / "out", names="keep")
        assert_same(tmp_path / source.name / "out", truth("hf-bin-tied"))
        assert not (tmp_path / source.name / "out" / "config.json").is_symlink()


def test_one_file_for_each_rank(tmp_path):
    reshard.convert(checkpoint("hf-safetensors"), tmp_path, to="torch", fsdp=3, names="keep")
    ranks = [torch.load(path) for path in sorted(tmp_path.glob("*.pt"))]
    assert len(ranks) == 3
    assert_same(
        {key: torch.cat([rank[key] for rank in ranks]) for key in ranks[0]}, truth("hf-safetensors")
    )
