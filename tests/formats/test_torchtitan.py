"""--for torchtitan, against the keys that its releases saved. tests/releases runs the releases."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support import dcp
from tests.support.corpus import CORPUS
from tests.support.tensors import comparable
from tests.support.torchtitan import CONFIGS, MODELS, RECORDED, keys_in

RELEASES = ("0.2.2", "0.3.0", "0.4.0")
SETTINGS = {"lr": 0.1, "initial_lr": 0.4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
VALUES = {"step": 7, "last_epoch": 7, "ntokens_seen": 99, "base_lrs": [0.4]}
_SCRATCH = tempfile.TemporaryDirectory(prefix="torchtitan-")


def recorded(version, model):
    return json.loads((RECORDED / f"{version}.json").read_text())[model]


def config_of(folder, model, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(CONFIGS[model] | changes))
    return path


def own_tree(version, model):
    """What that release saves after 7 steps, with random values."""
    keys, random = recorded(version, model), torch.Generator().manual_seed(0)
    weights = {name: torch.rand(shape, generator=random) for name, shape in keys["weights"].items()}
    if CONFIGS[model]["tie_word_embeddings"]:
        head = "output.weight" if "output.weight" in weights else "lm_head.weight"
        weights[head] = weights["tok_embeddings.weight"]
    tree = {"optimizer": {}}
    for name, shape in keys["parameters"].items():
        state = {slot: torch.rand(shape, generator=random) for slot in ("exp_avg", "exp_avg_sq")}
        state["step"] = torch.tensor(7.0)
        settings = {key: SETTINGS.get(key, False) for key in keys["settings"]}
        tree["optimizer"] |= {f"state.{name}.{slot}": value for slot, value in state.items()}
        tree["optimizer"] |= {f"param_groups.{name}.{k}": v for k, v in settings.items()}
    for part, key in (name.split(".") for name in keys["values"]):
        tree.setdefault(part, {})[key] = VALUES.get(key, 1)
    if version == "0.1.0":
        return tree | {"model": {name.removeprefix("model."): t for name, t in weights.items()}}
    return tree | weights


@functools.cache
def own_save(version, model):
    """A folder that no test may change."""
    return dcp.save(own_tree(version, model), Path(_SCRATCH.name) / f"{model}-{version}")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A Llama as transformers names it: with a plain torch optimizer's state, and merged."""
    folder = tmp_path_factory.mktemp("llama")
    source, config = own_save("0.2.2", "llama"), config_of(folder, "llama")
    reshard.convert(source, folder / "zero", to="deepspeed-universal", config=config)
    reshard.convert(folder / "zero", folder / "dcp", to="dcp")
    reshard.merge(source, folder / "hf", config=config)
    return folder


def assert_loads(folder, version, model):
    ours, theirs = keys_in(folder), recorded(version, model)
    for part in ("weights", "parameters", "slots"):
        assert ours[part] == theirs[part]
    assert set(ours["settings"]) >= set(theirs["settings"])
    lacking = set(theirs["values"]) - set(ours["values"])
    assert lacking == {"dataloader.dp_rank_0", "dataloader.world_size"}


@pytest.mark.parametrize(
    ("old", "new", "model"),
    [
        (old, new, model)
        for old, new in [("0.2.2", "0.3.0"), ("0.3.0", "0.4.0"), ("0.4.0", "0.2.2")]
        for model in MODELS[old]
        if model in MODELS[new]
    ],
)
def test_one_release_to_another(tmp_path, old, new, model):
    source, out = own_save(old, model), tmp_path / "out"
    reshard.convert(source, out, for_=f"torchtitan=={new}", config=config_of(tmp_path, model), tp=2)
    assert_loads(out, new, model)
    assert reshard.verify(source, out).ok


