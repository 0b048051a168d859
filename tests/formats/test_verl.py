"""Per-rank state dicts that the real torch saved."""

import pytest
import torch

import reshard
from tests.support.corpus import cases, checkpoint, copy_of, truth
from tests.support.processes import python
from tests.support.tensors import assert_same, stored


def judged(test):
    return pytest.mark.framework(pytest.mark.xdist_group("rank files")(test))


@pytest.mark.parametrize("layout", [None, (), ("--fsdp", 1), ("--fsdp", 11)])
@pytest.mark.parametrize("case", cases("verl"))
def test_the_truth(cli, tmp_path, case, layout):
    source = checkpoint(case)
    if layout is not None:
        cli("convert", source, source := tmp_path / "verl", *layout)
        assert (source / "huggingface" / "config.json").exists()
    for state, name in (("model", "weights"), ("optimizer", "optimizer")):
        if truth(case, name).exists():
            cli("merge", source, tmp_path / name, "--names", "keep", "--state", state)
            assert_same(tmp_path / name, truth(case, name))


def test_each_new_rank_gets_an_old_ranks_extra_state(tmp_path):
    source = copy_of("verl-fsdp2", tmp_path)
    for rank in range(3):
        state = {"lr_scheduler": {"last_epoch": 4}, "rng": {"cpu": torch.full([3], rank)}}
        torch.save(state, source / f"extra_state_world_size_3_rank_{rank}.pt")
    reshard.convert(source, tmp_path / "out", fsdp=5)
    saved = [
        torch.load(tmp_path / f"out/extra_state_world_size_5_rank_{rank}.pt") for rank in range(5)
    ]
    assert [state["rng"]["cpu"][0] for state in saved] == [0, 1, 2, 0, 1]
    assert saved[4]["lr_scheduler"] == {"last_epoch": 4}


def test_rank_files_of_two_steps(cli, tmp_path):
    source = copy_of("verl-fsdp2", tmp_path)
    for rank, step in enumerate((10, 20, 10)):
        torch.save(
            {"lr_scheduler": {"last_epoch": step}},
            source / f"extra_state_world_size_3_rank_{rank}.pt",
        )
    assert "is of step 20" in cli("merge", source, tmp_path / "out", status=1).stderr


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    python("-m", "tests.programs.rank_files", folder)
    return folder


@judged
def test_strided_and_replicated_placements(cli, saved, tmp_path):
    tensors = dict(reshard.open(saved / "placements").full())
    assert_same(
        tensors,
        dict.fromkeys(
            ("over_tp", "strided", "both", "copies", "buffer"), torch.arange(112.0).view(16, 7)
        ),
    )
    assert "Partial" in cli("merge", saved / "partial", tmp_path / "out", status=1).stderr


@judged
def test_sharded_tensors(saved):
    expected = stored(saved / "fsdp1.safetensors")
    assert_same({name: reshard.open(saved / "fsdp1")[name][...] for name in expected}, expected)
    assert_same(saved / "fsdp1-two.safetensors", expected)
    state = reshard.open(saved / "fsdp1", state="optimizer", include="*.exp_avg")
    assert_same(dict(state.full()), saved / "fsdp1-moments.safetensors")


@judged
def test_positions_are_named_only_where_one_reading_fits(cli, saved, tmp_path):
    state = reshard.open(saved / "frozen", state="optimizer", include="*.exp_avg")
    assert_same(dict(state.full()), saved / "frozen.safetensors")
    result = cli("convert", saved / "ambiguous", tmp_path / "out", "--to", "dcp", status=1)
    assert "which of the" in result.stderr and "frozen" in result.stderr


@judged
def test_other_names_for_the_files(saved):
    assert_same(*(dict(reshard.open(saved / name).full()) for name in ("accelerate", "ambiguous")))
