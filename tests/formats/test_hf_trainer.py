"""The `checkpoint-N` folders of the Hugging Face Trainer, as the real one saved them."""

import json
import shutil
from argparse import Namespace
from itertools import product

import pytest
import torch

import reshard
from tests.support.dcp import tree_in
from tests.support.hf_trainer import RUNS, assert_goes_on, copy_of, run_jobs, saved
from tests.support.tensors import assert_same, comparable, stored, tree_of

CASES = sorted(path.name for path in RUNS.iterdir())
WHOLE = ("pytorch_model_fsdp.bin", "optimizer.bin")
FOLDERS = ("pytorch_model_fsdp_0", "optimizer_0")
STATE = "trainer_state.json"
RNG_FILES = {"rng_state_0.pth", "rng_state_1.pth"}
ZERO3 = {"to": "deepspeed", "fsdp": 3, "zero": 3}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def load(path):
    return torch.load(path, weights_only=True)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def state_of(folder):
    state = load(folder / "optimizer.bin")["state"]
    return {f"{name}.{slot}": value for name, own in state.items() for slot, value in own.items()}


def groups_of(folder):
    return load(folder / "optimizer.bin")["param_groups"]


@pytest.mark.parametrize("case", ["full", "fsdp1", "full-experts", "full-lora"])
def test_optimizer_bin_opens_as_named_state(cli, out, case):
    cli("merge", saved(case), out, "--names", "keep", "--state", "all")
    assert_same(out, load(saved(case) / WHOLE[0]) | state_of(saved(case)))
    listed = cli("inspect", saved(case), "--json").json["tensors"]
    assert {n for n, t in listed.items() if t["kind"] == "optimizer"} == state_of(
        saved(case)
    ).keys()
    assert reshard.verify(saved(case)).digests.keys() == stored(out).keys()


def test_verify_sees_a_changed_moment(tmp_path):
    changed = copy_of("full", tmp_path)
    root = load(changed / "optimizer.bin")
    root["state"]["model.norm.weight"]["exp_avg"][0] += 1
    torch.save(root, changed / "optimizer.bin")
    assert list(reshard.verify(saved("full"), changed).differences) == ["model.norm.weight.exp_avg"]


def test_load_fills_an_optimizers_state():
    moment = torch.zeros(8)
    wanted = {"optimizer": {"state": {"model.norm.weight": {"exp_avg": moment}}}}
    reshard.load({"model": load(saved("full") / WHOLE[0]), **wanted}, saved("full"))
    assert torch.equal(moment, state_of(saved("full"))["model.norm.weight.exp_avg"])


@pytest.mark.parametrize(
    ("case", "to"),
    [
        *product(CASES, [None]),
        *product(["plain", "full", "sharded", "zero3-lora"], ["dcp", "torch"]),
    ],
)
def test_each_file_is_read_written_or_counted(out, case, to):
    source = saved(case)
    report = reshard.convert(source, out, to=to) if to else reshard.merge(source, out)
    counted = {name.partition("/")[0] for name in (*report.files, *report.dropped)}
    read = {"latest", "global_step2", *FOLDERS, "model.safetensors", "adapter_model.safetensors"}
    if case == "full-lora" or (to in ("dcp", "torch") and (source / WHOLE[0]).exists()):
        read.update(WHOLE)
    if case == "plain" and to == "dcp":
        read.add("optimizer.pt")
    assert names_in(source) <= counted | read
    assert not report.dropped.keys() & report.files.keys()


def test_a_job_for_weights_takes_the_folder_as_a_model(tmp_path, out):
    source = saved("full-experts")
    assert "optimizer.bin" in reshard.merge(source, out).dropped
    assert_same(out, stored(source))
    assert "optimizer.bin" in reshard.verify(source, out).not_compared
    assert reshard.open(source).keys() == stored(source).keys()
    for name, options in (("same", {}), ("hf", {"to": "hf"})):
        assert not reshard.convert(source, tmp_path / name, **options).dropped
        assert names_in(tmp_path / name) == names_in(source)
    assert reshard.convert(out, tmp_path / "like", like=source).format == "hf"