@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.parametrize("source", ["zero", "dcp"])
def test_another_frameworks_state(llama, tmp_path, source, version):
    release = f"torchtitan=={version}"
    report = reshard.convert(llama / source, tmp_path, to="dcp", for_=release, fsdp=2)
    assert report.loading[2].endswith("name it step-7")
    assert_loads(tmp_path, version, "llama")
    tree = dcp.tree_in(tmp_path)
    assert tree["train_state"] == {"step": 7, "ntokens_seen": 0}
    assert tree["dataloader"] is None
    assert tree["lr_scheduler"]["last_epoch"] == 7
    assert tree["lr_scheduler"]["base_lrs"] == [0.4]
    assert reshard.verify(llama / source, tmp_path).ok


def test_another_release_keeps_the_counters(llama, tmp_path):
    source, config = own_save("0.2.2", "llama"), llama / "config.json"
    report = reshard.convert(source, tmp_path, for_="torchtitan", config=config)
    assert dcp.tree_in(tmp_path)["train_state"] == {"step": 7, "ntokens_seen": 99}
    assert set(report.dropped) == {"dataloader.dp_rank_0", "dataloader.world_size"}


def test_the_fused_weights(llama, tmp_path):
    reshard.convert(llama / "hf", tmp_path, to="dcp", for_="torchtitan==0.4.0", tp=2)
    old, new = dcp.tree_in(own_save("0.2.2", "llama")), dcp.tree_in(tmp_path)
    groups = [old[f"layers.1.attention.w{part}.weight"].view(4, -1, 256) for part in "qkv"]
    fused = new["layers.1.attention.qkv_linear.wqkv.weight"]
    assert torch.equal(fused, torch.cat(groups, 1).flatten(0, 1))
    halves = [old[f"layers.1.feed_forward.w{number}.weight"] for number in (1, 3)]
    assert torch.equal(new["layers.1.feed_forward.w13.weight"], torch.stack(halves))
    stored = dcp.index_of(tmp_path).state_dict_metadata["layers.1.feed_forward.w13.weight"]
    assert [tuple(chunk.sizes) for chunk in stored.chunks] == [(2, 384, 256)] * 2


def test_qwen3_keeps_its_rotary_order_and_the_experts_come_first(tmp_path):
    tree, source = own_tree("0.4.0", "qwen3-moe"), own_save("0.4.0", "qwen3-moe")
    reshard.merge(source, tmp_path / "hf", config=config_of(tmp_path, "qwen3-moe"))
    merged = load_file(tmp_path / "hf/model.safetensors")
    keys = tree["layers.0.attention.qkv_linear.wqkv.weight"].view(4, 6, 8, 256)[:, 4]
    assert torch.equal(merged["model.layers.0.self_attn.k_proj.weight"], keys.flatten(0, 1))
    experts = tree["layers.0.feed_forward.routed_experts.w13.weight"]
    assert torch.equal(merged["model.layers.0.mlp.experts.3.gate_proj.weight"], experts[3, 0])


def test_the_balancing_bias(tmp_path):
    source, name = own_save("0.3.0", "qwen3-moe"), "layers.0.moe.expert_bias"
    config = config_of(tmp_path, "qwen3-moe")
    reshard.convert(source, tmp_path / "older", for_="torchtitan==0.2.2", config=config)
    assert torch.equal(dcp.tree_in(tmp_path / "older")[name], dcp.tree_in(source)[f"{name}_E"])
    learned = reshard.merge(source, tmp_path / "hf", config=config)
    assert f"{name}_E" in learned.dropped
    assert "tokens may go to other experts" in learned.warnings[0]
    reshard.convert(tmp_path / "hf", tmp_path / "new", to="dcp", for_="torchtitan==0.2.2")
    assert torch.equal(dcp.tree_in(tmp_path / "new")[name], torch.zeros(4))
    assert reshard.verify(tmp_path / "hf", tmp_path / "new").ok
    unused = reshard.merge(tmp_path / "new", tmp_path / "again")
    assert name in unused.dropped
    assert not unused.warnings


