"""SGLang's keys, as `make name-table FOR=sglang==X` recorded them, and its own forms of files."""

import json
import re

import pytest
import torch
import transformers
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from safetensors.torch import load_file, save_file

import reshard
from reshard._consumers.profiles import consumer_named
from reshard._models.name_tables import name_tables
from tests.models.test_vllm_releases import edit, keys_of, names_in, with_config
from tests.support.releases import RECORDED
from tests.support.served import served, variants_of
from tests.support.sglang import as_published, source
from tests.support.tensors import assert_same
from tests.support.vllm import rank_files, recorded_keys

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("vllm")]
RELEASES = sorted((path.stem for path in RECORDED.glob("sglang/*.json")), key=Version)
WITHOUT_A_PLACE = ("llama.biased", "llama.valued", "ernie4_5_moe.biased")
APART = " --disable-shared-experts-fusion"


def written(folder, destination, release="1.0.1", **options):
    return reshard.convert(folder, destination, to="vllm", for_=f"sglang=={release}", **options)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def values_in(folder):
    """Without the dtypes: a router that one server widens may stay so, since loaders cast."""
    return {name: tensor.float() for name, tensor in rank_files(folder).items()}


def test_each_profile_has_its_table_and_its_record():
    sglang = consumer_named("sglang")
    tables = {name for profile in sglang.profiles for name in profile.accepts["name_table"]}
    assert tables == {name for name in name_tables() if name.startswith("sglang-")}
    assert {name.removeprefix("sglang-") for name in tables} | {sglang.newest} <= set(RELEASES)


@pytest.mark.parametrize("variant", variants_of("sglang"))
def test_the_keys_of_each_release(variant, tmp_path):
    """One result is made for each set of keys, and must say in which releases it loads."""
    recorded = {release: recorded_keys(release, "sglang").get(variant) for release in RELEASES}
    if variant.startswith("deepseek"):
        recorded = {r: keys for r, keys in recorded.items() if Version(r) >= Version("0.5.2")}
    for release in {frozenset(keys or ()): r for r, keys in recorded.items()}.values():
        keys, folder = recorded[release], tmp_path / release
        if keys is None or variant in WITHOUT_A_PLACE:
            with pytest.raises(reshard.Error, match=r"no place for|not know|cannot build"):
                written(served(variant), folder, release)
            assert not folder.exists()
            continue
        ranges = re.findall(
            r"sglang(>=[\w.,<]+)", written(served(variant), folder, release).loading[0]
        )
        assert keys_of(folder) == keys, release
        said = [r for r in recorded if any(r in SpecifierSet(own) for own in ranges)]
        assert said == [r for r, own in recorded.items() if names_in(own or ()) == names_in(keys)]


@pytest.mark.parametrize(
    ("variant", "release", "tp", "reason"),
    [
        ("deepseek_v3", "0.5.1", 1, "Before 0.5.2.*w_kc"),
        ("qwen3_moe.dense-first", "1.0.1", 1, "Qwen3-MoE with a dense layer"),
        ("mixtral.wide-heads", "1.0.1", 1, "Mixtral with a head_dim other than"),
        ("llama.channels", "1.0.1", 1, "compressed-tensors-channel.*--dequantize"),
        ("ernie4_5", "0.4.10", 2, "cannot cut. Pass --tp 1"),
        ("ernie4_5", "1.0.1", 4, "2 key/value heads"),
    ],
)
def test_what_it_cannot_load_is_refused_by_name(variant, release, tp, reason, tmp_path):
    with pytest.raises(reshard.Error, match=reason):
        written(served(variant), tmp_path / "out", release, tp=tp)
    assert not (tmp_path / "out").exists()


def test_a_post_release_that_changed_the_keys(tmp_path):
    for release, like in (("0.5.6.post1", "0.5.6"), ("0.5.6.post2", "0.5.7")):
        written(served("qwen2.fp8"), tmp_path / release, release)
        assert keys_of(tmp_path / release) == recorded_keys(like, "sglang")["qwen2.fp8"]


def test_the_launch_line(tmp_path):
    start = f"python -m sglang.launch_server --model-path '{tmp_path}/a "
    flags = "' --load-format sharded_state --tp-size 2"
    for variant, more in (("llama", ""), ("ernie4_5_moe", ""), ("deepseek_v3", APART)):
        report = written(served(variant), tmp_path / f"a {variant}", tp=2)
        assert report.loading[-1] == f"{start}{variant}{flags}{more}" and not report.warnings
    merged = reshard.convert(served("glm4_moe"), tmp_path / "a b", to="hf", for_="sglang")
    assert merged.loading[-1] == f"{start}b'"


def test_with_no_release_named(tmp_path):
    dense = reshard.convert(served("llama"), tmp_path / "dense", to="vllm")
    assert "It loads in sglang>=0.4.6" in dense.loading
    latent = reshard.convert(served("deepseek_v3"), tmp_path / "latent", to="vllm")
    assert any("--for sglang==VERSION" in line for line in latent.warnings)
    reshard.convert(served("llama"), tmp_path / "vllm", to="vllm", for_="vllm")
    recut = reshard.convert(tmp_path / "vllm", tmp_path / "recut", tp=2)
    assert not recut.warnings and recut.loading[-1].startswith("vllm serve")


