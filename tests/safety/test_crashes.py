"""Whenever a job stops, DST is the old checkpoint, the new one, or visibly none."""

import errno
import filecmp
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._engine import production, watermark
from tests.support import dcp
from tests.support.crashes import at_every_call, written_records
from tests.support.mounts import without
from tests.support.processes import ENVIRONMENT
from tests.support.tensors import assert_same, bits, tree_of


def weights(seed, rows=40):
    random = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(rows, 100, generator=random)
        for name in ("a.weight", "b.weight", "c.weight")
    }


def digest_of(folder):
    try:
        return {name: bits(tensor) for name, tensor in reshard.open(folder).full()}
    except reshard.Error:
        return None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "old", "lacks"),
    [
        ({"to": "dcp", "fsdp": 2}, {"to": "dcp", "fsdp": 3}, ()),
        ({"to": "torch"}, {"to": "hf", "max_shard_size": "20kB"}, ()),
        ({"to": "hf"}, {"to": "hf"}, ()),
        ({"to": "deepspeed-universal", "include": "a.*"}, None, ()),
        ({"to": "deepspeed", "fsdp": 2}, {"to": "deepspeed"}, ()),
        ({"to": "dcp", "fsdp": 2}, {"to": "dcp"}, ("random writes",)),
        ({"to": "hf", "max_shard_size": "20kB"}, None, ("rename", "random writes")),
    ],
    ids=["dcp", "torch-over-hf", "one-file", "universal", "zero", "sequential", "no-rename"],
)
def test_power_loss_at_every_call(tmp_path, monkeypatch, options, old, lacks):
    source, root = tmp_path / "new.safetensors", tmp_path / "disk"
    save_file(weights(0), source)
    save_file(weights(1), tmp_path / "old.safetensors")
    (tmp_path / "before").mkdir()
    (tmp_path / "before" / "notes.txt").write_text("mine")
    if old is not None:
        reshard.convert(tmp_path / "old.safetensors", tmp_path / "before", **old)
    reshard.convert(
        source, shutil.copytree(tmp_path / "before", tmp_path / "after"), overwrite=True, **options
    )
    before, after = digest_of(tmp_path / "before"), digest_of(tmp_path / "after")
    monkeypatch.setattr(watermark, "BYTES_BETWEEN_MARKS", 10_000)
    monkeypatch.setattr(production, "_WORTH_A_RECORD", 1)
    without(monkeypatch, *lacks)

    def job(workers=2, memory="32KiB"):
        return reshard.convert(
            source,
            root / "out",
            overwrite=old is not None,
            workers=workers,
            max_memory=memory,
            **options,
        )

    resumed = 0
    for has_ended in at_every_call(
        root, monkeypatch, lambda: shutil.copytree(tmp_path / "before", root / "out"), job
    ):
        found = digest_of(root / "out")
        assert found in ([after] if has_ended else [before, after, None])
        records = [file.read_text() for file in root.glob("out/.*/*/*.record")]
        is_unfinished = any('"claimed": ["' in text or "true" in text for text in records)
        if found != after or old is not None or is_unfinished:
            report = job(workers=3, memory="21KiB")
            resumed += 0 < report.bytes_written < sum(report.files.values())
        else:
            shutil.rmtree(root / "out" / ".reshard-staging", ignore_errors=True)
        assert tree_of(root / "out") == tree_of(tmp_path / "after")
    assert resumed or "include" in options


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    save_file({f"{n}.weight": torch.rand(2048, 8192) for n in range(12)}, folder / "in.safetensors")
    reshard.convert(folder / "in.safetensors", folder / "expected", to="dcp", fsdp=3)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130), (signal.SIGINT, 130)]
)
def test_a_real_signal(cli, large, sent, status):
    out = large / "out"
    command = "convert", large / "in.safetensors", out, "--to", "dcp", "--fsdp", "3"
    # A shell's background job ignores SIGINT, and a child inherits that, but not a handler.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        [sys.executable, "-m", "reshard", *command, "--max-memory", "1MiB"], env=ENVIRONMENT
    )
    signal.signal(signal.SIGINT, inherited)
    while not written_records(out):
        assert process.poll() is None
        time.sleep(0.002)
    process.send_signal(signal.SIGSTOP)
    try:
        assert "Another job" in cli(*command, status=1).stderr
    finally:
        process.send_signal(signal.SIGCONT)
    time.sleep(0.05)
    process.send_signal(sent)
    assert process.wait() == status
    assert "has not finished" in cli("inspect", out, status=1).stderr
    report = cli(*command, "--json", "--workers", 3).json
    assert report["bytes_written"] <= sum(report["files"].values()) - (256 << 20)
    assert sorted(os.listdir(out)) == sorted(os.listdir(large / "expected"))
    assert all(
        filecmp.cmp(file, out / file.name, shallow=False) for file in (large / "expected").iterdir()
    )
    shutil.rmtree(out)


@pytest.fixture
def source(tmp_path):
    return dcp.save({"model": weights(0, rows=4000)}, tmp_path / "in")


@pytest.fixture
def stopped(cli, source, tmp_path, monkeypatch, request):
    """A command that a full disk has stopped halfway. With one worker, always at the same byte."""
    workers = getattr(request, "param", 1)
    command = "convert", source, tmp_path / "out", "--fsdp", 2, "--max-memory", "256KiB"
    room, write = [2_500_000], os.pwritev

    def limited(descriptor, buffers, offset):
        room[0] -= sum(map(len, buffers))
        if room[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, buffers, offset)

    monkeypatch.setattr(watermark, "BYTES_BETWEEN_MARKS", 200_000)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", limited)
        assert "No space left" in cli(*command, "--workers", workers, status=1).stderr
    return command


def test_what_was_written_before_a_full_disk_is_kept(cli, stopped):
    assert cli(*stopped, "--json").json["bytes_written"] < 2_800_000


@pytest.mark.parametrize("stopped", [1, 4], indirect=True, ids=["one-worker", "four-workers"])
def test_going_on_after_a_full_disk(cli, stopped, tmp_path):
    cli(*stopped)
    assert_same(dcp.tensors_of(tmp_path / "out"), dcp.tensors_of(tmp_path / "in"))
    cli("verify", tmp_path / "out")


def test_other_options_start_afresh(cli, stopped, tmp_path):
    report = cli(*stopped, "--fsdp", 3, "--json").json
    assert report["bytes_written"] == sum(report["files"].values())
    assert sorted(os.listdir(tmp_path / "out")) == sorted(report["files"])


def test_a_changed_source_starts_afresh(cli, stopped, tmp_path):
    shutil.rmtree(tmp_path / "in")
    dcp.save({"model": weights(1, rows=4000)}, tmp_path / "in")
    cli(*stopped)
    assert_same(dict(reshard.open(tmp_path / "out").full()), weights(1, rows=4000))


def test_a_checksum_that_the_first_run_began_is_finished(cli, source, request):
    [file] = source.glob("*.distcp")
    content = bytearray(file.read_bytes())
    content[len(content) // 3 + 5000] ^= 1
    file.write_bytes(content)
    assert "CRC-32" in cli(*request.getfixturevalue("stopped"), status=1).stderr


def test_a_source_that_changes_during_the_job(cli, tmp_path, monkeypatch):
    source, write = tmp_path / "in.safetensors", os.pwritev
    save_file(weights(0), source)

    def meddling(*arguments):
        os.utime(source, ns=(1, 1))
        return write(*arguments)

    monkeypatch.setattr(os, "pwritev", meddling)
    assert "changed while" in cli("merge", source, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()
