"""Indexes that are older than their data, and files that a job must leave or must replace."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import dcp
from tests.support.corpus import cases_in, checkpoint, copy_of
from tests.support.tensors import tree_of

ONE = {"a.weight": torch.ones(2)}


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


@pytest.mark.parametrize("case", ["dcp-lora", "deepspeed-zero3-tied-uneven"])
def test_merging_into_a_run_deletes_none_of_its_steps(cli, tmp_path, case):
    inner = checkpoint(case) / "global_step2" if "zero" in case else checkpoint(case)
    for step in ("global_step1", "global_step2"):
        shutil.copytree(inner, tmp_path / step)
    (tmp_path / "latest").write_text("global_step2")
    save_file(ONE, tmp_path / "20261224_1800.safetensors")
    before = tree_of(tmp_path)
    cli("merge", tmp_path / "global_step1", tmp_path, "--overwrite")
    assert before.items() <= tree_of(tmp_path).items()


def test_what_is_replaced_is_said(cli, tmp_path):
    cli("merge", checkpoint("hf-safetensors"), tmp_path / "out")
    save_file(ONE, tmp_path / "in.safetensors")
    result = cli("merge", tmp_path / "in.safetensors", tmp_path / "out", "--overwrite", "--dry-run")
    assert "Replacing model.safetensors" in result.stdout
    assert "config.json stays as it was" in result.stderr


def test_an_old_adapter_is_not_left_beside_the_folded_model(cli, tmp_path):
    command = "merge", checkpoint("dcp-lora"), tmp_path, "--lora"
    cli(*command, "adapter")
    assert "--overwrite" in cli(*command, "fold", status=1).stderr
    cli(*command, "fold", "--overwrite")
    assert not list(tmp_path.glob("adapter*"))


def test_a_file_that_appears_during_the_job(cli, tmp_path, monkeypatch):
    write = os.pwritev

    def meddling(*arguments):
        if list(tmp_path.glob(".*/*/*.part")):
            (tmp_path / "model.safetensors").write_text("mine")
        return write(*arguments)

    monkeypatch.setattr(os, "pwritev", meddling)
    assert "--overwrite" in cli("merge", checkpoint("dcp-fsdp2-tp2"), tmp_path, status=1).stderr
    assert (tmp_path / "model.safetensors").read_text() == "mine"


@pytest.mark.parametrize("second", ["0_0.distcp", "0_0.safetensors"])
def test_a_second_paddle_save_under_the_first_ones_index(cli, tmp_path, second):
    for name, weights in (("old", ONE), ("new", {**ONE, "b.weight": torch.ones(2)})):
        reshard.convert(dcp.save(weights, tmp_path / f"{name}-in"), tmp_path / name, to="paddle")
    shutil.copy(tmp_path / "new/0_0.distcp", tmp_path / "old" / second)
    assert "second save" in cli("merge", tmp_path / "old", tmp_path / "out", status=1).stderr


def test_a_part_of_a_model_with_any_stem(cli, tmp_path):
    save_file(ONE, tmp_path / "diffusion_pytorch_model-00001-of-00002.safetensors")
    assert "00002-of-00002.safetensors is missing" in cli("verify", tmp_path, status=1).stdout


def test_a_config_with_a_byte_order_mark_is_written_without(cli, tmp_path):
    config = (source := copy_of("hf-safetensors", tmp_path)) / "config.json"
    config.write_text(text := config.read_text(), "utf-8-sig")
    (source / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    (source / "vocab.json").symlink_to("nowhere")
    report = cli("merge", source, tmp_path / "out", "--json").json
    assert json.loads((tmp_path / "out/config.json").read_text("utf-8")) == json.loads(text)
    assert report["dropped"].keys() == {"tokenizer.json", "vocab.json"}


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_config_of_more_layers_gets_a_warning(cli, tmp_path, command):
    source = copy_of("hf-safetensors", tmp_path)
    edit_json(source / "config.json", lambda config: config.update(num_hidden_layers=9))
    assert "lacks model.layers.4." in cli(command, source).stderr


@pytest.mark.parametrize("case", cases_in())
def test_no_sound_case_gets_one(cli, case):
    assert cli("inspect", checkpoint(case)).stderr == ""


@pytest.mark.parametrize("tag", ["step-2/", "/elsewhere/run/step-2"])
def test_a_marker_with_a_path(tmp_path, tag):
    for step in (1, 2):
        dcp.save({"a.weight": torch.full((1,), step)}, tmp_path / f"step-{step}")
    (tmp_path / "latest").write_text(tag)
    assert reshard.open(tmp_path)["a.weight"][0] == 2


def test_an_empty_path(cli):
    assert "empty" in cli("merge", checkpoint("hf-safetensors"), "", status=2).stderr


def test_a_header_of_nothing_but_lists(cli, tmp_path):
    header = b'{"a":[' + b"[]," * 2_000_000 + b"[]]}"
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "far more lists" in cli("inspect", tmp_path / "a.safetensors", status=1).stderr


def test_verifying_nothing_is_no_success(cli, tmp_path):
    source = dcp.save({"epoch": 3}, tmp_path)
    assert "no weights" in cli("verify", source, source, status=1).stdout


def test_a_merged_pdparams_file_verifies(cli, tmp_path):
    cli("merge", checkpoint("dcp-accelerate"), tmp_path / "all.pdparams", "--state", "all")
    cli("verify", checkpoint("dcp-accelerate"), tmp_path / "all.pdparams")
