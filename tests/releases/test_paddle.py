"""Releases of Paddle, and the PaddleFormers Trainer, resume from what reshard writes."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import reshard
from tests.support import dcp
from tests.support.corpus import checkpoint, truth
from tests.support.models import loaded, logits_of
from tests.support.paddle_releases import (
    BF16,
    PADDLES,
    RUNS,
    UNIFIED,
    WITH_FLAT_RANGES,
    counting_tensors,
    model_of,
    run_paddle,
    run_paddleformers,
    run_trainer,
    save_flat_ranges,
    train,
    verdicts,
)
from tests.support.tensors import assert_same, stored

FOR_TRAINER = {"to": "paddle", "for_": "paddleformers"}


def widened(source, destination, **options):
    reshard.merge(source, destination, state="all", **options)
    return {name: tensor.float() for name, tensor in stored(destination).items()}


@pytest.mark.parametrize("version", PADDLES)
def test_paddle_resumes(tmp_path, version):
    own, release = tmp_path / "own", {"for_": f"paddlepaddle=={version}"}
    run_paddle(version, "paddle_resume.py", own)
    assert_same(widened(own, tmp_path / "merged"), tmp_path / "own.truth.safetensors")

    reshard.convert(own, tmp_path / "recut", fsdp=3, **release)
    reshard.convert(own, tmp_path / "like", like=own)
    reshard.convert(own, tmp_path / "dcp", to="dcp")
    reshard.convert(tmp_path / "dcp", tmp_path / "foreign", to="paddle", fsdp=2, **release)
    other = "paddlepaddle==3.2.0" if version < "3.2" else "paddlepaddle==3.1.1"
    reshard.convert(own, tmp_path / "other", for_=other)
    expected = {"recut": True, "like": True, "foreign": True, "other": False}
    folders = (tmp_path / name for name in expected)
    assert verdicts(run_paddle(version, "paddle_resume.py", *folders, check=False)) == expected
    for name in filter(expected.get, expected):
        assert_same(tmp_path / f"{name}.safetensors", tmp_path / "own.safetensors")


@pytest.mark.parametrize("version", ["3.1.1", "3.2.2"])
def test_releases_that_know_no_replicas_load_them(tmp_path, version):
    case, wanted = "paddle-dp2-tp2-replicas", tmp_path / "wanted.safetensors"
    reshard.convert(
        checkpoint(case), tmp_path / "out", dtype="fp32", for_=f"paddlepaddle=={version}"
    )
    save_file({name: tensor.float() for name, tensor in stored(truth(case)).items()}, wanted)
    run_paddle(version, "paddle_fill.py", tmp_path / "out", wanted)


@pytest.mark.parametrize("version", WITH_FLAT_RANGES)
def test_flat_ranges_of_several_ranks(tmp_path, version):
    save_flat_ranges(version, tmp_path)
    assert_same(dict(reshard.open(tmp_path).full()), counting_tensors())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_the_trainers_own_files_hold_the_truth(runs, tmp_path, name):
    reshard.convert(runs / name / "checkpoint-2", tmp_path / "flex", to="paddle")
    merged = widened(tmp_path / "flex", tmp_path / "merged", names="keep")
    assert_same(merged, runs / name / "truth.safetensors")


@pytest.fixture(scope="module")
def resumed(runs, tmp_path_factory):
    """Has the Trainer resume from each route's result."""
    folder, jobs = tmp_path_factory.mktemp("resumed"), []
    for name, route in ROUTES:
        family, arguments = RUNS[name]
        source, out = runs / name / "checkpoint-2", folder / f"{name}-{route}"
        options = {"config": model_of(family)}
        if route in ("dcp", "megatron", "like"):
            between = {"to": "megatron", "tp": 2} if route == "megatron" else {"to": "dcp"}
            reshard.convert(source, f"{out}.between", **between, **options)
            options |= {"like": source} if route == "like" else FOR_TRAINER
            dtype = "bf16" if "bf16" in arguments and route != "like" else None
            reshard.convert(f"{out}.between", out, dtype=dtype, verify=True, **options)
        else:
            reshard.convert(source, out, **({"fsdp": 3} if route == "recut" else {}), **options)
        if route not in ("plain", "like"):
            arguments = {key: value for key, value in arguments.items() if key not in UNIFIED}
        job = {"model": model_of(family), "resume": out, "arguments": arguments}
        jobs.append(job | {"output": f"{out}.run"})
    run_trainer(jobs, folder)
    return folder