def test_changed_weights_leave_their_old_copy_behind(out):
    assert list(reshard.convert(saved("full"), out, dtype="bf16").dropped) == [WHOLE[0]]
    assert reshard.verify(saved("full"), out, dtype="bf16").ok


@pytest.mark.parametrize(("case", "file"), [("full", "optimizer.bin"), ("plain", "optimizer.pt")])
def test_a_cut_optimizer_stops_only_the_jobs_that_want_it(cli, tmp_path, out, case, file):
    source = copy_of(case, tmp_path)
    (source / file).write_bytes((source / file).read_bytes()[:5000])
    assert file in cli("inspect", source, "--json", status=1).json["problems"][0]
    assert file in cli("convert", source, out, "--to", "dcp", status=1).stderr
    assert file in reshard.merge(source, out).dropped


def test_state_in_wrapped_tensors_stops_only_the_jobs_that_want_it(tmp_path, out):
    source = copy_of("full", tmp_path)
    root = load(source / "optimizer.bin")
    slots = root["state"]["model.norm.weight"]
    slots["exp_avg"] = slots["exp_avg"].to_sparse()  # Older releases saved a DTensor there.
    torch.save(root, source / "optimizer.bin")
    with pytest.raises(reshard.Error, match=r"first rank's part.*--state model[^.]*\.$"):
        reshard.convert(source, out, to="dcp")
    reshard.convert(source, out, to="dcp", state="model")
    assert reshard.verify(source, out).ok


def test_optimizer_pt_gets_the_names_that_fsdp_saved(out):
    report = reshard.convert(saved("plain"), out, to="dcp")
    assert groups_of(out) == groups_of(saved("full")) and not report.dropped
    torch.testing.assert_close(state_of(out), state_of(saved("full")), rtol=1e-3, atol=1e-7)


def _freeze_one(folder):
    root = load(folder / "optimizer.pt")
    del root["state"][root["param_groups"][0]["params"].pop(1)]
    torch.save(root, folder / "optimizer.pt")


def _bring_own_code(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {}}))


@pytest.mark.parametrize(
    "change",
    [
        _freeze_one,
        _bring_own_code,
        lambda folder: (folder / "config.json").unlink(),
        lambda folder: (folder / "trainer_state.json").unlink(),
    ],
)
def test_positions_that_are_in_doubt_are_never_named(tmp_path, out, change):
    source = copy_of("plain", tmp_path)
    change(source)
    with pytest.raises(reshard.Error, match=r"optimizer\.pt does not say which"):
        reshard.convert(source, out, to="dcp", state="all")
    report = reshard.convert(source, out, to="dcp")
    assert "optimizer.pt" in report.dropped and "optimizer.pt" in report.warnings[0]
    assert list(tree_in(out)) == ["model"]


@pytest.mark.parametrize("kind", ["", "-lora"])
def test_zero_gets_both_forms_of_fsdp(out, kind):
    source, whole, sharded = (saved(mode + kind) for mode in ("zero3", "full", "sharded"))
    report = reshard.convert(source, out, to="dcp", fsdp=2, verify=True)
    assert groups_of(out) == groups_of(whole)
    torch.testing.assert_close(state_of(out), state_of(whole), rtol=1e-3, atol=1e-7)
    assert load(out / WHOLE[0]).keys() == load(whole / WHOLE[0]).keys()
    parts = tree_in(out / FOLDERS[0]) | tree_in(out / FOLDERS[1])
    assert parts["model"].keys() == tree_in(sharded / FOLDERS[0])["model"].keys()
    assert comparable(parts["optimizer"]) == comparable(load(out / "optimizer.bin"))
    assert comparable(tree_in(out)) == comparable(parts)
    assert load(out / "scheduler.pt") == load(whole / "scheduler.pt")
    for name in ("trainer_state.json", *RNG_FILES):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert any("resume_from_checkpoint" in line for line in report.loading)


