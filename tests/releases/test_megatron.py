"""Each release of megatron-core resumes from our output, with the flags that the summary gives."""

import functools
import itertools
import json

import pytest
import torch

import reshard
from tests.support import megatron
from tests.support.corpus import checkpoint, truth
from tests.support.megatron import DENSE, SPARSE, TIED, config_of, flags_in
from tests.support.releases import installed, judge
from tests.support.tensors import assert_same, stored

RELEASES = ["0.12.3", "0.14.0", "0.15.3", "0.16.1", "0.19.2", "0.21.0"]
WITH_TRAINER, WITH_SINGLETONS = RELEASES[-2:], "0.16.1"
OLD, NEW = "megatron-dist-optim-v012", "megatron-dist-optim-reshardable"
TP2, EP2 = ["--tensor-model-parallel-size", "2"], ["--expert-model-parallel-size", "2"]
OWN = {"dense": (NEW, TP2), "sparse": (SPARSE, EP2)}
"""The model and the layout of each checkpoint that a release saves."""
SAVING = "--use-distributed-optimizer --lr 0.01 --min-lr 0.001 --make-vocab-size-divisible-by 8"


def wheel(release):
    newer_python = ("--python-version", "3.12", "--ignore-requires-python")
    return installed(f"megatron-core=={release}", *newer_python * (release in WITH_TRAINER))


def run_jobs(release, jobs, folder):
    """Returns the judge's verdict on each job. Its files are in the folder of its name."""
    folder.mkdir(parents=True, exist_ok=True)
    listed = [{"name": name, "out": str(folder / name), **job} for name, job in jobs.items()]
    (folder / "jobs.json").write_text(json.dumps(listed))
    result = judge("megatron_resume.py", folder / "jobs.json", path=[wheel(release)], check=False)
    (folder / "log.txt").write_text(result.stdout + result.stderr)
    lines = [line for line in result.stdout.splitlines() if line.startswith(("ok ", "FAIL "))]
    assert len(lines) == len(jobs), result.stderr[-6000:]
    return dict(zip(jobs, lines, strict=True))


def save_own(release, folder):
    """Has the release train and save each model of OWN, in its layout that has names."""
    named = ["--dist-ckpt-optim-fully-reshardable"] * (release >= "0.15")
    jobs = {}
    for name, (case, layout) in OWN.items():
        flags = ["--save", str(folder / name / "ckpt"), *SAVING.split(), *named, *layout]
        jobs[name] = {"config": config_of(case), "flags": flags, "ranks": 2}
    if release == WITH_SINGLETONS:
        flags = ["--save", str(folder / "singleton/ckpt"), "--singleton-local-shards"]
        jobs["singleton"] = jobs["sparse"] | {"flags": jobs["sparse"]["flags"] + flags}
    assert run_jobs(release, jobs, folder) == {name: f"ok {name}" for name in jobs}
    for name, job in jobs.items():
        (folder / name / "config.json").write_text(json.dumps(job["config"]))
    return folder


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return functools.cache(lambda release: save_own(release, tmp_path_factory.mktemp("own")))


@pytest.fixture(scope="module")
def from_torch(tmp_path_factory):
    """For each case, a checkpoint of torch's and the weights after its next step."""
    folder = tmp_path_factory.mktemp("torch")
    return {
        case: (folder / case, megatron.trained_by_torch(case, folder / case))
        for case in (DENSE, TIED, SPARSE)
    }


def sources(release, own, from_torch):
    """For each job: the source, what must come of it, its model, our options, and its own flags."""
    other = own(RELEASES[-1] if release < "0.15" else RELEASES[0])

    def saved(folder):
        return folder / "ckpt", stored(folder / "stepped.safetensors")

    local = {"names": "megatron-local"}
    jobs = {
        "torch": (*from_torch[DENSE], DENSE, {}, []),
        "torch-tp2": (*from_torch[TIED], TIED, {"tp": 4, "vocab_multiple": 64}, TP2),
        "torch-ep2": (*from_torch[SPARSE], SPARSE, {"ep": 2, **local}, []),
        "trainer-0.12": (checkpoint(OLD), megatron.unbroken(OLD), OLD, {"tp": 1}, []),
        "trainer-0.16": (checkpoint(NEW), megatron.unbroken(NEW), NEW, {"tp": 1}, []),
        "trainer-recut": (checkpoint(NEW), megatron.unbroken(NEW), NEW, {"tp": 4, "pp": 2}, []),
        "own": (*saved(own(release) / "dense"), NEW, {"tp": 1}, []),
        "own-experts": (*saved(own(release) / "sparse"), SPARSE, {"ep": 1}, []),
        "other-experts": (*saved(other / "sparse"), SPARSE, {}, []),
        "weights": (truth(DENSE), None, DENSE, {}, []),
    }
    if release in (RELEASES[0], WITH_SINGLETONS):
        jobs["singleton"] = (*saved(own(WITH_SINGLETONS) / "singleton"), SPARSE, {"ep": 1}, [])
    if release in WITH_TRAINER:
        jobs["its-args"] = (truth(SPARSE), None, SPARSE, local, ["--use-checkpoint-args"])
        legacy = {"to": "megatron-legacy", "state": "model", **local}
        jobs["rank-files"] = (truth(TIED), None, TIED, {"pp": 2, **legacy}, [])
        jobs["own-rank-files"] = (own(release) / "dense/ckpt", None, NEW, {"tp": 1, **legacy}, [])
    return jobs


def ranks_for(flags):
    sizes = (int(n) for flag, n in itertools.pairwise(flags) if "parallel-size" in flag)
    return max(sizes, default=1)


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_resumes_as_if_unbroken(release, own, from_torch, tmp_path):
    jobs, expected = {}, {}
    for name, (source, after, case, options, flags) in sources(release, own, from_torch).items():
        options = {"to": "megatron", "config": truth(case).with_name("config.json"), **options}
        out = tmp_path / "ours" / name
        report = reshard.convert(source, out, for_=f"megatron-core=={release}", **options)
        flags = flags + flags_in(report)
        jobs[name] = {"config": config_of(case), "flags": flags, "ranks": ranks_for(flags)}
        before = source if source.is_file() else source.with_name("weights.safetensors")
        expected[name] = ("stepped", after) if after else ("loaded", stored(before))
    assert run_jobs(release, jobs, tmp_path) == {name: f"ok {name}" for name in jobs}
    for name, (moment, weights) in expected.items():
        actual = stored(tmp_path / name / f"{moment}.safetensors")
        wanted = {key: tensor.float() for key, tensor in weights.items()}
        torch.testing.assert_close(actual, wanted, atol=1e-6, rtol=1e-6, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("model", OWN)
@pytest.mark.parametrize("release", RELEASES)
def test_its_own_files_merge_to_the_truth(release, model, own, tmp_path):
    folder = own(release) / model
    reshard.merge(folder / "ckpt", tmp_path, state="all")
    weights, state = (stored(folder / f"{name}.safetensors") for name in ("weights", "optimizer"))
    assert_same(tmp_path, weights | state)
