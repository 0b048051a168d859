"""Each release's keys, as `make name-table` recorded them, and those of releases yet to come."""

import json
import re
import shutil

import pytest
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from safetensors.torch import load_file, save_file

import reshard
from reshard._consumers.profiles import consumer_named
from reshard._models.name_tables import name_tables
from tests.support import models
from tests.support.releases import RECORDED
from tests.support.served import served, variants_of
from tests.support.tensors import assert_same, stored
from tests.support.vllm import rank_files, recorded_keys

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("vllm")]
RELEASES = sorted((path.stem for path in RECORDED.glob("vllm/*.json")), key=Version)
WITHOUT_A_PLACE = (
    "llama.valued",
    "qwen3.biased",
    "qwen3.biased-score",
    "qwen3_moe.biased",
    "ernie4_5_moe.biased",
)
SCALE = "model.layers.1.self_attn.mla_attn.mla_attn._k_scale"


def written(variant, folder, release="0.36.0", **options):
    reshard.convert(served(variant), folder, to="vllm", for_=f"vllm=={release}", **options)
    return folder


def keys_of(folder):
    tensors = load_file(folder / "model-rank-0-part-0.safetensors")
    return {
        f"{name} {str(t.dtype).removeprefix('torch.')}{'' if t.ndim else f' = {t.item()}'}"
        for name, t in tensors.items()
    }


def edit(folder, change):
    for file in folder.glob("model-*.safetensors"):
        save_file(change(load_file(file)), file)
    return folder


def moved(folder, moves):
    def rename(name):
        return next((name.replace(old, new) for old, new in moves.items() if old in name), name)

    return edit(folder, lambda tensors: {rename(name): t for name, t in tensors.items()})


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_each_profile_has_its_table_and_its_record():
    profiles = consumer_named("vllm").profiles
    tables = {name for profile in profiles for name in profile.accepts["name_table"]}
    assert tables == {name for name in name_tables() if name.startswith("vllm-")}
    assert {name.removeprefix("vllm-") for name in tables} <= set(RELEASES)
    assert consumer_named("vllm").newest in RELEASES


def names_in(keys):
    return {key.split()[0] for key in keys}


def loads_in(report, release):
    ranges = re.findall(r"vllm(>=[\d.,<]+)", report.loading[0])
    return any(release in SpecifierSet(own) for own in ranges)


@pytest.mark.parametrize("variant", variants_of("vllm"))
def test_the_keys_of_each_release(variant, tmp_path):
    """The result has the recorded keys, and its summary names just the releases that have them."""
    recorded = {release: frozenset(recorded_keys(release).get(variant, ())) for release in RELEASES}
    for keys, release in {keys: release for release, keys in recorded.items()}.items():
        folder = tmp_path / release
        if not keys:
            with pytest.raises(reshard.Error, match="cannot build a Qwen2 with a head_dim"):
                written(variant, folder, release)
            continue
        is_too_old = variant == "ernie4_5.biased" and not any(".bias " in key for key in keys)
        if variant in WITHOUT_A_PLACE or is_too_old:
            with pytest.raises(reshard.Error, match="has no place for"):
                written(variant, folder, release)
            continue
        report = reshard.convert(served(variant), folder, to="vllm", for_=f"vllm=={release}")
        assert keys_of(folder) == keys, release
        alike = [other for other, own in recorded.items() if names_in(own) == names_in(keys)]
        assert [other for other in RELEASES if loads_in(report, other)] == alike


@pytest.mark.parametrize(
    "variant", ["qwen2", "qwen2.tied-scoring", "qwen3_moe", "deepseek_v3", "ernie4_5_moe"]
)
def test_from_each_release_to_the_next(variant, tmp_path):
    last = written(variant, tmp_path / "first", tp=2)
    for release in ("0.11.0", "0.15.0", "0.20.0", "0.36.0"):
        reshard.convert(last, last := tmp_path / release, for_=f"vllm=={release}", verify=True)
        assert names_in(keys_of(last)) == names_in(recorded_keys(release)[variant])
        assert reshard.verify(tmp_path / "first", last).ok
        reshard.merge(last, tmp_path / f"merged-{release}")
        assert_same(tmp_path / f"merged-{release}", served(variant))
    assert_same(rank_files(last), rank_files(tmp_path / "first"))


