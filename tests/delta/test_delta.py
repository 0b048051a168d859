"""Streams from the real miles publisher, and ours under an independent reading of the protocol."""

import fcntl
import json
import os
import shutil
import struct
import subprocess
import sys
import threading
import zlib

import blake3
import numpy as np
import pytest
import torch
import xxhash
import zstandard
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import reshard
from tests.support.corpus import CORPUS, checkpoint, truth
from tests.support.crashes import at_every_call
from tests.support.mounts import without
from tests.support.processes import ENVIRONMENT
from tests.support.tensors import assert_same, bits, stored, tree_of

XOR, OVERWRITE = "xor-xxh3-two-ranks", "overwrite-blake3-empty-version"
INDEX = "model.safetensors.index.json"
CHECKSUMS = {
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": lambda data: blake3.blake3(data).hexdigest(),
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
}


class Run:
    def __init__(self, folder, case=XOR):
        shutil.copytree(CORPUS / "delta" / case, folder, dirs_exist_ok=True)
        self.folder, self.base, self.stream, self.local = (
            folder,
            *(folder / n for n in ("base", "stream", "local")),
        )
        self.command = "delta", "apply", self.base, self.stream, self.local

    def expected(self, version):
        return self.folder / f"expected/v{version}.safetensors" if version else self.base

    def version(self, number):
        return self.stream / f"weight_v{number:06d}"

    def apply(self, version=None, **options):
        return reshard.apply_delta(self.base, self.stream, self.local, version=version, **options)

    def assert_at(self, version):
        assert json.loads((self.local / ".weight_sync/state.json").read_text()) == {
            "version": f"{version:06d}"
        }
        assert_same(self.local, self.expected(version))
        assert (self.local / "config.json").read_bytes() == (self.base / "config.json").read_bytes()


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


def received(tensors, folder):
    """What the protocol's text says that a receiver makes of one version."""
    index, result = json.loads((folder / INDEX).read_text()), dict(tensors)
    about, number = index["metadata"], int(folder.name[-6:])
    assert (about["version"], about["base_version"], about["compression_format"]) == (
        f"{number:06d}",
        f"{number - 1:06d}",
        "zstd",
    )
    seen = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "np") as shard:
            for name in shard.keys():  # noqa: SIM118
                frame, data = (
                    shard.get_tensor(name).tobytes(),
                    np.frombuffer(tensors[name], np.uint8).copy(),
                )
                assert zstandard.frame_content_size(frame) > 0
                payload = np.frombuffer(zstandard.decompress(frame), np.uint8)
                if about["delta_encoding"] == "xor":
                    data ^= payload
                else:
                    [count] = struct.unpack("<I", payload[:4])
                    data[payload[4 : 4 + 4 * count].view("<u4")] = payload[4 + 4 * count :]
                result[name], seen[name] = data.tobytes(), file.name
                assert result[name] != tensors[name]
                assert shard.metadata()[name] == CHECKSUMS[about["checksum_format"]](result[name])
    assert seen == index["weight_map"]
    return result


def raw(path):
    return {name: bits(tensor) for name, tensor in stored(path).items()}


@pytest.mark.parametrize("memory", ["256MiB", "8KiB"])
@pytest.mark.parametrize("case", [XOR, OVERWRITE])
def test_the_publishers_streams(tmp_path, case, memory):
    run = Run(tmp_path, case)
    for version in (0, 1, 2, 3, 3, 1, 3, 0):
        assert run.apply(version, max_memory=memory).version == version
        run.assert_at(version)
    shutil.rmtree(run.local)
    assert run.apply(max_memory=memory).version == 3
    run.assert_at(3)
    assert run.apply().bytes_written == 0


