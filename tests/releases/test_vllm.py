"""Real releases of vLLM load what reshard writes for them, and their own files merge."""

import json
import shutil

import pytest

import reshard
from tests.support import releases
from tests.support.served import served
from tests.support.tensors import assert_same
from tests.support.vllm import APART, EACH_FAMILY, SPECIAL, Trial, rank_files

CASES = EACH_FAMILY + SPECIAL
each_case = pytest.mark.parametrize(("variant", "tp"), CASES)


@pytest.fixture(scope="module", params=["0.11.0", "0.19.1", "0.36.0"])
def trial(request, tmp_path_factory):
    path = [releases.installed(f"vllm=={request.param}"), APART]
    return Trial(request.param, path, CASES, tmp_path_factory.mktemp("vllm"))


@each_case
def test_it_loads_what_is_written_for_it(trial, variant, tp):
    trial.check_loading(variant, tp)


@each_case
def test_its_own_files_merge_and_serve_as_a_template(trial, variant, tp, tmp_path):
    trial.check_reading(variant, tp, tmp_path)


@pytest.mark.parametrize("trial", ["0.36.0"], indirect=True)
def test_pipeline_stages_a_bare_config_and_the_usual_names(trial, cli, tmp_path):
    """Its own stages, recut or followed, load. So do other outputs, unless their names are old."""
    staged = {name: tmp_path / f"{name}-2x2" for name in ("qwen2", "deepseek_v3")}
    saved = trial.verdicts([(own, served(name)) for name, own in staged.items()], "--save")
    assert saved == [f"ok {own.name}" for own in staged.values()]
    pairs = []
    for name, own in staged.items():
        reshard.merge(own, tmp_path / f"{name}-merged")
        assert_same(tmp_path / f"{name}-merged", served(name))
        reshard.convert(own, tmp_path / f"{name}-joined", tp=2)
        assert_same(rank_files(tmp_path / f"{name}-joined"), rank_files(trial.own(name, 2)))
        kept = reshard.convert(own, tmp_path / f"{name}-kept", for_="vllm")
        assert kept.loading[-1].endswith("--tensor-parallel-size 2 --pipeline-parallel-size 2")
        assert_same(rank_files(tmp_path / f"{name}-kept"), rank_files(own))
        reshard.convert(served(name), tmp_path / f"{name}-like", like=own)
        pairs.append((tmp_path / f"{name}-like", served(name)))
        error = cli("convert", own, tmp_path / "no", "--for", "vllm==0.31.0", status=1).stderr
        assert "--tp 2" in error
    bare = shutil.copytree(served("deepseek_v3"), tmp_path / "bare")
    config = json.loads((bare / "config.json").read_text())
    del config["topk_method"], config["scoring_func"], config["moe_layer_freq"]
    (bare / "config.json").write_text(json.dumps(config))
    reshard.convert(bare, tmp_path / "stated", to="vllm", for_="vllm")
    reshard.convert(served("llama"), tmp_path / "usual", to="vllm")
    pairs += [(tmp_path / "stated", served("deepseek_v3")), (tmp_path / "usual", served("llama"))]
    *good, usual = trial.verdicts(pairs)
    assert good == [f"ok {folder.name}" for folder, _ in pairs[:-1]]
    assert "Missing keys" in usual
