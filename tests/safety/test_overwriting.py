"""--overwrite deletes the one checkpoint that it replaces, all of it, and nothing else."""

import json
import os
import shutil
import stat

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import dcp
from tests.support.corpus import CORPUS, cases_in, checkpoint, copy_of, truth
from tests.support.crashes import at_move_to, contents_of, killed, killed_at_every_call
from tests.support.tensors import assert_same, stored

LLAMA, ZERO, LEGACY = "hf-safetensors", "deepspeed-zero1-bf16", "megatron-legacy-llama-tp2pp2"
TRACKER = "latest_checkpointed_iteration.txt"
WEIGHTS = {"a.weight": torch.arange(12.0).view(4, 3), "b.weight": torch.ones(4)}


@pytest.fixture
def model(tmp_path):
    save_file(WEIGHTS, tmp_path / "new.safetensors")
    return tmp_path / "new.safetensors"


def copied(case, folder):
    return shutil.copytree(checkpoint(case), folder)


def step_of(case):
    [step] = (path for path in checkpoint(case).iterdir() if path.is_dir())
    return step


def run_of(case, folder, steps, marker):
    """The marker names the last step."""
    for name in steps:
        shutil.copytree(step_of(case), folder / name)
    (folder / marker).write_text(steps[-1])
    return folder


def refusal(cli, watched, *command):
    """The message of a command that fails alike as a dry run, and changes nothing."""
    before = contents_of(watched)
    cli(*command, "--dry-run", status=1)
    message = cli(*command, status=1).stderr
    assert contents_of(watched) == before
    return message


def assert_holds(folder, weights):
    assert_same(dict(reshard.open(folder).full()), weights)


@pytest.mark.parametrize("flags", [["--overwrite"], []], ids=["overwrite", "plain"])
@pytest.mark.parametrize(
    "steps", [("step_1000", "step_2000"), ("best", "last"), ("global_step1", "global_step2")]
)
def test_a_zero_run_would_hide_the_merged_model(cli, tmp_path, model, steps, flags):
    run = run_of(ZERO, tmp_path / "run", steps, "latest")
    assert "would go on reading" in refusal(cli, run, "merge", model, run, *flags)


@pytest.mark.parametrize(
    ("case", "marker"), [(LEGACY, TRACKER), ("deepspeed-universal", "latest_universal")]
)
def test_steps_stay_whatever_they_are_called(cli, tmp_path, model, case, marker):
    run = run_of(case, tmp_path / "run", ("warm", "release"), marker)
    before = contents_of(run)
    cli("convert", model, run, "--to", "dcp", "--overwrite")
    assert before.items() <= contents_of(run).items()
    assert_holds(run, WEIGHTS)


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_release_is_replaced_and_the_trained_step_stays(cli, tmp_path, to):
    run = copied(LEGACY, tmp_path / "run")
    shutil.copytree(step_of(LEGACY), run / "release")
    cli("convert", checkpoint(LLAMA), tmp_path / "alone", "--to", to)
    cli("convert", checkpoint(LLAMA), run, "--to", to, "--overwrite")
    assert contents_of(run) == contents_of(checkpoint(LEGACY)) | contents_of(tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize("source_changes", [False, True], ids=["resumed", "afresh"])
@pytest.mark.parametrize("to", ["megatron-legacy", "hf"])
def test_after_a_crash_the_trained_step_does_not_pass_for_the_only_checkpoint(
    tmp_path, monkeypatch, to, source_changes
):
    source, run = copied(LLAMA, tmp_path / "source"), tmp_path / "run"
    reshard.convert(source, tmp_path / "earlier", to=to)
    step = contents_of(step_of(LEGACY))

    def prepare():
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(tmp_path / "earlier", run)
        shutil.copytree(checkpoint(LEGACY), run, dirs_exist_ok=True)

    def job():
        reshard.convert(source, run, to=to, overwrite=True, workers=1)

    for _ in killed_at_every_call(monkeypatch, prepare, job):
        if source_changes:
            (source / "config.json").touch()
        job()
        assert contents_of(run / "iter_0000001") == step


def second_paddle_save(folder):
    copied("paddle-two-ids", folder)


def both_hugging_face_forms(folder):
    shutil.copy(truth(LLAMA), copied("hf-bin-tied", folder) / "model.safetensors")


def export_beside_shards(folder):
    shutil.copy(truth(LLAMA), copied("dcp-fsdp2-tp2", folder) / "model.safetensors")


def adapter_beside_its_base(folder):
    save_file(WEIGHTS, copied(LLAMA, folder) / "adapter_model.safetensors")


def torch_file_beside_shards(folder):
    torch.save(WEIGHTS, copied("dcp-fsdp2-tp2", folder) / "model.pt")


@pytest.mark.parametrize(
    "fill",
    [
        second_paddle_save,
        both_hugging_face_forms,
        export_beside_shards,
        adapter_beside_its_base,
        torch_file_beside_shards,
    ],
)
def test_two_saves_in_one_folder(cli, tmp_path, model, fill):
    fill(out := tmp_path / "out")
    command = "convert", model, out, "--to", "torch", "--overwrite"
    assert "holds 2 checkpoints" in refusal(cli, out, *command)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (LLAMA, "model.pt"),
        (LLAMA, "model-00001-of-00077.safetensors"),
        ("dcp-fsdp2-tp2", "pytorch_model-00001-of-00002.bin"),
        ("dcp-fsdp2-tp2", "__9_0.distcp"),
        (LEGACY, "model.pt"),
    ],
)
def test_a_name_alone_does_not_make_a_file_part_of_the_checkpoint(cli, tmp_path, model, case, name):
    out = copied(case, tmp_path / "out")
    torch.save({"mine": torch.ones(1)}, out / name)
    mine = (out / name).read_bytes()
    report = cli("convert", model, out, "--to", "dcp", "--overwrite", "--json").json
    assert contents_of(out).keys() - report["files"].keys() - {name} <= {
        "config.json",
        "generation_config.json",
    }
    assert (out / name).read_bytes() == mine
    assert any(name in warning for warning in report["warnings"])
    assert_holds(out, WEIGHTS)