@pytest.mark.parametrize("deleted", [(), WHOLE, FOLDERS])
def test_either_form_is_a_whole_checkpoint(tmp_path, out, deleted):
    reshard.convert(saved("zero3"), out, to="dcp", fsdp=3)
    for name in deleted:
        shutil.rmtree(out / name) if name in FOLDERS else (out / name).unlink()
    assert len(reshard.verify(saved("zero3"), out).digests) == 105
    assert reshard.verify(saved("zero3"), out).ok
    assert not reshard.convert(out, tmp_path / "again", fsdp=2).dropped
    assert names_in(tmp_path / "again") - {".metadata"} == names_in(out) - {".metadata"}
    reshard.convert(saved("sharded"), out, overwrite=True)
    assert not {*WHOLE, ".metadata"} & names_in(out) and reshard.verify(saved("sharded"), out).ok


def test_damage_to_the_second_form_is_found(out):
    reshard.convert(saved("zero3"), out, to="dcp")
    (out / "optimizer.bin").write_bytes((out / "optimizer.bin").read_bytes()[:5000])
    assert "optimizer.bin" in reshard.verify(out).problems[0]


@pytest.mark.parametrize(
    ("source", "options", "form"),
    [
        ("zero3", {"like": saved("full")}, WHOLE),
        ("zero3", {"like": saved("sharded")}, FOLDERS),
        ("sharded", {"like": saved("full")}, WHOLE),
        ("full", {"fsdp": 4}, WHOLE),
        ("full", {"to": "dcp", "fsdp": 4}, WHOLE + FOLDERS),
        ("sharded", {"to": "dcp", "fsdp": 4}, FOLDERS),
        ("zero3", {"to": "dcp", "state": "model"}, ()),
    ],
)
def test_like_or_the_source_chooses_the_form(out, source, options, form):
    reshard.convert(saved(source), out, **options)
    assert names_in(out) & {*WHOLE, *FOLDERS} == set(form)
    assert ("scheduler.pt" in names_in(out)) == bool(form)
    assert reshard.verify(saved(source), out).ok


@pytest.mark.parametrize("options", [{"to": "dcp", "fsdp": 3}, ZERO3])
@pytest.mark.parametrize("case", ["zero3", "full", "sharded"])
def test_other_ranks_get_no_random_state_and_are_told_the_batch(out, case, options):
    report = reshard.convert(saved(case), out, **options)
    assert report.dropped.keys() >= RNG_FILES and not RNG_FILES & names_in(out)
    assert any("2 ranks x 6 samples" in note for note in report.notes)


def test_the_users_own_files_go_along(tmp_path, out):
    source = copy_of("zero3-lora", tmp_path)
    (source / "callback").mkdir()
    for name in ("tokenizer.json", "callback/state.json"):
        (source / name).write_text("{}")
    reshard.convert(source, out, to="dcp")
    assert tree_of(out).keys() >= {"tokenizer.json", "callback/state.json", "adapter_config.json"}


def test_one_group_of_deepspeed_becomes_the_trainers_two(out):
    report = reshard.convert(saved("zero2-own-optimizer"), out, to="dcp")
    assert [g["params"] for g in groups_of(out)] == [g["params"] for g in groups_of(saved("full"))]
    assert [group["weight_decay"] for group in groups_of(out)] == [0.3, 0.3]
    assert load(out / "scheduler.pt") == load(saved("full") / "scheduler.pt")
    assert not report.warnings and "lr_scheduler" not in report.dropped


def test_a_scheduler_of_deepspeeds_gives_its_step_with_a_warning(out):
    [warning] = reshard.convert(saved("zero3-own-scheduler"), out, to="dcp").warnings
    assert "lr_scheduler_type" in warning and load(out / "scheduler.pt")["last_epoch"] == 2
    assert [group["initial_lr"] for group in groups_of(out)] == [0.03, 0.03]


def test_like_gives_another_programs_state_what_the_trainer_needs(tmp_path, out):
    reshard.convert(saved("full"), tmp_path / "verl", to="verl", fsdp=2)
    assert "scheduler.pt" not in names_in(tmp_path / "verl")
    report = reshard.convert(tmp_path / "verl", out, like=saved("full"))
    state, real = (json.loads((folder / STATE).read_text()) for folder in (out, saved("full")))
    assert state.items() <= real.items() and "log_history" not in state
    assert state.keys() >= {"global_step", "train_batch_size", "save_steps", "stateful_callbacks"}
    assert load(out / "scheduler.pt")["last_epoch"] == 2 and "no scheduler" in report.warnings[0]
    assert_same(state_of(out), state_of(saved("full")))


