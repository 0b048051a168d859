"""What earlier versions have stored still opens. tests/stored/make.py wrote the samples."""

import json
import os
import shutil

import pytest

import reshard
from tests.stored.make import IN_THREE, weights
from tests.support.corpus import TESTS
from tests.support.crashes import contents_of
from tests.support.mounts import without
from tests.support.tensors import assert_same

STORED = TESTS / "stored"
BASE, STREAM = STORED / "delta-manifest-v1/base", STORED / "delta-manifest-v1/stream"


def copy_of(sample, folder):
    """With new mtimes, as after a checkout."""
    return shutil.copytree(STORED / sample, folder / "sample", copy_function=shutil.copy)


def restore_mtimes(local):
    """As on the machine that wrote it: each file gets the mtime that its record has."""
    records = local / ".weight_sync"
    for record in filter(os.path.exists, (records / "reshard.json", records / "reshard-next.json")):
        for name, (_, mtime, *_) in json.loads(record.read_text())["files"].items():
            staged = records.glob(f"staging/**/{name}") if "next" in record.name else iter(())
            if (file := next(staged, local / name)).exists():
                os.utime(file, ns=(int(mtime), int(mtime)))


@pytest.mark.parametrize("stopped", ["writing", "publishing", "without-rename"])
@pytest.mark.parametrize(("version", "reason"), [(1, "of version 1"), (2, "another source")])
def test_a_stopped_job_starts_afresh_and_says_so(tmp_path, monkeypatch, version, reason, stopped):
    sample = copy_of(f"journal-v{version}", tmp_path)
    source, out = sample / "source.safetensors", sample / stopped
    with pytest.raises(reshard.Error, match="has not finished"):
        reshard.open(out)
    if stopped == "without-rename":
        without(monkeypatch, "rename")
    report = reshard.merge(source, out, overwrite=stopped == "publishing", **IN_THREE)
    [note] = (note for note in report.notes if note.startswith("Starting afresh"))
    assert reason in note
    assert report.bytes_written == sum(report.files.values())
    assert_same(out, weights(1))
    assert contents_of(out).keys() - {"config.json"} == report.files.keys()


@pytest.mark.parametrize("keeps_mtimes", [True, False], ids=["in-place", "copied"])
@pytest.mark.parametrize("left", ["at-1", "switching", "first-switch", "from-sglang"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_local_goes_on_with_nothing_lost(tmp_path, version, left, keeps_mtimes):
    local = copy_of(f"local-state-v{version}/{left}", tmp_path)
    (local / "value_head.safetensors").write_text("mine\n")
    if keeps_mtimes:
        restore_mtimes(local)
    if left == "switching" and keeps_mtimes:
        assert reshard.apply_delta(BASE, STREAM, local, version=2).bytes_written == 0
    for target in (3, 0):
        assert reshard.apply_delta(BASE, STREAM, local, version=target).warnings == ()
        assert_same(local, weights(target))
        assert (local / "value_head.safetensors").read_text() == "mine\n"
        assert (local / "config.json").read_text() == "{}\n"
    assert json.loads((local / ".weight_sync/reshard.json").read_text())["version"] == 2


def test_a_stream_applies_and_its_manifest_is_read(tmp_path):
    reshard.apply_delta(BASE, STREAM, tmp_path / "local")
    assert_same(tmp_path / "local", weights(3))
    stream = copy_of("delta-manifest-v1/stream", tmp_path)
    manifest = stream / "weight_v000003/.reshard.json"
    digest = json.loads(manifest.read_text())["digests"]["a.weight"]
    manifest.write_text(manifest.read_text().replace(digest, "0" * 32))
    with pytest.raises(reshard.Error, match="that it was published with"):
        reshard.apply_delta(BASE, stream, tmp_path / "other")