def test_the_summary_names_the_releases_and_the_command(cli, tmp_path):
    usual = cli("convert", served("llama"), tmp_path / "a b", "--to", "vllm", "--tp", 2)
    assert ",<0.14.0\n" in usual.stdout and "--for vllm==VERSION" in usual.stderr
    line = f"vllm serve '{tmp_path}/a b' --load-format sharded_state --tensor-parallel-size 2\n"
    assert line in usual.stdout
    new = cli("convert", served("llama"), tmp_path / "new", "--to", "vllm", "--for", "vllm")
    assert "It loads in vllm>=0.14.0\n" in new.stdout and not new.stderr
    glm = cli("convert", served("glm4_moe"), tmp_path / "glm", "--to", "vllm")
    assert "No known release of vllm loads it" in glm.stdout


def test_two_releases_at_once(tmp_path):
    both = ["vllm==0.19.1", "vllm==0.36.0"]
    reshard.convert(served("llama"), tmp_path / "dense", to="vllm", for_=both)
    with pytest.raises(reshard.Error, match="No one result serves"):
        reshard.convert(served("mixtral"), tmp_path / "sparse", to="vllm", for_=both)


@pytest.mark.parametrize("named", [None, [], ["FSDPQwen2ForCausalLM"]])
@pytest.mark.parametrize("variant", ["qwen2", "qwen2.untied"])
def test_the_config_names_the_class_that_a_server_builds(variant, named, tmp_path):
    source = with_config(served(variant), tmp_path / "in", architectures=named)
    template = written(variant, tmp_path / "template")
    ways = {"to": "vllm"}, {"for_": "sglang"}, {"to": "vllm", "for_": "vllm"}, {"like": template}
    for at, options in enumerate(ways):
        assert reshard.convert(source, tmp_path / str(at), **options).loading[0].startswith("It ")
        config = json.loads((tmp_path / f"{at}/config.json").read_text())
        assert config["architectures"] == ["Qwen2ForCausalLM"]


@pytest.mark.parametrize(
    ("variant", "named", "reason"),
    [
        ("qwen3.tied", ["Qwen3ForSequenceClassification"], "no score head"),
        ("qwen3.scoring", None, "Name the class"),
    ],
)
def test_a_class_with_other_heads_than_the_weights(variant, named, reason, tmp_path):
    source = with_config(served(variant), tmp_path / "in", architectures=named)
    with pytest.raises(reshard.ConversionError, match=reason):
        reshard.convert(source, tmp_path / "out", to="vllm", for_="vllm")
    report = reshard.convert(source, tmp_path / "out", to="vllm")
    assert re.search(reason, report.warnings[0])
    assert report.loading[0] == "No known release of vllm loads it"


@pytest.mark.parametrize(
    ("variant", "named"), [("qwen3", "Qwen3Model"), ("qwen3.scoring", "Qwen3ForCausalLM")]
)
def test_a_class_that_the_weights_correct(variant, named, tmp_path):
    source = with_config(served(variant), tmp_path / "in", architectures=[named])
    reshard.convert(source, tmp_path / "out", to="vllm", for_="vllm")
    ours, truth = (
        json.loads((f / "config.json").read_text()) for f in (tmp_path / "out", served(variant))
    )
    assert ours["architectures"] == truth["architectures"] != [named]


def test_a_part_of_a_model_is_refused(tmp_path):
    with pytest.raises(reshard.Error, match="needs every weight"):
        written("llama", tmp_path / "out", exclude="model.norm.*")


def test_a_quantization_with_unknown_keys_is_refused(tmp_path):
    method = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": [128, 128]}
    source = with_config(served("qwen3.fp8"), tmp_path / "in", quantization_config=method)
    with pytest.raises(reshard.Error, match=r"fp8-static.*--dequantize"):
        reshard.convert(source, tmp_path / "out", to="vllm", for_="vllm")
    reshard.convert(source, tmp_path / "out", to="vllm", for_="vllm", dequantize=True)
    assert keys_of(tmp_path / "out") == recorded_keys("0.36.0")["qwen3"]


