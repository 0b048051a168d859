"""torchtitan's releases load what reshard writes, as its advice says, and theirs merge rightly.

`python -m tests.releases.test_torchtitan` makes recorded/torchtitan anew.
"""

import functools
import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import reshard
from tests.support import releases
from tests.support.models import loaded
from tests.support.torchtitan import CONFIGS, MODELS, RECORDED, keys_in

_PARSER = ("tyro==1.0.17", "docstring_parser==0.18.0", "typeguard==4.7.0", "torchdata==0.11.0")
NEEDS = {
    "0.1.0": _PARSER,
    "0.2.2": _PARSER,
    "0.3.0": (*_PARSER, "spmd_types==0.2.3", "torch_checkpointing==0.1.1"),
    "0.4.0": ("spmd_types==0.3.1", "torch_remat==0.2.2", "torch_checkpointing==0.1.1"),
}
WITH_ADAPTERS = ("0.2.2", "0.3.0", "0.4.0")
OWN = [(version, model) for version in WITH_ADAPTERS for model in MODELS[version]]
_SCRATCH = tempfile.TemporaryDirectory(prefix="torchtitan-")
ROOT = Path(_SCRATCH.name)


def run(version, jobs):
    file = Path(tempfile.mkdtemp(dir=ROOT)) / "jobs.json"
    file.write_text(json.dumps(jobs, default=str))
    path = [releases.installed(f"torchtitan=={version}", *NEEDS[version])]
    return releases.judge("titan_resume.py", file, path=path, check=False)


@functools.cache
def own_runs(version):
    jobs = [{"config": CONFIGS[model], "out": ROOT / version / model} for model in MODELS[version]]
    result = run(version, jobs)
    assert not result.returncode, result.stdout + result.stderr[-3000:]
    return ROOT / version


def own(version, model):
    return own_runs(version) / model


@functools.cache
def hugging_face(model, weights="saved"):
    """The folder that the newest release's adapter makes of its weights."""
    folder = ROOT / "hf" / model / weights
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[model]))
    tensors = load_file(own("0.4.0", model) / f"{weights}.safetensors")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@functools.cache
def trained_by_transformers(model):
    """The judge's first two steps, taken by transformers' model and a plain torch optimizer."""
    network, folder = loaded(hugging_face(model, "start")), ROOT / "transformers" / model
    adam = torch.optim.AdamW(network.parameters(), 0.5, (0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: (step + 1) / 200)
    for _ in range(2):
        for parameter in network.parameters():
            parameter.grad = (parameter * parameter * 8 - parameter).detach()
        adam.step()
        schedule.step()
    weights, state = get_state_dict(network, adam)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder, no_dist=True)
    return folder


@functools.cache
def by_way_of(trainer):
    folder = ROOT / "trainers" / trainer
    reshard.convert(step("0.4.0", "llama"), folder, to=trainer, config=hugging_face("llama"))
    return folder


def step(version, model):
    return own(version, model) / "step-2"


def cases_of(version):
    """Each case's model, a function that gives its source, and the options."""
    cases = {"recut": ("llama", lambda: step(version, "llama"), {"fsdp": 3, "config": None})}

    def add(name, model, source, *arguments, **options):
        cases[f"{model}-{name}"] = model, functools.partial(source, *arguments), options

    if version == "0.1.0":
        add("weights", "llama", hugging_face, "llama", fsdp=2)
        add("like", "llama", step, "0.4.0", "llama", like=True)
        return cases
    for model in MODELS[version]:
        add("weights", model, hugging_face, model, fsdp=2, tp=2)
        layout = {"ep": 2} if "moe_intermediate_size" in CONFIGS[model] else {"pp": 2}
        for other in WITH_ADAPTERS:
            if other != version and model in MODELS[other]:
                add(f"from-{other}", model, step, other, model, tp=2, **layout)
    for model in ("llama", "qwen3", "qwen3-moe"):
        add("from-transformers", model, trained_by_transformers, model, fsdp=2)
    for trainer in ("megatron", "deepspeed-universal", "verl"):
        add(f"from-{trainer}", "llama", by_way_of, trainer)
    add("like", "llama", by_way_of, "paddle", like=True)  # Paddle records no hyperparameters.
    add("like", "qwen3-moe", trained_by_transformers, "qwen3-moe", like=True)
    add("merged-weights", "llama", step, "0.3.0", "llama", to="hf")
    if version == "0.2.2":
        add("no-loader", "llama", step, "0.4.0", "llama")
        add("untied", "tied-llama", step, "0.4.0", "tied-llama")
    return cases