@pytest.mark.parametrize("case", ["full", "sharded", "fsdp1", "full-lora", "sharded-lora"])
def test_fsdp_gets_the_groups_and_the_schedule_that_zero_has(out, case):
    real = saved("zero3-lora" if "lora" in case else "zero3")
    reshard.convert(saved(case), out, **ZERO3)
    first = "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt"
    ours, theirs = (torch.load(folder / first, weights_only=False) for folder in (out, real))
    assert [list(g.items()) for g in ours["param_shapes"]] == [
        list(g.items()) for g in theirs["param_shapes"]
    ]
    assert load(out / "scheduler.pt") == load(real / "scheduler.pt") == ours["lr_scheduler"]
    assert reshard.verify(saved(case), out).ok
    assert reshard.verify(saved(case), out, state="model").ok


def test_an_fp16_run_gets_deepspeeds_loss_scaler_in_the_place_of_torchs(tmp_path, out):
    source = copy_of("full", tmp_path)
    torch.save({"scale": 2.0}, source / "scaler.pt")
    assert "scaler.pt" in reshard.convert(source, out, **ZERO3).dropped
    saved_by_rank = out / "global_step2/zero_pp_rank_0_mp_rank_00_optim_states.pt"
    assert torch.load(saved_by_rank, weights_only=False)["optimizer_state_dict"][
        "dynamic_loss_scale"
    ]
    assert "scaler.pt" in reshard.convert(source, tmp_path / "fsdp", fsdp=3).files


def test_one_ranks_part_of_an_adapter_is_refused(tmp_path, out):
    source = copy_of("full-lora", tmp_path)
    part = load(saved("full-lora") / WHOLE[0]) | {"a.lora_A.weight": Namespace()}
    torch.save(part, source / WHOLE[0])  # Older releases saved a DTensor there.
    with pytest.raises(reshard.Error, match=r"first rank's part.*adapter_model\.safetensors"):
        reshard.convert(source, out)


def test_a_sharded_adapter_merges_under_pefts_names(out):
    reshard.merge(saved("sharded-lora"), out)
    assert stored(out).keys() == stored(saved("full-lora") / "adapter_model.safetensors").keys()
    assert reshard.verify(saved("sharded-lora"), out).ok


def test_the_adapters_own_file_takes_the_optimizer_along(out):
    reshard.convert(saved("full-lora") / "adapter_model.safetensors", out, to="dcp")
    assert_same(load(out / WHOLE[0]), load(saved("full-lora") / WHOLE[0]))
    assert_same(state_of(out), state_of(saved("full-lora")))


@pytest.mark.parametrize("options", [{"to": "torch"}, {"to": "megatron"}])
def test_one_gpus_folder_is_a_finished_model_unless_its_state_is_asked(tmp_path, out, options):
    assert "optimizer.pt" in reshard.convert(saved("plain"), out, **options).dropped
    assert not any("exp_avg" in name for name in reshard.verify(out).digests)
    asked = reshard.convert(saved("plain"), tmp_path / "all", state="all", **options)
    assert "optimizer.pt" not in asked.dropped
    assert any("exp_avg" in name for name in reshard.verify(tmp_path / "all").digests)


def test_a_sharded_adapter_keeps_its_names_in_plain_files_and_digests(tmp_path):
    source, file = saved("sharded-lora"), tmp_path / "state.pt"
    names = tree_in(source / FOLDERS[0])["model"].keys()
    reshard.convert(source, file)
    assert load(file)["model"].keys() == names <= reshard.verify(source).digests.keys()
    assert reshard.verify(source, file).ok


@pytest.mark.parametrize(
    ("case", "options", "stage"),
    [("full", {}, 3), ("sharded", {}, 3), ("full", {"zero": 1}, 1), ("zero2-own-optimizer", {}, 2)],
)
def test_fsdp_stands_for_zero_3(out, case, options, stage):
    report = reshard.convert(saved(case), out, to="deepspeed", fsdp=3, **options)
    assert any(f"at ZeRO {stage} with dp=3" in line for line in report.loading)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        *product([STATE], ['{"global_step": 2', "{}", '{"global_step": "2"}']),
        *product(["scheduler.pt", "rng_state_1.pth"], ["PK"]),
    ],
)
def test_a_file_that_the_trainer_could_not_load_is_copied_with_a_warning(tmp_path, out, file, text):
    source = copy_of("full", tmp_path)
    (source / file).write_text(text)
    report = reshard.convert(source, out, fsdp=2)
    [warning] = report.warnings
    assert "will not resume" in warning and file in warning and (out / file).read_text() == text
    assert not any("resume_from_checkpoint" in line for line in report.loading)


