"""inspect on a terminal."""

import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support import corpus
from tests.support.processes import python
from tests.support.tensors import bits, stored

CASE = "dcp-fsdp2-adam-uneven"


@pytest.mark.parametrize(
    "case", corpus.cases("dcp", "paddle", "hf", "megatron", "deepspeed", "verl")
)
def test_every_case_fits_a_screen(cli, case):
    lines = cli("inspect", corpus.checkpoint(case)).stdout.splitlines()
    assert len(lines) <= 40
    assert lines[-1].startswith("Next: reshard ")


def test_the_facts(cli):
    text = cli("inspect", corpus.checkpoint("megatron-legacy-llama-tp2pp2")).stdout
    for fact in (
        "format +megatron-legacy",
        "step +1\n",
        "Llama, 4 layers",
        r"tp=2.*pp=2.*\(recorded\)",
    ):
        assert re.search(fact, text), text
    assert "(inferred from the cuts)" in cli("inspect", corpus.checkpoint(CASE)).stdout


def test_layers_and_experts_are_folded_and_the_odd_one_is_not(cli, tmp_path):
    names = [
        f"model.layers.{n}.mlp.experts.{e}.up_proj.weight" for n in range(61) for e in range(32)
    ]
    tensors = {name: torch.zeros(2, 1 + ("layers.7." in name)) for name in names}
    save_file(tensors, tmp_path / "model.safetensors")
    text = cli("inspect", tmp_path).stdout
    assert re.search(
        r"layers.\{0..6,8..60}.mlp.experts.\{0..31}.up_proj.weight +float32 +\[2, 1]", text
    )
    assert re.search(r"layers.7.mlp.experts.\{0..31}.up_proj.weight +float32 +\[2, 2]", text)


@pytest.mark.slow
def test_45_000_tensors_fit_a_screen(cli, tmp_path):
    python("-m", "bench.make.make_experts", tmp_path / "experts.safetensors", 61)
    text = cli("inspect", tmp_path / "experts.safetensors").stdout
    assert "46,848 tensors" in text
    assert "layers.{0..60}.experts.{0..255}.up" in text
    assert len(text.splitlines()) <= 40


def test_a_shards_byte_range_holds_its_elements(cli):
    name, folder = "model.embed_tokens.weight", corpus.checkpoint(CASE)
    text = cli("inspect", folder, "--tensor", name).stdout
    rows = re.findall(r"(\w) +\[(\d+):(\d+), \S+ +(\S+) +bytes (\d+)-(\d+)", text)
    assert len(rows) == 3
    for label, first, last, file, start, stop in rows:
        assert label * 48 in text
        expected = stored(corpus.truth(CASE))[name][int(first) : int(last)]
        assert (folder / file).read_bytes()[int(start) : int(stop)] == bits(expected)


def test_the_source_bytes_of_a_renamed_tensor(cli):
    case, name = "megatron-legacy-llama-tp2pp2", "model.layers.3.mlp.up_proj.weight"
    command = "inspect", corpus.checkpoint(case), "--names", "hf", "--tensor", name
    assert "Made from decoder.layers.3.mlp.linear_fc1.weight" in cli(*command).stdout
    report = cli(*command, "--json").json
    parts = sorted(report["sources"], key=lambda part: part["offset"])
    with_paths = ((corpus.checkpoint(case) / report["path"] / p["file"], p["bytes"]) for p in parts)
    content = b"".join(path.read_bytes()[slice(*span)] for path, span in with_paths)
    assert content == bits(stored(corpus.truth(case))[name])


def test_a_mistyped_tensor(cli):
    result = cli("inspect", corpus.checkpoint(CASE), "--tensor", "model.nrom.weight", status=1)
    assert "Did you mean model.norm.weight?" in result.stderr


def test_the_lost_half_of_a_stacked_tensor(cli, tmp_path):
    folder = corpus.copy_of("megatron-dist-llama-tp2pp2", tmp_path)
    next(folder.rglob("__3_1.distcp")).unlink()
    command = "inspect", folder, "--tensor", "decoder.layers.3.mlp.linear_fc2.weight"
    assert "A" * 24 + "!" * 24 in cli(*command, status=1).stdout
    assert len(cli(*command, "--json", status=1).json["sources"]) == 1


def test_a_lost_stage_keeps_its_layer_numbers(cli, tmp_path):
    folder = corpus.copy_of("megatron-legacy-llama-tp2pp2", tmp_path)
    for file in folder.glob("*/mp_rank_0?_000/*"):
        file.unlink()
    assert "decoder.layers.{2..3}." in cli("inspect", folder, status=1).stdout
