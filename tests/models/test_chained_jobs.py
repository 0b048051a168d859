"""What one job knew of the weights, the next one must read from its output."""

import json
import pickle
import zipfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import reshard
from tests.support import corpus, dcp
from tests.support.models import build, saved
from tests.support.tensors import assert_same, stored
from tests.support.torch_files import load_leniently

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("transformers")]

CONTAINERS = {
    "folder": {"to": "hf"},
    "parts": {"to": "hf", "max_shard_size": "20kB"},
    "dcp": {"to": "dcp", "fsdp": 2},
    "verl": {"to": "verl", "fsdp": 2},
    "universal": {"to": "deepspeed-universal"},
    "paddle": {"to": "paddle"},
    "one.safetensors": {},
    "one.pt": {},
    "one.pdparams": {},
}
each_container = pytest.mark.parametrize("container", CONTAINERS)


def without(tensors, *words):
    return {name: t for name, t in tensors.items() if not any(word in name for word in words)}


def hf_weights(path, config, **options):
    return dict(reshard.open(path, names="hf", config=config, include="*", **options).full())


@pytest.mark.parametrize(
    ("gone", "layout"),
    [([1], {"pp": 2}), ([0, 1], {"pp": 2}), ([1, 2], {"pp": 4}), ([1], {"pp": 2, "vpp": 2})],
)
def test_legacy_rank_files_keep_the_numbers_of_their_layers(tmp_path, gone, layout):
    source, words = corpus.checkpoint("hf-safetensors"), [f"layers.{n}." for n in gone]
    excluded = [f"model.{word}*" for word in words]
    reshard.convert(source, tmp_path / "m", to="megatron-legacy", exclude=excluded, **layout)
    reshard.convert(tmp_path / "m", tmp_path / "again")
    for name in ("m", "again"):
        assert_same(hf_weights(tmp_path / name, source), without(stored(source), *words))


def test_a_gap_beside_megatrons_own_args(tmp_path):
    case = "megatron-legacy-llama-tp2pp2"
    reshard.convert(corpus.checkpoint(case), tmp_path, state="model", exclude="decoder.layers.1.*")
    found = hf_weights(tmp_path, corpus.CORPUS / case)
    assert_same(found, without(stored(corpus.truth(case)), "layers.1."))


def test_legacy_rank_files_keep_the_numbers_of_their_experts(tmp_path):
    source, words = (
        saved("qwen3_moe"),
        [f"layers.{n}.mlp.experts.{e}." for n in (0, 1) for e in (3, 7)],
    )
    excluded = [f"model.{word}*" for word in words]
    reshard.convert(source, tmp_path, to="megatron-legacy", pp=2, ep=2, exclude=excluded)
    assert_same(hf_weights(tmp_path, source), without(stored(source), *words))


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize(("tp", "multiple", "rows"), [(2, 1, 102), (4, 50, 200), (2, None, 256)])
def test_other_names_keep_the_padding_of_the_ranks(tmp_path, to, tp, multiple, rows):
    reshard.convert(saved("llama"), tmp_path / "a", to=to, tp=tp, vocab_multiple=multiple)
    reshard.convert(tmp_path / "a", tmp_path / "b", names="megatron-local")
    assert reshard.open(tmp_path / "b")["output_layer.weight"].shape[0] == rows
    assert_same(hf_weights(tmp_path / "b", saved("llama")), saved("llama"))


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize("include", ["*", "lm_head.weight"])
def test_a_vocabulary_that_the_ranks_cannot_share_is_padded(tmp_path, to, include):
    source, options = saved("llama"), {"names": "megatron", "vocab_multiple": 1}
    reshard.convert(source, tmp_path / "a", to="dcp", include=include, **options)
    reshard.convert(tmp_path / "a", tmp_path / "b", to=to, tp=2, names="keep")
    found = hf_weights(tmp_path / "b", source)
    assert torch.equal(found["lm_head.weight"], stored(source)["lm_head.weight"])


def test_the_values_of_each_legacy_rank_reach_a_torch_file(tmp_path):
    reshard.convert(corpus.checkpoint("megatron-legacy-llama-tp2pp2"), tmp_path, to="torch")
    root = load_leniently(tmp_path / "model.pt")
    assert sum("rng_state" in root[key] for key in root if key.startswith("mp_rank")) == 4