@pytest.mark.parametrize("variant", ["ernie4_5", "ernie4_5.biased", "ernie4_5_moe", "deepseek_v3"])
def test_between_the_two_servers(variant, tmp_path):
    """ERNIE is packed otherwise in SGLang, so new names alone would not do."""
    truth, ours, theirs = served(variant), tmp_path / "sglang", tmp_path / "vllm"
    written(truth, ours, tp=2, verify=True)
    reshard.convert(truth, theirs, to="vllm", tp=2, for_="vllm")
    for start, goal in ((ours, theirs), (theirs, ours)):
        for name, way in (("for", {"for_": goal.name}), ("like", {"like": goal})):
            reshard.convert(start, tmp_path / f"{name}-{goal.name}", verify=True, **way)
            assert_same(values_in(tmp_path / f"{name}-{goal.name}"), values_in(goal))
    reshard.merge(ours, tmp_path / "merged")
    assert reshard.verify(truth, tmp_path / "merged", dtype="bf16").ok


def in_slot(tensors):
    for name in [name for name in tensors if ".shared_experts." in name]:
        stacked = name.replace("shared_experts.gate_up_proj.", "experts.w13_")
        stacked = stacked.replace("shared_experts.down_proj.", "experts.w2_")
        tensors[stacked] = torch.cat([tensors[stacked], tensors.pop(name)[None]])
    return tensors


@pytest.mark.parametrize("name", ["glm4_moe.one-shared", "glm4_moe.fp8.one-shared"])
def test_a_shared_expert_among_the_routed_ones(name, tmp_path):
    truth = source(name, tmp_path)
    for tp in (1, 2):
        written(truth, tmp_path / f"own{tp}", tp=tp)
        own = edit(tmp_path / f"own{tp}", in_slot)
    assert reshard.verify(truth, own).ok
    report = reshard.convert(own, tmp_path / "recut", tp=1, verify=True)
    assert_same(rank_files(tmp_path / "recut"), rank_files(tmp_path / "own1"))
    assert not any(APART in line for line in report.loading)
    reshard.convert(truth, tmp_path / "like", like=own)
    assert_same(rank_files(tmp_path / "like"), rank_files(own))
    for start in (own, truth):
        reshard.convert(start, tmp_path / f"vllm-{start.name}", to="vllm", tp=2, for_="vllm")
    assert_same(rank_files(tmp_path / "vllm-own2"), rank_files(tmp_path / f"vllm-{name}"))


def test_one_slot_is_not_taken_for_two_shared_experts(tmp_path):
    written(source("glm4_moe.one-shared", tmp_path), tmp_path / "own")
    own = edit(tmp_path / "own", in_slot)
    (own / "config.json").write_text(json.dumps(config_of(own) | {"n_shared_experts": 2}))
    with pytest.raises(reshard.Error, match="do not make up"):
        reshard.merge(own, tmp_path / "out")


def test_the_names_of_a_server_that_has_run_a_prompt(tmp_path):
    """Its attention then holds kv_b_proj too, under a name that sorts first."""
    written(served("deepseek_v3"), tmp_path / "own", tp=2)
    edit(
        tmp_path / "own",
        lambda own: {n.replace(".kv_b_proj", ".attn_mha.kv_b_proj"): t for n, t in own.items()},
    )
    reshard.merge(tmp_path / "own", tmp_path / "merged")
    assert_same(tmp_path / "merged", served("deepseek_v3"))
    reshard.convert(tmp_path / "own", tmp_path / "loadable", for_="sglang")
    assert keys_of(tmp_path / "loadable") == recorded_keys("1.0.1", "sglang")["deepseek_v3"]


def test_a_class_that_it_may_lack_is_warned_of(tmp_path):
    plain = with_config(served("qwen2"), tmp_path / "in", architectures=["Qwen2Model"])
    [warning] = written(plain, tmp_path / "out").warnings
    assert "only if it has a Qwen2Model" in warning
    assert not reshard.convert(plain, tmp_path / "vllm", to="vllm", for_="vllm").warnings


def test_the_ranks_of_a_pipeline_are_numbered_on(tmp_path):
    own = tmp_path / "own"
    written(served("llama"), own, tp=2)
    for rank in (0, 1):
        tensors = load_file(own / f"model-rank-{rank}-part-0.safetensors")
        first = {n: tensors.pop(n) for n in list(tensors) if re.search(r"embed|layers\.0", n)}
        save_file(first, own / f"model-rank-{rank}-part-0.safetensors")
        save_file(tensors, own / f"model-rank-{rank + 2}-part-0.safetensors")
    reshard.merge(own, tmp_path / "merged")
    assert_same(tmp_path / "merged", served("llama"))
    report = reshard.convert(own, tmp_path / "kept", for_="sglang")
    assert_same(rank_files(tmp_path / "kept"), rank_files(own))
    assert report.loading[-1].endswith("--tp-size 2 --pp-size 2")
    with pytest.raises(reshard.Error, match="which --tp 2 would join"):
        reshard.convert(own, tmp_path / "old", for_="sglang==0.5.9")
    (own / "model-rank-3-part-0.safetensors").unlink()
    with pytest.raises(reshard.Error, match=r"missing|not exist"):
        reshard.merge(own, tmp_path / "lost")


@pytest.mark.parametrize("name", ["llama.scaled", "phi3.scaled", "qwen3_moe", "glm4_moe"])
def test_the_config_serves_both_transformers(name, tmp_path):
    truth = source(name, tmp_path)
    written(truth, tmp_path / "out", "0.5.9")
    older, config = (
        config_of(as_published(truth, tmp_path / "old", True)),
        config_of(tmp_path / "out"),
    )
    assert {key: config.get(key) for key in older} == older
    new, old = (transformers.AutoConfig.from_pretrained(f) for f in (tmp_path / "out", truth))
    assert new.rope_parameters.items() >= old.rope_parameters.items()

    written(tmp_path / "old", tmp_path / "again")
    assert config_of(tmp_path / "again") == older
