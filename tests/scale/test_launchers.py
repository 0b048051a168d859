"""Which launcher's variables give the rank, what each rank prints, and ranks that are alone."""

import json
import shutil
import subprocess
import sys

import pytest

from reshard._engine.launchers import own_launch
from reshard._engine.locks import exclusive
from tests.support.processes import ENVIRONMENT, free_port, started
from tests.support.tensors import tree_of

SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
PMI = {"PMI_RANK": "1", "PMI_SIZE": "4"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "6"}
MPIRUNS = {
    "openmpi": "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -H 127.0.0.1",
    "mpich": "-launcher fork -hosts 127.0.0.1",
}


def launch_with(monkeypatch, variables):
    for name in SBATCH | PMI | OPEN_MPI | TORCHRUN:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SBATCH, (0, 8)),
        (SBATCH | PMI, (1, 4)),
        (SBATCH | PMI | OPEN_MPI, (2, 3)),
        (SBATCH | PMI | OPEN_MPI | TORCHRUN, (5, 6)),
        (OPEN_MPI | {"RANK": "0"}, (2, 3)),
        (OPEN_MPI | {"RANK": "-1", "WORLD_SIZE": "1"}, (2, 3)),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, place):
    launch_with(monkeypatch, variables)
    assert own_launch()[:2] == place


@pytest.mark.slow
def test_one_rank_prints_the_summary(source, expected, tmp_path):
    job = "convert", source, tmp_path / "out", "--fsdp", 2, "--engine", "ranks"
    ranks = [started(*job, **SBATCH, PMI_RANK=rank, PMI_SIZE=2) for rank in range(2)]
    first, second = (rank.communicate(timeout=120) for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert "Wrote 17 tensors" in first[0] and second == ("", "")
    assert tree_of(tmp_path / "out") == expected(fsdp=2)


def test_one_rank_prints_a_plan_and_its_warnings(cli, source, tmp_path, monkeypatch):
    job = "merge", source, tmp_path / "out", "--dry-run"
    alone = cli(*job)
    launch_with(monkeypatch, SBATCH)
    assert cli(*job, "--engine", "ranks") == alone
    launch_with(monkeypatch, OPEN_MPI)
    assert cli(*job) == alone
    assert cli(*job, "--engine", "ranks") == (0, "", "")
    assert cli(*job, "--engine", "ranks", "--json").json["dry_run"]


@pytest.mark.parametrize(
    ("variables", "own"),
    [(SBATCH, "rank 0 of 8, by SLURM_PROCID"), (PMI | TORCHRUN, "rank 5 of 6, by RANK")],
)
def test_a_rank_that_is_alone_names_the_causes(cli, source, tmp_path, monkeypatch, variables, own):
    launch_with(monkeypatch, variables | {"RESHARD_RANK_TIMEOUT": "0.1"})
    said = cli("merge", source, tmp_path / "out", "--engine", "ranks", status=1).stderr
    assert own in said and "sbatch without srun" in said and "RANK inherited" in said


def test_two_processes_that_have_inherited_rank_0(cli, source, tmp_path, monkeypatch):
    launch_with(monkeypatch, OPEN_MPI | {"RANK": "0", "WORLD_SIZE": "1"})
    with exclusive(str(tmp_path / ".reshard-staging"), "it"):
        said = cli("merge", source, tmp_path, "--engine", "ranks", status=1).stderr
    assert "Another job" in said and "rank 0 of 1, by RANK" in said and "inherited" in said


def mpirun(kind, count, *arguments, options=()):
    assert shutil.which(f"mpirun.{kind}"), f"mpirun.{kind} is missing: run make programs"
    launcher = f"mpirun.{kind}", *MPIRUNS[kind].split(), *options, "-n", count
    command = *launcher, sys.executable, *arguments
    result = subprocess.run(
        list(map(str, command)),
        env=ENVIRONMENT | SBATCH,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not result.returncode, result.stderr
    return result.stdout


@pytest.mark.long
@pytest.mark.parametrize("kind", MPIRUNS)
def test_the_real_mpirun_in_a_batch_script(source, expected, tmp_path, kind):
    job = "-m", "reshard", "convert", source, tmp_path / "out", "--engine", "ranks", "--fsdp"
    assert mpirun(kind, 3, *job, 6).count("Wrote") == 1
    assert tree_of(tmp_path / "out") == expected(fsdp=6)
    (logs := tmp_path / "logs").mkdir()
    apart = {"openmpi": ("--output-filename", logs), "mpich": ("-outfile-pattern", logs / "%r-out")}
    mpirun(kind, 3, *job, 300, "--overwrite", "--json", options=apart[kind])
    reports = [json.loads(path.read_text()) for path in logs.rglob("*out")]
    assert len(reports) == 3 and all(report["bytes_written"] for report in reports)
    assert sum(report["bytes_written"] for report in reports) == sum(reports[0]["files"].values())


@pytest.mark.long
@pytest.mark.parametrize("kind", MPIRUNS)
def test_the_real_torchrun_under_mpirun(source, expected, tmp_path, kind):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    job = "convert", source, tmp_path / "out", "--fsdp", 4, "--engine", "ranks", "--json"
    output = mpirun(kind, 1, *launcher, f"--master-port={free_port()}", "-m", "reshard", *job)
    assert len(output.splitlines()) == 2
    assert tree_of(tmp_path / "out") == expected(fsdp=4)