def test_a_tied_head_that_vllm_does_not_tie(tmp_path):
    tensors = rank_files(written("glm4_moe.tied", tmp_path / "out", verify=True))
    head, embedding = (f"model-rank-0 {end}.weight" for end in ("lm_head", "model.embed_tokens"))
    assert torch.equal(tensors[head], tensors[embedding])
    assert reshard.verify(served("glm4_moe.tied"), tmp_path / "out").ok


def test_dtype_spares_what_vllm_holds_in_float32(tmp_path):
    model = models.build("glm4_moe")
    router = model.model.layers[1].mlp.gate
    router.weight.data += 1e-4
    model.save_pretrained(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "out", to="vllm", for_="vllm", dtype="bf16")
    tensors = load_file(tmp_path / "out/model-rank-0-part-0.safetensors")
    assert torch.equal(tensors["model.layers.1.mlp.gate.weight"], router.weight)
    assert tensors["model.layers.1.self_attn.attn._k_scale"].dtype == torch.float32
    assert tensors["lm_head.weight"].dtype == torch.bfloat16
    assert reshard.verify(tmp_path / "in", tmp_path / "out", dtype="bf16").ok
    reshard.merge(tmp_path / "out", tmp_path / "back")
    assert torch.equal(stored(tmp_path / "back")["model.layers.1.mlp.gate.weight"], router.weight)
    reshard.convert(tmp_path / "in", tmp_path / "like", like=tmp_path / "out")
    assert_same(rank_files(tmp_path / "like"), rank_files(tmp_path / "out"))
    assert json.loads((tmp_path / "like/config.json").read_text())["dtype"] == "bfloat16"


def test_calibrated_scales_stay_or_are_missed_aloud(tmp_path):
    source = written("deepseek_v3", tmp_path / "in", tp=2)
    edit(source, lambda tensors: tensors | {SCALE: torch.tensor(0.0123)})
    template = written("deepseek_v3", tmp_path / "template", "0.20.0")
    ways = {"tp": 1, "dtype": "bf16"}, {"for_": "vllm==0.19.1"}, {"like": template}
    for at, options in enumerate(ways):
        reshard.convert(source, tmp_path / f"kept{at}", **options)
        assert rank_files(tmp_path / f"kept{at}")[f"model-rank-0 {SCALE}"] == torch.tensor(0.0123)
    old = written("deepseek_v3", tmp_path / "old", "0.11.0")
    ways = {"to": "hf"}, {"to": "megatron"}, {"for_": "vllm==0.11.0"}, {"like": old}
    for at, options in enumerate(ways):
        report = reshard.convert(source, tmp_path / f"lost{at}", **options)
        assert any(SCALE in line and "calibrated" in line for line in report.warnings), options
        assert SCALE in report.dropped
    assert not reshard.merge(source, tmp_path / "chosen", exclude=SCALE).warnings
    assert list(reshard.verify(served("deepseek_v3"), source).differences) == [SCALE]


def test_a_fused_matrix_that_releases_cut_in_two_ways(tmp_path):
    name = "model.layers.0.mlp.gate_up_proj.weight"
    gate, up = stored(served("phi3"))[name].chunk(2)
    second = {"0.34.0": torch.cat([gate.chunk(2)[1], up.chunk(2)[1]]), "0.35.0": up}
    last = served("phi3")
    for release, expected in [*second.items(), ("0.34.0", second["0.34.0"])]:
        source, last = last, tmp_path / f"{release}-from-{last.name}"
        report = reshard.convert(source, last, to="vllm", tp=2, for_=f"vllm=={release}")
        assert not report.warnings
        assert [own for own in second if loads_in(report, own)] == [release]
        assert reshard.verify(served("phi3"), last).ok
        reshard.convert(last, tmp_path / "recut", tp=2, overwrite=True)
        reshard.convert(served("phi3"), tmp_path / "like", like=last, overwrite=True)
        for folder in (last, tmp_path / "recut", tmp_path / "like"):
            assert torch.equal(rank_files(folder)[f"model-rank-1 {name}"], expected)


