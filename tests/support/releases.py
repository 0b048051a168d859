"""Old and new releases of the frameworks, each installed on first use and then kept."""

import fcntl
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from hashlib import sha256
from importlib import metadata
from pathlib import Path

from tests.support.corpus import TESTS
from tests.support.processes import ENVIRONMENT

HOME = Path(sys.prefix).resolve() / "releases"
RECORDED = TESTS / "releases/recorded"
CORES = {"0.8.0": "0.21.0", "0.6.2": "0.19.2", "0.3.1": "0.16.1"}  # By the release of Bridge.
_PIP = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile")


def installed(*arguments):
    """The folder that `pip install --no-deps ARGUMENTS` fills, to go on a judge's `path`."""
    with _once(arguments) as (folder, is_new):
        if is_new:
            _run(sys.executable, *_PIP, "--no-deps", "--target", folder, *arguments)
    return folder


def bridge_path(version):
    """The folders of a release of Megatron-Bridge, and of the megatron-core that it goes with."""
    newer = ("--python-version", "3.12", "--ignore-requires-python")
    names = [f"megatron-bridge=={version}"]
    if CORES[version] != metadata.version("megatron-core"):
        names.append(f"megatron-core=={CORES[version]}")
    others = ("omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3", "hydra-core==1.3.2")
    return [*(installed(*newer, name) for name in names), installed(*others)]


def conda_python(*packages, pip=()):
    """The interpreter of a conda-forge environment, for the CPU builds that PyPI lacks.

    `pip` has the arguments of each `pip install` that follows.
    """
    with _once([*packages, *pip]) as (folder, is_new):
        if is_new:
            create = ("micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge")
            _run(*create, "--prefix", folder, *packages, "python=3.11", "pip")
            for arguments in pip:
                _run(folder / "bin/python", *_PIP, *arguments)
    return folder / "bin/python"


def judge(script, *arguments, path=(), python=sys.executable, check=True, **environment):
    """Runs a script of tests/oracles, with the folders of `path` before the installed packages."""
    search = ":".join(map(str, [*path, TESTS.parent]))
    command = (python, TESTS / "oracles" / script, *arguments)
    return _run(*command, check=check, PYTHONPATH=search, **environment)


def _run(*command, check=True, **environment):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=ENVIRONMENT | environment
    )
    assert not (check and result.returncode), result.stdout[-3000:] + result.stderr[-6000:]
    return result


@contextmanager
def _once(arguments):
    """Yields a folder for these arguments, and whether it has yet to be filled."""
    name = re.sub(r"[^\w.]+", "-", next(word for word in arguments if "=" in word))
    folder = HOME / f"{name}-{sha256(repr(list(arguments)).encode()).hexdigest()[:8]}"
    HOME.mkdir(exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        is_new = not (folder / "done").exists()
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        yield folder, is_new
        (folder / "done").touch()
