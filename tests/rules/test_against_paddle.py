"""Random programs beside Paddle's own engine, and PaddleFormers' real rule sets."""

import os

import pytest
from safetensors.torch import save_file

import reshard
from tests.support.processes import python
from tests.support.random_rules import Program
from tests.support.tensors import assert_same

SEEDS = range(int(os.environ.get("RESHARD_SEEDS", 60)))


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    python("-m", "tests.programs.paddle_engine", folder, len(SEEDS))
    return folder


def cut_by_columns(tensors, counts, folder):
    """A Paddle checkpoint, in which each tensor has its own number of column blocks."""
    folder.mkdir()
    save_file(tensors, folder / "whole.safetensors")
    axes = {1: "", 2: "split = {a = 1}", 4: "split = {a = 1, b = 1}"}
    entries = (f'[[tensors]]\nmatch = "{name}"\n{axes[count]}\n' for name, count in counts.items())
    (folder / "layout.toml").write_text("[mesh]\na = 2\nb = 2\n" + "".join(entries))
    options = {"to": "paddle", "layout": folder / "layout.toml", "names": "keep"}
    reshard.convert(folder / "whole.safetensors", folder / "ckpt", **options)
    return folder / "ckpt"


@pytest.mark.framework
@pytest.mark.xdist_group("judged")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_what_paddle_gives(judged, tmp_path, seed):
    program = Program(seed)
    source = cut_by_columns(program.sources, program.source_counts, tmp_path / "source")
    like = cut_by_columns(program.results, program.result_counts, tmp_path / "like")
    reshard.convert(source, tmp_path / "out", rules=program.statements, like=like)
    assert_same(dict(reshard.open(tmp_path / "out").full()), judged / f"{seed}.safetensors")
    assert sorted(reshard.open(source, rules=program.statements)) == sorted(program.results)


def test_the_random_programs_use_the_language():
    text = "\n".join(statement for seed in SEEDS for statement in Program(seed).statements)
    for word in (
        "^T",
        "permute",
        "dtype",
        "axis=0",
        "axis=1",
        "qkv,",
        "qkv_old",
        "ffn",
        "$LAYER_ID",
    ):
        assert text.count(word) > len(SEEDS) / 10, word


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_the_reverse_gives_the_input_back(tmp_path, seed):
    program = Program(seed, is_reversible=True)
    source = cut_by_columns(program.sources, program.source_counts, tmp_path / "source")
    like = cut_by_columns(program.results, program.result_counts, tmp_path / "like")
    reshard.convert(source, tmp_path / "out", rules=program.statements, like=like)
    rules = {"rules": program.statements, "reverse": True}
    reshard.convert(tmp_path / "out", tmp_path / "back", like=source, **rules)
    assert_same(dict(reshard.open(tmp_path / "back").full()), program.sources)
