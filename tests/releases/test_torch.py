"""Each release of torch resumes from what the oldest and the newest saved, in each format."""

import functools

import pytest
import torch

import reshard
from tests.releases.torch_releases import ALL, with_torch
from tests.support.releases import judge

SAVERS = (ALL[0], ALL[-1])
JOBS = {
    "ranks-three": ("ranks", {"fsdp": 3}),
    "ranks-hsdp": ("hsdp", {}),
    "ranks-one": ("dcp", {"to": "verl"}),
    "dcp-three": ("dcp", {"fsdp": 3}),
    "dcp": ("ranks", {"to": "dcp"}),
    "file-one.pt": ("dcp", {}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for release in SAVERS:
        (folder / release).mkdir()
        names = ("ranks", "hsdp", "dcp")
        judge("torch_resume.py", *(folder / release / n for n in names), **with_torch(release))
    return folder


def saver_for(release, job):
    """The releases take turns, so that each pair of forms is met without running all of them."""
    return SAVERS[(ALL.index(release) + list(JOBS).index(job)) % 2]


@pytest.fixture(scope="module")
def resumed(saved, tmp_path_factory):
    @functools.cache
    def run(release):
        folder = tmp_path_factory.mktemp(release)
        for job, (source, options) in JOBS.items():
            source = saved / saver_for(release, job) / source
            reshard.convert(source, folder / job, for_=f"torch=={release}+cpu", **options)
        paths = (folder / job for job in JOBS)
        return folder, judge("torch_resume.py", *paths, check=False, **with_torch(release))

    return run


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("release", ALL)
def test_the_next_step_is_that_of_an_unbroken_run(saved, resumed, release, job):
    folder, verdicts = resumed(release)
    assert f"ok {job}\n" in verdicts.stdout, verdicts.stdout + verdicts.stderr[-3000:]
    unbroken = torch.load(saved / saver_for(release, job) / f"{JOBS[job][0]}.result")
    torch.testing.assert_close(torch.load(folder / f"{job}.result"), unbroken, rtol=0, atol=1e-6)