@pytest.mark.parametrize("lacks", [(), ("rename", "flock")])
@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
@pytest.mark.parametrize("case", [XOR, OVERWRITE])
def test_our_streams(cli, tmp_path, monkeypatch, case, encoding, lacks):
    run = Run(tmp_path, case)
    shutil.rmtree(run.stream)
    tensors = raw(run.base)
    with monkeypatch.context() as patch:
        without(patch, *lacks)
        for version in (1, 2, 3):
            cli(
                "delta",
                "create",
                run.expected(version - 1),
                run.expected(version),
                run.stream,
                "--encoding",
                encoding,
                "--max-memory",
                "16KiB",
            )
            tensors = received(tensors, run.version(version))
            assert tensors == raw(run.expected(version))
    assert sorted(os.listdir(run.stream)) == [run.version(n).name for n in (1, 2, 3)]
    run.apply()
    run.assert_at(3)


def test_adding_to_the_publishers_stream(cli, tmp_path):
    run = Run(tmp_path, OVERWRITE)
    assert (
        "not version 3"
        in cli("delta", "create", run.expected(1), run.base, run.stream, status=1).stderr
    )
    assert not run.version(4).exists()
    cli("delta", "create", run.expected(3), run.base, run.stream)
    assert received(raw(run.expected(3)), run.version(4)) == raw(run.base)
    assert (
        json.loads((run.version(4) / INDEX).read_text())["metadata"]["checksum_format"] == "blake3"
    )


def test_straight_from_a_training_checkpoint(cli, tmp_path):
    case = "megatron-dist-llama-tp2pp2"
    cli("merge", checkpoint(case), tmp_path / "base")
    save_file(
        {k: v + 1 for k, v in stored(tmp_path / "base").items()},
        tmp_path / "base/model.safetensors",
    )
    cli("delta", "create", tmp_path / "base", checkpoint(case), tmp_path / "stream")
    cli("delta", "apply", tmp_path / "base", tmp_path / "stream", tmp_path / "local")
    assert_same(tmp_path / "local", truth(case))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"v": torch.ones(2, 2)}, "which NEW lacks"),
        ({"w": torch.ones(4)}, "[4] in NEW"),
        ({"w": torch.ones(2, 2).int()}, "int32"),
    ],
)
def test_names_shapes_and_dtypes_cannot_change(cli, tmp_path, new, message):
    save_file({"w": torch.zeros(2, 2)}, tmp_path / "old.safetensors")
    save_file(new, tmp_path / "new.safetensors")
    result = cli(
        "delta",
        "create",
        tmp_path / "old.safetensors",
        tmp_path / "new.safetensors",
        tmp_path / "stream",
        status=1,
    )
    assert message in result.stderr and not (tmp_path / "stream").exists()


def test_overwrite_cannot_reach_past_4_gib(cli, tmp_path):
    header = json.dumps(
        {"w": {"dtype": "U8", "shape": [1 << 32], "data_offsets": [0, 1 << 32]}}
    ).encode()
    with open(path := tmp_path / "big.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + (1 << 32))
    assert (
        "4 GiB"
        in cli(
            "delta", "create", path, path, tmp_path / "stream", "--encoding", "overwrite", status=1
        ).stderr
    )


def rewrite_shards(folder, change):
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as shard:
            checksums = shard.metadata()
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        change(tensors, checksums)
        save_file(tensors, file, checksums)


def edit_index(folder, **changes):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({**index, "metadata": index["metadata"] | changes}))


def test_adler32(run):
    true = raw(run.expected(1))
    rewrite_shards(
        run.version(1),
        lambda _, sums: sums.update({n: CHECKSUMS["adler32"](true[n]) for n in sums}),
    )
    edit_index(run.version(1), checksum_format="adler32")
    run.apply(2)
    run.assert_at(2)


def with_payloads(change):
    def edit(tensors, _):
        for name, frame in tensors.items():
            payload = change(zstandard.decompress(frame.numpy().tobytes()))
            tensors[name] = torch.frombuffer(
                bytearray(zstandard.compress(payload)), dtype=torch.uint8
            )

    return lambda folder: rewrite_shards(folder, edit)


