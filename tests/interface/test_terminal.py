"""Names and paths that a terminal cannot show as they are."""

import pytest
import torch
from safetensors.torch import save_file

from tests.support.processes import python
from tests.support.tensors import assert_same

FORGED = "a\nNo problems found.\n"


@pytest.mark.parametrize("kind", ["error", "warning", "rule"])
def test_a_name_cannot_print_a_line_of_its_own(cli, tmp_path, kind):
    source, out, rules = tmp_path / "in.safetensors", tmp_path / "out", tmp_path / FORGED
    save_file({FORGED: torch.full((2,), 1e9), f"{FORGED}n": torch.full((1,), torch.nan)}, source)
    rules.write_text("b -> c")
    command, status = {
        "error": (["merge", source, out, "--dtype", "fp16"], 1),
        "warning": (["verify", source], 0),
        "rule": (["merge", source, out, "--rules", rules], 1),
    }[kind]
    said = cli(*command, status=status).stderr
    assert "a\\nNo problems found.\\n" in said
    assert "No problems found." not in said.splitlines()


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252"])
def test_a_terminal_that_cannot_show_a_name(tmp_path, encoding):
    save_file({"权重": torch.ones(2)}, tmp_path / "in.safetensors")
    for command in (["merge", tmp_path / "in.safetensors"], ["inspect"]):
        result = python("-m", "reshard", *command, tmp_path / "模型", PYTHONIOENCODING=encoding)
        assert "\\u6a21\\u578b" in result.stdout
    assert_same(tmp_path / "模型", {"权重": torch.ones(2)})


def test_names_that_json_must_escape(cli, tmp_path):
    tensors = {name: torch.ones(2) for name in ('a"}.weight', "b\\.weight", "c\n😔.weight")}
    torch.save(tensors, tmp_path / "in.pt")
    cli("merge", tmp_path / "in.pt", tmp_path / "out", "--verify")
    assert_same(tmp_path / "out", tensors)


def test_safetensors_cannot_hold_a_lone_surrogate(cli, tmp_path):
    torch.save({"a\ud800.weight": torch.ones(2)}, tmp_path / "in.pt")
    assert (
        "not valid Unicode" in cli("merge", tmp_path / "in.pt", tmp_path / "out", status=1).stderr
    )
    assert not (tmp_path / "out").exists()
