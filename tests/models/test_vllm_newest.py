"""The newest vLLM loads what reshard writes for it, and reshard reads what it saves.

tests/releases has more cases.
"""

from importlib.metadata import distributions

import pytest

import reshard
from reshard._consumers.profiles import consumer_named
from tests.support.served import served
from tests.support.tensors import assert_same
from tests.support.vllm import APART, EACH_FAMILY, Trial, rank_files

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("vllm")]
NEWEST = consumer_named("vllm").newest
CHAINED = ["qwen2", "deepseek_v3", "glm4_moe", "ernie4_5_moe"]
CASES = [(family, tp) for family, tp in EACH_FAMILY if tp > 1 or family in CHAINED]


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


@pytest.mark.parametrize("variant", CHAINED)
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
