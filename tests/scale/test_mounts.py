"""Mounts of buckets, which upload a changed file whole each time that it is synced or closed."""

import os
import shutil
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

import pytest

import reshard
from reshard._core.sizes import MIB
from reshard._engine import watermark
from reshard._storage import writeback
from reshard._storage.mounts import uploads_whole_files
from tests.support.crashes import killed
from tests.support.mounts import posing_as
from tests.support.processes import python
from tests.support.tensors import tree_of

BUCKET, DISK = True, False
# In this process, a call that keeps the GIL would wait for the mount, and that for the proxy.
WITH_SMALL_INTERVALS = """
import sys, reshard
from reshard._engine import watermark
from reshard._storage import writeback
watermark.BYTES_BETWEEN_MARKS, writeback._WINDOW = 2 << 20, 1 << 20
reshard.convert(*sys.argv[1:], to="hf", verify=True)
"""
KILLED_IN_THIRD_FILE = """
import os, sys, reshard
from reshard._storage.writing import SequentialWriter
large, real = set(), SequentialWriter.append
def append(writer, content):
    real(writer, content)
    if len(content) > 1 << 20:
        large.add(writer.path)
    if len(large) == 3:
        os.kill(os.getpid(), 9)
SequentialWriter.append = append
reshard.convert(*sys.argv[1:], fsdp=3, workers=1)
"""


@pytest.fixture(autouse=True)
def small_intervals(monkeypatch):
    """So that a file of megabytes is treated as one of gigabytes is."""
    monkeypatch.setattr(watermark, "BYTES_BETWEEN_MARKS", 2 * MIB)
    monkeypatch.setattr(writeback, "_WINDOW", MIB)


@pytest.mark.parametrize(
    ("entry", "is_bucket"),
    [
        ("fuse.gcsfuse my-bucket rw,user_id=0", BUCKET),
        ("fuse my-bucket rw,user_id=0", BUCKET),
        ("fuse.s3fs s3fs rw", BUCKET),
        ("fuse.rclone remote:a\\040b rw", BUCKET),
        ("fuse blobfuse2 rw", BUCKET),
        ("fuse mountpoint-s3 rw", BUCKET),
        ("fuse.juicefs JuiceFS:data rw", DISK),
        ("fuseblk /dev/sdb1 rw", DISK),
        ("ext4 /dev/sda1 rw", DISK),
        ("tmpfs  rw", DISK),
        ("nfs4 server:/fs rw,vers=4.1,local_lock=none", DISK),
        ("lustre 10.0.0.1@tcp:/fs rw,flock", DISK),
        ("fuse.sshfs user@host:/fs rw", DISK),
        ("virtiofs shared rw", DISK),
        ("9p none rw,trans=fd,disable_fifo_open", DISK),
    ],
)
def test_what_the_table_of_mounts_tells(tmp_path, monkeypatch, entry, is_bucket):
    posing_as(monkeypatch, tmp_path, entry)
    assert uploads_whole_files(str(tmp_path)) == is_bucket


def uploads_of(monkeypatch, job):
    """Counts, for each staged file, the syncs and closes that find it changed."""
    changed, uploads = set(), Counter()

    def watched(name, real):
        def call(descriptor, *arguments):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if name in ("write", "pwritev"):
                changed.add(path)
            elif path in changed and path.endswith(".part"):
                changed.remove(path)
                uploads[path] += 1
            return real(descriptor, *arguments)

        return call

    for name in ("write", "pwritev", "fsync", "close"):
        monkeypatch.setattr(os, name, watched(name, getattr(os, name)))
    job()
    return uploads


@pytest.mark.parametrize("is_bucket", [True, False])
def test_each_file_is_sent_once(source, expected, tmp_path, monkeypatch, is_bucket):
    wanted, out = expected(fsdp=2), tmp_path / "out"
    posing_as(monkeypatch, tmp_path, "fuse.gcsfuse b rw" if is_bucket else "xfs /dev/a rw")
    uploads = uploads_of(monkeypatch, lambda: reshard.convert(source, out, fsdp=2))
    assert len(uploads) == len(wanted) and (max(uploads.values()) == 1) == is_bucket
    assert tree_of(out) == wanted


