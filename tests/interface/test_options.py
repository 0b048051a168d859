"""The options of merge and convert, and what the commands print."""

import json
import os
import pty
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from reshard._pipeline import progress
from tests.support import corpus
from tests.support.processes import ENVIRONMENT, python
from tests.support.tensors import assert_same, stored

CASE = "dcp-fsdp2-adam-uneven"
SOURCE, WEIGHTS = corpus.checkpoint(CASE), stored(corpus.truth(CASE))
COMMANDS = ["", "inspect", "merge", "convert", "verify", "delta", "delta create", "delta apply"]


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", 0) as screen:
        process = subprocess.Popen(
            [sys.executable, "-m", "reshard", *map(str, arguments)],
            stdout=theirs,
            stderr=theirs,
            env={
                **ENVIRONMENT,
                "TERM": "xterm",
                "NO_COLOR": "",
                "TQDM_NCOLS": "80",
                "TQDM_NROWS": "24",
                **environment,
            },
        )
        process.wait()
        text = screen.read(1 << 16)
    os.close(theirs)
    return text.decode()


def test_globs_take_optimizer_state_along(cli, tmp_path):
    globs = "--include", "*.layers.*", "--exclude", "*.mlp.*", "--exclude", "*norm*"
    report = cli("merge", SOURCE, tmp_path, "--state", "all", *globs, "--json").json
    state = stored(corpus.truth(CASE, "optimizer"))
    assert_same(tmp_path, {n: t for n, t in (WEIGHTS | state).items() if ".self_attn." in n})
    assert WEIGHTS.keys() - stored(tmp_path).keys() <= report["dropped"].keys()


def test_a_glob_that_matches_nothing(cli, tmp_path):
    assert "*.mpl.*" in cli("merge", SOURCE, tmp_path, "--exclude", "*.mpl.*", status=1).stderr


def test_dtype_spares_what_it_must(cli, tmp_path):
    tensors = {"w": torch.rand(3), "norm": torch.rand(3), "count": torch.arange(3)}
    save_file(tensors, tmp_path / "in.safetensors")
    (tmp_path / "config.json").write_text('{"torch_dtype": "float32"}')
    cli(
        "merge",
        tmp_path / "in.safetensors",
        tmp_path / "out",
        "--dtype",
        "bf16",
        "--keep-dtype",
        "n*",
    )
    assert_same(tmp_path / "out", tensors | {"w": tensors["w"].bfloat16()})
    assert json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"] == "bfloat16"


def test_optimizer_state_is_never_cast(cli, tmp_path):
    cli("merge", SOURCE, tmp_path, "--state", "all", "--dtype", "fp16")
    halves = {name: weight.half() for name, weight in WEIGHTS.items()}
    assert_same(tmp_path, halves | stored(corpus.truth(CASE, "optimizer")))


def test_a_cast_that_overflows(cli, tmp_path):
    save_file({"big.weight": torch.tensor([1.0, 1e6])}, tmp_path / "in.safetensors")
    result = cli(
        "merge", tmp_path / "in.safetensors", tmp_path / "out", "--dtype", "fp16", status=1
    )
    assert "big.weight" in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_dry_run_tells_the_true_sizes_and_writes_nothing(cli, tmp_path):
    plan = cli("convert", SOURCE, tmp_path / "out", "--fsdp", 2, "--dry-run", "--json").json
    assert not list(tmp_path.iterdir())
    report = cli("convert", SOURCE, tmp_path / "out", "--fsdp", 2, "--json").json
    assert plan["files"] == {
        file.name: file.stat().st_size for file in (tmp_path / "out").iterdir()
    }
    assert (plan["bytes_written"], report["bytes_written"]) == (0, sum(plan["files"].values()))


def test_the_summary_counts_what_was_left_out(cli, tmp_path):
    assert "Left out" in cli("merge", SOURCE, tmp_path / "loud").stdout
    assert cli("merge", SOURCE, tmp_path / "quiet", "--quiet")[1:] == ("", "")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--to megatrn", "Did you mean megatron?"),
        ("--from dpc", "Did you mean dcp?"),
        ("--dtype bfloat", "Did you mean bfloat16?"),
        ("--names padle", "Did you mean paddle?"),
        ("--max-memory lots", "--max-memory"),
        ("--fsdp 0", "from 1 up"),
        ("--to meta", "does not write"),
        ("--reverse", "no --rules"),
        ("--overwrit", "--overwrite"),
    ],
)
def test_wrong_usage(cli, tmp_path, options, advice):
    assert advice in cli("convert", SOURCE, tmp_path, *options.split(), status=2).stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    assert f"reshard {command}" in cli(*command.split(), "--help").stdout.partition("Example:")[2]


def test_version(cli):
    from importlib.metadata import version

    assert version("reshard") in cli("--version").stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("con", ["convert"]), ("convert a b --to meg", ["megatron", "megatron-legacy"])],
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": f"reshard {typed}", "COMP_CWORD": str(len(typed.split()))}
    result = python("-m", "reshard", _RESHARD_COMPLETE="bash_complete", **words)
    assert result.stdout.split() == [f"plain,{word}" for word in offered]


def test_colour_only_on_a_terminal_that_wants_it():
    assert "\x1b[31m" in on_a_terminal("inspect", "nowhere")
    assert "\x1b" not in on_a_terminal("inspect", "nowhere", NO_COLOR="1")
    assert "\x1b" not in python("-m", "reshard", "inspect", "nowhere", check=False).stderr


def test_a_bar_only_on_a_terminal(tmp_path):
    assert "Merging:" in on_a_terminal("merge", SOURCE, tmp_path / "one")
    assert python("-m", "reshard", "merge", SOURCE, tmp_path / "two").stderr == ""


def test_plain_lines_in_the_log_of_a_long_job(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    log = cli("merge", SOURCE, tmp_path).stderr
    assert "Merging: 100%" in log
    assert "\r" not in log


def test_a_closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "reshard", "inspect", SOURCE, "--json"]
    assert subprocess.run(command, stdout=writing, stderr=subprocess.PIPE).stderr == b""
    os.close(writing)


def test_a_traceback_only_on_request():
    command = "-m", "reshard", "inspect", "nowhere"
    assert python(*command, check=False).stderr == "error: nowhere does not exist.\n"
    assert "Traceback" in python(*command, check=False, RESHARD_DEBUG="1").stderr


def test_no_command_imports_a_framework(tmp_path):
    program = """
import sys
from reshard._cli import run
for number, source in enumerate(sys.argv[2:]):
    for command in ("merge", "convert"):
        out = f"{sys.argv[1]}/{command}{number}"
        assert run([command, source, out, "--state", "model", "--dtype", "fp16"]) == 0
    assert run(["inspect", source]) == run(["verify", source]) == 0
assert not {"torch", "paddle", "deepspeed", "megatron", "transformers"} & set(sys.modules)
"""
    firsts = (
        corpus.cases(kind)[0] for kind in ("dcp", "paddle", "hf", "megatron", "deepspeed", "verl")
    )
    python("-c", program, tmp_path, *map(corpus.checkpoint, firsts))
