"""Work and memory that follow the size of the job. Work is counted in calls, not in seconds."""

import cProfile
import fnmatch
import pickle
import pstats
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import reshard
from reshard._core.globs import GlobSet
from reshard._engine.memory import Pool
from tests.support import dcp
from tests.support.processes import failure_and_peak_mib, peak_mib
from tests.support.tensors import assert_same

MODEL = {"a.weight": torch.ones(2)}


def calls_of(job):
    profile = cProfile.Profile()
    profile.runcall(job)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("glob", ["blocks.{}.weight", "*.{}.w*", "block?.{}.weight"])
@pytest.mark.parametrize("option", ["layout", "include"])
def test_many_globs(tmp_path, option, glob):
    def calls(count):
        source, layout = tmp_path / f"{count}.safetensors", tmp_path / f"{count}.toml"
        save_file({f"blocks.{n + 100}.weight": torch.ones(2) for n in range(2 * count)}, source)
        globs = [glob.format(2 * n + 100) for n in range(count)]
        entries = (f'[[tensors]]\nmatch = "{glob}"\nsplit = {{tp = 0}}\n' for glob in globs)
        layout.write_text("[mesh]\ntp = 2\n" + "".join(entries))
        options = {option: layout if option == "layout" else globs}
        return calls_of(
            lambda: reshard.convert(source, tmp_path / "out", to="torch", dry_run=True, **options)
        )

    calls(1)
    assert calls(500) < 12 * calls(50)


@given(
    st.lists(st.text("ab.*?[]!", max_size=9), min_size=30, max_size=40),
    st.lists(st.text("ab.[]", max_size=9), max_size=5),
)
def test_a_set_of_globs_agrees_with_fnmatch(endings, names):
    globs = [f"{start}{end}" for end in endings for start in ("*layer.", "x.layer.", "[xy].layer.")]
    for name in (f"x.layer.{name}" for name in (*names, *endings[:5])):
        expected = {n for n, g in enumerate(globs) if g == name or fnmatch.fnmatchcase(name, g)}
        assert GlobSet(globs).match(name) == expected


SAVINGS = {
    "usual": {},
    "protocol 5": {"pickle_protocol": 5},
    "legacy": {"_use_new_zipfile_serialization": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("saving", SAVINGS)
def test_an_array_beside_the_model(tmp_path, saving):
    def peaks(mib):
        array = np.random.default_rng(0).integers(256, size=mib << 20, dtype=np.uint8)
        torch.save({"model": MODEL, "replay": array}, tmp_path / "in.pt", **SAVINGS[saving])
        options = "--overwrite", "--max-memory", "8MiB"
        found = [
            peak_mib(command, tmp_path / "in.pt", tmp_path / name, *options)
            for command, name in (("merge", "model"), ("convert", "out.pt"))
        ]
        assert np.array_equal(torch.load(tmp_path / "out.pt", weights_only=False)["replay"], array)
        return found

    assert all(large < small + 15 for small, large in zip(peaks(4), peaks(40), strict=True))


def test_long_values_reach_other_formats_and_are_checked(tmp_path):
    values = {"array": np.arange(300_000.0), "text": "é" * 5000, "bytes": bytes(range(256)) * 99}
    torch.save({"model": MODEL, **values}, tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "dcp", to="dcp")
    reshard.convert(tmp_path / "dcp", tmp_path / "out.pt")
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    for found in (
        dcp.tree_in(tmp_path / "dcp"),
        torch.load(tmp_path / "out.pt", weights_only=False),
    ):
        assert all(np.array_equal(found[key], value) for key, value in values.items())
    content = bytearray((tmp_path / "in.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "in.pt").write_bytes(content)
    with pytest.raises(reshard.Error, match="CRC-32"):
        reshard.convert(tmp_path / "in.pt", tmp_path / "damaged.pt")


def test_a_long_key_in_a_large_pickle(tmp_path):
    cache = {"x" * 5000: 1}
    torch.save({"model": MODEL, "array": np.zeros(300_000), "cache": cache}, tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "dcp", to="dcp")
    assert dcp.tree_in(tmp_path / "dcp")["cache"] == cache


@pytest.mark.slow
@pytest.mark.long
def test_many_verl_ranks(tmp_path):
    weights = {f"{n}.weight": torch.rand(2048, 4) for n in range(4)}
    save_file(weights, tmp_path / "in.safetensors")

    def peaks(ranks):
        out = tmp_path / str(ranks)
        return (
            peak_mib("convert", tmp_path / "in.safetensors", out, "--to", "verl", "--fsdp", ranks),
            peak_mib("verify", out),
        )

    few, many = peaks(128), peaks(2048)
    assert many[0] < few[0] + 30
    assert many[1] < few[1] + 2048 * len(weights) * 2 / 1024
    assert_same(dict(reshard.open(tmp_path / "2048").full()), weights)


@pytest.mark.parametrize(
    "layout",
    ["--fsdp 100001", "--fsdp 10000000", "--fsdp 60000 --tp 2", "--pp 2 --vpp 1000000000"],
)
def test_too_many_ranks_are_refused_before_the_source_is_read(cli, tmp_path, layout):
    result = cli("convert", tmp_path / "absent", tmp_path / "out", *layout.split(), status=2)
    assert "at most 100,000" in result.stderr


def test_too_many_ranks_for_verl(cli, tmp_path):
    source, out = tmp_path / "in.safetensors", tmp_path / "out"
    save_file(MODEL, source)
    result = cli("convert", source, out, "--to", "verl", "--fsdp", 100_000, status=1)
    assert "at most 99,999 ranks" in result.stderr
    assert not out.exists()


def test_no_more_than_1024_workers_are_used():
    assert [Pool(1 << 40, asked).workers for asked in (1000, 100_000)] == [1000, 1024]


def test_the_advice_when_memory_runs_out(cli, tmp_path, monkeypatch):
    def exhausted(*arguments, **options):
        raise MemoryError

    save_file(MODEL, tmp_path / "in.safetensors")
    monkeypatch.setattr(Pool, "__init__", exhausted)
    said = cli("merge", tmp_path / "in.safetensors", tmp_path / "out", status=1).stderr
    assert all(advice in said for advice in ("Out of memory", "--max-memory", "fewer ranks"))


@pytest.mark.slow
@pytest.mark.parametrize("lists", [1, 11])
@pytest.mark.parametrize("suffix", ["pt", "pdparams"])
def test_too_many_leaves_are_refused_in_little_memory(tmp_path, suffix, lists):
    path = tmp_path / f"in.{suffix}"
    root = {str(n): [*[None] * (10_000_100 // lists), {"a": 1}] for n in range(lists)}
    if suffix == "pt":
        torch.save(root, path)
    else:
        path.write_bytes(pickle.dumps(root, 4))
    said, peak = failure_and_peak_mib("inspect", path)
    assert "more than 10,000,000 values" in said
    assert peak < 400