@each_container
@pytest.mark.parametrize("has_config", [True, False])
def test_the_rank_order_of_fused_columns_is_kept(tmp_path, container, has_config):
    source = saved("qwen2")
    reshard.convert(source, tmp_path / "in/two", to="paddle", tp=2)
    if not has_config:
        (tmp_path / "in/two/config.json").unlink()
    options = {"names": "keep", **CONTAINERS[container]}
    reshard.convert(tmp_path / "in/two", tmp_path / container, **options)
    reshard.merge(tmp_path / container, tmp_path / "out", config=source)
    assert_same(tmp_path / "out", source)


@pytest.mark.parametrize("family", ["phi3", "qwen3_moe"])
def test_the_rank_order_survives_a_cast_and_a_new_cut(tmp_path, family):
    source = saved(family)
    reshard.convert(source, tmp_path / "two", to="dcp", names="paddle", tp=2)
    (tmp_path / "two/config.json").unlink()
    reshard.convert(tmp_path / "two", tmp_path / "rows", fsdp=3, dtype="fp64")
    reshard.merge(tmp_path / "rows", tmp_path / "out", config=source, dtype="fp32")
    assert_same(tmp_path / "out", source)


def test_a_rule_reads_the_recorded_order(tmp_path):
    reshard.convert(saved("qwen2"), tmp_path / "two", to="paddle", tp=2)
    reshard.merge(tmp_path / "two", tmp_path / "one", names="keep")
    mlp = "model.layers.0.mlp"
    rule = f"{mlp}.up_gate_proj.weight -> gate, up, fused_ffn"
    weights = reshard.open(tmp_path / "one", rules=[rule])
    assert torch.equal(weights["up"][...].T, stored(saved("qwen2"))[f"{mlp}.up_proj.weight"])


@pytest.mark.parametrize("how", ["rules", "like"])
def test_whole_columns_that_are_cut_for_two_ranks_get_a_warning(tmp_path, how):
    source = saved("qwen2")
    for name, tp in (("one", 1), ("two", 2)):
        reshard.convert(source, tmp_path / name, to="paddle", tp=tp)
    options = {"rules": ["model.norm.weight -> model.norm.weight"], "tp": 2}
    if how == "like":
        (tmp_path / "one/config.json").unlink()
        options = {"like": tmp_path / "two"}
    [warning] = reshard.convert(tmp_path / "one", tmp_path / "cut", **options).warnings
    assert "tensor parallelism of 1" in warning
    assert_same(hf_weights(tmp_path / "cut", source), source)


def test_loading_columns_in_the_order_of_two_ranks_gets_a_warning(tmp_path, caplog):
    reshard.convert(saved("qwen2"), tmp_path, to="paddle", tp=2)
    target = {name: torch.empty(lazy.shape) for name, lazy in reshard.open(tmp_path).items()}
    reshard.load(target, tmp_path, names="paddle")
    assert not caplog.text
    reshard.load(target, tmp_path)
    assert "tensor parallelism of 2" in caplog.text


@pytest.mark.parametrize(("tp", "between"), [(2, {"to": "hf"}), (1, {"fsdp": 2}), (1, {"fsdp": 3})])
def test_the_order_follows_a_rule_that_transposes(tmp_path, tp, between):
    source, rules = saved("qwen2"), ["model.layers.1.mlp.up_gate_proj.weight^T -> x"]
    reshard.convert(source, tmp_path / "a", to="paddle", tp=tp)
    reshard.convert(tmp_path / "a", tmp_path / "b", rules=rules, **between)
    reshard.convert(tmp_path / "b", tmp_path / "c", to="dcp", fsdp=2, names="keep")
    assert_same(hf_weights(tmp_path / "c", source, rules=rules, reverse=True), source)


def test_torchs_fused_weights_have_no_rank_order(tmp_path):
    entries = [("*layers.1.*", 0), ("*proj*", 1)]
    tables = "".join(f'[[tensors]]\nmatch = "{g}"\nsplit = {{tp = {a}}}\n' for g, a in entries)
    (tmp_path / "layout.toml").write_text(f"[mesh]\ntp = 2\n{tables}")
    reshard.convert(saved("phi3"), tmp_path / "a", to="dcp", layout=tmp_path / "layout.toml")
    assert not reshard.merge(tmp_path / "a", tmp_path / "out", names="keep").warnings
    assert b"rank_orders" not in (tmp_path / "out/model.safetensors").read_bytes()
    assert_same(tmp_path / "out", saved("phi3"))


