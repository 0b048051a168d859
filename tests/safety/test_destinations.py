"""Destinations that exist in practice."""

import os

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support.corpus import checkpoint, copy_of, truth
from tests.support.mounts import LACKS, without
from tests.support.processes import python
from tests.support.tensors import assert_same, tree_of

CASE = "dcp-fsdp2-adam-uneven"


@pytest.mark.slow
@pytest.mark.parametrize("lacks", [*([lack] for lack in LACKS), list(LACKS)], ids=" ".join)
@pytest.mark.parametrize("options", [{"fsdp": 3}, {"to": "deepspeed-universal"}, {"to": "hf"}])
def test_mounts_that_lack_calls(tmp_path, monkeypatch, lacks, options):
    reshard.convert(checkpoint(CASE), tmp_path / "expected", **options)
    without(monkeypatch, *lacks)
    reshard.convert(checkpoint(CASE), tmp_path / "out", verify=True, max_memory="16KiB", **options)
    assert tree_of(tmp_path / "out") == tree_of(tmp_path / "expected")
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(tmp_path / "expected"))


def test_without_rename_the_old_files_cannot_be_replaced(cli, tmp_path, monkeypatch):
    cli("merge", truth(CASE), tmp_path)
    before = tree_of(tmp_path)
    without(monkeypatch, "rename")
    assert (
        "no rename"
        in cli(
            "merge", truth("dcp-lora"), tmp_path, "--overwrite", "--names", "keep", status=1
        ).stderr
    )
    assert tree_of(tmp_path) == before


@pytest.mark.parametrize(
    "old",
    ["dcp", "paddle", "verl", "hf", "megatron", "megatron-legacy", "vllm", "deepspeed-universal"],
)
def test_overwriting_leaves_no_stale_shard_and_keeps_other_files(cli, tmp_path, old):
    layout = (
        ("--tp", 2)
        if old in ("megatron", "megatron-legacy", "vllm")
        else ("--max-shard-size", "9kB")
    )
    cli("convert", checkpoint("hf-safetensors"), tmp_path, "--to", old, *layout)
    for name in ("notes.txt", "mine/model.safetensors", "mine.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    mine = {name for name, content in tree_of(tmp_path).items() if content == b"mine"}
    assert "--overwrite" in cli("convert", checkpoint(CASE), tmp_path, status=1).stderr
    report = cli("convert", checkpoint(CASE), tmp_path, "--overwrite", "--json").json
    left = tree_of(tmp_path).keys() - report["files"].keys()
    assert {name for name in left if not name.endswith("config.json")} == mine


def test_inside_the_source_but_not_over_it(cli, tmp_path):
    source = copy_of(CASE, tmp_path)
    before = tree_of(source)
    cli("convert", source, source / "two", "--fsdp", 2)
    assert "part of the source" in cli("convert", source, source, "--overwrite", status=1).stderr
    assert {
        name: content for name, content in tree_of(source).items() if name[:4] != "two/"
    } == before


def test_a_mount_point_is_never_renamed(cli, tmp_path):
    (tmp_path / "mount").mkdir()
    inode = (tmp_path / "mount").stat().st_ino
    cli("merge", checkpoint(CASE), tmp_path / "mount")
    assert (tmp_path / "mount").stat().st_ino == inode
    assert os.listdir(tmp_path) == ["mount"]


def test_too_little_space(cli, tmp_path, monkeypatch):
    ten_blocks_of_100_bytes = os.statvfs_result((4096, 100, 10**7, 10**6, 10, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: ten_blocks_of_100_bytes)
    assert "disk space" in cli("merge", checkpoint(CASE), tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_thousands_of_rank_files_with_256_descriptors(tmp_path):
    tensors = {"w.weight": torch.rand(2100, 8)}
    save_file(tensors, tmp_path / "in.safetensors")
    script = """
import os, resource, sys, reshard
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
os.chdir(sys.argv[1])
reshard.convert("in.safetensors", "ranks", to="dcp", fsdp=2100, workers=16)
reshard.convert("ranks", "again", to="paddle", fsdp=1100, workers=16, verify=True)
reshard.merge("again", "out")
"""
    python("-c", script, tmp_path)
    assert_same(tmp_path / "out", tensors)


def test_verify_withholds_what_the_disk_spoiled(cli, tmp_path, monkeypatch):
    write = os.pwritev

    def spoiling(descriptor, buffers, offset):
        content = bytearray(b"".join(buffers))
        content[-1] ^= len(content) > 5000
        return write(descriptor, [content], offset)

    monkeypatch.setattr(os, "pwritev", spoiling)
    assert (
        "reads back differently"
        in cli("merge", checkpoint(CASE), tmp_path / "out", "--verify", status=1).stderr
    )
    assert not (tmp_path / "out").exists()
