"""Installed away from the checkout, with the required dependencies and nothing else."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import corpus
from tests.support.processes import python
from tests.support.tensors import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packaging")]
CASE, ROOT = "dcp-fsdp2-adam-uneven", corpus.TESTS.parent


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A repository of the working tree's files, with an sdist and a wheel made from that."""
    folder = tmp_path_factory.mktemp("repository")
    unwanted = shutil.ignore_patterns(".*", "build", "dist", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, folder, ignore=unwanted, dirs_exist_ok=True)
    git = (
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    )
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *command, cwd=folder)
    run(sys.executable, "-m", "build", cwd=folder)
    return folder


def data_files(folder):
    return {path.relative_to(folder) for path in folder.glob("reshard/**/*.toml")}


def link_dependencies(installed, site):
    """From this environment, which spares the download of torch."""
    for requirement in map(Requirement, installed.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            needed = distribution(requirement.name)
            tops = {file.parts[0] for file in needed.files} - {"..", "__pycache__"}
            if new := [top for top in tops if not (site / top).exists()]:
                for top in new:
                    (site / top).symlink_to(needed.locate_file(top))
                link_dependencies(needed, site)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_merges_and_converts(built, tmp_path, origin):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    source = next(built.glob("dist/*.whl")) if origin == "wheel" else f"git+{built.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "bin/python",
        "install",
        "--no-deps",
        source,
    )
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    link_dependencies(Distribution.at(next(site.glob("reshard-*.dist-info"))), site)
    program = tmp_path / "bin/reshard"
    run(program, "convert", corpus.checkpoint(CASE), "two", "--fsdp", 2, cwd=tmp_path)
    run(program, "merge", "two", "model", cwd=tmp_path)
    run(program, "inspect", "two", "--html", "page.html", cwd=tmp_path)
    assert_same(tmp_path / "model", corpus.truth(CASE))
    assert (site / "reshard/py.typed").exists()
    assert data_files(site) == data_files(ROOT)


def test_the_archives_hold_no_test_data(built):
    with (
        tarfile.open(next(built.glob("dist/*.tar.gz"))) as sdist,
        zipfile.ZipFile(next(built.glob("dist/*.whl"))) as wheel,
    ):
        names = [*sdist.getnames(), *wheel.namelist()]
    assert len(names) > 100
    assert not [name for name in names if {"tests", "bench"} & set(name.split("/"))]


def test_without_the_calls_that_only_linux_has(tmp_path):
    program = """
import os, sys
import numpy
from reshard._cli import run
sys.platform = "darwin"
del os.posix_fadvise, os.posix_fallocate, os.sched_getaffinity, os.copy_file_range, os.fdatasync
sys.exit(run(sys.argv[1:]))
"""
    python("-c", program, "merge", corpus.checkpoint(CASE), tmp_path, "--verify")
    assert_same(tmp_path, corpus.truth(CASE))