def test_a_digest_file_keeps_the_rank_order(tmp_path):
    reshard.convert(saved("qwen2"), tmp_path / "two", to="paddle", tp=2)
    reshard.merge(tmp_path / "two", tmp_path / "one", names="keep")
    reshard.verify(tmp_path / "one", save=tmp_path / "digests.json")
    assert reshard.verify(saved("qwen2"), tmp_path / "digests.json").ok


def test_the_advice_on_rank_order_does_not_ask_for_a_config_that_is_there(tmp_path):
    reshard.convert(saved("qwen2"), tmp_path / "two", to="paddle", tp=2)
    [warning] = reshard.merge(tmp_path / "two", tmp_path / "one", names="keep").warnings
    assert "--names paddle" in warning
    assert "--config" not in warning
    reshard.convert(tmp_path / "one", tmp_path / "whole", names="paddle")
    reshard.convert(saved("qwen2"), tmp_path / "expected", to="hf", names="paddle")
    assert_same(tmp_path / "whole", tmp_path / "expected")


@each_container
@pytest.mark.parametrize("naming", ["paddle", "hf"])
def test_the_naming_of_square_weights_is_kept(tmp_path, container, naming):
    case, include = "dcp-fsdp2-tp2", "*o_proj*"
    options = {"include": include, "names": naming, "state": "model", **CONTAINERS[container]}
    reshard.convert(corpus.checkpoint(case), tmp_path / container, **options)
    config = corpus.CORPUS / case
    reshard.convert(tmp_path / container, tmp_path / "kept.pt", names="keep")
    for name in (container, "kept.pt"):
        report = reshard.merge(
            tmp_path / name, tmp_path / f"{name}-out", include="*", names="hf", config=config
        )
        assert not report.warnings
        truth = {n: t for n, t in stored(corpus.truth(case)).items() if "o_proj" in n}
        assert_same(tmp_path / f"{name}-out", truth)


def test_a_selection_that_leaves_only_square_weights(tmp_path):
    source = saved("llama")
    reshard.convert(source, tmp_path / "all", to="paddle")
    reshard.merge(tmp_path / "all", tmp_path / "some", names="keep", include="*q_proj*")
    expected = {name: tensor for name, tensor in stored(source).items() if "q_proj" in name}
    assert_same(hf_weights(tmp_path / "some", source), expected)


def test_square_weights_from_elsewhere_get_a_doubt(tmp_path):
    source = saved("llama", intermediate_size=32, num_key_value_heads=8)
    [warning] = reshard.convert(source, tmp_path / "out", to="megatron").warnings
    assert "cannot tell" in warning
    assert not reshard.convert(saved("llama"), tmp_path / "usual", to="megatron").warnings


def test_an_unknown_model_does_not_pass_for_hf_after_a_merge(tmp_path):
    reshard.convert(saved("llama"), tmp_path / "in", to="paddle")
    (tmp_path / "in/config.json").write_text('{"model_type": "my_own"}')
    reshard.merge(tmp_path / "in", tmp_path / "kept", names="keep")
    with pytest.raises(reshard.Error, match="has the paddle naming"):
        reshard.merge(tmp_path / "kept", tmp_path / "out")


@pytest.mark.parametrize("through", ["dcp", "hf"])
def test_megatrons_rotary_order_is_kept_in_other_formats(tmp_path, through):
    case = "megatron-dist-llama-tp2pp2"
    source, config = corpus.copy_of(case, tmp_path), corpus.CORPUS / case
    [step] = source.glob("iter_*")
    (step / "run_config.yaml").write_text("model:\n  rotary_interleaved: true\n")
    torch.save({"iteration": 1}, step / "common.pt")
    expected = hf_weights(source, config)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(expected[name], stored(corpus.truth(case))[name])
    reshard.convert(source, tmp_path / "a", to=through, names="keep", state="model")
    reshard.convert(tmp_path / "a", tmp_path / "b", to="megatron-legacy", names="keep")
    reshard.convert(source, tmp_path / "c", to="megatron-legacy", state="model")
    for name in "abc":
        assert_same(hf_weights(tmp_path / name, config), expected)


def test_a_setting_that_forbids_other_names_is_kept(tmp_path):
    case = "megatron-dist-llama-tp2pp2"
    source = corpus.copy_of(case, tmp_path)
    [step] = source.glob("iter_*")
    (step / "run_config.yaml").write_text("model:\n  layernorm_zero_centered_gamma: true\n")
    torch.save({"iteration": 1}, step / "common.pt")
    reshard.merge(source, tmp_path / "a", names="keep")
    reshard.convert(tmp_path / "a", tmp_path / "b", to="megatron", names="keep")
    for name in "ab":
        with pytest.raises(reshard.Error, match="change the meaning"):
            hf_weights(tmp_path / name, corpus.CORPUS / case)


