"""One job at a time holds a destination, whichever kind of lock each machine has."""

import fcntl
import os
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import reshard
from reshard._engine import locks
from tests.support.corpus import checkpoint, truth
from tests.support.mounts import posing_as, without
from tests.support.processes import python
from tests.support.tensors import assert_same

CASE = "dcp-fsdp2-adam-uneven"
RESULT = ["config.json", "model.safetensors"]
FLOCK, LEASE = [], ["flock"]
each_pair = pytest.mark.parametrize(
    ("first", "second"),
    [(FLOCK, FLOCK), (FLOCK, LEASE), (LEASE, FLOCK), (LEASE, LEASE)],
    ids=["flock-flock", "flock-lease", "lease-flock", "lease-lease"],
)
CRASHING = """
import fcntl, os, sys, reshard
def refuse(*arguments):
    raise OSError(95, "")
if sys.argv[3:]:
    fcntl.flock = refuse
os.replace = lambda source, target, real=os.replace: (
    os._exit(9) if target.endswith(".safetensors") else real(source, target)
)
reshard.merge(sys.argv[1], sys.argv[2], names="keep")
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


@pytest.mark.parametrize(
    "entry",
    [
        "fuse.gcsfuse bucket rw",
        "lustre 10.0.0.1@tcp:/fs rw,localflock,lazystatfs",
        "nfs server:/fs rw,vers=3,nolock,local_lock=all",
    ],
    ids=lambda entry: entry.split()[0],
)
def test_where_each_machine_has_locks_of_its_own(tmp_path, monkeypatch, entry):
    posing_as(monkeypatch, tmp_path, entry)
    with held_by_a_job(tmp_path / "out", monkeypatch, FLOCK):
        monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
        with pytest.raises(reshard.Error, match="Another job"):
            reshard.convert(checkpoint(CASE), tmp_path / "out")


@each_pair
@pytest.mark.parametrize("machine", ["same", "another"])
def test_a_crashed_job_is_waited_for_only_if_it_might_live(
    tmp_path, monkeypatch, first, second, machine
):
    assert python("-c", CRASHING, truth(CASE), tmp_path, *first, check=False).returncode == 9
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(locks, "time", clock)
    if machine == "another":
        monkeypatch.setattr(locks, "_host", lambda: "another")
    without(monkeypatch, *second)
    assert merge(tmp_path).bytes_written == 0
    is_surely_dead = machine == "same" or first == second == FLOCK
    assert sum(pauses) == (0 if is_surely_dead else pytest.approx(6, abs=0.1))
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
