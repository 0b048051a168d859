"""Checkpoints that the real frameworks wrote give their true tensors."""

import pytest

from tests.support.corpus import cases, checkpoint, truth
from tests.support.tensors import assert_same, stored

CASES = cases("dcp", "paddle", "hf")
WITH_OPTIMIZER = [case for case in CASES if truth(case, "optimizer").exists()]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("memory", ["256MiB", "4KiB"])
def test_weights(cli, tmp_path, case, memory):
    cli("merge", checkpoint(case), tmp_path, "--names", "keep", "--max-memory", memory)
    assert_same(tmp_path, truth(case))


@pytest.mark.parametrize("case", WITH_OPTIMIZER)
def test_optimizer_state(cli, tmp_path, case):
    cli("merge", checkpoint(case), tmp_path, "--names", "keep", "--state", "optimizer")
    assert_same(tmp_path, truth(case, "optimizer"))


@pytest.mark.parametrize("case", WITH_OPTIMIZER)
def test_merged_state_is_still_told_from_weights(cli, tmp_path, case):
    both = tmp_path / "both.safetensors"
    cli("merge", checkpoint(case), both, "--names", "keep", "--state", "all")
    assert_same(both, stored(truth(case)) | stored(truth(case, "optimizer")))
    cli("merge", both, tmp_path / "weights", "--names", "keep")
    assert_same(tmp_path / "weights", truth(case))


@pytest.mark.parametrize("case", CASES)
def test_inspect_lists_the_true_tensors(cli, case):
    report = cli("inspect", checkpoint(case), "--json").json
    assert report["problems"] == []
    assert report["format"] == ("dcp-hf" if case == "dcp-hf-writer" else case.split("-")[0])
    for kind, state in (("weight", "weights"), ("optimizer", "optimizer")):
        expected = stored(truth(case, state)) if truth(case, state).exists() else {}
        listed = {name: t for name, t in report["tensors"].items() if t["kind"] == kind}
        assert {name: (f"torch.{t['dtype']}", t["shape"]) for name, t in listed.items()} == {
            name: (str(tensor.dtype), list(tensor.shape)) for name, tensor in expected.items()
        }
        for tensor in listed.values():
            assert all((checkpoint(case) / shard["file"]).is_file() for shard in tensor["shards"])
