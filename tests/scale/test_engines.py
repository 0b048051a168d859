"""--engine ranks and --engine ray give the bytes of the local engine."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import reshard
from reshard._engine import watermark
from reshard._engine.heartbeats import Beat
from tests.support.crashes import killed, written_records
from tests.support.folders import working_in
from tests.support.processes import ENVIRONMENT, free_port, python, started
from tests.support.tensors import tree_of

pytestmark = pytest.mark.slow
SLOWLY = "--max-memory", "4KiB"


def launched(command, count, ranks=None, **environment):
    return [
        started(*command, "--engine", "ranks", "--json", RANK=n, WORLD_SIZE=count, **environment)
        for n in ranks or range(count)
    ]


def ended(processes, status):
    outputs = [process.communicate(timeout=120) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(outputs), outputs
    return [stderr if status else json.loads(stdout) for stdout, stderr in outputs]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def test_the_real_torchrun(source, expected, tmp_path):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"
    job = "convert", source, tmp_path / "out", "--fsdp", 30, "--engine", "ranks", "--json"
    output = python(*launcher, f"--master-port={free_port()}", "-m", "reshard", *job).stdout
    assert tree_of(tmp_path / "out") == expected(fsdp=30)
    written = [json.loads(line)["bytes_written"] for line in output.splitlines()]
    assert len(written) == 3
    assert sum(written) == sum(file.stat().st_size for file in (tmp_path / "out").iterdir())
    assert written == pytest.approx([sum(written) / 3] * 3, rel=0.2)


def test_slurm_with_more_tasks_than_files(source, expected, tmp_path):
    job = "merge", source, tmp_path / "out", "--engine", "ranks", "--json", "--verify"
    tasks = [started(*job, SLURM_PROCID=n, SLURM_NTASKS=3) for n in range(3)]
    wait_for(lambda: any(task.poll() is not None for task in tasks))
    assert (tmp_path / "out" / "model.safetensors").exists()
    ended(tasks, 0)
    assert tree_of(tmp_path / "out") == expected(to="hf")


def test_no_launcher(cli, source, tmp_path):
    assert (
        "torchrun" in cli("merge", source, tmp_path / "out", "--engine", "ranks", status=2).stderr
    )


@pytest.mark.parametrize("present", [(0, 1), (1, 2)])
def test_a_rank_that_never_starts(cli, source, expected, tmp_path, present):
    job = "convert", source, tmp_path / "out", "--fsdp", 6
    for message in ended(launched(job, 3, present, RESHARD_RANK_TIMEOUT=4), 1):
        assert "has not been heard from" in message or "has given the job up" in message
    cli("inspect", tmp_path / "out", status=1)
    cli(*job)
    assert tree_of(tmp_path / "out") == expected(fsdp=6)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_and_a_rerun_on_more(cli, source, expected, tmp_path, victim):
    job, out = ("convert", source, tmp_path / "out", "--fsdp", 6), tmp_path / "out"
    ranks = [
        *launched((*job, *SLOWLY), 2, [victim], RESHARD_RANK_TIMEOUT=6),
        *launched(job, 2, [1 - victim], RESHARD_RANK_TIMEOUT=6),
    ]
    wait_for(lambda: len(list(out.glob(".*/*/*.part"))) == 7)
    ranks[0].kill()
    ranks[0].communicate()
    assert f"Rank {victim} of 2 has not been heard from" in ended(ranks[1:], 1)[0]
    cli("inspect", out, status=1)
    for rank in range(3):  # As a still earlier run left them.
        (out / ".reshard-staging/ranks" / Beat(f"old-job-{rank}", 9, "published").name).touch()
    reports = ended(launched(job, 3), 0)
    assert sum(r["bytes_written"] for r in reports) < 0.6 * sum(reports[0]["files"].values())
    assert tree_of(out) == expected(fsdp=6)


@pytest.mark.parametrize("engine", ["ranks", "ray"])
def test_another_engine_goes_on_within_a_file(source, expected, tmp_path, monkeypatch, engine):
    job, out = ("merge", source, tmp_path / "out"), tmp_path / "out"
    monkeypatch.setattr(watermark, "BYTES_BETWEEN_MARKS", 1 << 20)
    assert killed(
        monkeypatch,
        lambda: reshard.merge(source, out, workers=1, max_memory="1MiB"),
        lambda count, call, arguments: call == "pwritev" and arguments[2] > 20_000_000,
    )
    if engine == "ranks":
        reports = ended(launched(job, 2), 0)
    else:
        reports = ended([started(*job, "--engine", "ray", "--json", RAY_ADDRESS="")], 0)
    assert sum(r["bytes_written"] for r in reports) < 0.6 * sum(reports[0]["files"].values())
    assert tree_of(out) == expected(to="hf")


def test_ranks_agree_on_a_job_whose_source_each_has_a_copy_of(source, expected, tmp_path):
    job, ranks = ("convert", "ckpt", tmp_path / "out", "--fsdp", 2), []
    for rank in range(2):
        with working_in(shutil.copytree(source, tmp_path / f"node{rank}/ckpt").parent):
            ranks += launched(job, 2, [rank])
    ended(ranks, 0)
    assert tree_of(tmp_path / "out") == expected(fsdp=2)


def test_one_rank_finds_damage(source, tmp_path):
    damaged = shutil.copytree(source, tmp_path / "in")
    with (damaged / "__0_0.distcp").open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"flip")
    job = "convert", damaged, tmp_path / "out", "--fsdp", 6
    for message in ended([*launched(job, 3, [0, 1]), *launched((*job, *SLOWLY), 3, [2])], 1):
        assert "CRC-32" in message
    assert not list(tmp_path.glob("out/[!.]*"))


def test_ranks_with_different_options(source, tmp_path):
    job = "convert", source, tmp_path / "out", "--fsdp"
    messages = ended([*launched((*job, 2), 2, [0]), *launched((*job, 3), 2, [1])], 1)
    assert "other options" in messages[0]


def test_a_file_that_shows_up_late(source, expected, tmp_path):
    job, out = ("convert", source, tmp_path / "out", "--fsdp", 2), tmp_path / "out"
    ranks = [*launched((*job, *SLOWLY), 2, [0]), *launched(job, 2, [1])]
    folder, record = wait_for(lambda: [r for r in written_records(out) if r[1].done])[0]
    ranks[0].send_signal(signal.SIGSTOP)
    late = folder / f"{min(record.done)}.part"
    late.rename(tmp_path / "hidden")
    ranks[0].send_signal(signal.SIGCONT)
    wait_for(lambda: list(out.glob(".*/ranks/*-0.*.phase0")))
    time.sleep(1)
    assert [rank.poll() for rank in ranks] == [None, None]
    (tmp_path / "hidden").rename(late)
    ended(ranks, 0)
    assert tree_of(out) == expected(fsdp=2)


def test_ray_starts_a_local_cluster(source, expected, tmp_path):
    job = "convert", source, tmp_path / "out", "--fsdp", 5, "--engine", "ray", "--json"
    report = json.loads(python("-m", "reshard", *job, RAY_ADDRESS="").stdout)
    assert tree_of(tmp_path / "out") == expected(fsdp=5)
    assert report["bytes_written"] == sum(report["files"].values())


@pytest.mark.long
def test_a_ray_node_is_killed_in_mid_job(source, expected, tmp_path):
    def is_writing(process):
        try:
            return any(file.path.endswith(".part") for file in process.open_files())
        except psutil.Error:
            return False

    with subprocess.Popen(
        [sys.executable, "-m", "tests.programs.ray_nodes"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=ENVIRONMENT,
    ) as cluster:
        address, raylet = cluster.stdout.readline().split()
        arguments = "convert", source, tmp_path / "out", "--fsdp", 8, "--engine", "ray", *SLOWLY
        job, second = (
            started(*arguments, "--json", RAY_ADDRESS=address),
            psutil.Process(int(raylet)),
        )
        worker = wait_for(lambda: list(filter(is_writing, second.children(recursive=True))))[0]
        os.kill(worker.pid, signal.SIGKILL)
        print("kill", file=cluster.stdin, flush=True)
        ended([job], 0)
        assert not second.is_running()
    assert tree_of(tmp_path / "out") == expected(fsdp=8)


def test_without_ray(cli, source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("merge", source, tmp_path / "out", "--engine", "ray", status=2)
    assert "pip install 'reshard[ray]'" in result.stderr
