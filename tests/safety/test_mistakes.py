"""The mistakes that people make, and files made to attack."""

import json
import os
import pickle
import shutil
import struct
import tarfile
import zipfile

import pytest
import torch
import zstandard
from safetensors.torch import save_file

from tests.support import dcp
from tests.support.corpus import checkpoint, copy_of, truth
from tests.support.processes import peak_mib
from tests.support.tensors import assert_same

DATA = (".distcp", ".safetensors", ".bin")
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


@pytest.fixture
def refusal(cli, tmp_path):
    def message(source, *options):
        error = cli("merge", source, tmp_path / "out", *options, status=1).stderr
        assert not (tmp_path / "out").exists()
        return error

    return message


@pytest.mark.parametrize("kept", [None, 0, 100], ids=["missing", "empty", "short"])
@pytest.mark.parametrize(
    "case", ["dcp-fsdp2-tp2", "paddle-tp2-bf16", "hf-safetensors", "hf-bin-tied"]
)
def test_the_message_names_the_damaged_file(refusal, tmp_path, case, kept):
    source = copy_of(case, tmp_path)
    file = max(source.iterdir(), key=lambda file: (file.suffix in DATA, file.stat().st_size))
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    assert file.name in refusal(source)


def test_the_hidden_index_is_lost(refusal, tmp_path):
    source = copy_of("dcp-fsdp2-tp2", tmp_path)
    (source / ".metadata").rename(source / ".metadata.tmp")
    assert "cp dir/*" in (error := refusal(source)) and "let the save finish" in error


@pytest.mark.parametrize(
    "case",
    [
        "hf-safetensors-moe",
        "hf-bin-tied",
        "dcp-fsdp2-tp2",
        "paddle-tp2-bf16",
        "verl-fsdp2",
        "megatron-legacy-llama-tp2pp2",
        "deepspeed-stage0",
    ],
)
def test_git_lfs_pointers(refusal, tmp_path, case):
    source = copy_of(case, tmp_path)
    max(
        (file for file in source.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size
    ).write_text(POINTER)
    assert "git lfs pull" in refusal(source)


def test_a_hub_cache_and_its_dangling_links(cli, refusal, tmp_path):
    cache = tmp_path / "models--org--name"
    shutil.copytree(checkpoint("hf-safetensors"), cache / "blobs")
    (cache / "snapshots" / "abc").mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("abc")
    for blob in list((cache / "blobs").iterdir()):
        hidden = blob.rename(blob.with_name(blob.name.encode().hex()))
        (cache / "snapshots" / "abc" / blob.name).symlink_to(f"../../blobs/{hidden.name}")
    cli("merge", cache, tmp_path / "merged")
    assert_same(tmp_path / "merged", truth("hf-safetensors"))
    for link in (cache / "snapshots" / "abc").glob("*.safetensors"):
        link.resolve().unlink()
    assert "is a link to" in refusal(cache)


def test_an_index_older_than_its_data(refusal, tmp_path):
    dcp.save({"w": torch.ones(4, 4)}, tmp_path / "old")
    dcp.save({"w": torch.ones(9, 4)}, tmp_path / "new")
    shutil.copy(tmp_path / "old" / ".metadata", tmp_path / "new")
    assert "__0_0.distcp" in refusal(tmp_path / "new")


@pytest.mark.parametrize(
    ("case", "inner"),
    [
        ("megatron-legacy-llama-tp2pp2", "iter_0000001/mp_rank_00_000"),
        ("megatron-legacy-llama-tp2pp2", "iter_0000001/mp_rank_00_000/model_optim_rng.pt"),
        ("deepspeed-zero2-fp16", "global_step3/mp_rank_00_model_states.pt"),
        ("dcp-fsdp2-tp2", "__1_0.distcp"),
        ("verl-fsdp2", "model_world_size_3_rank_0.pt"),
        ("verl-fsdp2", "huggingface"),
    ],
)
def test_the_wrong_level(refusal, case, inner):
    error = refusal(checkpoint(case) / inner)
    assert "Pass its folder" in error or "the folder above it" in error


def test_several_checkpoints_and_no_marker(refusal, tmp_path):
    for step in (10, 20):
        shutil.copytree(checkpoint("dcp-fsdp2-tp2"), tmp_path / "run" / f"step-{step}")
    assert "step-10" in (error := refusal(tmp_path / "run")) and "step-20" in error


@pytest.mark.parametrize(
    ("name", "word"), [("ckpt.tar", "tar xf"), ("ckpt.tar.gz", "Unpack"), ("model.gguf", "GGUF")]
)
def test_archives(refusal, tmp_path, name, word):
    (tmp_path / "in").mkdir()
    with tarfile.open(tmp_path / "in" / name, "w:gz" if name.endswith("gz") else "w") as archive:
        archive.add(checkpoint("dcp-fsdp2-tp2"), "ckpt")
    if word == "GGUF":
        (tmp_path / "in" / name).write_bytes(b"GGUF\3\0\0\0" + bytes(100))
    assert word in refusal(tmp_path / "in" / name)
    assert word in refusal(tmp_path / "in")


@pytest.mark.parametrize(
    "case",
    [
        "hf-safetensors-moe",
        "dcp-fsdp2-tp2",
        "paddle-tp2-pp2",
        "verl-fsdp2",
        "megatron-legacy-llama-tp2pp2",
        "deepspeed-universal",
    ],
)
def test_stray_files_odd_paths_and_windows_text(cli, tmp_path, case):
    cli("merge", checkpoint(case), tmp_path / "expected")
    source = copy_of(case, tmp_path / "café [1] (copy) *")
    for file in [path for path in source.parent.rglob("*") if path.is_file()]:
        for stray in (f"._{file.name}", ".DS_Store", f"{file.name}.tmp"):
            file.with_name(stray).write_bytes(b"\0\5\26\7stray")
        if file.suffix in (".json", ".txt") or file.name.startswith("latest"):
            file.write_bytes(b"\xef\xbb\xbf" + (file.read_bytes() + b"\n").replace(b"\n", b"\r\n"))
    cli("convert", source, tmp_path / "über [2]")
    cli("merge", tmp_path / "über [2]", tmp_path / "out")
    assert_same(tmp_path / "out", tmp_path / "expected")


def tampered_index(folder, change):
    dcp.save({"w": torch.ones(4, 4)}, folder)
    index = pickle.loads((folder / ".metadata").read_bytes())
    change(index)
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    return folder


@pytest.mark.parametrize(("size", "extra", "word"), [(6, 0, "gap"), (4, 1, "overlap")])
def test_gaps_and_overlaps(refusal, tmp_path, size, extra, word):
    def change(index):
        index.state_dict_metadata["w"].size = torch.Size([size, 4])
        index.state_dict_metadata["w"].chunks *= 1 + extra

    assert word in (error := refusal(tampered_index(tmp_path / "in", change))) and "w:" in error


@pytest.mark.parametrize("name", ["../secret", "/etc/passwd"])
def test_an_index_cannot_name_a_file_outside(refusal, tmp_path, name):
    def change(index):
        next(iter(index.storage_data.values())).relative_path = name

    assert "outside" in refusal(tampered_index(tmp_path / "dcp", change))
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": name}})
    )
    assert "outside" in refusal(tmp_path / "hf")


