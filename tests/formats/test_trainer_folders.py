"""The folders of Megatron-Bridge, NeMo 2 and verl's Megatron engine, as those saved them."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import reshard
from tests.support import corpus
from tests.support.trainers import CONFIG, FOLDERS, assert_same_weights

STEP, ACTOR = "iter_0000001", "global_step_1/actor"
RUN_CONFIG = f"{STEP}/run_config.yaml"
TRACKER = "latest_checkpointed_iteration.txt"
TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
NAMES = ["bridge", "nemo", "verl-exported", "verl-sharded"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def saved(tmp_path):
    """Copies a folder, and adds what a whole run has beside it."""

    def copy(name):
        folder = shutil.copytree(FOLDERS / name, tmp_path / name)
        if name.startswith("verl"):
            torch.save({"samples": 4}, folder / "global_step_1/data.pt")
            return folder
        tokenizer = folder / (f"{STEP}/tokenizer" if name == "bridge" else "context/nemo_tokenizer")
        tokenizer.mkdir()
        ids = {"eos_token": "</s>", "added_tokens_decoder": {"2": {"content": "</s>"}}}
        (tokenizer / "tokenizer_config.json").write_text(json.dumps(ids))
        return folder

    return copy


@pytest.fixture
def foreign(tmp_path):
    reshard.convert(FOLDERS / "bridge", tmp_path / "dcp", to="dcp")
    return tmp_path / "dcp"


def listing(folder):
    """Its files, but for those that depend on the ranks or on Megatron's release."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".distcp")
    return {str(path.relative_to(folder)) for path in paths if path.name != "common.pt"}


def settings(path):
    return yaml.load(path.read_bytes(), yaml.CSafeLoader)


def edit(path, **changes):
    whole = settings(path)
    whole["model"] |= changes
    path.write_text(yaml.dump(whole, Dumper=yaml.CSafeDumper))


def changed_lines(old, new):
    pairs = zip(old.read_bytes().splitlines(), new.read_bytes().splitlines(), strict=True)
    return {other.decode().strip(' ,"') for one, other in pairs if one != other}


def counters(path):
    return {name: value.item() for name, value in torch.load(path, weights_only=True).items()}


def assert_holds_the_model(folder, tmp_path):
    reshard.merge(folder, tmp_path / "merged", overwrite=True)
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert_same_weights(merged, load_file(FOLDERS / "truth.safetensors"))


@pytest.mark.parametrize(
    "source",
    [
        "bridge",
        f"bridge/{STEP}",
        "nemo",
        "nemo/weights",
        "nemo/weights/.metadata",
        "verl-exported",
        "verl-exported/global_step_1",
        f"verl-exported/{ACTOR}",
        f"verl-exported/{ACTOR}/optimizer",
        f"verl-exported/{ACTOR}/extra/dist_ckpt",
        "verl-sharded/global_step_1",
        f"verl-sharded/{ACTOR}/dist_ckpt",
    ],
)
def test_any_level_merges_with_no_option_and_no_trainers_file(saved, tmp_path, source):
    saved(source.partition("/")[0])
    assert_holds_the_model(tmp_path / source, tmp_path)
    tokenizer = set() if source.startswith("verl") else {"tokenizer_config.json"}
    assert listing(tmp_path / "merged") == {"config.json", "model.safetensors", *tokenizer}