@pytest.mark.parametrize("release", ["vllm==0.34.0", "vllm==0.35.0"])
def test_cuts_that_the_files_do_not_show_are_never_guessed(tmp_path, release):
    own, out = tmp_path / "own", tmp_path / "out"
    reshard.convert(served("phi3"), own, to="vllm", tp=2, for_=release)
    edit(own, dict)  # As vLLM saves it: with nothing in the header.
    for job in (reshard.merge, reshard.convert):
        with pytest.raises(reshard.CheckpointError, match=r"0\.35\.0.*--from vllm==VERSION"):
            job(own, out)
    with pytest.raises(reshard.ConversionError, match="with --for, beside --like"):
        reshard.convert(served("phi3"), out, like=own)
    assert not out.exists()
    reshard.merge(own, tmp_path / "merged", from_=release)
    assert_same(tmp_path / "merged", served("phi3"))
    reshard.convert(own, tmp_path / "recut", from_=release, tp=2)
    assert reshard.verify(served("phi3"), tmp_path / "recut").ok
    reshard.convert(served("phi3"), tmp_path / "like", like=own, for_=release)
    for folder in ("recut", "like"):
        assert_same(rank_files(tmp_path / folder), rank_files(own))


@pytest.mark.parametrize("release", ["vllm==0.34.0", "vllm==0.35.0"])
def test_one_ranks_files_are_recut_for_their_own_release(tmp_path, release):
    one, two = tmp_path / "one", tmp_path / "two"
    reshard.convert(served("phi3"), two, to="vllm", tp=2, for_=release)
    reshard.convert(two, one, tp=1)
    reshard.convert(one, tmp_path / "recorded", tp=2)
    edit(one, dict)
    reshard.convert(one, tmp_path / "same", tp=1)
    for source in (one, tmp_path / "same"):
        with pytest.raises(reshard.ConversionError, match=r"Name yours with --for\.$"):
            reshard.convert(source, tmp_path / "out", tp=2)
    reshard.convert(one, tmp_path / "from", tp=2, from_=release)
    reshard.convert(one, tmp_path / "for", tp=2, for_=release)
    for folder in ("recorded", "from", "for"):
        assert_same(rank_files(tmp_path / folder), rank_files(two))


def test_from_takes_a_release_only_where_it_matters(tmp_path):
    with pytest.raises(reshard.UsageError, match="Pass --from hf"):
        reshard.merge(served("phi3"), tmp_path, from_="hf==5.0")


def test_like_gives_attention_scales_to_a_model_of_no_family(tmp_path):
    weights = {"h.0.attn.c_attn.weight": torch.rand(6, 2)}
    scaled = weights | {"h.0.attn.attn._k_scale": torch.tensor(1.0)}
    save_file(weights, tmp_path / "source.safetensors")
    save_file(scaled, tmp_path / "template.safetensors")
    like, out = tmp_path / "template.safetensors", tmp_path / "out"
    reshard.convert(tmp_path / "source.safetensors", out, like=like)
    assert_same(out, scaled)


def test_like_an_unknown_release_ends_with_how_to_serve(tmp_path):
    template = moved(written("mixtral", tmp_path / "template"), {"routed_experts": "routed"})
    report = reshard.convert(served("mixtral"), tmp_path / "out", like=template)
    assert keys_of(tmp_path / "out") == keys_of(template) and not report.warnings
    assert "It follows --like, which no known release of vllm saved" in report.loading
    assert any(line.startswith("vllm serve") for line in report.loading)


@pytest.mark.parametrize(
    ("beside", "is_asked_for"), [("tokenizer.json", False), ("chat_template.jinja", True)]
)
def test_the_summary_asks_for_a_tokenizer_that_is_missing(tmp_path, beside, is_asked_for):
    source = with_config(served("llama"), tmp_path / "source")
    (source / beside).write_text("{}")
    report = reshard.convert(source, tmp_path / "out", to="vllm", for_="vllm")
    assert any("--tokenizer MODEL" in line for line in report.loading) == is_asked_for
    assert (tmp_path / "out" / beside).exists()


