"""What DeepSpeed, FSDP, fairscale, XLA and nanotron really save on each rank."""

import re

import pytest

import reshard
from tests.support.releases import installed, judge
from tests.support.tensors import assert_same, stored


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    path = [
        installed("torch-xla==2.9.0"),
        installed("fairscale==0.4.13"),
        installed("nanotron==0.4", "dacite==1.9.2"),
    ]
    cases = "zero3", "fsdp1", "dtensors", "fairscale", "nanotron", "xla"
    judge("rank_saves.py", folder, *cases, path=path)
    return folder


@pytest.mark.parametrize("case", ["all", "large", "lora"])
def test_the_advice_for_an_ungathered_save_gives_the_weights(cli, saved, tmp_path, case):
    source = saved / "zero3" / case
    cli("inspect", source, status=1)
    cli("verify", source, status=1)
    error = cli("merge", source, tmp_path / "out", status=1).stderr
    assert "ZeRO-3" in error
    step = re.search(r"may be in (\S+): pass that", error)[1]
    assert_same(dict(reshard.open(step).full()), f"{source}.safetensors")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("zero3/all-pieces.pt", "flat pieces"),
        *((f"fsdp1/llama-{rank}.pt", "flat pieces") for rank in "ab"),
        *((f"fsdp1/plain-{rank}.pt", "FSDP") for rank in "ab"),
        *((f"fsdp1/flat-{rank}.pt", "_flat_param") for rank in "ab"),
        ("fsdp1/local", "_flat_param"),
    ],
)
def test_one_ranks_flat_pieces(cli, saved, tmp_path, case, words):
    assert words in cli("verify", saved / case, status=1).stdout
    assert words in cli("merge", saved / case, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    "case",
    [
        *("xla/flat", "xla/unflat", "xla/rows", "fairscale/flat", "fairscale/unflat"),
        *("nanotron/run", "nanotron/numpy1", "fsdp1/sharded"),
        *("dtensors/bare", "dtensors/words", "dtensors/folders"),
    ],
)
def test_ranks_that_record_their_cuts(cli, saved, tmp_path, case):
    cli("merge", saved / case, tmp_path / "out", "--verify")
    assert_same(tmp_path / "out", saved / f"{case}.safetensors")


def test_the_dtensors_of_two_steps_in_one_folder(cli, saved, tmp_path):
    steps = saved / "dtensors/steps"
    error = cli("merge", steps, tmp_path / "out", status=1).stderr
    first = re.search(r"its first file, such as (.*)\.$", error)[1]
    assert "all 2 are read" in cli("merge", first, tmp_path / "out").stderr
    assert_same(tmp_path / "out", f"{steps}.safetensors")
    doubled = {name: 2 * tensor for name, tensor in stored(tmp_path / "out").items()}
    assert_same(dict(reshard.open(steps / "step20_1.pt").full()), doubled)
