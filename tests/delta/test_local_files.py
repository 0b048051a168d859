"""`delta apply` changes only the files that it made, and takes no other folder for its own."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support import dcp
from tests.support.corpus import checkpoint
from tests.support.crashes import at_move_to, contents_of, killed
from tests.support.tensors import assert_same

NAMES = [f"layers.{number}.weight" for number in range(24)]
TEMPLATE = "additional_chat_templates/tools.jinja"
SECOND_SHARD = "model-00002-of-00002.safetensors"


def weights(version):
    return {name: torch.arange(8.0) + 10 * n + version / 4 for n, name in enumerate(NAMES)}


def write_model(tensors, folder):
    """In two shards, under the names that the base has."""
    save_file(tensors, whole := folder.parent / "whole.safetensors")
    reshard.merge(whole, folder, max_shard_size=400)
    whole.unlink()
    (folder / "config.json").write_text('{"name": "base"}')
    return folder


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Run:
    def __init__(self, folder):
        self.folder, self.stream, self.local = folder, folder / "stream", folder / "local"
        self.base = write_model(weights(0), folder / "base")
        for version in (1, 2):
            new = write_model(weights(version), folder / f"v{version}")
            reshard.create_delta(self.base if version == 1 else folder / "v1", new, self.stream)

    def go_to(self, version):
        report = reshard.apply_delta(self.base, self.stream, self.local, version=version)
        assert_same(self.local, weights(version))
        return " ".join(report.warnings)

    def refusal(self, version=None):
        """The message, if nothing changes but the records."""

        def contents():
            return {n: c for n, c in contents_of(self.folder).items() if ".weight_sync" not in n}

        before = contents()
        with pytest.raises(reshard.Error) as error:
            reshard.apply_delta(self.base, self.stream, self.local, version=version)
        assert contents() == before
        return str(error.value)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize("is_there_first", [True, False])
@pytest.mark.parametrize(
    "name", ["value_head.safetensors", "ema.safetensors.index.json", "adapter_model.safetensors"]
)
def test_other_files_stay(run, name, is_there_first):
    if not is_there_first:
        run.go_to(0)
    put(run.local / name, "mine")
    for version in (1, 2, 0):
        run.go_to(version)
        assert (run.local / name).read_text() == "mine"


def test_a_head_that_came_from_the_base_and_was_then_trained(run):
    save_file({"head": torch.zeros(2)}, run.base / "value_head.safetensors")
    run.go_to(1)
    save_file({"head": torch.ones(2)}, run.local / "value_head.safetensors")
    assert "was edited" in run.go_to(0)
    assert_same(run.local / "value_head.safetensors", {"head": torch.ones(2)})


def test_an_edited_side_file_stays_until_it_is_removed(run):
    run.go_to(1)
    put(run.local / "config.json", "mine")
    assert run.go_to(2) == ""
    for version in (1, 0):
        assert "config.json was edited" in run.go_to(version)
        assert (run.local / "config.json").read_text() == "mine"
    (run.local / "config.json").unlink()
    run.go_to(2)
    assert (run.local / "config.json").read_text() == '{"name": "base"}'


@pytest.mark.parametrize("case", ["hf-bin-tied", "dcp-fsdp2-tp2", "megatron-dist-llama-tp2pp2"])
@pytest.mark.parametrize("was_a_copy", [False, True])
def test_a_checkpoint_of_another_form(run, case, was_a_copy):
    if was_a_copy:
        run.go_to(1)
        for file in run.local.glob("model*"):
            file.unlink()
    shutil.copytree(checkpoint(case), run.local, dirs_exist_ok=True)
    assert "holds another checkpoint" in run.refusal()


def test_the_config_of_a_model_that_reshard_cannot_read(run):
    put(run.local / "model.gguf", "mine")
    put(run.local / "config.json", "mine")
    assert "its own config.json" in run.refusal()


def refuse_a_wrong_base(run):
    wrong = write_model(weights(7), run.folder / "wrong")
    with pytest.raises(reshard.Error, match="another run's"):
        reshard.apply_delta(wrong, run.stream, run.local)


def apply_and_clear(run):
    run.go_to(1)
    for file in run.local.glob("[!.]*"):
        file.unlink()


@pytest.mark.parametrize("earlier", [refuse_a_wrong_base, apply_and_clear])
@pytest.mark.parametrize("trained", [24, 5])
def test_a_model_put_where_an_earlier_call_left_its_records(run, earlier, trained):
    earlier(run)
    mine = write_model(weights(1) | {n: torch.ones(8) for n in NAMES[:trained]}, run.folder / "my")
    shutil.copytree(mine, run.local, dirs_exist_ok=True)
    assert "holds another checkpoint" in run.refusal()


def test_a_shard_that_another_file_has_replaced(run):
    run.go_to(1)
    tensors = load_file(run.local / SECOND_SHARD)
    save_file(tensors | {min(tensors): torch.ones(8)}, run.folder / "mine")
    (run.folder / "mine").rename(run.local / SECOND_SHARD)
    assert "holds another checkpoint" in run.refusal()


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 40)])
@pytest.mark.parametrize("name", [SECOND_SHARD, "model.safetensors.index.json"])
def test_a_damaged_copy_is_still_made_anew(run, name, damage):
    run.go_to(1)
    damage(run.local / name)
    assert "made anew" in run.go_to(2)


@pytest.mark.parametrize("length", [0, 500, None])
def test_a_copy_of_the_base_that_another_receiver_began(run, length):
    shutil.copytree(run.base, run.local)
    put(run.local / ".weight_sync/lock", "")
    (run.local / SECOND_SHARD).write_bytes((run.base / SECOND_SHARD).read_bytes()[:length])
    run.go_to(2)


@pytest.mark.parametrize("start", [None, 1])
def test_the_staged_files_are_removed_after_a_crash(run, monkeypatch, start):
    if start:
        run.go_to(start)
    assert killed(monkeypatch, lambda: run.go_to(2), at_move_to(SECOND_SHARD))
    shutil.rmtree(run.local / ".weight_sync/staging")
    run.go_to(2)


def test_after_a_crash_a_head_does_not_pass_for_the_model(run, monkeypatch):
    run.go_to(1)
    save_file({"head": torch.ones(2)}, run.local / "value_head.safetensors")
    assert killed(monkeypatch, lambda: run.go_to(0), at_move_to("model-00001-of-00002.safetensors"))
    with pytest.raises(reshard.Error, match="has not finished"):
        reshard.open(run.local)


@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("through", ["local", "between"])
def test_a_base_of_links_to_local(run, through, version):
    run.base.rename(run.local)
    for folder, target in (("between", "local"), ("base", through)):
        (run.folder / folder).mkdir()
        for name in os.listdir(run.local):
            (run.folder / folder / name).symlink_to(f"../{target}/{name}")
    assert "part of the source" in run.refusal(version)


def test_a_local_of_links_to_the_base(run):
    put(run.base / TEMPLATE, "tools")
    before = contents_of(run.base)
    run.local.mkdir()
    for name in os.listdir(run.base):
        (run.local / name).symlink_to(run.base / name)
    run.go_to(2)
    assert contents_of(run.base) == before
    assert (run.local / TEMPLATE).read_text() == "tools"


def test_the_folder_above_the_stream(run):
    run.stream = run.folder
    assert "has no versions" in run.refusal()


def test_a_folder_further_above_the_stream(run):
    (run.folder / "far/away").mkdir(parents=True)
    run.stream.rename(run.folder / "far/away/stream")
    [warning] = reshard.apply_delta(run.base, run.folder / "far", run.local).warnings
    assert "no versions" in warning


def test_a_stream_that_is_still_empty_gives_the_base(run):
    (run.folder / "empty").mkdir()
    assert reshard.apply_delta(run.base, run.folder / "empty", run.local).warnings == ()
    assert_same(run.local, weights(0))


@pytest.mark.parametrize("name", [TEMPLATE, "tokenizers/fast/vocab.json"])
@pytest.mark.parametrize("is_there_first", [True, False])
def test_subfolders_of_the_base(run, name, is_there_first):
    if not is_there_first:
        run.go_to(1)
    put(run.base / name, "text")
    put(run.base / ".git/HEAD", "main")
    for version in (2, 0):
        run.go_to(version)
        assert (run.local / name).read_text() == "text"
    assert not (run.local / ".git").exists()


def test_a_checkpoint_within_the_base_is_named(run):
    dcp.save(weights(0), run.base / "trainer")
    assert "does not get trainer/" in run.go_to(2)


def test_local_and_stream_within_the_base(run):
    run.stream, run.local = run.stream.rename(run.base / "stream"), run.base / "local"
    for version in (2, 1):
        assert run.go_to(version) == ""
    assert [path.name for path in run.local.iterdir() if path.is_dir()] == [".weight_sync"]


@pytest.mark.parametrize("case", [None, "dcp-fsdp2-tp2", "deepspeed-zero1-bf16"])
def test_no_version_is_added_to_a_checkpoints_folder(cli, run, case):
    folder = shutil.copytree(checkpoint(case), run.folder / "other") if case else run.base
    before = contents_of(folder)
    result = cli("delta", "create", run.base, run.folder / "v1", folder, status=1)
    assert "a folder of its own" in result.stderr
    assert contents_of(folder) == before


def test_a_copy_with_new_mtimes_is_not_taken_for_edited(run):
    run.go_to(1)
    os.utime(run.local / "config.json", (1, 1))
    (run.base / "config.json").write_text('{"name": "newer"}')
    assert not run.go_to(0)
    assert (run.local / "config.json").read_text() == '{"name": "newer"}'


def test_a_head_only_fine_tune_that_is_copied_over_the_files(run):
    run.go_to(1)
    mine = write_model(weights(1) | {NAMES[-1]: torch.zeros(8)}, run.folder / "mine")
    for path in mine.iterdir():
        shutil.copyfile(path, run.local / path.name)
    assert "holds another checkpoint" in run.refusal()


def test_a_local_that_holds_one_torch_file(run):
    run.local.mkdir()
    torch.save(weights(7), run.local / "model.pt")
    assert "holds another checkpoint" in run.refusal()


def test_the_logs_of_a_running_trainer_stay_behind(run):
    put(run.base / "runs/today/events.out", "")
    assert "runs/" in run.go_to(1)
    assert not (run.local / "runs").exists()


@pytest.mark.parametrize("step", ["step-1", "global_step_1/actor"])
def test_a_run_without_a_marker_is_no_stream(run, step):
    dcp.save({"model": weights(1)}, run.folder / "run" / step)
    with pytest.raises(reshard.Error, match="folder of its own"):
        reshard.create_delta(run.base, run.folder / "v1", run.folder / "run")


def test_an_edit_of_another_bases_config_is_neither_lost_nor_kept(run):
    run.go_to(1)
    put(run.local / "config.json", '{"name": "mine"}')
    put(run.base / "config.json", '{"name": "another model"}')
    assert "has its own config.json" in run.refusal(version=0)
