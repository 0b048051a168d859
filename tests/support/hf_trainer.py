"""Runs that the Hugging Face Trainer saved, and resuming them in the real one."""

import json
import shutil

import pytest

from tests.support.corpus import CORPUS, TESTS
from tests.support.processes import python

RUNS = CORPUS / "trainer"
STEP = "checkpoint-2"


def saved(case):
    return RUNS / case / STEP


def copy_of(case, folder):
    return shutil.copytree(saved(case), folder / case / STEP)


def run_jobs(folder, jobs):
    """Runs them in one launch, and gives the judge's line for each by name."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    done = python(TESTS / "oracles/hf_trainer.py", folder / "jobs.json", check=False)
    verdicts = [line for line in done.stdout.splitlines() if line.startswith(("ok ", "FAIL "))]
    assert len(verdicts) == len(jobs), done.stderr[-6000:]
    return dict(zip((job["name"] for job in jobs), verdicts, strict=True))


def losses(run):
    return {
        int(n): step["loss"] for n, step in json.loads((run / "result.json").read_text()).items()
    }


def assert_goes_on(resumed, unbroken, steps=(3, 4, 5), within=2e-6):
    """Step 3 shows the weights and the data, step 4 the optimizer, and step 5 the schedule."""
    found, expected = losses(resumed), losses(unbroken)
    assert min(found) == 3
    assert [found[n] for n in steps] == pytest.approx([expected[n] for n in steps], rel=within)
