"""Jobs under `ulimit -v`, as on login nodes."""

import re
import subprocess
import sys
import threading

import pytest

from reshard._engine.memory import Pool
from tests.support import corpus
from tests.support.processes import ENVIRONMENT

CASE = corpus.REPORTS / "under-ulimit"
LORA = corpus.TESTS / "corpus/dcp-lora/ckpt"


def limited(limit, *arguments, status=0):
    shell = ["bash", "-c", f'{limit}; exec "$@"', "-", sys.executable, "-m", "reshard"]
    environment = ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "64"}
    result = subprocess.run(
        [*shell, *map(str, arguments)], capture_output=True, text=True, env=environment
    )
    assert result.returncode == status, result.stderr
    return result.stderr


@pytest.mark.parametrize("limit", ["ulimit -v 1048576 -s 1000000", "ulimit -v 204800"])
def test_a_small_job_runs_whatever_it_is_allowed_to_take(cli, tmp_path, limit):
    generous = "--verify", "--workers", 500, "--max-memory", "64GiB"
    limited(limit, "merge", CASE / "ckpt", tmp_path / "out", *generous)
    cli("verify", tmp_path / "out", CASE / "weights.safetensors")


@pytest.mark.long
@pytest.mark.parametrize("limit", ["ulimit -v 65536", "ulimit -v 143360", "ulimit -d 40960"])
def test_a_limit_that_is_too_low_is_named_with_one_that_will_do(cli, tmp_path, limit):
    job = "merge", LORA, tmp_path / "out", "--lora", "fold"
    said = limited(limit, *job, status=1)
    assert limit.split()[-1] in said and "--max-memory" not in said
    limited(re.search(r"`(ulimit -. \d+)`", said)[1], *job)
    cli("merge", LORA, tmp_path / "free", "--lora", "fold")
    cli("verify", tmp_path / "out", tmp_path / "free")


def test_a_job_goes_on_with_the_threads_that_it_can_start(cli, tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    cli("merge", CASE / "ckpt", tmp_path / "out")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    cli("verify", tmp_path / "out", CASE / "weights.safetensors", "--workers", 4)


def test_a_band_is_no_wider_than_its_use():
    pool = Pool(64 << 30, 2)
    with pool.workspace() as workspace:
        assert len(workspace.band(100)) == pool.band < pool.wide_band
        assert 3 * pool.band <= len(workspace.band(3 * pool.band)) <= 6 * pool.band
