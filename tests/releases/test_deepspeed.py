"""Each release of DeepSpeed resumes from what is written for it, and its own files merge.

With RESHARD_RECORD=1, this also renews tests/releases/recorded/deepspeed.
"""

import json
import os

import pytest
import torch
from packaging.version import Version

import reshard
from tests.support import zero_jobs
from tests.support.releases import RECORDED, installed, judge
from tests.support.tensors import assert_same, stored

RELEASES = ["0.14.5", "0.16.9", "0.18.0", "0.19.2", "0.19.3", "0.20.3", "0.20.4"]
# Before 0.16, it calls torch.load as torch did before 2.6.
OLD_TORCH = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "LOCAL_SIZE": "1"}
NATIVE = ["2-to-3", "3-to-2", "fp16-2-to-3", "round-robin", "torch-like-3"]
NATIVE_WEIGHTS = ["weights-to-2", "weights-to-3"]


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return Version(request.param), installed("--no-build-isolation", f"deepspeed=={request.param}")


@pytest.fixture(scope="module")
def run(release, tmp_path_factory):
    folder, (version, path) = tmp_path_factory.mktemp("deepspeed"), release
    judge("deepspeed_resume.py", folder, path=[path], TORCHDYNAMO_DISABLE="1", **OLD_TORCH)
    return version, folder, json.loads((folder / "outcomes.json").read_text())


@pytest.fixture(scope="module")
def native(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    return zero_jobs.judged(
        folder, [*NATIVE, *NATIVE_WEIGHTS, "ep2-to-ep1"], path=[release[1]], **OLD_TORCH
    )


@pytest.mark.parametrize("case", NATIVE)
def test_an_unchanged_script_resumes_from_its_own_files(native, case):
    zero_jobs.assert_resumed(native, case)


def test_experts_reach_another_ep(native):
    """The next step is not compared: in 0.14.5 it depends on EP."""
    assert_same(native("ep2-to-ep1")["saved"]["tensors"], native("ep2-of-2")["saved"]["tensors"])


@pytest.mark.parametrize("case", NATIVE_WEIGHTS)
def test_weights_alone_load_from_its_own_files(native, case):
    zero_jobs.assert_weights_loaded(native, case)


@pytest.mark.parametrize(
    "case", ["own-1-for-1", "own-3-for-3", "elsewhere-for-2", "elsewhere-for-3"]
)
def test_the_next_step_is_that_of_an_unbroken_run(run, case):
    _, folder, outcomes = run
    assert outcomes[case] == "loaded"
    unbroken = stored(folder / f"unbroken-{case[-1]}")
    torch.testing.assert_close(stored(folder / f"resumed-{case}"), unbroken, rtol=0, atol=1e-6)


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_alone_load_or_are_refused(run, stage):
    version, folder, outcomes = run
    case = f"weights-for-{stage}"
    if stage == 3 and version < Version("0.18"):
        assert outcomes[case].startswith("refused")
        return
    assert outcomes[case] == "loaded"
    saved = stored(folder / "saved-2")
    torch.testing.assert_close(stored(folder / f"resumed-{case}"), saved, rtol=0, atol=0)


def test_with_no_stage_it_serves_all_or_asks_for_one(run):
    version, _, outcomes = run
    expected = "refused" if version < Version("0.19.3") else "loaded"
    assert outcomes["no-stage-3"].startswith(expected)


def test_the_default_loads_just_where_the_summary_says(run):
    version, _, outcomes = run
    assert (outcomes["default-2"] == "loaded") == (version < Version("0.20.4"))
    assert (outcomes["default-3"] == "loaded") == (Version("0.19.3") <= version < Version("0.20.4"))


@pytest.mark.parametrize("case", ["own-1", "own-2", "own-3", "theirs-2", "theirs-3"])
def test_its_own_files_merge_to_the_truth(run, case, tmp_path):
    _, folder, _ = run
    reshard.merge(folder / case, tmp_path / "merged.safetensors")
    merged, truth = stored(tmp_path / "merged.safetensors"), stored(folder / f"saved-{case[-1]}")
    torch.testing.assert_close({name: merged[name] for name in truth}, truth, rtol=0, atol=0)


def test_the_record_is_what_it_writes(run):
    version, folder, _ = run
    record, text = RECORDED / f"deepspeed/{version}.json", (folder / "forms.json").read_text()
    if os.environ.get("RESHARD_RECORD"):
        record.write_text(text)
    assert record.read_text() == text
