"""The PaddleFormers Trainer's folders, against small ones that release 1.2.0 saved."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import dcp, paddleformers
from tests.support.corpus import checkpoint, truth
from tests.support.models import saved
from tests.support.paddle_releases import RECORDED_TRAINER, RUNS
from tests.support.tensors import assert_same, stored, tree_of

FOLDERS = ("model_state", "optimizer_state", "master_weight")
FOR_TRAINER = {"to": "paddle", "for_": "paddleformers"}
UNIFIED = [name for name in RUNS if "unified" in name]
STATE_FILE = "optimizer-00001-of-00001.safetensors"
STATE_INDEX = "optimizer.safetensors.index.json"


class Anything:
    def __init__(self, *arguments):
        pass


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("paddle"):
            return type(f"{module}.{name}", (Anything,), {})
        return super().find_class(module, name)


def unpickled(path):
    with open(path, "rb") as file:
        return Unpickler(file).load()


def keys_in(folder):
    """The keys, shapes and dtypes in each of the three indexes."""
    return {
        part: {
            key: (blocks[0].global_shape, blocks[0].dtype)
            for key, blocks in unpickled(folder / part / "0.metadata").state_dict_metadata.items()
        }
        for part in FOLDERS
    }


def assert_holds_the_truth(folder, name):
    reshard.merge(folder, f"{folder}.safetensors", state="all", names="keep")
    merged = {key: tensor.float() for key, tensor in stored(f"{folder}.safetensors").items()}
    assert_same(merged, RECORDED_TRAINER / f"{name}.truth.safetensors")


def copy_of(name, folder):
    return shutil.copytree(RECORDED_TRAINER / name, folder / name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", RUNS)
def test_the_trainers_own_files_are_read_whole(cli, tmp_path, name):
    source = RECORDED_TRAINER / name
    assert cli("inspect", source, "--json").json["step"] == 2
    report = reshard.convert(source, tmp_path / "out", for_="paddleformers", verify=True)
    assert not report.dropped and not report.warnings
    assert_holds_the_truth(tmp_path / "out", name)
    for pair in ((source, tmp_path / "out"), (tmp_path / "out", source), (source, source)):
        assert reshard.verify(*pair, state="all").ok


@pytest.mark.parametrize("name", RUNS)
def test_the_way_through_torch_and_back(tmp_path, name):
    source, dtype = RECORDED_TRAINER / name, "bf16" if "bf16" in name else None
    assert not reshard.convert(source, tmp_path / "dcp", to="dcp").warnings
    assert reshard.verify(source, tmp_path / "dcp", state="all").ok
    [group] = dcp.tree_in(tmp_path / "dcp")["optimizer"]["param_groups"]
    schedule = unpickled(source / "scheduler.pdparams")
    assert (group["betas"], group["lr"]) == ((0.8, 0.95), schedule["last_lr"])

    out = tmp_path / "out"
    report = reshard.convert(tmp_path / "dcp", out, dtype=dtype, **FOR_TRAINER)
    assert_holds_the_truth(out, name)
    assert unpickled(out / "scheduler.pdparams") == schedule
    state, own = (unpickled(folder / "trainer_state.bin") for folder in (out, source))
    assert (type(state).__name__, state.global_step) == (type(own).__name__, 2)
    assert json.loads((out / "trainer_state.json").read_text())["global_step"] == 2
    assert vars(state).keys() <= vars(own).keys()
    assert "adam_beta1=0.8, adam_beta2=0.95" in report.loading[-1]
    assert ("bf16=True" in report.loading[-1]) == bool(dtype)
    if "folders" in name:
        assert keys_in(out) == keys_in(source)


@pytest.mark.parametrize("name", ["llama-unified", "llama-unified-untransposed"])
def test_a_unified_checkpoint_merges_as_the_same_runs_folders_do(tmp_path, name):
    for source in (name, "llama-folders"):
        reshard.merge(RECORDED_TRAINER / source, tmp_path / source, state="all")
    assert_same(tmp_path / name, tmp_path / "llama-folders")
    assert reshard.verify(RECORDED_TRAINER / name, tmp_path / name, state="all").ok


def test_tied_state_stays_under_the_name_that_paddle_asks_for(tmp_path):
    reshard.convert(
        RECORDED_TRAINER / "ernie-unified", tmp_path / "out", names="paddle", **FOR_TRAINER
    )
    assert_holds_the_truth(tmp_path / "out", "ernie-unified")


def test_weights_that_transformers_loads_are_shown_as_stored(tmp_path):
    source = RECORDED_TRAINER / "llama-unified"
    for path in (source, source / "model.safetensors.index.json", source / STATE_INDEX):
        assert_same(dict(reshard.open(path).full()), source)
    reshard.verify(source, save=tmp_path / "digests.json")
    assert reshard.verify(source, tmp_path / "digests.json").ok
    dropped = reshard.merge(source, tmp_path / "merged").dropped
    assert "optimizer state" in dropped["model.norm.weight.moment1_0"]


@pytest.mark.parametrize("name", UNIFIED)
@pytest.mark.parametrize("is_like", [False, True])
def test_a_unified_checkpoint_is_written_again(tmp_path, name, is_like):
    source = RECORDED_TRAINER / name
    reshard.convert(source, tmp_path / "flat", to="paddle")
    assert (tmp_path / "flat/0.metadata").exists()
    start, options = (tmp_path / "flat", {"like": source}) if is_like else (source, {})
    reshard.convert(start, tmp_path / "out", verify=True, **options)
    assert tree_of(source).keys() <= tree_of(tmp_path / "out").keys()
    for path in source.glob("*.safetensors"):
        assert_same(tmp_path / "out" / path.name, path)
    for path in source.glob("*.index.json"):
        assert json.loads((tmp_path / "out" / path.name).read_text()) == json.loads(
            path.read_text()
        )


@pytest.mark.parametrize(("name", "kind"), [("ernie-unified", "paddle"), ("llama-unified", "hf")])
def test_weights_that_the_trainer_saved_alone(cli, tmp_path, name, kind):
    source = copy_of(name, tmp_path)
    for path in (*source.glob("optimizer*"), source / "scheduler.pdparams"):
        path.unlink()
    assert cli("inspect", source, "--json").json["format"] == kind
    reshard.merge(source, tmp_path / "alone")
    reshard.merge(RECORDED_TRAINER / name, tmp_path / "whole")
    assert_same(tmp_path / "alone", tmp_path / "whole")


def test_a_model_with_no_description(tmp_path):
    source = copy_of("llama-unified", tmp_path)
    edit_json(source / "config.json", model_type="novel", architectures=["NovelForCausalLM"])
    report = reshard.convert(source, tmp_path / "out", **FOR_TRAINER)
    assert_holds_the_truth(tmp_path / "out", "llama-unified")
    assert "q_proj" in report.warnings[0]
    assert reshard.verify(source, tmp_path / "out", state="all").ok
    reshard.merge(source, tmp_path / "merged")
    assert_same(tmp_path / "merged", source)


def test_the_files_of_several_ranks_which_repeat_tied_state(tmp_path):
    source = copy_of("ernie-unified", tmp_path)
    state = stored(source / STATE_FILE)
    (source / STATE_FILE).unlink()
    tied = {key: tensor.clone() for key, tensor in state.items() if key.startswith("lm_head")}
    again = {key.replace("lm_head", "model.embed_tokens"): t for key, t in tied.items()}
    parts = {
        f"optimizer-0000{n}-of-00003.safetensors": p for n, p in enumerate((state, again, {}), 1)
    }
    for file, part in parts.items():
        save_file(part, source / file)
    edit_json(source / STATE_INDEX, weight_map={k: f for f, part in parts.items() for k in part})
    assert not reshard.convert(source, tmp_path / "out", **FOR_TRAINER).dropped
    assert_holds_the_truth(tmp_path / "out", "ernie-unified")
    reshard.convert(source, tmp_path / "same")
    written = json.loads((tmp_path / "same" / STATE_INDEX).read_text())["weight_map"]
    assert written.keys() == state.keys() | again.keys()


def test_masters_that_stand_for_the_weights(tmp_path):
    """As `skip_save_model_weight` saves them."""
    source = copy_of("llama-unified-bf16", tmp_path)
    for path in source.glob("master_weights*"):
        moved = path.rename(source / path.name.replace("master_weights", "model"))
        if moved.suffix == ".json":
            moved.write_text(moved.read_text().replace("master_weights", "model"))
    reshard.convert(source, tmp_path / "out", dtype="bf16", **FOR_TRAINER)
    assert_holds_the_truth(tmp_path / "out", "llama-unified-bf16")


def test_masters_are_made_where_the_run_removed_them(tmp_path):
    source = copy_of("llama-unified-bf16", tmp_path)
    for path in source.glob("master_weights*"):
        path.unlink()
    with pytest.raises(reshard.Error, match=r"master_weights\.safetensors\.index\.json is missing"):
        reshard.open(source)
    edit_json(source / STATE_INDEX, master_weights=False)
    reshard.convert(source, tmp_path / "out", **FOR_TRAINER)
    assert keys_in(tmp_path / "out") == keys_in(RECORDED_TRAINER / "llama-folders-bf16")
    assert reshard.verify(source, tmp_path / "out").ok


@pytest.mark.parametrize("variant", ["ckpt_quant_stage", "ignore_merge_optimizer"])
def test_state_that_cannot_be_read_is_refused_by_name(cli, tmp_path, variant):
    source = copy_of("llama-unified", tmp_path)
    if variant == "ckpt_quant_stage":
        edit_json(source / STATE_INDEX, ckpt_quant_stage="O1")
    else:
        (source / STATE_FILE).rename(source / "optimizer.tp00_pp00.safetensors")
        (source / STATE_INDEX).write_text('{"optim_shard_num": 1}')
    for options in ((), ("--to", "paddle"), ("--to", "dcp"), ("--for", "paddleformers")):
        said = cli("convert", source, tmp_path / "out", *options, status=1).stderr
        assert variant in said and "--state model" in said
    cli("convert", source, tmp_path / "out", "--to", "paddle", "--state", "model")
    assert reshard.verify(RECORDED_TRAINER / "llama-folders", tmp_path / "out").ok


def test_a_lora_run_is_refused_by_name(cli, tmp_path):
    source = copy_of("llama-unified", tmp_path)
    for path in source.glob("model*"):
        path.rename(source / f"peft_{path.name}")
    assert "LoRA" in cli("inspect", source, status=1).stderr


def test_damage_to_the_optimizers_files_is_found(cli, tmp_path):
    source = copy_of("llama-unified", tmp_path)
    (source / STATE_FILE).write_bytes((source / STATE_FILE).read_bytes()[:-4])
    assert STATE_FILE in cli("inspect", source, "--json", status=1).json["problems"][0]
    (source / STATE_FILE).unlink()
    assert "none of the optimizer's files" in cli("merge", source, tmp_path / "out").stderr


@pytest.mark.parametrize(
    ("name", "dtype", "like"),
    [
        ("llama-folders", "bf16", "llama-folders-bf16"),
        ("llama-folders-bf16", "fp32", "llama-folders"),
    ],
)
def test_another_precision_keeps_the_best_copy(tmp_path, name, dtype, like):
    source, out = RECORDED_TRAINER / name, tmp_path / "out"
    reshard.convert(source, out, dtype=dtype, for_="paddleformers")
    assert keys_in(out) == keys_in(RECORDED_TRAINER / like)
    assert reshard.verify(source, out, dtype=dtype).ok
    reshard.merge(out, tmp_path / "merged", state="all", names="keep")
    before, after = stored(f"{source}.truth.safetensors"), stored(tmp_path / "merged")
    for key in reshard.open(out):
        assert torch.equal(*(side.get(f"{key}.w_0", side[key]) for side in (before, after)))


def test_a_recut_keeps_the_folder_and_updates_its_sizes(tmp_path):
    source, out = RECORDED_TRAINER / "llama-folders", tmp_path / "out"
    assert not reshard.convert(source, out, tp=2, fsdp=3).dropped
    assert keys_in(out) == keys_in(source)
    for name in ("scheduler.pdparams", "trainer_state.bin"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    old, new = (vars(unpickled(folder / "training_args.bin")) for folder in (source, out))
    changes = {key: new[key] for key in old if type(old[key]) is int and new[key] != old[key]}
    assert changes == {"tensor_model_parallel_size": 2, "sharding_parallel_size": 3}
    assert new.keys() == old.keys()
    assert not reshard.convert(out, tmp_path / "again", like=source).dropped
    assert unpickled(tmp_path / "again/training_args.bin").tensor_model_parallel_size == 1


def test_the_step_is_put_where_the_release_reads_it(cli, tmp_path):
    source = copy_of("llama-folders", tmp_path)
    (source / "trainer_state.bin").unlink()
    log = [{"loss": 1.5, "global_step": 2}]
    (source / "trainer_state.json").write_text(json.dumps({"global_step": 2, "log_history": log}))
    recut = cli("convert", source, tmp_path / "recut", "--fsdp", 2)
    assert "paddleformers>=1.0.0,<1.2.0" in recut.stdout and "trainer_state.json" in recut.stderr
    cli("convert", source, tmp_path / "out", "--for", "paddleformers==1.2.0")
    assert vars(unpickled(tmp_path / "out/trainer_state.bin")) == {
        "global_step": 2,
        "log_history": log,
    }


def test_a_flat_checkpoint_records_no_learning_rate(tmp_path):
    reshard.convert(RECORDED_TRAINER / "llama-folders", tmp_path / "dcp", to="dcp")
    flat = reshard.convert(tmp_path / "dcp", tmp_path / "flat", to="paddle")
    assert "--for paddleformers" in flat.loading[1]
    assert not any((tmp_path / "flat" / part).exists() for part in FOLDERS)
    report = reshard.convert(tmp_path / "flat", tmp_path / "out", for_="paddleformers")
    assert "no learning rate" in report.warnings[0]
    assert unpickled(tmp_path / "out/scheduler.pdparams") == {"last_epoch": 2, "last_lr": 0}
    assert_holds_the_truth(tmp_path / "out", "llama-folders")


def test_weights_alone_load_both_ways(cli, tmp_path):
    source, out = RECORDED_TRAINER / "llama-unified", tmp_path / "out"
    report = reshard.convert(source, out, state="model", fsdp=2, **FOR_TRAINER)
    assert "ignore_load_lr_and_optim=True" in report.loading[1]
    own = keys_in(RECORDED_TRAINER / "llama-folders")
    assert keys_in(out) == own | {"optimizer_state": {}}
    assert tree_of(out / "model_state").items() <= tree_of(out).items()
    assert reshard.verify(source, out).ok
    assert not reshard.convert(out, tmp_path / "recut").dropped
    assert tree_of(tmp_path / "recut") == tree_of(out)

    (tmp_path / "recut/1_0.distcp").write_bytes(b"\x80")
    assert "1_0.distcp" in cli("inspect", tmp_path / "recut", status=1).stdout
    reshard.convert(source, out, overwrite=True, **FOR_TRAINER)
    assert not list(out.glob("*.distcp")) and keys_in(out) == own


def test_each_form_replaces_each_other(tmp_path):
    source, out = RECORDED_TRAINER / "llama-unified-bf16", tmp_path / "out"
    for options in ({}, FOR_TRAINER, {"to": "paddle"}, {}, {"to": "hf"}, {}):
        report = reshard.convert(source, out, overwrite=True, **options)
        assert {name for name in tree_of(out) if name not in report.files} <= {
            *("scheduler.pdparams", "trainer_state.bin", "trainer_state.json", "training_args.bin"),
            "generation_config.json",
        }
        assert reshard.verify(source, out).ok


def test_a_trainers_containers_are_taken_off(tmp_path):
    case = "paddle-dp2-nested"
    reshard.convert(checkpoint(case), tmp_path, for_="paddleformers")
    keys = keys_in(tmp_path)
    assert keys["model_state"].keys() == stored(truth(case)).keys()
    state = keys["optimizer_state"] | keys["master_weight"]
    assert state.keys() == stored(truth(case, "optimizer")).keys()


def test_a_recut_names_the_average_that_it_leaves_out(tmp_path):
    source = copy_of("llama-folders", tmp_path)
    shutil.copytree(source / "model_state", source / "ema_state")
    (source / "model_meta.json").write_text('{"parallel_config": {"mp_degree": 1, "pp_degree": 4}}')
    assert list(reshard.convert(source, tmp_path / "out", tp=2).dropped) == ["ema_state/"]
    meta = json.loads((tmp_path / "out/model_meta.json").read_text())
    assert meta == {"parallel_config": {"mp_degree": 2, "pp_degree": 1}}


def test_what_the_trainer_would_not_load(cli, tmp_path):
    source = RECORDED_TRAINER / "llama-folders"
    wish = "--for", "paddleformers"
    alone = cli("convert", source, tmp_path / "a", *wish, "--state", "optimizer", status=1)
    assert "needs the weights" in alone.stderr
    assert "folder" in cli("convert", source, tmp_path / "a.pdparams", *wish, status=1).stderr
    assert (
        "another framework's"
        in cli("convert", source, tmp_path / "a", *wish, "--names", "hf").stderr
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe", "glm4_moe"])
def test_models_that_paddlefleet_builds_have_its_names(tmp_path, family):
    switches = (
        "using_sonic_moe",
        "moe_expert_fusion",
        "mtp_num_layers",
        "num_nextn_predict_layers",
    )
    config = json.loads((saved(family) / "config.json").read_text()) | dict.fromkeys(switches, 0)
    rules = paddleformers.rule_sets(family, config, is_fleet=True).importing
    reshard.convert(saved(family), tmp_path / "named", tp=2, **FOR_TRAINER)
    reshard.convert(saved(family), tmp_path / "ruled", to="paddle", tp=2, rules=rules)
    assert_same(*(dict(reshard.open(tmp_path / side).full()) for side in ("named", "ruled")))
    assert reshard.verify(tmp_path / "named", saved(family)).ok


def test_release_1_0_builds_only_moe_models_with_paddlefleet(cli, tmp_path):
    old = tmp_path / "old"
    said = cli("convert", saved("qwen3"), old, "--to", "paddle", "--for", "paddleformers==1.0.0")
    assert "paddleformers>=1.0.0,<1.1.0" in said.stdout and "fuse_attention_qkv" in said.stdout
    assert "model.embed_tokens.weight" in reshard.open(old)
    newer = "convert", old, tmp_path / "new", "--for", "paddleformers==1.1.1"
    assert "--names paddle" in cli(*newer, status=1).stderr
    cli(*newer, "--names", "paddle")
    assert "model.embedding.embed_tokens.weight" in reshard.open(tmp_path / "new")


@pytest.mark.parametrize(("family", "warns"), [("mistral", 1), ("mixtral", 1), ("llama", 0)])
def test_a_model_that_paddleformers_has_no_class_for(tmp_path, family, warns):
    report = reshard.convert(saved(family), tmp_path, **FOR_TRAINER)
    assert sum("no class" in warning for warning in report.warnings) == warns


def test_the_folders_come_with_a_line_for_paddle_alone(tmp_path):
    report = reshard.convert(RECORDED_TRAINER / "llama-folders", tmp_path, for_="paddlepaddle==3.1")
    assert "paddle.distributed.load_state_dict" in report.loading[-1]
