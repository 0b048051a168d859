"""The real DeepSpeed resumes a Universal Checkpoint at another PP, TP, EP or stage."""

import pytest
import torch

import reshard
from tests.support.parallel_zero import MOVES, whole_truth
from tests.support.releases import judge
from tests.support.tensors import assert_same, stored

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("deepspeed-parallel")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    judge("deepspeed_parallel.py", folder, "theirs", *MOVES)
    return folder


@pytest.mark.parametrize("move", MOVES)
def test_masters_and_moments_are_exact(folder, move):
    resumed, saved = stored(folder / f"{move}.safetensors"), whole_truth(MOVES[move][0])
    if move == "autotp-zero-3-to-1":  # DeepSpeed restores no frozen weight.
        for name in [name for name in saved if "layers.0.mlp" in name]:
            del resumed[name], saved[name]
    if move == "fused-to-tp-4":  # The 54 rows of the vocabulary are padded to 56.
        ends = [name for name in saved if "embed" in name]
        saved |= {name: torch.nn.functional.pad(saved[name], (0, 0, 0, 2)) for name in ends}
    assert_same(resumed, saved)


def test_deepspeeds_own_universal_checkpoint_of_autotp(folder):
    merged = folder / "theirs.safetensors"
    reshard.merge(folder / "theirs", merged, names="keep", state="all")
    assert_same(merged, whole_truth("deepspeed-3d-autotp-zero2"))
