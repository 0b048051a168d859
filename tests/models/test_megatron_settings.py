"""A family's say on the settings of Megatron that change what its weights mean."""

import shutil
from argparse import Namespace

import pytest
import torch

import reshard
from tests.support.tiny_families import saved

GAMMA = "layernorm_zero_centered_gamma"


def trained(tmp_path, family, yaml=None, **args):
    """A checkpoint with no config, and with these args, or else this model in run_config.yaml."""
    run = tmp_path / "run"
    reshard.convert(saved(family), run, to="megatron")
    (run / "config.json").unlink()
    common = {"iteration": 0, "checkpoint_version": 3.0}
    if yaml:
        (run / "release/run_config.yaml").write_text(f"model:\n  {yaml}\n")
    else:
        common["args"] = Namespace(**args)
    torch.save(common, run / "release/common.pt")
    return run


def assert_merges(source, family, out):
    reshard.merge(source, out, config=saved(family))
    assert reshard.verify(out, saved(family)).ok
    shutil.rmtree(out)


@pytest.mark.parametrize("name", [GAMMA, "apply_layernorm_1p"])
def test_a_family_needs_its_flag(tmp_path, name):
    assert_merges(trained(tmp_path, "gemma", swiglu=False, **{name: True}), "gemma", tmp_path / "o")
    without = trained(tmp_path / "without", "gemma", **{name: False})
    with pytest.raises(reshard.Error, match=f"{name} off.*--names keep"):
        reshard.merge(without, tmp_path / "out", config=saved("gemma"))
    reshard.merge(without, tmp_path / "out", config=saved("gemma"), names="keep")
    assert reshard.verify(tmp_path / "out", without, names="keep").ok


def test_a_trainers_settings_count_as_args(tmp_path):
    with pytest.raises(reshard.Error, match=f"{GAMMA} off"):
        run = trained(tmp_path, "gemma", f"{GAMMA}: false")
        reshard.merge(run, tmp_path / "out", config=saved("gemma"))


@pytest.mark.parametrize("through", ["megatron", "megatron-legacy", "dcp"])
def test_the_settings_outlast_jobs_that_have_no_config(tmp_path, through):
    run = trained(tmp_path, "gemma", f"{GAMMA}: true")
    reshard.convert(run, tmp_path / "a", to=through, names="keep")
    reshard.convert(tmp_path / "a", tmp_path / "b", to="megatron-legacy", names="keep")
    llama = tmp_path / "llama.json"
    llama.write_text((saved("gemma") / "config.json").read_text().replace('"gemma"', '"llama"'))
    for name in "ab":
        with pytest.raises(reshard.Error, match=GAMMA):
            reshard.merge(tmp_path / name, tmp_path / "out", config=llama)
        assert_merges(tmp_path / name, "gemma", tmp_path / "out")


def test_a_checkpoint_with_no_config_serves_as_a_template_and_for_comparing(tmp_path):
    run = trained(tmp_path, "gemma", **{GAMMA: True})
    reshard.convert(saved("gemma"), tmp_path / "out", like=run)
    assert reshard.verify(tmp_path / "out", run).ok
    assert reshard.verify(saved("gemma"), run, names="megatron").ok


def test_new_args_have_the_familys_settings(tmp_path):
    report = reshard.convert(saved("gemma"), tmp_path, to="megatron")
    assert any(f"must have {GAMMA}=True" in line for line in report.loading)
    args = torch.load(tmp_path / "release/common.pt", weights_only=False)["args"]
    assert (args.apply_layernorm_1p, getattr(args, GAMMA), args.swiglu) == (True, True, False)


def test_an_indexer_of_before_0_19_has_another_order(tmp_path):
    source = saved("deepseek_v32")
    with pytest.raises(reshard.Error, match=r"rotary rows first only from 0\.19"):
        reshard.convert(source, tmp_path / "old", to="megatron", for_="megatron-core==0.18")
    reshard.convert(source, tmp_path / "new", to="megatron", for_="megatron-core==0.19")
    older = trained(tmp_path, "deepseek_v32", dsa_indexer_n_heads=8)
    with pytest.raises(reshard.Error, match="lacks dsa_indexer_rope_interleaved"):
        reshard.merge(older, tmp_path / "out", config=source)
    reshard.merge(older, tmp_path / "kept", config=source, names="keep")
