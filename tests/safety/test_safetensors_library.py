"""`--verify` and `verify` have the safetensors library itself open each file."""

import json
import os

import pytest
import safetensors
import torch
from safetensors.torch import save_file

from tests.support.corpus import checkpoint
from tests.support.faulty_writer import with_numeric_metadata, write_faultily
from tests.support.mounts import without
from tests.support.processes import apart, python

SOURCE = checkpoint("hf-safetensors")


@pytest.mark.parametrize("target", ["hf --max-shard-size 9kB", "vllm --tp 2"])
def test_each_file_is_opened(cli, tmp_path, monkeypatch, target):
    opened, real = [], safetensors.safe_open

    def watched(path, *arguments):
        opened.append(os.stat(path).st_ino)
        return real(path, *arguments)

    monkeypatch.setattr(safetensors, "safe_open", watched)
    cli("convert", SOURCE, tmp_path, "--to", *target.split(), "--verify")
    written = [path.stat().st_ino for path in tmp_path.glob("*.safetensors")]
    assert len(written) > 1 and sorted(opened) == sorted(written)


@pytest.mark.parametrize("lacks", [[], ["rename"]])
@pytest.mark.parametrize("shard", ["9kB", "5GB"])
def test_a_faulty_writer_publishes_nothing(cli, tmp_path, monkeypatch, lacks, shard):
    write_faultily(monkeypatch)
    without(monkeypatch, *lacks)
    job = "merge", SOURCE, tmp_path / "out", "--max-shard-size", shard
    said = cli(*job, "--verify", status=1).stderr
    assert f"safetensors {safetensors.__version__} refuses model" in said
    assert not (tmp_path / "out").exists()
    cli(*job)
    cli("inspect", tmp_path / "out")  # reshard's own reader sees no fault.


def test_verify_finds_what_only_the_library_refuses(cli, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(2)}, path, {"format": "pt"})
    path.write_bytes(with_numeric_metadata(path.read_bytes()))
    [problem] = cli("verify", path, "--json", status=1).json["problems"]
    assert f"refuses {path}" in problem
    cli("merge", path, tmp_path / "mended", "--verify")
    assert f"refuses {path}" in cli("verify", path, tmp_path / "mended").stderr
    assert f"refuses {path}" in cli("verify", tmp_path / "mended", path, status=1).stdout


def test_an_old_library_that_lacks_a_dtype_is_no_verdict(tmp_path):
    tensors = {"a": torch.ones(2).to(torch.float8_e4m3fn), "b": torch.ones(2).bfloat16()}
    save_file(tensors, tmp_path / "in.safetensors")
    program = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); from reshard._cli import run; "
        "assert not run(sys.argv[1:]) and 'torch' not in sys.modules"
    )
    job = "merge", tmp_path / "in.safetensors", tmp_path / "out", "--verify", "--json"
    report = json.loads(python("-c", program, apart("old-safetensors"), *job).stdout)
    assert (
        "safetensors 0.4.0 could not open model.safetensors: it lacks float8_e4m3fn. Loading needs "
        "a newer release."
    ) in report["warnings"]


def test_a_file_that_cannot_be_mapped_is_named(cli, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise MemoryError("Cannot allocate memory (os error 12)")

    monkeypatch.setattr(safetensors, "safe_open", refuse)
    said = cli("merge", SOURCE, tmp_path, "--verify").stderr
    assert "could not open model.safetensors: Cannot allocate memory" in said


def test_a_scalar_of_two_4_bit_values_is_refused(cli, tmp_path):
    """Its header would have no axis to count them on, and the library refuses that."""
    pair = torch.tensor(7, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save({"weight": pair}, tmp_path / "in.pt")
    said = cli("merge", tmp_path / "in.pt", tmp_path / "out", status=1).stderr
    assert "safetensors cannot hold weight" in said
