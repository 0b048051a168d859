"""A LOCAL that another run has left, and folders that are no stream."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import corpus
from tests.support.tensors import assert_same


def model(folder, value):
    folder.mkdir(parents=True)
    save_file(
        {"a": torch.full((4,), float(value)), "b": torch.ones(2)}, folder / "model.safetensors"
    )
    return folder


@pytest.fixture
def base(tmp_path):
    return model(tmp_path / "base", 0)


@pytest.mark.parametrize("versions", [1, 2])
def test_the_old_runs_versions_were_empty(base, tmp_path, versions):
    changed, local = model(tmp_path / "changed", 1), tmp_path / "local"
    for number in range(versions):
        reshard.create_delta(base, base, tmp_path / "old")
        reshard.create_delta(changed if number else base, changed, tmp_path / "new")
    reshard.apply_delta(base, tmp_path / "old", local)
    with pytest.raises(reshard.Error, match="another run"):
        reshard.apply_delta(base, tmp_path / "new", local)


def test_each_run_starts_with_a_full_version(base, tmp_path):
    for value, run in enumerate(("old", "new"), 1):
        full = model(tmp_path / run / "weight_v000001", value)
        reshard.apply_delta(base, tmp_path / run, tmp_path / "local")
        assert_same(tmp_path / "local", full)


def test_sglang_left_a_later_version_than_the_stream_has(base, tmp_path):
    local, changed = model(tmp_path / "local", 7), model(tmp_path / "changed", 1)
    (local / ".weight_sync").mkdir()
    (local / ".weight_sync/state.json").write_text('{"version": "000002"}')
    reshard.create_delta(base, changed, tmp_path / "stream")
    with pytest.raises(reshard.Error, match="another run"):
        reshard.apply_delta(base, tmp_path / "stream", local)
    reshard.create_delta(changed, changed, tmp_path / "stream")
    reshard.apply_delta(base, tmp_path / "stream", local)
    assert_same(local, changed)


def test_version_0_follows_the_bases_other_files(base, tmp_path):
    for text in ("{}", '{"new": 1}'):
        (base / "config.json").write_text(text)
        reshard.apply_delta(base, tmp_path / "stream", tmp_path / "local", version=0)
        assert (tmp_path / "local/config.json").read_text() == text


def test_patches_never_pass_for_weights(base, tmp_path):
    version = tmp_path / "stream/weight_v000001"
    reshard.create_delta(base, model(tmp_path / "changed", 1), version.parent)
    with pytest.raises(reshard.Error, match="delta stream"):
        reshard.open(next(version.glob("*.safetensors")))
    with pytest.raises(reshard.Error, match="single version"):
        reshard.apply_delta(base, version, tmp_path / "local")
    index = json.loads((version / "model.safetensors.index.json").read_text())
    del index["metadata"]["delta_encoding"]
    (version / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(reshard.Error, match="delta_encoding"):
        reshard.apply_delta(base, version.parent, tmp_path / "local")


@pytest.mark.parametrize(
    "case", ["dcp-fsdp2-offload-tied", "dcp-hsdp-moe", "megatron-dist-llama-tp2pp2"]
)
def test_a_trainers_checkpoint_as_old_stands_for_its_merged_form(tmp_path, case):
    reshard.merge(corpus.checkpoint(case), tmp_path / "base")
    new = shutil.copytree(tmp_path / "base", tmp_path / "new")
    with (new / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\1")
    reshard.create_delta(corpus.checkpoint(case), new, tmp_path / "stream")
    reshard.apply_delta(tmp_path / "base", tmp_path / "stream", tmp_path / "local")
    assert_same(tmp_path / "local", new)
