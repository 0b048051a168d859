"""The library leaves its host, and the host's other jobs, alone."""

import gc
import logging
import os
import random
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reshard
from reshard._core.collector import collector_paused
from reshard._core.graph import Node
from reshard._core.job_caches import job_cache, job_scope
from reshard._core.tiling import BoxIndex
from reshard._engine.fill import Filler
from reshard._engine.threads import run_all
from reshard._layout.blocks import Block
from reshard._storage import files, stores
from reshard._storage.reader import Reader
from tests.support.corpus import checkpoint

SOURCE, MODEL = checkpoint("dcp-fsdp2-adam-uneven"), checkpoint("hf-safetensors")


def load(out):
    with reshard.open(SOURCE) as weights:
        target = {name: torch.empty(w.shape, dtype=w.dtype) for name, w in weights.items()}
    reshard.load(target, SOURCE)


def deltas(out):
    reshard.create_delta(MODEL, MODEL, out / "stream")
    reshard.apply_delta(MODEL, out / "stream", out / "local")


JOBS = {
    "merge": lambda out: reshard.merge(SOURCE, out / "merged"),
    "convert": lambda out: reshard.convert(SOURCE, out / "converted", fsdp=3),
    "verify": lambda out: reshard.verify(SOURCE),
    "open": lambda out: list(reshard.open(SOURCE).full()),
    "load": load,
    "deltas": deltas,
}


def host_state():
    loggers = ("", "reshard", "s3fs", "gcsfs")
    return (
        gc.isenabled(),
        gc.get_freeze_count(),
        dict(os.environ),
        random.getstate(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        resource.getrlimit(resource.RLIMIT_NOFILE),
        [(logger.level, logger.handlers[:]) for logger in map(logging.getLogger, loggers)],
    )


@pytest.mark.parametrize("job", JOBS)
def test_the_collector_runs_while_data_moves_and_the_host_is_left_as_found(
    job, tmp_path, monkeypatch
):
    seen, fill = set(), Filler.fill

    def watched(*arguments):
        seen.add(gc.isenabled())
        fill(*arguments)

    monkeypatch.setattr(Filler, "fill", watched)
    before = host_state()
    JOBS[job](tmp_path)
    assert seen == {True}
    assert host_state() == before


def test_a_collector_that_the_host_stopped_stays_so(tmp_path):
    with collector_paused():
        JOBS["merge"](tmp_path)
        assert not gc.isenabled()


@pytest.mark.parametrize("first_out", [0, 1])
def test_overlapping_pauses_end_in_any_order(first_out):
    pauses = [collector_paused(), collector_paused()]
    for pause in pauses:
        pause.__enter__()
    for pause in (pauses[first_out], pauses[1 - first_out]):
        pause.__exit__(None, None, None)
    assert gc.isenabled()


@pytest.mark.parametrize("job", JOBS)
def test_nothing_of_a_finished_job_stays_alive(job, tmp_path):
    def alive():
        gc.collect()
        return [
            o for o in gc.get_objects() if issubclass(type(o), Node | BoxIndex | Block | Reader)
        ]

    before = alive()
    JOBS[job](tmp_path)
    assert {id(o) for o in alive()} <= {id(o) for o in before}


def test_workers_share_their_jobs_caches_and_no_other():
    made, together = [], threading.Barrier(3)
    remembered = job_cache(maxsize=1)(object)

    def work(task):
        together.wait(10)
        made.append(remembered())

    for _ in range(2):
        with job_scope():
            made.append(remembered())
            run_all([1, 2, 3], work, workers=3)
    assert [made.count(made[0]), made.count(made[-1])] == [4, 4]


class Bucket:
    """Serves a local folder as `s3://bucket`, and records which folders are listed."""

    def __init__(self, folder):
        self._folder, self.listed = folder, []

    def _path(self, url):
        return url.replace("s3://bucket", self._folder)

    def entries(self, url, is_deep):
        self.listed.append(url)
        return files.listing(self._path(url)).items()

    def info(self, url):
        return files.info_from(os.stat(self._path(url)))

    def read(self, url, start, stop, take):
        take(files.small_content(self._path(url), stop)[start:])


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    shutil.copytree(MODEL, tmp_path / "model")
    (tmp_path / "run").mkdir()
    bucket = Bucket(str(tmp_path))
    monkeypatch.setattr(stores, "attempt", lambda action, url, call: call(bucket))
    return bucket


def test_concurrent_jobs_keep_their_own_listings(bucket, tmp_path):
    def other_job():
        assert reshard.verify("s3://bucket/model").ok
        with Reader():
            return list(files.listing("s3://bucket/run"))

    with Reader(), ThreadPoolExecutor(1) as other_thread:
        assert files.listing("s3://bucket/run") == {}
        (tmp_path / "run/new").touch()
        assert other_thread.submit(other_job).result() == ["new"]
        assert files.listing("s3://bucket/run") == {}
    assert bucket.listed.count("s3://bucket/run") == 2
    assert list(files.listing("s3://bucket/run")) == ["new"]
