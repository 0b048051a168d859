"""One job at a time holds a destination, whichever kind of lock each machine has."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._engine import locks
from reshard._engine.heartbeats import Heartbeat
from tests.support.corpus import checkpoint, truth
from tests.support.mounts import without
from tests.support.processes import ENVIRONMENT, python
from tests.support.tensors import assert_same

CASE = "dcp-fsdp2-adam-uneven"
RESULT = ["config.json", "model.safetensors"]
FLOCK, LEASE = [], ["flock"]
each_pair = pytest.mark.parametrize(
    ("first", "second"),
    [(FLOCK, FLOCK), (FLOCK, LEASE), (LEASE, FLOCK), (LEASE, LEASE)],
    ids=["flock-flock", "flock-lease", "lease-flock", "lease-lease"],
)
SIGNALLING_ITSELF = """
import fcntl, os, sys, reshard
def refuse(*arguments):
    raise OSError(95, "")
if sys.argv[4:]:
    fcntl.flock = refuse
def replace(source, target, real=os.replace):
    if target.endswith(".safetensors"):
        os.kill(os.getpid(), int(sys.argv[1]))
    real(source, target)
os.replace = replace
reshard.merge(sys.argv[2], sys.argv[3], names="keep")
"""


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)


def merge(out):
    return reshard.merge(truth(CASE), out, names="keep")


@contextmanager
def held_by_a_job(out, monkeypatch, lacks):
    """A merge waits in its first sync, and must then end well."""
    started, may_go_on, sync, reports = threading.Event(), threading.Event(), os.fsync, []

    def slow(descriptor):
        if threading.current_thread() is job:
            started.set()
            assert may_go_on.wait(60)
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", slow)
    job = threading.Thread(target=lambda: reports.append(merge(out)))
    with monkeypatch.context() as patch:
        without(patch, *lacks)
        job.start()
        assert started.wait(60)
    try:
        yield
    finally:
        may_go_on.set()
        job.join()
    assert reports and sorted(os.listdir(out)) == RESULT
    assert_same(out, truth(CASE))


@each_pair
def test_a_second_job_is_refused(tmp_path, monkeypatch, first, second):
    with held_by_a_job(tmp_path, monkeypatch, first):
        without(monkeypatch, *second)
        for _ in range(2):  # A refused job takes nothing of the holder's away.
            with pytest.raises(reshard.Error, match="Another job"):
                reshard.convert(checkpoint(CASE), tmp_path)


def test_where_each_machine_has_locks_of_its_own(tmp_path, monkeypatch):
    with held_by_a_job(tmp_path, monkeypatch, FLOCK):
        monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
        monkeypatch.setattr(locks, "_host", lambda: "another")
        with pytest.raises(reshard.Error, match="Another job"):
            reshard.convert(checkpoint(CASE), tmp_path)


@pytest.mark.parametrize(("first", "second"), [(FLOCK, LEASE), (LEASE, LEASE)])
def test_a_paused_job_keeps_its_destination(tmp_path, monkeypatch, first, second):
    arguments = "-c", SIGNALLING_ITSELF, int(signal.SIGSTOP), truth(CASE), tmp_path, *first
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=ENVIRONMENT) as job:
        try:
            assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1])
            without(monkeypatch, *second)
            with pytest.raises(reshard.Error, match="Another job"):
                reshard.convert(checkpoint(CASE), tmp_path, overwrite=True)
        finally:
            job.send_signal(signal.SIGCONT)
    assert job.returncode == 0
    assert_same(tmp_path, truth(CASE))


@pytest.mark.parametrize("paused_in", ["fsync", "close"])
def test_a_job_that_wakes_leaves_its_successor_alone(tmp_path, monkeypatch, paused_in):
    """Without rename both write under the final names, as in a bucket."""
    out, real = tmp_path / "out", getattr(os, paused_in)
    for number in range(2):
        weights = {name: torch.full((100,), float(number)) for name in "abcdefgh"}
        save_file(weights, tmp_path / f"{number}.safetensors")

    def job(number):
        reshard.merge(tmp_path / f"{number}.safetensors", out, max_shard_size=400, workers=1)

    def pausing(descriptor):
        is_due = os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{out}/model-")
        real(descriptor)
        if is_due:
            monkeypatch.setattr(os, paused_in, real)
            monkeypatch.setattr(locks, "_LEASE_SECONDS", 0)
            job(1)

    without(monkeypatch, "flock", "rename")
    monkeypatch.setattr(os, paused_in, pausing)
    with pytest.raises(reshard.Error, match="taken over"):
        job(0)
    assert_same(out, tmp_path / "1.safetensors")


def test_a_mount_that_refuses_to_close_the_lock(tmp_path, monkeypatch):
    def close(descriptor, real=os.close):
        is_lock = os.readlink(f"/proc/self/fd/{descriptor}").endswith("/lock")
        real(descriptor)
        if is_lock:
            raise PermissionError(1, "")

    monkeypatch.setattr(os, "close", close)
    merge(tmp_path)
    assert sorted(os.listdir(tmp_path)) == RESULT


def test_a_beat_that_fails_leaves_nothing_behind(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(5, "")

    heartbeat = Heartbeat(str(tmp_path), "sender", "holds", pause=600)
    with monkeypatch.context() as patch, pytest.raises(reshard.Error):
        patch.setattr(os, "open", refuse)
        heartbeat.send()
    heartbeat.end()
    assert not os.listdir(tmp_path)


@each_pair
@pytest.mark.parametrize("machine", ["same", "another"])
def test_a_crashed_job_is_waited_for_only_if_it_might_live(
    tmp_path, monkeypatch, first, second, machine
):
    crash = python("-c", SIGNALLING_ITSELF, 9, truth(CASE), tmp_path, *first, check=False)
    assert crash.returncode == -9
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(locks, "time", clock)
    if machine == "another":
        monkeypatch.setattr(locks, "_host", lambda: "another")
    without(monkeypatch, *second)
    assert merge(tmp_path).bytes_written == 0
    assert sum(pauses) == (0 if machine == "same" else pytest.approx(6, abs=0.1))
    assert sorted(os.listdir(tmp_path)) == RESULT


@pytest.mark.parametrize(("first", "second"), [(FLOCK, LEASE), (LEASE, FLOCK)])
def test_a_job_that_waits_takes_its_turn(tmp_path, monkeypatch, first, second):
    """As `delta apply` does."""
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1)
    order = []

    def wait():
        with locks.exclusive(str(tmp_path), "it", waits=True):
            order.append("second")

    with monkeypatch.context() as patch:
        without(patch, *first)
        with locks.exclusive(str(tmp_path), "it") as lease:
            patch.undo()
            without(monkeypatch, *second)
            (waiting := threading.Thread(target=wait)).start()
            time.sleep(0.2)
            lease.require()
            order.append("first")
    waiting.join()
    assert order == ["first", "second"]


def test_with_flock_a_job_needs_no_thread(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    merge(tmp_path)
    assert_same(tmp_path, truth(CASE))