def test_a_tied_llama_for_a_release_that_unties_it(tmp_path):
    source, out = own_save("0.4.0", "tied-llama"), tmp_path / "out"
    config = config_of(tmp_path, "tied-llama")
    report = reshard.convert(source, out, for_="torchtitan==0.2.2", config=config)
    assert_loads(out, "0.2.2", "llama")
    assert "will train apart" in report.warnings[0]
    assert reshard.verify(source, out).ok


@pytest.mark.parametrize(
    ("version", "releases"),
    [
        ("0.1.0", ">=0.1.0,<0.2.0"),
        ("0.2.2", ">=0.2.0,<0.3.0"),
        ("0.3.0", ">=0.3.0,<0.4.0"),
        ("0.4.0", ">=0.4.0"),
    ],
)
def test_a_recut_needs_no_config_and_keeps_everything(tmp_path, version, releases):
    source = own_save(version, "llama")
    plain = reshard.convert(source, tmp_path / "plain", fsdp=3)
    asked = reshard.convert(source, tmp_path / "asked", fsdp=3, for_=f"torchtitan=={version}")
    paths = dcp.index_of(source).planner_data
    for report in (plain, asked):
        assert f"It loads in torchtitan{releases}" in report.loading
        assert dcp.index_of(Path(report.destination)).planner_data == paths
    assert reshard.verify(source, tmp_path / "asked").ok
    assert bool(plain.warnings) == (version != "0.4.0")
    assert not asked.warnings


@pytest.mark.parametrize("version", MODELS)
def test_like_its_checkpoint(llama, tmp_path, version):
    template, out = own_save(version, "llama"), tmp_path / "out"
    report = reshard.convert(llama / "zero", out, like=template)
    assert_loads(out, version, "llama")
    assert dcp.tree_in(out)["train_state"]["step"] == 7
    assert any("exclude_from_loading" in line for line in report.loading)
    assert not [name for name in report.dropped if name.startswith(("lr_scheduler.", "dataloader"))]
    assert reshard.verify(llama / "zero", out).ok


@pytest.mark.parametrize(
    ("source", "to", "version", "advice"),
    [
        ("hf", "dcp", "0.1.0", "--checkpoint.enable_checkpoint --checkpoint.initial_load_path {}"),
        ("hf", "dcp", "0.2.2", "--checkpoint.enable --checkpoint.initial_load_path {}"),
        ("hf", "hf", "0.3.0", "initial_load_path {} --checkpoint.initial_load_in_hf"),
        (
            "zero",
            "dcp",
            "0.3.0",
            "{} --checkpoint.no_initial_load_model_only "
            "--checkpoint.exclude_from_loading dataloader",
        ),
        ("hf", "dcp", "0.4.0", 'CheckpointManager.Config(initial_load_path="{}")'),
        (
            "zero",
            "dcp",
            "0.4.0",
            "\"{}\", initial_load_model_only=False, exclude_from_loading=['dataloader'])",
        ),
    ],
)
def test_the_advice_has_the_full_path(llama, tmp_path, monkeypatch, source, to, version, advice):
    monkeypatch.chdir(tmp_path)
    report = reshard.convert(
        llama / source, "out", to=to, for_=f"torchtitan=={version}", dry_run=True
    )
    assert report.loading[1].endswith(advice.format(tmp_path / "out"))


def test_weights_alone_serve_the_first_two_releases(llama, tmp_path):
    both = ["torchtitan==0.2.2", "torchtitan==0.1.0"]
    report = reshard.convert(llama / "hf", tmp_path, to="dcp", for_=both)
    assert report.loading[0] == "It loads in torchtitan>=0.1.0,<0.3.0"
    assert keys_in(tmp_path)["weights"] == recorded("0.2.2", "llama")["weights"]


def test_mistral_is_its_llama(llama, tmp_path):
    config = config_of(tmp_path, "llama", model_type="mistral", sliding_window=64)
    report = reshard.convert(
        llama / "hf", tmp_path / "out", to="dcp", for_="torchtitan", config=config
    )
    assert keys_in(tmp_path / "out")["weights"] == recorded("0.4.0", "llama")["weights"]
    assert "sets sliding_window" in report.warnings[0]