ROUTES = [
    *((name, route) for name in RUNS for route in ("recut", "dcp")),
    *((name, "like") for name in ("llama-folders-bf16", "llama-unified-bf16", "ernie-unified")),
    *((name, "plain") for name in ("llama-unified-untransposed", "ernie-unified", "phi3-unified")),
    *((name, "megatron") for name in ("llama-unified-bf16", "ernie-unified")),
]


@pytest.mark.parametrize(("name", "route"), ROUTES)
def test_the_trainer_goes_on_as_an_unbroken_run(runs, resumed, name, route):
    after = resumed / f"{name}-{route}.run.safetensors"
    assert_same(after, runs / f"{name}.safetensors")
    before = stored(runs / name / "truth.safetensors")
    assert not any(torch.equal(tensor, before[key]) for key, tensor in stored(after).items())


@pytest.mark.parametrize("version", ["1.0.0", "1.1.1"])
def test_the_files_of_earlier_trainers(tmp_path, version):
    names = ("llama-folders", "llama-unified", "ernie-unified")
    train(tmp_path, {name: RUNS[name] for name in names}, version=version)
    for name in names:
        reshard.convert(tmp_path / name / "checkpoint-2", tmp_path / f"{name}.flex", to="paddle")
        merged = widened(tmp_path / f"{name}.flex", tmp_path / f"{name}.merged", names="keep")
        assert_same(merged, tmp_path / name / "truth.safetensors")


def torch_run(family, folder):
    """Saves a run of torch's AdamW after two steps, and returns its model after the third."""
    model, tokens = loaded(model_of(family)), torch.arange(3, 20)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.8, 0.95), weight_decay=0)
    for step in range(3):
        if step == 2:
            weights, state = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": state}, folder)
            shutil.copy(model_of(family) / "config.json", folder)
        logits = model(tokens[None, :-1]).logits[0]
        torch.nn.functional.cross_entropy(logits, tokens[1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("version", ["1.0.0", "1.1.1", "1.2.0"])
def test_the_trainer_takes_over_from_torch(tmp_path, version):
    jobs, wanted = [], {}
    for family in ("llama", "phi3"):
        base, source = model_of(family), tmp_path / family
        torch_run(family, source).save_pretrained(f"{source}-after")
        options = {"to": "paddle", "for_": f"paddleformers=={version}"}
        fresh = {"ignore_load_lr_and_optim": True}
        for name, origin, job in (
            (f"{family}-all", source, {}),
            (f"{family}-model", f"{source}-after", {"stop": 0, "arguments": fresh}),
        ):
            reshard.convert(origin, tmp_path / name, **options)
            output = tmp_path / f"{name}.run"
            jobs.append({"model": base, "resume": tmp_path / name, "output": output, **job})
            wanted[name] = dict(reshard.open(f"{source}-after", names="paddle").full())
    run_trainer(jobs, tmp_path, version=version)
    for name, weights in wanted.items():
        actual = stored(tmp_path / f"{name}.run.safetensors")
        torch.testing.assert_close(actual, weights, atol=2e-5, rtol=0)


def test_a_bf16_run_takes_over_from_a_float32_one(runs, tmp_path):
    source = runs / "llama-folders"
    reshard.convert(source / "checkpoint-2", tmp_path / "out", dtype="bf16", for_="paddleformers")
    job = {"model": model_of("llama"), "resume": tmp_path / "out", "arguments": BF16, "stop": 0}
    run_trainer([job | {"output": tmp_path / "run"}], tmp_path)
    masters, before = stored(tmp_path / "run.safetensors"), stored(source / "truth.safetensors")
    assert_same(masters, {name: before[name] for name in masters})


@pytest.mark.parametrize("family", ["llama", "ernie4_5"])
def test_paddleformers_computes_what_transformers_does(tmp_path, family):
    base = model_of(family)
    torch_run(family, tmp_path / "dcp")
    reshard.convert(base, tmp_path / "model", **FOR_TRAINER)
    reshard.convert(tmp_path / "dcp", tmp_path / "all", **FOR_TRAINER)
    reshard.convert(tmp_path / "dcp", tmp_path / "hf", to="hf", for_="paddleformers")
    folders = [tmp_path / name for name in ("model", "all", "unified")]
    run_paddleformers("paddleformers_load.py", tmp_path / "hf", *folders)
    reshard.merge(tmp_path / "unified", tmp_path / "merged")
    for name, plain in (
        ("model", base),
        ("all", tmp_path / "hf"),
        ("unified", tmp_path / "merged"),
    ):
        expected = logits_of(loaded(plain))
        actual = stored(tmp_path / f"{name}.safetensors")["logits"]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