def test_a_job_goes_on_from_its_last_whole_file(source, expected, tmp_path, monkeypatch):
    wanted, out, whole = expected(fsdp=3), tmp_path / "out", []
    posing_as(monkeypatch, tmp_path, "fuse.gcsfuse b rw")

    def is_in_second_file(count, call, arguments):
        parts = sorted(out.glob(".*/*/*.part"), key=lambda path: path.stat().st_size)
        whole[:] = [part.stat().st_size for part in parts[-1:]]
        return len(parts) > 1 and parts[-2].stat().st_size > 6 * MIB

    def job():
        return reshard.convert(source, out, fsdp=3, workers=1, max_memory="4MiB")

    assert killed(monkeypatch, job, is_in_second_file)
    for part in out.glob(".*/*/*.part"):
        os.utime(part, (1, 1))  # As the upload does.
    report = job()
    assert report.bytes_written == sum(report.files.values()) - whole[0]
    assert tree_of(out) == wanted


@contextmanager
def mounted(program, bucket, folder):
    """The real program, over the test's own server. It needs /dev/fuse."""
    assert shutil.which(program), f"{program} is missing: install it, and fuse3"
    url, environment = bucket.environment["AWS_ENDPOINT_URL"], bucket.environment
    if program == "s3fs":
        options = f"url={url},use_path_request_style,nomixupload"
        command = ["bucket", folder, "-f", "-o", options]
        environment = environment | {
            "AWSACCESSKEYID": environment["AWS_ACCESS_KEY_ID"],
            "AWSSECRETACCESSKEY": environment["AWS_SECRET_ACCESS_KEY"],
        }
    else:
        command = ["mount", ":s3:bucket", folder, f"--s3-endpoint={url}", "--s3-provider=Other"]
        command += [f"--s3-access-key-id={environment['AWS_ACCESS_KEY_ID']}", "--config="]
        command += [f"--s3-secret-access-key={environment['AWS_SECRET_ACCESS_KEY']}"]
    folder.mkdir()
    with subprocess.Popen([shutil.which(program), *command], env=environment) as process:
        try:
            deadline = time.monotonic() + 60
            while not folder.is_mount():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            yield folder / bucket.prefix
        finally:
            subprocess.run(["fusermount3", "-uz", folder])
            process.kill()


@pytest.mark.long
@pytest.mark.parametrize("program", ["s3fs", "rclone"])
def test_a_real_mount_gets_each_byte_once(bucket, source, expected, tmp_path, program):
    wanted = expected(to="hf")
    with mounted(program, bucket, tmp_path / "mount") as folder:
        python("-c", WITH_SMALL_INTERVALS, source, folder / "out", timeout=120)
    size = sum(map(len, wanted.values()))
    # rclone uploads an empty file a moment after it is closed, which may be after its removal.
    assert {name: content for name, content in bucket.tree().items() if content} == wanted
    assert reshard.verify(source, bucket.url("out"))
    assert size <= sum(request.size for request in bucket.proxy.requests) < 1.05 * size


@pytest.mark.long
@pytest.mark.parametrize("program", ["s3fs", "rclone"])
def test_a_killed_job_goes_on_in_a_real_mount(bucket, source, expected, tmp_path, program):
    wanted = expected(fsdp=3)
    with mounted(program, bucket, tmp_path / "mount") as folder:
        job = "-c", KILLED_IN_THIRD_FILE, source, folder / "out"
        assert python(*job, check=False, timeout=120).returncode == -9
        job = "-m", "reshard", "convert", source, folder / "out", "--fsdp", 3, "--verify"
        assert "Resumed after" in python(*job, timeout=120).stdout
    assert {name: content for name, content in bucket.tree().items() if content} == wanted