@pytest.mark.parametrize(
    ("source", "options", "changes", "message"),
    [
        ("hf", {}, {"model_type": "qwen2"}, "Qwen3-MoE, and not Qwen2"),
        ("hf", {"to": "hf"}, {"model_type": "granite"}, "not the model_type 'granite'"),
        ("hf", {"for_": "torchtitan==0.1.0"}, {"model_type": "qwen3"}, "Mistral, and not Qwen3"),
        ("hf", {"for_": "torchtitan==0.1.0", "to": "hf"}, {}, "cannot load a Hugging Face folder"),
        ("hf", {"names": "keep"}, {}, "has other names"),
        ("hf", {"for_": ["torchtitan==0.2.2", "torchtitan"]}, {}, "No one result serves"),
        ("zero", {"for_": "torchtitan==0.1.0"}, {}, "pass --like a checkpoint of that run"),
        ("dcp", {"exclude": "lm_head.weight.*"}, {}, "no optimizer state for lm_head.weight"),
        ("dcp", {"exclude": "*.exp_avg"}, {}, "only the two moments of Adam"),
    ],
)
def test_what_it_would_not_load_is_refused(llama, tmp_path, source, options, changes, message):
    config = config_of(tmp_path, "llama", **changes)
    options = {"to": "dcp", "for_": "torchtitan", "config": config, **options}
    with pytest.raises(reshard.Error, match=message):
        reshard.convert(llama / source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_another_release_needs_the_config(tmp_path):
    with pytest.raises(reshard.Error, match="Pass --config"):
        reshard.convert(own_save("0.2.2", "llama"), tmp_path / "out", for_="torchtitan==0.4.0")


@pytest.mark.parametrize("fault", ["no biases", "a head_dim of its own"])
def test_a_llama_that_it_cannot_build(llama, tmp_path, fault):
    weights, changes = load_file(llama / "hf/model.safetensors"), {}
    if fault == "no biases":
        weights["model.layers.0.mlp.down_proj.bias"] = torch.ones(256)
    else:
        changes = {"head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        for name in list(weights):
            if "q_proj" in name or "o_proj" in name:
                weights[name] = weights[name].narrow(int("o_proj" in name), 0, 128).contiguous()
    save_file(weights, tmp_path / "model.safetensors")
    config_of(tmp_path, "llama", **changes)
    with pytest.raises(reshard.Error, match=fault):
        reshard.convert(tmp_path, tmp_path / "out", to="dcp", for_="torchtitan==0.2.2")


def test_megatrons_peak_rate_and_groups(tmp_path):
    source = CORPUS / "megatron-dist-optim-reshardable/ckpt"
    report = reshard.convert(source, tmp_path, to="dcp", for_="torchtitan==0.2.2")
    schedule = dcp.tree_in(tmp_path)["lr_scheduler"]
    assert (schedule["base_lrs"], schedule["_last_lr"]) == ([0.01], [0.0099])
    assert any("groups differ in weight_decay" in warning for warning in report.warnings)


def test_a_source_without_a_peak_rate(llama, tmp_path):
    reshard.convert(llama / "zero", tmp_path / "in", to="paddle")
    for version, warns in [("0.2.2", True), ("0.4.0", False)]:
        options = {"to": "dcp", "for_": f"torchtitan=={version}", "dry_run": True}
        report = reshard.convert(tmp_path / "in", tmp_path / "out", **options)
        assert any("peak learning rate" in warning for warning in report.warnings) == warns


def test_an_average_is_no_optimizer_state(llama, tmp_path):
    average = {"state.norm.weight.ema_params.decay_0p9": torch.ones(256)}
    source = dcp.save(own_tree("0.4.0", "llama") | {"ema": average}, tmp_path / "in")
    reshard.convert(source, tmp_path / "recut", for_="torchtitan", fsdp=2)
    assert comparable(dcp.tree_in(tmp_path / "recut")["ema"]) == comparable(average)
    report = reshard.convert(source, tmp_path / "out", to="megatron", config=llama / "config.json")
    assert "ema.state.norm.weight.ema_params.decay_0p9" in report.dropped


def test_like_a_run_that_does_not_fuse_qkv(llama, tmp_path):
    tree = own_tree("0.3.0", "llama")
    state = tree["optimizer"]
    for key in [key for key in state if ".wqkv." in key]:
        fused = state.pop(key)
        parts = fused.split([256, 64, 64]) if "exp_avg" in key else [fused] * 3
        state |= {key.replace("wqkv", f"w{n}"): part for n, part in zip("qkv", parts, strict=True)}
    reshard.convert(llama / "zero", tmp_path / "out", like=dcp.save(tree, tmp_path / "template"))
    ours = dcp.tensors_of(tmp_path / "out")
    moment = own_tree("0.2.2", "llama")["optimizer"]["state.layers.0.attention.wk.weight.exp_avg"]
    assert torch.equal(
        ours["optimizer.state.layers.0.attention.qkv_linear.wk.weight.exp_avg"], moment
    )


@pytest.mark.parametrize("version", RELEASES)
def test_verl_gets_the_names_of_transformers(llama, tmp_path, version):
    source, out = own_save(version, "llama"), tmp_path / "out"
    reshard.convert(source, out, to="verl", fsdp=2, config=llama / "hf")
    assert set(reshard.open(out)) == set(reshard.open(llama / "hf"))
    assert reshard.verify(source, out).ok


def test_verl_is_told_of_the_config_that_the_names_need(tmp_path):
    report = reshard.convert(own_save("0.4.0", "llama"), tmp_path / "out", to="verl")
    assert "--config" in " ".join(report.notes + report.warnings)


@pytest.mark.parametrize(("to", "release"), [("verl", "torch"), ("hf", "torchtitan")])
def test_for_refuses_names_that_only_a_config_could_translate(tmp_path, to, release):
    with pytest.raises(reshard.ConversionError, match="needs the model's config"):
        reshard.convert(own_save("0.4.0", "llama"), tmp_path / "out", to=to, for_=release)


@pytest.mark.parametrize("version", RELEASES)
def test_the_schedule_of_verl_goes_on_from_its_step(llama, tmp_path, version):
    reshard.convert(own_save(version, "llama"), tmp_path / "out", to="verl", config=llama / "hf")
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    extra = torch.load(tmp_path / "out/extra_state_world_size_1_rank_0.pt")
    schedule.load_state_dict(extra["lr_scheduler"])
    assert schedule.last_epoch == 7


@pytest.mark.parametrize("version", RELEASES)
def test_the_meta_naming_stands_for_that_of_the_release(llama, tmp_path, version):
    options = {"to": "dcp", "names": "meta", "for_": f"torchtitan=={version}"}
    reshard.convert(llama / "zero", tmp_path, **options)
    assert_loads(tmp_path, version, "llama")


def test_the_meta_naming_does_not_pass_a_model_that_it_cannot_build(tmp_path):
    options = {"to": "dcp", "names": "meta", "for_": "torchtitan==0.2.2"}
    with pytest.raises(reshard.ConversionError, match="a head_dim of its own"):
        reshard.convert(CORPUS / "hf-safetensors/ckpt", tmp_path, **options)


def test_for_joins_the_groups_for_a_run_that_has_one(llama, tmp_path):
    reshard.convert(llama / "zero", tmp_path / "two", to="megatron")
    options = {"like": own_save("0.1.0", "llama"), "for_": "torchtitan==0.1.0"}
    report = reshard.convert(tmp_path / "two", tmp_path / "out", **options)
    assert "all weights get weight_decay=0.1" in " ".join(report.warnings)
    assert_loads(tmp_path / "out", "0.1.0", "llama")
    assert (
        dcp.tree_in(tmp_path / "out")["optimizer"]["param_groups.norm.weight.weight_decay"] == 0.1
    )
