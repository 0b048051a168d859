"""The newest vLLM loads what reshard writes for it, and reshard reads what it saves."""

import json
import shutil
from importlib.metadata import distributions

import pytest

import reshard
from reshard._consumers.profiles import consumer_named
from tests.support.served import served
from tests.support.tensors import assert_same
from tests.support.vllm import APART, EACH_FAMILY, SPECIAL, Trial, rank_files

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("vllm")]
NEWEST = consumer_named("vllm").newest
CASES = EACH_FAMILY + SPECIAL


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    assert [own.version for own in distributions(name="vllm", path=[str(APART)])] == [NEWEST]
    return Trial(NEWEST, [APART], CASES, tmp_path_factory.mktemp("vllm"))


@pytest.mark.parametrize(("variant", "tp"), CASES)
def test_it_loads_what_is_written_for_it(trial, variant, tp):
    trial.check_loading(variant, tp)


@pytest.mark.parametrize(("variant", "tp"), CASES)
def test_its_own_files_merge_and_serve_as_a_template(trial, variant, tp, tmp_path):
    trial.check_reading(variant, tp, tmp_path)


@pytest.mark.parametrize("variant", ["qwen2", "deepseek_v3", "glm4_moe", "ernie4_5_moe"])
def test_its_own_files_in_the_other_commands(trial, cli, variant, tmp_path):
    own, truth = trial.own(variant, 2), served(variant)
    assert not cli("inspect", own).stderr
    for pair in ((own,), (own, truth), (truth, own), (own, trial.own(variant, 1))):
        assert not cli("verify", *pair).stderr
    assert "vllm>=" in cli("convert", own, tmp_path / "one", "--tp", 1, "--verify").stdout
    assert_same(rank_files(tmp_path / "one"), rank_files(trial.own(variant, 1)))
    reshard.convert(own, tmp_path / "trained", to="megatron", tp=2)
    reshard.merge(tmp_path / "trained", tmp_path / "back")
    assert_same(tmp_path / "back", truth)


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