def test_the_frameworks_load_files_with_remarks(tmp_path):
    import paddle

    reshard.convert(saved("qwen2"), tmp_path / "two", to="paddle", tp=2)
    (tmp_path / "two/config.json").unlink()
    expected = dict(reshard.open(tmp_path / "two").full())
    for name in ("one.pt", "one.pdparams", "one.safetensors", "dcp", "paddle"):
        reshard.convert(tmp_path / "two", tmp_path / name, **CONTAINERS[name] | {"fsdp": 1})
    for name in ("one.pt", "one.pdparams", "dcp/.metadata", "paddle/0.metadata"):
        assert b"rank_orders" in (tmp_path / name).read_bytes()
    assert_same(torch.load(tmp_path / "one.pt", weights_only=True, mmap=True), expected)
    assert zipfile.ZipFile(tmp_path / "one.pt").testzip() is None
    assert_same(dcp.tree_in(tmp_path / "dcp")["model"], expected)
    arrays = paddle.load(str(tmp_path / "one.pdparams"), return_numpy=True)
    assert_same({name: torch.from_numpy(array) for name, array in arrays.items()}, expected)
    assert paddle.load(str(tmp_path / "paddle/0.metadata")).flat_mapping.keys() == expected.keys()
    with safe_open(tmp_path / "one.safetensors", "pt") as file:
        assert json.loads(file.metadata()["reshard"])["version"] == 1


@pytest.mark.parametrize(
    ("remarks", "said"),
    [
        ('{"version":2}', "Upgrade reshard"),
        ('{"version":1,"naming":"x"}', "damaged"),
        ('{"version":', "JSON"),
    ],
)
def test_remarks_that_cannot_be_read(tmp_path, remarks, said):
    save_file({"a.weight": torch.ones(2)}, tmp_path / "in.safetensors", {"reshard": remarks})
    with pytest.raises(reshard.Error, match=said):
        reshard.open(tmp_path / "in.safetensors")


def test_a_usual_output_has_no_remarks(tmp_path):
    reshard.convert(saved("qwen2"), tmp_path / "two", to="paddle", tp=2)
    reshard.merge(tmp_path / "two", tmp_path / "out")
    assert (tmp_path / "two/0.metadata").read_bytes().endswith(pickle.STOP)
    with safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_moments_stay_with_their_weights_under_other_names(tmp_path):
    case = "megatron-dist-optim-reshardable"
    reshard.convert(corpus.checkpoint(case), tmp_path / "v", to="verl", fsdp=2)
    reshard.convert(tmp_path / "v", tmp_path / "o", names="vllm")
    reshard.merge(tmp_path / "o", tmp_path / "out", state="all")
    found, truth = stored(tmp_path / "out"), stored(corpus.truth(case, "optimizer"))
    moments = [name for name in truth if "exp_avg" in name]
    assert_same({n: found[n] for n in moments}, {n: truth[n] for n in moments})


@pytest.mark.parametrize("detour", [["megatron"], ["megatron-local"], ["vllm", "paddle"]])
def test_verls_positions_come_back_in_the_models_order(tmp_path, detour):
    source = corpus.checkpoint("verl-fsdp2")
    before = dict(reshard.open(source, state="optimizer").full())
    for naming in (*detour, "hf"):
        reshard.convert(source, source := tmp_path / naming, names=naming)
    assert_same(dict(reshard.open(source, state="optimizer").full()), before)
    [group] = load_leniently(next(source.glob("optim_*_rank_0.pt")))["param_groups"]
    registered = reshard.open(corpus.checkpoint("verl-fsdp2"))
    assert group["param_names"] == [name for name in registered if f"{name}.step" in before]


def test_a_dcp_on_the_way_to_verl_keeps_the_order_of_transformers(tmp_path):
    case = "megatron-dist-optim-reshardable"
    reshard.convert(corpus.checkpoint(case), tmp_path / "dcp", to="dcp")
    reshard.convert(tmp_path / "dcp", tmp_path / "v", to="verl")
    groups = load_leniently(tmp_path / "v/optim_world_size_1_rank_0.pt")["param_groups"]
    registered = [name for name, _ in build("llama").named_parameters()]
    for group in groups:
        assert group["param_names"] == [n for n in registered if n in group["param_names"]]