@functools.cache
def resumed(version):
    """Converts all cases, and has one process load them."""
    jobs = []
    for name, (model, source, options) in cases_of(version).items():
        folder = ROOT / "cases" / version / name
        options = {"to": "dcp", "config": hugging_face(model), **options}
        if "like" in options:
            options["like"] = step(version, model)
        options |= {"for_": f"torchtitan=={version}", "overwrite": True}
        report = reshard.convert(source(), folder / "in", **options)
        advice = (
            report.loading[1].removeprefix("Start it with ").removeprefix("In the recipe, set ")
        )
        jobs.append({"config": CONFIGS[model], "out": folder / "out", "advice": advice})
        if name.endswith("no-loader"):
            advice = advice.removesuffix(" --checkpoint.exclude_from_loading dataloader")
            jobs[-1] |= {"advice": advice, "has_loader": False}
    return run(version, jobs)


def assert_alike(file, expected, tolerance=0.0):
    torch.testing.assert_close(load_file(file), load_file(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in NEEDS for name in cases_of(v)])
def test_a_release_goes_on_as_an_unbroken_run_does(version, name):
    result, out = resumed(version), ROOT / "cases" / version / name / "out"
    assert f"ok {out}\n" in result.stdout, result.stdout + result.stderr[-3000:]
    model = cases_of(version)[name][0]
    if name.endswith("untied"):  # The judge's gradients keep the two alike.
        weights = load_file(out / "next.safetensors")
        assert torch.equal(weights.pop("lm_head.weight"), weights["model.embed_tokens.weight"])
        expected = load_file(own("0.4.0", model) / "next.safetensors")
        return torch.testing.assert_close(weights, expected, atol=1e-6, rtol=0)
    unbroken = own(version, model)
    if version == "0.1.0" and name != "recut":  # Without an adapter, it starts from other weights.
        unbroken = in_metas_names(own("0.2.2", model))
    assert_alike(out / "saved.safetensors", unbroken / "saved.safetensors", 1e-6)
    if name.endswith("weights"):
        return None
    assert_alike(out / "next.safetensors", unbroken / "next.safetensors", 1e-6)
    progress = json.loads((out / "progress.json").read_text())
    expected = json.loads((own(version, model) / "progress.json").read_text())
    assert progress["step"] == expected["step"] == 3
    assert progress["data"] == (expected["data"] if name == "recut" else "")
    if (version, name) != ("0.2.2", "llama-from-megatron"):  # Its max_lr need not be the peak.
        assert progress["lr"] == expected["lr"]
    return None


@functools.cache
def in_metas_names(run_folder):
    folder = Path(tempfile.mkdtemp(dir=ROOT))
    for file in ("saved.safetensors", "next.safetensors"):
        reshard.merge(run_folder / file, folder / file, names="meta", config=hugging_face("llama"))
    return folder


@pytest.mark.parametrize(("version", "model"), OWN)
def test_its_own_files_merge_to_what_its_adapter_gives(version, model, tmp_path):
    reshard.merge(step(version, model), tmp_path, config=hugging_face(model))
    # 0.3.0's adapter leaves out the multi-token layer's copies of the embedding and the head.
    truth = own("0.4.0" if model == "deepseek-mtp" else version, model)
    assert_alike(tmp_path / "model.safetensors", truth / "saved.safetensors")


def test_the_first_release_merges_to_its_weights(tmp_path):
    reshard.merge(step("0.1.0", "llama"), tmp_path / "hf", config=hugging_face("llama"))
    reshard.merge(tmp_path / "hf", tmp_path / "meta.safetensors", names="meta")
    assert_alike(tmp_path / "meta.safetensors", own("0.1.0", "llama") / "saved.safetensors")


@pytest.mark.parametrize("model", ["llama", "qwen3", "qwen3-moe"])
@pytest.mark.parametrize("version", WITH_ADAPTERS)
def test_its_own_state_becomes_that_of_transformers(version, model, tmp_path):
    files = [tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"]
    reshard.convert(
        step(version, model), tmp_path / "in", to="megatron", config=hugging_face(model)
    )
    for source, file in zip((tmp_path / "in", trained_by_transformers(model)), files, strict=True):
        reshard.convert(source, file.with_suffix(""), to="dcp")
        reshard.merge(file.with_suffix(""), file, names="keep", state="all")
    assert_alike(*files, 1e-6)


@pytest.mark.parametrize("version", NEEDS)
def test_the_record_is_true(version):
    assert json.loads((RECORDED / f"{version}.json").read_text()) == record_of(version)


def record_of(version):
    return {model: keys_in(step(version, model)) for model in MODELS[version]}


if __name__ == "__main__":
    for release in NEEDS:
        lines = (f'"{model}": {json.dumps(keys)}' for model, keys in record_of(release).items())
        (RECORDED / f"{release}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