FAULTS = {
    "is missing": lambda folder: max(folder.glob("*.safetensors")).unlink(),
    "not complete": lambda folder: (folder / INDEX).unlink(),
    "does not have the checksum": lambda folder: rewrite_shards(
        folder, lambda _, sums: sums.update(dict.fromkeys(sums, "0"))
    ),
    "too short": with_payloads(lambda payload: payload[:-1]),
    "is longer": with_payloads(lambda payload: payload + b"\0"),
    "base_version": lambda folder: edit_index(folder, base_version="000001"),
    "outside": lambda folder: (folder / INDEX).write_text(
        (folder / INDEX).read_text().replace('"model-', '"../model-')
    ),
}


@pytest.mark.parametrize("start", [None, 1, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_version_leaves_the_last_good_one(cli, run, fault, start):
    if start:
        run.apply(start)
    FAULTS[fault](run.version(3))
    assert fault in cli(*run.command, "--version", 3, status=1).stderr
    run.assert_at(2)
    assert not (run.local / ".weight_sync/staging").exists()


def test_a_version_still_being_published_is_not_the_newest(run):
    (run.version(3) / INDEX).unlink()
    assert run.apply().version == 2


def other_base(run, name="model.embed_tokens.weight"):
    file = run.base / json.loads((run.base / INDEX).read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors[name] += 1
    save_file(tensors, file)


@pytest.mark.parametrize("max_memory", ["256MiB", "1MiB"])  # The second takes a patch at a time.
def test_the_base_is_known_again_by_the_pass_that_patched_it(run, max_memory):
    run.apply(2, max_memory=max_memory)
    for file in run.base.iterdir():
        os.utime(file, (1, 1))
    assert not run.apply(3).warnings
    run.assert_at(3)


def test_a_first_copy_reads_the_base_once(tmp_path):
    for name, value in (("old", 0), ("new", 1)):
        (tmp_path / name).mkdir()
        weights = {"weight": torch.full([1 << 20], value, dtype=torch.uint8)}
        save_file(weights, tmp_path / name / "model.safetensors")
    reshard.create_delta(tmp_path / "old", tmp_path / "new", tmp_path / "stream")
    report = reshard.apply_delta(tmp_path / "old", tmp_path / "stream", tmp_path / "local")
    assert_same(tmp_path / "local", tmp_path / "new")
    assert 1 << 20 <= report.bytes_read < 3 << 19


def test_a_wrong_base(cli, run):
    run.apply(1)
    other_base(run)
    assert "is not the base" in cli(*run.command, status=1).stderr
    run.assert_at(1)
    shutil.rmtree(run.local)
    assert "The base or the stream" in cli(*run.command, status=1).stderr
    assert not list(run.local.glob("*.safetensors"))


@pytest.mark.parametrize("versions", [1, 2, 3])
def test_a_stream_from_another_run(cli, run, versions):
    run.apply(2)
    shutil.rmtree(run.stream)
    for old, new in [(0, 3), (3, 1), (1, 0)][:versions]:
        reshard.create_delta(run.expected(old), run.expected(new), run.stream)
    assert "another run" in cli(*run.command, status=1).stderr
    run.assert_at(2)
    run.apply(1)
    assert_same(run.local, run.expected(3))


def test_wrong_bytes_that_no_delta_touches_are_noticed(run):
    run.apply(3)
    with open(max(run.local.glob("*.safetensors")), "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x55")
    assert "made anew" in run.apply().warnings[0]
    run.assert_at(3)


def test_a_full_version_restarts_the_chain(run):
    run.apply(1)
    shutil.rmtree(run.version(2))
    run.version(2).mkdir()
    shutil.copy(run.expected(2), run.version(2) / "model.safetensors")
    shutil.copy(run.base / "config.json", run.version(2))
    shutil.rmtree(run.version(1))
    run.apply()
    run.assert_at(3)
    assert sorted(os.listdir(run.local)) == [".weight_sync", "config.json", "model.safetensors"]
    reshard.create_delta(run.expected(3), run.base, run.stream)
    run.apply()
    assert_same(run.local, run.base)


def test_sharing_local_with_sglangs_receiver(run):
    run.apply(1)
    new = raw(run.expected(2))
    for file in run.local.glob("*.safetensors"):  # It patches in place, then moves the marker.
        content = bytearray(file.read_bytes())
        [size] = struct.unpack("<Q", content[:8])
        for name, about in json.loads(content[8 : 8 + size]).items():
            if name in new:
                content[
                    8 + size + about["data_offsets"][0] : 8 + size + about["data_offsets"][1]
                ] = new[name]
        file.write_bytes(content)
    (run.local / ".weight_sync/state.json").write_text('{"version": "000002"}')
    reports = []
    with open(run.local / ".weight_sync/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiting = threading.Thread(target=lambda: reports.append(run.apply()))
        waiting.start()
        waiting.join(0.3)
        run.assert_at(2)
    waiting.join()
    assert reports[0].warnings == ()
    run.assert_at(3)


def test_another_checkpoint_in_local_is_not_replaced(cli, run):
    shutil.copytree(checkpoint("hf-safetensors"), run.local)
    assert "another checkpoint" in cli(*run.command, status=1).stderr
    assert tree_of(run.local) == tree_of(checkpoint("hf-safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("version", [0, 3])
def test_eight_processes_at_once(run, version):
    script = (
        "import sys, reshard; *paths, version, expected = sys.argv[1:]; input();"
        "print(reshard.apply_delta(*paths, version=int(version)).bytes_written);"
        "assert reshard.verify(paths[2], expected, names='keep').ok"
    )
    command = [sys.executable, "-c", script, *run.command[2:], str(version), run.expected(version)]
    ranks = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT)
        for _ in range(8)
    ]
    for rank in ranks:
        rank.stdin.write(b"\n")
        rank.stdin.flush()
    written = [int(rank.communicate()[0]) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 8
    assert sum(map(bool, written)) == 1
    run.assert_at(version)


def small_run(folder):
    versions = [
        {name: torch.arange(50.0) * (n + 1 if name != "c" else 1) for name in "abc"}
        for n in range(3)
    ]
    for number, tensors in enumerate(versions):
        save_file(tensors, folder / f"{number}.safetensors")
    reshard.merge(folder / "0.safetensors", folder / "base", max_shard_size=200)
    for number in (1, 2):
        reshard.create_delta(
            folder / f"{number - 1}.safetensors",
            folder / f"{number}.safetensors",
            folder / "stream",
        )
    return versions


@pytest.mark.slow
@pytest.mark.parametrize(("start", "target"), [(None, 0), (1, 2), (2, 1)])
def test_power_loss_while_applying(tmp_path, monkeypatch, start, target):
    versions, root = small_run(tmp_path), tmp_path / "disk"

    def apply(version):
        reshard.apply_delta(tmp_path / "base", tmp_path / "stream", root / "local", version=version)

    for has_ended in at_every_call(
        root, monkeypatch, lambda: start and apply(start), lambda: apply(target)
    ):
        marker = root / "local/.weight_sync/state.json"
        at = int(json.loads(marker.read_text())["version"]) if marker.exists() else None
        assert at == target if has_ended else at in (start, target, None)
        if at is not None:
            assert_same(root / "local", versions[at])
        apply(target)
        assert_same(root / "local", versions[target])


def test_power_loss_while_publishing(tmp_path, monkeypatch):
    small_run(tmp_path)
    root = tmp_path / "disk"

    def create():
        reshard.create_delta(
            tmp_path / "0.safetensors", tmp_path / "1.safetensors", root / "stream"
        )

    for has_ended in at_every_call(root, monkeypatch, lambda: None, create):
        if not has_ended and not (root / "stream/weight_v000001").exists():
            create()
        assert tree_of(root / "stream/weight_v000001") == tree_of(
            tmp_path / "stream/weight_v000001"
        )


def test_inspect_lists_versions_and_merge_refuses(cli, run, tmp_path):
    versions = cli("inspect", run.stream, "--json").json["versions"]
    assert [version["version"] for version in versions] == [1, 2, 3]
    assert versions[1]["tensors"] == sorted(
        json.loads((run.version(2) / INDEX).read_text())["weight_map"]
    )
    assert "xor" in cli("inspect", run.stream).stdout
    for source in (run.version(1), run.stream):
        assert "delta apply" in cli("merge", source, tmp_path / "out", status=1).stderr
