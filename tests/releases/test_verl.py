"""verl's own checkpoint manager and merger, on several releases of torch."""

import functools

import peft
import pytest
import torch

import reshard
from tests.releases.torch_releases import WITH_VERL, with_verl
from tests.support.models import build, loaded, logits_of
from tests.support.releases import judge
from tests.support.tensors import assert_same, stored

OLDEST, NEWEST = WITH_VERL[0], WITH_VERL[-1]
SAVES = {release: ["fsdp2", "fsdp1"] for release in WITH_VERL}
SAVES[OLDEST] += ["fsdp1-hsdp", "fsdp2-lora"]
SAVES[NEWEST] += ["fsdp1-orig", "fsdp1-one", "fsdp1-lora", "fsdp1-lora-only", "fsdp2-lora-only"]


def jobs_for(release):
    """By the result's name: who saved the source, its name, the options, and any --like."""
    other = NEWEST if release == OLDEST else OLDEST
    jobs = {
        "fsdp2-recut": (release, "fsdp2", {"fsdp": 3, "for_": ()}),
        "fsdp1-recut": (release, "fsdp1", {"fsdp": 3, "for_": ()}),
        "fsdp2-from-dcp": (other, "dcp", {"to": "verl", "fsdp": 2}),
        "fsdp1-weights": (other, "dcp", {"to": "verl", "fsdp": 3, "state": "model"}),
        "fsdp1-hsdp-moved": (OLDEST, "fsdp1-hsdp", {}),
    }
    if release == NEWEST:
        jobs |= {
            "fsdp2-from-two-groups": (release, "megatron", {"to": "verl", "fsdp": 3}),
            "fsdp1-like": (other, "dcp", {"like": "fsdp1", "for_": ()}),
            "fsdp2-like": (other, "fsdp1", {"like": "fsdp2", "for_": ()}),
            "fsdp1-to-one": (release, "fsdp1", {"fsdp": 1}),
            "fsdp1-from-one": (release, "fsdp1-one", {"fsdp": 2}),
        }
        recut = ("fsdp1-orig", "fsdp1-lora", "fsdp1-lora-only", "fsdp2-lora-only")
        jobs |= {f"{name}-recut": (release, name, {"fsdp": 3}) for name in recut}
    return jobs


def labelled(checkpoint, label):
    tensors = stored(f"{checkpoint}.safetensors").items()
    return {key.removeprefix(f"{label}."): t for key, t in tensors if key.startswith(f"{label}.")}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A tied model with biases, whose sizes no number of ranks divides throughout."""
    folder = tmp_path_factory.mktemp("plain")
    sizes = {"hidden_size": 28, "intermediate_size": 37, "num_hidden_layers": 2}
    build("qwen2", num_attention_heads=2, num_key_value_heads=1, **sizes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(plain, tmp_path_factory):
    @functools.cache
    def save(release):
        folder = tmp_path_factory.mktemp(f"saved-{release}")
        judge("verl_load.py", plain, *(folder / n for n in SAVES[release]), **with_verl(release))
        for name in ("dcp", "megatron"):
            reshard.convert(folder / "fsdp1", folder / name, to=name)
            (folder / f"{name}.safetensors").symlink_to("fsdp1.safetensors")
        return folder

    return save


@pytest.fixture(scope="module")
def resumed(plain, saved, tmp_path_factory):
    @functools.cache
    def resume(release):
        folder, jobs = tmp_path_factory.mktemp(f"resumed-{release}"), jobs_for(release)
        for name, (saver, source, options) in jobs.items():
            options = {"for_": f"torch=={release}+cpu", **options}
            if "like" in options:
                options["like"] = saved(release) / options["like"]
            reshard.convert(saved(saver) / source, folder / name, verify=True, **options)
        paths = (folder / name for name in jobs)
        return folder, judge("verl_load.py", plain, *paths, check=False, **with_verl(release))

    return resume


@pytest.mark.parametrize(("release", "job"), [(r, job) for r in WITH_VERL for job in jobs_for(r)])
def test_verl_resumes_and_merges_the_result(saved, resumed, release, job):
    folder, verdicts = resumed(release)
    assert f"ok {job}\n" in verdicts.stdout, verdicts.stdout + verdicts.stderr[-3000:]
    saver, name, options = jobs_for(release)[job]
    source, result = saved(saver) / name, folder / job
    weights = labelled(source, "loaded")
    assert_same(labelled(result, "loaded"), weights)
    kept = {
        name: t.bfloat16() for name, t in weights.items() if "only" not in job or "lora" in name
    }
    assert_same(labelled(result, "merged"), kept)
    if "state" not in options:
        ours, unbroken = labelled(result, "stepped"), labelled(source, "stepped")
        torch.testing.assert_close(ours, unbroken, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in WITH_VERL for name in SAVES[r]])
def test_its_own_files_merge_to_the_truth(saved, tmp_path, release, name):
    source = saved(release) / name
    reshard.merge(source, tmp_path / "all.safetensors", names="keep", state="all")
    ours, weights = stored(tmp_path / "all.safetensors"), labelled(source, "loaded")
    truth = {key: t for key, t in weights.items() if "only" not in name or "lora" in key}
    assert_same({key: ours[key] for key in ours.keys() & weights.keys()}, truth)
    moments = {
        f"{key}.exp_avg": 0.1 * torch.sin(7 * start)
        for key, start in labelled(source, "started").items()
        if ("lora_" in key if "lora" in name else key != "lm_head.weight")
    }
    torch.testing.assert_close({k: t for k, t in ours.items() if k.endswith("exp_avg")}, moments)


@pytest.mark.parametrize("name", ["fsdp1-lora", "fsdp1-lora-only", "fsdp2-lora-only"])
def test_peft_computes_the_same_from_the_adapter(plain, saved, tmp_path, name):
    source = saved(NEWEST) / name
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "v_proj", "down_proj"])
    trained = peft.get_peft_model(loaded(plain), settings)
    trained.load_state_dict(labelled(source, "loaded"))
    reshard.merge(source, tmp_path / "adapter", lora="adapter")
    models = [peft.PeftModel.from_pretrained(loaded(plain), tmp_path / "adapter")]
    if "only" not in name:
        reshard.merge(source, tmp_path / "folded", lora="fold")
        models.append(loaded(tmp_path / "folded"))
    for model in models:
        torch.testing.assert_close(logits_of(model), logits_of(trained), rtol=0, atol=1e-3)