@pytest.mark.parametrize("name", [".metadata", "0.metadata", "model.pt", "model.pdparams"])
def test_a_pickle_that_names_os_system(refusal, tmp_path, name):
    class Attack:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path}/ran",)

    (tmp_path / "in").mkdir()
    if name.endswith(".pt"):
        torch.save({"w": torch.ones(1), "x": Attack()}, tmp_path / "in" / name)
    else:
        (tmp_path / "in" / name).write_bytes(pickle.dumps({"x": Attack()}, 4))
    assert "os.system" in (error := refusal(tmp_path / "in")) and name in error
    assert not (tmp_path / "ran").exists()


def test_control_codes_do_not_reach_the_terminal(cli, tmp_path):
    save_file({"a\x1b[2J\rb\x9b": torch.full([1], torch.nan)}, tmp_path / "in.safetensors")
    for command in (("inspect",), ("verify",), ("inspect", "--tensor", "a\x1b[2J\rb\x9b")):
        result = cli(command[0], tmp_path / "in.safetensors", *command[1:])
        assert "\\x1b" in result.stdout + result.stderr
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()


def zipped(pickled, method=zipfile.ZIP_STORED):
    def write(path):
        with zipfile.ZipFile(path, "w", method) as archive:
            archive.writestr("archive/data.pkl", pickled)

    return write


def endless(path):
    value = {"w": torch.ones(1)}
    for _ in range(60):
        value = {"a": value, "b": value}
    torch.save(value, path)


BOMBS = {
    "header size": lambda path: path.write_bytes(struct.pack("<Q", 1 << 50) + b"{}"),
    "json nesting": lambda path: path.write_bytes(struct.pack("<Q", 500_000) + b'{"a":' * 100_000),
    "memo index": zipped(b"\x80\x02}r\xff\xff\xff\x7f."),
    "byte count": zipped(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40) + b"."),
    "tuple nesting": zipped(b"\x80\x02})" + b"\x85" * 1_000_000 + b"K\x01s."),
    "dict nesting": zipped(b"\x80\x02" + b"}K\x01" * 100_000 + b"N" + b"s" * 100_000 + b"."),
    "inflation": lambda path: zipped(bytes(100 << 20), zipfile.ZIP_DEFLATED)(path),
    "repetition": endless,
    "expansion": lambda path: torch.save({"w": torch.ones(1).expand(1 << 45)}, path),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_limits(refusal, tmp_path, kind):
    BOMBS[kind](tmp_path / "bomb.pt")
    assert "bomb.pt" in refusal(tmp_path / "bomb.pt")


@pytest.mark.slow
@pytest.mark.parametrize("kind", BOMBS)
def test_limits_hold_in_little_memory(tmp_path, kind):
    BOMBS[kind](tmp_path / "bomb.pt")
    assert peak_mib("merge", tmp_path / "bomb.pt", tmp_path / "out", check=False) < 128
    assert not (tmp_path / "out").exists()


def test_a_compressed_chunk_cannot_outgrow_its_tensor(refusal, tmp_path):
    bomb = zstandard.compress(bytes(200 << 20))

    def change(index):
        place = next(iter(index.storage_data.values()))
        place.length, place.transform_descriptors = len(bomb), ["stream.zstd/1"]

    (tampered_index(tmp_path / "in", change) / "__0_0.distcp").write_bytes(bomb)
    assert "decodes to more than" in refusal(tmp_path / "in")