@pytest.mark.parametrize("name", ["bridge", "nemo"])
def test_the_config_comes_from_the_settings(saved, out, name):
    assert not reshard.merge(saved(name), out).warnings
    config = json.loads((out / "config.json").read_text())
    assert config.items() >= (CONFIG | {"eos_token_id": 2}).items()


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"_target_": "megatron.bridge.models.GemmaModelProvider"}, "GemmaModelProvider"),
        ({"activation_func": {"_target_": "torch._C._nn.gelu"}}, "activation other than"),
        ({"transformer_layer_spec": {"_target_": "mine.spec"}}, "layer spec"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_no_config_comes_from_settings_that_do_not_tell_all(saved, out, changes, why):
    source = saved("bridge")
    edit(source / RUN_CONFIG, **changes)
    with pytest.raises(reshard.Error, match=f"run_config.yaml .*{why}.*Pass --config"):
        reshard.merge(source, out, names="hf")


@pytest.mark.parametrize("name", NAMES[2:])
def test_all_have_the_optimizer_state_that_bridge_saved(name):
    report = reshard.verify(FOLDERS / name, FOLDERS / "bridge", state="all")
    assert report.ok and len(report.digests) == 60


@pytest.mark.parametrize("name", NAMES)
def test_a_recut_keeps_the_folders(saved, tmp_path, out, cli, name):
    source = saved(name)
    planned = reshard.convert(source, out, pp=2, dry_run=True).files
    assert not out.exists()
    report = reshard.convert(source, out, pp=2, verify=True)
    assert listing(out) == listing(source) and planned == report.files
    assert all(name.startswith("rng_state/") for name in report.dropped)
    assert "pp=2" in cli("inspect", out).stdout and reshard.verify(source, out).ok
    assert not any("Megatron-LM" in line for line in report.loading)
    reshard.convert(source, out, tp=1, overwrite=True)
    assert listing(out) == listing(source) and not list(out.rglob("__1_*"))
    assert_holds_the_model(out, tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_without_a_layout_the_settings_stay_as_they_are(saved, out, name):
    source = saved(name)
    assert not reshard.convert(source, out).dropped
    for file in listing(source):
        if file.endswith(("yaml", "io.json", "config.json", "state.pt")):
            assert (out / file).read_bytes() == (source / file).read_bytes()


def test_bridge_gets_its_sizes_and_its_counters(saved, out):
    source = saved("bridge")
    loader = source / f"energon/{STEP}/train_dataloader_dprank000.pt"
    loader.parent.mkdir(parents=True)
    torch.save({}, loader)
    (source / STEP / "integrity.json").write_text("{}")
    report = reshard.convert(source, out, pp=2)
    assert changed_lines(source / RUN_CONFIG, out / RUN_CONFIG) == {
        f"{TP}: 1",
        f"{PP}: 2",
        "expert_tensor_parallel_size: 1",
        "microbatch_group_size_per_vp_stage: 2",
        "save_rng: false",
    }
    for name in ("latest_train_state.pt", f"{STEP}/train_state.pt", loader.relative_to(source)):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert "integrity.json" in report.dropped and not (out / STEP / "integrity.json").exists()
    assert report.loading[-1] == f"Resume it in Megatron-Bridge with checkpoint.load={out}"


def test_the_latest_counters_are_those_of_the_step_that_was_taken(saved, out):
    source = saved("bridge")
    torch.save({"step": torch.tensor(9)}, source / "latest_train_state.pt")
    (source / TRACKER).unlink()
    reshard.convert(source, out, tp=1)
    assert counters(out / "latest_train_state.pt")["step"] == 1


def test_weights_alone_are_step_0_of_bridge(out):
    reshard.convert(FOLDERS / "bridge", out, state="model")
    assert (out / TRACKER).read_text() == "0"
    assert not any(counters(out / "latest_train_state.pt").values())
    saving = settings(out / "iter_0000000/run_config.yaml")["checkpoint"]
    assert (saving["save_optim"], saving["save_rng"]) == (False, False)


@pytest.mark.parametrize(
    ("before", "options", "after"),
    [
        ({"sequence_parallel": True}, {"tp": 1}, {"sequence_parallel": False}),
        ({"sequence_parallel": True}, {"tp": 2, "pp": 2}, {"sequence_parallel": True}),
        (
            {PP: 2, "num_layers_in_first_pipeline_stage": 1, "overlap_p2p_comm": True},
            {"tp": 2},
            {PP: 1, "num_layers_in_first_pipeline_stage": None, "overlap_p2p_comm": False},
        ),
        (
            {PP: 2, "pipeline_model_parallel_layout": [["embedding"], ["decoder"] * 2 + ["loss"]]},
            {"tp": 1},
            {"pipeline_model_parallel_layout": None},
        ),
        (
            {PP: 2, "account_for_loss_in_pipeline_split": True},
            {"tp": 1, "pp": 2},
            {"account_for_loss_in_pipeline_split": True},
        ),
        (
            {"pipeline_dtype": None},
            {"pp": 2},
            {"pipeline_dtype": {"_call_": False, "_target_": "torch.bfloat16"}},
        ),
        (
            {},
            {"dtype": "fp16"},
            {
                "bf16": False,
                "fp16": True,
                "params_dtype": {"_call_": False, "_target_": "torch.float16"},
            },
        ),
        ({}, {"tp": 4}, {"should_pad_vocab": False, "make_vocab_size_divisible_by": 128}),
        (
            {},
            {"tp": 2, "vocab_multiple": 16},
            {"vocab_size": 52, "should_pad_vocab": True, "make_vocab_size_divisible_by": 16},
        ),
    ],
)
def test_settings_follow_what_they_depend_on(saved, out, before, options, after):
    source = saved("bridge")
    edit(source / RUN_CONFIG, **before)
    reshard.convert(source, out, **options)
    assert settings(out / RUN_CONFIG)["model"].items() >= after.items()
    rows = reshard.open(out)["embedding.word_embeddings.weight"].shape[0]
    assert rows == (64 if "vocab_multiple" in options else 52)


def test_settings_that_an_editor_saved_keep_their_comments(saved, out):
    source = saved("bridge")
    text = "# Mine.\n" + (source / RUN_CONFIG).read_text().replace(f"{TP}: 2", f"{TP}: 2  # Two.")
    (source / RUN_CONFIG).write_text(text, "utf-8-sig", newline="\r\n")
    reshard.convert(source, out, tp=1)
    written = (out / RUN_CONFIG).read_bytes()
    assert written.startswith(b"# Mine.\r\n") and f"{TP}: 1  # Two.\r\n".encode() in written


def test_a_damaged_manifest_is_named_as_left_out(saved, out):
    source = saved("verl-exported")
    next(source.rglob("ckpt_contents.json")).write_text("{")
    assert "damaged" in reshard.convert(source, out, tp=1).dropped["ckpt_contents.json"]
    assert not list(out.rglob("ckpt_contents.json"))


def test_damaged_settings_are_copied_with_a_warning(saved, out):
    source = saved("nemo")
    (source / "context/io.json").write_text("{")
    [warning] = reshard.convert(source, out, tp=1).warnings
    assert warning.endswith("io.json is copied with its old sizes, since it is not valid JSON.")
    assert settings(out / "context/model.yaml")["config"][TP] == 1


def test_nemos_context_gets_the_sizes_even_where_it_had_left_them_out(out):
    reshard.convert(FOLDERS / "nemo", out, pp=2)
    assert settings(out / "context/model.yaml")["config"].items() >= {TP: 1, PP: 2}.items()
    objects = json.loads((out / "context/io.json").read_text())["objects"]
    for key in ("gptconfig_1", "megatron_strategy_1"):
        values = {name: value.get("value") for name, value in objects[key]["items"]}
        assert (values[f"Attr(name='{TP}')"], values[f"Attr(name='{PP}')"]) == (1, 2)
    assert isinstance(torch.load(out / "weights/common.pt", weights_only=False)["optimizer"], list)


@pytest.mark.parametrize("name", NAMES)
def test_like_gives_the_folders_to_another_frameworks_state(saved, foreign, tmp_path, out, name):
    template = saved(name) / (ACTOR if name.startswith("verl") else "")
    report = reshard.convert(foreign, out, like=template, verify=True)
    expected = {file.replace(STEP, "iter_0000002") for file in listing(template)}
    assert listing(out) >= {file for file in expected if not file.startswith("extra/")}
    assert reshard.verify(FOLDERS / "bridge", out).ok
    if name == "bridge":  # Adam's count in that folder is 2.
        assert counters(out / "latest_train_state.pt").items() >= {"step": 2}.items()
        assert settings(out / "iter_0000002/run_config.yaml")["checkpoint"]["save_rng"] is False
        assert "data starts over" in report.loading[-1]
    elif name.startswith("verl"):
        assert any("load_contents=[model,optimizer]" in line for line in report.loading)


@pytest.mark.parametrize(("name", "samples"), [("verl-exported", 4), ("nemo", 0)])
def test_bridge_gets_a_schedule_from_the_other_trainers(out, name, samples):
    report = reshard.convert(FOLDERS / name, out, like=FOLDERS / "bridge")
    [step] = out.glob("iter_*")
    schedule = torch.load(step / "common.pt", weights_only=False)["opt_param_scheduler"]
    assert (schedule["max_lr"], schedule["num_steps"]) == (0.01, samples)
    assert any("override_opt_param_scheduler" in line for line in report.loading) == (not samples)


def test_lightnings_state_stays_as_it_was(saved, out):
    source = saved("nemo")
    loops = {
        "loops": {"fit_loop": {"epoch_loop.batch_progress": {"total": {"ready": 4}}}},
        "callbacks": {"Checkpoint{'monitor': 'a.b'}": {"dirpath": source, "best": torch.ones(())}},
        "lr_schedulers": [{"last_epoch": 1}],
    }
    common = torch.load(source / "weights/common.pt", weights_only=False)
    torch.save(common | loops, source / "weights/common.pt")
    report = reshard.convert(source, out, tp=1)
    assert torch.load(out / "weights/common.pt", weights_only=False).items() >= loops.items()
    assert "resume_from_path" in report.loading[-1]


def test_like_takes_the_samples_that_megatron_counted(tmp_path, out):
    source = corpus.copy_of("megatron-dist-optim-reshardable", tmp_path)
    template = shutil.copytree(source, tmp_path / "template")
    shutil.copy(FOLDERS / "bridge" / STEP / "train_state.pt", template / STEP)
    reshard.convert(source, out, like=template)
    found = counters(out / STEP / "train_state.pt")
    assert (found["step"], found["consumed_train_samples"]) == (1, 4)


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("bridge", {"run_config.yaml", "train_state.pt", "tokenizer/"}),
        ("nemo", {"context/"}),
        ("verl-exported", {"ckpt_contents.json", "transformer_config.json"}),
    ],
)
def test_rank_files_leave_the_trainers_files_behind_by_name(saved, tmp_path, out, name, left):
    report = reshard.convert(saved(name), out, to="megatron-legacy", tp=2, state="model")
    assert left <= report.dropped.keys()
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"release"}
    assert_holds_the_model(out, tmp_path)


