"""Rank files for tensor, expert and pipeline parallelism."""

import shutil

import pytest
import torch

import reshard
from reshard._layout.blocks import grid_layout
from reshard._layout.grids import Grid, Placement, Split
from reshard._pipeline import writing
from tests.programs.model_parallel import CASES
from tests.support.corpus import checkpoint
from tests.support.models import saved
from tests.support.processes import python
from tests.support.releases import RECORDED
from tests.support.tensors import assert_same, tree_of

QUICK = ("tp-fsdp", "pp-tied", "ep-tp")
"""The other cases run with the releases."""


def judged(test):
    return pytest.mark.framework(pytest.mark.xdist_group("model parallel")(test))


def assert_equal_state(one, other):
    report = reshard.verify(one, other, state="all")
    assert report.ok, report.differences
    assert any(name.endswith("exp_avg") for name in report.digests)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    return folder, python("-m", "tests.programs.model_parallel", folder, *QUICK).stdout


@judged
@pytest.mark.parametrize("case", QUICK)
def test_transformers_loads_it_and_reshard_reads_both(runs, cli, case):
    folder, verdicts = runs
    assert f"ok {case}\n" in verdicts
    for name in ("written", "saved"):
        assert_equal_state(folder / case / name, folder / case / "source")
    shown = cli("inspect", folder / case / "saved").stdout
    assert all(f"{axis}={size}" in shown for axis, size in CASES[case][2].items())


@judged
@pytest.mark.parametrize("case", ["ep-tp", "pp-tied"])
@pytest.mark.parametrize("layout", [{"fsdp": 2}, {"fsdp": 1}, {"tp": 2}])
def test_a_recut_keeps_nothing_of_the_old_meshes(runs, tmp_path, case, layout):
    folder = runs[0] / case
    options = {"config": folder / "plain", "for_": "torch==2.13.0+cpu", **layout}
    reshard.convert(folder / "saved", tmp_path / "recut", **options)
    assert_equal_state(tmp_path / "recut", folder / "source")
    reshard.convert(folder / "plain", tmp_path / "direct", to="verl", **options)
    recut, direct = (
        torch.load(next(path.glob("model_*_rank_0.pt")), weights_only=False)
        for path in (tmp_path / "recut", tmp_path / "direct")
    )
    assert recut.keys() == direct.keys()
    for name, tensor in direct.items():
        assert type(recut[name]) is type(tensor), name
        if hasattr(tensor, "placements"):
            assert recut[name].placements == tensor.placements
            assert recut[name].device_mesh == tensor.device_mesh


@pytest.mark.parametrize("release", ["2.8.0", "2.11.0", "2.13.0"])
def test_state_comes_back_from_all_axes_at_once(tmp_path, release):
    case = "verl-fsdp2"
    options = {"tp": 2, "pp": 2, "fsdp": 2, "for_": f"torch=={release}"}
    report = reshard.convert(checkpoint(case), tmp_path / "out", **options)
    assert "cannot build --pp together with --fsdp" in " ".join(report.warnings)
    assert not any("in verl" in line or "resume" in line for line in report.loading)
    assert_equal_state(tmp_path / "out", checkpoint(case))
    reshard.convert(tmp_path / "out", tmp_path / "again")
    assert tree_of(tmp_path / "again").keys() == tree_of(tmp_path / "out").keys()
    assert_equal_state(tmp_path / "again", checkpoint(case))


def test_flat_state_goes_to_stages(tmp_path):
    reshard.convert(RECORDED / "verl/fsdp1", tmp_path / "out", pp=2)
    assert_equal_state(tmp_path / "out", RECORDED / "verl/fsdp1")


def test_experts_that_describe_one_rank_alone_are_refused(cli, tmp_path):
    reshard.convert(checkpoint("verl-fsdp2"), tmp_path / "out", fsdp=2, state="model")
    for file in (tmp_path / "out").glob("model_*"):
        weights = torch.load(file, weights_only=False)
        next(iter(weights.values())).device_mesh._mesh_dim_names = ("ep_fsdp",)
        torch.save(weights, file)
    assert "VeOmni" in cli("merge", tmp_path / "out", tmp_path / "merged", status=1).stderr


def test_a_lost_stage_is_damage(cli, tmp_path):
    reshard.convert(checkpoint("verl-fsdp2"), tmp_path / "out", pp=2)
    shutil.move(tmp_path / "out/model_world_size_2_rank_1.pt", tmp_path)
    assert "rank_1.pt" in cli("merge", tmp_path / "out", tmp_path / "merged", status=1).stderr


@pytest.mark.framework
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--ep", 4, "--fsdp", 2), "must divide their 2. Pass --fsdp 4"),
        (("--ep", 2, "--names", "keep"), "only if the experts are stacked"),
        (("--tp", 2, "--for", "torch==2.4.1"), "torch 2.5 and later"),
    ],
)
def test_refusals(cli, tmp_path, options, cause):
    job = "convert", saved("qwen3_moe"), tmp_path / "out", "--to", "verl"
    assert cause in cli(*job, *options, status=1).stderr


def convert_with(split, folder, monkeypatch):
    grid = Grid((("pp", 1), ("ep", 1), ("fsdp", 2), ("tp", 4)))
    layout = grid_layout(grid, lambda entry: Placement((split, Split("fsdp", 0))))
    monkeypatch.setattr(writing, "layout_for", lambda *_: layout)
    whole = torch.arange(32.0).view(16, 2)
    torch.save({"w": whole}, folder / "one.pt")
    reshard.convert(folder / "one.pt", folder / "out", to="verl", fsdp=8)
    return whole


@pytest.mark.parametrize(
    ("split", "rows"),
    [
        (Split("tp", 0, (8, 8)), [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]),
        (Split("tp", 0, (16,), (2,)), [[0, 1, 2, 3]] * 2 + [[8, 9, 10, 11]] * 2 + [[4, 5, 6, 7]]),
    ],
)
def test_fused_halves_and_repeated_heads(tmp_path, monkeypatch, split, rows):
    whole = convert_with(split, tmp_path, monkeypatch)
    for rank, own in enumerate(rows):
        file = tmp_path / f"out/model_world_size_8_rank_{rank}.pt"
        assert torch.equal(torch.load(file, weights_only=False)["w"].to_local(), whole[own])
    assert_same(dict(reshard.open(tmp_path / "out").full()), {"w": whole})


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        (Split("tp", 0, (8, 4, 4)), "only if they are equal"),
        (Split("tp", 0, (8, 8), (None, 2)), "cannot repeat one part alone"),
    ],
)
def test_what_a_dtensor_cannot_express(tmp_path, monkeypatch, split, cause):
    with pytest.raises(reshard.Error, match=cause):
        convert_with(split, tmp_path, monkeypatch)