@pytest.mark.parametrize(
    ("case", "linked"),
    [
        (LEGACY, "iter_0000001"),
        (LEGACY, "iter_0000001/mp_rank_00_000"),
        (ZERO, "global_step2"),
        ("dcp-accelerate", "optimizer_0"),
    ],
)
def test_only_the_link_to_a_folder_goes(cli, tmp_path, model, case, linked):
    out = copied(case, tmp_path / "out")
    (out / linked).rename(tmp_path / "elsewhere")
    (out / linked).symlink_to(tmp_path / "elsewhere")
    before = contents_of(tmp_path / "elsewhere")
    cli("merge", model, out, "--overwrite")
    assert contents_of(tmp_path / "elsewhere") == before
    assert os.listdir(out) == ["model.safetensors"]


@pytest.mark.parametrize(
    ("to", "linked"), [("megatron", "release"), ("verl", "huggingface"), ("hf", ".reshard-staging")]
)
def test_nothing_is_written_through_a_link(cli, tmp_path, to, linked):
    cli("convert", checkpoint(LLAMA), tmp_path / "other", "--to", "megatron")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / linked).symlink_to("../other/release")
    before = contents_of(tmp_path)
    command = "convert", checkpoint(LLAMA), tmp_path / "out", "--to", to, "--overwrite"
    assert "is a link" in cli(*command, status=1).stderr
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("case", cases_in())
def test_every_real_checkpoint_goes_whole_as_the_dry_run_says(cli, tmp_path, model, case):
    out = copy_of(case, tmp_path)
    before, command = contents_of(out), ("merge", model, out, "--overwrite", "--json")
    if case == "paddle-two-ids":
        refusal(cli, out, *command)
        return
    announced = cli(*command, "--dry-run").json["replaced"]
    assert contents_of(out) == before
    assert cli(*command).json["replaced"] == announced
    after = contents_of(out)
    assert sorted(announced) == sorted(name for name in before if before[name] != after.get(name))
    left = after.keys() - {"model.safetensors"}
    assert all(name.endswith(("config.json", ".py")) for name in left), left
    assert_holds(out, WEIGHTS)


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "merges.txt", "chat_template.jinja", "generation_config.json"]
)
def test_a_side_file_of_the_old_model_is_named(cli, tmp_path, name):
    old, new = (copied(LLAMA, tmp_path / which) for which in ("old", "new"))
    (old / name).write_text("{}")
    (new / "generation_config.json").unlink()
    (new / "tokenizer.model").write_text("new")
    cli("merge", old, tmp_path / "out")
    assert f"{name} stays as it was" in cli("merge", new, tmp_path / "out", "--overwrite").stderr


@pytest.mark.parametrize("next_format", ["hf", "dcp"])
@pytest.mark.parametrize("case", [LEGACY, "megatron-dist-llama-tp2pp2", ZERO])
def test_a_step_that_has_lost_its_marker_in_a_crash_still_goes(
    cli, tmp_path, monkeypatch, model, case, next_format
):
    out = copied(case, tmp_path / "out")
    assert killed(
        monkeypatch,
        lambda: reshard.convert(model, out, to="hf", overwrite=True),
        lambda count, call, arguments: call == "unlink" and step_of(case).name in arguments[0],
    )
    old = [name for name in contents_of(out) if not name.startswith(".")]
    command = "convert", model, out, "--to", next_format, "--overwrite", "--json"
    assert sorted(cli(*command, "--dry-run").json["replaced"]) == sorted(old)
    report = cli(*command).json
    assert sorted(report["replaced"]) == sorted(old)
    assert sorted(os.listdir(out)) == sorted(report["files"])