def test_overwriting_bridges_step_leaves_none_of_its_settings(saved, foreign):
    old = saved("bridge")
    report = reshard.convert(foreign, old, to="megatron", overwrite=True)
    assert not (old / RUN_CONFIG).exists()
    assert any("latest_train_state.pt stays as it was" in line for line in report.warnings)


def test_verls_new_ranks_get_rng_state(out, cli):
    report = reshard.convert(FOLDERS / "verl-exported", out, tp=2, pp=2)
    keys = {name for name in cli("inspect", out, "--json").json["values"] if "rng" in name}
    assert keys == {f"rng_state/shard_{stage}.{rank}_2.2" for stage in (0, 1) for rank in (0, 1)}
    assert "dropout is alike" in report.warnings[0] and not report.dropped
    assert not reshard.convert(FOLDERS / "verl-exported", out, tp=1, overwrite=True).warnings


def test_verls_manifest_lists_only_what_is_there(out):
    report = reshard.convert(FOLDERS / "verl-exported" / ACTOR, out, tp=1, state="model")
    manifest = json.loads((out / "ckpt_contents.json").read_text())
    assert (manifest["save_contents"], manifest["world_size"]) == (["model"], 1)
    assert all((out / entry["path"]).exists() for entry in manifest["contents"].values())
    assert list(manifest["directories"]) == ["model/huggingface"]
    assert any("load_contents=[model]" in line for line in report.loading)