def test_copies_that_vllm_makes_after_loading(tmp_path):
    name = "model.layers.0.self_attn.mla_attn.mla_attn.W_UV"
    source = written("deepseek_v3", tmp_path / "in", tp=2)
    edit(source, lambda tensors: tensors | {name: torch.rand(4, 16, 8)})
    assert name in reshard.merge(source, tmp_path / "out").dropped
    assert_same(tmp_path / "out", served("deepseek_v3"))


NEXT_REFACTORING = {
    "experts.routed_experts.": "_moe.runner.",
    "experts._shared_experts._layer.": "_moe._common.",
    "experts.gate.": "_moe._gate.",
    "mla_attn.mla_attn.": "core.inner.",
    "mla_attn.": "core.",
    "self_attn.attn.": "self_attn.core.",
    "mlp.gate_up_proj": "ffn.gate_up_proj",
    "self_attn.qkv_proj": "self_attn.core.qkv_proj",
    "model.norm": "model.final.norm",
}


@pytest.mark.parametrize(
    "variant", ["deepseek_v3", "deepseek_v3.full-q", "deepseek_v3.fp8", "glm4_moe", "mixtral"]
)
def test_a_release_that_reshard_does_not_know(variant, tmp_path):
    own = moved(written(variant, tmp_path / "own", tp=2), NEXT_REFACTORING)
    assert any("_moe.runner.w13_weight" in name for name in rank_files(own))
    report = reshard.convert(served(variant), tmp_path / "like", like=own, for_="vllm==9.0")
    assert_same(rank_files(tmp_path / "like"), rank_files(own))
    assert not report.warnings and report.loading[-1].startswith("vllm serve")
    assert reshard.verify(served(variant), own).ok
    reshard.merge(own, tmp_path / "merged")
    assert_same(tmp_path / "merged", served(variant))
    reshard.convert(own, tmp_path / "one", tp=1)
    expected = moved(written(variant, tmp_path / "expected"), NEXT_REFACTORING)
    assert_same(rank_files(tmp_path / "one"), rank_files(expected))
    with pytest.raises(reshard.Error, match="would not load"):
        reshard.convert(served(variant), tmp_path / "no", like=own, for_="vllm")


def _two_candidates(tensors):
    name = "model.layers.1.mlp.experts.gate.weight"
    router = tensors.pop(name)
    return tensors | {name.replace("experts", word): router.clone() for word in ("one", "two")}


def _another_shape(tensors):
    name = "model.layers.1.mlp.experts.gate.weight"
    return {name.replace("experts", "one"): tensors.pop(name)[1:].clone()} | tensors


def _a_dense_mlp_beside_the_experts(tensors):
    dense = tensors["model.layers.0.mlp.down_proj.weight"]
    return tensors | {"model.layers.1.mlp.one.down_proj.weight": dense.clone()}


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    "doubt", [_two_candidates, _another_shape, _a_dense_mlp_beside_the_experts]
)
def test_a_moved_name_is_never_guessed(cli, doubt, tp, tmp_path):
    own = edit(written("deepseek_v3", tmp_path / "own", tp=tp), doubt)
    merging = cli("merge", own, tmp_path / "out", status=1)
    following = cli("convert", served("deepseek_v3"), tmp_path / "out", "--like", own, status=1)
    assert ".mlp.one." in merging.stderr and ".mlp.one." in following.stderr


def test_one_name_for_two_roles_of_one_shape_is_refused(cli, tmp_path):
    models.build("deepseek_v3", intermediate_size=32).save_pretrained(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "own", to="vllm", for_="vllm")
    moves = {"mlp.experts._shared_experts._layer.down": "ffn.down", "mlp.down": "ffn.down"}
    own = moved(tmp_path / "own", moves)
    assert "ffn.down_proj" in cli("merge", own, tmp_path / "out", status=1).stderr


def test_two_saves_in_one_folder(cli, tmp_path):
    own = written("llama", tmp_path / "own")
    shutil.copy(own / "model-rank-0-part-0.safetensors", own / "model-pp-0-tp-0-part-0.safetensors")
    assert "two saves" in cli("merge", own, tmp_path / "out", status=1).stderr
