"""A job trusts only its own staged files, and only for the source that they were made from."""

import errno
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._engine import watermark
from tests.support import dcp
from tests.support.crashes import at_move_to, killed
from tests.support.tensors import assert_same

OPTIONS = {"workers": 1, "max_memory": "64KiB"}
TARGETS = {"one-file": {"to": "hf"}, "ranks": {"to": "dcp", "fsdp": 2}}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def weights(seed):
    random = torch.Generator().manual_seed(seed)
    return {f"{name}.weight": torch.randn(400, 100, generator=random) for name in "abcdef"}


def saved(seed, folder):
    """With fixed times, as from an image or an archive."""
    folder.mkdir(exist_ok=True)
    save_file(weights(seed), folder / "model.safetensors")
    os.utime(folder / "model.safetensors", ns=(1, 1))
    return folder


@pytest.fixture(autouse=True)
def frequent_marks(monkeypatch):
    monkeypatch.setattr(watermark, "BYTES_BETWEEN_MARKS", 100_000)


@pytest.fixture
def stop_after(monkeypatch):
    """Runs a job on a disk with room for so many bytes."""
    write = os.pwritev

    def run(room, source, out, target):
        def limited(descriptor, buffers, offset):
            nonlocal room
            if (room := room - sum(map(len, buffers))) < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(descriptor, buffers, offset)

        with monkeypatch.context() as patch, pytest.raises(reshard.Error, match="No space"):
            patch.setattr(os, "pwritev", limited)
            reshard.convert(source, out, **target, **OPTIONS)

    return run


def finished(source, out, target, seed):
    report = reshard.convert(source, out, **target, **OPTIONS)
    assert_same(stored_in(out), weights(seed))
    assert sorted(os.listdir(out)) == sorted(report.files)
    return " ".join(report.notes)


def stored_in(out):
    if (out / "model.safetensors").exists():
        return out
    return {key.removeprefix("model."): tensor for key, tensor in dcp.tensors_of(out).items()}


def parts_in(out):
    parts = sorted(out.glob(".*/*/*.part"), key=lambda part: -part.stat().st_size)
    assert parts
    return parts


@each_target
def test_a_job_that_stops_twice_resumes_twice(tmp_path, stop_after, target):
    source, out = saved(0, tmp_path / "in"), tmp_path / "out"
    for _ in range(2):
        stop_after(400_000, source, out, target)
    assert reshard.convert(source, out, **target, **OPTIONS).bytes_written < 480_000
    assert_same(stored_in(out), weights(0))


@each_target
def test_a_record_dies_with_its_file(tmp_path, stop_after, target):
    source, out = saved(0, tmp_path / "in"), tmp_path / "out"
    stop_after(700_000, source, out, target)
    parts_in(out)[0].unlink()
    stop_after(50_000, source, out, target)
    assert "Resumed" not in finished(source, out, target, 0)


@each_target
@pytest.mark.parametrize("keeps_size", [False, True], ids=["emptied", "zeroed"])
def test_a_partial_file_that_has_lost_its_bytes(tmp_path, stop_after, target, keeps_size):
    source, out = saved(0, tmp_path / "in"), tmp_path / "out"
    stop_after(700_000, source, out, target)
    part = parts_in(out)[0]
    part.write_bytes(bytes(part.stat().st_size if keeps_size else 0))
    finished(source, out, target, 0)


@each_target
def test_a_finished_file_that_has_lost_its_bytes(tmp_path, monkeypatch, target):
    source, out = saved(0, tmp_path / "in"), tmp_path / "out"
    first_move = at_move_to(("model.safetensors", ".distcp"))
    assert killed(monkeypatch, lambda: reshard.convert(source, out, **target), first_move)
    part = parts_in(out)[0]
    part.write_bytes(bytes(part.stat().st_size))
    finished(source, out, target, 0)


@each_target
@pytest.mark.parametrize("removed", ["", ".reshard-staging"], ids=["all", "staging"])
def test_a_job_does_not_publish_a_later_jobs_files(
    tmp_path, monkeypatch, stop_after, target, removed
):
    source, out = saved(0, tmp_path / "in"), tmp_path / "out"
    write, calls = os.pwritev, []

    def meddling(*arguments):
        calls.append(None)
        if len(calls) == 10:
            shutil.rmtree(out / removed)
            stop_after(200_000, source, out, target)
        return write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(reshard.Error, match="was removed"):
        patch.setattr(os, "pwritev", meddling)
        reshard.convert(source, out, **target, **OPTIONS)
    assert not list(out.glob("[!.]*"))
    assert "Resumed" in finished(source, out, target, 0)


def repoint_the_folder(tmp_path):
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("second")


def swap_the_folders(tmp_path):
    (tmp_path / "first").rename(tmp_path / "aside")
    (tmp_path / "second").rename(tmp_path / "first")


def rewrite_in_place(tmp_path):
    shutil.copy2(tmp_path / "second/model.safetensors", tmp_path / "first")


@each_target
@pytest.mark.parametrize("change", [repoint_the_folder, swap_the_folders, rewrite_in_place])
def test_another_source_with_the_same_sizes_and_times(tmp_path, stop_after, target, change):
    source, out = tmp_path / "current", tmp_path / "out"
    source.symlink_to(saved(0, tmp_path / "first"))
    saved(1, tmp_path / "second")
    stop_after(700_000, source, out, target)
    change(tmp_path)
    assert "Starting afresh" in finished(source, out, target, 1)


def test_another_source_after_a_crash_while_publishing(tmp_path, monkeypatch):
    source, out, target = tmp_path / "current", tmp_path / "out", TARGETS["ranks"]
    source.symlink_to(saved(0, tmp_path / "first"))
    saved(1, tmp_path / "second")
    second_move = at_move_to("__1_0.distcp")
    assert killed(monkeypatch, lambda: reshard.convert(source, out, **target), second_move)
    repoint_the_folder(tmp_path)
    finished(source, out, target, 1)


def test_a_crash_while_publishing_is_no_licence_to_overwrite(tmp_path, monkeypatch):
    source, out = saved(0, tmp_path / "in"), tmp_path / "out"
    assert killed(monkeypatch, lambda: reshard.merge(source, out), at_move_to("model.safetensors"))
    saved(1, out)
    with pytest.raises(reshard.Error, match="--overwrite"):
        reshard.merge(source, out)
    assert_same(out, weights(1))