def test_an_export_beside_sharded_weights_is_made_anew(saved, out):
    source = saved("verl-sharded")
    shutil.copy(FOLDERS / "truth.safetensors", source / ACTOR / "huggingface/model.safetensors")
    reshard.convert(source, out, dtype="fp32")
    widened = {k: v.float() for k, v in load_file(FOLDERS / "truth.safetensors").items()}
    found = load_file(out / ACTOR / "huggingface/model.safetensors")
    assert_same_weights(found, widened)
    assert {tensor.dtype for tensor in found.values()} == {torch.float32}


def test_a_part_that_the_manifest_lists_is_missed(saved, out):
    source = saved("verl-exported")
    shutil.rmtree(source / ACTOR / "optimizer")
    with pytest.raises(reshard.Error, match="optimizer/dist_ckpt is missing"):
        reshard.convert(source, out)


def test_an_export_of_an_unknown_model_merges_as_it_is(saved, tmp_path, out):
    source = saved("verl-exported")
    export = source / ACTOR / "model/huggingface"
    (export / "config.json").write_text('{"model_type": "mine"}')
    weights = load_file(export / "model.safetensors") | {"model.own.weight": torch.ones(2)}
    save_file(weights, export / "model.safetensors")
    reshard.merge(source, tmp_path / "merged")
    assert_same_weights(load_file(tmp_path / "merged/model.safetensors"), weights)
    with pytest.raises(reshard.Error, match="cannot be matched with Megatron's optimizer"):
        reshard.convert(source, out, to="dcp")
    with pytest.raises(reshard.Error, match="loads at any layout as it is"):
        reshard.convert(source, out, tp=1)
