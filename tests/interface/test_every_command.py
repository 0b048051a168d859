"""Each command of the installed program. `make test-oldest` runs it on the oldest dependencies."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import corpus
from tests.support.processes import ENVIRONMENT
from tests.support.tensors import assert_same

CASE = "dcp-fsdp2-adam-uneven"
pytestmark = pytest.mark.long


@pytest.fixture
def run(tmp_path):
    def call(*arguments):
        command = [Path(sys.executable).with_name("reshard"), *map(str, arguments)]
        result = subprocess.run(
            command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
        )
        assert not result.returncode, result.stdout + result.stderr
        return result.stdout

    return call


def test_looking(run, tmp_path):
    source = corpus.checkpoint(CASE)
    assert "merge" in run("--help") and "llama" in run("families")
    assert json.loads(run("inspect", source, "--json"))["format"] == "dcp"
    run("inspect", source, "--html", "page.html")
    assert "</html>" in (tmp_path / "page.html").read_text()
    run("verify", source, "--save", "digests.json")
    assert "the same" in run("verify", source, "digests.json")


def test_writing(run, tmp_path):
    run("convert", corpus.checkpoint(CASE), "two", "--fsdp", 2, "--verify")
    run("merge", "two", "model", "--verify")
    run("average", "two", "model", "mean", "--weights", "1,3")
    assert_same(tmp_path / "model", corpus.truth(CASE))
    assert_same(tmp_path / "mean", corpus.truth(CASE))


@pytest.mark.parametrize("target", ["megatron", "megatron-legacy", "paddle", "vllm"])
def test_renaming_and_casting(run, target):
    source = corpus.checkpoint("hf-safetensors")
    run("convert", source, "out", "--to", target, "--tp", 2, "--dtype", "fp16")
    run("merge", "out", "back", "--names", "hf")
    assert "the same" in run("verify", source, "back", "--dtype", "fp16")


def test_deltas(run, tmp_path):
    source = corpus.checkpoint("hf-safetensors")
    run("merge", source, "old")
    run("merge", source, "coarse", "--quantize", "fp8")
    run("merge", "coarse", "new", "--dequantize")
    run("delta", "create", "old", "new", "stream")
    run("delta", "apply", "old", "stream", "local")
    assert_same(tmp_path / "local", tmp_path / "new")
