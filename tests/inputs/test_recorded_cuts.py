"""Ranks that record their cuts merge: nanotron's, and those of XLA's and fairscale's FSDP."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support.corpus import REPORTS
from tests.support.tensors import assert_same, stored

NANOTRON, XLA, FAIRSCALE = "nanotron-tp2-pp2", "xla-fsdp-flat", "fairscale-fsdp-flat"
QKV = "10/model/model/decoder/0/qkv_proj"
SHARD = "model_weight_pp-rank-0-of-2_tp-rank-1-of-2.safetensors"


def copy(case, tmp_path):
    return shutil.copytree(REPORTS / case / "ckpt", tmp_path / "run")


def truth(case):
    return stored(REPORTS / case / "weights.safetensors")


@pytest.mark.parametrize("case", [NANOTRON, XLA, FAIRSCALE])
def test_merging_and_converting(cli, tmp_path, case):
    source = REPORTS / case / "ckpt"
    assert not cli("merge", source, tmp_path / "out").stderr
    assert_same(tmp_path / "out", truth(case))
    cli("convert", source, tmp_path / "converted")
    cli("verify", tmp_path / "converted", source, "--state", "model")


@pytest.mark.parametrize("inner", ["", "10", "10/model", "10/model/model", QKV])
def test_each_path_to_a_nanotron_step(tmp_path, inner):
    run = copy(NANOTRON, tmp_path)
    shutil.copytree(run / "10", run / "5")
    (run / "latest.txt").write_text("10")
    assert_same(dict(reshard.open(run / inner).full()), truth(NANOTRON))


def test_one_file_of_nanotron(cli, tmp_path):
    source = REPORTS / NANOTRON / "ckpt"
    error = cli("merge", source / QKV / SHARD, tmp_path / "out", status=1).stderr
    assert f"Pass its folder, {source}/10." in error


def test_what_a_nanotron_checkpoint_lacks_is_named(cli, tmp_path):
    run = copy(NANOTRON, tmp_path)
    (run / QKV / SHARD).unlink()
    assert f"{SHARD} is missing" in cli("inspect", run, status=1).stdout
    shutil.rmtree(run / "10/model/model/decoder/0")
    shutil.rmtree(run / "10/model/model/embedding")
    assert "no file of the pipeline stage 0" in cli("verify", run, status=1).stdout


@pytest.mark.parametrize("config", [None, {"num_hidden_layers": 2}, {"tie_word_embeddings": False}])
def test_the_last_stage_of_nanotron_is_missing(cli, tmp_path, config):
    step = copy(NANOTRON, tmp_path) / "10"
    (step / "model/model/decoder/1").rename(tmp_path / "layer")
    if config:
        shutil.copytree(tmp_path / "layer/norm", step / "model/model/final_norm")
        assert "only a norm and a tied head" in cli("verify", step).stderr
        (step / "model_config.json").write_text(json.dumps(config))
    assert "no file of the pipeline stage 1" in cli("verify", step, status=1).stdout
    (tmp_path / "layer").rename(step / "model/model/decoder/1")
    assert not cli("verify", step).stderr


def test_a_nanotron_step_that_is_called_model(tmp_path):
    step = (copy(NANOTRON, tmp_path) / "10").rename(tmp_path / "model")
    assert_same(dict(reshard.open(step / "model").full()), truth(NANOTRON))


def test_two_layouts_in_one_nanotron_folder(cli, tmp_path):
    run = copy(NANOTRON, tmp_path)
    shutil.copy(run / QKV / SHARD, run / QKV / SHARD.replace("1-of-2", "1-of-4"))
    assert "different saves" in cli("merge", run, tmp_path / "out", status=1).stderr


def test_nanotrons_old_forms_and_its_experts(tmp_path):
    whole, folder = torch.arange(32.0).view(8, 4), tmp_path / "10/model/mlp"
    folder.mkdir(parents=True)

    def put(name, data, **header):
        save_file({"data": data.contiguous()}, folder / f"model_{name}.safetensors", header)

    for tp in range(2):
        ranks = f"pp-rank-0-of-1_tp-rank-{tp}-of-2"
        put(f"model_old.safetensors_{ranks}", whole.chunk(2, 1)[tp], concat_dim="1")
        for ep in range(2):
            at, rest = 2 * (2 * ep + tp), "|None,None,None"
            pairs = f"None,None,None{rest}#{at},{at + 2},None{rest}"
            header = {"local_global_slices_pairs": pairs, "unsharded_shape": "(8, 4)"}
            put(f"experts_{ranks}_exp-rank-{ep}-of-2", whole[at : at + 2], **header)
    expected = {"mlp.old": whole, "mlp.experts": whole}
    assert_same(dict(reshard.open(tmp_path).full()), expected)


@pytest.mark.parametrize("case", [NANOTRON, XLA])
def test_optimizer_state_is_left_out_and_named(cli, tmp_path, case):
    run = copy(case, tmp_path)
    if case == NANOTRON:
        (run / "10/optimizer").mkdir()
        torch.save({}, run / "10/optimizer/optimizer_pp-0-of-2_tp-0-of-2_exp-0-of-1.pt")
    job = "convert", run, tmp_path / "out", "--to", "dcp"
    assert "Pass --state model" in cli(*job, "--state", "all", status=1).stderr
    assert "It is left out" in cli(*job, "--dry-run").stderr
    dropped = cli(*job, "--state", "model", "--json").json["dropped"]
    assert any(name.startswith("optimizer") for name in dropped)
    assert_same(dict(reshard.open(tmp_path / "out").full()), truth(case))


@pytest.mark.parametrize("case", [XLA, FAIRSCALE])
def test_one_file_of_flat_shards(cli, tmp_path, case):
    first, *_, last = sorted(copy(case, tmp_path).iterdir())
    assert "only one rank's file" in cli("merge", last, tmp_path / "out").stderr
    assert_same(tmp_path / "out", truth(case))
    last.unlink()
    for source in (first, first.parent):
        assert "files of all ranks" in cli("merge", source, tmp_path / "less", status=1).stderr


def test_xlas_files_go_by_their_own_ranks_whatever_their_names(cli, tmp_path):
    run = copy(XLA, tmp_path)
    for file, name in zip(sorted(run.iterdir()), "cab", strict=True):
        file.rename(run / f"{name}.pth")
    assert_same(dict(reshard.open(run).full()), truth(XLA))
    torch.save(torch.load(run / "a.pth") | {"epoch": 5}, run / "a.pth")
    assert "different saves" in cli("merge", run, tmp_path / "out", status=1).stderr


def test_xlas_files_need_no_layout_but_all_ranks(cli, tmp_path):
    run, layout = copy(XLA, tmp_path), tmp_path / "layout.toml"
    layout.write_text("[mesh]\nrank = 3")
    assert "Leave out" in cli("inspect", run, "--from-layout", layout, status=1).stderr
    cli("inspect", run)
    for file in sorted(run.iterdir())[1:]:
        file.unlink()
    assert "master_only=False" in cli("inspect", run, status=1).stderr


def test_flat_shards_of_each_model_part(cli, tmp_path):
    run = copy(FAIRSCALE, tmp_path)
    for file in sorted(run.iterdir()):
        saved = torch.load(file)
        for part in range(2):
            torch.save(saved, run / file.name.replace("-shard", f"-model_part-{part}-shard"))
            saved["model"]["flat_param_0"] *= -1
        file.unlink()
    assert "[mesh] has tp = 2." in cli("merge", run, tmp_path / "out", status=1).stderr
    layout = tmp_path / "layout.toml"
    layout.write_text("[mesh]\ntp = 2\n")
    job = "merge", run, tmp_path / "out", "--from-layout", layout
    assert "Give it a split" in cli(*job, status=1).stderr
    layout.write_text('[mesh]\ntp = 2\n[[tensors]]\nmatch = "?.weight"\nsplit = { tp = 0 }')
    cli(*job)
    whole = truth(FAIRSCALE)
    cut = {name: torch.cat([whole[name], -whole[name]]) for name in ("0.weight", "2.weight")}
    assert_same(tmp_path / "out", whole | cut)
