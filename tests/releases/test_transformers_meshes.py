"""transformers loads rank files for its parallel plans, on a torch of each form of mesh."""

import subprocess
import sys

import pytest

from tests.programs.model_parallel import CASES
from tests.support.processes import ENVIRONMENT
from tests.support.releases import conda_python

_RESHARD = ("blake3", "click", "isal", "ml_dtypes", "xxhash", "zstandard")
_PIP = [("transformers==5.27.1", "accelerate==1.13.0", *_RESHARD)]


@pytest.mark.parametrize("torch", ["2.9.1", "2.10.0", "2.12.1", "the tests' own"])
def test_every_case(tmp_path, torch):
    python = sys.executable
    if torch[0].isdigit():
        build = "cpu_mkl*" if torch == "2.12.1" else "cpu_generic*"
        python = conda_python(f"pytorch={torch}={build}", pip=_PIP)
    command = python, "-m", "tests.programs.model_parallel", tmp_path
    result = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    assert all(f"ok {case}\n" in result.stdout for case in CASES), result.stderr[-6000:]