@pytest.mark.parametrize(
    ("options", "unmoved"),
    [
        ({"to": "megatron-legacy", "pp": 2}, "mp_rank_00_001/model_optim_rng.pt"),
        ({"to": "megatron-legacy", "tp": 2}, "mp_rank_01/model_optim_rng.pt"),
        ({"to": "vllm", "tp": 2}, "model-rank-0-part-0.safetensors"),
    ],
    ids=["stages", "halves", "vllm"],
)
def test_a_crash_between_two_rank_files_is_visible(cli, tmp_path, monkeypatch, options, unmoved):
    new, out = tmp_path / "new", tmp_path / "out"
    new.mkdir()
    shutil.copy(checkpoint(LLAMA) / "config.json", new)
    save_file({k: v + 1 for k, v in stored(checkpoint(LLAMA)).items()}, new / "model.safetensors")
    reshard.convert(checkpoint(LLAMA), out, **options)

    def job():
        reshard.convert(new, out, overwrite=True, **options)

    assert killed(monkeypatch, job, at_move_to(unmoved))
    for path in (out, *out.glob("release")):
        assert "has not finished" in cli("verify", path, status=1).stdout
    job()
    cli("verify", out, new)


@pytest.mark.parametrize("is_marked", [False, True])
def test_after_a_crash_a_step_does_not_pass_for_the_model_beside_it(
    cli, tmp_path, monkeypatch, model, is_marked
):
    out = copied(LEGACY, tmp_path / "out")
    shutil.copytree(checkpoint(LLAMA), out, dirs_exist_ok=True)
    if not is_marked:
        (out / TRACKER).unlink()
    the_move = at_move_to("model.safetensors")
    assert killed(monkeypatch, lambda: reshard.merge(model, out, overwrite=True), the_move)
    assert "has not finished" in cli("inspect", out, status=1).stderr
    cli("verify", out / "iter_0000001")


@pytest.mark.parametrize(
    "earlier",
    [("merge", "merged.pt"), ("merge", "merged.pdparams"), ("convert", "mg", "--to", "megatron")],
    ids=lambda earlier: earlier[1],
)
def test_earlier_results_inside_the_source_are_not_copied(cli, tmp_path, earlier):
    source = tmp_path / "source"
    cli("convert", checkpoint(LLAMA), source, "--to", "dcp")
    torch.save({"step": 3}, source / "dataloader.pt")
    cli("convert", source, tmp_path / "expected", "--fsdp", 2)
    cli(earlier[0], source, source / earlier[1], *earlier[2:])
    cli("convert", source, source / "two", "--fsdp", 2)
    assert contents_of(source / "two") == contents_of(tmp_path / "expected")
    assert (source / "two/dataloader.pt").exists()


@pytest.mark.parametrize(("name", "mode"), [("run.sh", 0o755), ("tokenizer.json", 0o400)])
def test_side_files_keep_their_permissions(cli, tmp_path, name, mode):
    source = copied(LLAMA, tmp_path / "source")
    (source / name).write_text("{}")
    (source / name).chmod(mode)
    cli("convert", source, tmp_path / "out")
    assert stat.S_IMODE((tmp_path / "out" / name).stat().st_mode) == mode


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (LLAMA, "model.safetensors"),
        ("hf-bin-tied", "model.safetensors"),
        ("hf-bin-tied", "pytorch_model.bin"),
    ],
)
def test_one_file_may_not_hide_the_model_beside_it(cli, tmp_path, case, name):
    source = copied(case, tmp_path / "m")
    assert "would hide" in refusal(
        cli, source, "merge", source, source / name, "--include", "*.0.*"
    )
    cli("merge", source, source / f"part-{name}", "--include", "*.0.*")


def test_one_file_may_not_replace_a_shard_of_another_model(cli, tmp_path, model):
    shard = min(copied(LLAMA, tmp_path / "m").glob("*.safetensors"))
    assert "is a part of" in refusal(cli, tmp_path, "merge", model, shard, "--overwrite")


@pytest.mark.parametrize(
    ("flag", "text"), [("--rules", "a.weight -> c.weight\n"), ("--config", '{"a": 1}')]
)
def test_the_destination_is_a_file_of_the_command(cli, tmp_path, model, flag, text):
    (given := tmp_path / "given.bin").write_text(text)
    command = "merge", model, given, flag, given, "--overwrite"
    assert "part of the source" in refusal(cli, tmp_path, *command)


