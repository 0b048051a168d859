"""The real FSDP2 and `dcp.load`, on several ranks, judge DCP output and `reshard.load`."""

import json

import pytest

import reshard
from tests.support.processes import python
from tests.support.tensors import assert_same

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("dcp-on-ranks")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    python("-m", "tests.programs.dcp_on_ranks", folder)
    return folder


def result(folder, name, rank=0):
    return json.loads((folder / f"{name}.{rank}.json").read_text())


@pytest.mark.parametrize("name", ["two", "per-rank-two"])
def test_a_run_saved_on_three_ranks_resumes_on_two(folder, name):
    assert sorted(path.name for path in (folder / name).glob("*.distcp")) == [
        "__0_0.distcp",
        "__1_0.distcp",
    ]
    assert result(folder, name) == pytest.approx(result(folder, "unbroken"), rel=1e-5)
    assert result(folder, "control") != pytest.approx(result(folder, "unbroken"), rel=1e-3)


def test_an_index_for_each_rank(folder, tmp_path):
    assert not (folder / "per-rank" / ".metadata").exists()
    reshard.merge(folder / "per-rank", tmp_path)
    assert_same(tmp_path, folder / "saved.safetensors")


@pytest.mark.parametrize("name", ["dcp-load", "reshard-load", "nested"])
def test_loading_into_sharded_models(folder, name):
    assert_same(folder / f"{name}.safetensors", folder / "saved.safetensors")


def test_load_fills_optimizer_state(folder):
    state = reshard.open(folder / "three", state="optimizer", include="*.exp_avg")
    expected = {name.removesuffix(".exp_avg"): tensor for name, tensor in state.full()}
    assert_same(folder / "moments.safetensors", expected)


@pytest.mark.parametrize("rank", range(4))
def test_each_rank_reads_its_own_shard(folder, rank):
    outcomes = result(folder, "placements", rank)
    assert [equal for equal, _ in outcomes.values()] == [True] * 6
    assert max(share for _, share in outcomes.values()) < 0.51
    assert outcomes["ShardedTensor"][1] < 0.26
    assert outcomes["(Shard(dim=0), Shard(dim=0))"][1] < 0.26
