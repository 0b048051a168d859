"""The real Lightning saves under each strategy, and resumes from what reshard makes of that."""

import pytest
import torch

import reshard
from tests.support.releases import installed, judge
from tests.support.tensors import assert_same, comparable

PACKAGES = "lightning==2.6.6 lightning-utilities==0.15.3 torchmetrics==1.9.0 ema-pytorch==0.8.3"
SHARDED, ZERO = ["fsdp", "model-parallel"], ["zero2", "zero3"]
FABRIC = ["fabric-fsdp", "fabric-model-parallel"]


def outcomes(step, folder):
    result = judge("lightning_runs.py", step, folder, path=[installed(*PACKAGES.split())])
    return [line for line in result.stdout.splitlines() if line.startswith(("ok ", "FAIL "))]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    names = [*SHARDED, *ZERO, *FABRIC]
    assert outcomes("save", folder) == [f"ok {name}" for name in (*names, "averages")]
    for name in names:
        saved, one = folder / name / "saved.ckpt", folder / name / "one.ckpt"
        reshard.convert(saved, one, to="torch")
        reshard.convert(saved, folder / name / "weights.ckpt", to="torch", state="model")
        if name not in ZERO:
            reshard.convert(one, folder / name / "back.ckpt", like=saved)
    averages = folder / "averages"
    reshard.merge(averages / "in-module.ckpt", averages / "ema.pt", include="ema.*")
    reshard.merge(averages / "in-callback.ckpt", averages / "swa.pt", include="callbacks.*")
    return folder


@pytest.fixture(scope="module")
def loaded(runs):
    return outcomes("load", runs)


def both_trees(folder):
    return (torch.load(folder / name, weights_only=False) for name in ("one.ckpt", "theirs.pt"))


@pytest.mark.parametrize("name", [*SHARDED, *FABRIC])
def test_the_file_is_what_consolidate_checkpoint_gives(runs, name):
    ours, theirs = both_trees(runs / name)
    assert comparable(ours) == comparable(theirs)


@pytest.mark.parametrize("name", ZERO)
def test_the_file_has_what_lightning_takes_from_deepspeed(runs, name):
    ours, theirs = both_trees(runs / name)
    assert_same(ours.pop("state_dict"), theirs.pop("state_dict"))
    assert ours.keys() - theirs.keys() == {"optimizer_states"}
    of_partitions = {"buffer_names", "param_shapes", "shared_params"}
    of_partitions |= {"frozen_param_shapes", "frozen_param_fragments"}
    for key in theirs.keys() - of_partitions:
        assert comparable(ours[key]) == comparable(theirs[key]), key


@pytest.mark.parametrize("name", [*SHARDED, *ZERO, *FABRIC])
def test_verify_finds_the_same_state(runs, name):
    sides = [runs / name / "saved.ckpt", runs / name / "one.ckpt"]
    for report in (reshard.verify(*sides), reshard.verify(*reversed(sides))):
        assert report.ok, report.differences
        assert any(name.endswith(".exp_avg") for name in report.digests)


@pytest.mark.parametrize(
    "load",
    [
        *(f"{name} {way}" for name in (*SHARDED, *ZERO) for way in ("alone", "weights")),
        *(f"{name} {file}" for name in (*SHARDED, *FABRIC) for file in ("one.ckpt", "back.ckpt")),
        "averages",
    ],
)
def test_lightning_loads_it_and_gives_the_outputs_of_an_unbroken_run(loaded, load):
    assert f"ok {load}" in loaded, [line for line in loaded if line.startswith("FAIL")]