def test_the_destination_is_the_middle_of_a_chain_of_links(cli, tmp_path, model):
    (middle := tmp_path / "middle.safetensors").symlink_to(model.name)
    (first := tmp_path / "first.safetensors").symlink_to(middle.name)
    command = "merge", first, middle, "--include", "a.*", "--overwrite"
    assert "part of the source" in refusal(cli, tmp_path, *command)


def test_the_destination_is_a_folder_of_links_that_the_source_goes_through(cli, tmp_path):
    data = dcp.save(WEIGHTS, tmp_path / "data")
    for folder, target in (("middle", "data"), ("first", "middle")):
        (tmp_path / folder).mkdir()
        for name in os.listdir(data):
            (tmp_path / folder / name).symlink_to(f"../{target}/{name}")
    command = "merge", tmp_path / "first", tmp_path / "middle", "--overwrite"
    assert "part of the source" in refusal(cli, tmp_path, *command)


@pytest.mark.parametrize(
    "name", ["a\ud800.weight", "a" * 300, "a\0.weight"], ids=["surrogate", "long", "nul"]
)
def test_a_tensor_whose_name_no_file_can_have(cli, tmp_path, name):
    header = json.dumps({name: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    source = tmp_path / "in.safetensors"
    source.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    refusal(cli, tmp_path, "convert", source, tmp_path / "out", "--to", "deepspeed-universal")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "other", ["step_1000/model.pt", "best/last.ckpt", "checkpoint-1/model.safetensors", "old/1/2"]
)
def test_a_step_of_another_kind_makes_a_folder_a_run(cli, tmp_path, model, other):
    run = run_of(ZERO, tmp_path / "run", ["step_2000"], "latest")
    (run / other).parent.mkdir(parents=True)
    if other.endswith(".safetensors"):
        save_file(WEIGHTS, run / other)
    elif "." in other:
        torch.save(WEIGHTS, run / other)
    else:
        shutil.copytree(step_of(ZERO), run / other)
    assert "move that away" in refusal(cli, run, "merge", model, run, "--overwrite")


def test_a_torch_file_among_others_is_no_checkpoint_of_the_folder(cli, tmp_path, model):
    (folder := tmp_path / "out").mkdir()
    for name in ("model.pt", "best.pt"):
        torch.save(WEIGHTS, folder / name)
    before = contents_of(folder)
    cli("merge", model, folder, "--overwrite")
    assert before.items() <= contents_of(folder).items()


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_result_that_hides_a_run_says_so(cli, tmp_path, model, name):
    run = run_of(LEGACY, tmp_path / "run", ["iter_0000001", "release"], TRACKER)
    assert "no longer as the step" in cli("merge", model, run / name).stderr


@pytest.mark.parametrize("has_marker", [True, False])
def test_a_merge_into_its_own_run_goes_on_after_a_crash(tmp_path, monkeypatch, has_marker):
    run = copied(LEGACY, tmp_path / "run")
    if not has_marker:
        (run / TRACKER).unlink()
    options = {"config": CORPUS / LEGACY, "max_shard_size": "30kB"}
    assert killed(monkeypatch, lambda: reshard.merge(run, run, **options), at_move_to("index.json"))
    assert reshard.verify(run).ok
    reshard.merge(run, run, **options)
    assert_same(run, truth(LEGACY))


def test_safetensors_beside_the_same_model_in_torch_files(cli, tmp_path):
    folder = copied("hf-bin-tied", tmp_path / "model")
    command = "merge", folder, folder / "model.safetensors"
    assert "would hide" in refusal(cli, folder, *command, "--include", "*norm*")
    assert "the same weights" in cli(*command).stderr
    assert reshard.verify(checkpoint("hf-bin-tied"), folder).ok


def test_a_universal_checkpoint_for_the_run_that_will_resume_from_it(cli, tmp_path):
    run = run_of(ZERO, tmp_path / "run", ["step_1", "step_2"], "latest")
    before = contents_of(run)
    assert "would go on reading" in cli("convert", checkpoint(ZERO), run).stderr
    assert before.items() <= contents_of(run).items()
    assert (run / "latest_universal").exists()


def test_a_tokenizer_that_has_outlived_its_weights(cli, tmp_path):
    folder = copied(LLAMA, tmp_path / "out")
    (folder / "tokenizer.json").write_text("{}")
    for path in folder.glob("model*"):
        path.unlink()
    assert "tokenizer.json stays" in cli("merge", checkpoint(LLAMA), folder, "--overwrite").stderr


def test_a_write_protected_step_is_refused_before_anything_goes(cli, tmp_path, model, monkeypatch):
    run, access = copied(LEGACY, tmp_path / "run"), os.access
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode: access(path, mode) and not (mode & os.W_OK and "mp_" in path),
    )
    assert "write-protected" in refusal(cli, run, "merge", model, run, "--overwrite")