@pytest.mark.parametrize(("case", "to"), [("full", "deepspeed"), ("zero3", "dcp")])
def test_a_missing_state_is_warned_of(tmp_path, out, case, to):
    source = copy_of(case, tmp_path)
    (source / STATE).unlink()
    report = reshard.convert(source, out, to=to)
    assert f"{STATE} is missing" in report.warnings[0] and STATE not in names_in(out)
    assert not any("resume_from_checkpoint" in line for line in report.loading)
    assert load(out / "scheduler.pt") == load(source / "scheduler.pt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_edited_state_becomes_the_utf8_that_the_trainer_reads(tmp_path, out, encoding):
    source = copy_of("full", tmp_path)
    text = (source / STATE).read_text()
    (source / STATE).write_text(text, encoding)
    reshard.convert(source, out, fsdp=3)
    assert json.loads((out / STATE).read_text("utf-8")) == json.loads(text)


def test_a_best_checkpoint_that_the_new_run_cannot_load_is_warned_of(tmp_path, out):
    source = copy_of("full", tmp_path)
    state = json.loads((source / STATE).read_text())
    (source / STATE).write_text(json.dumps(state | {"best_model_checkpoint": "run/checkpoint-1"}))
    assert "run/checkpoint-1" in reshard.convert(source, out, **ZERO3).warnings[0]
    assert not reshard.convert(source, tmp_path / "fsdp", fsdp=3).warnings


def test_deepspeeds_state_without_its_marker_is_pointed_to(tmp_path, out):
    source = copy_of("zero3", tmp_path)
    (source / "latest").unlink()
    with pytest.raises(reshard.Error, match=r"latest is missing.*pass \S+/global_step2\."):
        reshard.convert(source, out, to="dcp", state="all")
    assert "latest is missing" in reshard.convert(source, tmp_path / "bare", to="dcp").warnings[0]
    reshard.convert(source / "global_step2", out, to="dcp")
    assert names_in(out) >= {*WHOLE, STATE, "scheduler.pt"}


def test_an_optimizer_without_its_weights_is_nothing_to_resume_from(tmp_path, out):
    source = copy_of("sharded", tmp_path)
    shutil.rmtree(source / FOLDERS[0])
    assert not any("resume" in line for line in reshard.convert(source, out, fsdp=3).loading)


def test_like_tells_that_the_script_lacks_deepspeeds_scheduler(out):
    source = saved("zero3-own-scheduler")
    report = reshard.convert(source, out, to="deepspeed", like=saved("zero3"))
    assert any("lr_scheduler_type" in warning for warning in report.warnings)


@pytest.mark.framework
def test_the_real_trainer_goes_on_in_both_directions(tmp_path):
    reshard.convert(saved("zero3"), tmp_path / "for-full", to="dcp", fsdp=3)
    reshard.convert(saved("full"), tmp_path / "for-zero3", **ZERO3 | {"fsdp": 1})
    ranks = {"full": 3, "zero3": 1}
    jobs = [{"name": m, "mode": m, "ranks": n, "resume": f"for-{m}"} for m, n in ranks.items()]
    assert list(run_jobs(tmp_path, jobs).values()) == ["ok full", "ok zero3"]
    assert_goes_on(tmp_path / "full", RUNS / "zero3", within=1e-5)
    assert_goes_on(tmp_path / "zero3", RUNS / "full", within=1e-5)


def test_deepspeeds_state_that_stays_beside_new_files_is_warned_of(out):
    shutil.copytree(RUNS / "zero3/checkpoint-2", out)
    report = reshard.convert(RUNS / "full/checkpoint-2", out, fsdp=2, overwrite=True)
    assert any(f"That is still {out}/global_step2" in warning for warning in report.warnings)
