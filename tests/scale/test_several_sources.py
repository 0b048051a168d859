"""A job with several sources gives the same bytes however it is run, and guards them all."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._engine import watermark
from tests.support.crashes import killed
from tests.support.processes import python, started
from tests.support.tensors import assert_same, stored, tree_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]
SMALL_FILES = {"max_shard_size": "1MB"}


@pytest.fixture
def models(fine_tunes, tmp_path, monkeypatch):
    """A working folder with `base`, and the adapters `one` and `two`."""
    monkeypatch.chdir(shutil.copytree(fine_tunes, tmp_path / "work"))
    return tmp_path / "work"


def fold(dst, adapter="one", **options):
    return reshard.merge(adapter, dst, base="base", **SMALL_FILES, **options)


def average(dst, sources=("one", "two"), weights=(1, 2), **options):
    return reshard.average(sources, dst, base="base", weights=weights, **SMALL_FILES, **options)


def interrupt(monkeypatch, job):
    writes = []

    def is_due(count, call, arguments):
        writes.extend(arguments[1] if call == "pwritev" else ())
        return sum(map(len, writes)) > 2_000_000

    monkeypatch.setattr(watermark, "BYTES_BETWEEN_MARKS", 1 << 18)
    assert killed(monkeypatch, lambda: job("out", workers=1, max_memory="512KiB"), is_due)


def test_one_pass_gives_the_bytes_of_several(models):
    fold("folded-one")
    fold("folded-two", "two")
    reshard.average(["folded-one", "folded-two"], "mean", weights=[1, 2])
    reshard.merge("mean", "in-steps", quantize="fp8", **SMALL_FILES)
    report = average("at-once", quantize="fp8", verify=True)
    assert "Averaging 1/3 of one, 2/3 of two" in report.notes
    assert not report.warnings
    assert_same("at-once", "in-steps")
    assert tree_of("at-once")["config.json"] == tree_of("in-steps")["config.json"]
    assert torch.float8_e4m3fn in {tensor.dtype for tensor in stored("at-once").values()}


@pytest.mark.parametrize("job", [fold, average])
def test_an_interrupted_job_goes_on(models, monkeypatch, job):
    interrupt(monkeypatch, job)
    report = job("out", verify=True)
    assert report.bytes_written < 0.8 * sum(report.files.values())
    job("expected")
    assert tree_of("out") == tree_of("expected")


@pytest.mark.parametrize("change", [{"weights": (2, 1)}, {"sources": ("two", "one")}])
def test_other_shares_start_afresh(models, monkeypatch, change):
    interrupt(monkeypatch, average)
    assert any("afresh" in note for note in average("out", **change).notes)
    average("expected", **change)
    assert tree_of("out") == tree_of("expected")


@pytest.mark.parametrize("job", [fold, average])
@pytest.mark.parametrize("file", ["base/model.safetensors", "one/adapter_model.safetensors"])
def test_a_change_to_any_source_starts_afresh(models, monkeypatch, job, file):
    interrupt(monkeypatch, job)
    before = os.stat(file)
    save_file({name: 2 * own for name, own in stored(file).items()}, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    job("out")
    job("expected")
    assert tree_of("out") == tree_of("expected")


@pytest.mark.parametrize("job", [fold, average])
@pytest.mark.parametrize("dst", ["base", "one", "base/model.safetensors"])
def test_no_source_is_overwritten(models, job, dst):
    before = tree_of(models)
    with pytest.raises(reshard.DestinationError, match="part of the source"):
        job(dst, overwrite=True)
    assert tree_of(models) == before


COMMAND = "average one two out --base base --weights 1,2 --quantize fp8 --max-shard-size 1MB"


def test_ranks(models):
    job = *COMMAND.split(), "--engine", "ranks", "--verify", "--json"
    ranks = [started(*job, RANK=rank, WORLD_SIZE=2) for rank in range(2)]
    reports = [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]
    assert all(report["bytes_written"] for report in reports)
    average("expected", quantize="fp8")
    assert tree_of("out") == tree_of("expected")


@pytest.mark.long
def test_ray(models):
    python("-m", "reshard", *COMMAND.split(), "--engine", "ray", "--verify", RAY_ADDRESS="")
    average("expected", quantize="fp8")
    assert tree_of("out") == tree_of("expected")


def test_buckets(models, bucket):
    base, one = (bucket.upload(models / name, name) for name in ("base", "one"))
    options = {"weights": [1, 2], "quantize": "fp8", "verify": True, **SMALL_FILES}
    reshard.average([one, "two"], bucket.url("out"), base=base, **options)
    average("expected", quantize="fp8")
    assert bucket.tree() == tree_of("expected")


def test_tiles_share_their_requests(bucket, tmp_path):
    weights = {"w": torch.rand(2048, 2048).bfloat16()}
    save_file(weights, tmp_path / "local.safetensors")
    bucket.put("remote.safetensors", (tmp_path / "local.safetensors").read_bytes())
    sources = [bucket.url("remote.safetensors"), tmp_path / "local.safetensors"]
    reshard.average(sources, tmp_path / "out")
    assert_same(tmp_path / "out", weights)
    assert sum(request.range is not None for request in bucket.proxy.requests) <= 8  # Of 16 tiles.
